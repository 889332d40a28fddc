"""How far what was applied has also been purged: from derived memories, the index and outside consumers."""

from msgspec import Struct, msgpack

from materializer.store import feed, keys
from materializer.store.connection import Command, Connection


class Purge(Struct):
    done: dict[str, int] = {}  # Watermarks by sender, like `goal`.
    goal: dict[str, int] | None = None
    tenants: list[bytes] = []  # Those whose cascades have been open ever since the goal was set.
    changes: int | None = None  # The head of the feed once they had all closed.
    waits_for: str = ""


def parse(packed: bytes | None) -> Purge:
    return Purge() if packed is None else msgpack.decode(packed, type=Purge)


def advance(connection: Connection, purge: Purge, applied: dict[str, int]) -> Command:
    """Changes `purge` in place, and returns the command that stores it. `applied` was read earlier."""
    if purge.goal is None or _reach_goal(connection, purge):
        purge.goal, purge.tenants, purge.changes = applied, connection.call("SMEMBERS", keys.CASCADES), None
        _reach_goal(connection, purge)
    return ("SET", keys.PURGE, msgpack.encode(purge))


def _reach_goal(connection: Connection, purge: Purge) -> bool:
    if purge.tenants:
        are_open = connection.call("SMISMEMBER", keys.CASCADES, *purge.tenants)
        purge.tenants = [tenant for tenant, is_open in zip(purge.tenants, are_open, strict=True) if is_open]
    if purge.changes is None and not purge.tenants:
        purge.changes = feed.head(connection).changes
    purge.waits_for = "a cascade" if purge.changes is None else feed.laggard(connection, purge.changes) or ""
    if not purge.waits_for:
        purge.done, purge.goal = purge.goal or {}, None
    return not purge.waits_for
