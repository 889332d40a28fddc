"""A worker's ownership of its partitions in one shard, from one claim until the next rebalance or failure."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from zlib import crc32

import structlog
from msgspec import structs

from materializer.core.model.tenancy import Tenancy
from materializer.errors import BadRecord, Unavailable
from materializer.log.kafka.consumer import Fetched
from materializer.log.kafka.topics import Topic
from materializer.replica.apply import router, tenant_filter
from materializer.replica.apply.applier import Applier
from materializer.replica.apply.records import InputRecord
from materializer.replica.format_level import LevelWatch
from materializer.replica.settings import WorkerSettings
from materializer.replication.partitions import Partition, Position
from materializer.replication.progress import HoleExtent
from materializer.store.replication import holes, overview
from materializer.store.replication.overview import Overview
from materializer.store.replication.positions import Claim

log = structlog.get_logger()


class PositionReset(Exception):
    """A position or the format level was changed, so the worker must claim and fetch again."""


class PartitionOwnership:
    """Applies fetched records to the claimed partitions, and records holes in them."""

    def __init__(self, applier: Applier, claims: Sequence[Claim], settings: WorkerSettings) -> None:
        self._settings, self._home = settings, settings.topics[0]
        self._outage: Unavailable | None = None
        self.applier = applier
        self.claims = {claim.partition: claim for claim in claims}
        self._by_name: dict[tuple[object, object], tuple[Claim, str]] = {
            claim.partition: (claim, str(claim.partition)) for claim in claims
        }
        self.is_released = False
        # The other shards as the last beat found them. None if it missed one.
        self.others: Sequence[Overview] | None = None if applier.connection.is_part else ()
        self.lead = self.claims.get(Partition(self._home, 0))  # Its owner is the replica's leader.
        self.level_watch = LevelWatch(applier.connection, applier.meta, settings)
        self.senders_ahead: dict[Partition, list[str]] = {}  # See `Progress.senders_ahead`.
        # The last end of the log that the consumer reached, and the leader epoch there.
        self._ends: dict[Partition, tuple[int, int | None]] = {}

    @property
    def positions(self) -> dict[Partition, Position]:
        return {partition: claim.position for partition, claim in self.claims.items()}

    def reached(self, partition: Partition) -> int:
        """Return the next offset to read."""
        return self.position_reached(partition).offset

    def position_reached(self, partition: Partition) -> Position:
        """Return the stored position, moved past any transaction markers at the end of the log.

        Its leader epoch is then that of the last marker, if that is known.
        """
        position = self.claims[partition].position
        end, epoch = self._ends.get(partition, (0, None))
        # The records that a shard passed just before a pause are not committed, and must be read again.
        if end <= position.offset or partition in self.level_watch.paused:
            return position
        return structs.replace(
            position, offset=end, leader_epoch=position.leader_epoch if epoch is None else epoch
        )

    def apply(self, fetched: Fetched) -> None:
        """Decode and commit the fetched records, in a store of one shard.

        If a Schema Registry is down, it commits the records before the one that needs it, and raises
        Unavailable. It also stops before a record that sets `level_watch.change`.
        """
        self._apply(router.decode_all(self._settings.registries.decode, fetched.messages))
        self._note_ends(fetched, fetched.ends)

    @cached_property
    def share(self) -> router.Share:
        return router.Share(self.applier.connection.shard.number, self.positions)

    def apply_share(
        self, runs: Mapping[Partition, router.Run], fetched: Fetched, starts: Mapping[Partition, int]
    ) -> int:
        """Commit this shard's part of a fetch that began at `starts`. Return how many records that was.

        A partition is left out if the fetch began beyond the shard's position.
        """
        share = self.share
        fed = [each for each in (*runs, *fetched.ends) if starts[each] <= share.next[each]]
        taken = [record for each in runs if each in fed for record in share.take(each, runs[each])]
        self._apply(taken)
        self._note_ends(fetched, ended := [each for each in fetched.ends if each in fed])
        share.next |= {each: max(share.next[each], fetched.ends[each]) for each in ended}
        return len(taken)

    def commit_passed(self) -> None:
        """Move the stored positions over the records of other shards that this one has passed."""
        self._apply(self.share.flush(self.claims))

    def with_others(self, store: Overview) -> Overview | None:
        """Return the replica's overview, given this shard's. Return None if the last beat missed a shard."""
        return None if self.others is None else overview.combine([store, *self.others])

    def _apply(self, decoded: Iterable[router.Decoded]) -> None:
        self.applier.apply(self._admit(decoded))
        if self._outage is not None:
            raise self._outage

    def _note_ends(self, fetched: Fetched, partitions: Iterable[Partition]) -> None:
        for partition in partitions if self.level_watch.change is None else ():
            if partition in self.level_watch.paused:
                self.senders_ahead[partition] = sorted(self.level_watch.paused[partition])
            else:
                self._ends[partition] = fetched.ends[partition], fetched.end_epochs.get(partition)

    def _admit(self, decoded: Iterable[router.Decoded]) -> Iterator[InputRecord]:
        """Yield the records that may be applied now. One that the tenancy or level forbids is a BadRecord."""
        tenancy, watch = self._settings.tenancy, self.level_watch
        is_limited = tenancy != Tenancy()
        try:
            for message, item, passed in decoded:
                claim, source = self._by_name[message.topic(), message.partition()]
                size = 0
                try:
                    if item is not None and not isinstance(item, BadRecord):
                        if is_limited:
                            tenant_filter.check(self.applier.connection, tenancy, claim.partition.topic, item)
                        watch.inspect(claim.partition, message, item)
                        size = len(message)
                except BadRecord as fault:
                    item = fault.with_traceback(None)
                if watch.change is not None:
                    return
                if claim.partition not in watch.paused:
                    offset, epoch, checksum = (
                        message.offset(),
                        message.leader_epoch(),
                        crc32(message.value() or b""),
                    )
                    yield InputRecord(
                        claim, source, offset or 0, epoch, size, item, checksum, message, passed
                    )
        except Unavailable as error:
            self._outage = error

    def check_identity(self, topics: Mapping[str, Topic | None]) -> bool:
        """Restart each position that is new, or whose topic was recreated. Return whether there was one."""
        has_moved = False
        for partition, claim in self.claims.items():
            topic, old = topics[partition.topic], claim.position
            if topic is None or (old.cluster_id, old.topic_id) == (topic.cluster_id, topic.topic_id):
                continue
            new = Position(topic.cluster_id, topic.topic_id, progress=old.progress.copy())
            if claim.packed:
                new.progress.note_loss()
                detail = f"the topic was recreated; the old one was applied up to offset {old.offset}"
                self.record_hole(claim, new, "recreated", detail)
            else:
                self.applier.move(claim, new)
            has_moved = True
        return has_moved

    def drop_leader_epoch(self, partition: Partition) -> None:
        """Keep the stored offset, but not the leader epoch that made Kafka take it for truncated."""
        claim = self.claims[partition]
        self.applier.move(claim, structs.replace(claim.position, leader_epoch=None))

    def skip_to(self, partition: Partition, log_start: int) -> None:
        """Record a hole because the log no longer has the stored position, and go on from the log's start."""
        claim = self.claims[partition]
        offset, progress = claim.position.offset, claim.position.progress.copy()
        progress.note_loss(max(0, log_start - offset))
        new = structs.replace(claim.position, offset=log_start, leader_epoch=None, progress=progress)
        if offset < log_start:
            detail = f"offsets {offset} to {log_start - 1} were deleted before they were applied"
            self.record_hole(claim, new, "retention", detail)
        else:
            self.record_hole(claim, new, "truncated", f"the log was truncated below offset {offset}")

    def record_hole(self, claim: Claim, resume_at: Position, cause: str, detail: str) -> None:
        """Record a hole, and move the partition to `resume_at`. Reads stay off until the hole is closed.

        The worker goes on applying, so that later forgets still erase content.
        """
        # No peer can vouch for the end of our own log: that may have been lost before it was mirrored.
        extent = HoleExtent(cause, can_be_covered=cause == "retention" or claim.partition.topic != self._home)
        self.applier.move(claim, resume_at, holes.add(resume_at.progress, claim.partition, extent, detail))
        self._ends.pop(claim.partition, None)
        log.error("needs_rebootstrap", source=str(claim.partition), cause=cause, detail=detail)
