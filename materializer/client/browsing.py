"""Listings and histories, a page at a time."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Generic, TypeVar, get_args

from materializer.core import history, limits, names, reads
from materializer.core.history import HistoryEntry
from materializer.core.ledger import Ledger
from materializer.core.names import Id
from materializer.core.reads import Read, State
from materializer.errors import BadArgument
from materializer.store import listing, reader, scanning
from materializer.store.connection import Connection
from materializer.store.view import View

T = TypeVar("T", covariant=True)


@dataclass(frozen=True)
class Page(Generic[T]):
    items: tuple[T, ...]
    cursor: str | None  # Pass it back for the next page. None on the last.

    def __iter__(self) -> Iterator[T]:
        return iter(self.items)


def check_limit(name: str, limit: int) -> None:
    if type(limit) is not int or not 1 <= limit <= limits.PAGE:
        raise BadArgument(f"{name} should be from 1 to {limits.PAGE}")


def scan(
    connection: Connection,
    tenant: str,
    prefix: bytes,
    size: int,
    after: bytes = b"",
    max_peer_lag_ms: int | None = None,
) -> Iterator[Read]:
    """Every listed memory under a prefix, in the order of their names."""

    def visit(page: dict[Id, tuple[str, str]], ledger: Ledger, _: View) -> list[Read]:
        return [reads.read_id(ledger, id_, tenant, *each) for id_, each in page.items()]

    for page in listing.pages(connection, tenant, prefix, size, after):
        found = reader.checked(connection, list(page), partial(visit, page), max_peer_lag_ms)
        yield from [read for read in found if read.state != "forgotten"]  # It is about to be swept.
    reader.checked(connection, [], partial(visit, {}), max_peer_lag_ms)  # "No more" is an answer too.


def list_page(
    connection: Connection,
    tenant: str,
    prefix: bytes,
    state: State | None,
    limit: int,
    cursor: str | None,
    max_peer_lag_ms: int | None,
) -> Page[Read]:
    check_limit("limit", limit)
    if state is not None and state not in get_args(State):
        raise BadArgument(f"state should be one of {', '.join(get_args(State))}")
    found = scan(
        connection, tenant, prefix, max(limit + 1, 200 if state else 0), _unpack(cursor), max_peer_lag_ms
    )
    items = tuple(islice((read for read in found if state in (None, read.state)), limit + 1))
    if len(items) <= limit:
        return Page(items, None)
    return Page(items[:limit], _pack(names.listing_of(items[-2].workflow_id, items[-2].memory_key)))


def history_page(
    connection: Connection, id_: Id, limit: int, cursor: str | None, max_peer_lag_ms: int | None
) -> Page[HistoryEntry]:
    check_limit("limit", limit)
    place = _unpack(cursor)
    before = (int.from_bytes(place[:8]), place[8:]) if place else None

    def visit(ledger: Ledger, _: View) -> tuple[HistoryEntry, ...]:
        if scanning.spilled(ledger, id_):
            ledger = scanning.alone(connection, id_)
        return tuple(islice(history.newest_first(ledger, id_, before), limit + 1))

    items = reader.checked(connection, [id_], visit, max_peer_lag_ms)
    if len(items) <= limit:
        return Page(items, None)
    return Page(items[:limit], _pack(items[-2].revision.to_bytes(8) + bytes.fromhex(items[-2].content_hash)))


def _pack(place: bytes) -> str:
    return "c" + urlsafe_b64encode(place).decode()  # So that a command line never takes it for a flag.


def _unpack(cursor: str | None) -> bytes:
    with suppress(ValueError, TypeError):
        if cursor is None or _pack(urlsafe_b64decode(cursor[1:])) == cursor:
            return urlsafe_b64decode((cursor or "")[1:])
    raise BadArgument("cursor should be one that an earlier page gave")
