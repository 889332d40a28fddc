"""A complete receipt never changes, and is the same at every replica."""

from hashlib import sha256
from types import SimpleNamespace

import pytest
from msgspec import structs

from materializer import memory_id
from materializer.client.forget import receipt_builder
from materializer.client.forget.predated_receipts import ReceiptIndex
from materializer.core.model.events import parse_event
from materializer.core.model.receipts import NOT_COVERED, sentinel_names
from materializer.log.formats import control_codec
from materializer.ops import members
from materializer.replica import snapshots
from materializer.replica.background import receipt_issuer
from materializer.replication.beacons import Beacon
from materializer.replication.receipt_drafts import ReceiptPart
from materializer.store import keys, meta
from materializer.store.memories.commit import Commit
from materializer.store.records import receipts
from materializer.store.replication import overview
from tests.core.test_subjects import forget_subject
from tests.replica.test_backups import FIRST, completed, merge, story, take
from tests.support.events import all_bytes, event, write
from tests.support.loopback import Loopback
from tests.support.services import wait_for

TURNS = 80


class Pair:
    """Replicas a and b, with a mirror that runs at the end of each turn."""

    def __init__(self, url):
        self.a, self.b = (Loopback(url[:-1] + number, name) for number, name in (("0", "a"), ("1", "b")))
        self._mirrored = {self.a: 0, self.b: 0}

    def publish(self, replica, events):
        for each in events:
            replica.send(parse_event(each))

    def turn(self):
        self.a.turn()
        self.b.turn()
        for source, target in ((self.a, self.b), (self.b, self.a)):
            target.take(source.sent[self._mirrored[source] :])
            self._mirrored[source] = len(source.sent)

    def receipts(self):
        return [receipt_builder.assemble(each.connection, FIRST) for each in (self.a, self.b)]

    def complete(self):
        """Turn until nothing is held. Return the receipts, which must not have changed once complete."""
        first = [None, None]
        for _ in range(TURNS):
            self.turn()
            for n, found in enumerate(self.receipts()):
                first[n] = first[n] or (found if found and found.status == "complete" else None)
                assert first[n] in (None, found)
            if all(first) and not any(each.connection.call("XLEN", keys.HELD) for each in (self.a, self.b)):
                return first
        raise AssertionError(self.receipts())


def parts_sent(replica):
    return [part for part in map(control_codec.decode, replica.sent) if isinstance(part, ReceiptPart)]


def test_one_draft_gives_the_same_receipt_where_replicas_know_different_derived_memories(redis_url):
    pair = Pair(redis_url)
    pair.publish(pair.b, story("k", FIRST))
    pair.b.applier.submit(_derived_at_one_replica())
    at_a, at_b = pair.complete()
    assert (at_a, at_a.derived_count, at_a.ticket) == (at_b, 2, "DSR-1")
    assert [len(parts_sent(each)) for each in (pair.a, pair.b)] == [1, 0]
    rebuilt = Loopback(redis_url[:-1] + "2", "b")
    rebuilt.take(pair.a.sent)
    assert receipt_builder.assemble(rebuilt.connection, FIRST) == at_a


def _derived_at_one_replica():
    node = bytes.fromhex(memory_id("t", "w", "late")) + bytes(7) + b"\1" + bytes(7) + b"\1"
    return Commit(extra=list(receipts.add_derived(FIRST, {node: None})))


@pytest.mark.parametrize("level", [1, 2])
def test_a_late_forget_under_its_id_and_a_peers_snapshot_leave_it_as_it_is(
    redis_url, tmp_path, monkeypatch, level
):
    open_store = meta.open_for_writing
    monkeypatch.setattr(meta, "open_for_writing", lambda store, name, _=None: open_store(store, name, level))
    pair = Pair(redis_url)
    pair.publish(pair.a, story("k", FIRST))
    filed = pair.complete()
    assert (filed[0] == filed[1], bool(parts_sent(pair.a))) == (level == 2, level == 2)

    pair.publish(pair.b, [*story("k", FIRST), event("forget", "k", f"receipt:{FIRST}", generation=2)])
    pair.turn()
    assert pair.receipts() == filed
    pair.b.applier.submit(_derived_at_one_replica())
    snapshots.export(pair.b.connection, tmp_path / "b")
    merge(pair.a.connection, tmp_path / "b")
    assert pair.complete()[0] == filed[0]


