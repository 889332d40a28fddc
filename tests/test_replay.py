"""`replay` of Kafka's history, and its comparison with a live replica."""

import random
import time
from datetime import UTC, datetime

from materializer.store import keys
from tests.histories import history
from tests.mirrors import expire
from tests.processes import cli, cli_json
from tests.regions import converge
from tests.support import all_bytes, forget, invalidate, write


def replay(replica, *flags):
    return replica.cli_json("replay", "--topic", replica.topics[0], *flags)


def test_history_in_any_order_gives_the_live_digest_and_leaves_the_replica_alone(replica):
    events = [event for n in range(20) for event in history(random.Random(n), f"t{n}")]
    replica.publish(events)
    replica.start()
    replica.await_count(len(events))
    converge(replica)
    replica.stop()
    before = all_bytes(replica.url, without=[keys.LEASE])
    code, report = replay(replica, "--shuffle", "3", "--copies", "2", "--compare", replica.url)
    assert (code, report["events"], sum(report["outcomes"].values())) == (0, 2 * len(events), 2 * len(events))
    assert (report["digest"], report["comparison"]["is_digest_equal"]) == (replica.totals().digest, True)
    assert report["outcomes"] != replay(replica, "--copies", "2")[1]["outcomes"]

    code, report = replay(replica, "--from", "40", "--to", "120", "--compare", replica.url)
    assert (code, report["events"], report["comparison"]["lacking"]) == (0, 240, 0)
    assert report["comparison"]["ahead"] > 0
    assert all_bytes(replica.url, without=[keys.LEASE]) == before


def test_a_range_of_time_on_a_snapshot_shows_what_the_live_replica_lacks(replica, tmp_path):
    replica.publish([write(key, 1) for key in ("kept", "secret", "wrong")], partition=0)
    replica.start()
    replica.await_count(3)
    replica.stop()
    replica.cli("snapshot", "export", tmp_path / "early")
    time.sleep(0.01)
    moment = datetime.now(UTC).isoformat()
    time.sleep(0.01)
    replica.publish([forget("secret"), invalidate("wrong", 1)], partition=0)
    assert replay(replica, "--to", moment)[1]["events"] == 3
    assert replay(replica, "--partition", "1")[1]["events"] == 0

    flags = ("--from", moment, "--snapshot", tmp_path / "early", "--compare", replica.url)
    code, report = replay(replica, *flags)
    assert (code, report["events"], report["comparison"]["equal"]) == (2, 2, 1)
    assert {each["names"][2] for each in report["comparison"]["examples"]} == {"secret", "wrong"}
    replica.start()
    replica.await_count(5)
    assert "the digests are equal" in replica.cli("replay", "--topic", replica.topics[0], *flags).stdout

    expire(replica.kafka, replica.topics[0])
    assert "have been deleted" in replay(replica, "--from", "0")[1]["detail"]
    assert "partitions 0 to 2" in replay(replica, "--partition", "3")[1]["detail"]
    assert "does not exist" in replica.cli("replay", "--topic", "absent").stderr
    assert "needs its zone" in replay(replica, "--from", "2026-03-01T09:00")[1]["detail"]


def test_a_bad_line_survives_a_shuffle(tmp_path):
    (path := tmp_path / "bad.jsonl").write_text('{"kind": "write"}\n')
    code, report = cli_json("replay", path, "--shuffle", "1", "--copies", "3")
    assert (code, report["outcomes"]["quarantined"]) == (1, 3)
    assert cli("replay").returncode == cli("replay", path, "--from", "3").returncode == 3
