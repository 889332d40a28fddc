"""The incident: a correction, then 200 delayed events, through Kafka and a worker."""

from dataclasses import dataclass
from importlib.resources import as_file, files

from materializer.core.events import MemoryEvent
from materializer.core.places import DEFAULT_TOPIC
from materializer.core.reads import Read
from materializer.errors import BadRecord
from materializer.log import framing
from materializer.log.files import read_events
from materializer.log.producer import Sender
from materializer.sandbox.region import Region
from materializer.store import reader, totals
from materializer.store.connection import Connection


@dataclass(frozen=True)
class Comparison:
    events: int
    delayed: int  # Those after the correction.
    outcomes: dict[str, int]
    digest: str
    read: Read
    correction: MemoryEvent
    last_arrival: MemoryEvent  # What a consumer that overwrites on every write ends up with.

    @property
    def correction_held(self) -> bool:
        return (self.read.revision, self.read.content) == (self.correction.revision, self.correction.content)


def play_incident(region: Region) -> Comparison:
    events = _incident()
    sender = Sender(region.kafka, DEFAULT_TOPIC)
    for event in events:
        sender.send(framing.key_of(event), framing.encode(event))
    sender.flush()

    writes = [event for event in events if event.kind == "write"]
    correction = next(write for write in writes if write.invalidates)
    with Connection(region.redis) as connection:
        region.wait_until(
            lambda: sum(totals.load(connection).outcomes.values()) >= len(events), "apply the events"
        )
        seen = totals.load(connection)
        names = correction.tenant_id, correction.workflow_id or "", correction.memory_key or ""
        read = reader.read(connection, *names)
    delayed = len(events) - events.index(correction) - 1
    return Comparison(len(events), delayed, seen.outcomes, seen.digest, read, correction, writes[-1])


def _incident() -> list[MemoryEvent]:
    events = []
    with as_file(files(__package__) / "incident.jsonl") as path:
        for entry in read_events(path):
            if isinstance(entry.item, BadRecord):
                raise entry.item
            events.append(entry.item)
    return events
