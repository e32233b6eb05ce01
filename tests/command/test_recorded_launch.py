"""`launch record=N`: the matching of any PyTorch trainer is checked, and the tensor is named."""

import sys
from pathlib import Path

import pytest

from twinrun.formats.results import Result

# Its seeds are fixed, as nanoGPT's are, so its reruns would be bitwise equal.
LOOP = """
import sys, torch
torch.set_num_threads(1)
torch.manual_seed(2 if "other-init" in sys.argv else 1)
model = torch.nn.Sequential(torch.nn.Embedding(32, 16), torch.nn.Tanh(), torch.nn.Linear(16, 32, bias=False))
rates = (0.03, 0.003 if "slow-head" in sys.argv else 0.03)
optimizer = torch.optim.Adam([{"params": [each], "lr": lr} for each, lr in zip(model.parameters(), rates)])
text = torch.tensor(list(open("text.txt", "rb").read())) % 32
torch.manual_seed(4 if "other-data" in sys.argv else 3)
for step in range(1, 21):
    at = torch.randint(len(text) - 9, (8, 1)) + torch.arange(8)
    loss = torch.nn.functional.cross_entropy(model(text[at]).flatten(0, 1), text[at + 1].flatten())
    optimizer.zero_grad(), loss.backward(), optimizer.step()
    print(f"step {step} loss {loss.item():.9f}")
"""


@pytest.fixture
def loop(project):
    Path("loop.py").write_text(LOOP)
    return "trainer=command", f"trainer.command={sys.executable} loop.py", "steps=20"


@pytest.mark.slow
def test_a_script_with_fixed_seeds_gets_verdicts_with_the_guilty_tensor_beside_them(loop, launch):
    ran = launch("-m", *loop, "replicates=2", "record=2", "+arm.args=[slow-head],[harmless]")
    assert ran.status == 0, ran.stderr
    spoiled, harmless = Result.load(next(ran.out.glob("experiments/*/result.json"))).comparisons
    assert (spoiled.verdict, spoiled.diff.stage, spoiled.diff.parameters) == ("worse", "update", ["2.weight"])
    assert (harmless.verdict, harmless.diff.findings) == ("equivalent", [])
    assert not any("Nothing checked" in warning for warning in spoiled.warnings)
    assert "first differ in the update of 2.weight" in ran.stdout
    assert "first differ in the update" in next(ran.out.glob("experiments/*/report.html")).read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "lack"), [("other-init", "start from the same"), ("other-data", "see the same")]
)
def test_arms_that_the_recording_shows_unmatched_get_no_verdict(loop, launch, change, lack):
    ran = launch(*loop, "replicates=1", "record=1", f"+arm.args=[{change}]")
    assert ran.status == 2 and f"did not {lack}" in ran.stderr, ran.stderr
    assert not list(ran.out.glob("experiments/*/result.json"))


def test_a_run_without_a_recording_is_trained_again_and_one_that_cannot_have_one_is_refused(project, launch):
    assert launch(*project, "replicates=2").status == 0
    ran = launch(*project, "replicates=2", "record=1")
    assert "Not reusing baseline-0, candidate-1000: its first steps were not recorded" in ran.stderr
    assert ran.status == 2 and "never stepped an optimizer" in ran.stderr


def test_emulated_ranks_cannot_be_recorded(launch):
    assert "record needs ranks=real" in launch("record=1").stderr


@pytest.mark.slow
@pytest.mark.parametrize(("release", "is_faulty"), [("0.19.2", True), ("0.21.0", False)])
def test_megatrons_own_ranks_are_recorded(launch, release, is_faulty):
    arms = ("arm=gtp2", "ranks=real", "+flags.num-layers=1", "steps=4", "replicates=2", "record=3")
    ran = launch(*arms, f"code=megatron-{release}")
    assert ran.status == 0, ran.stderr
    named = {finding["parameter"] for finding in ran.comparison["diff"]["findings"]}
    assert named == ({"decoder.layers.0.self_attention.linear_qkv.weight"} if is_faulty else set())
