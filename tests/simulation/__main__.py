"""Runs many seeds of the simulation. Exits 1 if one fails, and prints each that does."""

import argparse
import os
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import Value

from materializer.sandbox.redis_server import RedisServer
from tests.simulation.world import STEPS, simulate

SEEDS_PER_JOB = 25


def keep_to_one_core(started):
    """Pin this process, and so its Redis. They take turns, and waking another core for each is slow."""
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        with started.get_lock():
            os.sched_setaffinity(0, [cores[started.value % len(cores)]])
            started.value += 1


def run(steps, seeds):
    counts = Counter()
    with RedisServer() as redis:
        for seed in seeds:
            try:
                counts += simulate(redis.url, seed, steps).counts
            except Exception:
                counts["failed"] += 1
                print(traceback.format_exc(limit=-3), flush=True)
    return counts + Counter(seeds=len(seeds))


def main():
    parser = argparse.ArgumentParser(prog="scripts/simulate", description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--steps", type=int, default=STEPS, help="under faults, before healing")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    seeds, total = range(options.first, options.first + options.seeds), Counter()
    with ProcessPoolExecutor(options.jobs, initializer=keep_to_one_core, initargs=(Value("i"),)) as pool:
        for counts in pool.map(
            partial(run, options.steps),
            [seeds[at : at + SEEDS_PER_JOB] for at in range(0, len(seeds), SEEDS_PER_JOB)],
        ):
            total += counts
            print(f"{total['seeds']:,} seeds, {total['failed']} failed", flush=True)
    print(", ".join(f"{count:,} {name}" for name, count in sorted(total.items())))
    sys.exit(bool(total["failed"]))


if __name__ == "__main__":
    main()
