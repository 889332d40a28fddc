"""The state digest: the exclusive or of one hash per memory, over all that decides its reads.

Each hash covers facts that depend only on the set of events seen, so equal sets give equal digests. What
follows from those facts (taint, proof) or from the clock (erasure on expiry) is left out, and so are
writes that have not joined, except where they withhold a revision.
"""

from hashlib import blake2b
from typing import Final

from materializer.core.lineage import pack
from materializer.core.names import Id
from materializer.core.records import Generation, Memory

DIGEST_BYTES: Final = 16


def toggle_fact(state: Generation, *fact: object) -> None:
    """Add a fact about a row to the generation's evidence, or take it out again."""
    evidence = int.from_bytes(state.evidence) ^ int.from_bytes(_hash(fact))
    state.evidence = evidence.to_bytes(DIGEST_BYTES) if evidence else b""


def share_of(id_: Id, memory: Memory) -> bytes:
    facts: list[object] = []
    for generation in sorted(memory.generations):
        state = memory.generations[generation]
        if state.heads or state.evidence:
            heads = [(ref, head.writer_epoch, head.expires_at) for ref, head in state.heads.items()]
            heads.sort()
            facts.append((generation, heads, state.winner, state.evidence))
    return _hash((id_, memory.forgotten_through, facts)) if facts or memory.forgotten_through else b""


def _hash(fact: object) -> bytes:
    return blake2b(pack(fact), digest_size=DIGEST_BYTES).digest()
