"""The search index: a Redis vector set for each tenant and dimension."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Final

from materializer.core.model import names
from materializer.core.model.names import TENANT_BYTES, Id
from materializer.core.query.search_entry import IndexEntry
from materializer.store import keys, meta
from materializer.store.client.connection import Command, Connection, LuaScript
from materializer.store.memories.view import ABSENT

_ADD: Final = LuaScript("index")
_REMOVE: Final = LuaScript("index", "allow-oom")
# A memory holds its exact embedding. From this format level on, the index has 8 bits for each dimension.
_QUANTIZED_LEVEL: Final = 2
_QUANTIZED_DIMENSIONS: Final = 128  # With fewer it would save little, and rounding would change the ranking.


def is_supported(connection: Connection) -> bool:
    """Return whether this Redis has vector sets."""
    return connection.call("COMMAND", "INFO", "VSIM")[0] is not None


def set_name(tenant: Id, dimension: int) -> bytes:
    return tenant + dimension.to_bytes(4)


def dimension_of(name: bytes) -> int:
    return int.from_bytes(name[TENANT_BYTES:])


def set_names(connection: Connection, tenant: Id) -> list[bytes]:
    """Return the names of a tenant's vector sets, or with an empty ID those of every tenant."""
    return list(connection.call(*_read_set_names(tenant)))


def _sets_by_tenant(connection: Connection, ids: Iterable[Id]) -> dict[Id, list[bytes]]:
    tenants = list({id_[:TENANT_BYTES] for id_ in ids})
    return dict(zip(tenants, connection.pipeline(map(_read_set_names, tenants)), strict=True))


def _read_set_names(tenant: Id) -> Command:
    return ("ZRANGEBYLEX", keys.VECTOR_SETS, b"[" + tenant, b"(" + names.upper_bound(tenant))


def update(connection: Connection, entries: Mapping[Id, tuple[bytes, IndexEntry | None]]) -> None:
    """Set each memory's entry in the index, or remove it if that is None, and take the memory off the queue.

    An entry comes with the stamp of the root record that it was made from. If the root no longer has that
    stamp, nothing changes for that memory. Each has a script call of its own, so that reads fit in between.
    """
    sets, calls = _sets_by_tenant(connection, entries), []
    may_quantize = meta.load(connection).format >= _QUANTIZED_LEVEL
    for id_, (stamp, entry) in entries.items():
        tenant, dimension = id_[:TENANT_BYTES], len(entry.vector) // 4 if entry else 0
        target = set_name(tenant, dimension)
        others = [name for name in sets[tenant] if name != target]
        touched = [keys.ROOT + id_, keys.TO_INDEX, keys.VECTOR_SETS, *map(keys.vectors, (target, *others))]
        arguments: Command = [id_, b"" if stamp == ABSENT else stamp, target, *(entry or (b"", b""))]
        quantization = "Q8" if may_quantize and dimension >= _QUANTIZED_DIMENSIONS else "NOQUANT"
        calls.append((_ADD if entry else _REMOVE, touched, [*arguments, quantization, *others]))
    connection.run_each(calls)


def nearest(
    connection: Connection, name: bytes, vector: bytes, count: int, expression: str, is_exact: bool
) -> list[tuple[Id, bytes | None]]:
    """Return the nearest memories, nearest first, each with its attributes."""
    options: Command = [*(["FILTER", expression] if expression else []), *(["TRUTH"] if is_exact else [])]
    key = keys.vectors(name)
    ids = connection.call("VSIM", key, "FP32", vector, "COUNT", count, *options)
    # Redis 8.0.0 to 8.0.2 lack WITHATTRIBS.
    return list(zip(ids, connection.pipeline(("VGETATTR", key, id_) for id_ in ids), strict=True))


def attributes(connection: Connection, ids: Sequence[Id]) -> list[list[bytes]]:
    """Return the attributes of each memory's entries in the index. More than one entry is a fault."""
    sets = _sets_by_tenant(connection, ids)
    wanted = [[("VGETATTR", keys.vectors(name), id_) for name in sets[id_[:TENANT_BYTES]]] for id_ in ids]
    replies = iter(connection.pipeline([command for each in wanted for command in each]))
    return [[reply for reply in [next(replies) for _ in each] if reply is not None] for each in wanted]


def queued(connection: Connection, limit: int) -> list[Id]:
    """Return the memories that have waited longest for their entries to be updated."""
    return list(connection.call("ZRANGE", keys.TO_INDEX, 0, limit - 1))


def queued_among(connection: Connection, ids: Sequence[Id]) -> set[Id]:
    """Return those of these memories whose entries may be out of date."""
    places = connection.call("ZMSCORE", keys.TO_INDEX, *ids)
    return {id_ for id_, place in zip(ids, places, strict=True) if place is not None}


def clear_queue(connection: Connection) -> None:
    connection.call("UNLINK", keys.TO_INDEX)


def drop(connection: Connection, tenant: Id) -> None:
    """Delete a tenant's index, or with an empty ID everyone's."""
    for name in set_names(connection, tenant):
        connection.atomically([("UNLINK", keys.vectors(name)), ("ZREM", keys.VECTOR_SETS, name)])


def count(connection: Connection, sets: Iterable[bytes]) -> int:
    """Return the number of vectors in the sets with these names."""
    return sum(connection.pipeline(("VCARD", keys.vectors(name)) for name in sets))


def sample(connection: Connection, name: bytes, limit: int) -> list[Id]:
    """Return random members of one vector set."""
    return connection.call("VRANDMEMBER", keys.vectors(name), limit) or []


def add_unchecked(connection: Connection, id_: Id, entry: IndexEntry) -> None:
    """Add a short vector without looking at the memory. The drill uses it to make an index stale."""
    index = keys.vectors(set_name(id_[:TENANT_BYTES], len(entry.vector) // 4))
    connection.call("VADD", index, "FP32", entry.vector, id_, "NOQUANT", "SETATTR", entry.attributes)
