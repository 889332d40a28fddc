"""How soon tombstones are collected, and how much room is left in use."""

import random
import threading
import time
from contextlib import ExitStack, contextmanager

from materializer.core.model import names
from materializer.core.model.events import parse_event
from materializer.log.formats import event_codec
from materializer.log.kafka.producer import StreamingProducer
from materializer.store import keys
from materializer.store.client.connection import Connection
from materializer.store.replication import overview
from scripts.bench import consumers, harness, workloads
from scripts.bench.harness import target
from tests.support.events import forget
from tests.support.mirrors import MirrorMaker
from tests.support.regions import converge, start_region
from tests.support.services import wait_for

TRAFFIC_PER_S = 1000


def memory(kafka, url, _):
    """Growth of Redis's used_memory once all is collected, without the audit trail and the feed."""
    idle = _settled_bytes(kafka, url, [])
    fences = (_settled_bytes(kafka, url, workloads.forgotten(50_000)) - idle) / 50_000
    met = [target(f"{fences:.0f} bytes a fence, over 50,000; at most 64", fences <= 64)]
    for sources, dimensions in ((0, 0), (1, 0), (0, 384)):
        events = workloads.in_order(5000, 1, sources=sources, dimensions=dimensions)
        each = (_settled_bytes(kafka, url, events) - idle) / 5000
        what = f"{each:,.0f} bytes a memory, with {sources} sources and {dimensions} dimensions"
        if dimensions:
            met.append(target(f"{what}; at most 3,300", each <= 3300))
        else:
            print(f"          {what}")
    for memories, revisions, sources in ((5000, 21, 0), (100, 1001, 0), (5000, 21, 1)):
        first, last = (
            _settled_bytes(kafka, url, workloads.in_order(memories, count, sources=sources))
            for count in (1, revisions)
        )
        each = (last - first) / (memories * (revisions - 1))
        what = f"{each:.0f} bytes a past revision, at {revisions - 1:,} a memory and {sources} sources each"
        most = 300 if sources else 128
        met.append(target(f"{what}; at most {most}", each <= most))
    return met


def _settled_bytes(kafka, url, events):
    topic = kafka.create_topic(partitions=1)
    with Connection(url) as connection:
        connection.call("FLUSHALL")
        with consumers.start("materializer", kafka, topic, url) as process:
            harness.wait_until(lambda: connection.call("EXISTS", keys.LEASE), process)
            count = harness.publish(kafka, topic, events)  # Only now does the store know its format level.
            harness.wait_until(lambda: harness.is_settled(connection, count), process)
            harness.wait_until(lambda: not overview.load(connection).held_since_ms, process)
            harness.wait_until(lambda: not connection.call("EXISTS", keys.TO_INDEX), process)
            harness.wait_until(lambda: harness.is_settled(connection, count), process)
        connection.call("DEL", keys.AUDIT, keys.AUDIT_SIZES, keys.FEED)
        connection.call("SLOWLOG", "RESET")
        connection.call("SCRIPT", "FLUSH", "SYNC")  # Lua's garbage counts as used memory.
        time.sleep(1)  # Redis frees buffers and shrinks its tables in the background.
        info = connection.info()
        return info["used_memory"] - info["mem_clients_normal"]


def collection(_kafka, _url, options):
    """From sending a forget until both regions have collected it: two clusters and MirrorMaker 2."""
    with ExitStack() as stack:
        a, b = [start_region(stack, name, other) for name, other in ("ab", "ba")]
        stack.enter_context(MirrorMaker(a.kafka, b.kafka)).start()
        a.publish([forget("first")])
        wait_for(b.count, "the mirror to start", 180)
        converge(a, b)
        met = []
        for per_s in (0, TRAFFIC_PER_S):
            with _traffic(b, per_s):
                waits = [_time_collection(a, b, f"{per_s}-{n}") for n in range(2 * options.rounds)]
            what = f"{per_s:,} writes/s: {min(waits):.1f} to {max(waits):.1f} s; within 15 s"
            met.append(target(what, max(waits) <= 15))
        return met


def _time_collection(a, b, key):
    time.sleep(random.random())  # Any phase of the beacons.
    started, root = time.monotonic(), keys.ROOT + names.id_of("t", "w", key)
    a.publish([forget(key)])
    for is_held in (1, 0):
        for replica in (a, b):
            wait_for(lambda r=replica, n=is_held: r.connection.call("EXISTS", root) == n, "the tombstone")
    return time.monotonic() - started


@contextmanager
def _traffic(replica, per_s):
    done, sender = threading.Event(), StreamingProducer(replica.kafka.address, replica.topics[0])

    def send():
        started = time.monotonic()
        for count, event in enumerate(map(parse_event, workloads.in_order(20_000, 1000))):
            if not per_s or done.wait(max(0, started + count / per_s - time.monotonic())):
                return sender.flush()
            sender.send(event_codec.key_of(event), event_codec.encode(event))

    thread = threading.Thread(target=send)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
