"""Reads one region all the time, as an agent would."""

import random
import time
from collections import Counter

from materializer.errors import Unavailable
from tests.soak.witness import Witness

_PAUSE_S = 0.04
_BURST = 5
_RECENT = 100  # About as many memories as are being written at one time.


class Prober:
    def __init__(self, region, story, writers, seed):
        self.counts = Counter()
        self.problems = []
        self._region, self._story, self._writers = region, story, writers
        self._rng = random.Random(f"{seed}/{region.name}/probes")
        self._witness = Witness(story.versions)

    def run(self, stopping):
        with self._region.client("any") as memories:
            while not stopping.wait(_PAUSE_S):
                if self._story.names:
                    for _ in range(_BURST):
                        reach = _RECENT if self._rng.random() < 0.8 else 0
                        self._probe(memories, self._rng.choice(self._story.names[-reach:]))
                    self._follow_a_receipt(memories)

    def _probe(self, memories, name):
        began = time.monotonic()
        try:
            read = memories.for_tenant(name[0]).get(*name[1:])
        except Unavailable:
            self.counts["refused"] += 1
            return
        self.counts["answered"] += 1
        if falsehood := self._witness.falsehood(read):
            self.problems.append(f"{self._region.name} read {name}: {falsehood}")
        elif setback := self._witness.setback(read):
            if began < self._region.stale_until:
                self.counts["stale_within_the_lease"] += 1
            else:
                self.problems.append(f"{self._region.name} read {name}: {setback}")

    def _follow_a_receipt(self, memories):
        """A receipt that is complete in either region says that the memory is dead in this one."""
        writer = self._rng.choice(self._writers)
        if self._rng.random() < 0.9 or not writer.receipts:
            return
        name, receipt_id = self._rng.choice(writer.receipts[-5:])
        try:
            with writer.region.client(name[0]) as asked:
                is_complete = asked.receipt(receipt_id).status == "complete"
        except Unavailable:
            return
        if is_complete:
            self._witness.note_forgotten(name, 1)
            self._probe(memories, name)
