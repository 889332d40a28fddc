"""The packed form of a plain revision: 53 bytes in a page that it shares with its neighbours.

A revision is plain when it has one version, written by one operation on the revision before it, with
nothing waiting. Most are. Packing loses nothing, so it needs no proof from other replicas.
Any other revision has a row of its own, and its slot holds only the hash that the next slot builds on.

At format level 1 a plain revision has no sources. From level 2 it can have a few, which are kept in a page of
sources beside its page of slots.
"""

from struct import Struct
from typing import Final, TypeAlias

from materializer.core.model.names import OPERATION_BYTES, TENANT_BYTES, Id
from materializer.core.model.records import CONTENT, EMBEDDING, TAINTED, Revision, StoredVersion

Sources: TypeAlias = tuple[int, tuple[bytes, ...]]
"""A plain revision's entry in a page of sources: `4 * about + trust`, and its origins without the tenant."""

COMPACT_LEVEL: Final = 2  # The format level from which sources and links are stored in pages.
PER_PAGE: Final = 32
SLOT: Final = Struct(f">B32s{OPERATION_BYTES}sQ")
"""Flags, content hash, operation and writer epoch. A page is the place of its first slot, then slots."""

# The two lowest flags are the stored parts of the body.
BODY: Final = CONTENT | EMBEDDING
PLAIN: Final = 4
ADOPTS: Final = 8  # Its write named no parent.
_VOIDED: Final = 16
_CORRECTED: Final = 32
_CORRECTS: Final = 64  # It invalidates the revision before it, and no other.
_BASELINE: Final = 128

_MOST_ORIGINS: Final = 4  # Every write rewrites a page of sources, so it has to stay small.
_SIZE: Final = SLOT.size
_BLANK: Final = bytes(_SIZE)
_ONLY_FOLLOWS: Final = bytes(each for each in range(256) if each & (PLAIN | _CORRECTS | _BASELINE) == PLAIN)


def get(page: bytes | None, revision: int) -> bytes:
    """Return a revision's slot in a page. It is all zeros if the revision has not joined."""
    if not page or (start := 1 + (revision % PER_PAGE - page[0]) * _SIZE) < 0:
        return _BLANK
    return page[start : start + _SIZE] or _BLANK


def put(page: bytes | None, revision: int, slot: bytes) -> bytes:
    """Return the page with a revision's slot set."""
    place = revision % PER_PAGE
    if not page or place < page[0]:
        page = bytes([place]) + (_BLANK * (page[0] - place) + page[1:] if page else b"")
    start = 1 + (place - page[0]) * _SIZE
    return page[:start].ljust(start, b"\0") + slot + page[start + _SIZE :]


def revisions_in(page: bytes, number: int) -> range:
    """Return the revisions that a page has slots for. Some of the slots may be blank."""
    first = number * PER_PAGE + page[0]
    return range(first, first + len(page) // _SIZE)


def run_length(page: bytes, revision: int) -> int:
    """Count a page's plain revisions from a joined one down, as far as a correction or a baseline."""
    flags = page[1::_SIZE][: revision % PER_PAGE - page[0] + 1]
    return len(flags) - len(flags.rstrip(_ONLY_FOLLOWS))


def content_hash(slot: bytes) -> bytes:
    return slot[1:33]


def may_be_plain(row: Revision, level: int) -> bool:
    """Return whether a revision with a version is worth trying to `pack` at this format level."""
    if row.due_at is not None or len(row.versions) > 1:
        return False
    [version] = row.versions.values()
    return len(version.origins) <= (_MOST_ORIGINS if level >= COMPACT_LEVEL else 0)


def beside_row(row: Revision) -> bytes:
    """Return the slot of a revision that has a version and needs a row."""
    return SLOT.pack(0, next(iter(row.versions)), b"", 0)


def pack(revision: int, row: Revision, previous_hash: bytes, id_: Id) -> tuple[bytes, Sources | None] | None:
    """Return the slot and the sources of a revision that `may_be_plain`, or None if they would lose anything.

    `previous_hash` is the hash of the first version that joined one revision below.
    """
    [(first, version)] = row.versions.items()
    sources = None
    if version.origins:
        sources = 4 * version.about + version.trust, tuple([each[TENANT_BYTES:] for each in version.origins])
    flags = (
        PLAIN
        | row.bodies.get(first, 0)
        | ADOPTS * (version.adopts_through >= 0)
        | _VOIDED * row.invalidated_by_event
        | _CORRECTED * row.corrected
        | _CORRECTS * bool(version.invalidates)
        | _BASELINE * version.baseline
    )
    slot = SLOT.pack(flags, first, min(version.operations), version.writer_epoch)
    return (slot, sources) if unpack(revision, slot, previous_hash, sources, id_) == row else None


def unpack(revision: int, slot: bytes, previous_hash: bytes, sources: Sources | None, id_: Id) -> Revision:
    """Rebuild a plain revision of the memory with this ID from its slot and its sources."""
    flags, own_hash, operation, epoch = SLOT.unpack(slot)
    version = StoredVersion(
        epoch,
        {operation},
        () if revision == 1 or flags & _BASELINE else ((revision - 1, previous_hash),),
        epoch if flags & ADOPTS else -1,
    )
    if flags & (_CORRECTS | _BASELINE):
        version.invalidates = (revision - 1,) if flags & _CORRECTS else ()
        version.baseline = bool(flags & _BASELINE)
    if sources:
        version.about, version.trust = divmod(sources[0], 4)
        version.origins = tuple([origin and id_[:TENANT_BYTES] + origin for origin in sources[1]])
    row = Revision({own_hash: version}, {own_hash: flags & BODY} if flags & BODY else {}, version.trust)
    if flags & (_VOIDED | _CORRECTED):
        row.trust = TAINTED
        row.invalidated_by_event, row.corrected = bool(flags & _VOIDED), bool(flags & _CORRECTED)
    return row
