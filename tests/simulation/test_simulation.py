"""The simulation, on the seeds that CI runs. `scripts/simulate` runs more, and longer."""

import os
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack

import pytest

from tests.simulation.world import AT_COMMITS, FAULTS, SHARD_FAULTS, World, simulate
from tests.support.events import ROOT
from tests.support.processes import environment

SEEDS, STEPS = 50, 50


@pytest.mark.slow
def test_every_invariant_holds_after_every_step_and_healing_makes_progress(redis_url):
    runs = (simulate(redis_url, seed, STEPS) for seed in range(SEEDS))
    counts = sum((each.counts for each in runs), Counter())
    counts["rebootstrap"] += counts["closed a hole"]  # In short runs, most come only with the healing.
    assert {
        *FAULTS,
        *SHARD_FAULTS,
        *AT_COMMITS,
        "closed a hole",
        "collected under faults",
        "completed a receipt",
    } <= set(+counts)


@pytest.mark.slow
def test_at_full_length(redis_url):
    """`test_mutations` names a seed to start from, and lets it search on until a check fails."""
    first = os.environ.get("SEARCH_FROM_SEED")
    for seed in range(int(first), int(first) + 100) if first else range(4):
        assert simulate(redis_url, seed).trace[-1].startswith("digest")


@pytest.mark.slow
def test_the_runbook_starts_regions_that_all_have_a_hole_before_any_has_served(redis_url):
    with ExitStack() as stack:
        world = World(stack, redis_url, 517)
        world.is_calm = True
        while world.unsent:
            world.do_send(world.rng.choice(world.sites))
        for mirror in world.mirrors:
            world._copy(mirror, is_whole=True)
            broker, partition = mirror.target
            broker.logs[partition].start = 1
        world.run(0)
        assert world.counts["accepted a hole"] == 1


@pytest.mark.slow
def test_a_seed_gives_the_same_run_in_another_process(redis_url):
    program = f"from tests.simulation.world import simulate; print(simulate({redis_url!r}, 2).trace)"
    traces = {
        subprocess.check_output(
            [sys.executable, "-c", program], cwd=ROOT, env=environment(PYTHONHASHSEED=each)
        )
        for each in "12"
    }
    assert len(traces) == 1
