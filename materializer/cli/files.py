"""`publish` and `replay`: the commands that read files of events."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import click

from materializer.cli import options, output
from materializer.cli.inputs import Input
from materializer.cli.reading import read_fields
from materializer.core.events import MemoryEvent
from materializer.core.places import DEFAULT_TOPIC
from materializer.errors import MaterializerError
from materializer.store import reader, totals
from materializer.store.connection import Connection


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

    source = Input(files, "checking")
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

    source = Input(files, "replaying")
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
