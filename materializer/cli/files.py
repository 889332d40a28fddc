"""`publish` and `replay`: the commands that read files of events."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Final

import click

from materializer.cli import options, output
from materializer.cli.reading import read_fields
from materializer.core.events import MemoryEvent
from materializer.core.places import DEFAULT_TOPIC
from materializer.errors import BadRecord, MaterializerError
from materializer.replica.applier import RULE_DETAILS
from materializer.store import reader, totals
from materializer.store.connection import Connection
from materializer.store.quarantine import Quarantined

_FAULTS_SHOWN: Final = 100


class _Input:
    """Streams files, reporting progress and each bad line."""

    def __init__(self, paths: Sequence[Path], doing: str) -> None:
        self.count = self.faults = 0
        self.names: dict[tuple[str, str, str], None] | None = None  # Set to a dict to have them gathered.
        self._paths, self._doing = paths, doing
        self._quarantined, self._units = 0, dict[str, str]()
        try:
            self._sizes = [path.stat().st_size for path in paths]
        except OSError as error:
            raise MaterializerError(f"cannot read {error.filename}: {error.strerror}") from None

    def __iter__(self) -> Iterator[tuple[str, int, MemoryEvent | BadRecord]]:
        from materializer.log.files import read_events

        progress, done, total = output.Progress(self._doing), 0, sum(self._sizes)
        for path, size in zip(self._paths, self._sizes, strict=True):
            source = click.format_filename(path)
            for number, unit, item, bytes_read in read_events(path):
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


@click.command()
@options.files
@options.kafka
@options.setting(
    "topic", type=options.HOME_TOPIC, default=DEFAULT_TOPIC, show_default=True, help="The home topic."
)
@options.as_json
@options.config
def publish(files: Sequence[Path], kafka: str, topic: str, as_json: bool) -> None:
    """Send JSON Lines or Avro container files to Kafka. If any event is bad, nothing is sent."""
    from materializer.log.producer import Sender
    from materializer.log.publishing import Spool

    source = _Input(files, "checking")
    with closing(Spool()) as spool:
        spool.add(item for _, _, item in source if isinstance(item, MemoryEvent) and not source.faults)
        if source.faults:
            raise MaterializerError(f"{source.faults:,} of {source.count:,} events are bad, so none was sent")
        sender, progress = Sender(kafka, topic), output.Progress("sending")
        sender.connect()
        spool.send(sender, lambda sent: progress.show(sent, sent / spool.count))
        progress.clear()
    if as_json:
        output.print_json({"events": sender.delivered, "topic": topic})
    else:
        click.echo(f"published {sender.delivered:,} events to {topic}")


@click.command()
@options.files
@click.option(
    "--memories",
    metavar="OUT.jsonl",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write one read for each memory that the files name.",
)
@options.as_json
def replay(files: Sequence[Path], memories: Path | None, as_json: bool) -> int:
    """Apply files of events to a scratch Redis, through the production rules and store.

    A bad line is reported and counted as quarantined, and makes the exit code 1.
    """
    from materializer.replica import replay as replaying
    from materializer.sandbox.redis_server import RedisServer

    source = _Input(files, "replaying")
    with ExitStack() as stack:
        if memories is not None:
            if memories.is_file() and any(memories.samefile(path) for path in files):
                raise click.BadParameter("would overwrite an input file", param_hint="--memories")
            # Opened now so that a bad path fails early, but emptied only when there is something to write.
            stack.enter_context(memories.open("a"))
            source.names = {}
        connection = stack.enter_context(Connection(stack.enter_context(RedisServer()).url))
        replaying.replay(connection, source, on_quarantine=source.note_quarantine)
        result = totals.load(connection)
        if memories is not None:
            _write_reads(connection, sorted(source.names or ()), memories)
    if as_json:
        output.print_json({"events": source.count, "outcomes": result.outcomes, "digest": result.digest})
    else:
        fields = {"events": source.count, "outcomes": output.counts(result.outcomes), "digest": result.digest}
        output.print_fields(fields.items())
    return 1 if source.faults else 0


def _write_reads(connection: Connection, memories: Sequence[tuple[str, str, str]], path: Path) -> None:
    try:
        with path.open("w", encoding="utf-8") as out:
            for names in memories:
                print(output.to_json(read_fields(reader.read(connection, *names))), file=out)
    except OSError as error:
        raise MaterializerError(f"cannot write {path}: {error.strerror}") from None


COMMANDS = [publish, replay]
