"""What long histories and cascades cost a worker, and how soon another takes over."""

import time
import uuid
from statistics import median

from materializer.store.client.connection import Connection
from materializer.store.memories import reader
from materializer.store.replication import lease
from scripts.bench import consumers, harness, workloads
from scripts.bench.harness import target
from tests.support.events import fresh_store, sha, write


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


def fork(_, url, options):
    """One late rival of revision 2, in a memory of 50,000 revisions with a correction. Without Kafka."""
    length = 50_000
    for shape, corrections in (("one correction", {2}), ("all corrections", range(2, length + 1))):
        store, seconds = fresh_store(url), []
        store.feed([write("k", 1), *[_next_write(n, n in corrections) for n in range(2, length + 1)]])
        for number in range(options.rounds):
            started = time.monotonic()
            store.take(write("k", 2, f"rival {number}"))
            seconds.append(time.monotonic() - started)
        assert len(store.read("k").heads) == 1 + options.rounds
        print(f"          {shape}: {1e3 * median(seconds):,.0f} ms")
    return []


def _next_write(revision, corrects):
    return write("k", revision, parent_hash=sha(f"<k@{revision - 1}>"), invalidates=[revision - 1] * corrects)


def cascade(kafka, url, _):
    """One forget with 50,000 derived memories: all citing it, as a tree, and as a chain."""
    met = []
    for shape, fan_out in (("flat", 50_000), ("tree", 10), ("chain", 1)):
        topic = kafka.create_topic(partitions=1)
        count = harness.publish(kafka, topic, workloads.derived(50_000, fan_out))
        with Connection(url) as connection:
            connection.call("FLUSHALL")
            with consumers.start("materializer", kafka, topic, url) as process:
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
            with consumers.start("materializer", kafka, topic, url, replica) as process:
                resumed_at = harness.wait_until(lambda b=before: harness.progress(connection) > b, process)
            if killed_at is not None:
                waits.append(resumed_at - killed_at)
            killed_at = time.monotonic()
    return [target(f"applying again after {max(waits):.1f} s at worst; within 15 s", max(waits) <= 15)]
