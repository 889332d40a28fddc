"""A replica's ticks. They follow its Redis's clock where they can, so an echo of one gives a delay."""

from typing import Final, NamedTuple

from materializer.store import keys
from materializer.store.connection import Connection, Script

_TICK: Final = Script("tick", "allow-oom")


class Drawn(NamedTuple):
    tick: int
    now_ms: int


def draw(connection: Connection, above: int = 0) -> Drawn:
    return Drawn(*connection.run(_TICK, [keys.CLOCK], [above]))


def now(connection: Connection) -> int:
    return parse_time(connection.call("TIME"))


def parse_time(reply: list[bytes]) -> int:
    """The reply of TIME, in ms."""
    return int(reply[0]) * 1000 + int(reply[1]) // 1000
