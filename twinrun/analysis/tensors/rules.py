"""Compare the update rules that were observed in two arms."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from twinrun.formats.audit import Audit, LogRecord, RuleFinding
from twinrun.formats.tensor_names import grouped, pattern

Json = Mapping[str, Any]
Role = Literal["baseline", "candidate"]
Difference = tuple[str, str, str]
"""A rule, and what the baseline and the candidate have for it."""

STEP = "step"
"""The rule of a finding in which one arm's optimizer cannot take a step at all."""

_FUSED = re.compile(
    r"\.(linear_qkv|linear_(q|kv)_up_proj|linear_q_proj|linear_kv_down_proj|in_proj)\.weight$"
)
_EXPERT = re.compile(r"(\.experts\.(?:local_experts\.|linear_fc\d\.(?:weight|bias)))\d+")
_NEVER_CHECKED = (
    "Values: initial weights, batches, the forward pass, gradients, clipping and all communication. "
    "`twinrun diff` compares those.",
    "Which rows go into each orthogonalized matrix, and any rank but the first of each pipeline stage.",
)


def compare_rules(baseline: Json, candidate: Json) -> Audit:
    """Audit two arms' update rules, as the harness observed them."""
    arms: dict[Role, Json] = {"baseline": baseline, "candidate": candidate}
    ours, theirs = baseline["parameters"], candidate["parameters"]
    if baseline["expert_ranks"] != candidate["expert_ranks"]:
        ours, theirs = _with_experts_of(ours, theirs), _with_experts_of(theirs, ours)
    names = list({**ours, **theirs})
    named: dict[Difference, list[str]] = {}
    for name in names:
        for difference in _differences(ours.get(name), theirs.get(name)):
            named.setdefault(difference, []).append(name)
    return Audit(
        baseline=baseline["name"],
        candidate=candidate["name"],
        findings=[
            RuleFinding(heading, rule, old, new, members)
            for (rule, old, new), group in named.items()
            for heading, members in grouped(group).items()
        ],
        parameters_compared=len(names),
        notes=list(_notes(ours, theirs)),
        records=[record for role, arm in arms.items() for record in _records(role, arm)],
        not_checked=[*(gap for role, arm in arms.items() for gap in _gaps(role, arm)), *_NEVER_CHECKED],
    )


def _with_experts_of(rules: Json, other: Json) -> Json:
    """Add a rule for each expert that only the `other` arm's rank holds.

    An expert on another rank is taken to follow the rule of this rank's first.
    """
    firsts = {name: _EXPERT.sub(r"\g<1>0", name) for name in other}
    return {**{name: rules[first] for name, first in firsts.items() if first in rules}, **rules}


def _differences(baseline: Json | None, candidate: Json | None) -> Iterator[Difference]:
    if baseline is None or candidate is None:
        old_size, new_size = (
            "absent" if rule is None else _size(rule["shape"]) for rule in (baseline, candidate)
        )
        yield "parameter", old_size, new_size
        return

    def differing(rule: str, read: Callable[[Json], str]) -> list[Difference]:
        old, new = read(baseline), read(candidate)
        return [] if old == new else [(rule, old, new)]

    yield from (resized := differing("shape", lambda rule: _size(rule["shape"])))
    yield from (replaced := differing("optimizer", lambda rule: rule["optimizer"] or "none"))
    if replaced or baseline["optimizer"] is None:
        return
    old, new = _settings(baseline), _settings(candidate)
    yield from ((key, old[key], new[key]) for key in old if key in new and old[key] != new[key])
    yield from differing("precision", lambda rule: rule["dtype"])
    if not resized and ("raises" in baseline) != ("raises" in candidate):
        yield from differing(STEP, lambda rule: f"raises {rule['raises']}" if "raises" in rule else "runs")
    if resized or "unobserved" in baseline or "unobserved" in candidate:
        return
    if baseline["state_dtypes"] and candidate["state_dtypes"]:
        yield from differing("state precision", lambda rule: ", ".join(rule["state_dtypes"]))
    if split := differing("split", _split):
        yield from split
    elif None not in (*_scales(baseline), *_scales(candidate)) and (scale := differing("scale", _scale)):
        yield from scale
        if _counts_padding(baseline) or _counts_padding(candidate):
            yield from differing("padding", _describe_padding)


