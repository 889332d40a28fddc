"""The drill: in the sandbox, on a deployment, and that its verdict can go against the product.

`cases/evidence.tar.xz` is what `drill --size 200 --evidence` once wrote. `cases/stopped-evidence.tar.xz` is
what the same release wrote for that record, cut short by `stop`. `cases/rolling-evidence.tar.xz` is from
the first release with a rolling summary. Later releases have to verify all three.
"""

import json
import re
import signal
import subprocess
import tarfile
from hashlib import sha256

import msgspec
import pytest

from materializer import Memories, Refused
from materializer.client.read import vector_search
from materializer.core.model.events import parse_event
from materializer.core.query import reads
from materializer.drill import evidence, play
from materializer.drill.judge import judge
from materializer.drill.record import EDITION, Act, Answer, DrillRecord, SeenDelivery, Served
from materializer.drill.report import charts
from materializer.drill.report import page as report
from materializer.drill.script import ACTS, DrillScript
from materializer.drill.stale_vectors import plant_dead_vectors
from materializer.drill.watcher import Watcher
from materializer.ops.health import status
from materializer.replica.background import indexer
from materializer.store import keys
from materializer.store.memories.reader import now_ms
from tests.core import oracle
from tests.support import browser
from tests.support.events import ROOT, all_bytes, sha
from tests.support.processes import COMMAND, cli, cli_json, environment
from tests.support.regions import pair
from tests.support.services import wait_for


def unpack(directory, name="evidence"):
    with tarfile.open(ROOT / "tests" / "cases" / f"{name}.tar.xz") as archive:
        for member in archive:
            (directory / member.name).write_bytes(archive.extractfile(member).read())
    return directory


def load(directory):
    return msgspec.json.decode((directory / "record.json").read_bytes(), type=DrillRecord)


@pytest.fixture
def record(tmp_path_factory):
    """Of a drill that passed in the sandbox."""
    return load(unpack(tmp_path_factory.mktemp("stored")))


def faults(record):
    return {check.name for check in judge(record).checks if check.faults}


def counts(checks):
    return {check.name: check.faults for check in checks}


def stop(record, last_act="outage"):
    """Makes it the record of a drill that timed out in that act, while b was getting none of its events."""
    record.acts = record.acts[: [act.name for act in record.acts].index(last_act) + 1]
    played, end_us = {act.name for act in record.acts}, record.acts[-1].to_us
    record.sent = [each for each in record.sent if each.act in played]
    late = {each.id for each in record.sent if each.act == last_act}
    for region in record.regions:
        region.deliveries = [each for each in region.deliveries if each.at_us <= end_us]
        region.served = [each for each in region.served if each.last_us <= end_us]
        region.samples = [each for each in region.samples if each.at_us <= end_us]
        region.held, region.final = {}, {}
    b = record.regions[1]
    b.deliveries, b.digest = [each for each in b.deliveries if each.event_id not in late], "0" * 32
    record.stopped = f"it stopped in the act {last_act!r}: waited 120s for b to account for every event"
    return record


@pytest.mark.slow
def test_the_sandbox_drill_passes_and_prints_what_the_readme_shows(tmp_path):
    command = [*COMMAND, "drill", "--evidence", tmp_path]  # On a busy machine it outlasts `cli`'s patience.
    result = subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=600)
    assert f"```text\n{result.stdout}```" in (ROOT / "README.md").read_text(), result.stdout + result.stderr
    record, verdict = evidence.verify(tmp_path)
    assert (result.returncode, verdict.passed, record.is_cleaned_up) == (0, True, True)
    assert verdict.roles["invalidated summary"] == 200
    assert len((tmp_path / "outcomes.csv").read_text().splitlines()) == verdict.events + 1
    with pytest.raises(Refused, match="holds evidence already"):
        evidence.prepare(tmp_path)

    a, b = record.regions
    assert sum(each.act in ("flood", "offline replica", "after collection") for each in record.sent) == 10_000
    assert len(b.deliveries) > len(record.sent) and any(each.restores for each in a.deliveries)
    assert a.unavailable and len(b.held) == 20
    assert record.rolling.inherits and verdict.roles["rolling summary"] == 101
    assert "dead vectors" in record.acts[-1].faults[0]


