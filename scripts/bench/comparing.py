"""The worker beside its peers, on the same Kafka, Redis and events."""

import time
from statistics import median

from materializer.core.model import limits
from materializer.store import keys
from materializer.store.client.connection import Connection
from scripts.bench import consumers, harness, latency, workloads
from scripts.bench.harness import target

EVENTS, MEMORIES = 200_000, 20_000
WORKLOADS = {
    "in order": (lambda: workloads.in_order(MEMORIES, EVENTS // MEMORIES), MEMORIES),
    "failback": (lambda: workloads.failback(EVENTS, MEMORIES), MEMORIES),
    "agent mix": (lambda: workloads.agent_mix(MEMORIES, EVENTS // MEMORIES // 2), MEMORIES),
    "one hot memory": (lambda: workloads.in_order(1, EVENTS // 2), 1),
}


def peers(kafka, url, options):
    """Each workload as a backlog, then writes in order at half of each consumer's own full speed."""
    names, results = options.consumer or consumers.NAMES, {}
    for workload in options.workload or WORKLOADS:
        make, memories = WORKLOADS[workload]
        topic = kafka.create_topic(partitions=6)
        count = harness.publish(kafka, topic, make())
        rounds = [
            [harness.drain(name, kafka, topic, url, count) for name in names] for _ in range(options.rounds)
        ]
        kafka.delete_topic(topic)
        print(f"  {workload}, {count:,} events")
        for name, runs in zip(names, zip(*rounds, strict=True), strict=True):
            results[workload, name] = _show(name, runs, memories)
    live = [name for name in names if name != "ceiling" and ("in order", name) in results]
    waits = latency.measure(
        kafka, url, {name: results["in order", name].events_per_s / 2 for name in live}, options.rounds
    )
    return [] if options.consumer or options.workload else _judge(results, waits["materializer"][1])


def _show(name, runs, memories):
    run = harness.Run(*map(median, zip(*[vars(each).values() for each in runs], strict=True)))
    speeds = sorted(each.events_per_s for each in runs)
    each_memory = (run.redis_bytes - run.trail_bytes) / memories
    print(
        f"    {name:<12} {run.events_per_s:>7,.0f} events/s ({speeds[0]:,.0f} to {speeds[-1]:,.0f})"
        f"  CPU {run.cpu_us:.1f} us, in Redis {run.redis_cpu_us:.1f} us  peak {run.peak_mb:.0f} MB"
        f"  {run.trail_bytes / 1e6:z.0f} MB of trail",
        f" {each_memory:,.0f} bytes a memory" if memories > 1 else "",  # One is lost in Redis's own overhead.
        flush=True,
    )
    return run


def _judge(results, p99_ms):
    def speed(workload, name="materializer"):
        return results[workload, name].events_per_s

    met = []
    for workload in ("in order", "failback"):
        for name, least in (("streams", 1), ("unsafe", 0.8)):
            ratio = speed(workload) / speed(workload, name)
            met.append(target(f"{workload}: {ratio:.2f}x {name}; at least {least}x", ratio >= least))
    own, quix = (speed("agent mix") / other for other in (speed("in order"), speed("agent mix", "quix")))
    redis = results["in order", "materializer"].redis_cpu_us / results["in order", "unsafe"].redis_cpu_us
    peak_mb = max(results[workload, "materializer"].peak_mb for workload in WORKLOADS)
    return [
        *met,
        target(f"agent mix: {own:.2f}x of in order; at least 0.5x", own >= 0.5),
        target(f"agent mix: {quix:.2f}x quix; over 1x", quix > 1),
        target(f"{redis:.1f}x the Redis CPU of unsafe; at most 3x", redis <= 3),
        target(f"p99 of {p99_ms:.0f} ms at half load; under 50 ms", p99_ms < 50),
        target(f"{peak_mb:.0f} MB with a backlog; under 250 MB", peak_mb < 250),
    ]


def indexing(kafka, url, _):
    """The length of the search index's queue while a worker drains the agent mix."""
    topic, lengths = kafka.create_topic(partitions=6), []
    count = harness.publish(kafka, topic, WORKLOADS["agent mix"][0]())
    with Connection(url) as connection:

        def is_drained():
            lengths.append(connection.call("ZCARD", keys.TO_INDEX))
            return harness.progress(connection) == count

        connection.call("FLUSHALL")
        with consumers.start("materializer", kafka, topic, url) as process:
            drained = harness.wait_until(is_drained, process, pause_s=0.05)
            harness.wait_until(lambda: not connection.call("EXISTS", keys.TO_INDEX), process)
            late_s = time.monotonic() - drained
    kafka.delete_topic(topic)
    what = f"at most {max(lengths):,} memories queued, and none {late_s:.1f} s after the last event"
    return [target(f"{what}; within 1 s", late_s <= 1)]


def scale(kafka, url, options):
    """Writes in order, at ten times the events and memories, in turns with the usual size.

    Most of those memories do not fit in the worker's cache. The worker may grow by the cache's limit at most.
    """
    topics = {times: kafka.create_topic(partitions=6) for times in (1, 10)}
    for times, topic in topics.items():
        harness.publish(kafka, topic, workloads.in_order(times * MEMORIES, EVENTS // MEMORIES))
    rounds = [
        {n: harness.drain("materializer", kafka, topic, url, n * EVENTS) for n, topic in topics.items()}
        for _ in range(options.rounds)
    ]
    for topic in topics.values():
        kafka.delete_topic(topic)
    small, large = (_show(f"{n}x", [each[n] for each in rounds], n * MEMORIES) for n in topics)
    speed, size = large.events_per_s / small.events_per_s, large.peak_mb / small.peak_mb
    most_mb = min(250, small.peak_mb + limits.CACHE_BYTES / 1e6)
    return [
        target(f"{speed:.2f}x the speed; at least 0.8x", speed >= 0.8),
        target(
            f"{size:.2f}x the worker's memory, at {large.peak_mb:.0f} MB; under {most_mb:.0f} MB",
            large.peak_mb < most_mb,
        ),
    ]
