"""Holds each read of one region against the story, and against all that the region has shown before."""

import math
from collections import defaultdict

from tests.soak.story import Version


class Witness:
    """Reads must be given in the order in which they were made, each begun after the last had ended."""

    def __init__(self, versions):
        self._versions = versions
        self._highest = {}
        self._forgotten_through = defaultdict(int)
        self._dead = set()

    def note_forgotten(self, name, through):
        self._forgotten_through[name] = max(self._forgotten_through[name], through)

    def falsehood(self, read):
        """What is wrong with a read whatever came before it, if anything is."""
        if read.state == "conflicted" or len(read.heads) > 1:
            return "it has a fork that nobody wrote"
        if read.state != "current":
            return None if read.content is None else f"it is {read.state} and has content"
        written = self._versions.get(_head(read))
        return (
            None if written and written.content == read.content else "it has content that was not committed"
        )

    def setback(self, read):
        """Take note of a read. Returns how it goes back on an earlier one, if it does."""
        head, found = _head(read), None
        if head < self._highest.get(head.name, head):
            found = f"it went down from {self._highest[head.name][1:]} to {head[1:]}"
        elif read.state == "current":
            dead = [each for each in (head, *self._versions[head].sources) if self._is_dead(each)]
            found = f"it is served at {head[1:]}, though {dead[0]} was shown dead" if dead else None
        self._highest[head.name] = max(head, self._highest.get(head.name, head))
        self.note_forgotten(head.name, head.generation - 1)
        if read.heads:
            self._dead |= self._versions[head].corrected
            if read.state in ("invalidated", "tainted"):
                self._dead.add(head)
        return found

    def _is_dead(self, version):
        return version in self._dead or version.generation <= self._forgotten_through[version.name]


def _head(read):
    name = (read.tenant_id, read.workflow_id, read.memory_key)
    return Version(name, read.generation or math.inf, read.heads[0].revision if read.heads else 0)
