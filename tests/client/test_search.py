"""Vector search, `filter_current` and the verifier. The index is updated by hand, so that it can be stale."""

import math
import operator
import os
import random
from dataclasses import replace

import pytest

from materializer import BadArgument, Memories, Refused, RevisionMismatch, Version, WriteRefused
from materializer.client.read import vector_search
from materializer.core.model import names
from materializer.core.rules import provenance
from materializer.replica.background import indexer, verifier
from materializer.sandbox.programs import install_program
from materializer.sandbox.redis_server import RedisServer
from materializer.store import keys, meta
from materializer.store.client.connection import Connection
from materializer.store.memories import vectors
from tests.client.test_receipts import MINUTE
from tests.support.calls import calls_of
from tests.support.events import Store, forget, index, invalidate, write
from tests.support.processes import cli, cli_json
from tests.support.services import wait_for


def at(degrees):
    return [math.cos(math.radians(degrees)), math.sin(math.radians(degrees))]


def update_index(store):
    while indexer.step(store.connection):
        pass


def size(store, tenant="t", dimension=2):
    return store.connection.call("VCARD", keys.vectors(vectors.set_name(names.id_of(tenant), dimension)))


def found(hits):
    return [hit.memory_key for hit in hits]


def test_k_good_hits_come_back_when_stale_ones_rank_higher(store):
    store.feed(
        [write("source", 1)]
        + [
            write(str(n), 1, embedding=at(n), cites=[("source", 1)][: n % 5 == 0 and n < 100])
            for n in range(110)
        ]
    )
    store.feed([write("1", 1, tenant="other", embedding=at(0))])
    update_index(store)
    spoil = [
        lambda k: forget("source"),
        forget,
        lambda k: invalidate(k, 1),
        lambda k: write(k, 2),
        lambda k: write(k, 1, "rival"),
    ]
    store.feed([spoil[n % 5](str(n)) for n in range(100)])
    memories = Memories("t", redis=store.url)
    assert size(store) == 110
    hits = memories.search(at(0), k=3)
    assert (found(hits), hits[0].content) == (["100", "101", "102"], "<100@1>")
    assert hits[0].score == pytest.approx(math.cos(math.radians(100)), abs=1e-4)
    update_index(store)
    assert (size(store), len(memories.search(at(0), k=50))) == (10, 10)


def test_an_old_vector_never_ranks_a_new_revision(store):
    store.feed([write("k", 1, embedding=at(0)), write("other", 1, embedding=at(45))])
    update_index(store)
    memories = Memories("t", redis=store.url)
    store.feed([write("k", 2), index("k", 1, embedding=at(0))])
    assert found(memories.search(at(0))) == ["other"]
    store.feed([index("k", 2, embedding=at(90), operation="again")])
    assert found(memories.search(at(0))) == ["other"]
    update_index(store)
    assert [(hit.memory_key, hit.revision) for hit in memories.search(at(0))] == [("other", 1), ("k", 2)]


def test_a_vector_is_found_among_many_that_equal_each_other(store):
    for tenant in map(str, range(12)):  # The graph search misses it about one time in four.
        wanted, other = ([random.Random(f"{tenant} {n} {d}").gauss() for d in range(32)] for n in range(2))
        store.feed([write("wanted", 1, tenant=tenant, embedding=wanted)])
        store.feed([write(str(n), 1, tenant=tenant, embedding=other) for n in range(200)])
        update_index(store)
        assert found(Memories(tenant, redis=store.url).search(wanted, k=1)) == ["wanted"]


@pytest.mark.parametrize("scanned", [0, 1000], ids=["graph search", "scan"])
def test_filters_agree_with_a_search_by_hand_whatever_the_names(store, monkeypatch, scanned):
    monkeypatch.setattr(vector_search, "_SCANNED_VECTORS", scanned)
    rng = random.Random(5)
    workflows = ["a", "ab", 'a" or 1', "é" * 30 + "x", "é" * 30 + "y", "b"]
    held = [
        (rng.choice(workflows), str(n), rng.choice([None, "s", '"s']), rng.uniform(0, 180))
        for n in range(600)
    ]
    held.append(("rare", "far", "rare", 179.0))
    store.feed([write(key, 1, workflow=w, scope=scope, embedding=at(angle)) for w, key, scope, angle in held])
    update_index(store)
    memories = Memories("t", redis=store.url)
    for prefix in ["", *workflows, "é", "rare", "none"]:
        for scope in (None, '"s', "rare"):
            fitting = [each for each in held if each[0].startswith(prefix) and scope in (None, each[2])]
            hits = memories.search(at(0), k=4, workflow_prefix=prefix, scope=scope)
            assert set(found(hits)) <= {each[1] for each in fitting}
            nearest = sorted(math.cos(math.radians(each[3])) for each in fitting)[::-1][:4]
            assert [hit.score for hit in hits] == pytest.approx(nearest, abs=1e-4)
    assert found(memories.search(at(0), where=lambda hit: "far" in hit.content)) == ["far"]