def test_another_member_drafts_if_the_first_has_no_such_receipt(redis_url, monkeypatch):
    pair = Pair(redis_url)
    monkeypatch.setattr(
        receipts,
        "still_open",
        lambda connection, requests: [] if connection is pair.a.connection else requests,
    )
    pair.publish(pair.b, story("k", FIRST))
    at_a, at_b = pair.complete()
    assert (at_a, at_a.derived_count, parts_sent(pair.a)) == (at_b, 2, [])
    assert [part.summary.is_final for part in parts_sent(pair.b)] == [False]


def test_of_two_drafts_that_cross_both_replicas_issue_the_same(redis_url, monkeypatch):
    """Neither is final, since each replica takes a third member for the first."""
    monkeypatch.setattr(receipt_issuer, "membership", SimpleNamespace(active=lambda _: ["0"]))
    pair = Pair(redis_url)
    for replica in (pair.a, pair.b):
        pair.publish(replica, story("k", FIRST))
    at_a, at_b = pair.complete()
    drafts = [parts_sent(each)[0].summary.proof.at_ms for each in (pair.a, pair.b)]
    assert (at_a, at_a.completed_at) == (at_b, drafts[0])


def test_a_draft_that_loses_a_part_is_sent_again_and_a_restore_keeps_every_part(
    redis_url, tmp_path, monkeypatch
):
    monkeypatch.setattr(receipt_issuer, "PART_ENTRIES", 3)
    pair, lost = Pair(redis_url), []
    send = pair.a.send

    def lose_one(record):
        if isinstance(record, ReceiptPart) and record.number == 1 and not lost:
            return lost.append(record)
        return send(record)

    monkeypatch.setattr(pair.a, "send", lose_one)
    pair.publish(pair.a, story("k", FIRST, derived=7))
    at_a, at_b = pair.complete()
    assert (at_a, at_a.derived_count, len({part.draft_id for part in parts_sent(pair.a)})) == (at_b, 7, 2)

    snapshots.export(pair.b.connection, tmp_path / "b")
    restored = Loopback(redis_url[:-1] + "2", "c")
    merge(restored.connection, tmp_path / "b")
    assert receipt_builder.assemble(restored.connection, FIRST) == at_a


def test_a_draft_counts_once_its_sender_has_become_a_member(redis_url):
    sender = Loopback(redis_url, members=("a",))
    take(sender, story("k", FIRST))
    filed = completed(sender, FIRST)
    other = Loopback(redis_url[:-1] + "1", "x", members=("x",))
    other.take([control_codec.encode(part)[1] for part in parts_sent(sender)])
    wait_for(lambda: other.turn() or not other.connection.call("XLEN", keys.HELD), "the draft to be stable")
    members.add(other.connection, "a", "ann", "it joins")
    members.evict(other.connection, "a", "ann", "it is silent")
    take(other, story("k", FIRST))
    assert completed(other, FIRST) == filed


def test_another_deployments_draft_completes_nothing(redis_url):
    pair = Pair(redis_url)
    pair.publish(pair.a, story("k", FIRST))
    filed = pair.complete()[0]
    stranger = Loopback(redis_url[:-1] + "2", "x", members=("x",))
    stranger.take([value for value in pair.a.sent if not isinstance(control_codec.decode(value), Beacon)])
    assert receipt_builder.assemble(stranger.connection, FIRST).status == "partial"
    own = completed(stranger, FIRST)
    assert ([each.replica for each in own.members], own.derived) == (["x"], filed.derived)


@pytest.mark.parametrize("kind", ["workflow", "tenant"])
def test_an_erasure_reaches_what_a_member_held_before_it_and_nothing_later(redis_url, kind):
    pair, owner = Pair(redis_url), ("t", "w")[: 1 + (kind == "workflow")]
    closing = dict(zip(("tenant_id", "workflow_id", "memory_key"), sentinel_names(FIRST, owner), strict=True))
    operation = f"receipt:{FIRST}:1:{kind}:unseen:1000"
    pair.publish(
        pair.a,
        [event("forget", "k", operation, generation=1) | closing, write("a later", 1, emitted_at=1001)],
    )
    for _ in range(3):
        pair.a.turn()
    assert "Once it is back" in pair.receipts()[0].outstanding[-1]
    at_b = [write("old", 1, emitted_at=1000), write("old", 2, emitted_at=2000), write("undated", 1)]
    at_b += [write("b later", 1, emitted_at=1001), write("other", 1, tenant="u", emitted_at=1)]
    pair.publish(pair.b, at_b)
    at_a, at_b = pair.complete()
    assert (at_a, at_a.matched) == (at_b, True)
    assert {each.memory_id for each in at_a.forgotten} == {memory_id("t", "w", k) for k in ("old", "undated")}
    assert [overview.load(each.connection).gauges["memories"] for each in (pair.a, pair.b)] == [3, 3]


