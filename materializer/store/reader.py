"""Checked reads. They write nothing, so a read-only Redis user is enough."""

import time
from typing import Final

from materializer.core import names, reads
from materializer.core.ledger import Ledger
from materializer.core.reads import Read
from materializer.errors import Unavailable
from materializer.store import keys, meta
from materializer.store.connection import Connection
from materializer.store.view import Stale, View

_ATTEMPTS: Final = 50


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def read(connection: Connection, tenant: str, workflow: str, key: str) -> Read:
    """Raises Unavailable, and never says `missing`, when the replica may not serve."""
    id_ = names.id_of(tenant, workflow, key)
    owners = names.owners_of(id_)
    # Read together: stored proofs count only if no cascade was open at that same moment.
    wanted = [keys.agenda_stamp(owners[0]), *[keys.ROOT + each for each in (id_, *owners)]]
    for _ in range(_ATTEMPTS):
        (packed_meta, *values), holes = connection.pipeline(
            [("MGET", keys.META, *wanted), ("HLEN", keys.HOLES)]
        )
        replica = meta.parse(connection, packed_meta).replica
        if holes:
            raise Unavailable(
                f"replica {replica!r} is in state needs_rebootstrap: it missed a stretch of the log, which "
                "may hold a forget. See `materializer holes list`"
            )
        view = View(connection)
        view.preload(dict(zip(wanted, values, strict=True)))
        try:
            return reads.read(Ledger(view, now_ms()), tenant, workflow, key)
        except Stale:
            continue
    raise Unavailable("the memory changed during every attempt to read it; ask again")
