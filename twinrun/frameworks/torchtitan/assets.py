"""A byte-level tokenizer and a small text, for torchtitan's debug configs. Its wheel lacks their own."""

import functools
import json
import random
from pathlib import Path

from twinrun.formats.spec import digest_of
from twinrun.formats.stored_files import write_whole

TOKENIZER, TEXT = "tokenizer", "text"
TRAINING_PART, HELD_OUT_PART = "training-part", "held-out-part"
_HELD_OUT_SHARE = 0.05


def digest() -> str:
    """Hash the built-in tokenizer and text. The text changes with Python's version."""
    return digest_of(_contents())


def write(folder: Path, *, parted: bool = False) -> None:
    """Write the tokenizer and the text. With `parted`, the text is also written in two parts."""
    for name, content in (_contents() | (_parts() if parted else {})).items():
        if not (file := folder / name).is_file():
            file.parent.mkdir(parents=True, exist_ok=True)
            write_whole(file, content.encode())


def _parts() -> dict[str, str]:
    lines = _contents()[f"{TEXT}/train.jsonl"].splitlines(keepends=True)
    held_out = lines[-int(len(lines) * _HELD_OUT_SHARE) :]
    # Python's help repeats some of its paragraphs.
    repeated = set(held_out)
    return {
        f"{TRAINING_PART}/train.jsonl": "".join(line for line in lines if line not in repeated),
        f"{HELD_OUT_PART}/train.jsonl": "".join(held_out),
    }


@functools.cache
def _contents() -> dict[str, str]:
    from pydoc_data.topics import topics

    paragraphs = [
        paragraph
        for topic in sorted(topics)
        for paragraph in topics[topic].split("\n\n")
        if paragraph.strip()
    ]
    # torchtitan reads a dataset from its start, and would spend a short run on one topic.
    random.Random(0).shuffle(paragraphs)
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"<s>": 256, "</s>": 257}
    tokenizer = {
        "version": "1.0",
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
        "decoder": {"type": "ByteFallback"},
    }
    return {
        f"{TOKENIZER}/tokenizer.json": json.dumps(tokenizer),
        f"{TOKENIZER}/tokenizer_config.json": json.dumps({"bos_token": "<s>", "eos_token": "</s>"}),
        f"{TEXT}/train.jsonl": "".join(json.dumps({"text": paragraph}) + "\n" for paragraph in paragraphs),
    }
