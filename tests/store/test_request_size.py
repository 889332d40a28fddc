"""Requests stay within what a managed Redis takes, and shrink when a server refuses them all the same."""

import pytest

from materializer import Feed, Memories
from materializer.core.model import limits
from materializer.core.model.events import parse_event
from materializer.errors import Unavailable
from materializer.log.formats import event_codec
from materializer.store import keys
from materializer.store.client import request_size
from materializer.store.client.connection import Connection
from materializer.store.memories.commit import Commit
from materializer.store.records import receipts
from tests.support.events import Store, forget, fresh_store, write
from tests.support.limited_redis import LimitedRedis
from tests.support.loopback import HOME, Loopback


def cite(workflow, key="k"):
    return {"workflow_id": workflow, "memory_key": key, "revision": 1}


def fan_out(count):
    """A source, and memories that derive from it. A workflow for each makes the most keys."""
    return [write("k", 1), *[write("d", 1, workflow=f"w{n}", sources=[cite("w")]) for n in range(count)]]


def widest_event(key="wide", prefix="s"):
    sources = [cite(f"{prefix}{n}") for n in range(limits.SOURCES)]
    return write(key, 2000, baseline=True, sources=sources, invalidates=[*range(1, limits.INVALIDATES + 1)])


def outcome_of(url, events):
    store = fresh_store(url)
    store.feed(events)
    return store.totals().digest, sum(store.totals().outcomes.values())


@pytest.mark.parametrize(
    "events",
    [
        [write("k", 1, workflow=f"w{n}", tenant=f"t{n}", expires_at=2**42) for n in range(1000)],
        [*fan_out(2500), forget("k")],
        [*fan_out(2500), forget(None, workflow=None)],
        [widest_event(), *[write("k", 1, workflow=f"s{n}") for n in range(limits.SOURCES)]],
        [widest_event("a", "a"), widest_event("b", "b"), widest_event("c", "c")],
        [write("k", revision) for revision in range(3000, 0, -1)],
    ],
    ids=["many tenants", "cascade", "tenant forget", "widest event", "several of them", "long wait"],
)
@pytest.mark.slow
def test_no_commit_has_more_than_3999_arguments(redis_url, events):
    expected = outcome_of(redis_url, events)
    with LimitedRedis(redis_url) as proxy:
        assert outcome_of(proxy.url, events) == expected
    assert (proxy.refusals, expected[1]) == (0, len(events))


@pytest.mark.parametrize("size", [1, 300], ids=["joined", "each apart, unless they are too many"])
@pytest.mark.parametrize("count", [100, 5000])
def test_joined_arguments_arrive_as_they_were(redis_url, size, count):
    values = [b"", *[b"%d\xff" % n * size for n in range(count)], *[b"short"] * 4000]
    pushes = [("RPUSH", keys.VERIFIED, *values[at : at + 1000]) for at in range(0, len(values), 1000)]
    with LimitedRedis(redis_url) as proxy:
        store = Store(proxy.url)
        store.applier.submit(Commit(extra=pushes))
        assert (store.connection.call("LRANGE", keys.VERIFIED, 0, -1), proxy.refusals) == (values, 0)


def test_a_batch_with_too_many_keys_is_split_before_it_is_sent(redis_url, monkeypatch):
    monkeypatch.setattr(limits, "COMMIT_WEIGHT", 2000)
    events = [write("k", 1, tenant=f"t{n}") for n in range(2000)]
    with LimitedRedis(redis_url) as proxy:
        store = Store(proxy.url)
        store.take(*events)
        assert (store.totals().gauges["memories"], proxy.refusals) == (2000, 0)


