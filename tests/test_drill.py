"""The drill: in the sandbox, on a deployment, and that its verdict can go against the product."""

import json
import re
import shutil
from hashlib import sha256

import msgspec
import pytest

from materializer.core.events import parse_event
from materializer.drill import report
from materializer.drill.judge import judge
from materializer.drill.record import Answer, Delivery, Record, Served
from materializer.drill.script import Script
from materializer.store import keys
from materializer.store.reader import now_ms
from tests import oracle
from tests.processes import cli, cli_json
from tests.support import ROOT, all_bytes, sha


@pytest.fixture
def sandbox(tmp_path_factory):
    """The evidence of a drill at its defaults, and what it printed."""
    directory = tmp_path_factory.mktemp("drill") / "evidence"
    result = cli("drill", "--evidence", directory)
    assert result.returncode == 0, result.stdout + result.stderr
    return directory, result.stdout


def load(directory):
    return msgspec.json.decode((directory / "record.json").read_bytes(), type=Record)


def faults(record):
    return {check.name for check in judge(record).checks if check.faults}


def test_the_sandbox_drill_passes_and_leaves_evidence_that_can_go_against_it(sandbox, tmp_path):
    directory, printed = sandbox
    assert f"```text\n{printed}```" in (ROOT / "README.md").read_text()
    code, verdict = cli_json("drill", "verify", directory)
    assert (code, verdict["passed"], verdict["is_cleaned_up"]) == (0, True, True)
    assert verdict["roles"]["invalidated summary"] == 200
    assert len((directory / "outcomes.csv").read_text().splitlines()) == verdict["events"] + 1
    assert "holds evidence already" in cli("drill", "--evidence", directory).stderr

    record = load(directory)
    a, b = record.regions
    assert sum(each.act in ("flood", "offline replica", "after collection") for each in record.sent) == 10_000
    assert len(b.deliveries) > len(record.sent) and any(each.restores for each in a.deliveries)
    assert a.unavailable and b.searches["flood"]
    check_each_fault_is_found(directory)
    check_altered_evidence_is_refused(directory, tmp_path)
    check_the_report(record)


def check_each_fault_is_found(directory):
    record = load(directory)
    a, b = record.regions
    end_us, invalid = (
        record.acts[-1].to_us,
        next(each for each in record.sent if each.role == "invalidated summary"),
    )
    key, lost = (
        next(key for key, each in record.expected.items() if each.state == "current"),
        record.sent[-1].id,
    )
    wrong = Served("search", "any", 1, invalid.event["content_hash"], 0, end_us)
    spoilers = {
        "accepted": lambda: b.deliveries.append(Delivery(invalid.id, "applied", "", end_us)),
        "served": lambda: a.served.append(wrong),
        "regressed": lambda: a.served.append(Served("read", key, 0, "other", end_us, end_us)),
        "unreconciled": lambda: setattr(
            b, "deliveries", [each for each in b.deliveries if each.event_id != lost]
        ),
        "damaged": lambda: b.final.update({key: Answer("conflicted")}),
        "digests": lambda: setattr(b, "digest", "other"),
    }
    for count, spoil in enumerate(spoilers.values(), 1):
        spoil()
        assert (faults(record), judge(record).verdict) == (set(list(spoilers)[:count]), "failed")

    record = load(directory)
    record.regions[0].reads = {}
    assert judge(record).verdict == "inconclusive"
    record = load(directory)
    record.sent, record.expected = [each for each in record.sent if each.act == "prepare"], {}
    assert (judge(record).passed, "control did not fail" in judge(record).doubts[0]) == (False, True)


def check_altered_evidence_is_refused(directory, tmp_path):
    copy = shutil.copytree(directory, tmp_path / "copy")
    sums = (copy / "SHA256SUMS").read_text()
    (copy / "SHA256SUMS").write_bytes(sums.replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert cli("drill", "verify", copy).returncode == 0
    original = (copy / "record.json").read_bytes()
    for altered, cause in [
        (original.replace(b'"rejected"', b'"applied"'), "does not follow"),
        (original.replace(b'"format":1', b'"format":2'), "format 2"),
        (original[:-9], "not that of a drill"),
    ]:
        (copy / "record.json").write_bytes(altered)
        assert "was altered" in cli("drill", "verify", copy).stderr
        (copy / "SHA256SUMS").write_text(
            sums.replace(sha256(original).hexdigest(), sha256(altered).hexdigest())
        )
        refusal = cli("drill", "verify", copy)
        assert (refusal.returncode, cause in refusal.stderr) == (2, True)
    (copy / "report.html").unlink()
    assert "report.html" in cli("drill", "verify", copy).stderr


def check_the_report(record):
    record.regions[0].name = record.stopped = "<script>&"
    page = report.render(record, judge(record))
    assert "&lt;script&gt;&amp;" in page
    assert not re.search(r"<script|src=|href=|url\(|https?:", page)
    assert page.count("<svg") == 5


@pytest.mark.parametrize("seed", range(12))
def test_the_script_expects_what_the_oracle_does(seed):
    script = Script("t", seed, 200 + 20 * seed, 2 + seed % 2, now_ms())
    events = [each.event for each in script.sent]
    assert len({parse_event(event).event_id for event in events}) == len(events)
    reads = {name[2]: read for name, read in oracle.reads(events, now_ms()).items()}
    assert script.expected == {
        key: Answer(read["state"], read.get("revision"), sha(read["content"]) if "content" in read else None)
        for key, read in reads.items()
    }
    assert not script.forbidden.keys() & {each.content_hash for each in script.expected.values()}


def config_files(both, tmp_path):
    flags = []
    for replica in (both.a, both.b):
        settings = {"redis": replica.url, "kafka": replica.kafka.address, "topic": replica.topics}
        path = tmp_path / f"{replica.name}.toml"
        path.write_text("".join(f"{name} = {json.dumps(value)}\n" for name, value in settings.items()))
        flags += ["--region", path]
    return flags


def test_a_drill_of_a_deployment_keeps_to_its_tenant_and_rate_and_cleans_up(both, tmp_path):
    flags = config_files(both, tmp_path)
    assert "two or more regions" in cli("drill", *flags[:2], *flags[:2]).stderr
    code, verdict = cli_json(
        "drill", *flags, "--size", "600", "--seed", "7", "--rate", "300", "--evidence", tmp_path
    )
    assert (code, verdict["passed"], verdict["is_cleaned_up"]) == (0, True, True)
    times = [each.at_us for each in load(tmp_path).sent if each.act == "flood"]
    assert max(times) - min(times) >= 1e6 * (len(times) - 90) / 300
    both.converge()
    for replica in (both.a, both.b):
        status = replica.await_status(verdict="ok", memories=2, buffered=0, conflicts=0, quarantined=0)
        assert (status["tombstones"], replica.state_of("secret")) == (0, "current")
        assert b"summary-" not in all_bytes(replica.url, without=[keys.AUDIT])
        replica.client().write("w", "kept", "no writer was fenced")


def test_a_drill_fails_when_a_mirror_is_down(both, tmp_path):
    both.to_b.stop()
    result = cli(
        "drill", *config_files(both, tmp_path), "--size", "200", "--timeout", "3s", "--evidence", tmp_path
    )
    assert (result.returncode, "materializer forget drill-" in result.stderr) == (2, True)
    assert "unreconciled" in faults(load(tmp_path))
    assert cli("drill", "verify", tmp_path).returncode == 2
