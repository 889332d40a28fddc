"""Records that could not be taken in: where each is, and why.

The bytes stay in the log and are not copied here. They may hold content that someone later asks to have
forgotten, and a record that cannot be read cannot be matched to that request.
"""

from collections.abc import Iterator, Sequence

from msgspec import Struct, json

from materializer.store import actions, keys, streams
from materializer.store.connection import Command, Connection


class Quarantined(Struct):
    source: str
    offset: int
    cause: str
    detail: str


def add(record: Quarantined) -> Command:
    return ("XADD", keys.QUARANTINE, "*", "record", json.encode(record))


def entries(connection: Connection) -> Iterator[tuple[streams.Entry, Quarantined]]:
    for entry in streams.scan(connection, keys.QUARANTINE):
        yield entry, json.decode(entry.value, type=Quarantined)


def dismiss(
    connection: Connection, found: Sequence[tuple[streams.Entry, Quarantined]], who: str, why: str
) -> None:
    for first in range(0, len(found), 500):
        page = found[first : first + 500]
        places = ", ".join(f"{record.source}@{record.offset} ({record.cause})" for _, record in page)
        action = actions.record(actions.Action(f"dismissed from quarantine: {places}", who, why))
        connection.pipeline(
            [action, ("XDEL", keys.QUARANTINE, *[entry.id for entry, _ in page])], atomic=True
        )
