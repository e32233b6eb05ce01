"""A text as one of Megatron's indexed datasets, with a byte for a token and a paragraph for a document."""

import re
import struct
from pathlib import Path

import numpy as np

from twinrun.errors import InputError
from twinrun.formats.spec import Source
from twinrun.formats.stored_files import write_whole
from twinrun.frameworks.megatron.arms import sources

_MOST_BYTES = 16 << 20
_MAGIC, _VERSION, _INT32 = b"MMIDIDX\0\0", 1, 4
_HEADER = struct.Struct("<QBQQ")


def indexed(text: Source, vocabulary: int) -> str:
    """Write the text as one of Megatron's indexed datasets.

    The prefix of the `.bin` and `.idx` files, in the cache. The last token ends each document.
    """
    prefix = sources.cache() / f"corpus-{text.digest}-{vocabulary}"
    if not Path(f"{prefix}.idx").is_file():
        with Path(text.path).open("rb") as file:
            paragraphs = re.split(rb"(?<=\n\n)", file.read(_MOST_BYTES))
        documents = [
            np.append(np.frombuffer(paragraph, np.uint8).astype(int) % vocabulary, vocabulary - 1).astype(
                "<i4"
            )
            for paragraph in paragraphs
        ]
        lengths = np.array(list(map(len, documents)), "<i4")
        offsets = (4 * (lengths.cumsum() - lengths)).astype("<i8")
        header = _MAGIC + _HEADER.pack(_VERSION, _INT32, len(documents), len(documents) + 1)
        starts = np.arange(len(documents) + 1, dtype="<i8")
        sources.cache().mkdir(parents=True, exist_ok=True)
        write_whole(Path(f"{prefix}.bin"), np.concatenate(documents).tobytes())
        write_whole(Path(f"{prefix}.idx"), header + lengths.tobytes() + offsets.tobytes() + starts.tobytes())
    return str(prefix)


def documents_and_tokens(prefix: str) -> tuple[int, int]:
    """Count what any of Megatron's indexed datasets holds, from its index."""
    with Path(f"{prefix}.idx").open("rb") as file:
        header = file.read(len(_MAGIC) + _HEADER.size)
        if not header.startswith(_MAGIC) or len(header) < len(_MAGIC) + _HEADER.size:
            raise InputError(f"{prefix}.idx is no index of Megatron's.")
        _, _, sequences, document_starts = _HEADER.unpack(header[len(_MAGIC) :])
        tokens = int(np.fromfile(file, "<i4")[:sequences].sum(dtype=np.int64))
    if not tokens:
        raise InputError(f"{prefix} holds no tokens.")
    return document_starts - 1, tokens
