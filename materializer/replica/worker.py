"""The loop behind `materializer run`.

There is one way to recover from anything: claim the assigned partitions in Redis again, and fetch from the
positions stored there. Each shard does that by itself; see `shard_worker`.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Final

import structlog

from materializer.errors import Refused, Unavailable
from materializer.log.formats.confluent import ANY_TOPIC
from materializer.log.kafka.consumer import Fetched, GroupConsumer
from materializer.log.kafka.topics import Topic, Topics
from materializer.log.kafka.worker_producer import WorkerProducer
from materializer.replica import cursors, format_level
from materializer.replica.apply import router
from materializer.replica.background import purge_prover
from materializer.replica.cursors import Cursor
from materializer.replica.heartbeat.beat import Heartbeat
from materializer.replica.partition_ownership import PartitionOwnership, PositionReset
from materializer.replica.settings import WorkerSettings
from materializer.replica.shard_worker import IDLE_WAIT_S, Jobs, ShardWorker, work_in_turn
from materializer.replication.partitions import Partition, Position
from materializer.store import meta
from materializer.store.client.connection import Connection
from materializer.store.client.layout import MOST_SHARDS

log = structlog.get_logger()

_SHORT_WAIT_S: Final = 0.01
_PROBE_WAIT_S: Final = 0.1  # Lets the shards whose nodes are well be claimed together.


class Worker:
    """One process of a replica. It applies its share of the partitions, and does background work."""

    def __init__(self, settings: WorkerSettings, connection: Connection) -> None:
        """Raises Refused if a setting names a topic that the worker does not read."""
        named = {*settings.tenancy.topics, *settings.registries.by_topic}
        if unread := named - {ANY_TOPIC, *settings.topics}:
            raise Refused(f"--tenants or --schema-registry names topic {min(unread)!r}, and no --topic does")
        self._settings = settings
        self._connection = connection
        self._admin = Topics(settings.kafka)
        self._consumer = GroupConsumer(settings.kafka, f"materializer.{settings.replica}", settings.topics)
        self._producer = WorkerProducer(settings.kafka, settings.topics[0])
        self._background = ThreadPoolExecutor(2 * MOST_SHARDS)  # For each shard: its indexer, and a call.
        self._front = Cursor(self._consumer)
        self._rear: Cursor | None = None  # Made when it is first needed.
        self._shards: list[ShardWorker] = []
        self._use(connection.shards(settings.shards or 1))  # Until the store has said what it has.
        self._heartbeat: Heartbeat | None = None
        self._turn = 0  # The shard whose background jobs ran last.
        self._topics: dict[str, Topic | None] = {}
        self._is_describing = self._is_rear_busy = False

    def run(self, should_stop: Callable[[], bool]) -> None:
        """Step until `should_stop`, waiting out any outage. Raises Refused when the set-up is unsafe."""
        log.info("started", replica=self._settings.replica, topics=list(self._settings.topics))
        home = self._settings.topics[0]
        prover = purge_prover.PurgeProver(self._connection, self._settings.kafka, home)
        try:
            with purge_prover.running(prover, lambda: Partition(home, 0) in self._consumer.assigned):
                while not should_stop():
                    self.step()
        finally:
            self._background.shutdown()
            self._producer.close()
            self._consumer.close()
        log.info("stopped")

    def step(self) -> None:
        """Fetch once, work on the shards that are claimed, and claim those that are not."""
        fetched = self._consumer.fetch(self._wait_s())
        try:
            if not self._consumer.is_fetching:  # The group has been rebalanced.
                self._release_all()
            if self._heartbeat is not None:
                self._work(self._heartbeat, fetched)
            self._claim()
        except Unavailable as error:  # It is no one shard's failure.
            wait_s = max(shard.back_off() for shard in self._shards)
            log.warning("waiting", detail=str(error), retry_in_s=round(wait_s, 1))
        if self._heartbeat is not None and not any(self._claimed()):
            self._release_all()

    def _wait_s(self) -> float:
        if self._is_rear_busy or any(shard.is_busy for shard in self._shards):
            return 0
        is_beating = self._heartbeat is not None and self._heartbeat.is_in_progress
        return _SHORT_WAIT_S if is_beating or (self._rear and self._rear.next) else IDLE_WAIT_S

    def _use(self, connections: list[Connection]) -> None:
        if connections != [shard.connection for shard in self._shards]:
            self._shards[:] = [
                ShardWorker(self._settings, each, self._producer, self._shards) for each in connections
            ]

    def _claimed(self) -> Iterator[tuple[ShardWorker, Jobs]]:
        return ((shard, shard.jobs) for shard in self._shards if shard.jobs is not None)

    def _release_all(self) -> None:
        """Stop fetching, and claim every shard again."""
        for shard, _ in self._claimed():
            shard.release(0)
        if self._heartbeat is not None:
            for cursor in filter(None, (self._front, self._rear)):
                cursor.stop()
        self._heartbeat, self._is_rear_busy, self._is_describing = None, False, False

    def _claim(self) -> None:
        """Claim the assigned partitions in each shard that is due, and fetch from the stored positions."""
        if not any(shard.is_due_to_claim for shard in self._shards):
            return
        if not any(self._claimed()):
            self._release_all()
            self._use(meta.open_shards(self._connection, self._settings.shards, len(self._shards)))
        elif self._consumer.assigned != list(self._front.next):
            return  # The group has timed out, and partitions in hand must not be claimed again.
        due = [shard for shard in self._shards if shard.is_due_to_claim]
        wait(list(filter(None, [shard.ask(self._background) for shard in due])), _PROBE_WAIT_S)
        opened = {}
        for shard in due:
            with shard.attempt():
                if applier := shard.open():
                    opened[shard] = applier
        topics = self._describe_topics() if opened else {}
        for shard, applier in opened.items():
            with shard.attempt():
                shard.claim(applier, self._consumer.assigned, topics)
        if any(shard.jobs for shard in opened):
            self._start_fetching()

    def _start_fetching(self) -> None:
        for shard, jobs in self._claimed():
            with shard.attempt():
                jobs.ownership.commit_passed()
        if not (positions := [jobs.ownership.positions for _, jobs in self._claimed()]):
            return
        self._heartbeat = self._heartbeat or Heartbeat(
            self._settings, self._admin, self._producer, self._background, self._poll_topics
        )
        front, rear = cursors.plan(positions, self._front.next)
        self._front.start(front)
        if rear:
            self._rear = self._rear or Cursor(self._consumer.second())
            self._rear.start(rear)

    def _work(self, heartbeat: Heartbeat, fetched: Fetched) -> None:
        """Apply what was fetched, then give the heartbeat and each background job one bounded step."""
        self._apply(self._front, fetched)
        if self._rear is not None and self._rear.next:
            self._catch_up(self._rear)
        if self._heartbeat is None:
            return
        beats = [jobs.beat for _, jobs in self._claimed()]
        counts = [beat.count for beat in beats]
        is_idle = not (fetched.messages or self._is_rear_busy)
        heartbeat.step(beats, is_idle)
        each = [beat.ownership.positions for beat, was in zip(beats, counts, strict=True) if beat.count > was]
        if len(each) == len(self._shards):
            self._consumer.report({at: min((one[at] for one in each), key=_offset) for at in each[0]})
        # More workers would only make each other's commits stale.
        assigned = self._consumer.assigned
        does_background_work = not assigned or any(partition.number == 0 for partition in assigned)
        self._turn = work_in_turn(self._shards, self._turn, does_background_work, self._background)

    def _catch_up(self, rear: Cursor) -> None:
        """Feed the shards that are behind the front, and stop the rear cursor once there are none."""
        fetched = rear.consumer.fetch(0)
        self._apply(rear, fetched)
        self._is_rear_busy = bool(fetched.messages)
        shares = [jobs.ownership.share for _, jobs in self._claimed()]
        if all(share.next[at] >= offset for share in shares for at, offset in self._front.next.items()):
            rear.stop()

    def _apply(self, cursor: Cursor, fetched: Fetched) -> None:
        """Commit a fetch to every shard that the cursor can feed."""
        runs: dict[Partition, router.Run] = {}
        outage = None
        if is_split := len(self._shards) > 1:
            try:
                router.route(
                    router.decode_all(self._settings.registries.decode, fetched.messages),
                    len(self._shards),
                    runs,
                )
            except Unavailable as error:  # Of a Schema Registry. The records before it are committed.
                outage, fetched = error, Fetched()
        for shard, jobs in self._claimed() if fetched.messages or fetched.ends or runs else ():
            with shard.attempt():
                if is_split:
                    self._check_truncation(jobs.ownership, runs)
                    shard.new_records += jobs.ownership.apply_share(runs, fetched, cursor.next)
                else:
                    shard.new_records += len(fetched.messages)
                    jobs.ownership.apply(fetched)
                if jobs.ownership.level_watch.change is not None:
                    self._change_level(shard.connection, jobs.ownership.level_watch.change)
                    raise PositionReset
        if is_split:
            cursor.advance(runs, fetched.ends)
        if outage is not None:
            raise outage
        if fetched.fault is not None:
            raise Unavailable(f"Kafka could not deliver {fetched.fault}")
        if fetched.lost is not None:
            for shard, jobs in self._claimed():
                # Any other shard has a position of its own to ask for.
                if not is_split or jobs.ownership.share.next[fetched.lost] == cursor.next[fetched.lost]:
                    with shard.attempt():
                        self._recover_position(jobs.ownership, fetched.lost)
            self._release_all()

    def _check_truncation(self, ownership: PartitionOwnership, runs: dict[Partition, router.Run]) -> None:
        for partition, run in runs.items():
            if ownership.share.is_truncated(partition, run):
                ownership.skip_to(partition, self._admin.log_start(partition))
                raise PositionReset

    def _change_level(self, connection: Connection, change: format_level.LevelChange) -> None:
        """Give a shard the level that a record has shown. An upgrade is first announced at home."""
        name = self._settings.topics[0]
        if change.is_upgrade and (home := self._admin.describe(name)):
            format_level.upgrade(connection, self._producer, change.level, home.partitions)
        else:
            meta.raise_level(connection, change.level)

    def _recover_position(self, ownership: PartitionOwnership, partition: Partition) -> None:
        """Store a position to go on from, after Kafka has refused the one that was asked for."""
        ownership.commit_passed()
        if ownership.check_identity(self._describe_topics()):
            return
        log_start = self._admin.log_start(partition)
        if self._consumer.is_intact(partition, ownership.positions[partition], log_start):
            ownership.drop_leader_epoch(partition)
        else:
            ownership.skip_to(partition, log_start)

    def _poll_topics(self) -> dict[str, Topic | None] | None:
        """Ask Kafka about the topics, and return None until it has answered. See `Heartbeat`."""
        if not self._is_describing:
            self._admin.ask_for_descriptions(self._settings.topics)
        try:
            topics = self._admin.descriptions()
        except Unavailable as error:
            log.warning("waiting", detail=str(error))
            topics = {}
        self._is_describing = topics is None
        return topics and self._note_topics(topics)

    def _describe_topics(self) -> dict[str, Topic | None]:
        return self._note_topics(self._admin.describe_all(self._settings.topics))

    def _note_topics(self, topics: dict[str, Topic | None]) -> dict[str, Topic | None]:
        for name, topic in topics.items():
            if topic is None and self._topics.get(name, True):
                log.warning("topic_missing", topic=name, detail="it will be read as soon as it exists")
            self._topics[name] = topic
        return dict(self._topics)


def _offset(position: Position) -> int:
    return position.offset
