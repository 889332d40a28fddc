"""Every Redis key. Names never appear in one: only their fixed-width IDs do.

All keys of a shard share a hash tag. A store has one shard, and records that count in `META`.
"""

from typing import Final

from materializer.core.changes import Index, Line
from materializer.core.names import Id

_SHARD: Final = b"mz:{0}:"

META: Final = _SHARD + b"meta"  # String: the packed `Meta`.
SETUP: Final = _SHARD + b"setup"  # String: the packed `Setup` that the workers run with.
TOTALS: Final = _SHARD + b"totals"  # Hash: the digest, outcome counts and gauges.
OWNERS: Final = _SHARD + b"owners"  # Hash by partition: the token of the worker that may commit.
POSITIONS: Final = _SHARD + b"positions"  # Hash by partition: the packed `Position`.
HEARD: Final = _SHARD + b"heard"  # Hash by partition: Redis's clock at the last commit, in ms.
HOLES: Final = _SHARD + b"holes"  # Hash by hole ID: stretches of the log that were never applied.
CASCADES: Final = _SHARD + b"cascades"  # Set: tenants with an agenda.
EXPIRIES: Final = _SHARD + b"expiries"  # Sorted set: nodes, by when a body of theirs expires.
QUARANTINE: Final = _SHARD + b"quarantine"  # Stream: one entry per record.
AUDIT: Final = _SHARD + b"audit"  # Stream: one entry per commit.
AUDIT_SIZES: Final = _SHARD + b"audit-sizes"  # List: the bytes in each entry of `AUDIT`.
ACTIONS: Final = _SHARD + b"actions"  # Stream: what operators decided, and why.

ROOT: Final = _SHARD + b"m:"  # Followed by an ID. String: a commit's stamp, then the packed `Memory`.
ROWS: Final = _SHARD + b"r:"


def rows(line: Line) -> bytes:
    """Hash: the rows of a spilled generation."""
    return b"%b%b:%d" % (ROWS, *line)


def index(name: Index, tenant: Id) -> bytes:
    """Sorted set, in bytewise order."""
    return b"%b%b:%b" % (_SHARD, name.encode(), tenant)


def agenda_stamp(tenant: Id) -> bytes:
    """String: the stamp of the commit that last changed the agenda. Absent when there is no work."""
    return _SHARD + b"busy:" + tenant
