"""What each shard is handed of a fetch."""

from zlib import crc32

from materializer.core.model import names
from materializer.core.model.events import parse_event
from materializer.core.sync.facts import Ask, Bundle, Repair
from materializer.errors import BadRecord
from materializer.log.kafka.consumer import Fetched
from materializer.replica.apply import router
from materializer.replica.apply.applier import Applier
from materializer.replica.partition_ownership import PartitionOwnership
from materializer.replica.settings import WorkerSettings
from materializer.replication.partitions import Partition, Position
from materializer.store import meta
from materializer.store.client.connection import Connection
from materializer.store.replication import positions
from tests.simulation.broker import Message
from tests.support.events import write

HOME = Partition("home", 0)
U, T = (names.id_of(tenant, "w", "k") for tenant in "ut")  # On shards 0 and 1 of three.


def run_of(*items, epoch=0, first=0):
    messages, runs = [Message(HOME, at, b"%d" % at) for at in range(first, first + len(items))], {}
    for message in messages:
        message.leader_epoch = lambda: epoch
    router.route([(message, item, ()) for message, item in zip(messages, items, strict=True)], 3, runs)
    return runs[HOME]


def handed(number, run, offset=0):
    share = router.Share(number, {HOME: Position(offset=offset)})
    return [*share.take(HOME, run), *share.flush([HOME])]


def test_a_record_goes_to_one_shard_and_every_shard_gets_each_checksum_once():
    bad, both = (
        BadRecord("undecodable", "junk"),
        Repair("b", [Ask(U, b""), Ask(T, b"")], Bundle(T, (), 1, 0, [])),
    )
    u, t = (parse_event(write("k", 1, tenant=tenant)) for tenant in "ut")
    run = run_of(t, u, bad, both, t)
    assert [[item for _, item, _ in handed(number, run)] for number in range(3)] == [
        [u, bad, Repair("b", [Ask(U, b"")]), None],
        [t, Repair("b", [Ask(T, b"")], both.bundle), t],
        [None],
    ]
    for number in range(3):
        for offset in range(6):
            records = handed(number, run, offset)
            checksums = [each for message, _, passed in records for each in (*passed, crc32(message.value()))]
            assert checksums == run.checksums[offset:]


def test_a_shard_that_is_ahead_of_the_fetch_notices_that_the_log_was_rewritten_below_it():
    event = parse_event(write("k", 1))
    share = router.Share(0, {HOME: Position(offset=2, leader_epoch=4)})
    assert [share.is_truncated(HOME, run_of(event, event, epoch=n)) for n in (3, 4, 5)] == [
        False,
        False,
        True,
    ]
    at_start = router.Share(0, {HOME: Position(offset=0, leader_epoch=4)})
    assert not at_start.is_truncated(HOME, run_of(event, epoch=5))


def test_a_shard_that_pauses_for_the_level_never_moves_past_a_record_that_it_has_not_counted(redis_url):
    with Connection(redis_url) as connection:
        meta.open_for_writing(connection, "a", level=None)
        applier, claims = Applier(connection, "a", home=HOME.topic), positions.claim(connection, [HOME])
        ownership = PartitionOwnership(applier, claims, WorkerSettings("a", "unused", (HOME.topic,), ("a",)))
        passed = parse_event(write("k", 1, tenant="t"))
        too_new = parse_event(write("k", 2, tenant="u", inherits=True))
        for at, event in enumerate([passed, too_new]):
            ownership.apply_share({HOME: run_of(event, first=at)}, Fetched(ends={HOME: at + 1}), {HOME: at})
        ownership.commit_passed()
        assert HOME in ownership.level_watch.paused
        position = ownership.position_reached(HOME)
        assert position.offset == position.progress.records
