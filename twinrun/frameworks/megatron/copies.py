"""The copies of Megatron, a script and a text that queued jobs read."""

import dataclasses
from pathlib import Path

from twinrun.configs.schema import Code
from twinrun.formats.spec import RunSpec, Source, digest_of, file_digest, sampled_digest
from twinrun.frameworks.copying import copy_whole, files_under
from twinrun.frameworks.megatron.arms import inputs, sources


def digest_beside_code(run: RunSpec) -> str:
    megatron = Path(run.code.path, "megatron")
    files = (file for file in files_under(megatron) if file.suffix not in (*sources.SOURCE_SUFFIXES, ".pyc"))
    return digest_of({str(file.relative_to(megatron)): sampled_digest(file) for file in files})[:8]


def relocated(run: RunSpec, snapshots: Path, beside_code: str) -> RunSpec:
    def moved(source: Source, kind: str, more: str = "", *, is_file: bool) -> Source:
        name = "-".join(filter(None, [kind, source.digest, more]))
        return dataclasses.replace(source, path=str(Path(snapshots, name, Path(source.path).name * is_file)))

    return dataclasses.replace(
        run,
        code=moved(run.code, "megatron", beside_code, is_file=False),
        script=run.script and moved(run.script, "script", is_file=True),
        data=run.data and moved(run.data, "text", is_file=True),
        held_out_text=run.held_out_text and moved(run.held_out_text, "text", is_file=True),
    )


def copy_code(run: RunSpec, copies: RunSpec) -> None:
    _copy_megatron(run.code, Path(copies.code.path))
    files = (run.script, copies.script), (run.data, copies.data), (run.held_out_text, copies.held_out_text)
    for source, copy in files:
        if source and copy:
            _copy_file(source, Path(copy.path), is_script=source is run.script)


def _copy_megatron(code: Source, target: Path) -> None:
    # For a release, the folder may be all of site-packages.
    root = Path(code.path)
    folders = (root / "megatron", *root.glob("megatron_core-*.dist-info"))
    files = (file for folder in folders for file in files_under(folder))
    copy_whole(root, files, target, lambda copy: sources.megatron(Code(path=str(copy))).digest == code.digest)


def _copy_file(source: Source, target: Path, *, is_script: bool) -> None:
    file = Path(source.path)
    has_siblings = is_script and source.name != inputs.BUNDLED_SCRIPT

    def is_intact(copy: Path) -> bool:
        copied = copy / file.name
        return source.digest == (
            inputs.script(str(copied), Code()).digest if has_siblings else file_digest(copied)
        )

    # Equal texts under two names share a folder.
    if target.parent.is_dir() and not target.exists():
        target.hardlink_to(next(target.parent.iterdir()))
    copy_whole(file.parent, inputs.script_files(file) if has_siblings else [file], target.parent, is_intact)
