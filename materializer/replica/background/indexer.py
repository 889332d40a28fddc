"""Keeps the search index in line with the lineage, behind the commits."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Final

from materializer.core.model.names import Id
from materializer.core.query.search_entry import index_entry, prefetch_winners
from materializer.core.txn.transaction import Transaction
from materializer.store.client.connection import Connection
from materializer.store.memories import memory_scan, reader, vectors
from materializer.store.memories.view import Stale, View

STEP: Final = 256  # Memories. Their largest embeddings take 16 MB.


def step(connection: Connection, limit: int = STEP) -> bool:
    """Update the index for the memories that have been queued longest. Return whether it reached `limit`."""
    ids = vectors.queued(connection, limit)
    if ids and vectors.is_supported(connection):
        _update(connection, ids)
    elif ids:
        vectors.clear_queue(connection)
    return len(ids) == limit


def _update(connection: Connection, ids: Sequence[Id]) -> None:
    """Update these memories' entries. A memory that changes meanwhile stays in the queue."""
    view = View(connection)
    txn = Transaction(view, reader.now_ms())
    txn.prefetch(ids)
    with suppress(Stale):  # Then each is fetched by itself.
        prefetch_winners(txn, ids)
    entries = {}
    for id_ in ids:
        with suppress(Stale):
            entries[id_] = view.stamp_of(id_), index_entry(txn, id_)
    vectors.update(connection, entries)


def rebuild(connection: Connection, tenant: Id, on_progress: Callable[[int], object]) -> int:
    """Drop a tenant's index, or with an empty ID everyone's, and make it again. Returns its size."""
    vectors.drop(connection, tenant)
    count = 0
    for ids in memory_scan.pages_of(connection, tenant):
        txn = memory_scan.roots(connection, ids)
        _update(connection, [id_ for id_ in ids if txn.memory(id_).has_vector])
        on_progress(count := count + len(ids))
    return vectors.count(connection, vectors.set_names(connection, tenant))
