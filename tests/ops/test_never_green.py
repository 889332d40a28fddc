"""Each way that a replica could be wrong while `status` said `ok`."""

import time
from collections import Counter

import pytest
from confluent_kafka import Producer

from materializer.core.model import limits, names
from materializer.core.model.events import parse_event
from materializer.errors import Unavailable
from materializer.log.formats import event_codec
from materializer.ops.health import status
from materializer.replica import snapshots
from materializer.replica.background import verifier
from materializer.replica.backup import shard_import
from materializer.replication.partitions import SNAPSHOTS
from materializer.sandbox.redis_server import RedisServer
from materializer.store import keys, meta
from materializer.store.client.connection import Connection
from materializer.store.memories import integrity
from materializer.store.memories.commit import OwnershipLost
from materializer.store.replication import clock
from tests.core.test_subjects import tag
from tests.ops.test_runbook import working
from tests.replica.test_snapshots import collect
from tests.support.events import Store, forget, sha, write
from tests.support.mirrors import Copier
from tests.support.processes import Replica
from tests.support.regions import await_beats, pair
from tests.support.services import wait_for

DAY_MS = 86_400_000


def await_finding(replica, words):
    def probe():
        return [each for each in replica.status().get("findings", ()) if words in each["problem"]]

    return wait_for(probe, f"a finding with {words!r} at {replica.name}")[0]


def corrected(key):
    return [write(key, 1, "wrong"), write(key, 2, "right", parent_hash=sha("wrong"), invalidates=[1])]


@pytest.fixture
def alone(kafka, topic):
    """A running sole member on a Redis that a test may reconfigure."""
    with RedisServer() as redis, Replica(f"sole-{topic}", kafka, redis.url, [topic]) as replica:
        replica.start()
        replica.await_read("any", "missing")
        yield replica


def test_an_eviction_stops_reads_until_the_store_is_rebuilt(alone):
    call = alone.connection.call
    alone.publish([each for n in range(100) for each in corrected(f"k{n}")])
    alone.await_count(200)
    call("CONFIG", "SET", "maxmemory-policy", "allkeys-random")
    assert alone.status()["verdict"] == "critical"
    assert alone.state_of("k0") == "current"

    call("CONFIG", "SET", "maxmemory", alone.connection.info()["used_memory"] + 1_000_000)
    while alone.connection.info("stats")["evicted_keys"] < 30:
        call("SET", f"filler:{time.time_ns()}", bytes(20_000))
    call("CONFIG", "SET", "maxmemory", 0, "maxmemory-policy", "noeviction")
    alone.publish([write(f"k{n}", 1, "wrong") for n in range(100)])
    alone.start()  # The first has stopped if it saw the policy while it took up its partitions again.

    assert await_finding(alone, "has lost keys")["verdict"] == "critical"
    assert {alone.state_of(f"k{n}") for n in range(100)} == {"unavailable"}
    assert alone.cli("verify").returncode == 2
    assert alone.cli("doctor").returncode == 2

    call("FLUSHDB")
    alone.await_status(verdict="ok")
    assert {alone.read(f"k{n}").content for n in range(100)} == {"right"}


def test_evictions_from_before_the_store_do_not_count():
    with RedisServer("--maxmemory-policy", "allkeys-lru") as redis, Connection(redis.url) as connection:
        connection.call("SET", "cached", 1)
        connection.call("CONFIG", "SET", "maxmemory", 1)
        wait_for(lambda: connection.info("stats")["evicted_keys"], "an eviction")
        connection.call("CONFIG", "SET", "maxmemory", 0, "maxmemory-policy", "noeviction")
        assert Store(redis.url).verdicts(write("k", 1)) == [("applied", "joined")]


@pytest.mark.parametrize("lost", ["root", "workflow", "rows", "catalog", "meta", "totals"])
def test_a_replay_is_not_applied_over_an_expired_key(store, lost):
    store.feed([*corrected("k"), write("big", 1, "x" * 5000), forget(None, workflow="gone")])
    key, replayed = {
        "root": (keys.ROOT + names.id_of("t", "w", "k"), write("k", 1, "wrong")),
        "workflow": (keys.ROOT + names.id_of("t", "gone"), write("k", 1, workflow="gone")),
        "rows": (keys.rows((names.id_of("t", "w", "big"), 1)), write("big", 1, "other")),
        "catalog": (keys.CATALOG, write("k", 1, "wrong")),
        "meta": (keys.META, write("k", 1, "wrong")),
        "totals": (keys.TOTALS, write("k", 1, "wrong")),
    }[lost]
    assert store.connection.call("PEXPIREAT", key, 1) == 1
    with pytest.raises(integrity.KeysLost):
        Store(store.url).take(replayed)
    with pytest.raises(Unavailable):
        assert store.read(replayed["memory_key"], workflow=replayed["workflow_id"]).content == "right"
        integrity.check_everything(store.connection)


