"""Checks provenance against tombstones and the index against the lineage, and keeps the alarms.

It reads while workers write, so a finding counts only if a second look, begun after the first, agrees.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Final
from zlib import crc32

import structlog

from materializer.core import inspection
from materializer.core.ledger import Ledger
from materializer.core.names import MEMORY_BYTES, TENANT_BYTES, Id, owners_of
from materializer.core.vectors import entry_of
from materializer.errors import Unavailable
from materializer.store import fences, keys, scanning, vectors
from materializer.store.connection import Command, Connection

log = structlog.get_logger()

_SAMPLE: Final = 256  # Entries of each vector set that a pass traces back, to find those with no memory.
_STEP: Final = 64  # Memories that the background verifier checks while events wait.


@dataclass
class Report:
    checked: int = 0
    skipped: int = 0  # Their tenant had an open cascade.
    alarms: dict[Id, str] = field(default_factory=dict)


def everything(connection: Connection, on_progress: Callable[[int], object]) -> Report:
    report = Report()
    for ids in _slices(connection, b""):
        _check(connection, ids, report)
        on_progress(report.checked)
    return report


class Verifier:
    """Goes round the store without end, a small slice at a time, from where the last one stopped."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._slices: Iterator[list[Id]] = iter(())
        self._left: list[Id] = []
        self._is_due = False

    def step(self, is_due: bool) -> None:
        """Check a few more of the slice in hand. `is_due` lets it take one more slice after that."""
        self._is_due |= is_due
        if self._is_due and not self._left:
            self._is_due = False
            if (taken := next(self._slices, None)) is None:
                start = self._connection.call("GET", keys.VERIFIED) or b""
                self._slices = _slices(self._connection, start, keeps_place=True)
            self._left = taken or []
        ids, self._left = self._left[:_STEP], self._left[_STEP:]
        if not ids:
            return
        with suppress(Unavailable):  # Such as a memory that never holds still. The next pass has it.
            for id_, fault in _check(self._connection, ids, Report()).alarms.items():
                log.error("resurrection", memory_id=id_.hex(), detail=fault)


def _slices(connection: Connection, start: bytes, keeps_place: bool = False) -> Iterator[list[Id]]:
    for low, high in scanning.ranges(connection, start=start):
        yield [id_ for id_ in scanning.ids_in(connection, low, high) if len(id_) == MEMORY_BYTES]
        if keeps_place:
            connection.call("SET", keys.VERIFIED, b"" if high == scanning.LAST else high)
    # What is left has neither a root nor a fence.
    others = connection.call("HKEYS", keys.ALARMS)
    for name in [None, *vectors.set_names(connection, b"")]:
        ids = others if name is None else connection.call("VRANDMEMBER", keys.vectors(name), _SAMPLE) or []
        ledger = scanning.roots(connection, ids)
        if strays := [id_ for id_ in ids if ledger.packed[id_] is None and id_ not in ledger.fences]:
            yield strays


def _check(connection: Connection, ids: list[Id], report: Report) -> Report:
    found = _look(connection, ids)
    if suspects := [id_ for id_, faults in found.items() if faults]:
        again = _look(connection, suspects)
        found = {id_: faults for id_, faults in found.items() if not faults or id_ in again}
        found |= {id_: [fault for fault in again[id_] if fault in found[id_]] for id_ in again}
    alarms = {id_: faults[0] for id_, faults in found.items() if faults}
    commands: list[Command] = [("HSET", keys.ALARMS, id_, fault) for id_, fault in alarms.items()]
    if sound := found.keys() - alarms.keys():
        commands.append(("HDEL", keys.ALARMS, *sound))
    connection.pipeline(commands)
    report.checked += len(found)
    report.skipped += len(ids) - len(found)
    report.alarms |= alarms
    return report


def _look(connection: Connection, ids: Sequence[Id]) -> dict[Id, list[str]]:
    """Leaves out the memories of tenants with an open cascade."""
    tenants = list({id_[:TENANT_BYTES] for id_ in ids})
    are_open = connection.call("SMISMEMBER", keys.CASCADES, *tenants) if ids else []
    busy = {tenant for tenant, is_open in zip(tenants, are_open, strict=True) if is_open}
    if not (ids := [id_ for id_ in ids if id_[:TENANT_BYTES] not in busy]):
        return {}
    fenced = fences.look_up(connection, list({each for id_ in ids for each in (id_, *owners_of(id_))}))
    queued = connection.call("ZMSCORE", keys.TO_INDEX, *ids)
    indexed = dict(zip(ids, vectors.attributes(connection, ids), strict=True))
    settled = {id_ for id_, place in zip(ids, queued, strict=True) if place is None}

    def visit(ledger: Ledger, id_: Id) -> list[str]:
        through = max(fenced.get(each, 0) for each in (id_, *owners_of(id_)))
        faults = list(inspection.faults(ledger, id_, through))
        entry = entry_of(ledger, id_)
        if id_ in settled:
            stray = [each for each in indexed[id_] if entry is None or each != entry.attributes]
            faults += [f"the search index holds a dead vector ({crc32(each):08x})" for each in stray]
        return faults

    return dict(zip(ids, scanning.whole(connection, ids, visit), strict=True))
