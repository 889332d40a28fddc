"""`quarantine`: records that could not be taken in."""

import click
from msgspec.structs import asdict

from materializer.cli import options, output
from materializer.errors import MaterializerError
from materializer.ops.findings import timestamp
from materializer.store import quarantine as quarantine_store


@click.group()
def quarantine() -> None:
    """Records that could not be taken in."""


@quarantine.command("list")
@options.redis
@options.as_json
@options.config
def list_quarantine(redis: str, as_json: bool) -> None:
    """Print each record's position in the log and the cause."""
    found = quarantine_store.entries(options.open_store(redis))
    output.print_records(
        "records", ({"id": at.id, "at": timestamp(at.at_ms), **asdict(each)} for at, each in found), as_json
    )


@quarantine.command()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Dismiss every record.")
@options.decision
def dismiss(ids: tuple[str, ...], everything: bool, reason: str, by: str, redis: str, as_json: bool) -> None:
    """Take records off the list, once they have been sent again or judged harmless."""
    if bool(ids) == everything:
        raise click.UsageError("give either IDs from `quarantine list` or --all")
    connection, wanted = options.open_store(redis), set(ids)
    found = [each for each in quarantine_store.entries(connection) if everything or each[0].id in wanted]
    if unknown := wanted - {entry.id for entry, _ in found}:
        raise MaterializerError(f"no quarantined record has the ID {min(unknown)!r}, so none was dismissed")
    quarantine_store.dismiss(connection, found, by, reason)
    output.print_either({"dismissed": len(found)}, f"dismissed {len(found):,}", as_json)


COMMANDS = [quarantine]
