"""How fast a worker applies events, and how soon another takes over."""

import time
import uuid
from statistics import median

from materializer.store import lease, reader
from materializer.store.connection import Connection
from scripts.bench import harness, workloads
from scripts.bench.harness import target


def throughput(kafka, url, options):
    """Writes in order: ten revisions each of 20,000 memories in 100 tenants, with 512-byte contents."""
    topic = kafka.create_topic(partitions=6)
    count = harness.publish(kafka, topic, workloads.in_order(20_000 * options.scale, 10))
    runs = {name: [] for name in ("materializer", "textbook", "unsafe")}
    for _ in range(options.rounds):
        for name in runs:
            runs[name].append(harness.drain(name, kafka, topic, url, count))
    speed = {name: median(run.events_per_s for run in runs[name]) for name in runs}
    for name, results in runs.items():
        speeds = sorted(run.events_per_s for run in results)
        print(
            f"  {name:<13} {speed[name]:>7,.0f} events/s ({speeds[0]:,.0f} to {speeds[-1]:,.0f})"
            f"  peak {max(run.peak_mb for run in results):.0f} MB"
            f"  Redis {median(run.redis_cpu_us for run in results):.1f} us/event"
            f" and {median(run.redis_mb for run in results):.0f} MB"
        )
    ours, peak = speed["materializer"], max(run.peak_mb for run in runs["materializer"])
    return [
        target(f"{ours / speed['textbook']:.2f}x textbook; at least 2x", ours >= 2 * speed["textbook"]),
        target(f"{ours / speed['unsafe']:.2f}x unsafe; at least 0.4x", ours >= 0.4 * speed["unsafe"]),
        target(f"{peak:.0f} MB with a backlog of {count:,}; under 300 MB", peak < 300),
    ]


def history(kafka, url, options):
    """100,000 writes, as memories of 20 revisions and of 20,000, in order and in reverse."""
    met = []
    for reverse in (False, True):
        # In reverse, a history that fits into one commit never has to wait in Redis. The others do.
        layouts = [(20, False), (20_000, False), *([(2000, False), (20, True)] if reverse else [])]
        cost = _costs(kafka, url, options.rounds, layouts, reverse)
        short, long = cost[20, False], cost[20_000, False]
        order = "in reverse" if reverse else "in order"
        what = f"{order}: {short:.0f} us/event at 20 revisions, {long:.0f} at 20,000; within 20%"
        met.append(target(what, long <= 1.2 * short))
    print(f"          {cost[2000, False]:.0f} at 2,000; {cost[20, True]:.0f} at 20 with memories interleaved")
    return met


def _costs(kafka, url, rounds, layouts, reverse):
    topics = {layout: kafka.create_topic(partitions=1) for layout in layouts}
    for (revisions, is_interleaved), topic in topics.items():
        events = workloads.histories(100_000 // revisions, revisions, reverse)
        if is_interleaved:
            events = sorted(events, key=lambda event: event["revision"], reverse=reverse)
        harness.publish(kafka, topic, events)
    speeds = {layout: [] for layout in layouts}
    for _ in range(rounds):
        for layout, topic in topics.items():
            speeds[layout].append(harness.drain("materializer", kafka, topic, url, 100_000).events_per_s)
            with Connection(url) as connection:
                lease.grant_for_good(connection)
                assert reader.read(connection, "tenant", "support", "memory-0").revision == layout[0]
    return {layout: 1e6 / median(speeds[layout]) for layout in layouts}


def cascade(kafka, url, _):
    """One forget with 50,000 derived memories: all citing it, as a tree, and as a chain."""
    met = []
    for shape, fan_out in (("flat", 50_000), ("tree", 10), ("chain", 1)):
        topic = kafka.create_topic(partitions=1)
        count = harness.publish(kafka, topic, workloads.derived(50_000, fan_out))
        with Connection(url) as connection:
            connection.call("FLUSHALL")
            with harness.consumer("materializer", kafka, topic, url) as process:
                seconds, longest_ms = _time_forget(kafka, topic, connection, process, count)
            lease.grant_for_good(connection)
            states = {
                reader.read(connection, "tenant", "support", f"memory-{n}").state for n in range(1, count)
            }
            assert states == {"tainted"}
        what = f"{shape}: done in {seconds:.1f} s; longest Redis call {longest_ms:.0f} ms; at most 50 ms"
        met.append(target(what, longest_ms <= 50))
    return met


def _time_forget(kafka, topic, connection, process, count):
    harness.wait_until(lambda: harness.is_settled(connection, count), process)
    connection.call("CONFIG", "SET", "slowlog-log-slower-than", 1000, "slowlog-max-len", 100_000)
    connection.call("SLOWLOG", "RESET")
    names = {"tenant_id": "tenant", "workflow_id": "support", "memory_key": "memory-0"}
    harness.publish(kafka, topic, [{"kind": "forget", "operation_id": "forget", **names}])
    started = time.monotonic()
    seconds = harness.wait_until(lambda: harness.is_settled(connection, count + 1), process) - started
    longest_us = max((entry[2] for entry in connection.call("SLOWLOG", "GET", -1)), default=1000)
    connection.call("CONFIG", "SET", "slowlog-log-slower-than", 10_000)
    return seconds, longest_us / 1000


def takeover(kafka, url, options):
    """From kill -9 of a worker with a backlog to the first commit of a newly started one."""
    topic, replica, waits = kafka.create_topic(partitions=6), uuid.uuid4().hex, []
    harness.publish(kafka, topic, workloads.in_order(10_000, options.rounds + 1))
    with Connection(url) as connection:
        connection.call("FLUSHALL")
        killed_at = None
        for _ in range(options.rounds + 1):
            before = harness.progress(connection)
            with harness.consumer("materializer", kafka, topic, url, replica) as process:
                resumed_at = harness.wait_until(lambda b=before: harness.progress(connection) > b, process)
            if killed_at is not None:
                waits.append(resumed_at - killed_at)
            killed_at = time.monotonic()
    return [target(f"applying again after {max(waits):.1f} s at worst; within 15 s", max(waits) <= 15)]
