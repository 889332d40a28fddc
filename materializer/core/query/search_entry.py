"""What the search index holds for a memory. An entry is only a hint: every hit is checked in the lineage."""

import math
import operator
from array import array
from collections.abc import Sequence
from typing import Final, NamedTuple

from msgspec import Struct, json

from materializer.core.model import names
from materializer.core.model.names import Id
from materializer.core.model.records import EMBEDDING, VersionKey
from materializer.core.query import reads
from materializer.core.txn.lineage import Lineage, body_key, revision_keys
from materializer.core.txn.transaction import Transaction

# Filters compare numbers, so no name is ever part of an expression. Six bytes are exact in a double.
_PIECE_BYTES: Final = 6
_PIECES: Final = 8
_short_digest: Final = names.hasher(_PIECE_BYTES)


class IndexedVersion(Struct):
    """The version that a vector belongs to."""

    generation: int
    revision: int
    content_hash: str


class IndexEntry(NamedTuple):
    vector: bytes  # Little-endian 32-bit floats.
    attributes: bytes  # JSON: the `IndexedVersion`, and what filters compare.


class _Winner(NamedTuple):
    lineage: Lineage
    head: VersionKey
    embedding: bytes  # Empty if it has none.


def _winner(txn: Transaction, id_: Id) -> _Winner | None:
    """Return the winning head of a memory's live generation, with its embedding."""
    lineage = reads.live_lineage(txn, id_)
    if lineage is None or (head := lineage.state.winner) is None:
        return None
    return _Winner(lineage, head, lineage.body(EMBEDDING, *head) or b"")


def prefetch_winners(txn: Transaction, ids: Sequence[Id]) -> None:
    """Fetch each memory's winning revision with its embedding, in one round trip."""
    wanted = {}
    for lineage in filter(None, [reads.live_lineage(txn, id_) for id_ in ids]):
        if winner := lineage.state.winner:
            wanted[lineage] = [*revision_keys([winner[0]]), body_key(EMBEDDING, *winner)]
    txn.prefetch_rows(wanted)


def similarity(txn: Transaction, id_: Id, query: Sequence[float]) -> float | None:
    """Return the cosine similarity of the winning head's embedding, or None if it has no comparable one."""
    if (winner := _winner(txn, id_)) is None:
        return None
    vector = array("f", winner.embedding)
    if len(vector) != len(query) or not (lengths := math.hypot(*vector) * math.hypot(*query)):
        return None
    return max(-1.0, min(1.0, sum(map(operator.mul, vector, query)) / lengths))


def index_entry(txn: Transaction, id_: Id) -> IndexEntry | None:
    """Return the index entry of the winning head, or None if it has no usable embedding."""
    if (winner := _winner(txn, id_)) is None:
        return None
    lineage, head, vector = winner
    if not lineage.memory.names or not any(array("f", vector)):  # Zeros have no direction, so no similarity.
        return None
    attributes = {
        "generation": lineage.generation,
        "revision": head[0],
        "content_hash": head[1].hex(),
        "v": _short_digest(vector).hex(),  # Two embeddings of one version can arrive.
        "s": _scope_number(lineage.state.heads[head].scope),
    }
    for place, piece in enumerate(_pieces(lineage.memory.names[1])):
        attributes[f"w{place}"] = int.from_bytes(piece.ljust(_PIECE_BYTES, b"\0"))
    return IndexEntry(vector, json.encode(attributes))


def filter_for(workflow_prefix: str, scope: str | None) -> str:
    """Return a filter expression for VSIM. It can let too much through, but never too little."""
    terms = [] if scope is None else [f".s == {_scope_number(scope)}"]
    for place, piece in enumerate(_pieces(workflow_prefix)):
        low, high = [int.from_bytes(piece.ljust(_PIECE_BYTES, fill)) for fill in (b"\0", b"\xff")]
        terms.append(f".w{place} >= {low} and .w{place} <= {high}")
    return " and ".join(terms)


def _pieces(workflow: str) -> list[bytes]:
    start = workflow.encode()[: _PIECES * _PIECE_BYTES]
    return [start[at : at + _PIECE_BYTES] for at in range(0, len(start), _PIECE_BYTES)]


def _scope_number(scope: str | None) -> int:
    return 0 if scope is None else int.from_bytes(_short_digest(scope.encode()))
