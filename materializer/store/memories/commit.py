"""Commits a unit of work: its outcomes, effects and positions, in one Lua script that first checks them."""

import math
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from msgspec import json, msgpack, structs

from materializer.core.model import limits
from materializer.core.model.names import MEMORY_BYTES
from materializer.core.txn.digest import DIGEST_BYTES
from materializer.core.txn.effects import Effects
from materializer.replication.partitions import Position
from materializer.store import keys
from materializer.store.client.connection import Command, Connection, LuaScript, Meanwhile
from materializer.store.client.request_size import TooLarge
from materializer.store.memories import fences
from materializer.store.memories.view import ABSENT, STAMP_BYTES, Stale, View
from materializer.store.records import receipts, scrub
from materializer.store.replication.positions import Claim

_COMMIT: Final = LuaScript("commit")
_ERASING_COMMIT: Final = LuaScript("commit", "allow-oom")
_FIXED_KEYS: Final = (
    keys.META,
    keys.OWNERS,
    keys.POSITIONS,
    keys.HEARD,
    keys.TOTALS,
    keys.AUDIT,
    keys.AUDIT_SIZES,
    keys.FEED,
    keys.TO_INDEX,
)
_ARGUMENTS_PER_COMMAND: Final = 2000  # Even, and well under the 8,000 values that Lua can unpack.
# Longer arguments are joined only if they must be. Lua hashes every byte of each string that it makes, so it
# hashes a joined argument once as part of the whole, and again when it is cut out.
_SHORT_BYTES: Final = 256


class OwnershipLost(Exception):
    """Another worker took over the partition, or Redis went back in time. Claim the partition again."""


class AuditLimits(NamedTuple):
    """Bounds on the audit trail. It drops its oldest entries when it passes either."""

    size_bytes: int = 128 * 1024 * 1024
    age_ms: int = 30 * 24 * 3600 * 1000


@dataclass
class Commit:
    """All that one commit writes."""

    changes: Effects = field(default_factory=Effects)
    moves: list[tuple[Claim, Position]] = field(default_factory=list)
    outcomes: Counter[str] = field(default_factory=Counter)
    audit_entry: bytes = b""
    extra: list[Command] = field(default_factory=list)  # Further writes, such as quarantine entries.
    stamped: dict[bytes, bytes] = field(default_factory=dict)  # Strings to store behind the commit's stamp.
    frees_memory: bool = False  # Lets it run on a Redis that is full.
    meanwhile: Meanwhile = None  # Called while Redis runs the script.
    # Called once it is written. What a former owner decided may be wrong, so it must not be logged.
    on_success: list[Callable[[], object]] = field(default_factory=list)
    is_divisible: bool = False  # The caller can do this work in smaller commits, if it gets TooLarge.


def submit(
    connection: Connection, packed_meta: bytes, audit: AuditLimits, view: View, commit: Commit
) -> dict[bytes, bytes | None]:
    """Write all of it or none. On success, move the claims and return the changed roots as Redis holds them.

    Raises Stale, OwnershipLost or TooLarge when nothing was written. After any other error the result is
    unknown. A commit that is not divisible is sent whatever its size, since most servers take it.
    """
    stamp = secrets.token_bytes(STAMP_BYTES)
    changes = commit.changes
    digest_change = changes.digest.to_bytes(DIGEST_BYTES) if changes.digest else b""
    if changes.fences:
        view.note_fence_stamp()
    present = {key: each for key, each in view.stamps.items() if each != ABSENT}
    read = [*present, *[key for key in view.stamps if key not in present]]
    header: Command = [
        packed_meta,
        b"".join(present.values()),
        digest_change,
        commit.audit_entry,
        *audit,
        stamp,
        b"".join([id_ for id_ in changes.roots if len(id_) == MEMORY_BYTES]),
        b"".join(changes.to_index),
        limits.FEED_CHANGES,
        len(read),
    ]
    arguments: list[bytes | str | int] = [len(commit.moves)]
    packed = [msgpack.encode(structs.replace(position, stamp=stamp)) for _, position in commit.moves]
    for (claim, _), new in zip(commit.moves, packed, strict=True):
        arguments += (str(claim.partition), claim.token, claim.packed, new)
    arguments.append(len(view.ranges))
    for count_range in connection.retag(("ZLEXCOUNT", *each) for each in view.ranges):
        arguments += count_range[1:]
    roots = {keys.ROOT + id_: root and stamp + root for id_, root in changes.roots.items()}
    commands = [*_effect_commands(changes, roots, stamp), *_counter_commands(commit), *commit.extra]
    commands += [("SET", key, stamp + value) for key, value in commit.stamped.items()]
    if changes.fences:
        commands += [*fences.rewrite(connection, changes.fences), ("SET", keys.FENCE_STAMP, stamp)]
    for command in connection.retag(commands):
        arguments.append(len(command))
        arguments += command

    script = _ERASING_COMMIT if commit.frees_memory else _COMMIT
    touched = {*_keys_of(commands), *[checked_range[0] for checked_range in view.ranges]}
    declared = [*_FIXED_KEYS, *read, *touched.difference(view.stamps, _FIXED_KEYS)]
    given = [*header, b"", *arguments]
    if connection.limit.size_bytes is not None or not connection.takes(declared, given):
        for longest in (_SHORT_BYTES, math.inf):
            if connection.takes(declared, given := [*header, *_join_arguments(arguments, longest)]):
                break
        else:
            if commit.is_divisible:
                raise TooLarge(f"a commit of {len(declared):,} keys is too large for one request to Redis")
    reply = connection.run(script, declared, given, commit.meanwhile)
    if reply != b"done":
        raise Stale if reply == b"stale" else OwnershipLost
    for (claim, position), new in zip(commit.moves, packed, strict=True):
        claim.position, claim.packed = position, new
    return roots


