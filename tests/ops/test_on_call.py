"""`explain`, `trace`, `audit` and `conflicts`, on a real Redis."""

import csv
import json
import random
import shlex
import time
from datetime import UTC, datetime

import click
import pytest
from click.testing import CliRunner

from materializer.cli.main import materializer
from materializer.core.model import limits, names
from materializer.core.rules import batch_end, tombstones
from materializer.core.txn.transaction import Transaction
from materializer.errors import BadArgument, MaterializerError, Unavailable, WriteRefused
from materializer.log.kafka.blocking_producer import BlockingProducer
from materializer.ops.explain import explanation
from materializer.store import keys
from materializer.store.client.connection import Connection
from materializer.store.memories.commit import AuditLimits, Commit
from materializer.store.memories.reader import now_ms
from materializer.store.memories.view import View
from materializer.store.records import actions, audit
from materializer.store.replication import held
from tests.client.test_client import fork
from tests.core import oracle
from tests.core.histories import history, with_subjects
from tests.support.calls import calls_of
from tests.support.events import Store, forget, index, invalidate, sha, write


def invoke(replica, *arguments):
    return CliRunner().invoke(
        materializer,
        list(map(str, arguments)),
        env={"MATERIALIZER_REDIS": replica if isinstance(replica, str) else replica.url},
        standalone_mode=False,
        catch_exceptions=False,
    )


def text(replica, *arguments):
    return invoke(replica, *arguments).stdout


def ask(replica, *arguments):
    return json.loads(text(replica, *arguments, "--json"))


def causes(store, key="k"):
    return ask(store, "explain", "t", "w", key)["causes"]


def codes(store, key="k"):
    return [each["code"] for each in causes(store, key)]


def path(store, key="k"):
    return [(each["names"][2:], each["revision"]) for each in causes(store, key)[0]["path"]]


def collect(store):
    view = View(store.connection)
    txn = Transaction(view, now_ms())
    for _, record in held.oldest(store.connection, "+", 100):
        tombstones.collect(txn, record)
    store.applier.submit(Commit(batch_end.finish(txn)), view)
    store.settle()


ONE, DERIVED = write("k", 1), write("k", 1, cites=[("s", 1)])
LEFT, RIGHT = write("k", 2, "<left>"), write("k", 2, "<right>")
SECOND = {"workflow_id": "w", "memory_key": "s", "generation": 2, "revision": 1}
STORIES = [
    ([ONE], "current", "current", "revision 1 has joined"),
    ([write("k", 1, expires_at=2**63 - 1)], "current", "current", f"expires at {2**63 - 1} ms"),
    ([write("k", 1, expires_at=86_400_000)], "expired", "expired", "expired at 1970-01-02T00:00:00Z"),
    ([], "missing", "missing", "holds no write"),
    ([write("k", 2)], "missing", "missing awaits_parent", "revision 2 waits for revision 1 since 20"),
    (
        [write("k", 17, baseline=True), write("k", 19), write("k", 20)],
        "current",
        "current awaits_parent more_waiting",
        "revision 19 waits for revision 18 since 20",
    ),
    ([ONE, write("k", 2, parent_hash=sha("x"))], "current", "current awaits_parent", f"hash {sha('x')}"),
    ([ONE, write("k", 1, generation=2)], "current", "current awaits_forget", "forget of generation 1"),
    (
        [write("k", 1, writer_epoch=5), write("k", 2, writer_epoch=4)],
        "current",
        "current stale_writer_epoch",
        "writer_epoch 4, and builds on a version with 5",
    ),
    (
        [write("k", 1, operation="a"), write("k", 2, operation="a")],
        "current",
        "current retry",
        "had written revision 1",
    ),
    ([ONE, forget("k", generation=1)], "forgotten", "forgotten", "through generation 1"),
    ([ONE, forget("k")], "forgotten", "memory_retired", "the memory was forgotten for good"),
    ([ONE, forget(None)], "forgotten", "workflow_retired", "the workflow was"),
    ([ONE, forget(None, workflow=None)], "forgotten", "tenant_retired", "the tenant was"),
    ([ONE, invalidate("k", 1)], "invalidated", "invalid", "by an invalidate event"),
    (
        [ONE, write("k", 3, invalidates=[1])],
        "invalidated",
        "withheld awaits_parent",
        "3 waits for revision 2",
    ),
    ([DERIVED], "unproven", "source_unjoined", f"ID {names.id_of('t', 'w', 's').hex()} at 1:1"),
    (
        [DERIVED, write("s", 1), write("s", 3, invalidates=[1])],
        "unproven",
        "source_withheld",
        "explain t w s",
    ),
    (
        [write("k", 1, sources=[SECOND]), write("s", 1, generation=2)],
        "unproven",
        "source_awaits_forget",
        "'w' 's' at 2:1",
    ),
    ([DERIVED, write("s", 1, cites=[("k", 1)])], "unproven", "source_cycle", "'w' 'k' at 1:1"),
    ([DERIVED, invalidate("s", 1)], "tainted", "source_invalid", "write --rebuild"),
    (
        [DERIVED, write("s", 5, baseline=True, cites=[("x", 1)]), forget("x")],
        "tainted",
        "source_forgotten",
        "'w' 'x' at 1:1, through baseline 5",
    ),
    (
        [write("k", 1, sources=[SECOND | {"workflow_id": "v"}]), forget(None, workflow="v")],
        "tainted",
        "source_forgotten",
        "forgotten with its workflow",
    ),
    ([ONE, LEFT, RIGHT], "conflicted", "conflicted same_revision same_revision", sha("<left>")[:12]),
    (
        [ONE, LEFT, RIGHT, write("k", 3, parent_hash=sha("<left>"))],
        "current",
        "current fork lower_revision",
        "beats the other heads",
    ),
    (
        [ONE, LEFT, RIGHT | {"writer_epoch": 2}, write("k", 3, parent_hash=sha("<left>"))],
        "conflicted",
        "conflicted lower_epoch lower_revision",
        "it has writer_epoch 0",
    ),
    (
        [ONE, LEFT, RIGHT | {"invalidates": [1]}, write("k", 3, parent_hash=sha("<left>"))],
        "conflicted",
        "conflicted missed_correction lower_revision",
        "it builds on revision 1",
    ),
    (
        [write("k", 1, operation="a"), write("k", 1, operation="b"), write("k", 2, operation="a")],
        "conflicted",
        "conflicted repeated_operation",
        "also wrote one of its ancestors",
    ),
]


