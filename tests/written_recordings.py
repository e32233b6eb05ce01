"""Recordings written without torch, of a Llama-shaped model whose rows are cut among all ranks."""

import json
import zlib

import numpy as np

WIDTH, KINDS = 8192, ("weights", "gradient", "clip", "update")
LAYER = {
    **dict.fromkeys(("attention_norm", "ffn_norm"), (WIDTH,)),
    **dict.fromkeys(("wq", "wo"), (WIDTH, WIDTH)),
    **dict.fromkeys(("wk", "wv"), (WIDTH // 8, WIDTH)),
    **dict.fromkeys(("w1", "w3"), (WIDTH * 7 // 2, WIDTH)),
    "w2": (WIDTH, WIDTH * 7 // 2),
}


def place(shape, rank, ranks):
    rows, columns = (*shape, 1)[:2]
    box = [rank * rows // ranks, (rank + 1) * rows // ranks, 0, columns]
    fixed = {"blocks": [], "summand": [0, 1], "copy": 0, "bits": 23}
    return {"shape": shape, "matrix": [rows, columns], "boxes": [box], **fixed}


def write(folder, *, ranks=2, layers=1, steps=3, size=16, last_update=1.0):
    """`last_update` scales the last step's update of the model's last tensor."""
    folder.mkdir()
    names = [f"layers.{layer}.{name}.weight" for layer in range(layers) for name in LAYER]
    rows = layers * sum(size if len(shape) > 1 else 1 for shape in LAYER.values())
    for rank in range(ranks):
        places = [place(shape, rank, ranks) for shape in LAYER.values()]
        tables = [{"names": names, "place_of": list(range(len(LAYER))) * layers, "places": places}]
        lines = [
            {"format_version": 1, "rank": rank, "ranks": ranks, "size": size, "steps": steps, "nudge": 0}
        ]
        numbers = np.random.default_rng(rank).standard_normal((rows, size), np.float32)
        with (folder / f"rank-{rank:06}.f32").open("wb") as file:
            for step in range(1, steps + 1):
                sections = {}
                for kind in KINDS:
                    numbers[-size:] *= last_update if (step, kind) == (steps, "update") else 1
                    sections[kind] = {"table": 0, "offset": file.tell(), "crc32": zlib.crc32(numbers)}
                    file.write(numbers)
                batch = {"inputs": {"length": 8, "is_exact": True, "fingerprints": [step * ranks + rank]}}
                facts = {"step": step, "batch": batch, "bits": 23, "nudged_bits": 52, "optimizers": ["AdamW"]}
                lines.append({**facts, "tables": tables if step == 1 else [], "sections": sections})
        (folder / f"rank-{rank:06}.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return folder
