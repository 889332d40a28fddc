"""Two to four replicas under a seeded scheduler: faults at random, then healing."""

import random
import tempfile
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from unittest.mock import patch

import structlog

from materializer.core.model import limits
from materializer.core.model.events import parse_event
from materializer.core.model.records import FOREVER
from materializer.errors import Refused, Unavailable
from materializer.log.formats import event_codec
from materializer.ops import members
from materializer.replica import cursors, shard_worker, snapshots
from materializer.replica.apply import applier
from materializer.replica.background import repairer
from materializer.replica.heartbeat import beat
from materializer.replication import membership
from materializer.store import keys, meta
from materializer.store.memories import memory_scan
from materializer.store.replication import clock, holes
from tests.core import oracle
from tests.core.histories import history, with_subjects
from tests.simulation.broker import Broker
from tests.simulation.clock import Clock
from tests.simulation.invariants import Auditor
from tests.simulation.site import Process, Site

STEPS = 120
HEALING_ROUNDS = 90
ORDINARY = {"send": 8, "step": 12, "copy": 4, "tick": 3, "calm": 2}
# Each seed switches on some of these, so that a rare one is not always drowned by the others.
FAULTS = [
    "replay",
    "skip",
    "cut",
    "expire",
    "broker_away",
    "kill",
    "depose",
    "back_up",
    "roll_back",
    "evict",
    "rebootstrap",
    "long_pause",
]
SHARD_FAULTS = ["shard_down", "slow_rereading"]
AT_COMMITS = ["crash_before", "crash_after", "lost_reply", "interleave"]
SMALL_LIMITS = {
    "INLINE_BYTES": 300,
    "CASCADE_STEP": 3,
    "COLLECTION_STEP": 2,
    "COMMIT_WEIGHT": 4,
    "CACHE_BYTES": 4000,
}


class Crash(BaseException):
    pass


@dataclass
class Mirror:
    source: object
    target: object
    offset: int = 0
    is_cut: bool = False


def simulate(url, seed, steps=STEPS):
    """Returns the world, with its `counts` and `trace`. A failure names its seed."""
    with ExitStack() as stack:
        world = World(stack, url, seed)
        try:
            world.run(steps)
        except Exception as error:
            error.add_note(f"seed {seed}, after: {' '.join(world.trace[-12:])}")
            error.add_note(f"again: scripts/simulate --first {seed} --seeds 1 --steps {steps}")
            raise
        return world