def test_a_query_that_cannot_work_says_why(store):
    memories = Memories("t", redis=store.url)
    assert memories.search(at(0)) == []
    store.feed([write("k", 1, embedding=at(0)), write("zero", 1, embedding=[0.0, 0.0])])
    update_index(store)
    assert found(memories.search(at(10))) == ["k"]
    with pytest.raises(Refused, match=r"3 dimensions.* 2"):
        memories.search([1, 2, 3])
    for query in ("words", [0, 0], [float("nan"), 1], [1e300, 1], []):
        with pytest.raises(BadArgument):
            memories.search(query)


@pytest.mark.slow
def test_a_server_without_vector_sets_keeps_working_and_says_that_it_cannot_search(monkeypatch):
    monkeypatch.setenv(
        "PATH", str(install_program("redis-server", "redis-server=7").parent), prepend=os.pathsep
    )
    with RedisServer() as redis:
        store = Store(redis.url)
        store.feed([write("k", 1, embedding=at(0))])
        update_index(store)
        with pytest.raises(Refused, match="no vector sets"):
            Memories("t", redis=redis.url).search(at(0))


def test_a_revision_that_is_indexed_during_a_search_gets_its_own_score(store, monkeypatch):
    store.feed([write("k", 1, embedding=at(0))])
    update_index(store)
    pipeline, changes = Connection.pipeline, [write("k", 2, embedding=at(90))]

    def overtaken(connection, commands, **options):
        commands = list(commands)
        if changes and any(each[0] == "VGETATTR" for each in commands):
            store.feed([changes.pop()])
            update_index(store)
        return pipeline(connection, commands, **options)

    monkeypatch.setattr(Connection, "pipeline", overtaken)
    [hit] = Memories("t", redis=store.url).search(at(0))
    assert (hit.revision, round(hit.score, 3)) == (2, 0)


def test_the_index_is_rebuilt_from_the_memories(store):
    store.feed(
        [write(str(n), 1, embedding=at(n)) for n in range(300)]
        + [forget("0"), write("k", 1, tenant="other", embedding=[1.0])]
    )
    update_index(store)
    store.connection.call("DEL", keys.vectors(vectors.set_name(names.id_of("t"), 2)))
    assert cli_json("index", "rebuild", "t", "--redis", store.url) == (0, {"vectors": 299})
    assert cli_json("index", "rebuild", "--redis", store.url) == (0, {"vectors": 300})
    assert found(Memories("t", redis=store.url).search(at(0), k=1)) == ["1"]


def unit_vectors(count, dimension):
    rng = random.Random(1)
    drawn = [[rng.gauss() for _ in range(dimension)] for _ in range(count)]
    return [[number / length for number in each] for each in drawn for length in [math.hypot(*each)]]


def quantization(store, dimension):
    info = store.connection.call("VINFO", keys.vectors(vectors.set_name(names.id_of("t"), dimension)))
    return info[info.index(b"quant-type") + 1]


@pytest.mark.parametrize(
    ("level", "dimension", "kind"),
    [(1, 384, b"f32"), (2, 127, b"f32"), (2, 128, b"int8"), (2, 1536, b"int8")],
)
def test_the_index_rounds_long_vectors_at_level_2_and_scores_stay_exact(redis_url, level, dimension, kind):
    with Connection(redis_url) as connection:
        meta.open_for_writing(connection, "test", level)
    store, embeddings = Store(redis_url), unit_vectors(50, dimension)
    store.feed([write(str(n), 1, embedding=each) for n, each in enumerate(embeddings)])
    update_index(store)
    hits = Memories("t", redis=store.url).search(embeddings[7], k=50)
    exact = [sum(map(operator.mul, embeddings[7], embeddings[int(hit.memory_key)])) for hit in hits]
    assert (quantization(store, dimension), found(hits)[0], len(hits)) == (kind, "7", 50)
    assert [hit.score for hit in hits] == pytest.approx(exact, abs=1e-6)


def test_an_index_from_level_1_takes_new_vectors_as_it_is_until_it_is_rebuilt(store, monkeypatch):
    embeddings = unit_vectors(2, 384)
    with monkeypatch.context() as patch:
        patch.setattr(vectors, "_QUANTIZED_LEVEL", 3)
        store.feed([write("old", 1, embedding=embeddings[0])])
        update_index(store)
    store.feed([write("new", 1, embedding=embeddings[1])])
    update_index(store)
    assert (quantization(store, 384), size(store, dimension=384)) == (b"f32", 2)
    assert cli_json("index", "rebuild", "--redis", store.url) == (0, {"vectors": 2})
    assert quantization(store, 384) == b"int8"


