"""The two searches, against an oracle that knows the answer."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic_runs import SD, arm, edited

from twinrun import compare
from twinrun.analysis.comparing.result import result_of
from twinrun.analysis.search.commits import CommitSearch
from twinrun.analysis.search.sides import side_of
from twinrun.analysis.search.subsets import needed_among
from twinrun.configs import spelling
from twinrun.configs.compose import compose
from twinrun.configs.schema import Arm, Code
from twinrun.frameworks.differences import between, differences
from twinrun.frameworks.megatron.arms import flags

quick = settings(max_examples=150, derandomize=True, deadline=None)


def searched(parents, first_bad, broken=()):
    has_it = {first_bad}
    for commit, commit_parents in parents.items():
        has_it |= {commit} if has_it.intersection(commit_parents) else set()
    search, tried = CommitSearch(parents), []
    while commit := search.next_commit():
        tried.append(commit)
        search.mark(commit, "cannot run" if commit in broken else "differs" if commit in has_it else "same")
    return search.candidates, tried


def line(length):
    return {str(number): [str(number - 1)] for number in range(1, length + 1)}


@st.composite
def histories(draw):
    parents = {}
    for number in range(1, draw(st.integers(1, 30)) + 1):
        parents[str(number)] = list(
            map(str, draw(st.sets(st.integers(0, number - 1), min_size=1, max_size=2)))
        )
    tips = parents.keys() - {parent for commit_parents in parents.values() for parent in commit_parents}
    return {**parents, "merge": sorted(tips)}


@quick
@given(histories(), st.data())
def test_the_guilty_commit_is_never_ruled_out_and_only_broken_ones_stay_beside_it(parents, data):
    guilty = data.draw(st.sampled_from(list(parents)))
    broken = data.draw(st.sets(st.sampled_from(list(parents)), max_size=4))
    candidates, tried = searched(parents, guilty, broken)
    assert guilty in candidates and set(candidates[:-1]) <= broken
    assert len(tried) == len(set(tried))


def test_a_line_of_commits_is_halved_and_a_broken_stretch_is_left_quickly():
    for guilty in map(str, range(1, 201, 7)):
        candidates, tried = searched(line(200), guilty)
        assert (candidates, len(tried) <= 8) == ([guilty], True)
    candidates, tried = searched(line(200), "30", broken=set(map(str, range(70, 131))))
    assert (candidates, len(tried) <= 14) == (["30"], True)


@quick
@given(
    st.lists(st.frozensets(st.sampled_from("abcdefghijkl"), min_size=1, max_size=3), min_size=1, max_size=3)
)
def test_the_settings_found_are_one_whole_cause(causes):
    tried = set()

    def differs(taken):
        tried.add(taken)
        return any(cause <= taken for cause in causes)

    found = frozenset(needed_among("abcdefghijkl", differs))
    assert len(tried) <= 6 * len(found)
    assert found in causes and not any(cause < found for cause in causes)


def test_a_setting_that_only_let_an_innocent_one_run_is_left_out():
    def differs(taken):
        return "guilty" in taken and ("dependent" not in taken or "needed" in taken)

    assert needed_among(["dependent", "guilty", "needed"], differs) == ["guilty"]


def against(good, runs):
    return result_of([compare(good, runs)]).comparisons[0]


@pytest.mark.parametrize(
    ("offset", "sd", "side"),
    [
        (0, SD, "same"),
        (0.01, SD, "differs"),
        (0, 0.01, "unclear"),
        (0.01, 0.01, "unclear"),
        (0.007, SD, "differs"),
        # Each of these is a real change, and not the one that is searched for.
        (0.001, SD, "same"),
        (-0.001, SD, "same"),
        (-0.01, SD, "same"),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_trial_is_placed_only_where_the_loss_shows_it(offset, sd, side, sign):
    good = arm("good")
    ends = against(good, arm("bad", sign * 0.01))
    assert side_of(against(good, arm("tried", sign * offset, sd=sd)), ends, 10) == side


def test_a_trial_that_diverges_differs_only_where_the_bad_end_alone_does():
    def diverged(runs):
        return [edited(runs[0], np.s_[500:], math.nan), *runs[1:]]

    good = arm("good")
    ends = against(good, diverged(arm("bad")))
    assert side_of(against(good, diverged(arm("tried"))), ends, 10) == "differs"
    assert side_of(against(good, diverged(arm("tried"))), against(good, arm("bad", 0.01)), 10) == "unclear"
    assert side_of(against(diverged(good), arm("tried")), ends, 10) == "unclear"
    assert side_of(against(good, arm("tried")), ends, 10) == "same"
    assert side_of(against(good, arm("tried", sd=0.01)), ends, 10) == "unclear"


def test_any_arm_can_be_spelled_as_overrides():
    awkward = ["1e3", "true", "a,b", "it's", "${x}", "", "[0,1]*2", "Ett|tL", "C:\\d"]
    made = Arm(
        name="0123",
        flags={"lr": 1e-5, "on": True, "gone": None, "--with_dashes": 2, "spec": awkward},
        env={"NVTE_FUSED_ATTN": "0", "UNSET": None},
        args=["--lr", "010", "a b,c"],
        parallel=False,
        world_size=2,
        code=Code(path="my folder", rev="main^{commit}"),
    )
    assert compose(list(spelling.arm_overrides("baseline", made))).shared.baseline == made


def test_the_arm_between_two_takes_each_setting_whole():
    config = compose(
        [
            *("arm=recipe", "baseline=single", "+flags.tensor-model-parallel-size=2"),
            *(
                "+arm.flags.lr_warmup_iters=3",
                "+arm.flags.clip-grad=null",
                "+baseline.env.A=1",
                "+arm.env.B=2",
            ),
        ]
    ).shared
    names = list(differences(config))
    assert sorted(names) == [
        "A",
        "B",
        "clip-grad",
        "lr-warmup-iters",
        "parallel",
        "tensor-model-parallel-size",
    ]
    everything, parallel = between(config, names, "all"), between(config, ["parallel"], "one")
    assert (flags.layered(config, everything), everything.env) == (
        flags.layered(config, config.arm),
        {"B": 2},
    )
    assert flags.layered(config, parallel) == flags.layered(config, config.baseline)
    warmed = flags.layered(config, between(config, ["lr-warmup-iters"], "one"))
    assert (warmed["lr-warmup-iters"], "lr-warmup-fraction" in warmed) == (3, False)


def test_a_commands_words_are_grouped_by_their_option():
    words = "+arm.args=[--lr,-0.1,--fast,--set,a=1,--size=2,model.depth=3]"
    config = compose(["trainer=command", words, "+baseline.args=[--lr,1,--size=2]"]).shared
    assert list(differences(config)) == ["lr", "fast", "set", "a", "model.depth"]
    assert between(config, ["set", "a"], "one").args == ["--lr", "1", "--set", "a=1", "--size=2"]


@pytest.mark.parametrize(
    ("words", "settings"),
    [
        ("--fast,lr=0.1", {"fast": ["--fast"], "lr": ["lr=0.1"]}),
        (
            "--fast,activation-checkpoint:full",
            {"fast": ["--fast"], "activation-checkpoint": ["activation-checkpoint:full"]},
        ),
        ("--set,a=1,--set,b=2", {"a": ["--set", "a=1"], "b": ["--set", "b=2"]}),
        ("--lr,0.1,--device,cuda:0", {"lr": ["--lr", "0.1"], "device": ["--device", "cuda:0"]}),
    ],
)
def test_a_setting_is_not_taken_for_the_value_of_the_switch_before_it(words, settings):
    config = compose(["trainer=command", f"+arm.args=[{words}]"]).shared
    assert {name: between(config, [name], "one").args for name in differences(config)} == settings