@pytest.mark.slow
def test_reads_of_many_keys_are_split(redis_url):
    with LimitedRedis(redis_url) as proxy, Feed(proxy.url) as feed, Memories("t", redis=proxy.url) as client:
        store = Store(proxy.url)
        cursor = feed.head()
        store.feed([write("k", 1, tenant=f"t{n}") for n in range(1000)])
        assert [change.state for change in feed.read(cursor).items] == ["current"] * 1000
        store.feed([write("k", 1, workflow=f"w{n}") for n in range(2500)])
        hits = [client.get(f"w{n}", "k") for n in range(2500)]
        store.feed([forget("k", workflow="w1700")])
        assert client.filter_current(hits) == hits[:1700] + hits[1701:]
    assert proxy.refusals == 0


def test_a_command_that_is_split_gets_the_reply_of_the_whole(redis_url):
    fields = [b"%d" % n for n in range(7001)]
    with LimitedRedis(redis_url) as proxy, Connection(proxy.url) as connection:
        replies = connection.pipeline(
            [
                ("HSET", "h", *[part for field in fields for part in (field, b"v" + field)]),
                ("HLEN", "h"),
                ("HMGET", "h", *fields, "absent"),
                ("HDEL", "h", *fields),
            ]
        )
    assert replies == [7001, 7001, [*[b"v" + field for field in fields], None], 7001]


@pytest.mark.parametrize("limit", [{"arguments": 300}, {"size_bytes": 30_000}], ids=["arguments", "bytes"])
@pytest.mark.slow
def test_a_refused_commit_is_retried_smaller(redis_url, limit):
    events = [*fan_out(600), forget("k")]
    expected = outcome_of(redis_url, events)
    with LimitedRedis(redis_url, **limit) as proxy:
        assert outcome_of(proxy.url, events) == expected
    assert proxy.refusals > 0


@pytest.mark.parametrize("limit", [{}, {"size_bytes": 60_000}], ids=["3999 arguments", "bytes"])
@pytest.mark.slow
def test_a_large_forget_gets_its_receipt_and_is_collected(redis_url, limit):
    with LimitedRedis(redis_url, **limit) as proxy:
        worker = Loopback(proxy.url, members=("a",))
        worker.turn()
        worker.take([event_codec.encode(parse_event(event)) for event in fan_out(1200)], HOME)
        asking = forget("k") | {"operation_id": f"receipt:{'0' * 32}"}
        worker.take([event_codec.encode(parse_event(asking))], HOME)
        worker.turn_until_collected()
        assert len(receipts.derived(worker.connection, "0" * 32)) == 1200
    assert bool(proxy.refusals) == bool(limit)


def test_a_worker_gets_past_a_server_that_closes_the_connection_on_a_large_request(replica):
    replica.publish([write(f"k{n}", 1, "x" * 2000) for n in range(300)])
    with LimitedRedis(replica.url, size_bytes=60_000, is_silent=True) as proxy:
        replica.url = proxy.url
        replica.start()
        replica.await_count(300)
        assert replica.await_read("k299").content == "x" * 2000
    assert proxy.refusals >= 2


def test_an_event_that_can_never_fit_is_named_and_not_lost(redis_url):
    events = [write("small", 1), write("large", 1, "x" * 100_000)]
    with LimitedRedis(redis_url, size_bytes=50_000) as proxy:
        store = Store(proxy.url)
        with pytest.raises(Unavailable, match=r"for its size.*record at fed@1 .*Raise the limit"):
            store.take(*events)
        assert (store.claim.position.offset, store.read("small").state) == (1, "current")
        proxy.size_bytes = 2**30
        store.take(events[1])
        assert store.read("large").state == "current"


def test_one_lost_connection_sets_no_limit_and_a_learned_limit_does_not_last():
    limit = request_size.LearnedLimit()
    for _ in range(3):
        limit.note_lost_connection(100_000)
        limit.note_success(100_000)
    assert limit.size_bytes is None
    limit.note_refusal(100_000)
    assert limit.size_bytes == 50_000
    for _ in range(100_000):
        limit.note_success(100)
    assert limit.size_bytes is None