def test_filter_current_checks_hits_of_another_index_in_one_round_trip(store, monkeypatch):
    store.feed([write(key, 1) for key in ("kept", "old", "wrong", "gone")] + [write("big", 1, "x" * 9000)])
    store.feed(
        [write("derived", 1, cites=[("gone", 1)]), write("old", 2), invalidate("wrong", 1), forget("gone")]
    )
    store.connection.call("SET", keys.FENCE_STAMP, "any fence")
    hits = [
        Version("t", "w", key, 1, 1) for key in ("old", "kept", "wrong", "gone", "derived", "unknown", "big")
    ]
    hits += [replace(hits[1], tenant_id="other"), replace(hits[1], generation=2)]
    memories = Memories("t", redis=store.url)
    memories.get("w", "another")  # A client's first call also asks for the number of shards.
    trips = calls_of(monkeypatch, Connection, "_exchange")
    assert (found(memories.filter_current(hits)), len(trips)) == (["kept", "big"], 1)
    read = memories.get("w", "kept")
    rows = [{"stamp": read}, {"stamp": replace(read, content="other text")}]
    assert memories.filter_current(rows, key=lambda row: row["stamp"]) == rows[:1]


def test_a_worker_indexes_a_write_before_it_returns(serving, memories):
    with serving.client(memories.tenant, embed=lambda text: at(len(text))) as embedding:
        for text in ("a", "a" * 40, "a" * 80):
            embedding.write("w", str(len(text)), text)
        assert found(embedding.search("a" * 50)) == ["40", "80", "1"]
        embedding.correct("w", "40", "a" * 170)
        assert found(embedding.search("a" * 50)) == ["80", "1", "40"]
    plain = memories.write("w", "plain", "text")
    memories.index(plain, at(50))
    assert found(memories.search(at(50), k=1)) == ["plain"]
    with pytest.raises(WriteRefused, match="already"):
        memories.index(plain, at(10))
    memories.write("w", "plain", "other text")
    with pytest.raises(RevisionMismatch):
        memories.index(plain, at(50))


def test_verify_raises_the_alarm_when_a_cascade_was_missed(store, monkeypatch):
    store.feed([write("root", 1), write("derived", 1, cites=[("root", 1)]), write("k", 1, embedding=at(0))])
    assert cli_json("verify", "--redis", store.url) == (
        0,
        {"verdict": "ok", "checked": 3, "skipped": 0, "alarms": []},
    )
    monkeypatch.setattr(provenance, "review", lambda *_: None)
    store.feed([forget("root")])
    code, report = cli_json("verify", "--redis", store.url)
    assert (code, [each["names"][2] for each in report["alarms"]], store.totals().alarms) == (
        2,
        ["derived"],
        1,
    )
    assert "resurrection alarm" in cli("status", "--redis", store.url).stdout
    store.feed([forget("derived")])
    assert (verifier.everything(store.connection, lambda _: None).alarms, store.totals().alarms) == ({}, 0)


@pytest.mark.parametrize("turns_a_beat", [1, 4, 10])
def test_the_background_verifier_checks_every_memory_in_short_steps(store, monkeypatch, turns_a_beat):
    store.feed([write(f"k{n}", 1) for n in range(1000)])
    background = verifier.Verifier(store.connection)
    looks = calls_of(monkeypatch, verifier, "_look")
    for turn in range(max(6 * turns_a_beat, 24)):
        background.step(is_due=turn % turns_a_beat == 0)
    steps = [ids for _, ids in looks]
    assert {id_ for ids in steps for id_ in ids} == {names.id_of("t", "w", f"k{n}") for n in range(1000)}
    assert max(map(len, steps)) <= 64


def test_the_background_verifier_finds_a_dead_vector_and_a_rebuild_ends_the_alarm(replica):
    worker = replica.start()
    replica.await_read("k", "missing")
    with replica.client() as memories:
        memories.write("w", "k", "secret", embedding=at(0))
        name, id_ = vectors.set_name(names.id_of("t"), 2), names.id_of("t", "w", "k")
        stamp = replica.connection.call("VGETATTR", keys.vectors(name), id_)
        memories.write("w", "other", "text", embedding=at(90))
        memories.receipt(memories.forget("w", "k").receipt_id, wait=MINUTE)
        # Collection queues the memory for the indexer again, which would remove the planted vector.
        wait_for(lambda: not replica.totals().gauges["tombstones"], "the tombstone to be collected")
        wait_for(lambda: not replica.connection.call("ZCARD", keys.TO_INDEX), "the indexer")
        assert not worker.logged("resurrection")
        replica.connection.call(
            "VADD", keys.vectors(name), "VALUES", 2, 1, 0, id_, "NOQUANT", "SETATTR", stamp
        )
        assert worker.await_log("resurrection")["memory_id"] == id_.hex()
        assert (replica.status()["verdict"], found(memories.search(at(0)))) == ("critical", ["other"])
        assert replica.cli("index", "rebuild").returncode == 0
        wait_for(lambda: not replica.totals().alarms, "the alarm to end")
