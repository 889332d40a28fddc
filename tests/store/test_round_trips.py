"""A batch reads what it needs together, so its round trips do not grow with its events."""

from functools import partial

import pytest

from materializer import Memories
from materializer.core.model import names
from materializer.replica.background import indexer
from materializer.store.client.connection import Connection
from materializer.store.memories import vectors
from materializer.store.memories.commit import Commit
from materializer.store.memories.view import Stale, View
from tests.support.calls import calls_of
from tests.support.events import fresh_store, write


def round_trips(work):
    with pytest.MonkeyPatch.context() as patch:
        trips = calls_of(patch, Connection, "_send")
        work()
    return len(trips)


def test_sources_that_arrive_after_what_cites_them(redis_url):
    def trips_for(tenants):
        store = fresh_store(redis_url)
        store.feed([write("d", 1, tenant=f"t{n}", cites=[("s", 1)]) for n in range(tenants)])
        assert store.read("d", "t0").state != "current"
        trips = round_trips(lambda: store.take(*[write("s", 1, tenant=f"t{n}") for n in range(tenants)]))
        assert not store.step()
        assert {store.read("d", f"t{n}").state for n in range(tenants)} == {"current"}
        return trips

    assert trips_for(60) == trips_for(3)


def test_embeddings_that_are_too_large_for_a_root(redis_url):
    def trips_for(count):
        store = fresh_store(redis_url)
        store.feed([write(str(n), 1, embedding=[n + 1.0] * 1536) for n in range(count)])
        trips = round_trips(lambda: indexer.step(store.connection))
        assert vectors.count(store.connection, vectors.set_names(store.connection, b"")) == count
        return trips

    trips_for(1)  # It loads the script.
    assert trips_for(40) == trips_for(2)


def test_the_embeddings_that_a_search_scores(redis_url):
    store = fresh_store(redis_url)
    store.feed([write(str(n), 1, embedding=[n + 1.0] * 1536) for n in range(20)])
    indexer.step(store.connection)
    with Memories("t", redis=redis_url) as memories:
        few, many = (round_trips(partial(memories.search, [1.0] * 1536, k=k)) for k in (2, 10))
    assert many - few <= 2 * (10 - 2)  # Each candidate's content, which can be large, is fetched by itself.


def test_a_prefetched_range_that_has_grown_makes_the_commit_stale(store):
    store.take(write("d", 1, cites=[("s", 1)]))
    source = names.id_of("t", "w", "s")
    bounds, view = (source, names.upper_bound(source)), View(store.connection)
    [citation] = view.prefetch_members("citations", [bounds])
    store.take(write("e", 1, cites=[("s", 1)]))
    assert view.members("citations", *bounds, 10) == [citation]
    with pytest.raises(Stale):
        store.applier.submit(Commit(), view)
