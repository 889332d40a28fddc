"""What a store says about itself, and the checks that a Redis must pass before it is written to."""

import secrets
from collections.abc import Iterator
from typing import Final

import msgspec

from materializer.errors import Refused, Unavailable
from materializer.store import keys, permissions
from materializer.store.connection import Connection

FORMAT: Final = 1


class _Versioned(msgspec.Struct):
    format: int


class Meta(_Versioned):
    """Stored as JSON, so that any release can read at least the format of any other."""

    replica: str
    audit_key: bytes  # Keys the content hashes in the audit trail.
    incarnation: str  # Tells this store's beacons from those of an earlier one of the same name.
    shards: int = 1


def parse(connection: Connection, packed: bytes | None) -> Meta:
    if packed is None:
        raise Unavailable(
            f"Redis at {connection.address} holds no replica. "
            "Check the URL and its database number, or start one with `materializer run`"
        )
    try:
        found = msgspec.json.decode(packed, type=_Versioned).format
        if found > FORMAT:
            raise Refused(f"the store has format {found}, and this release reads up to {FORMAT}. Upgrade it")
        return msgspec.json.decode(packed, type=Meta)
    except (msgspec.DecodeError, UnicodeError):
        raise Refused(
            f"Redis at {connection.address} has something else under {keys.META.decode()}"
        ) from None


def load(connection: Connection) -> Meta:
    return parse(connection, connection.call("GET", keys.META))


def open_for_writing(connection: Connection, replica: str) -> tuple[Meta, bytes]:
    """Create the store if there is none. Returns its `Meta`, and the packed form that commits check."""
    if hazard := next(hazards(connection), None):
        raise Refused(f"{hazard[0]}. To mend it, {hazard[1]}")
    packed = connection.call("GET", keys.META)
    if packed is None:
        fresh = msgspec.json.encode(Meta(FORMAT, replica, secrets.token_bytes(32), secrets.token_hex(8)))
        packed = connection.call("SET", keys.META, fresh, "NX", "GET") or fresh
    meta = parse(connection, packed)
    if meta.replica != replica:
        raise Refused(
            f"Redis at {connection.address} holds replica {meta.replica!r}, not {replica!r}. "
            "Each replica needs a Redis database of its own"
        )
    return meta, packed


def hazards(connection: Connection) -> Iterator[tuple[str, str]]:
    """What makes this Redis unsafe to write to, each with its remedy. It does not need CONFIG."""
    info, server = connection.info(), f"Redis at {connection.address}"
    if int(str(info["redis_version"]).split(".")[0]) < 7:
        yield f"{server} is version {info['redis_version']}", "upgrade it to 7 or later"
        return
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        yield (
            f"{server} has maxmemory-policy {policy}, so it could drop the record of a forget",
            "set it to noeviction",
        )
    if missing := permissions.missing(connection):
        yield (
            f"the user of {server} lacks permissions, so a commit could stop halfway",
            f"grant it {' '.join(missing)}, on ~mz:*",
        )