@pytest.mark.parametrize("workflow", ["w", None], ids=["workflow", "tenant"])
@pytest.mark.parametrize("is_tagged_first", [True, False])
def test_fences_that_a_wider_forget_swept_away_are_not_taken_for_lost(store, workflow, is_tagged_first):
    store.feed([forget("k")])
    collect(store)
    events = [tag(), forget(None, workflow=workflow)]
    store.feed(events if is_tagged_first else events[::-1])
    collect(store)
    integrity.check(store.connection)
    assert store.read("k").state == "forgotten"
    store.connection.call("DEL", keys.FENCES)
    with pytest.raises(integrity.KeysLost, match="collected forgets"):
        integrity.check(store.connection)


def test_workers_find_an_expired_key_that_no_event_touches(alone):
    alone.publish(corrected("k"))
    alone.await_count(2)
    alone.connection.call("PEXPIREAT", keys.ROOT + names.id_of("t", "w", "k"), 1)
    assert alone.state_of("k") == "unavailable"
    await_finding(alone, "has lost keys")
    assert alone.status()["state"] == "needs_rebootstrap"


def test_a_hidden_eviction_policy_is_not_taken_for_a_safe_one(store, monkeypatch):
    info = Connection.info
    monkeypatch.setattr(Connection, "info", lambda *given: info(*given) | {"maxmemory_policy": None})
    found = status.assess(store.connection).findings
    assert [each.verdict for each in found if "cannot tell whether Redis evicts" in each.problem] == [
        "warning"
    ]


def test_a_worker_stops_when_its_user_loses_a_permission(alone):
    alone.connection.call("ACL", "SETUSER", "default", "-xdel")
    assert alone.workers[0].process.wait(60) != 0
    assert "+xdel" in alone.workers[0].log()


def test_a_full_redis_is_named_and_nothing_else_is_blamed(alone):
    alone.connection.call("CONFIG", "SET", "maxmemory", 1024 * 1024)
    await_finding(alone, "Redis is full")
    assert [each["runbook"] for each in alone.status()["findings"]] == ["redis-is-full"]
    alone.connection.call("CONFIG", "SET", "maxmemory", 0)
    alone.await_status(verdict="ok")


