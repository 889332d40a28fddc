"""Builds events, and drives the production rules and store on a real Redis."""

import hashlib
import json
from pathlib import Path

import redis

from materializer.core.model.events import parse_event
from materializer.replica.apply.applier import Applier
from materializer.replica.apply.records import InputRecord
from materializer.replication.partitions import Partition
from materializer.store.client.connection import Connection
from materializer.store.memories import reader
from materializer.store.records import audit
from materializer.store.replication import lease, overview, positions

ROOT = Path(__file__).parents[2]
STORIES = ROOT / "tests/cases/stories.jsonl"
STORIES_EXPECTED = ROOT / "tests/cases/stories.expected.jsonl"
INCIDENT = ROOT / "examples/incident.jsonl"


def load_lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def sha(content):
    return hashlib.sha256(content.encode()).hexdigest()


def event(kind, key, operation, tenant="t", workflow="w", **fields):
    names = {"tenant_id": tenant, "workflow_id": workflow, "memory_key": key}
    given = {name: value for name, value in names.items() if value is not None}
    return {"kind": kind, **given, "operation_id": operation, **fields}


def write(key, revision, content=None, operation=None, cites=(), **fields):
    """`cites` has (key, revision) pairs of the workflow `w`."""
    content = f"<{key}@{revision}>" if content is None else content
    if cites:
        fields["sources"] = [{"workflow_id": "w", "memory_key": k, "revision": r} for k, r in cites]
    operation = operation or f"op-{revision}-{sha(content)[:8]}"
    return event("write", key, operation, revision=revision, content=content, **fields)


def invalidate(key, *revisions, **fields):
    return event("invalidate", key, f"void-{revisions[0]}", invalidates=list(revisions), **fields)


def forget(key, **fields):
    return event("forget", key, "forget", **fields)


def index(key, revision, content=None, operation="index", embedding=(0.5, 1.0), **fields):
    content_hash = sha(f"<{key}@{revision}>" if content is None else content)
    fields |= {"revision": revision, "content_hash": content_hash, "embedding": list(embedding)}
    return event("index", key, operation, **fields)


class Store:
    """A replica that is fed directly, without Kafka."""

    def __init__(self, url, partition=0, **options):
        self.url = url
        self.connection = Connection(url)
        self.applier = Applier(self.connection, "test", **options)
        lease.grant_for_good(self.connection)
        [self.claim] = positions.claim(self.connection, [Partition("fed", partition)])

    def records(self, events):
        first = self.claim.position.offset
        return [
            InputRecord(self.claim, "fed", first + n, None, 0, parse_event(e)) for n, e in enumerate(events)
        ]

    def take(self, *events):
        """Commit events, and leave open whatever cascades they start."""
        self.applier.apply(self.records(events))

    def step(self):
        """Take one step of open cascades and of expiry. Returns whether there was anything to do."""
        return self.applier.do_background_work()

    def settle(self):
        """Returns the number of steps that it took."""
        steps = 0
        while self.step():
            steps += 1
        return steps

    def feed(self, events, batch=1000):
        for first in range(0, len(events), batch):
            self.take(*events[first : first + batch])
        self.settle()

    def verdicts(self, *events):
        """Feed events, and return the (outcome, reason) of each."""
        self.feed(events)
        return [(each.outcome, each.reason) for each in self.trail()[-len(events) :]]

    def trail(self):
        return [delivery for _, delivery in audit.trail(self.connection)]

    def read(self, key, tenant="t", workflow="w"):
        return reader.read(self.connection, tenant, workflow, key)

    def totals(self):
        return overview.load(self.connection)

    def everything(self):
        return all_bytes(self.url)


def fresh_store(url, **options):
    with redis.Redis.from_url(url) as client:
        client.flushdb()
    return Store(url, **options)


def all_bytes(url, without=()):
    """Every key and value in Redis, of any type, as one string of bytes."""
    commands = {
        b"string": ("GET",),
        b"hash": ("HGETALL",),
        b"list": ("LRANGE", 0, -1),
        b"set": ("SMEMBERS",),
        b"zset": ("ZRANGE", 0, -1),
        b"stream": ("XRANGE", "-", "+"),
        b"vectorset": ("VRANDMEMBER", 100_000),
        b"none": ("DUMP",),  # A running worker deleted the key after it was listed.
    }
    with Connection(url) as connection:
        keys = sorted(key for key in connection.call("KEYS", "*") if key not in without)
        kinds = connection.pipeline([("TYPE", key) for key in keys])
        reads = [(commands[kind][0], key, *commands[kind][1:]) for key, kind in zip(keys, kinds, strict=True)]
        replies = zip(kinds, connection.pipeline(reads), strict=True)
        # Any lookup can advance a hash's rehashing, which changes the order of its fields.
        replies = [
            (kind, sorted(map(list, zip(each[::2], each[1::2], strict=True))) if kind == b"hash" else each)
            for kind, each in replies
        ]
        return b"\n".join(
            _flatten([keys, [sorted(each) if kind == b"vectorset" else each for kind, each in replies]])
        )


def _flatten(reply):
    for part in reply:
        yield from _flatten(part) if isinstance(part, list) else [part or b""]
