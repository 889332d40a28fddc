"""A worker's cache of root records: what it saves, and that nothing is ever decided on an old entry."""

import random
import tracemalloc
from contextlib import suppress

import pytest

from materializer.core.model import limits, names
from materializer.core.rules import cascade
from materializer.core.txn.effects import Effects
from materializer.replica.apply import applier
from materializer.store import keys
from materializer.store.client.connection import Connection
from materializer.store.memories import fences
from materializer.store.memories.commit import Commit
from materializer.store.memories.integrity import KeysLost
from materializer.store.memories.root_cache import RootCache
from materializer.store.memories.view import Stale
from tests.core.histories import history
from tests.replica.test_snapshots import collect
from tests.simulation.clock import Clock
from tests.support.events import Store, forget, fresh_store, invalidate, write

ROOT = keys.ROOT + names.id_of("t", "w", "k")


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(applier, "time", clock := Clock())
    return clock


@pytest.fixture
def cached(redis_url, clock):
    return Store(redis_url, cache_bytes=limits.CACHE_BYTES)


def fetches(store, event):
    """Apply an event. Return how often the root of the memory `k` was fetched for it."""
    call, fetched = Connection.call, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Connection, "call", lambda self, *given: fetched.extend(given) or call(self, *given))
        store.take(event)
    return fetched.count(ROOT)


def test_a_root_that_was_written_or_read_is_not_fetched_again(cached):
    assert [fetches(cached, write("k", revision)) for revision in (1, 2, 3)] == [1, 0, 0]
    successor = Store(cached.url, cache_bytes=limits.CACHE_BYTES)
    assert [fetches(successor, write("k", 1)) for _ in range(2)] == [1, 0]
    assert cached.read("k").revision == 3


@pytest.mark.parametrize(
    ("change", "is_collected", "state"),
    [
        (forget("k"), False, "forgotten"),
        (forget("k"), True, "forgotten"),
        (forget(None), False, "forgotten"),
        (forget(None, workflow=None), False, "forgotten"),
        (invalidate("k", 2), False, "invalidated"),
    ],
    ids=["forget", "fence", "workflow forget", "tenant forget", "invalidation"],
)
def test_an_entry_that_another_worker_has_outdated_decides_nothing(cached, change, is_collected, state):
    cached.take(write("k", 1))
    other = Store(cached.url, partition=1)
    other.feed([change])
    if is_collected:
        collect(other)
    [(outcome, _)] = cached.verdicts(write("k", 2, "secret"))
    assert (outcome, b"secret" in cached.everything()) == ("rejected", False)
    assert cached.read("k").state == state


def test_a_commit_that_fetched_no_root_still_checks_the_fences_that_it_rewrites(cached, monkeypatch):
    other, rewrite = Store(cached.url, partition=1), fences.rewrite
    other.feed([forget("first")])
    collect(other)
    other.feed([forget("second")])

    def overtaken(*given):
        monkeypatch.setattr(fences, "rewrite", rewrite)
        commands = list(rewrite(*given))
        collect(other)
        return commands

    monkeypatch.setattr(fences, "rewrite", overtaken)
    with suppress(Stale):
        cached.applier.submit(Commit(Effects(fences={names.id_of("t", "w", "third"): 1})))
    assert cached.connection.call("ZCARD", keys.FENCES) == 1
    assert [cached.read(key).state for key in ("first", "second")] == ["forgotten"] * 2


def test_a_task_that_does_not_fit_a_cached_root_makes_the_batch_stale(cached):
    waiting = [write(f"k{n}", 3) for n in range(20)]
    cached.take(*waiting, write("source", 1), write("derived", 1, cites=[("source", 1)]))
    Store(cached.url, partition=1).take(*[write(f"k{n}", 9, baseline=True) for n in range(20)])
    cached.take(invalidate("source", 1))
    assert (cached.read("derived").state, cached.read("k19").revision) == ("tainted", 9)


def test_a_fault_in_the_rules_is_not_taken_for_a_stale_read(cached, monkeypatch):
    cached.take(write("k", 1))
    monkeypatch.setattr(cascade, "advance", lambda _: max([]))
    with pytest.raises(ValueError, match="empty"):
        cached.take(write("k", 2))


def test_the_cache_pauses_after_a_stale_commit_and_then_fills_again(cached, clock):
    cached.take(write("k", 1))
    Store(cached.url, partition=1).take(write("k", 2))
    assert [fetches(cached, write("k", revision)) for revision in (3, 4)] == [1, 1]
    clock.ms += 5000
    assert [fetches(cached, write("k", revision)) for revision in (5, 6)] == [1, 0]


def test_any_commit_empties_a_cache_whose_time_is_up(cached, clock):
    cached.take(write("k", 1))
    clock.ms += limits.CACHE_SECONDS * 1000
    cached.applier.move(cached.claim, cached.claim.position)
    assert fetches(cached, write("k", 2)) == 1


def test_a_cached_root_does_not_hide_that_redis_lost_it(cached):
    cached.take(write("k", 1))
    cached.connection.call("DEL", ROOT)
    with pytest.raises(KeysLost):
        cached.take(write("k", 2))


@pytest.mark.parametrize("cache_bytes", [1500, limits.CACHE_BYTES], ids=["full", "with room"])
@pytest.mark.parametrize("seed", range(3))
def test_two_workers_with_caches_end_as_one_without(redis_url, clock, tiny_steps, cache_bytes, seed):
    rng = random.Random(seed)
    events = history(rng, "t")
    plain = fresh_store(redis_url)
    plain.feed(events, batch=1)
    expected = plain.totals().digest
    workers = [fresh_store(redis_url, cache_bytes=cache_bytes), Store(redis_url, 1, cache_bytes=cache_bytes)]
    for event in events:
        rng.choice(workers).take(event)
        clock.ms += 3000
    workers[0].settle()
    assert workers[0].totals().digest == expected


@pytest.mark.parametrize("size", [20, 1200])
def test_the_cache_stays_within_its_bytes(size):
    def key(number):
        return keys.ROOT + names.id_of("t", "w", str(number))

    cache = RootCache(1_000_000)
    tracemalloc.start()
    try:
        for grown in (size, 2 * size):
            for number in range(6000):
                cache.keep({key(number): bytes(grown)})
        used = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 600_000 < used <= 1_000_000
    cache.keep(dict.fromkeys(map(key, range(6000))))
    cache.keep({key(0): bytes(990_000)})
    assert len(cache) == 1
