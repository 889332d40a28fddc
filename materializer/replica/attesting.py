"""Writes down a receipt's closure once its forgets are stable, before collection drops the citations."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from materializer.core.names import Id
from materializer.core.records import Held
from materializer.store import closure, receipts
from materializer.store.connection import Command, Connection


def attest(connection: Connection, records: Sequence[Held], proof: receipts.Proof) -> Iterator[list[Command]]:
    """The commands of one commit after another. Starting again from the first is harmless."""
    asked: dict[str, list[tuple[Id, int]]] = defaultdict(list)
    for record in records:
        asked[record.receipt].append((record.id, record.generation))
    for receipt_id, roots in asked.items():
        if roots := receipts.unstable_among(connection, receipt_id, roots):
            for page in closure.walk(connection, roots):
                yield list(receipts.add_derived(receipt_id, page))
            yield list(receipts.note_stable(receipt_id, roots, proof))
