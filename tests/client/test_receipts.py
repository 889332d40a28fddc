"""Forgets and their receipts."""

import asyncio
import os
import subprocess
import sys
import warnings
from dataclasses import replace
from datetime import timedelta

import pytest

from materializer import (
    Artifact,
    AsyncMemories,
    BadArgument,
    BadRecord,
    Derived,
    Feed,
    FeedExpired,
    ForgetWarning,
    Forgotten,
    Receipt,
    Root,
    TombstoneExpiryError,
    TombstoneShadowError,
    Unavailable,
    Version,
    memory_id,
    verify_forget,
)
from materializer.client.forget import forgets, receipt_builder, similar_names
from materializer.core.model import limits
from materializer.core.model.receipts import event_id
from materializer.store import keys
from tests.support.calls import calls_of
from tests.support.events import all_bytes, forget, write
from tests.support.processes import COMMAND, environment
from tests.support.regions import await_beats, converge
from tests.support.services import wait_for

pytestmark = pytest.mark.filterwarnings("error::materializer.ForgetWarning")

MINUTE = timedelta(minutes=1)


def complete(memories, receipt, **options):
    followed = memories.receipt(receipt.receipt_id, wait=MINUTE, **options)
    assert (followed.status, followed.outstanding) == ("complete", ())
    return followed


def test_a_receipt_lists_the_closure_in_every_scope_and_outlives_collection(serving, memories):
    root = memories.write("w", "root of Ann", "secret of Ann", scope="session")
    summary = memories.write("x", "summary", "about Ann", sources=[root], scope="episodic")
    memories.write("x", "summary", "more about Ann")
    memories.write("y", "profile", "Ann again", sources=[summary], scope="semantic")
    memories.write("w", "unrelated", "text")
    preview = memories.preview_forget("w", "root of Ann")
    assert (preview.memories, memories.get("y", "profile").state) == (1, "current")

    first = memories.forget("w", "root of Ann", ticket="DSR-7", operation_id="request")
    assert (first.status, first.ticket, first.root.names[2], first.derived) == (
        "partial",
        "DSR-7",
        "root of Ann",
        preview.derived,
    )
    assert f"{serving.name} has not confirmed" in first.outstanding
    assert {each.names[2]: (each.versions, each.scope) for each in first.derived} == {
        "summary": (((1, 1), (1, 2)), "episodic"),
        "profile": (((1, 1),), "semantic"),
    }
    assert memories.get("y", "profile").state == "tainted"

    complete(memories, first)
    converge(serving)
    last = memories.forget("w", "root of Ann", operation_id="request")
    assert (last.receipt_id, last.status, last.root.names, last.tombstone_expires_at) == (
        first.receipt_id,
        "complete",
        (),
        None,
    )
    assert last.derived == tuple(replace(each, names=()) for each in first.derived)
    assert last.root.memory_id == memory_id(memories.tenant, "w", "root of Ann")
    assert [(each.replica, each.is_confirmed) for each in last.members] == [(serving.name, True)]
    assert all(any(word in each for each in last.not_covered) for word in ("Kafka", "RDB", "snapshots"))
    assert complete(memories, first, with_names=True).derived == first.derived
    assert b"Ann" not in all_bytes(serving.url, without=[keys.AUDIT])

    for client, receipt_id in ((memories.for_tenant("other"), first.receipt_id), (memories, "0" * 32)):
        with pytest.raises(Unavailable, match="no forget"):
            client.receipt(receipt_id)
    with pytest.raises(BadArgument):
        memories.receipt("*")
    assert "forgotten before" in memories.forget("w", "root of Ann").not_covered[-1]