def _keys_of(commands: Sequence[Command]) -> list[bytes]:
    """Return the keys that these writes name. A script has to declare them all."""
    found: list[Any] = []
    for command in commands:
        if command[0] == "MSET":
            found += command[1::2]
        elif command[0] in ("DEL", "UNLINK"):
            found += command[1:]
        else:
            found.append(command[1])
    return found


def _join_arguments(arguments: Command, longest: float) -> list[bytes]:
    """Turn arguments of up to `longest` bytes into two: their lengths as JSON, and their bytes end to end.

    The others follow as they are, and each has -1 for its length.
    """
    parts = [each if isinstance(each, bytes) else str(each).encode() for each in arguments]
    lengths = [-1 if size > longest else size for size in map(len, parts)]
    joined = b"".join([each for each in parts if len(each) <= longest])
    return [json.encode(lengths), joined, *[each for each in parts if len(each) > longest]]


def _effect_commands(changes: Effects, roots: dict[bytes, bytes | None], stamp: bytes) -> Iterator[Command]:
    yield from _chunked(["UNLINK"], [keys.rows(generation_key) for generation_key in changes.dropped])
    yield from _chunked(["DEL"], [key for key, root in roots.items() if root is None])
    yield from _chunked(["MSET"], [part for key, root in roots.items() if root for part in (key, root)])
    for generation_key, rows in changes.rows.items():
        yield from _chunked(
            ["HDEL", keys.rows(generation_key)], [key for key, row in rows.items() if row is None]
        )
        kept = [part for key, row in rows.items() if row is not None for part in (key, row)]
        yield from _chunked(["HSET", keys.rows(generation_key)], kept)
    for index, members in changes.removed.items():
        yield from _chunked(["ZREM", keys.index(*index)], members)
    for index, members in changes.added.items():
        scored = [part for member in members for part in (b"0", member)]
        yield from _chunked(["ZADD", keys.index(*index)], scored)
    for tenant, is_open in changes.task_queues.items():
        key = keys.task_queue_stamp(tenant)
        yield ("SET", key, stamp) if is_open else ("DEL", key)
        yield ("SADD" if is_open else "SREM", keys.CASCADES, tenant)
    for key, times in ((keys.EXPIRIES, changes.expiries), (keys.WAITS, changes.waits)):
        yield from _chunked(["ZREM", key], [member for member, at in times.items() if at is None])
        scored = [part for member, at in times.items() if at is not None for part in (b"%d" % at, member)]
        yield from _chunked(["ZADD", key], scored)
    for id_, is_open in changes.forks.items():
        yield ("SADD" if is_open else "SREM", keys.FORKS, id_)
    for request in changes.requests:
        yield from receipts.open_commands(request)
    yield from scrub.queue(changes)
    for record in changes.held:
        yield ("XADD", keys.HELD, "*", "record", msgpack.encode(record))


def _counter_commands(commit: Commit) -> Iterator[Command]:
    for prefix, counts in (("outcome:", commit.outcomes), ("gauge:", commit.changes.gauges)):
        for name, change in counts.items():
            if change:
                yield ("HINCRBY", keys.TOTALS, prefix + name, change)


def _chunked(start: Command, arguments: Sequence[bytes]) -> Iterator[Command]:
    for first in range(0, len(arguments), _ARGUMENTS_PER_COMMAND):
        yield (*start, *arguments[first : first + _ARGUMENTS_PER_COMMAND])
