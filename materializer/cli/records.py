"""`audit`, `quarantine`, `holes` and `actions`: what is on the record."""

from collections.abc import Iterable
from typing import Any

import click
from msgspec.structs import asdict

from materializer.cli import options, output
from materializer.errors import MaterializerError
from materializer.ops.status import timestamp
from materializer.store import actions as action_store
from materializer.store import audit as audit_store
from materializer.store import holes as hole_store
from materializer.store import meta
from materializer.store import quarantine as quarantine_store
from materializer.store.connection import Connection


def _open(url: str) -> Connection:
    connection = click.get_current_context().with_resource(Connection(url))
    meta.load(connection)
    return connection


def _print(name: str, items: Iterable[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        return output.print_json_list(name, items)
    is_empty = True
    for item in items:
        shown = {field: value for field, value in item.items() if value not in (None, [])}
        click.echo(output.plain(" ".join(f"{field}={value!r}" for field, value in shown.items())))
        is_empty = False
    if is_empty:
        click.echo(f"no {name}")


@click.command()
@options.redis
@click.option("--tenant", type=options.NAME, help="Only this tenant's deliveries.")
@click.option("--event-id", type=options.NAME, help="Only deliveries with this event ID.")
@options.as_json
@options.config
def audit(redis: str, tenant: str | None, event_id: str | None, as_json: bool) -> None:
    """Print the audit trail, oldest first: one record for each delivery."""
    records = (
        {"at": timestamp(at_ms), **asdict(each), "keyed_hash": each.keyed_hash and each.keyed_hash.hex()}
        for at_ms, each in audit_store.trail(_open(redis))
        if tenant in (None, each.tenant_id) and event_id in (None, each.event_id)
    )
    _print("deliveries", records, as_json)


@click.command()
@options.redis
@options.as_json
@options.config
def actions(redis: str, as_json: bool) -> None:
    """Print what operators have decided, with who and why."""
    history = action_store.history(_open(redis))
    _print("actions", ({"at": timestamp(at_ms), **asdict(each)} for at_ms, each in history), as_json)


@click.group()
def quarantine() -> None:
    """Records that could not be taken in."""


@quarantine.command("list")
@options.redis
@options.as_json
@options.config
def list_quarantine(redis: str, as_json: bool) -> None:
    """Print each record's position in the log and the cause."""
    found = quarantine_store.entries(_open(redis))
    _print(
        "records", ({"id": at.id, "at": timestamp(at.at_ms), **asdict(each)} for at, each in found), as_json
    )


@quarantine.command()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Dismiss every record.")
@options.reason
@options.by
@options.redis
@options.config
def dismiss(ids: tuple[str, ...], everything: bool, reason: str, by: str, redis: str) -> None:
    """Take records off the list, once they have been sent again or judged harmless."""
    if bool(ids) == everything:
        raise click.UsageError("give either IDs from `quarantine list` or --all")
    connection, wanted = _open(redis), set(ids)
    found = [each for each in quarantine_store.entries(connection) if everything or each[0].id in wanted]
    if unknown := wanted - {entry.id for entry, _ in found}:
        raise MaterializerError(f"no quarantined record has the ID {min(unknown)!r}, so none was dismissed")
    quarantine_store.dismiss(connection, found, by, reason)
    click.echo(f"dismissed {len(found):,}")


@click.group()
def holes() -> None:
    """Stretches of the log that the replica never applied. While there is one, it serves no reads."""


@holes.command("list")
@options.redis
@options.as_json
@options.config
def list_holes(redis: str, as_json: bool) -> None:
    """Print each hole and its cause."""
    found = hole_store.load(_open(redis))
    _print("holes", map(asdict, found), as_json)
    if found and not as_json:
        click.echo(
            "Publish the lost events again if you can, then: materializer holes accept ID... --reason ..."
        )


@holes.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@options.reason
@options.by
@options.redis
@options.config
def accept(ids: tuple[str, ...], reason: str, by: str, redis: str) -> None:
    """Accept the loss, on the record. A forget or correction in the lost stretch will not be honoured."""
    connection = _open(redis)
    found = {hole.id: hole for hole in hole_store.load(connection)}
    if unknown := set(ids) - found.keys():
        raise MaterializerError(f"no hole has the ID {min(unknown)!r}, so none was accepted")
    for hole_id in set(ids):
        hole_store.accept(connection, found.pop(hole_id), by, reason)
    click.echo(f"accepted; {len(found)} left")


COMMANDS = [actions, audit, holes, quarantine]