def test_a_fast_clock_erases_nothing_and_is_reported(replica, monkeypatch):
    now_ms = clock.local_ms()
    replica.publish([write("fresh", 1, expires_at=now_ms + DAY_MS), write("old", 1, expires_at=now_ms)])
    with monkeypatch.context() as fault:
        fault.setattr(clock, "local_ms", lambda: time.time_ns() // 1_000_000 + DAY_MS + 3_700_000)
        with working(replica):
            assert await_finding(replica, "a worker's clock is 25h ahead")["verdict"] == "warning"
            assert "a worker's clock is 25h ahead" in replica.cli("doctor").stdout
            await_beats(replica, 1)
    assert (replica.state_of("fresh"), replica.state_of("old")) == ("current", "expired")


def test_aborted_records_from_a_mirror_are_named_and_never_leave_the_regions_ok(both, kafka, tmp_path):
    a, b = both.a, both.b
    both.to_b.stop()
    both.to_b.isolation = "read_uncommitted"
    both.to_b.start()
    producer = Producer({"bootstrap.servers": kafka.address, "transactional.id": a.name})
    producer.init_transactions(60)
    producer.begin_transaction()
    for event in (write("aborted", 1), forget("kept")):
        producer.produce(a.topics[0], event_codec.encode(parse_event(event)), partition=0)
    producer.flush(30)
    producer.abort_transaction(60)

    assert await_finding(b, "isolation.level to read_committed")["runbook"] == "a-mirror-added-records"
    await_beats(a, 2)
    assert a.cli("snapshot", "export", tmp_path / "a").returncode == 0
    assert b.cli("snapshot", "import", tmp_path / "a").returncode == 1
    assert b.cli("holes", "accept", *[h.id for h in b.totals().holes], "--reason", "test").returncode == 0
    for replica in (a, b):
        assert await_finding(replica, "holds other memories")["verdict"] == "critical"

    assert b.cli("snapshot", "export", tmp_path / "b").returncode == 0
    assert a.cli("snapshot", "import", tmp_path / "b").returncode == 0
    for replica in (a, b):
        replica.await_status(verdict="ok")


def test_a_region_gets_its_epoch_back_and_nobody_writing_is_critical(both, tmp_path):
    a, b = both.a, both.b
    a.publish([write("odd", 1, writer_epoch=2**63 - 1)])
    a.await_read("odd")
    assert a.cli_json("epoch", "advance", "--reason", "test")[1] == {"epoch": 1}
    wait_for(lambda: b.totals().epochs == (0, 1), "b to be fenced")
    assert b.cli_json("epoch", "show")[1]["may_write"] == [a.name]

    a.connection.call("FLUSHDB")
    a.await_read("kept")
    assert a.totals().epochs == (1, 1)

    assert b.cli("snapshot", "export", tmp_path / "b").returncode == 0
    with RedisServer() as empty:
        restored = Replica(a.name, a.kafka, empty.url, a.topics)
        assert restored.cli("snapshot", "import", tmp_path / "b", "--replica", a.name).returncode == 0
        assert restored.totals().epochs == (1, 1)

    assert b.cli("members", "evict", a.name, "--reason", "test").returncode == 0
    assert await_finding(b, "no region may write")["verdict"] == "critical"


def test_an_import_that_stops_halfway_stops_reads_until_it_is_run_again(replica, monkeypatch, tmp_path):
    with RedisServer() as redis:
        source = Store(redis.url)
        source.feed([write(f"k{n}", 1) for n in range(600)])
        summary = snapshots.export(source.connection, tmp_path / "snapshot")

    def die(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(snapshots, "ABANDONED_AFTER_MS", 2000)
    with working(replica), (tmp_path / "snapshot").open("rb") as file:
        replica.await_read("any", "missing")
        with pytest.raises(KeyboardInterrupt):
            snapshots.merge(replica.connection, file, summary, "test", die)
        assert replica.status()["verdict"] != "ok"
        assert "snapshot import" in await_finding(replica, "stopped halfway")["next"]
        assert replica.state_of("k599") == "unavailable"

        monkeypatch.undo()
        code, result = replica.cli_json("snapshot", "import", tmp_path / "snapshot")
        assert (code, result["resumed_at"] > 0) == (0, True)
        replica.await_status(verdict="ok", memories=600)


@pytest.mark.parametrize("fault", ["identity mirror", "no home topic", "no mirror topic"])
def test_a_wrong_topic_is_named_and_no_peer_is_blamed(kafka, fault):
    with pair(kafka) as both:
        a, b = both.a, both.b
        if fault == "identity mirror":
            both.to_a = Copier(kafka, b.topics[0], a.topics[0])
        a.topics = a.topics[1:] if fault == "no home topic" else a.topics[:1]
        both.start()
        if fault == "no mirror topic":
            assert f"read only {a.topics[0]}" in await_finding(a, "no beacon has ever arrived")["next"]
            return
        finding = await_finding(a, f"receives mirrored records of {b.name}")
        assert "first --topic" in finding["next"] and "IdentityReplicationPolicy" in finding["next"]
        assert not [each for each in a.status()["findings"] if each["problem"].startswith("member")]
        assert a.cli("doctor").returncode == 2


def test_conflicts_and_mistaken_events_are_warnings(alone):
    alone.publish(
        [write("k", 1, "left"), write("k", 1, "right"), write("brief", 1, expires_at=1_800_000_000)]
    )
    alone.publish([forget(None, workflow="other", generation=1)])
    alone.await_count(4)
    report = alone.await_status(verdict="warning")
    said = "\n".join(each["problem"] for each in report["findings"])
    for words in (
        "1 memory has conflicting",
        "1 write had an expires_at",
        "1 forget named a generation",
    ):
        assert words in said
    code, report = alone.cli_json("doctor", "--member", alone.name, "--member", "b", "--lease", "20s")
    assert (code, [each["detail"] for each in report["checks"] if each["name"] == "members"]) == (
        0,
        ["b is not a member yet"],
    )


def test_an_open_transaction_is_named(alone, kafka):
    producer = Producer({"bootstrap.servers": kafka.address, "transactional.id": alone.name})
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce(alone.topics[0], event_codec.encode(parse_event(write("k", 1))), partition=1)
    producer.flush(30)
    await_finding(alone, f"an open transaction holds {alone.topics[0]}:1")
    producer.commit_transaction(60)
    alone.await_status(verdict="ok", memories=1)


def test_verify_and_the_background_pass_find_a_lost_history(store):
    store.feed([write("big", 1, "x" * 5000), write("small", 1)])
    assert verifier.everything(store.connection, lambda _: None).checked == 2
    assert store.connection.call("DEL", keys.rows((names.id_of("t", "w", "big"), 1))) == 1
    with pytest.raises(integrity.KeysLost, match="history of a memory"):
        verifier.everything(store.connection, lambda _: None)
    background = verifier.Verifier(store.connection)
    with pytest.raises(integrity.KeysLost, match="history of a memory"):
        for _ in range(10):
            background.step(is_due=True)


def test_emptying_a_damaged_store_just_after_a_worker_looked_leaves_no_mark(store):
    integrity.mark_damaged(store.connection, integrity.KeysLost("a test says so"))
    with pytest.raises(integrity.KeysLost) as seen:
        meta.open_for_writing(store.connection, "test")
    store.connection.call("FLUSHDB")
    integrity.mark_damaged(store.connection, seen.value)  # As the worker's loop does next.
    assert Store(store.url).verdicts(write("k", 1)) == [("applied", "joined")]


def test_a_store_that_another_worker_is_just_creating_is_not_blamed_for_earlier_evictions(monkeypatch):
    with RedisServer("--maxmemory-policy", "allkeys-lru") as redis, Connection(redis.url) as connection:
        connection.call("SET", "cached", 1)
        connection.call("CONFIG", "SET", "maxmemory", 1)
        wait_for(lambda: connection.info("stats")["evicted_keys"], "an eviction")
        connection.call("CONFIG", "SET", "maxmemory", 0, "maxmemory-policy", "noeviction")
        running = Store(redis.url)
        connection.call("FLUSHDB")
        monkeypatch.setattr(integrity, "note_evictions_so_far", lambda _: None)  # It has not got that far.
        meta.open_for_writing(connection, "test")
        with pytest.raises(OwnershipLost):
            running.take(write("k", 1))


@pytest.mark.parametrize("lost", [[keys.TOTALS], [keys.TOTALS, keys.POSITIONS]], ids=["totals", "both"])
def test_lost_totals_stop_running_and_starting_workers(store, lost):
    store.feed(corrected("k"))
    store.connection.call("DEL", *lost)
    with pytest.raises(integrity.KeysLost, match="totals is gone"):
        store.take(write("other", 1))
    with pytest.raises(integrity.KeysLost, match="totals is gone"):
        Store(store.url)


def test_a_resumed_import_keeps_committing_while_it_skips_what_is_done(store, monkeypatch, tmp_path):
    """Workers take an import that makes no commit for some seconds as abandoned, and end it."""
    monkeypatch.setattr(shard_import, "_ALIVE_S", 0)
    with RedisServer() as redis:
        source = Store(redis.url)
        source.feed([write(f"k{n}", 1) for n in range(60)])
        source_digest = source.totals().digest
        summary = snapshots.export(source.connection, tmp_path / "snapshot")
    monkeypatch.setattr(limits, "COMMIT_WEIGHT", 5)
    items, positions_seen = snapshots.Reader.items, []

    def watched(reader):
        for item in items(reader):
            positions_seen.append(store.connection.call("HGET", keys.POSITIONS, str(SNAPSHOTS)))
            yield item

    def die_late(count):
        if count >= 50:
            raise KeyboardInterrupt

    with (tmp_path / "snapshot").open("rb") as file:
        with pytest.raises(KeyboardInterrupt):
            snapshots.merge(store.connection, file, summary, "test", die_late)
        monkeypatch.setattr(snapshots.Reader, "items", watched)
        assert snapshots.merge(store.connection, file, summary, "test").resumed_at >= 50
    assert max(Counter(positions_seen).values()) <= 5  # Frames read between two commits.
    assert store.totals().digest == source_digest


def test_digests_stay_comparable_after_a_member_is_evicted(both):
    a, b = both.a, both.b
    a.publish([write("from-a", 1)])
    b.await_read("from-a")
    assert b.cli("members", "evict", a.name, "--reason", "test").returncode == 0

    def own_beacon_after_the_eviction():
        beacon = b.totals().senders[b.name].latest
        return beacon if any(each.evicted for each in beacon.members) else None

    assert wait_for(own_beacon_after_the_eviction, "a beacon that knows of it").summary.is_comparable