@pytest.mark.parametrize(("events", "state", "expected", "words"), STORIES, ids=[each[2] for each in STORIES])
def test_explain_gives_the_cause_and_no_content(store, events, state, expected, words):
    store.feed(events)
    found, printed = ask(store, "explain", "t", "w", "k"), text(store, "explain", "t", "w", "k")
    assert (found["state"], found["is_served"]) == (state, state == "current")
    assert [each["code"] for each in found["causes"]] == expected.split()
    assert words in printed
    assert expected == "current" or "\nnext " in printed
    assert "<" not in printed + json.dumps(found)


@pytest.mark.parametrize("is_settled", [True, False])
@pytest.mark.slow
def test_every_state_of_random_histories_has_a_cause_that_fits(store, tiny_steps, is_settled):
    fitting = {
        "current": {"current"},
        "expired": {"expired"},
        "missing": {"missing"},
        "conflicted": {"conflicted"},
        "invalidated": {"invalid", "withheld"},
        "forgotten": {
            "forgotten",
            "memory_retired",
            "workflow_retired",
            "tenant_retired",
            "subject_forgotten",
        },
        "tainted": {"source_forgotten", "source_invalid"},
        "unproven": {f"source_{each}" for each in ("unjoined", "withheld", "awaits_forget", "cycle")},
    }
    if not is_settled:
        fitting["unproven"] |= {"joining", "source_joining"}
    rng, seen = random.Random(7), set()
    for number in range(48):
        events = history(rng, f"t{number}", level=2)
        events = with_subjects(events) if number >= 40 else events
        rng.shuffle(events)
        store.feed(events) if is_settled else store.take(*events)
        for name, expected in oracle.reads(events, now_ms()).items():
            found = explanation.explain(store.connection, *name, with_content=False)
            assert found.causes[0].code in fitting[found.state], name
            assert not is_settled or found.state == expected["state"]
            lineage = Transaction(View(store.connection), 0).lineage(names.id_of(*name), found.generation)
            if any(each.code == "repeated_operation" for each in found.causes):
                assert lineage.state.reused_operations, name  # Else no rule keeps that head from winning.
            seen.add(found.state)
    assert seen == fitting.keys()


