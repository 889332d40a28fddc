"""Keeps the search index in line with the lineage, behind the commits."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Final

from materializer.core import names
from materializer.core.ledger import Ledger
from materializer.core.names import Id
from materializer.core.vectors import entry_of
from materializer.store import keys, reader, scanning, vectors
from materializer.store.connection import Connection
from materializer.store.view import Stale, View

_STEP: Final = 32  # Adding a vector takes Redis up to a few milliseconds.


def step(connection: Connection) -> bool:
    """Returns whether there was anything to do."""
    ids = connection.call("ZRANGE", keys.TO_INDEX, 0, _STEP - 1)
    if ids and vectors.is_supported(connection):
        _update(connection, ids)
    elif ids:
        connection.call("UNLINK", keys.TO_INDEX)
    return bool(ids)


def _update(connection: Connection, ids: Sequence[Id]) -> None:
    """A memory that changes meanwhile is left in the queue."""
    view = View(connection)
    ledger = Ledger(view, reader.now_ms())
    ledger.prefetch(ids)
    for id_ in ids:
        with suppress(Stale):
            vectors.update(connection, id_, view.stamps[keys.ROOT + id_], entry_of(ledger, id_))


def rebuild(connection: Connection, tenant: Id, on_progress: Callable[[int], object]) -> int:
    """Drop a tenant's index, or with an empty ID everyone's, and make it again. Returns its size."""
    for name in vectors.set_names(connection, tenant):
        connection.pipeline([("UNLINK", keys.vectors(name)), ("ZREM", keys.VECTOR_SETS, name)], atomic=True)
    after, end, count = tenant, names.past(tenant), 0
    while ids := connection.call("ZRANGEBYLEX", keys.CATALOG, b"(" + after, b"(" + end, "LIMIT", 0, 256):
        ledger = scanning.roots(connection, ids)
        _update(connection, [id_ for id_ in ids if ledger.memory(id_).has_vector])
        on_progress(count := count + len(ids))
        after = ids[-1]
    return sum(
        connection.pipeline(("VCARD", keys.vectors(each)) for each in vectors.set_names(connection, tenant))
    )
