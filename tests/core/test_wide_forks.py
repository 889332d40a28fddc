"""Thousands of writes of one revision, as a stuck counter makes: cheap to take in, and closable."""

import random

import pytest
from structlog.testing import capture_logs

from materializer.client.write import writes as writing
from materializer.core.model import limits, names
from materializer.core.query import next_write
from materializer.errors import BadRecord, Unavailable
from materializer.replica.background import settler
from materializer.store import keys
from materializer.store.client.connection import Connection
from materializer.store.memories import memory_scan
from materializer.store.memories.reader import now_ms
from tests.core import oracle
from tests.core.histories import FUTURE
from tests.core.test_against_oracle import check, observed, shuffled
from tests.ops.test_on_call import ask
from tests.support.calls import calls_of, total_calls
from tests.support.events import Store, forget, fresh_store, invalidate, sha, write
from tests.support.services import wait_for


def stuck(width, revision, **fields):
    """Different writes of one revision. A field that is a function is called with the write's number."""
    return [
        write(
            "k", revision, f"<<{revision}/{n}>>", **{k: v(n) if callable(v) else v for k, v in fields.items()}
        )
        for n in range(width)
    ]


def sources(width):
    return [write(f"s{n}", 1) for n in range(width)]


def own_source(n):
    return [(f"s{n}", 1)]


def own_parent(n):
    return sha(f"<<1/{n}>>")


def in_turns(first, second):
    return [event for pair in zip(first, second, strict=True) for event in pair]


FORKS = {
    "plain": lambda w: stuck(w, 1),
    "expiring, then followed": lambda w: [*stuck(w, 1, expires_at=lambda n: FUTURE + n), write("k", 2)],
    "sources forgotten": lambda w: [
        *sources(w),
        *stuck(w, 1, cites=own_source),
        *[forget(f"s{n}") for n in range(w)],
    ],
    "sources late": lambda w: [*stuck(w, 1, cites=own_source), *sources(w)],
    "waiting": lambda w: [*stuck(w, 2), write("k", 1)],
    "waiting copies": lambda w: [write("k", 2, operation=f"o{n}", expires_at=FUTURE + n) for n in range(w)],
    "parents late": lambda w: [*stuck(w, 2, parent_hash=own_parent), *stuck(w, 1)],
    "fenced": lambda w: in_turns(stuck(w, 1, writer_epoch=1), stuck(w, 2)),
    "retries": lambda w: in_turns(
        stuck(w, 1, operation="o"), stuck(w, 2, operation="o", parent_hash=own_parent)
    ),
    "corrections": lambda w: in_turns(stuck(w, 2, parent_hash=own_parent, invalidates=[1]), stuck(w, 1)),
    "baselines": lambda w: stuck(w, 5, baseline=True, writer_epoch=lambda n: n),
}


@pytest.mark.parametrize("fork", FORKS.values(), ids=FORKS)
def test_a_write_takes_no_more_calls_in_a_wider_fork(redis_url, fork):
    calls = []
    for width in (60, 240):
        store, events = fresh_store(redis_url), fork(width)
        calls.append(total_calls(store.feed, events) / width)
    assert calls[1] < 1.3 * calls[0]


def tangle(rng):
    """Writes that crowd into four revisions, so that most wait for, fence or retry one another."""

    def text(revision):
        return f"<<{revision}/{rng.randrange(4)}>>"

    events = [*sources(3), forget("s0")]
    for _ in range(30):
        revision = rng.randint(1, 4)
        rare = {"expires_at": FUTURE, "cites": own_source(rng.randrange(4))}
        fields = {"writer_epoch": rng.choice([0, 1, 1, 2]), "operation": f"o{rng.randrange(12)}"}
        if revision > 1:
            lower = rng.randrange(1, revision)
            fields["parent_hash"] = rng.choice([None, sha(text(revision - 1)), sha(text(revision - 1))])
            rare |= {"merges": [{"revision": lower, "content_hash": sha(text(lower))}]}
            rare |= rng.choice([{}, {}, {"invalidates": [lower]}, {"baseline": True}])
        fields |= {name: value for name, value in rare.items() if rng.random() < 0.2}
        events.append(
            write("k", revision, text(revision), **{k: v for k, v in fields.items() if v is not None})
        )
    return events


@pytest.mark.parametrize("batch", [3, 1000])
@pytest.mark.slow
def test_crowded_revisions_agree_with_the_oracle(store, batch):
    rng = random.Random(batch)
    events = [event | {"tenant_id": f"t{n}"} for n in range(60) for event in tangle(rng)]
    for n in range(60):
        store.feed(shuffled([event for event in events if event["tenant_id"] == f"t{n}"], rng), batch)
    for name, expected in oracle.reads(events, now_ms()).items():
        assert observed(store, name) == expected, name


@pytest.mark.parametrize("fork", FORKS.values(), ids=FORKS)
def test_each_kind_of_fork_agrees_with_the_oracle(store, fork):
    store.feed(fork(12), batch=9)
    check(store, fork(12))


def test_each_head_is_erased_when_it_expires(redis_url):
    clock = [0]
    store = Store(redis_url, clock=lambda: clock[0])
    store.feed([*stuck(4, 1, expires_at=lambda n: 10 + n), write("k", 2, parent_hash=own_parent(0))])
    for clock[0], left in [(10, [1, 2, 3]), (11, [2, 3]), (13, [])]:
        assert store.settle() == (clock[0] > 10)
        assert [n for n in range(4) if b"<<1/%d>>" % n in store.everything()] == left


def test_a_forget_leaves_no_expiry_of_a_head_that_its_commit_followed(store):
    store.feed([write("k", 1, expires_at=FUTURE)])
    store.feed([write("k", 2), forget("k")])
    assert store.connection.call("ZCARD", keys.EXPIRIES) == 0