def test_the_path_outlasts_collection_and_the_trail_names_its_end(store):
    middle = write("m", 1, cites=[("good", 1), ("secret", 1)])
    store.feed([write("good", 1), write("secret", 1), middle, write("k", 1, cites=[("good", 1), ("m", 1)])])
    store.feed([forget("secret", generation=1)])
    assert path(store) == [(["m"], 1), (["secret"], 1)]
    collect(store)
    assert path(store) == [(["m"], 1), ([], 1)]
    assert "has been collected" in causes(store, "secret")[0]["because"]
    suggested = causes(store)[0]["next"][1].partition("materializer ")[2]
    [delivery] = ask(store, *suggested.split())["deliveries"]
    assert (delivery["kind"], delivery["memory_key"]) == ("forget", "secret")


def test_the_path_is_found_while_the_cascade_is_open(store, tiny_steps):
    store.feed([write("0", 1), *[write(str(n), 1, cites=[(str(n - 1), 1)]) for n in range(1, 10)]])
    store.take(forget("0"))
    assert codes(store, "9") == ["source_forgotten", "open_cascade"]
    assert path(store, "9") == [([str(n)], 1) for n in range(8, -1, -1)]


def test_explain_costs_no_more_for_a_long_wait_or_a_long_path(store, monkeypatch):
    store.feed([write("k", n) for n in (*range(1, 200), *range(201, 300), *range(400, 64_000, 64))])
    store.feed([write(str(n), 1, cites=[(str(n - 1), 1)]) for n in range(1, 100)])
    monkeypatch.setattr(limits, "READ_WALK", 20)
    calls = calls_of(monkeypatch, Connection, "_exchange")
    found = causes(store)
    assert found[1]["because"].startswith("revision 201 waits for revision 200 ")
    assert (found[-1]["code"], found[1]["next"]) == ("more_unjoined", ["materializer gaps list"])
    assert len(calls) < 30
    assert sum(len(command) for _, commands in calls for command in commands) < 1000
    calls.clear()
    [cause] = causes(store, "99")
    assert (cause["code"], cause["next"]) == ("too_far", ["materializer explain t w 79"])
    assert len(calls) < 30


def test_content_takes_the_flag_and_a_lease(store):
    store.feed([write("one", 1, operation="op"), ONE, LEFT, RIGHT])
    explain, show = ("explain", "t", "w", "one"), ("conflicts", "show", "t", "w", "k")
    assert "<" not in text(store, *show) + text(store, *show, "--json")
    assert "<one@1>" in text(store, *explain, "--content")
    assert "<left>" in text(store, *show, "--content")
    assert "current, with no fork" in text(store, "conflicts", "show", "t", "w", "one")
    store.connection.call("DEL", keys.LEASE)
    for command in ((*explain, "--content"), (*show, "--content"), ("conflicts", "list"), ("trace", "op")):
        printed, found = text(store, *command), ask(store, *command)
        assert "has no lease" in printed and "has no lease" in found["reads_off"]
        assert "<" not in printed + json.dumps(found)
    assert (ask(store, *explain)["state"], ask(store, *explain)["is_served"]) == ("current", False)


def test_names_cannot_steer_the_terminal_or_the_suggested_command(store):
    key, other = "\x1b[2J\nstate current", "-x'; echo $HOME"
    store.feed([write(key, 1, "a", "op"), write(key, 1, "b"), write("k", 1, cites=[(key, 2)])])
    store.feed([write(other, 1, "a"), write(other, 1, "b")])
    for command in (["explain", "t", "w", "k"], ["conflicts", "list"], ["trace", "op"], ["audit"]):
        printed = text(store, *command)
        assert "\\x1b[2J\\nstate" in printed and "\nstate current" not in printed
    suggested = json.loads(text(store, "explain", "--json", "--", "t", "w", other))["causes"][0]["next"][0]
    assert sha("a")[:12] in text(store, *shlex.split(suggested)[1:])


def test_a_read_only_user_is_enough(store, tiny_steps, tmp_path):
    store.feed([write("k", 1, operation="op"), LEFT, RIGHT, write("k", 9), forget("gone")])
    collect(store)
    rights = ("~mz:*", "+@read", "+@connection", "+@transaction", "-scan", "-keys")
    store.connection.call("ACL", "SETUSER", "on-call", "on", ">secret", *rights)
    try:
        url = store.url.replace("://", "://on-call:secret@")
        assert ask(url, "explain", "t", "w", "gone")["state"] == "forgotten"
        assert len(ask(url, "conflicts", "show", "t", "w", "k")["heads"]) == 2
        assert len(ask(url, "conflicts", "list")["conflicts"]) == 1
        assert ask(url, "trace", "op")["deliveries"][0]["now"] == "superseded"
        assert ask(url, "audit", "--output", tmp_path / "all")["exported"] == 5
    finally:
        store.connection.call("ACL", "DELUSER", "on-call")


