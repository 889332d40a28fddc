"""Turns what is stored about a memory into bundles of facts. Erased content cannot be among them."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Final, TypeVar

from msgspec import structs

from materializer.core import reads
from materializer.core.facts import Body, Bundle, Fact, Joined, Offered, Voided, weight_of
from materializer.core.ledger import Ledger
from materializer.core.lineage import Lineage, pack
from materializer.core.names import Id, owners_of
from materializer.core.records import CONTENT, EMBEDDING, FOREVER, Held, Revision, Version, Write

T = TypeVar("T")

_WEIGHT: Final = 256
_BYTES: Final = 256 * 1024  # With the largest single fact on top, a bundle still fits a Kafka record.


def bundles(ledger: Ledger, id_: Id) -> Iterator[Bundle]:
    """Every row of the memory must have been loaded; see `Lineage.take_all`."""
    memory = ledger.memory(id_)
    if ledger.is_retired_by_owner(id_):
        owner = next(each for each in owners_of(id_) if ledger.memory(each).forgotten_through)
        yield Bundle(owner, ledger.memory(owner).names, FOREVER)
        return
    if memory.forgotten_through:
        yield Bundle(id_, memory.names, memory.forgotten_through)
    for generation in sorted(memory.generations):
        bundle, weight, size = Bundle(id_, memory.names, 0, generation), 0, 0
        for fact in _facts(ledger, ledger.edit_lineage(id_, generation)):
            if weight >= _WEIGHT or size >= _BYTES:
                yield bundle
                bundle, weight, size = Bundle(id_, memory.names, 0, generation), 0, 0
            bundle.facts.append(fact)
            weight, size = weight + weight_of(fact), size + len(pack(fact))
        if bundle.facts:
            yield bundle


def relay(ledger: Ledger, record: Held) -> Bundle:
    """A tombstone or an invalidation, for members that may not read the topic that it came from."""
    forgotten_through = ledger.forgotten_through(record.id)
    if record.generation <= forgotten_through:
        return Bundle(record.id, (), forgotten_through)
    lineage = ledger.lineage(record.id, record.generation)
    # A correction in a generation that has not begun takes effect only when it does.
    is_in_force = record.generation == forgotten_through + 1 or (
        lineage is not None and lineage.peek(record.revision).voided
    )
    return Bundle(record.id, (), 0, record.generation, [Voided(record.revision)] if is_in_force else [])


def _facts(ledger: Ledger, lineage: Lineage) -> Iterator[Fact]:
    """Parents come before their children, and bodies after all that could withhold them."""
    with_bodies = []
    for revision in lineage.known_revisions():
        row = lineage.peek(revision)
        if row.voided:
            yield Voided(revision)
        for content_hash, version in row.versions.items():
            yield from _joined(lineage, revision, content_hash, version)
        for copies in row.pending.values():
            yield from [Offered(revision, pending.write) for pending in copies]
        if row.bodies:
            with_bodies.append((revision, row))
    for revision, row in with_bodies:
        for content_hash in row.bodies:
            if not _awaits_erasure(ledger, row, content_hash):
                for part in (CONTENT, EMBEDDING):
                    if (body := lineage.body(part, revision, content_hash)) is not None:
                        yield Body(revision, content_hash, part, body)


def _joined(lineage: Lineage, revision: int, content_hash: bytes, version: Version) -> Iterator[Joined]:
    """Writes that add up to the version. Any `parent_hash` says that a write adopts no further parents."""
    operations = sorted(version.operations)
    plain = Write(content_hash, operations[0], version.writer_epoch, content_hash, version.baseline)
    if head := lineage.state.heads.get((revision, content_hash)):
        plain.scope, plain.expires_at = head.scope, head.expires_at
    some_parent = version.parents[:1]
    parts = _split(version.parents), _split(version.sources), _split(version.invalidates)
    for parents, sources, invalidates in zip_longest(*parts, fillvalue=()):
        write = structs.replace(plain, sources=sources, invalidates=invalidates)
        yield Joined(revision, write, parents or some_parent)
    for operation in operations[1:]:
        yield Joined(revision, structs.replace(plain, operation=operation), some_parent)
    if version.adopts_through >= 0:
        write = structs.replace(plain, parent_hash=None, baseline=False, writer_epoch=version.adopts_through)
        yield Joined(revision, write, some_parent)
    for above, epoch in lineage.state.covers if version.baseline else ():
        if above == revision and epoch > version.writer_epoch:
            yield Joined(revision, structs.replace(plain, writer_epoch=epoch), some_parent)


def _awaits_erasure(ledger: Ledger, row: Revision, content_hash: bytes) -> bool:
    """Whether an open cascade or an expiry has yet to reach this body."""
    if row.due_at is not None and row.due_at <= ledger.now_ms and len(row.bodies) == 1:
        return True
    if content_hash in row.versions:
        return reads.is_tainted(ledger, row.versions[content_hash].sources)
    copies = row.pending.get(content_hash, [])
    return bool(copies) and all(reads.is_tainted(ledger, pending.write.sources) for pending in copies)


def _split(items: tuple[T, ...]) -> list[tuple[T, ...]]:
    return [items[first : first + _WEIGHT] for first in range(0, len(items) or 1, _WEIGHT)]
