"""Have the two arms of an ablation train on equal tokens, and evaluate one held-out set alike."""

import dataclasses
import json
import math
import mmap
import re
from pathlib import Path

from twinrun.configs.schema import Arm, Config
from twinrun.errors import InputError, about_arm
from twinrun.formats.spec import Flags, HeldOut, RunSpec, Source, Values
from twinrun.formats.stored_files import write_whole
from twinrun.frameworks import equal_tokens
from twinrun.frameworks.megatron.arms import batch_schedule, corpus, flags, sources
from twinrun.frameworks.protocol import ArmPair

_LENGTHS = ("train-iters", "train-samples", "exit-interval")
_IN_STEPS = ("train-iters", "exit-interval", "lr-warmup-iters", "lr-decay-iters", "lr-wsd-decay-iters")
_IN_SAMPLES = ("train-samples", "lr-warmup-samples", "lr-decay-samples", "lr-wsd-decay-samples")
TOKENIZER_FLAG = re.compile(r"(.*-)?(tokenizer|tiktoken).*|(vocab|merge)-file")
_BLEND = ("data-path", "data-args-path", "per-split-data-args-path", "mock-data", "split")
_FEWEST_TOKENS = 16384
_HELD_OUT_SHARE, _MOST_HELD_OUT_BYTES, _SHORTEST_REPEAT = 0.05, 16 << 20, 32
_PROBES, _PROBE_BYTES = 8, 512
_NO_SHARED_SET = "The arms have no held-out set in common"


def with_held_out_files(config: Config) -> Config:
    """Turn `data-path` into `train-data-path` beside a `valid-data-path`, since Megatron takes no mix."""

    def split_up(arm: Arm) -> Arm:
        arm_flags = flags.layered(config, arm)
        if not arm_flags.keys() >= {"valid-data-path", "data-path"}:
            return arm
        kept = {name: value for name, value in arm.flags.items() if flags.normal(name) != "data-path"}
        return dataclasses.replace(
            arm, flags=kept | {"train-data-path": arm_flags["data-path"], "split": None}
        )

    return dataclasses.replace(config, baseline=split_up(config.baseline), arm=split_up(config.arm))


def as_ablation(pair: ArmPair, config: Config, values: tuple[Values, Values]) -> ArmPair:
    """Give both runs the baseline's tokens and one evaluation. `config` holds none of the `values`."""
    arms = (config.baseline, config.arm)
    untuned = [flags.merged(config, arm) for arm in arms]
    tokens = _tokens(untuned[0], flags.last_step(untuned[0], 0))
    runs, notes = [], []
    for arm, run, tuned in zip(arms, (pair.baseline, pair.candidate), values, strict=True):
        with about_arm(run.arm):
            runs.append(
                _with_tokens(run, tokens, tuned, is_own_length=arm is config.arm and _has_own_length(arm))
            )
        notes += equal_tokens.notes(run, runs[-1], tokens)
    evaluating = _evaluating_scripts if runs[0].script else _evaluating_built_in
    baseline, candidate = evaluating(runs, untuned, config)
    return ArmPair(baseline, candidate, [*pair.notes, *notes])


def _has_own_length(arm: Arm) -> bool:
    return any(flags.normal(name) in _LENGTHS and value for name, value in arm.flags.items())


def _tokens(arm_flags: Flags, steps: int) -> int:
    has_schedule = batch_schedule.FLAG in arm_flags
    samples = (
        flags.schedule(arm_flags).samples_in(steps) if has_schedule else steps * flags.first_batch(arm_flags)
    )
    return samples * flags.count(arm_flags, "seq-length")


def _steps_for(arm_flags: Flags, tokens: int) -> int:
    samples = tokens / flags.count(arm_flags, "seq-length")
    if batch_schedule.FLAG in arm_flags:
        return flags.schedule(arm_flags).steps_for(round(samples))
    return max(1, round(samples / flags.first_batch(arm_flags)))


def _with_tokens(run: RunSpec, tokens: int, tuned: Values, *, is_own_length: bool) -> RunSpec:
    """Stretch the run, and its schedule with it, to so many tokens."""
    if (planned := _tokens(run.flags, run.last_step)) == tokens:
        return run
    if is_own_length:
        equal_tokens.check(planned, tokens, "Leave its own length out, and twinrun sets it.")
        return run
    steps = _steps_for(run.flags, tokens)
    stretched = dict(run.flags)
    for names, factor in ((_IN_STEPS, steps / run.last_step), (_IN_SAMPLES, tokens / planned)):
        schedule = {name: int(float(str(run.flags[name]))) for name in names if name in run.flags}
        stretched |= equal_tokens.stretched(schedule, factor, tuned)
    last_step = flags.last_step(stretched, 0)
    equal_tokens.check(_tokens(stretched, last_step), tokens, equal_tokens.CHOOSE_STEPS)
    return dataclasses.replace(run, flags=stretched, last_step=last_step)


