"""How much a worker indexes in one turn. `tests/client/test_search.py` tests what the index holds."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from materializer.core.model import names
from materializer.errors import Unavailable
from materializer.replica import shard_worker
from materializer.replica.background import indexer
from materializer.store.memories import vectors
from tests.support.events import forget, write


def embedded(count):
    return [write(str(n), 1, embedding=[1.0, n], tenant=f"t{n % 3}") for n in range(count)]


@pytest.mark.parametrize(
    ("new_records", "seconds", "indexed"),
    [(600, 3600, 600), (0, 3600, 32 + indexer.STEP), (600, -1, 32 + indexer.STEP)],
    ids=["all that a fetch brought", "one step of an older backlog", "one step once time is up"],
)
def test_one_turn_indexes(store, monkeypatch, new_records, seconds, indexed):
    store.feed(embedded(600))
    monkeypatch.setattr(shard_worker, "_INDEX_S", seconds)
    shard = shard_worker.ShardWorker(None, store.connection, None, [])
    shard.new_records = new_records
    with ThreadPoolExecutor() as threads:
        shard._index(threads)
    assert vectors.count(store.connection, vectors.set_names(store.connection, b"")) == indexed
    assert len(vectors.queued(store.connection, 1000)) == 600 - indexed


def test_a_slow_indexer_holds_up_no_turn_and_its_failure_reaches_a_later_one(store, monkeypatch):
    may_fail, steps = threading.Event(), []

    def fail_late(_, limit=None):
        if limit:  # The step in the worker's loop.
            return True
        steps.append(may_fail.wait(60))
        raise Unavailable("Redis is away")

    monkeypatch.setattr(indexer, "step", fail_late)
    shard = shard_worker.ShardWorker(None, store.connection, None, [])
    with ThreadPoolExecutor() as threads:
        for _ in range(3):
            shard._index(threads)
        may_fail.set()
    assert steps == [True]
    with pytest.raises(Unavailable, match="away"):
        shard._index(threads)


def test_a_memory_that_always_changes_under_the_thread_is_indexed_in_the_loop(store, monkeypatch):
    store.feed(embedded(40))
    store.feed([write("hot", 1, embedding=[1.0, 1.0])])
    update, hot = vectors.update, names.id_of("t", "w", "hot")

    def overtaken(*given):
        if threading.current_thread() is not threading.main_thread():
            store.feed([write("hot", store.read("hot").revision + 1, embedding=[1.0, 2.0])])
        update(*given)

    monkeypatch.setattr(vectors, "update", overtaken)
    shard = shard_worker.ShardWorker(None, store.connection, None, [])
    for left in ([hot], []):
        with ThreadPoolExecutor() as threads:
            shard._index(threads)
        assert vectors.queued(store.connection, 100) == left
    assert not shard.is_busy


@pytest.mark.parametrize("has_scripts", [True, False])
def test_a_memory_that_changes_during_a_step_stays_queued_alone(store, monkeypatch, has_scripts):
    store.feed(embedded(1))
    indexer.step(store.connection)
    store.feed([*embedded(4), forget("0", tenant="t0")])
    update = vectors.update

    def change_then_update(*given):
        store.feed([forget("2", tenant="t2")])
        if not has_scripts:
            store.connection.call("SCRIPT", "FLUSH")
        update(*given)

    monkeypatch.setattr(vectors, "update", change_then_update)
    indexer.step(store.connection)
    ids = [names.id_of(f"t{n % 3}", "w", str(n)) for n in range(4)]
    assert [len(each) for each in vectors.attributes(store.connection, ids)] == [0, 1, 0, 1]
    assert vectors.queued(store.connection, 10) == [ids[2]]