def test_trace_gives_each_delivery_and_its_fate(store):
    second = write("k", 2, operation="op", event_id="e1")
    store.feed([second, write("k", 1, operation="op-not"), second | {"event_id": "e2"}])
    found = ask(store, "trace", "op")
    assert [
        (each["offset"], each["outcome"], each["reason"], each["now"]) for each in found["deliveries"]
    ] == [
        (0, "buffered", "awaits_parent", "current"),
        (2, "duplicate", "operation_seen", "current"),
    ]
    assert found["trail"]["is_trimmed"] is False
    store.feed([write("k", 3)])
    [row] = text(store, "trace", "e2").splitlines()[1:]
    assert " ".join(row.split()[1:]) == "fed@2 write 't' 'w' 'k' 1:2 duplicate operation_seen superseded"
    assert "1 more" in text(store, "trace", "op", "--limit", 1)
    assert [invoke(store, "trace", "op", "--tenant", each).return_value for each in "tu"] == [0, 1]


def test_trace_tells_the_versions_of_one_revision_apart(store):
    third = write("k", 3, parent_hash=sha("<left>"))
    fates = [
        (ONE, "superseded"),
        (LEFT, "superseded"),
        (RIGHT, "beaten"),
        (third, "current"),
        (index("k", 3), "current"),
        (index("k", 3, "other", operation="other"), "missing"),
        (write("k", 3, "orphan", parent_hash=sha("x")), "awaits_parent"),
        (write("k", 4, operation=third["operation_id"]), "retry"),
        (write("k", 1, generation=2), "awaits_forget"),
        (write("e", 5, baseline=True, writer_epoch=1), "current"),
        (write("e", 6), "stale_writer_epoch"),
        (write("e", 3), "archived"),
        (write("bad", 1), "invalidated"),
        (invalidate("bad", 1), "in_effect"),
        (write("d", 1, cites=[("bad", 1)]), "tainted"),
        (write("d", 2), "current"),
        (write("c", 1, "a"), "conflicted"),
        (write("c", 1, "b"), "conflicted"),
        (write("x", 1, workflow="v"), "forgotten"),
        (forget(None, workflow="v"), "in_effect"),
        (forget(None, tenant="u", workflow=None), "in_effect"),
    ]
    store.feed([event | {"event_id": "e"} for event, _ in fates])
    assert [each["now"] for each in ask(store, "trace", "e")["deliveries"]] == [fate for _, fate in fates]
    assert len(text(store, "trace", "e").splitlines()) == 1 + len(fates)


def test_a_trail_that_no_longer_reaches_back_says_so(redis_url):
    store = Store(redis_url, audit_limits=AuditLimits(size_bytes=500))
    assert ask(store, "trace", "first")["trail"] == {"since": None, "is_trimmed": False}
    store.feed([write("k", 1, operation="first")])
    assert "reaches back" not in text(store, "trace", "other")
    store.feed([write("k", n) for n in range(2, 20)], batch=1)
    lost = invoke(store, "trace", "first")
    assert (lost.return_value, "reaches back only to 20" in lost.stdout) == (1, True)
    assert "reaches back only" in invoke(store, "audit", "--since", "1h").stderr
    assert invoke(store, "audit", "--since", "2999-01-01").stderr == ""


def test_audit_filters(store):
    store.feed([ONE | {"event_id": "e"}, ONE, write("j", 2)])
    time.sleep(0.002)
    store.feed([write("k", 1, workflow="v"), write("k", 1, tenant="u"), forget("k")])
    edge = datetime.fromtimestamp(list(audit.trail(store.connection))[3][0] / 1000, UTC)
    for flags, offsets in {
        "--tenant u": [4],
        "--event-id e": [0],
        "--operation-id forget": [5],
        "--tenant t --workflow w --key k": [0, 1, 5],
        "--outcome duplicate --outcome buffered": [1, 2],
        "--kind forget": [5],
        f"--memory-id {names.id_of('t', 'v').hex()}": [3],
        f"--since {edge.isoformat()}": [3, 4, 5],
        f"--until {edge.replace(tzinfo=None).isoformat()}": [0, 1, 2],
        "--since 1h --key j": [2],
        "--until 1h": [],
    }.items():
        assert [each["offset"] for each in ask(store, "audit", *flags.split())["deliveries"]] == offsets, (
            flags
        )
    for flags in ("--since soon", "--since 5", "--since 1h --until 2h", "--memory-id ab", "--format csv"):
        with pytest.raises(click.UsageError):
            invoke(store, "audit", *flags.split())