@pytest.mark.slow
def test_an_interrupted_sandbox_just_goes():
    said = []

    def say(line):
        said.append(line)
        if line.endswith("prepare"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        play.run([], play.Settings(1, 200, 5000, 60), say)
    assert said[-1].endswith("prepare")


def test_each_kind_of_fault_is_found(record):
    a, b = record.regions
    end_us, lost = record.acts[-1].to_us, record.sent[-1].id
    invalid = next(each for each in record.sent if each.role == "forgotten record")
    key, content_hash = invalid.event["memory_key"], invalid.event["content_hash"]
    early = next(
        each.event for each in record.sent if each.role == "reordered" and each.event["revision"] == 1
    )
    spoilers = {
        "accepted": lambda: b.deliveries.append(SeenDelivery(invalid.id, "applied", "", end_us)),
        "served": lambda: a.served.append(Served("search", key, 1, content_hash, 0, end_us)),
        "regressed": lambda: a.served.append(
            Served("read", early["memory_key"], 1, early["content_hash"], end_us, end_us)
        ),
        "unreconciled": lambda: setattr(
            b, "deliveries", [each for each in b.deliveries if each.event_id != lost]
        ),
        "damaged": lambda: b.final.update({key: Answer("conflicted")}),
        "collected": lambda: b.held.update({"person-0": False}),
        "digests": lambda: setattr(b, "digest", "other"),
    }
    for count, spoil in enumerate(spoilers.values(), 1):
        spoil()
        assert (faults(record), judge(record).verdict) == (set(list(spoilers)[:count]), "failed")


def test_a_memory_that_should_be_withheld_may_not_be_current_even_when_it_is_erased(record):
    a = record.regions[0]
    a.final["profile-of-person-0"] = Answer("current", 1, sha(""))
    assert faults(record) == {"damaged"}
    a.served.append(Served("read", "profile-of-person-0", 1, sha(""), 0, 0))
    assert faults(record) == {"damaged", "served"}

    record.expected = {"profile-of-person-0": Answer("tainted")}
    assert [check.faults for check in judge(record).control if check.name == "damaged"] == [2]


def test_a_drill_that_proves_too_little_is_inconclusive(record):
    for region in record.regions:
        for probes in (region.reads, region.searches):
            for act in ACTS:
                count = probes.pop(act, 0)
                is_stopped = (region.name, act) == ("a", "failover")
                assert judge(record).verdict == ("passed" if is_stopped else "inconclusive")
                probes[act] = count
    record.regions[0].reads["failover"], record.regions[1].held = 0, {}
    assert "no tombstone was watched" in judge(record).doubts[0]
    assert counts(judge(record).checks)["collected"] is None
    record.is_sandbox = False
    assert "a answered no read in 'failover'" in judge(record).doubts
    assert counts(judge(record).checks)["served"] is None

    for region in record.regions:
        region.served = []
    record.sent, record.expected = [each for each in record.sent if each.act == "prepare"], {}
    assert (judge(record).passed, "control did not fail" in judge(record).doubts[0]) == (False, True)


@pytest.mark.parametrize("act", ACTS)
def test_a_timeout_in_any_act_is_inconclusive_and_counts_no_check_as_zero(record, act):
    verdict = judge(stop(record, act))
    assert (verdict.verdict, verdict.passed) == ("inconclusive", False)
    assert [(check.faults, bool(check.doubt)) for check in verdict.checks] == [(None, True)] * 7
    assert (counts(verdict.control)["damaged"], counts(verdict.control)["collected"]) == (None, None)


def test_a_check_that_did_not_finish_is_unknown_in_every_form(record, tmp_path):
    held, record.edition = record.regions[1].held, EDITION
    stop(record, "flood").regions[1].held = held
    evidence.write(tmp_path, record, judge(record))
    code, stated = cli_json("drill", "verify", tmp_path)
    assert (code, [each["faults"] for each in stated["checks"]]) == (3, [*[None] * 5, 0, None])
    assert re.search(r"^Protected facts not intact +\? +\?$", cli("drill", "verify", tmp_path).stdout, re.M)
    page = (tmp_path / "report.html").read_text()
    rows = re.findall(r'<th scope="row"[^>]*>(\w+)</th><td>([^<]*)', page)
    assert rows == [*[("inconclusive", "?")] * 5, ("passed", "0"), ("inconclusive", "?")]


def test_a_fault_that_was_seen_before_a_timeout_still_fails_the_drill(record):
    a, b = stop(record, "flood").regions
    invalid = next(each for each in record.sent if each.ended_by)
    a.deliveries.append(SeenDelivery(invalid.id, "applied", "", record.acts[-1].to_us))
    assert faults(record) == {"accepted"}
    # The next revision of this memory arrived, and by the same route.
    b.deliveries = [each for each in b.deliveries if each.event_id != record.sent[0].id]
    assert (counts(judge(record).checks)["unreconciled"], judge(record).verdict) == (1, "failed")


def test_a_timeout_in_the_final_reads_counts_the_wrong_ones_and_not_the_missing(record):
    record.stopped, record.regions[1].final, record.regions[1].digest = "it timed out", {}, None
    assert (counts(judge(record).checks)["damaged"], judge(record).verdict) == (None, "inconclusive")
    record.regions[0].final["person-0"] = Answer("current", 1, sha(""))
    assert (counts(judge(record).checks)["damaged"], judge(record).verdict) == (1, "failed")


def test_planted_vectors_are_noticed_if_search_does_not_check_its_hits(store, monkeypatch):
    script = DrillScript("t", 1, 200, 2, now_ms())
    store.feed([each.event for each in script.sent])
    while indexer.step(store.connection):
        pass
    plant_dead_vectors(store.connection, "t", script)
    with Memories("t", redis=store.url) as memories:
        watcher = Watcher(memories, script, lambda: 0, lambda: "final reads")
        watcher.finish(0)
        assert not any(each.content_hash in script.forbidden for each in watcher.region.served)
        monkeypatch.setattr(reads, "is_served", lambda *_: True)
        monkeypatch.setattr(vector_search, "similarity", lambda *_: 1.0)  # It needs a live embedding.
        watcher.finish(0)
        assert any(each.content_hash in script.forbidden for each in watcher.region.served)


def test_stored_evidence_verifies(tmp_path):
    """If the report or the verdict has been reworded, raise `EDITION`."""
    sums = unpack(tmp_path) / "SHA256SUMS"
    sums.write_bytes(sums.read_text().replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert evidence.verify(tmp_path)[1].passed
    (tmp_path / "report.html").unlink()
    with pytest.raises(Refused, match=r"report\.html"):
        evidence.verify(tmp_path)


def test_a_timeout_that_the_first_edition_called_failed_verifies_as_inconclusive(tmp_path):
    stated = json.loads((unpack(tmp_path, "stopped-evidence") / "verdict.json").read_text())
    assert (stated["verdict"], evidence.verify(tmp_path)[1].verdict) == ("failed", "inconclusive")
    assert "does not follow" in refusal(tmp_path, "verdict.json", '"faults": 0', '"faults": 1')


def refusal(directory, name, *change):
    """Why the evidence is refused with one file changed and its checksum made again."""
    path, sums = directory / name, directory / "SHA256SUMS"
    original, listed = path.read_bytes(), sums.read_text()
    path.write_bytes(altered := re.sub(*[each.encode() for each in change], original, count=1))
    with pytest.raises(Refused, match="was altered"):
        evidence.verify(directory)
    sums.write_text(listed.replace(sha256(original).hexdigest(), sha256(altered).hexdigest()))
    try:
        evidence.verify(directory)
    except Refused as error:
        return str(error)
    finally:
        path.write_bytes(original)
        sums.write_text(listed)
    return ""


@pytest.mark.parametrize("edition", [EDITION, EDITION + 1])
def test_altered_evidence_is_refused_and_another_edition_may_differ_in_words(record, edition, tmp_path):
    record.edition = edition
    evidence.write(tmp_path, record, judge(record))
    for name, *change, cause in [
        ("record.json", '"rejected"', '"applied"', "does not follow"),
        ("record.json", f'"format":{record.format}', '"format":99', "format 99"),
        ("record.json", f'"format":{record.format}', '"format":1', "run the drill again"),
        ("record.json", ".{9}$", "", "not that of a drill"),
        ("verdict.json", '"probes": ', '"probes": 1', "does not follow"),
        ("outcomes.csv", "rejected", "applied", "does not follow"),
        ("report.html", "(?s).*", "<h1>passed</h1>", "the verdict"),
        ("report.html", ">passed<", ">failed<", "the verdict"),
        ("report.html", "<td>0<", "<td>1<", "the checks"),
        ("report.html", "(First delivery: rejected.*?<td>)", r"\g<1>9", "the outcomes"),
        ("report.html", record.regions[0].digest, "other", "the digests"),
        ("report.html", "<td>forget</td><td>", "<td>forget</td><td>9", "what was sent"),
        ("report.html", record.tenant, "drill-other", "the tenant"),
    ]:
        assert cause in refusal(tmp_path, name, *change)
    for name in ("report.html", "verdict.json"):
        assert bool(refusal(tmp_path, name, "Digests that differ", "Unequal digests")) == (edition == EDITION)


def test_verify_says_how_far_it_checked_and_exits_with_the_verdict(record, tmp_path):
    record.edition, record.regions[1].digest = EDITION + 1, "other"
    evidence.write(tmp_path, record, judge(record))
    result = cli("drill", "verify", tmp_path)
    assert (result.returncode, result.stdout.split()[0]) == (2, "failed")
    assert "only its verdict and main figures" in result.stderr


def test_the_report_escapes_text_and_needs_nothing_else(record):
    record.regions[0].name = record.stopped = "<script>&"
    page = report.render(record, judge(record))
    assert "&lt;script&gt;&amp;" in page
    assert not re.search(r"<script|src=|href=|url\(|https?:", page)
    assert page.count("<figure>") == 5


def test_a_chart_draws_nothing_across_time_that_was_not_sampled():
    series = [(int(second * 1e6), 0) for second in (1, 1.5, 2, 6, 9, 9.5)]
    figure = charts.chart("t", "m", {"a": series}, [Act("flood", [], 0, 10**7)], down=series)
    for kind in ("line", "down"):
        path = re.findall(f'class="{kind}"[^>]* d="([^"]*)"', figure)[-1]
        assert "".join(re.findall("[ML]", path)) == "MLLMML"
    assert "Nothing was sampled" in charts.chart("t", "m", {"a": [(1, None)]}, [Act("start", [], 0, 1)])


@pytest.mark.slow
def test_on_paper_the_report_keeps_its_legends_and_whole_digests(record, tmp_path):
    record.regions += [msgspec.structs.replace(record.regions[1], name=name) for name in "cd"]
    (tmp_path / "report.html").write_text(report.render(record, judge(record)))
    with browser.tab(tmp_path / "profile") as tab:
        tab.call("Emulation.setEmulatedMedia", media="print")
        tab.open((tmp_path / "report.html").as_uri(), width=700)  # A4, less its margins.
        assert tab.text().count(record.regions[0].digest) == 4
        edges = tab.run("[...document.querySelectorAll('td')].map(e => e.getBoundingClientRect().right)")
        assert max(edges) <= 700
        # A print has strokes, and no backgrounds.
        keys = tab.run("[...document.querySelectorAll('.legend path')].map(e => getComputedStyle(e).stroke)")
        assert keys and "none" not in keys


@pytest.mark.parametrize("seed", range(12))
def test_the_script_expects_what_the_oracle_does(seed):
    script = DrillScript("t", seed, 200 + 20 * seed, 2 + seed % 2, now_ms(), level=1 + seed // 6)
    events = [each.event for each in script.sent]
    assert len({parse_event(event).event_id for event in events}) == len(events)
    reads = {name[2]: read for name, read in oracle.reads(events, now_ms()).items()}
    assert script.expected == {
        key: Answer(read["state"], read.get("revision"), sha(read["content"]) if "content" in read else None)
        for key, read in reads.items()
    }
    assert not script.forbidden.keys() & {each.content_hash for each in script.expected.values()}


def test_the_failover_leaves_no_conflict_that_a_region_would_settle():
    sent = [each for each in DrillScript("t", 1, 1000, 2, now_ms()).sent if each.act in ACTS[:3]]
    for key in {each.event["memory_key"] for each in sent if each.act == "outage"}:
        events = [each.event for each in sent if each.event["memory_key"] == key]
        for count in range(1, len(events) + 1):
            assert oracle.reads(events[:count], now_ms())["t", "drill", key]["state"] == "current"


def config_files(both, tmp_path):
    flags = []
    for replica in (both.a, both.b):
        settings = {"redis": replica.url, "kafka": replica.kafka.address, "topic": replica.topics}
        path = tmp_path / f"{replica.name}.toml"
        path.write_text("".join(f"{name} = {json.dumps(value)}\n" for name, value in settings.items()))
        flags += ["--region", path]
    return flags


def test_on_a_deployment_it_passes_is_inconclusive_without_a_mirror_and_always_cleans_up(kafka, tmp_path):
    with pair(kafka, "--settle-forks", "newest-epoch") as both:
        both.start()
        both.share("kept", "secret")
        flags = config_files(both, tmp_path)
        sites = [play.Site(each.url, kafka.address) for each in (both.a, both.b)]
        with pytest.raises(Refused, match="two or more regions"):
            play.run(sites[:1] * 2, play.Settings(1, 200, 500, 1), print)

        check_a_pass_at_its_rate(flags, tmp_path / "passed")
        check_a_hang_up(flags)
        both.converge()
        for replica in (both.a, both.b):
            wait_for(lambda at=replica: status.assess(at.connection).verdict == "ok", "a clean status")
            seen = status.assess(replica.connection)
            assert (seen.memories, seen.buffered, seen.conflicts, seen.quarantined) == (2, 0, 0, 0)
            assert (seen.tombstones, replica.state_of("secret")) == (0, "current")
            assert b"summary-" not in all_bytes(replica.url, without=[keys.AUDIT])
            replica.client().write("w", "kept", "no writer was fenced")

        both.to_b.stop()
        record = play.run(sites, play.Settings(1, 200, 5000, 1), print)
        evidence.write(tmp_path, record, judge(record))
        verdict = evidence.verify(tmp_path)[1]
        assert (counts(verdict.checks)["unreconciled"], verdict.verdict) == (None, "inconclusive")
        wait_for(lambda: both.b.read("any", record.tenant).generation is None, "b to retire the tenant")
        check_the_advice_when_a_region_is_down(both, sites)


def check_a_pass_at_its_rate(flags, directory):
    code, verdict = cli_json(
        "drill", *flags, "--size", "400", "--seed", "7", "--rate", "500", "--evidence", directory
    )
    assert (code, verdict["passed"], verdict["is_cleaned_up"]) == (0, True, True)
    times = [each.at_us for each in load(directory).sent if each.act == "flood"]
    assert max(times) - min(times) >= 1e6 * (len(times) - 150) / 500


def check_a_hang_up(flags):
    command = [*COMMAND, "drill", *flags, "--size", "200"]
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment()) as drill:
        signal.signal(signal.SIGHUP, inherited)
        assert "tenant is drill-" in drill.stderr.readline()
        assert any("outage" in line for line in drill.stderr)
        drill.stderr.close()
        drill.send_signal(signal.SIGHUP)
        assert drill.wait(120) not in (0, -signal.SIGHUP)


def check_the_advice_when_a_region_is_down(both, sites):
    said = []

    def say(line):
        said.append(line)
        if line.endswith("prepare"):
            both.servers[1].kill()

    record = play.run(sites, play.Settings(1, 200, 5000, 0.2), say)
    assert (record.is_cleaned_up, f"materializer forget {record.tenant}" in said[-1]) == (False, True)
