"""The simulation, on the seeds that CI runs. `scripts/simulate` runs more."""

import subprocess
import sys
from collections import Counter

import pytest

from tests.processes import environment
from tests.simulation.world import AT_COMMITS, FAULTS, simulate
from tests.support import ROOT

SEEDS, PER_TEST = 200, 40


@pytest.mark.parametrize("first", range(0, SEEDS, PER_TEST))
def test_every_invariant_holds_after_every_step_and_healing_makes_progress(redis_url, first):
    counts = sum((simulate(redis_url, seed).counts for seed in range(first, first + PER_TEST)), Counter())
    assert {*FAULTS, *AT_COMMITS, "closed a hole", "collected under faults", "completed a receipt"} <= set(
        counts
    )


def test_a_seed_gives_the_same_run_in_another_process(redis_url):
    program = "from tests.simulation.world import simulate\n"
    program += f"print([simulate({redis_url!r}, seed).trace for seed in range(3)])"
    traces = {
        subprocess.check_output(
            [sys.executable, "-c", program], cwd=ROOT, env=environment(PYTHONHASHSEED=each)
        )
        for each in "12"
    }
    assert len(traces) == 1
