"""`materializer run` as a process, on Apache Kafka and Redis."""

import random
import signal
import time

import pytest
from confluent_kafka import Producer

from materializer.core.model import limits
from materializer.core.model.events import parse_event
from materializer.log.formats import event_codec
from materializer.sandbox.redis_server import RedisServer
from materializer.store.records import audit
from tests.core.histories import history
from tests.support.events import INCIDENT, all_bytes, fresh_store, load_lines, write
from tests.support.processes import Replica
from tests.support.services import KafkaBroker, wait_for


def load(first, last):
    events = [e for n in range(first, last) for e in history(random.Random(n), f"t{n}")]
    return [event | {"event_id": f"{first}-{number}"} for number, event in enumerate(events)]


def check_each_event_counted_once(replica, events):
    replica.await_count(len(events))
    wait_for(lambda: not replica.totals().open_cascades, "cascades")
    delivered = [delivery.event_id for _, delivery in audit.trail(replica.connection)]
    assert sorted(delivered) == sorted(event["event_id"] for event in events)
    with RedisServer() as scratch:
        reference = fresh_store(scratch.url)
        reference.feed(events)
        assert replica.totals().digest == reference.totals().digest


def test_the_incident_from_publish_to_get_and_a_clean_stop(replica):
    worker = replica.start()
    assert replica.cli("publish", INCIDENT, "--topic", replica.topics[0]).returncode == 0
    replica.await_count(202)
    status = replica.await_status(verdict="ok", state="ok", behind=0)
    counted = {name: count for name, count in status["outcomes"].items() if count}
    assert counted == {"applied": 2, "archived": 150, "duplicate": 30, "rejected": 20}
    events = load_lines(INCIDENT)
    code, read = replica.cli_json(
        "get", *[events[0][name] for name in ("tenant_id", "workflow_id", "memory_key")]
    )
    assert (code, read["state"], read["revision"]) == (0, "current", 18)
    assert worker.stop() == 0
    assert worker.logged("stopped")
    assert not any(event["content"] in worker.log() for event in events if "content" in event)


def test_bad_records_are_quarantined_and_those_behind_them_flow_on(replica):
    good = event_codec.encode(parse_event(write("k", 1, "a secret")))
    bad = [None, b"", b'{"a secret": 1}', good[:-3], good.replace(b"a secret", b"b secret")]
    bad.append(good + bytes(limits.RECORD_BYTES))
    producer = Producer({"bootstrap.servers": replica.kafka.address})
    for value in [*bad, good]:
        producer.produce(replica.topics[0], value, b"key", partition=1)
    producer.flush()
    worker = replica.start()
    replica.await_read("k")
    records = replica.cli_json("quarantine", "list")[1]["records"]
    causes = [*["undecodable"] * 4, "malformed", "oversized"]
    assert [(each["offset"], each["cause"]) for each in records] == list(enumerate(causes))
    assert {each["source"] for each in records} == {f"{replica.topics[0]}:1"}
    replica.await_status(verdict="warning", quarantined=6)
    assert "secret" not in worker.log()
    assert all_bytes(replica.url).count(b"secret") == 1

    assert (
        replica.cli("quarantine", "dismiss", "--all", "--reason", "test data", "--by", "ops").returncode == 0
    )
    replica.await_status(verdict="ok", quarantined=0)
    last = replica.cli_json("actions")[1]["actions"][-1]
    assert (last["who"], last["why"]) == ("ops", "test data")


def test_workers_join_are_killed_and_are_paused_with_nothing_lost_or_counted_twice(replica):
    parts = [load(0, 200), load(200, 400), load(400, 550), load(550, 600)]
    first = replica.start()
    replica.publish(parts[0])
    wait_for(replica.count, "the first commit")
    second = replica.start()
    second.await_log("claimed")

    replica.publish(parts[1])
    first.kill()
    third = replica.start()
    third.await_log("claimed")

    replica.publish(parts[2])
    second.process.send_signal(signal.SIGSTOP)
    replica.publish(parts[3])  # It may have applied all the rest. These wait until it has been replaced.
    events = [event for part in parts for event in part]
    replica.await_count(len(events))
    claims = len(second.logged("claimed"))
    second.process.send_signal(signal.SIGCONT)
    second.await_log("claimed", claims + 1)
    last = write("last", 1, event_id="last")
    replica.publish([last])
    check_each_event_counted_once(replica, [*events, last])


def test_it_waits_for_redis_and_reads_again_what_redis_lost(kafka, topic):
    with RedisServer() as redis, Replica(topic, kafka, redis.url, [topic]) as replica:
        early, late = load(0, 20), load(20, 40)
        worker = replica.start()
        replica.publish(early)
        replica.await_count(len(early))
        replica.connection.call("SAVE")
        replica.publish(late)
        replica.await_count(len(early + late))
        redis.kill()
        assert "Redis" in worker.await_log("waiting", 2)["detail"]
        redis.start()
        check_each_event_counted_once(replica, early + late)


@pytest.mark.slow
def test_it_waits_for_kafka_and_stops_cleanly_without_it(redis_url):
    with KafkaBroker() as kafka, Replica("a", kafka, redis_url, [kafka.create_topic()]) as replica:
        early, late = load(0, 20), load(20, 40)
        worker = replica.start()
        replica.publish(early)
        replica.await_count(len(early))
        kafka.kill()
        replica.await_status(verdict="unknown", behind=None)
        kafka.start()
        replica.publish(late)
        check_each_event_counted_once(replica, early + late)
        replica.await_status(state="ok")
        kafka.kill()
        time.sleep(1.5)  # Leaves it something to send.
        assert worker.stop() == 0


def test_aborted_records_are_not_applied_and_lag_still_reaches_zero(replica):
    producer = Producer({"bootstrap.servers": replica.kafka.address, "transactional.id": replica.name})
    producer.init_transactions()
    for key, end in (("kept", producer.commit_transaction), ("aborted", producer.abort_transaction)):
        producer.begin_transaction()
        producer.produce(replica.topics[0], event_codec.encode(parse_event(write(key, 1))), partition=0)
        producer.flush()
        end()
    replica.start()
    replica.await_status(state="ok", behind=0)
    assert (replica.state_of("kept"), replica.state_of("aborted"), replica.count()) == (
        "current",
        "missing",
        1,
    )


def test_a_compacted_topic_is_refused(kafka, redis_url):
    with Replica("compacted", kafka, redis_url, [kafka.create_topic(cleanup_policy="compact")]) as replica:
        worker = replica.start()
        assert worker.process.wait(60) == 2
        assert "cleanup.policy" in worker.await_log("refused")["detail"]


def test_a_topic_that_appears_later_is_read_from_its_start(replica):
    mirrored = f"b.{replica.topics[0]}"
    replica.topics.append(mirrored)
    assert replica.start().await_log("topic_missing")["topic"] == mirrored
    replica.kafka.create_topic(mirrored)
    assert replica.cli("publish", INCIDENT, "--topic", mirrored).returncode == 0
    replica.await_count(202)
