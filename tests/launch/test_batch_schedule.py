"""Recipes whose global batch size changes on the way."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from twinrun.configs.compose import compose
from twinrun.errors import InputError
from twinrun.frameworks.megatron.arms.batch_schedule import BatchSchedule
from twinrun.launch.plan.planner import plan
from twinrun.workflows.verdict import check_declared

GROWING = (
    *("trainer=megatron", "arm=tp1", "+flags.global-batch-size=null", "+flags.train-samples=1600"),
    "+flags.step-batch-size-schedule='0:8, 3.2k:12'",
)


@settings(derandomize=True, max_examples=50)
@given(st.dictionaries(st.integers(1, 90), st.integers(1, 30), max_size=3), st.integers(1, 150))
def test_steps_and_samples_are_those_of_counting_one_by_one(later, wanted):
    sizes = {0: 3, **later}
    schedule = BatchSchedule.parse(" ".join(f"{2 * start}:{size}" for start, size in sizes.items()), 2)
    steps = samples = 0
    while samples < wanted:
        steps, samples = steps + 1, samples + sizes[max(start for start in sizes if start <= samples)]
    assert (schedule.steps_for(wanted), schedule.samples_in(steps)) == (steps, samples)


@pytest.mark.parametrize("text", ["", "256", "1B:256", "0:0", "0:256 soon:512"])
def test_a_schedule_that_cannot_be_read_is_refused(text):
    with pytest.raises(InputError, match="must read like"):
        BatchSchedule.parse(text, 8)


def test_the_length_the_micro_batch_and_the_windows_tokens_follow_the_schedule():
    def checked(window):
        (planned,) = plan(compose([*GROWING, f"window='{window}'"]), []).comparisons
        run = planned.baseline[0]
        check_declared(
            planned, {spec.id: {"global_batch_size": "4", "seq_length": "8"} for spec in planned.runs(1)}
        )
        return run.last_step, run.flags["micro-batch-size"]

    assert checked("6.4K:12.8K") == (50 + 100, 4)
    with pytest.raises(InputError, match="does not fit"):
        checked("6.4K:14K")


def test_layouts_that_derive_other_unused_batch_sizes_are_matched(launch):
    sizes = "+flags.micro-batch-size=2", "world_size=2", "+flags.train-iters=null", "+flags.eval-iters=1"
    ran = launch(*GROWING, "arm=tp2", *sizes, "+flags.eval-interval=50", "replicates=1", "dry_run=true")
    assert ran.status == 0, ran.stderr
    assert "--eval-global-batch-size 8" in ran.stdout
    other = launch(
        *GROWING, "arm=tp2", *sizes[:3], "+arm.flags.step-batch-size-schedule='0:8'", "dry_run=true"
    )
    assert other.status == 2
