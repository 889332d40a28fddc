"""A worker's hold on its partitions, from one claim until the next rebalance or failure."""

import secrets
from collections.abc import Iterator, Mapping, Sequence

import structlog
from msgspec import structs

from materializer.core.places import Partition, Position
from materializer.errors import BadRecord
from materializer.log import framing
from materializer.log.consumer import Fetched
from materializer.log.topics import Topic
from materializer.replica.applier import Applier, Record
from materializer.store import holes
from materializer.store.commit import Commit
from materializer.store.connection import Command
from materializer.store.positions import Claim

log = structlog.get_logger()


class Tenure:
    def __init__(self, applier: Applier, claims: Sequence[Claim]) -> None:
        self.applier = applier
        self._claims = {claim.partition: claim for claim in claims}
        self._ends: dict[Partition, int] = {}

    @property
    def positions(self) -> dict[Partition, Position]:
        return {partition: claim.position for partition, claim in self._claims.items()}

    def apply(self, fetched: Fetched) -> None:
        self.applier.apply(self._decode(fetched))
        self._ends.update(fetched.ends)

    def _decode(self, fetched: Fetched) -> Iterator[Record]:
        claims: dict[tuple[object, object], tuple[Claim, str]] = {
            partition: (claim, str(partition)) for partition, claim in self._claims.items()
        }
        for message in fetched.messages:
            claim, source = claims[message.topic(), message.partition()]
            offset, value = message.offset() or 0, message.value()
            try:
                record = Record(
                    claim, source, offset, message.leader_epoch(), len(message), framing.decode(value)
                )
            except BadRecord as fault:
                log.warning("quarantined", source=source, offset=offset, cause=fault.cause, field=fault.field)
                record = Record(claim, source, offset, message.leader_epoch(), 0, fault.with_traceback(None))
            yield record

    def heartbeat(self, log_ends: Mapping[Partition, int], extra: list[Command]) -> None:
        """Commit every position again. That shows we are alive, and finds out if Redis went back in time."""
        moves = []
        for partition, claim in self._claims.items():
            offset = max(claim.position.offset, self._ends.get(partition, 0))
            moves.append(
                (claim, structs.replace(claim.position, offset=offset, log_end=log_ends.get(partition)))
            )
        self.applier.submit(Commit(moves=moves, extra=extra))

    def check_identity(self, topics: Mapping[str, Topic | None]) -> bool:
        """Tie each position to the topic as it is now. Returns whether any had to start over."""
        has_moved = False
        for partition, claim in self._claims.items():
            topic, old = topics[partition.topic], claim.position
            if topic is None or (old.cluster_id, old.topic_id) == (topic.cluster_id, topic.topic_id):
                continue
            new = Position(topic.cluster_id, topic.topic_id)
            if claim.packed:
                detail = (
                    f"another topic has taken its name; the old one was applied up to offset {old.offset}"
                )
                self._record_hole(claim, new, "recreated", detail)
            else:
                self.applier.submit(Commit(moves=[(claim, new)]))
            has_moved = True
        return has_moved

    def skip_to(self, partition: Partition, log_start: int) -> None:
        """The log no longer has the stored position. Put that on the record, and go on from its start."""
        claim = self._claims[partition]
        offset = claim.position.offset
        new = structs.replace(claim.position, offset=log_start, leader_epoch=None)
        if offset < log_start:
            detail = f"offsets {offset} to {log_start - 1} were deleted before they were applied"
            self._record_hole(claim, new, "retention", detail)
        else:
            self._record_hole(claim, new, "truncated", f"the log was cut below offset {offset}")

    def _record_hole(self, claim: Claim, resume_at: Position, cause: str, detail: str) -> None:
        # Going on keeps later forgets erasing content. Reads stay off until the hole is closed.
        hole = holes.Hole(secrets.token_hex(4), str(claim.partition), cause, detail)
        self.applier.submit(Commit(moves=[(claim, resume_at)], extra=[holes.add(hole)]))
        self._ends.pop(claim.partition, None)
        log.error("needs_rebootstrap", hole=hole.id, source=hole.source, cause=cause, detail=detail)