def _settings(rule: Json) -> dict[str, str]:
    options = {f"Newton-Schulz {key}": str(value) for key, value in rule.get("newton_schulz", {}).items()}
    return {**rule["hyperparameters"], **options}


def _matrices(rule: Json) -> Counter[tuple[int, int]]:
    """Count the matrices of each shape that all the ranks orthogonalize. Rows of padding are not counted."""
    seen: Counter[tuple[int, int]] = Counter()
    for matrix in rule["matrices"]:
        rows, columns = matrix["shape"]
        seen[rows - _counts_padding(rule) * rule["padding_rows"], columns] += matrix["count"]
    covered = sum(rows * columns * count for (rows, columns), count in seen.items())
    ranks = math.ceil(math.prod(rule["shape"]) / covered) if covered else 0
    return Counter({shape: count * ranks for shape, count in seen.items()})


def _counts_padding(rule: Json) -> bool:
    padded = rule["shape"][0] + rule["padding_rows"]
    return rule["padding_rows"] > 0 and [matrix["shape"][0] for matrix in rule["matrices"]] == [padded]


def _split(rule: Json) -> str:
    matrices = _matrices(rule)
    if matrices.total() < 2:
        return f"not split: {_size(next(iter(matrices)))}" if matrices else "not orthogonalized"
    parts = (f"{count} of {_size(shape)}" for shape, count in matrices.items())
    return f"{matrices.total()} matrices: {', '.join(parts)}"


def _scales(rule: Json) -> list[float | None]:
    return [matrix["scale"] for matrix in rule["matrices"]] or [rule["step"]]


def _scale(rule: Json) -> str:
    return ", ".join(dict.fromkeys(f"{scale:.6g}" for scale in _scales(rule)))


def _describe_padding(rule: Json) -> str:
    if not rule["padding_rows"]:
        return "none"
    fate = "orthogonalized with the weight" if _counts_padding(rule) else "left out"
    return f"{rule['padding_rows']} rows, {fate}"


def _size(shape: Any) -> str:
    return " x ".join(map(str, shape))


def _notes(baseline: Json, candidate: Json) -> Iterator[str]:
    def is_whole(rule: Json) -> bool:
        return "matrices" in rule and _matrices(rule).total() == 1

    fused = (name for name in baseline if _FUSED.search(name) and name in candidate)
    for heading in grouped(name for name in fused if is_whole(baseline[name]) and is_whole(candidate[name])):
        yield f"{heading} fuses several projections, and both arms orthogonalize it as one matrix."
    for role, rules in (("baseline", baseline), ("candidate", candidate)):
        for heading, members in grouped(name for name in rules if rules[name]["padding_rows"]).items():
            yield f"The {role} pads {heading} with {rules[members[0]]['padding_rows']} rows."


def _records(role: Role, arm: Json) -> Iterator[LogRecord]:
    alike: dict[str, list[Json]] = {}
    for record in arm["records"]:
        alike.setdefault(pattern(record["message"]), []).append(record)
    for records in alike.values():
        yield LogRecord(role, records[0]["level"], records[0]["message"], len(records))


def _gaps(role: str, arm: Json) -> Iterator[str]:
    gaps: dict[str, list[str]] = {}
    for name, rule in arm["parameters"].items():
        if "unobserved" in rule:
            reason = f"split and scale in the {role}, whose step cannot be followed ({rule['unobserved']})"
            gaps.setdefault(reason, []).append(name)
        elif rule["optimizer"] and None in _scales(rule):
            gaps.setdefault(f"scale in the {role}, whose arithmetic cannot be followed", []).append(name)
    for reason, names in gaps.items():
        yield f"The {reason}, of {', '.join(grouped(names))}."
    if arm["expert_ranks"] > 1:
        yield f"The {role}'s experts on other ranks than the first."