class World:
    def __init__(self, stack, url, seed):
        self.rng, self.clock = random.Random(seed), Clock()
        self.counts, self.trace, self.depth = Counter(), [], 0
        self.faults = [name for name in (*FAULTS, *AT_COMMITS) if self.rng.random() < 0.5]
        self.has_shards = seed % 10 == 2
        self.faults += SHARD_FAULTS if self.has_shards else []
        self.file = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "snapshot"
        self._isolate(stack, seed)
        self._make_events(has_subjects=seed % 3 == 0)
        self._make_sites(stack, url)

    def _isolate(self, stack, seed):
        for module in (shard_worker, beat, applier, clock):
            stack.enter_context(patch.object(module, "time", self.clock))
        if self.rng.random() < 0.5:
            stack.enter_context(patch.multiple(limits, **SMALL_LIMITS))
        stack.enter_context(patch.object(cursors, "_NEAR", 3))
        stack.callback(repairer._unfinished.clear)  # Here its values refer to its weak keys, and would stay.
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)
        stack.callback(structlog.configure, **structlog.get_config())
        structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("critical"))

    def _make_events(self, has_subjects):
        rng = self.rng
        # The tenants use the same names.
        first = history(rng, "t", level=2)[:24]
        self.unsent = [*(with_subjects(first) if has_subjects else first), *history(rng, "u", level=2)[:6]]
        name = {field: self.unsent[0].get(field) for field in ("tenant_id", "workflow_id", "memory_key")}
        forget = {"kind": "forget", **name, "generation": 1, "operation_id": "forget"}
        self.unsent.insert(rng.randrange(len(self.unsent)), forget)
        self.sent, self.origins, self.receipts, self.forgets = {}, {}, {}, set()
        self.ids, self.writers = {}, defaultdict(set)
        for number, event in enumerate(self.unsent):
            event["event_id"] = str(number)
            id_, is_subject = parse_event(event).target_id, event["kind"] == "forget_subject"
            self.ids[("t", id_, None) if is_subject else oracle.name_of(event)] = id_
            self.writers[event.get("content")].add(str(number))
            if event["kind"] == "forget" or is_subject:
                forget = id_, ((is_subject or event.get("memory_key")) and event.get("generation")) or FOREVER
                self.forgets.add(forget)
                if rng.random() < 0.6:
                    event["operation_id"] = f"receipt:{number:032x}"
                    self.receipts[f"{number:032x}"] = forget

    def _make_sites(self, stack, url):
        rng = self.rng
        everyone = tuple("abcd"[: rng.choice([2, 2, 2, 3, 3, 4])])
        shared = Broker("shared", self.clock) if rng.random() < 0.2 else None
        sizes = {name: rng.randint(1, 2) for name in everyone}
        self.sites = []
        for number, name in enumerate(everyone):
            kafka = shared or Broker(name, self.clock)
            topics = (
                {"events": sizes["a"]}
                if shared
                else {each: sizes[each] for each in sorted(everyone, key=name.__ne__)}
            )
            for topic, count in topics.items():
                kafka.create_topic(topic, count)
            skew_ms = rng.randint(-5, 5) * 3_600_000
            site = Site(
                name,
                everyone,
                f"{url.rpartition('/')[0]}/{number}",
                self.clock,
                skew_ms,
                kafka,
                tuple(topics),
                rng.choice([3] if name == "a" else [1, 1, 4]) if self.has_shards else 1,
            )
            stack.enter_context(site.connection).call("FLUSHDB")
            for shard in site.shards:
                meta.open_for_writing(shard, name, level=None)
            stack.callback(lambda site=site: [site.end(each) for each in list(site.processes)])
            self.sites.append(site)
            for _ in range(rng.choice([1, 1, 2])):
                self._start(site)
        self.mirrors = [
            Mirror((source.broker, partition), (target.broker, partition))
            for source, target in permutations(self.sites, 2)
            for partition in source.broker.partitions(source.name)
        ]
        self.auditors = {site.name: Auditor(self, site) for site in self.sites}

    def _start(self, site):
        def take(count):
            return count if self.is_calm else self.rng.randint(0, count)

        site.processes.append(Process(site, take, self._around))

    def run(self, steps):
        self.is_calm = False
        for _ in range(steps):
            self._act()
        self._heal()

    def _act(self):
        weights = ORDINARY | {name: 0.5 for name in (*FAULTS, *SHARD_FAULTS) if name in self.faults}
        [name] = self.rng.choices(list(weights), list(weights.values()))
        site = self.rng.choice(self.sites)
        self.trace.append(f"{name}:{site.name}")
        self.counts[name] += getattr(self, f"do_{name}")(site) is not False

    def _around(self, process, send, is_commit):
        fault = is_commit and not self.is_calm and self.rng.random() < 0.15 and self.rng.choice(AT_COMMITS)
        if fault not in self.faults or (fault == "interleave" and self.depth > 1):
            return send()
        self.trace.append(f"{fault}:{process.site.name}")
        self.counts[fault] += 1
        if fault == "interleave":  # The process stands still just before its commit, and the world goes on.
            if self.rng.random() < 0.5:
                self._depose(process)
                for _ in range(3):
                    self._step(process.site.processes[-1])
            for _ in range(self.rng.randint(1, 4)):
                self._act()
            return send()
        if fault != "crash_before":
            send()
        raise Unavailable("the reply was lost") if fault == "lost_reply" else Crash()

    def _step(self, process):
        if process.is_busy or process not in process.site.processes:
            return
        process.is_busy, self.depth = True, self.depth + 1
        try:
            process.worker.step()
            if self.is_calm or self.rng.random() < 0.8:
                process.producer.deliver()
        except Crash:
            self._replace(process)
        finally:
            process.is_busy, self.depth = False, self.depth - 1
        self.auditors[process.site.name].check()

    def _replace(self, process):
        was_member = process.consumer in process.site.group.members
        process.site.end(process)
        if was_member:
            self._start(process.site)

    def _depose(self, process):
        """The group gives its partitions to a new worker, and it goes on as if they were still its own."""
        if process.consumer in process.site.group.members and len(process.site.processes) < 4:
            process.site.group.remove(process.consumer)
            self._start(process.site)

    def _advance(self, ms):
        self.clock.ms += ms
        for shard in [each for site in self.sites for each in site.shards]:
            shard.expire()

    def _copy(self, mirror, is_whole):
        (source, partition), (target, _) = mirror.source, mirror.target
        if not (mirror.is_cut or source.is_away or target.is_away):
            waiting = source.logs[partition].values[mirror.offset :]
            for value in waiting if is_whole else waiting[: self.rng.randint(0, len(waiting))]:
                target.append(partition, value)
                mirror.offset += 1

    def _mirror_into(self, site):
        return self.rng.choice([each for each in self.mirrors if each.target[0] is site.broker] or [None])

    # Each action returns False if it could not be taken.

    def do_send(self, site):
        if not self.unsent:
            return False
        event = self.unsent.pop(0 if self.rng.random() < 0.8 else self.rng.randrange(len(self.unsent)))
        self.sent[event["event_id"]], self.origins[event["event_id"]] = event, site.name
        partition = self.rng.choice(site.broker.partitions(site.settings.topics[0]))
        site.broker.append(partition, event_codec.encode(parse_event(event)))

    def do_step(self, site):
        self._step(self.rng.choice(site.processes))

    def do_copy(self, site):
        return bool(mirror := self._mirror_into(site)) and self._copy(mirror, is_whole=False)

    def do_tick(self, _):
        self._advance(self.rng.randint(1, 1200))

    def do_long_pause(self, _):
        self._advance(self.rng.randint(3000, 14_000))

    def do_calm(self, _):
        """It takes several rounds in a row to prove anything."""
        for _ in range(self.rng.randint(1, 4)):
            self._calm_round()

    def _calm_round(self):
        """Everything that is up does a second's work."""
        was_calm, self.is_calm = self.is_calm, True
        self._advance(1000)
        for mirror in self.mirrors:
            self._copy(mirror, is_whole=True)
        for process in [each for site in self.sites for each in site.processes]:
            self._step(process)
        self.is_calm = was_calm

    def do_replay(self, site):
        if not (mirror := self._mirror_into(site)):
            return False
        mirror.offset = max(0, mirror.offset - self.rng.randint(1, 20))

    def do_skip(self, site):
        if not (mirror := self._mirror_into(site)):
            return False
        source, partition = mirror.source
        mirror.offset = min(len(source.logs[partition].values), mirror.offset + self.rng.randint(1, 5))

    def do_cut(self, site):
        if not (mirror := self._mirror_into(site)):
            return False
        mirror.is_cut ^= True

    def do_expire(self, site):
        """Only a mirrored topic loses its start, so that every event is still somewhere."""
        return bool(mirror := self._mirror_into(site)) and site.broker.expire(mirror.target[1].topic)

    def do_broker_away(self, site):
        site.broker.is_away = not site.broker.is_away and self.rng.random() < 0.5

    def do_kill(self, site):
        return not (process := self.rng.choice(site.processes)).is_busy and self._replace(process)

    def do_depose(self, site):
        self._depose(self.rng.choice(site.processes))

    def do_back_up(self, site):
        site.back_up()

    def do_roll_back(self, site):
        auditors = self.auditors[site.name].shards
        if len(auditors) > 1:
            self.auditors[site.name].check()  # A worker may be in the middle of a step.
            auditors = self.rng.sample(auditors, self.rng.randint(1, len(auditors)))
        site.restore([each.connection for each in auditors])
        for each in auditors:
            each.note_rollback()

    def do_shard_down(self, site):
        """One shard goes down, or those that are down come back."""
        if site.down:
            site.down.clear()
        else:
            site.down.add(self.rng.randrange(len(site.shards)))

    def do_slow_rereading(self, site):
        site.group.is_second_stuck ^= True

    def do_evict(self, site):
        name, change = self.rng.choice(self.sites).name, self.rng.choice([members.evict, members.add])
        with suppress(Refused, Unavailable):
            is_changed = change(site.connection, name, "simulation", "at random")
            self.auditors[site.name].check()
            return is_changed
        return False

    def do_rebootstrap(self, site, source=None):
        source = source or self.rng.choice([each for each in self.sites if each is not site])
        has_holes = any(each.call("HLEN", keys.HOLES) for each in site.shards)
        if not (has_holes and all(map(meta.exists, [*site.shards, *source.shards]))):
            return False
        self._import(site, source)

    def _import(self, site, source):
        summary = snapshots.export(source.connection, self.file)
        with self.file.open("rb") as file:
            self.counts["closed a hole"] += len(
                snapshots.merge(site.connection, file, summary, "simulation").closed
            )
        self.auditors[site.name].check()

    def _heal(self):
        self.is_calm = True
        self.counts["collected under faults"] = self.counts["collected"]
        self.trace.append("heal")
        for mirror in self.mirrors:
            mirror.is_cut = False
        for site in self.sites:
            site.broker.is_away = site.group.is_second_stuck = False
            site.down.clear()
            for process in [each for each in site.processes if each.consumer not in site.group.members]:
                site.end(process)
        while self.unsent:
            self.do_send(self.rng.choice(self.sites))
        for number in range(HEALING_ROUNDS):
            self._calm_round()
            self._follow_the_runbook()
            if number >= HEALING_ROUNDS // 2:
                self._get_past_holes_that_hide_the_level()
                self._accept_records_that_came_early()
            if not (left := self._what_is_left()):
                break
        assert not left, f"no progress after healing: {left}"
        truth = oracle.World(self.sent.values(), self.clock.ms)
        for site in self.sites:
            for name, read in self.auditors[site.name].all_of("reads").items():
                assert read == truth.read(name), f"{name} ends wrong at {site.name}"
            erased = [self.ids[name] for name in oracle.nameless(self.sent.values(), self.clock.ms)]
            roots = [memory_scan.roots(site.connection.shard_of(id_), [id_]).memory(id_) for id_ in erased]
            assert not any(each.names for each in roots), f"{site.name} keeps an erased memory's names"
            self.counts["erased a memory"] += len(erased)
        copies = {pair for each in self.auditors.values() for pair in each.all_of("issued").items()}
        # Regions that disagree on who is a member can each complete a receipt without the other.
        assert self.counts["evict"] or len(copies) == len(dict(copies)), "the regions' receipts differ"
        self.trace.append(f"digest {self.auditors['a'].seen.digest} at {self.clock.ms}")

    def _follow_the_runbook(self):
        for site, other in permutations(self.sites, 2):
            if (seen := self.auditors[site.name].seen) is not None:
                if seen.holes:
                    self.do_rebootstrap(site, other)
                if other.name not in membership.active(seen.members):
                    with suppress(Refused):
                        members.add(site.connection, other.name, "simulation", "it is back")

    def _get_past_holes_that_hide_the_level(self):
        """Follow the runbook for when every replica has a hole, and none knows the format level."""
        stores, (first, *others) = [each.seen for each in self.auditors.values()], self.sites
        if all(each and each.holes and each.level is None for each in stores):
            for hole in stores[0].holes:
                holes.accept(first.connection, hole, "simulation", "no replica knows the level")
            self.counts["accepted a hole"] += 1
        if self.counts["accepted a hole"]:
            for other in others:
                self._import(first, other)

    def _accept_records_that_came_early(self):
        """Follow the runbook for a mirror that skipped a mark, and then went back to it."""
        if self.counts["skip"] and self.counts["replay"]:
            for site in self.sites:
                seen = self.auditors[site.name].seen
                for hole in [each for each in seen.holes if each.cause == "added"] if seen else ():
                    holes.accept(site.connection, hole, "simulation", "snapshots were imported")
                    self.counts["accepted added records"] += 1

    def _what_is_left(self):
        for name, auditor in self.auditors.items():
            if (seen := auditor.seen) is None:
                return f"{name} is empty"
            applied = auditor.all_of("applied")
            asked = {each for each in self.receipts if str(int(each, 16)) in applied}
            problems = {
                "does not serve": not seen.has_lease or seen.catch_up,
                "has an evicted member": len(membership.active(seen.members)) < len(self.sites),
                "holds tombstones": seen.held_since_ms
                or seen.gauges["tombstones"]
                or seen.gauges["invalidations"],
                "has an open cascade": seen.open_cascades,
                "has a partial receipt": asked - auditor.all_of("issued").keys(),
                "has another digest": seen.digest != self.auditors["a"].seen.digest,
                "has raised the alarm": seen.alarms,
                "lacks events of its own": {each for each in self.sent if self.origins[each] == name}
                - applied,
            }
            if found := [problem for problem, is_so in problems.items() if is_so]:
                return f"{name} {found[0]}"
        return None