class Sent(list):
    """An outbox that keeps its events."""

    def send(self, event):
        self.append(event.as_fields())


def settle(store):
    settler.step(store.connection, sent := Sent())
    return sent


def merged_away(width):
    """Heads at two revisions, of which the lower has the newest epoch and a correction."""
    base = [write("k", 1), write("k", 2), write("s", 1)]
    right = write("k", 2, "right", writer_epoch=3, invalidates=[1], cites=[("s", 1)])
    return [*base, right, *stuck(width - 1, 3, parent_hash=sha("<k@2>"))]


@pytest.mark.parametrize(("width", "writes"), [(257, 1), (258, 2), (513, 2), (514, 3)])
def test_settling_closes_a_fork_of_any_width_the_same_way_in_every_region(redis_url, width, writes):
    drafts = []
    for events in (merged_away(width), merged_away(width)[::-1]):
        store = fresh_store(redis_url)
        store.feed(events)
        assert (store.read("k").state, len(store.read("k").heads)) == ("conflicted", width)
        drafts.append(settle(store))
    assert (len(drafts[0]), drafts[0]) == (writes, drafts[1])
    for event in drafts[0]:
        store.feed([event])
        assert store.read("k").content == "right"
    assert [(head.revision, head.writer_epoch) for head in store.read("k").heads] == [(3 + writes, 3)]
    assert (settle(store), store.totals().gauges["conflicts"]) == ([], 0)
    store.feed([forget("s")])
    assert store.read("k").state == "tainted"


def test_closing_a_wide_fork_does_not_swallow_a_correction_that_comes_late(store):
    store.feed([write("k", 1), *stuck(300, 2)])
    store.feed(settle(store))
    assert store.read("k").state == "current"
    store.feed([write("k", 2, "late", invalidates=[1])])
    assert store.read("k").state == "conflicted"


@pytest.mark.parametrize("invalid", [2, 3])
def test_closing_a_wide_fork_steps_over_an_invalid_revision(store, invalid):
    store.feed([*stuck(600, 1), invalidate("k", invalid)])
    store.feed(settle(store))
    assert (store.read("k").revision, len(store.read("k").heads)) == (invalid + 1, 1)


@pytest.mark.parametrize(
    ("events", "reason"),
    [
        ([*stuck(2, 1), invalidate("k", 1)], "the picked head is invalidated"),
        (stuck(2, 1, cites=own_source), "the picked head is unproven"),
        (
            [
                write("k", 1),
                write("k", 2, invalidates=[1]),
                write("k", 2, "newer", writer_epoch=1),
                write("k", 3, parent_hash=sha("newer"), writer_epoch=1),
            ],
            "a revision that another head corrected",
        ),
        (
            [write("k", 1, operation="a"), write("k", 1, operation="b"), write("k", 2, operation="a")],
            "may be a retry",
        ),
    ],
)
def test_settling_logs_once_why_it_cannot_settle(store, events, reason):
    store.feed(events)
    with capture_logs() as logged:
        assert settle(store) + settle(store) == []
    [line] = logged
    assert (line["event"], line["log_level"]) == ("cannot_settle_forks", "warning")
    assert (reason in line["reason"], line["memory_ids"]) == (True, [names.id_of("t", "w", "k").hex()])


def test_a_merge_that_would_inherit_too_many_sources_says_how_to_close_the_fork(store):
    width, id_ = limits.SOURCES + 1, names.id_of("t", "w", "k")
    store.feed([*sources(width), *stuck(width, 1, cites=own_source)])

    def draft(**choices):
        request = next_write.WriteRequest(("t", "w", "k"), "op", "merged", resolves=True, **choices)
        return [
            event.as_fields()
            for event in next_write.draft(memory_scan.roots(store.connection, [id_]), id_, request)
        ]

    with pytest.raises(BadRecord, match=r"1,025 with those that it inherits.*Rebuild"):
        draft()
    store.feed(draft(rebuild=True))
    assert (store.read("k").content, len(store.read("k").heads)) == ("merged", 1)


def test_explaining_a_wide_fork_takes_few_round_trips(store, monkeypatch):
    store.feed([*sources(200), *stuck(200, 1, cites=own_source)])
    calls = calls_of(monkeypatch, Connection, "pipeline")
    assert len(ask(store, "conflicts", "show", "t", "w", "k")["heads"]) == 200
    assert len(calls) < 20


@pytest.fixture
def forked(serving, memories):
    serving.publish(stuck(600, 1, tenant=memories.tenant))
    wait_for(lambda: len(memories.get("w", "k").heads) == 600, "the fork")
    return memories


def test_a_client_resolves_a_wide_fork_and_may_retry(forked):
    for is_retry in (False, True):
        written = forked.resolve("w", "k", "merged", expected_revision=1, operation_id="once")
        assert (written.revision, written.is_retry) == (4, is_retry)
    assert [(head.revision, head.content) for head in forked.heads("w", "k")] == [(4, "merged")]


def test_a_client_that_is_overtaken_says_so_and_can_pick_the_same_head_again(forked, monkeypatch):
    pick, wait = forked.heads("w", "k")[0], writing.wait_for

    def wait_and_overtake(link, written):
        wait(link, written)
        monkeypatch.undo()
        forked.write("w", "k", "another writer")

    monkeypatch.setattr(writing, "wait_for", wait_and_overtake)
    with pytest.raises(Unavailable, match="closed only in part, by the writes up to revision 2"):
        forked.resolve("w", "k", pick=pick, operation_id="once")
    assert forked.get("w", "k").content == "another writer"
    forked.resolve("w", "k", pick=pick, operation_id="once")
    assert [head.content for head in forked.heads("w", "k")] == [pick.content]
