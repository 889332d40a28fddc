"""Files of events, as commands read them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Final

import click

from materializer.cli import output
from materializer.core.events import MemoryEvent
from materializer.errors import BadRecord, MaterializerError
from materializer.log.files import read_events
from materializer.log.spelling import Speller, event_from
from materializer.replica.applier import RULE_DETAILS
from materializer.store.quarantine import Quarantined

_FAULTS_SHOWN: Final = 100


class Input:
    """Streams files, reporting progress and each bad line."""

    def __init__(self, paths: Sequence[Path], doing: str, spell: Speller = event_from) -> None:
        self.count = self.faults = 0
        self.names: dict[tuple[str, str, str], None] | None = None  # Set to a dict to have them gathered.
        self._paths, self._doing, self._spell = paths, doing, spell
        self._quarantined, self._units = 0, dict[str, str]()
        try:
            self._sizes = [path.stat().st_size for path in paths]
        except OSError as error:
            raise MaterializerError(f"cannot read {error.filename}: {error.strerror}") from None

    def __iter__(self) -> Iterator[tuple[str, int, MemoryEvent | BadRecord]]:
        progress, done, total = output.Progress(self._doing), 0, sum(self._sizes)
        for path, size in zip(self._paths, self._sizes, strict=True):
            source = click.format_filename(path)
            for number, unit, item, bytes_read in read_events(path, self._spell):
                self.count += 1
                self._units[source] = unit
                if isinstance(item, BadRecord):
                    self.faults += 1
                    if self.faults <= _FAULTS_SHOWN:
                        progress.clear()
                        output.warn(f"{source}: {unit} {number}: {item} ({item.cause})")
                elif self.names is not None and item.workflow_id is not None and item.memory_key is not None:
                    self.names[item.tenant_id, item.workflow_id, item.memory_key] = None
                progress.show(self.count, (done + bytes_read) / total if size else None)
                yield source, number, item
            done += size
        progress.clear()
        if self.faults > _FAULTS_SHOWN:
            output.warn(f"and {self.faults - _FAULTS_SHOWN:,} more")

    def note_quarantine(self, record: Quarantined) -> None:
        """Reports a well-formed event that the rules quarantined."""
        if record.cause in RULE_DETAILS:
            self._quarantined += 1
            if self._quarantined <= _FAULTS_SHOWN:
                place = f"{record.source}: {self._units[record.source]} {record.offset}"
                output.warn(f"{place}: {record.detail} ({record.cause})")
