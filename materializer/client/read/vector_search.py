"""Vector search, and the check of hits against the lineage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Final

from msgspec import json

from materializer.client.arguments import fit_float32
from materializer.client.link import in_pages, require_serving
from materializer.core.model import names
from materializer.core.model.names import Id
from materializer.core.model.versions import Version
from materializer.core.query import reads
from materializer.core.query.search_entry import IndexedVersion, filter_for, prefetch_winners, similarity
from materializer.core.rules.apply import pack_floats
from materializer.core.txn.lineage import revision_keys
from materializer.core.txn.transaction import Transaction
from materializer.errors import BadArgument, Refused
from materializer.store.client.connection import Connection
from materializer.store.memories import reader, vectors
from materializer.store.memories.view import View

_ATTRIBUTES: Final = json.Decoder(IndexedVersion)
# A scan of this many is about as quick as the graph search, which can miss a vector among many equal ones.
_SCANNED_VECTORS: Final = 1000


class OtherDimensions(Refused):
    """The tenant has vectors, and none of the query's size."""


@dataclass(frozen=True)
class Hit:
    """A current memory that a search found. It can be passed as a source of a write."""

    tenant_id: str
    workflow_id: str
    memory_key: str
    generation: int
    revision: int
    content_hash: str
    score: float  # Cosine similarity, from -1 to 1.
    content: str = field(repr=False)
    scope: str | None = None
    expires_at: int | None = None


def search(
    connection: Connection,
    tenant: str,
    vector: list[float],
    k: int,
    workflow_prefix: str,
    scope: str | None,
    where: Callable[[Hit], bool] | None = None,
    max_peer_lag_ms: int | None = None,
) -> list[Hit]:
    """Return the k nearest current memories. Asks the index for more until k pass or it runs out."""
    if not any(vector) or not fit_float32(vector):
        raise BadArgument("the query vector should have finite numbers, and not only zeros")
    tenant_id = names.id_of(tenant)
    set_names = vectors.set_names(connection, tenant_id)
    name = vectors.set_name(tenant_id, len(vector))
    _require_searchable(connection, name, set_names)
    require_serving(connection, max_peer_lag_ms)
    expression, count = filter_for(workflow_prefix, scope), 2 * k
    is_exact = vectors.count(connection, set_names) <= _SCANNED_VECTORS
    hits: dict[Id, Hit | None] = {}
    while set_names:
        found = vectors.nearest(connection, name, pack_floats(vector), count, expression, is_exact)
        new = [each for each in found if each[0] not in hits]
        for page in in_pages(new):
            ids = [each[0] for each in page]
            checked = reader.checked(connection, ids, partial(_hits, vector, page), max_peer_lag_ms)
            for id_, hit in zip(ids, checked, strict=True):
                fits = hit and hit.workflow_id.startswith(workflow_prefix) and scope in (None, hit.scope)
                hits[id_] = hit if hit and fits and (where is None or where(hit)) else None
        if sum(map(bool, hits.values())) >= k or (is_exact and len(found) < count):
            break
        # The graph search gives up on a filter after a while, so a short answer proves nothing.
        is_exact |= len(found) < count
        count *= 4
    return sorted(filter(None, hits.values()), key=lambda hit: -hit.score)[:k]


def _require_searchable(connection: Connection, name: bytes, set_names: Sequence[bytes]) -> None:
    """Raise Refused if the tenant has vector sets but not the query's, or if Redis has no vector sets."""
    if set_names and name not in set_names:
        dimension = vectors.dimension_of(name)
        sizes = " or ".join(str(vectors.dimension_of(each)) for each in set_names)
        raise OtherDimensions(
            f"the query has {dimension} dimensions, and this tenant's embeddings have {sizes}"
        )
    if not set_names and not vectors.is_supported(connection):
        raise Refused(
            f"Redis at {connection.address} has no vector sets; search needs Redis 8. "
            "With an index of your own, check its hits with filter_current"
        )


def _hits(
    query: list[float], found: Sequence[tuple[Id, bytes | None]], txn: Transaction, view: View
) -> list[Hit | None]:
    prefetch_winners(txn, [id_ for id_, _ in found if view.has_root(id_)])
    return [
        _hit(txn, id_, query, _ATTRIBUTES.decode(attributes)) if attributes and view.has_root(id_) else None
        for id_, attributes in found
    ]


def _hit(txn: Transaction, id_: Id, query: list[float], indexed: IndexedVersion) -> Hit | None:
    """Return the hit if the indexed version is served. The index may round, so the memory gives the score."""
    if not reads.is_served(
        txn, id_, indexed.generation, indexed.revision, bytes.fromhex(indexed.content_hash)
    ):
        return None
    if (score := similarity(txn, id_, query)) is None:
        return None
    read, (tenant, workflow, key) = reads.read_id(txn, id_), txn.memory(id_).names
    place = indexed.generation, indexed.revision, indexed.content_hash
    return Hit(tenant, workflow, key, *place, score, read.content or "", read.scope, read.expires_at)


def are_current(
    connection: Connection, versions: Sequence[tuple[Version, bytes | None]], max_peer_lag_ms: int | None
) -> list[bool]:
    """Return whether each version is being served. Each is paired with its content hash, or None."""
    ids = [names.id_of(each.tenant_id, each.workflow_id, each.memory_key) for each, _ in versions]
    rows = [
        ((id_, each.generation), revision_keys([each.revision]))
        for id_, (each, _) in zip(ids, versions, strict=True)
    ]

    def visit(txn: Transaction, view: View) -> list[bool]:
        return [
            view.has_root(id_) and reads.is_served(txn, id_, each.generation, each.revision, hash_)
            for id_, (each, hash_) in zip(ids, versions, strict=True)
        ]

    return reader.checked(connection, ids, visit, max_peer_lag_ms, rows)