def test_an_export_keeps_text_as_text(store, tmp_path):
    risky = ["=1+1", "+1", "-1", "@a", "\t=a", " =a", "\uff1da", "007", "1e5", "TRUE", "Mar-1", "'a"]
    safe = ["plain", 'a,"b"\r\n=c', "żółć", "market"]
    store.feed([write(key, 1, "<content>", key, emitted_at=-5) for key in risky + safe])
    table, lines = tmp_path / "trail.CSV", tmp_path / "trail"
    assert [ask(store, "audit", "--output", each)["format"] for each in (table, lines)] == ["csv", "jsonl"]
    assert list(map(json.loads, lines.read_text().splitlines())) == ask(store, "audit")["deliveries"]
    with table.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    for column in ("memory_key", "operation_id"):
        assert [row[column] for row in rows] == [f"'{each}" for each in risky] + safe
    assert (rows[0]["emitted_at"], rows[0]["at"][0], rows[0]["event_id"]) == ("-5", "2", "")
    assert table.stat().st_mode & 0o777 == 0o600


def test_an_export_overwrites_nothing_and_leaves_no_part(store, tmp_path, monkeypatch):
    def broken(*_):
        yield 0, audit.Delivery("fed", 0, "applied", "joined")
        raise Unavailable("Redis went away")

    (kept := tmp_path / "kept").write_text("evidence")
    with pytest.raises(MaterializerError, match="File exists"):
        invoke(store, "audit", "--output", kept)
    monkeypatch.setattr(audit, "search", broken)
    with pytest.raises(Unavailable):
        invoke(store, "audit", "--output", tmp_path / "part")
    assert (list(tmp_path.iterdir()), kept.read_text()) == ([kept], "evidence")


def test_conflicts_are_listed_by_tenant_and_by_page(store):
    assert text(store, "conflicts", "list") == "no conflicts\n"
    store.feed([write(key, 1, side, tenant=t) for t in "tu" for key in "abc" for side in "lr"])
    store.feed([write("a", 2, parent_hash=sha("l")), write("b", 2), write("plain", 1)])
    found = ask(store, "conflicts", "list", "t")["conflicts"]
    assert [(each["memory_key"], each["state"]) for each in found] == [("a", "current"), ("c", "conflicted")]
    first = ask(store, "conflicts", "list", "--limit", 3)
    rest = ask(store, "conflicts", "list", "--limit", 3, "--cursor", first["cursor"])
    listed = [each["tenant_id"] + each["memory_key"] for each in first["conflicts"] + rest["conflicts"]]
    assert (sorted(listed), rest["cursor"]) == (["ta", "tc", "ua", "ub", "uc"], None)
    with pytest.raises(BadArgument):
        invoke(store, "conflicts", "list", "--cursor", "x")


def test_resolving_is_on_the_record_without_the_name(serving, memories, monkeypatch):
    def resolve(key, *more):
        given = ("--kafka", serving.kafka.address, "--by", "sam", "--reason", memories.tenant)
        return ask(serving, "conflicts", "resolve", memories.tenant, "w", key, *given, *more)

    def recorded():
        return [each for _, each in actions.history(serving.connection) if each.why == memories.tenant]

    def unreachable(*_):
        raise Unavailable("Kafka did not answer")

    for key in ("picked", "merged"):
        fork(serving, memories, key)
    assert resolve("picked", "--pick", sha("right")[:8])["revision"] == 3
    assert memories.get("w", "picked").content == "right"
    with pytest.raises(WriteRefused):
        resolve("picked", "again")
    [action] = recorded()
    memory_id = names.id_of(memories.tenant, "w", "picked").hex()
    assert action.what == f"resolved memory {memory_id} by picking a head at revision 2, as revision 1:3"
    assert action.who == "sam"

    monkeypatch.setattr(BlockingProducer, "send", unreachable)
    with pytest.raises(Unavailable):
        resolve("merged", "both")
    assert recorded()[1].what.endswith("with new content; the outcome is not known")
