"""The production rules on a store made of dicts. It needs no Redis, and imports only from `core/`."""

import time
from collections import Counter, defaultdict
from typing import NamedTuple

from msgspec import msgpack

from materializer.core.model import levels, limits, names
from materializer.core.model.events import parse_event
from materializer.core.query import reads
from materializer.core.rules import apply, batch_end, cascade, tombstones
from materializer.core.txn.digest import DIGEST_BYTES
from materializer.core.txn.task_queue import LOWERING_END
from materializer.core.txn.transaction import Transaction


class InMemoryState:
    """Implements `StoredState`. It has one user at a time, so nothing that was read is ever out of date."""

    def __init__(self):
        self._roots, self._rows, self._fences, self._expiries = {}, {}, {}, {}
        self._indexes = defaultdict(set)  # By index and tenant.
        self.held = []
        self.open_tenants = set()
        self.digest, self.gauges = 0, Counter()

    def apply(self, effects):
        """Store the effects of one transaction.

        `waits`, `forks`, `to_index` and `requests` are left out, because no rule reads them back.
        """
        _update(self._roots, effects.roots)
        for generation in effects.dropped:
            self._rows.pop(generation, None)
        for generation, rows in effects.rows.items():
            _update(self._rows.setdefault(generation, {}), rows)
        for index, members in effects.removed.items():
            self._indexes[index].difference_update(members)
        for index, members in effects.added.items():
            self._indexes[index].update(members)
        for tenant, is_open in effects.task_queues.items():
            (self.open_tenants.add if is_open else self.open_tenants.discard)(tenant)
        _update(self._expiries, effects.expiries)
        _update(self._fences, {id_: generation or None for id_, generation in effects.fences.items()})
        self.held += effects.held
        self.digest ^= effects.digest
        self.gauges.update(effects.gauges)

    def expired(self, now_ms, limit):
        return sorted(node for node, at_ms in self._expiries.items() if at_ms <= now_ms)[:limit]

    def all_bytes(self):
        indexes = [list(members) for members in self._indexes.values()]
        return msgpack.encode([self._roots, list(self._rows.values()), self._fences, indexes, self.held])

    # The rest is `StoredState`, which documents each method.

    def roots(self, ids):
        return [self._roots.get(id_) for id_ in ids]

    def has_fences(self):
        return bool(self._fences)

    def fences(self, ids):
        return {id_: self._fences[id_] for id_ in ids if id_ in self._fences}

    def fenced(self, start, end, limit):
        return _between(self._fences, start, end, limit)

    def rows(self, wanted):
        return [[self._rows.get(generation, {}).get(key) for key in keys] for generation, keys in wanted]

    def members(self, index, start, end, limit):
        tenant = b"" if index == "catalog" else start[: names.TENANT_BYTES]  # All tenants share the catalog.
        return _between(self._indexes[index, tenant], start, end, limit)

    def prefetch_members(self, index, ranges):
        return []

    def prefetch_open_tasks(self, tenants):
        pass

    def has_open_tasks(self, tenant):
        return tenant in self.open_tenants

    def tasks(self, tenant, limit):
        return sorted(self._indexes["agenda", tenant])[:limit]

    def remember(self, sources, ids):
        """Keep nothing. Remembered proofs only save round trips."""

    def recall(self, sources):
        return None

    def lowering_tasks(self, tenant, limit, unchanged):
        return _between(self._indexes["agenda", tenant], b"", LOWERING_END, limit)


class Totals(NamedTuple):
    digest: str
    gauges: dict
    outcomes: dict
    quarantined: int
    open_cascades: int


class InMemoryStore:
    """A replica that is fed directly. Tests use it in the same way as `events.Store`."""

    def __init__(self, clock=lambda: time.time_ns() // 1_000_000, level=levels.NEWEST):
        self.level = level
        self.state, self._clock, self._decisions = InMemoryState(), clock, []

    def _begin(self):
        return Transaction(self.state, self._clock(), limits.CASCADE_STEP, self.level)

    def take(self, *events):
        """Commit events, and leave open whatever cascades they start."""
        txn = self._begin()
        for event in map(parse_event, events):
            id_ = names.id_of(event.tenant_id, event.workflow_id, event.memory_key)
            self._decisions.append(apply.apply_event(txn, event, id_))
        cascade.advance(txn)
        self.state.apply(batch_end.finish(txn))

    def step(self):
        """Take one step of open cascades and of expiry. Returns whether there was anything to do."""
        txn = self._begin()
        tenants, expired = sorted(self.state.open_tenants), self.state.expired(txn.now_ms, txn.steps_left)
        cascade.erase_expired(txn, expired)
        cascade.advance(txn, tenants)
        self.state.apply(batch_end.finish(txn))
        return bool(tenants or expired)

    def settle(self):
        while self.step():
            pass

    def feed(self, events, batch=1000):
        for first in range(0, len(events), batch):
            self.take(*events[first : first + batch])
        self.settle()

    def collect(self):
        """Collect every held record, as if all members had confirmed it."""
        txn, records, self.state.held = self._begin(), self.state.held, []
        for record in records:
            tombstones.collect(txn, record)
        self.state.apply(batch_end.finish(txn))
        self.settle()

    def verdicts(self, *events):
        """Feed events, and return the (outcome, reason) of each."""
        self.feed(events)
        return [(each.outcome, each.reason) for each in self._decisions[-len(events) :]]

    def read(self, key, tenant="t", workflow="w"):
        return reads.read(Transaction(self.state, self._clock()), tenant, workflow, key)

    def totals(self):
        outcomes = Counter(each.outcome for each in self._decisions)
        return Totals(
            digest=self.state.digest.to_bytes(DIGEST_BYTES).hex(),
            gauges={name: self.state.gauges[name] for name in batch_end.GAUGES},
            outcomes=outcomes,
            quarantined=outcomes["quarantined"],
            open_cascades=len(self.state.open_tenants),
        )

    def everything(self):
        return self.state.all_bytes()


def digest_in_memory(events):
    """Return the digest of a new in-memory store that has been fed these events."""
    store = InMemoryStore()
    store.feed(events)
    return store.totals().digest


def _update(stored, changes):
    for key, value in changes.items():
        if value is None:
            stored.pop(key, None)
        else:
            stored[key] = value


def _between(members, start, end, limit):
    return sorted(member for member in members if start < member < end)[:limit]