def _evaluating_built_in(runs: list[RunSpec], untuned: list[Flags], config: Config) -> list[RunSpec]:
    if config.arm.data.bytes_per_token:
        raise InputError("The built-in trainer reads bytes, so it has no use for data.bytes_per_token.")
    if any(run.flags.keys() & {"valid-data-path", "split"} for run in runs):
        raise InputError("The built-in trainer takes its held-out text as data.held_out=FILE, not as a flag.")
    texts = list({run.data.digest: run.data for run in runs if run.data}.values())
    if config.data.held_out:
        text, training_bytes = sources.text(config.data.held_out, key="data.held_out"), None
        for trained_on in texts:
            _refuse_leak(text, trained_on)
    elif len(texts) > 1:
        raise InputError(f"{_NO_SHARED_SET}, since they read other texts. Add data.held_out=FILE.")
    else:
        text, training_bytes = _own_end(texts[0])
    # The arm with the longer context is evaluated on the other's.
    length = min(flags.count(arm_flags, "seq-length") for arm_flags in untuned)
    whole = (Path(text.path).stat().st_size - 1) // length
    sequences = min(
        whole, max(_FEWEST_TOKENS // length, equal_tokens.DEFAULT_BATCHES * flags.first_batch(untuned[0]))
    )
    if sequences < 1:
        raise InputError(
            f"Less than one sequence of {length} bytes is held out in {text.name}. Give a longer text, on "
            "which no arm trains, as data.held_out=FILE."
        )
    if any(flags.count(run.flags, "seq-length") < length for run in runs):
        raise InputError(
            f"The arms are evaluated on {length} tokens at a time, so seq-length cannot be less."
        )
    held_out = HeldOut(
        name=f"{sequences:,} sequences of {length} bytes from {text.name}",
        training_bytes=training_bytes,
        sequences=sequences,
        length=length,
    )
    return [dataclasses.replace(run, held_out=held_out, held_out_text=text) for run in runs]


def _own_end(text: Source) -> tuple[Source, int]:
    """Hold out the end of a text, less the lines that also come before it. Return it and where it starts."""
    size, file = Path(text.path).stat().st_size, sources.cache() / f"held-out-{text.digest}.txt"
    start = size - min(int(size * _HELD_OUT_SHARE), _MOST_HELD_OUT_BYTES)
    if not file.is_file():
        with Path(text.path).open("rb") as whole:
            whole.seek(start)
            lines = whole.readlines()
            long, repeated = {line for line in lines if len(line) >= _SHORTEST_REPEAT}, set()
            whole.seek(0)
            while (line := whole.readline(_MOST_HELD_OUT_BYTES)) and whole.tell() <= start:
                repeated |= long & {line}
        sources.cache().mkdir(parents=True, exist_ok=True)
        write_whole(file, b"".join(line for line in lines if line not in repeated))
    return dataclasses.replace(sources.text(str(file)), name=f"the end of {text.name}"), start


def _refuse_leak(held_out: Source, trained_on: Source) -> None:
    """Look for a few stretches of the held-out text in the training text. One alone may be boilerplate."""
    sizes = [Path(text.path).stat().st_size for text in (held_out, trained_on)]
    if not all(sizes):
        return
    with (
        Path(held_out.path).open("rb") as probed,
        Path(trained_on.path).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as training,
    ):
        found = 0
        for index in range(_PROBES):
            probed.seek(max(0, sizes[0] - _PROBE_BYTES) * index // (_PROBES - 1))
            found += training.find(probed.read(_PROBE_BYTES)) >= 0
    if found > 1:
        raise InputError(f"{held_out.name} is not held out: its text is also in {trained_on.name}.")


def _evaluating_scripts(runs: list[RunSpec], untuned: list[Flags], config: Config) -> list[RunSpec]:
    for name in ("eod-mask-loss", "full-validation"):
        if (name in runs[0].flags) != (name in runs[1].flags):
            raise InputError(f"With --{name} in one arm, the arms would not evaluate the same tokens.")
    if any("multiple-validation-sets" in run.flags for run in runs):
        raise InputError(
            "An ablation is judged on one held-out set. Add +flags.multiple-validation-sets=null."
        )
    name = _validation_set(runs[0])
    _validation_set(runs[1])
    rates = _bytes_per_token(runs, config)
    name = config.data.held_out or name
    samples = equal_tokens.evaluated_samples(
        int(str(untuned[0].get("eval-iters", 0))), list(map(_evaluation_batch, untuned))
    )
    tokens = _tokens(runs[0].flags, runs[0].last_step)
    steps = [_steps_for(arm_flags, tokens) for arm_flags in untuned]
    evaluating = []
    for run, rate in zip(runs, rates, strict=True):
        evaluation: Flags = {
            "eval-iters": math.ceil(samples / _evaluation_batch(run.flags)),
            "eval-interval": equal_tokens.evaluation_interval(run.last_step, steps),
        }
        kept_flags = {name: value for name, value in run.flags.items() if name != "start-eval-at-iter"}
        held_out = HeldOut(name=name, bytes_per_token=rate)
        evaluating.append(dataclasses.replace(run, flags=kept_flags | evaluation, held_out=held_out))
    return evaluating


def _evaluation_batch(arm_flags: Flags) -> int:
    return flags.count(arm_flags, "eval-global-batch-size", flags.first_batch(arm_flags))


def _words(run: RunSpec, name: str) -> list[str]:
    value = run.flags.get(name, [])
    return list(map(str, value if isinstance(value, list) else [value]))


def _datasets(run: RunSpec, name: str) -> list[str]:
    """Return the flag's datasets by their digests, among any weights."""
    return [run.inputs.get(word, word) for word in _words(run, name)]


def _validation_set(run: RunSpec) -> str:
    """Name the data that the script holds out, and refuse a run that holds out none."""
    if files := _words(run, "valid-data-path"):
        for name in run.flags.keys() & {"data-args-path", "per-split-data-args-path"}:
            raise InputError(
                f"Megatron ignores valid-data-path beside {name}. Give {run.arm}'s blend as train-data-path."
            )
        trained_on = set(_datasets(run, "train-data-path"))
        for prefix in (word for word in files if run.inputs.get(word) in trained_on):
            raise InputError(f"{prefix} is not held out: {run.arm} also trains on it.")
        return " ".join(files)
    if "mock-data" in run.flags:
        return "Megatron's mock validation data"
    if "per-split-data-args-path" in run.flags:
        return f"the validation blend of {run.flags['per-split-data-args-path']}"
    shares = re.findall(r"[.\d]+", str(run.flags.get("split", "")))
    if "train-data-path" in run.flags or len(shares) < 2 or not shares[1].strip("0."):
        raise InputError(
            f"{_NO_SHARED_SET}: {run.arm} holds out no data. Add +flags.valid-data-path=PREFIX, or a share "
            "for validation, as in \"+flags.split='95,5,0'\"."
        )
    return f"the validation split of {' '.join(_words(run, 'data-path') or _words(run, 'data-args-path'))}"


def _bytes_per_token(runs: list[RunSpec], config: Config) -> list[float | None]:
    """Return None for arms with one tokenizer. Either way, refuse arms that evaluate other data."""
    given = [arm.data.bytes_per_token for arm in (config.baseline, config.arm)]
    ours, theirs = (
        {name: _datasets(run, name) for name in run.flags if TOKENIZER_FLAG.fullmatch(name)} for run in runs
    )
    decisive = ("valid-data-path",) if all("valid-data-path" in run.flags for run in runs) else _BLEND
    is_shared = all(_datasets(runs[0], name) == _datasets(runs[1], name) for name in decisive)
    # A NullTokenizer does not show how the data was tokenized, so the user has to say that.
    if ours == theirs and not any(given) and not config.data.held_out:
        if not is_shared:
            raise InputError(
                f"{_NO_SHARED_SET}, since they validate on other data. Add +flags.valid-data-path=PREFIX, "
                "a dataset on which neither trains."
            )
        return given
    prefixes = [_words(run, "valid-data-path") for run in runs]
    if is_shared or any(
        len(run_prefixes) != 1 or run_prefixes[0] not in run.inputs
        for run_prefixes, run in zip(prefixes, runs, strict=True)
    ):
        raise InputError(
            "Bits per byte are for arms with other tokenizers. Each then needs one valid-data-path of its "
            "own: the same held-out text, as its tokenizer reads it. Arms with one tokenizer need only "
            "+flags.valid-data-path=PREFIX."
        )
    counts = [corpus.documents_and_tokens(run_prefixes[0]) for run_prefixes in prefixes]
    if counts[0][0] != counts[1][0]:
        raise InputError(
            f"{_NO_SHARED_SET}: their valid-data-path hold {counts[0][0]:,} and {counts[1][0]:,} documents."
        )
    if any(given):
        return given
    if not config.data.held_out:
        raise InputError(
            "The arms' tokenizers differ, so they are compared in bits per byte. Add data.held_out=FILE, the "
            "text or JSON Lines from which both valid-data-path were made."
        )
    size = _text_bytes(Path(sources.text(config.data.held_out, key="data.held_out").path))
    return [size / tokens for _, tokens in counts]


def _text_bytes(file: Path) -> int:
    """Count a plain text's bytes, or those under `text` in the JSON Lines that Megatron preprocesses."""
    size = file.stat().st_size
    if file.suffix in (".json", ".jsonl"):
        try:
            with file.open("rb") as lines:
                size = sum(len(json.loads(line)["text"].encode()) for line in lines if line.strip())
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f'data.held_out: each line of {file} must be like {{"text": "..."}}.') from None
    if not size:
        raise InputError(f"data.held_out: {file} holds no text.")
    return size