def test_no_page_size_truncates_a_receipt(serving, memories):
    count, tenant = 2 * limits.PAGE + 500, memories.tenant
    memories.write("w", "0", "root")
    serving.publish(
        [write(str(n), 1, cites=[(str(n // 2000 * (n - 1)), 1)], tenant=tenant) for n in range(1, count + 1)]
    )
    wait_for(lambda: memories.preview_forget("w", "0").derived_count == count, "the derived memories")
    receipt = memories.forget("w", "0")
    assert receipt.derived_count == len(complete(memories, receipt).derived) == count


@pytest.mark.parametrize("kind", ["workflow", "tenant"])
@pytest.mark.parametrize("retire", [True, False])
def test_a_workflow_or_tenant_is_retired_or_erased(memories, kind, retire):
    held = [memories.write("w", key, "secret") for key in "abc"]
    memories.write("w", "d", "inside", sources=held)
    memories.write("w2", "summary", "outside", sources=held[:1])
    neighbour = memories.for_tenant(memories.tenant + "2")
    neighbour.write("w", "a", "kept")
    preview = memories.preview_forget(*["w"][: kind == "workflow"])
    receipt = (
        memories.forget_workflow("w", retire=retire)
        if kind == "workflow"
        else memories.forget_tenant(retire=retire)
    )
    assert {memories.get("w", key).state for key in "abcd"} == {"forgotten"}
    assert memories.get("w2", "summary").state == ("tainted" if kind == "workflow" else "forgotten")
    receipt = complete(memories, receipt)
    assert (preview.memories, preview.derived_count) == ((4, 1) if kind == "workflow" else (5, 0))
    assert (receipt.root.kind, receipt.derived_count) == (kind, preview.derived_count)
    assert len(receipt.forgotten) == (1 if retire else preview.memories)
    assert neighbour.get("w", "a").content == "kept"
    verify_forget(receipt, [Artifact(each) for each in held], MINUTE)
    if retire:
        with pytest.raises(Forgotten):
            memories.write("w", "new", "text")
    else:
        memories.write("w", "new", "text")
        memories.write("w", "a", "back again", recreate=True)
        assert [read.content for read in memories.list("w")] == ["back again", "text"]


def test_a_receipt_is_partial_until_every_member_confirms_and_has_what_was_derived_meanwhile(both):
    with both.a.client() as at_a, both.b.client() as at_b:
        both.cut()
        at_b.write("w", "derived at b", "text", sources=[at_b.get("w", "secret")])
        receipt = at_a.forget("w", "secret")
        wait_for(lambda: at_a.receipt(receipt.receipt_id).members[0].is_confirmed, "a's own confirmation")
        code, shown = both.a.cli_json("receipt", receipt.receipt_id, "--wait", "2s")
        assert (code, shown["status"], shown["derived_count"]) == (1, "partial", 0)
        assert shown["outstanding"][0] == f"{both.b.name} has not confirmed"
        both.heal()
        for client in (at_a, at_b):
            wait_for(lambda c=client: c.get("w", "derived at b").state == "tainted", "the taint")
            done = complete(client, receipt)
            assert [each.memory_id for each in done.derived] == [memory_id("t", "w", "derived at b")]
            assert [each.replica for each in done.members] == [both.a.name, both.b.name]
        assert complete(at_a, receipt) == complete(at_b, receipt)


def test_a_members_return_completes_an_erasure_that_could_not_see_its_writes(both, monkeypatch):
    monkeypatch.setattr(forgets, "_PEERS_S", 1.0)
    with both.a.client() as at_a, both.b.client() as at_b:
        both.cut()
        at_b.write("w", "only at b", "text")
        first = at_a.forget_tenant(retire=False)
        monkeypatch.undo()
        assert "Once it is back" in first.outstanding[-1]
        at_a.write("w", "later", "text")
        both.heal()
        assert complete(at_a, first) == complete(at_b, first)
        assert [read.memory_key for read in at_b.list()] == ["later"]
        at_b.write("w", "just written at b", "text", wait=False)
        assert len(complete(at_a, at_a.forget_tenant(retire=False)).forgotten) == 2
        assert at_b.list().items == ()


def test_a_receipt_names_a_member_that_was_evicted_instead_of_confirming(replica):
    replica.members.append("silent")
    replica.start()
    replica.waive("silent")
    replica.await_read("k", "missing")
    with replica.client() as memories:
        memories.write("w", "k", "text")
        receipt = memories.forget("w", "k")
        assert replica.cli("members", "evict", "silent", "--reason", "gone").returncode == 0
        assert "silent was evicted" in " ".join(complete(memories, receipt).not_covered)


def test_a_registered_consumer_holds_receipts_and_collection_until_it_acknowledges(replica):
    replica.start()
    replica.await_read("k", "missing")
    with replica.client() as memories, Feed(replica.url) as feed:
        cursor = feed.register("index")
        memories.write("w", "summary", "text", sources=[root := memories.write("w", "k", "secret")])
        changes = feed.read(cursor)
        assert {each.names[2]: each.revision for each in changes.items} == {"k": 1, "summary": 1}
        assert changes.items[0].content_hash == root.content_hash
        feed.acknowledge("index", changes.cursor)

        receipt = memories.forget("w", "k")
        await_beats(replica, 6)
        assert (memories.receipt(receipt.receipt_id).status, replica.totals().gauges["tombstones"]) == (
            "partial",
            1,
        )
        assert "feed consumer index" in replica.cli("gc", "explain").stdout
        assert feed.register("index") == changes.cursor
        changes = feed.read(changes.cursor)
        assert {each.memory_id: each.state for each in changes.items} == {
            memory_id("t", "w", "k"): "forgotten",
            memory_id("t", "w", "summary"): "tainted",
        }
        feed.acknowledge("index", changes.cursor)
        complete(memories, receipt)

        receipt = memories.forget("w", "summary")
        assert replica.cli("feed", "unregister", "index", "--reason", "retired").returncode == 0
        complete(memories, receipt)
        assert "unregistered feed consumer index" in replica.cli("actions").stdout


def test_the_feed_has_every_change_once_and_says_when_it_cannot(store, monkeypatch):
    feed, own = Feed(store.url), Feed(store.url, tenant="other")
    start = cursor = feed.head()
    store.feed([write(str(n), 1) for n in range(100)] + [write("k", 1, tenant="other")], batch=7)
    seen = []
    while (changes := feed.read(cursor, limit=10)).items:
        seen, cursor = seen + [each.names[2] for each in changes.items], changes.cursor
    assert (sorted(seen), cursor) == (sorted([*map(str, range(100)), "k"]), feed.head())
    assert [each.names for each in own.read(start).items] == [("other", "w", "k")]

    store.feed([forget(None)])
    assert [each.state for each in feed.read(cursor).items] == ["forgotten"] * 100
    monkeypatch.setattr(limits, "FEED_CHANGES", 50)
    store.feed([write("k", 2, tenant="other")])
    of_another_past = feed.head().split("-")[0] + "-" + "0" * 16
    for lost in (start, cursor, of_another_past):
        with pytest.raises(FeedExpired):
            feed.read(lost)


def version(key):
    return Version("t", "w", str(key), 1, 1)


def receipt_for(derived, expires_at=None):
    root = Root(memory_id("t", "w", "0"), "memory", through_generation=1)
    listed = tuple(Derived(memory_id("t", "w", str(key)), ((1, 1),)) for key in derived)
    return Receipt("foreign", "partial", root, (root,), len(listed), listed, tombstone_expires_at=expires_at)


def test_verify_forget_finds_what_a_receipt_misses_and_a_tombstone_that_ends_too_soon():
    known = [Artifact(version(1), [version(0)], 5000), Artifact(version(2), [version(1), version(2)], 9000)]
    known += [
        Artifact(version("unrelated"), [version("other")]),
        Artifact(version("new"), [replace(version(0), generation=2)]),
    ]
    lag = timedelta(seconds=1)
    verify_forget(receipt_for([1, 2]), known, lag)
    verify_forget(receipt_for([1, 2], expires_at=10_000), iter(known), lag)
    with pytest.raises(TombstoneShadowError) as raised:
        verify_forget(receipt_for([1]), known, lag)
    assert raised.value.missing == [version(2)]
    for expires_at, artifacts in ((9999, known), (2**62, [Artifact(version(1), [version(0)])])):
        with pytest.raises(TombstoneExpiryError):
            verify_forget(receipt_for([1, 2], expires_at), artifacts, lag)


def test_verify_forget_takes_linear_time():
    def calls(count):
        chain = [Artifact(version(n), [version(n - 1), version(n // 2)]) for n in range(count, 0, -1)]
        receipt, made = receipt_for(range(1, count + 1)), []
        sys.setprofile(lambda *_: made.append(None))
        try:
            verify_forget(receipt, chain, MINUTE)
        finally:
            sys.setprofile(None)
        return len(made)

    assert calls(4000) < 4.2 * calls(1000)


def test_a_receipt_keeps_what_it_reached_through_a_memory_that_is_collected_first(replica):
    replica.start()
    replica.await_read("root", "missing")
    with replica.client() as memories, Feed(replica.url) as feed:
        root = memories.write("w", "root", "text")
        memories.write("w", "last", "text", sources=[memories.write("w", "middle", "text", sources=[root])])
        feed.register("slow")
        first = memories.forget("w", "middle")
        follows = wait_for(
            lambda: [each.follows for each in replica.totals().rounds if each.follows], "a round"
        )
        await_beats(replica, 1)
        feed.acknowledge("slow", feed.head())
        wait_for(
            lambda: replica.totals().clearing.done.get(replica.name, 0) >= follows[0][replica.name],
            "clearing",
        )
        second = memories.forget("w", "root")
        complete(memories, first)
        wait_for(lambda: replica.totals().gauges["tombstones"] == 1, "the first to be collected")
        feed.unregister("slow", reason="done")
        assert (second.derived_count, complete(memories, second).derived_count) == (2, 2)


def test_erasing_memories_that_cite_each_other_stores_none_as_derived(serving, memories):
    count = 3 * limits.COLLECTION_STEP
    serving.publish(
        [write(str(n), 1, cites=[(str(n - 1), 1)][:n], tenant=memories.tenant) for n in range(count)]
    )
    wait_for(lambda: memories.get("w", str(count - 1)).state == "current", "the chain")
    receipt = complete(memories, memories.forget_workflow("w", retire=False))
    assert (len(receipt.forgotten), receipt.derived_count) == (count, 0)
    assert not serving.connection.call("EXISTS", keys.receipt(receipt.receipt_id, "derived"))


def test_a_receipt_says_when_the_name_was_unknown_or_is_in_use_again(both):
    with both.a.client() as at_a, both.b.client() as at_b:
        both.cut()
        at_b.forget("w", "secret")
        at_b.write("w", "secret", "written before the request", recreate=True)
        receipt = at_a.forget("w", "secret")
        with pytest.warns(ForgetWarning):
            slip, wide_slip = at_a.forget("w", "secrte"), at_a.forget_workflow("v", retire=True)
        both.heal()
        assert "used again" in complete(at_a, receipt).not_covered[-1]
        assert "spelling" in complete(at_a, slip).not_covered[-1]
        assert complete(at_a, wide_slip).matched is False
        wait_for(lambda: at_b.get("v", "k").state == "forgotten", "the forgets to reach b")
        assert [at_b.receipt(each.receipt_id).matched for each in (slip, wide_slip)] == [False, False]
        assert "holds nothing" in both.a.cli("forget", "t", "ww", "--yes").stderr


@pytest.mark.parametrize("retire", [True, False])
@pytest.mark.parametrize("is_held", [True, False])
def test_forgetting_a_workflow_warns_of_those_below_it(serving, memories, retire, is_held):
    for workflow in ["users.ada.facts", "users.ada/chat", "users.adam", *["users.ada"][:is_held]]:
        memories.write(workflow, "k", "text")
    preview = memories.preview_forget("users.ada")
    with pytest.warns(ForgetWarning, match="workflows below") as caught:
        receipt = memories.forget_workflow("users.ada", retire=retire)
    [warned] = [each.message for each in caught]
    assert warned.workflows_below == preview.workflows_below == ("users.ada.facts", "users.ada/chat")
    assert (
        warned.near_misses == preview.near_misses == (() if is_held else ((memories.tenant, "users.adam"),))
    )
    assert (caught[0].filename, "matched nothing" in str(warned)) == (__file__, not is_held)
    done = complete(memories, receipt)
    assert receipt.matched is done.matched is is_held
    stored = serving.connection.call("HGETALL", keys.receipt(receipt.receipt_id, "facts"))
    assert "users" not in f"{warned!r} {done} {stored}"


@pytest.mark.parametrize("retire", [True, False])
@pytest.mark.parametrize("slip", [("support", "adress"), ("support", "Address "), ("suport", "address")])
def test_a_misspelt_memory_matches_nothing_however_often_it_is_forgotten(memories, slip, retire):
    memories.write("support", "address", "text")
    memories.write("support", "phone", "text")
    for _ in range(2):
        with pytest.warns(ForgetWarning, match="matched nothing") as caught:
            assert memories.forget(*slip, retire=retire).matched is False
        assert caught[0].message.near_misses == ((memories.tenant, "support", "address"),)
    assert [memories.forget("support", "address", retire=retire).matched for _ in range(2)] == [True, False]


def test_a_forget_that_reaches_only_derived_memories_has_matched(serving, memories):
    serving.publish([write("summary", 1, cites=[("never written", 1)], tenant=memories.tenant)])
    wait_for(lambda: memories.get("w", "summary").state == "unproven", "the summary")
    assert memories.forget("w", "never written").matched is True


@pytest.mark.parametrize("retire", [True, False])
def test_only_the_command_line_shows_the_tenant_that_was_meant(serving, memories, retire):
    memories.write("w", "k", "text")
    slip = memories.tenant.replace("tenant", "tennant")
    with pytest.warns(ForgetWarning, match="matched nothing") as caught:
        receipt = asyncio.run(AsyncMemories(memories.for_tenant(slip)).forget_tenant(retire=retire))
    assert (receipt.matched, caught[0].message.near_misses) == (False, ())
    result = serving.cli("forget", slip, "--yes", "--retire" if retire else "--erase")
    assert (f"  {memories.tenant!r}\n" in result.stderr, "matched     nothing" in result.stdout) == (
        True,
        True,
    )
    assert serving.cli_json("receipt", receipt.receipt_id)[1]["matched"] is False
    assert memories.forget_tenant(retire=retire).matched is True


def test_the_command_warns_before_it_asks(serving, memories):
    for workflow in ("users.ada.facts", "users.adam"):
        memories.write(workflow, "k", "text")
    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", buffering=0) as typed, open(terminal, "rb") as stdin:  # noqa: PTH123
        typed.write(b"n\n")
        shown = subprocess.run(
            [*COMMAND, "forget", memories.tenant, "users.ada"],
            stdin=stdin,
            capture_output=True,
            text=True,
            timeout=120,
            env=environment(MATERIALIZER_REDIS=serving.url, MATERIALIZER_KAFKA=serving.kafka.address),
        ).stderr
    places = [shown.index(each) for each in ("holds nothing", "'users.adam'", "'users.ada.facts'", "[y/N]")]
    assert (places, memories.get("users.ada", "k").state) == (sorted(places), "missing")


def test_a_warning_that_is_made_an_error_comes_after_the_forget(memories):
    with warnings.catch_warnings(action="error"), pytest.raises(ForgetWarning) as raised:
        memories.forget("w", "k")
    assert memories.receipt(raised.value.receipt_id).matched is False


def test_a_missing_name_never_widens_a_forget(memories):
    memories.write("w", "k", "text")
    for name in (None, ""):
        with pytest.raises((BadArgument, BadRecord)):
            memories.forget("w", name)
        with pytest.raises((BadArgument, BadRecord)):
            memories.forget_workflow(name, retire=True)
    with pytest.raises(BadArgument, match="retire"):
        memories.forget_workflow("w", retire="false")
    assert memories.get("w", "k").state == "current"


def test_looking_for_similar_names_takes_a_bounded_number_of_calls(store, monkeypatch):
    monkeypatch.setattr(similar_names, "_PAGE", 2)
    monkeypatch.setattr(similar_names, "_TENANTS", 20)
    counts = []
    for size in (200, 1000):
        store.feed([write("k", 1, workflow=f"users.{n:04}.facts") for n in range(size)])
        store.feed([write("k", 1, tenant=f"tenant {n}") for n in range(size)])
        with monkeypatch.context() as patch:
            calls = calls_of(patch, store.connection, "call")
            near = similar_names.near_misses(store.connection, ("t", "users.0150.fatcs"), across_tenants=True)
            tenants = similar_names.near_misses(store.connection, ("Tenant 77",), across_tenants=True)
            below = similar_names.workflows_below(store.connection, "t", "users")
        assert (near[0], tenants[0], len(below)) == (("t", "users.0150.facts"), ("tenant 77",), 20)
        counts.append(len(calls))
    assert 0 < counts[1] < counts[0] + 20 < 200


def test_a_retired_workflow_is_not_offered_while_it_waits_to_be_swept(store, tiny_steps):
    store.feed([write(str(n), 1, workflow=workflow) for n in range(20) for workflow in ("a.b", "a.c")])
    store.take(forget(None, workflow="a.b"))
    assert similar_names.workflows_below(store.connection, "t", "a") == ("a.c",)


def test_a_retirement_while_reads_are_off_does_not_claim_to_know_what_matched(replica):
    replica.start()
    wait_for(lambda: replica.connection.call("EXISTS", keys.SETUP), "the worker to start")
    replica.stop()
    replica.await_read("k", "unavailable")
    with replica.client(timeout=timedelta(milliseconds=100)) as memories:
        assert memories.forget_workflow("w", retire=True).matched is None


def test_a_forget_that_overtakes_the_write_has_matched_if_its_requester_held_the_memory(store):
    for key, was_held in (("a", True), ("b", False)):
        request = {"operation_id": f"receipt:{key * 32}", "event_id": event_id(key * 32, was_held)}
        store.feed([forget(key, generation=1) | request])
        assert receipt_builder.assemble(store.connection, key * 32).matched is was_held
