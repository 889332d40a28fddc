"""Checked reads. They write nothing, so a read-only Redis user is enough."""

import time
from typing import Final

from materializer.core import names, reads
from materializer.core.ledger import Ledger
from materializer.core.reads import Read
from materializer.errors import Unavailable
from materializer.store import clock, keys, lease, meta
from materializer.store.connection import Connection
from materializer.store.view import Stale, View

_ATTEMPTS: Final = 50


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def read(
    connection: Connection, tenant: str, workflow: str, key: str, max_peer_lag_ms: int | None = None
) -> Read:
    """Raises Unavailable, and never says `missing`, when the replica may not serve."""
    id_ = names.id_of(tenant, workflow, key)
    owners = names.owners_of(id_)
    # Read together: stored proofs count only if no cascade was open at that same moment.
    wanted = [keys.agenda_stamp(owners[0]), keys.FENCE_STAMP, *[keys.ROOT + each for each in (id_, *owners)]]
    for _ in range(_ATTEMPTS):
        packed_meta, packed_lease, *values = connection.call("MGET", keys.META, keys.LEASE, *wanted)
        replica = meta.parse(connection, packed_meta).replica
        if packed_lease is None:
            raise Unavailable(f"replica {replica!r} {_why_not_serving(connection)}")
        if max_peer_lag_ms is not None:
            _check_peer_lag(connection, int(packed_lease), max_peer_lag_ms)
        view = View(connection)
        view.preload(dict(zip(wanted, values, strict=True)))
        try:
            return reads.read(Ledger(view, now_ms()), tenant, workflow, key)
        except Stale:
            continue
    raise Unavailable("the memory changed during every attempt to read it; ask again")


def _why_not_serving(connection: Connection) -> str:
    holes, packed = connection.pipeline([("HLEN", keys.HOLES), ("GET", keys.COMEBACK)])
    if holes:
        why = "is in state needs_rebootstrap: it missed a stretch of the log, which may hold a forget"
    elif comeback := lease.parse_comeback(packed):
        why = f"is in state catching_up: {comeback.cause}"
    else:
        why = "has no lease: it is behind the log, or its workers are down or cannot reach Kafka"
    return f"{why}. `materializer status` says what to do"


def _check_peer_lag(connection: Connection, peers_fresh_ms: int, most_ms: int) -> None:
    lag_ms = clock.now(connection) - peers_fresh_ms
    if lag_ms > most_ms:
        lag = f"may lack the last {lag_ms / 1000:.1f}s of" if peers_fresh_ms else "has had no answer on"
        raise Unavailable(f"the replica {lag} a member's topic, and the bound is {most_ms / 1000:g}s")
