"""The audit trail: what became of every delivery. It holds names and keyed hashes, never content."""

from collections.abc import Iterator
from typing import Final

from msgspec import Struct, msgpack

from materializer.core.events import MemoryEvent
from materializer.core.intake import Verdict
from materializer.core.names import hasher
from materializer.store import keys, streams
from materializer.store.connection import Connection


class Delivery(Struct, array_like=True, gc=False):
    """Field order is the format. The event's fields are absent when the record could not be read."""

    source: str  # The topic and partition, or the file.
    offset: int  # Or the number of the line or record in the file.
    outcome: str
    reason: str
    old_revision: int = 0
    new_revision: int = 0
    kind: str | None = None
    tenant_id: str | None = None
    workflow_id: str | None = None
    memory_key: str | None = None
    generation: int | None = None
    revision: int | None = None
    operation_id: str | None = None
    event_id: str | None = None
    writer_epoch: int | None = None
    invalidates: list[int] = []
    source_region: str | None = None
    policy_version: str | None = None
    checkpoint_id: str | None = None
    emitted_at: int | None = None
    keyed_hash: bytes | None = None


_ENTRY: Final = msgpack.Decoder(list[Delivery])


class Auditor:
    def __init__(self, key: bytes) -> None:
        # A plain hash would let anyone with the trail confirm a guess at short content.
        self._keyed = hasher(16, key)

    def describe(self, source: str, offset: int, event: MemoryEvent, verdict: Verdict) -> Delivery:
        content_hash = event.content_hash
        return Delivery(
            source,
            offset,
            verdict.outcome,
            verdict.reason,
            verdict.old_revision,
            verdict.new_revision,
            event.kind,
            event.tenant_id,
            event.workflow_id,
            event.memory_key,
            event.generation,
            event.revision,
            event.operation_id,
            event.event_id,
            event.writer_epoch,
            event.invalidates,
            event.source_region,
            event.policy_version,
            event.checkpoint_id,
            event.emitted_at,
            None if content_hash is None else self._keyed(content_hash.encode()),
        )


def pack_entry(deliveries: list[Delivery]) -> bytes:
    return msgpack.encode(deliveries) if deliveries else b""


def trail(connection: Connection) -> Iterator[tuple[int, Delivery]]:
    """Every delivery still held, oldest first, with the time of its commit in ms."""
    for entry in streams.scan(connection, keys.AUDIT, page=8):
        for delivery in _ENTRY.decode(entry.value):
            yield entry.at_ms, delivery


def since(connection: Connection, after: str) -> Iterator[tuple[str, list[Delivery]]]:
    """Each later entry with its ID. A time in ms, by Redis's clock, will do for the first `after`."""
    for entry in streams.scan(connection, keys.AUDIT, page=8, after=after):
        yield entry.id, _ENTRY.decode(entry.value)
