"""The queue of tombstones and invalidations that are not yet stable, and the rounds of proof for them."""

from typing import Final

from msgspec import msgpack

from materializer.core.records import Held
from materializer.core.stability import Round
from materializer.store import keys
from materializer.store.connection import Command, Connection
from materializer.store.streams import Entry

_ROUNDS: Final = msgpack.Decoder(list[Round])
_HELD: Final = msgpack.Decoder(Held)


def parse_rounds(packed: bytes | None) -> list[Round]:
    """Oldest first."""
    return _ROUNDS.decode(packed) if packed else []


def newest(connection: Connection) -> str | None:
    return next(
        (entry[0].decode() for entry in connection.call("XREVRANGE", keys.HELD, "+", "-", "COUNT", 1)), None
    )


def oldest(connection: Connection, through: str, limit: int, after: str = "") -> list[tuple[Entry, Held]]:
    reply = connection.call("XRANGE", keys.HELD, f"({after}" if after else "-", through, "COUNT", limit)
    return [(Entry(id_.decode(), packed), _HELD.decode(packed)) for id_, (_, packed) in reply]


def drop_through(entry: Entry) -> Command:
    return ("XTRIM", keys.HELD, "MINID", f"{entry.at_ms}-{int(entry.id.partition('-')[2]) + 1}")
