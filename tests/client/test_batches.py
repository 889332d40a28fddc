"""Writing and reading many memories at once, and correcting several revisions."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import pytest

from materializer import (
    AsyncMemories,
    BadArgument,
    BadRecord,
    Forgotten,
    RevisionMismatch,
    Unavailable,
    Version,
    WithheldSource,
    WriteOp,
    WriteRefused,
)
from materializer.client.link import Link
from materializer.client.write import write_ops
from materializer.core.model import limits
from materializer.store.client.connection import Connection
from tests.support.calls import calls_of
from tests.support.events import write
from tests.support.services import wait_for


def ops(count, text="text", **choices):
    return [WriteOp("w", f"k{n}", f"{text} {n}", **choices) for n in range(count)]


def read_all(memories, batch):
    return memories.get_many([(op.workflow, op.key) for op in batch])


def test_the_largest_batch_is_readable_when_it_returns(memories):
    batch = ops(write_ops.BATCH_WRITES)
    written = asyncio.run(AsyncMemories(memories).write_many(iter(batch)))
    found = read_all(memories, batch)
    assert [each.content for each in found] == [op.content for op in batch]
    assert list(map(Version.of, found)) == list(map(Version.of, written))
    assert memories.write_many([]) == []


def test_each_write_of_a_batch_has_its_own_choices(memories):
    fact, wrong = memories.write("w", "fact", "text"), memories.write("w", "wrong", "text")
    memories.write("w", "derived", "text", sources=[wrong])
    memories.write("w", "done", "first", operation_id="once")
    memories.write("w", "gone", "text")
    memories.forget("w", "gone")
    batch = [
        WriteOp("w", "summary", "text", sources=iter([fact]), expected_revision=0, scope="session"),
        WriteOp("w", "wrong", "right", corrects=True),
        WriteOp("w", "done", "second", operation_id="once"),
        WriteOp("w", "gone", "anew", recreate=True, embedding=[1.0, 0.0]),
    ]
    written = [(each.generation, each.revision, each.is_retry) for each in memories.write_many(batch)]
    assert written == [(1, 1, False), (1, 2, False), (1, 1, True), (2, 1, False)]
    assert memories.get("w", "summary").expires_at and memories.search([1.0, 0.0])[0].content == "anew"
    memories.forget("w", "fact")
    names = [("w", key) for key in ("summary", "derived", "done", "fact", "unknown", "done")]
    assert memories.get_many(names) == [memories.get(*name) for name in names]
    assert [each.state for each in memories.get_many(names[:3])] == ["tainted", "tainted", "current"]


@pytest.mark.parametrize("text", ["small", "large" * limits.INLINE_BYTES], ids=["inline", "spilled"])
def test_round_trips_do_not_grow_with_the_batch(memories, monkeypatch, text):
    facts = memories.write_many([WriteOp("facts", str(n), text) for n in range(200)])
    memories.write_many([replace(op, sources=[facts[n]]) for n, op in enumerate(ops(100, text))])
    batch = [replace(op, sources=[facts[100 + n]]) for n, op in enumerate(ops(100, text))]
    trips, sends = calls_of(monkeypatch, Connection, "_exchange"), calls_of(monkeypatch, Link, "send")
    read_all(memories, batch)
    assert len(trips) <= 3
    trips.clear()
    written = memories.write_many(batch, wait=False)
    assert len(trips) <= 8 and len(sends) == 1
    wait_for(lambda: {each.revision for each in read_all(memories, batch)} == {2}, "the batch")
    trips.clear()
    # A retry finds every write applied, so its wait polls once.
    again = memories.write_many(
        [replace(op, operation_id=w.operation_id) for op, w in zip(batch, written, strict=True)]
    )
    assert all(each.is_retry for each in again) and len(trips) <= 12


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (WriteOp("w", "bad", "secret", expected_revision=3), RevisionMismatch),
        (WriteOp("w", "gone", "secret"), Forgotten),
        (WriteOp("w", "k1", "secret"), BadArgument),
        (WriteOp("w", "", "secret"), BadRecord),
        (WriteOp("w", "bad", "secret" * 100_000), BadRecord),
    ],
)
def test_one_refused_write_sends_and_reserves_nothing(serving, memories, monkeypatch, bad, error):
    memories.write("w", "gone", "text")
    memories.forget("w", "gone")
    sends = calls_of(monkeypatch, Link, "send")
    with pytest.raises(error, match=r"the write at index 3: .* None of the 4 writes was sent") as raised:
        memories.write_many([*ops(3), bad])
    assert (raised.value.position, sends) == (3, []) and "secret" not in str(raised.value)
    with serving.client(memories.tenant, timeout=timedelta(0)) as hasty:  # It tries to reserve only once.
        assert [each.revision for each in hasty.write_many(ops(3), wait=False)] == [1, 1, 1]


def test_a_batch_past_a_limit_is_refused_and_can_be_split(memories):
    many, large = ops(write_ops.BATCH_WRITES + 1), ops(9, "x" * 500_000)
    for batch, message in ((many, "takes 500 writes"), (large, "4,194,304 bytes"), (["text"], "a WriteOp")):
        with pytest.raises(BadArgument, match=message):
            memories.write_many(batch)
    sizes = [list(map(len, write_ops.in_batches(batch))) for batch in (many, large, ops(3) + ops(2))]
    assert sizes == [[500, 1], [8, 1], [3, 2]]
    with pytest.raises(BadArgument, match="a pair"):
        memories.get_many(("ab", "cd"))


def test_racing_batches_in_any_order_take_turns_and_make_no_fork(memories):
    def run(number):
        return memories.write_many(random.Random(number).sample(ops(20, f"by {number}"), 20))

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(run, range(6)))
    assert sorted([*{each.revision for each in batch}] for batch in results) == [[n] for n in range(1, 7)]
    assert {len(each.heads) for each in read_all(memories, ops(20))} == {1}


def lose_some(monkeypatch, kept):
    """Make the next send deliver only a slice of its events, and fail."""
    send = Link.send

    def send_some(link, events):
        monkeypatch.setattr(Link, "send", send)
        send(link, events[kept])
        raise Unavailable("Kafka did not confirm an event")

    monkeypatch.setattr(Link, "send", send_some)


def test_a_batch_that_kafka_took_in_part_is_retried_with_the_ids_in_the_error(memories, monkeypatch):
    lose_some(monkeypatch, slice(2))
    with pytest.raises(Unavailable, match="operation_ids") as raised:
        memories.write_many(ops(5))
    again = [
        replace(op, operation_id=id_) for op, id_ in zip(ops(5), raised.value.operation_ids, strict=True)
    ]
    memories.write_many(again)
    assert [each.revision for each in read_all(memories, again)] == [1] * 5


def summarize(serving, memories, top, cited):
    """Give `fact` this many revisions, and write a summary of each cited one. Returns the summaries."""
    serving.publish([write("fact", n, f"text {n}", tenant=memories.tenant) for n in range(1, top + 1)])
    wait_for(lambda: memories.get("w", "fact").revision == top, "the revisions")
    batch = [
        WriteOp("s", str(n), "text", sources=[Version(memories.tenant, "w", "fact", 1, n)]) for n in cited
    ]
    memories.write_many(batch)
    return batch


@pytest.mark.parametrize("top", [4, limits.INVALIDATES + 1, 2 * limits.INVALIDATES + 5])
def test_a_correction_reaches_back_to_the_first_wrong_revision(serving, memories, top):
    summaries = summarize(serving, memories, top, [1, 2, 3, top])
    assert memories.correct("w", "fact", "right", wrong_since=2).revision == top + 1
    assert [each.state for each in read_all(memories, summaries)] == ["current", *["tainted"] * 3]
    page = memories.history("w", "fact", limit=limits.PAGE)
    states = [each.state for each in page]
    while page.cursor:
        page = memories.history("w", "fact", limit=limits.PAGE, cursor=page.cursor)
        states += [each.state for each in page]
    assert (states[0], states.count("invalidated")) == ("current", top - 1)


def test_a_refused_correction_invalidates_nothing(serving, memories, monkeypatch):
    top = limits.INVALIDATES + 5
    summarize(serving, memories, top, [1])
    serving.publish([write("old", 10**12, tenant=memories.tenant, baseline=True, parent_hash=None)])
    wait_for(lambda: memories.get("w", "old").revision, "the baseline")
    sends = calls_of(monkeypatch, Link, "send")
    for key, choices, error, message in (
        ("fact", {"expected_revision": 1}, RevisionMismatch, "expected revision 1"),
        ("fact", {"sources": [Version(memories.tenant, "w", "fact", 1, 2)]}, WithheldSource, "revision 2"),
        ("fact", {"wrong_since": top + 1}, WriteRefused, f"only at revision {top}"),
        ("fact", {"wrong_since": 0}, BadArgument, "1 or more"),
        ("old", {}, WriteRefused, "can cover 100,000"),
    ):
        with pytest.raises(error, match=message):
            memories.correct("w", key, "right", **{"wrong_since": 1} | choices)
    assert sends == []


def test_a_correction_that_would_inherit_a_wrong_revision_as_a_source_is_refused(memories):
    memories.write("w", "k", "second", sources=[memories.write("w", "k", "first")])
    memories.write("w", "k", "third")
    with pytest.raises(WithheldSource, match="revision 1"):
        memories.correct("w", "k", "right", wrong_since=1)
    memories.correct("w", "k", "right", wrong_since=1, rebuild=True)
    assert memories.get("w", "k").content == "right"


def test_the_retry_of_a_correction_sends_the_invalidations_that_kafka_lost(serving, memories, monkeypatch):
    summaries = summarize(serving, memories, limits.INVALIDATES + 5, [1])
    lose_some(monkeypatch, slice(-1, None))
    with pytest.raises(Unavailable):
        memories.correct("w", "fact", "right", wrong_since=1, operation_id="fix")
    wait_for(lambda: memories.get("w", "fact").content == "right", "the write")
    assert read_all(memories, summaries)[0].state == "current"
    assert memories.correct("w", "fact", "right", wrong_since=1, operation_id="fix").is_retry
    assert read_all(memories, summaries)[0].state == "tainted"