@pytest.mark.parametrize(
    "name", [{"key": "k", "generation": 1}, {"key": None}, {"key": None, "workflow": None}]
)
def test_a_forget_of_one_event_reaches_what_only_an_absent_member_held(redis_url, name):
    pair = Pair(redis_url)
    pair.publish(pair.a, [event("forget", operation=f"receipt:{FIRST}", **name)])
    pair.publish(pair.b, [write("k", 1, content="only at b")])
    for _ in range(3):
        pair.a.turn()
    assert "b has not confirmed" in pair.receipts()[0].outstanding
    at_a, at_b = pair.complete()
    assert (at_a, b"only at b" in all_bytes(redis_url) + all_bytes(redis_url[:-1] + "1")) == (at_b, False)


def test_a_subjects_receipt_tells_erased_from_shared_and_waits_for_a_member_that_is_away(redis_url, tmp_path):
    pair = Pair(redis_url)
    request = forget_subject("ann", generation=1) | {"operation_id": f"receipt:{FIRST}"}
    pair.publish(pair.a, [write("own", 1, subjects=["ann"]), write("bob", 1, subjects=["bob"])])
    pair.a.turn()
    snapshots.export(pair.a.connection, tmp_path / "before")
    pair.publish(pair.a, [request])
    for _ in range(6):
        pair.a.turn()
    assert (pair.receipts()[0].status, len(pair.receipts()[0].forgotten)) == ("partial", 1)
    pair.publish(
        pair.b, [write("from own", 1, cites=[("own", 1)]), write("team", 1, cites=[("own", 1), ("bob", 1)])]
    )
    at_a, at_b = pair.complete()
    assert (at_a, at_a.root.kind, at_a.matched) == (at_b, "subject", True)
    assert {each.memory_id for each in at_a.forgotten} == {
        memory_id("t", "w", k) for k in ("own", "from own")
    }
    assert [each.memory_id for each in at_a.derived] == [memory_id("t", "w", "team")]
    assert ("The name stays" in at_a.not_covered[-1], "audit" in str(at_a.not_covered)) == (True, False)
    # A filed receipt's fingerprint covers this wording, so no release may change it.
    assert sha256("\n".join(at_a.not_covered).encode()).hexdigest()[:16] == "98727713020d7c6b"

    pair.publish(pair.a, [write("own", 2, content="somebody else's")])
    assert pair.complete() == [at_a, at_a]
    snapshots.export(pair.a.connection, tmp_path / "after")
    for name, expected in (("before", [True]), ("after", [])):
        with (tmp_path / name).open("rb") as file:
            assert [each.holds_content for each in ReceiptIndex(pair.b.connection).check(file)[1]] == expected


def test_a_receipt_says_that_an_heir_of_a_waiting_write_keeps_its_content(redis_url):
    replica = Loopback(redis_url, members=("a",))
    heir = write("heir", 3, content="left behind", inherits=True)
    take(replica, [write("heir", 2, cites=[("k", 1)]), heir, *story("k", FIRST)])
    assert receipt_builder.WAITING_HEIRS in completed(replica, FIRST).not_covered
    assert b"left behind" in all_bytes(redis_url)
    take(replica, [write("heir", 1)])
    replica.turn()
    assert b"left behind" not in all_bytes(redis_url)


def test_the_words_of_a_complete_receipt_are_those_that_were_filed():
    assert sha256("\n".join(NOT_COVERED).encode()).hexdigest()[:16] == "de802e75ce24947a"


def test_no_receipt_completes_while_the_store_does_not_know_its_level(redis_url, monkeypatch):
    replica = Loopback(redis_url, members=("a",))
    for each in story("k", FIRST):
        replica.send(parse_event(each))
    with monkeypatch.context() as patch:
        patch.setattr(replica.applier, "meta", structs.replace(replica.applier.meta, is_level_known=False))
        for _ in range(TURNS // 4):
            replica.turn()
        assert receipt_builder.assemble(replica.connection, FIRST).status != "complete"
    for _ in range(TURNS // 4):
        replica.turn()
    assert receipt_builder.assemble(replica.connection, FIRST).status == "complete"
