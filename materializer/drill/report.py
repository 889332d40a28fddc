"""The report: one HTML page that needs no script and no network."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files
from itertools import pairwise

from materializer.drill.charts import Series, chart
from materializer.drill.judge import Verdict
from materializer.drill.record import Record, Region


def render(record: Record, verdict: Verdict) -> str:
    style = (files(__package__) / "report.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Failback drill: {verdict.verdict}</title><style>{style}</style></head><body>\n"
        + "\n".join(_body(record, verdict))
        + "\n</body></html>\n"
    )


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def cells(tag: str, row: Sequence[object]) -> str:
        texts = [f"{cell:,}" if type(cell) is int else str(cell) for cell in row]
        return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>"

    body = "".join(cells("td", row) for row in rows)
    return f'<div class="scroll"><table>{cells("th", headings)}{body}</table></div>'


def _body(record: Record, verdict: Verdict) -> Iterator[str]:
    names = [region.name for region in record.regions]
    where = (
        "a sandbox, where the drill also broke the servers"
        if record.is_sandbox
        else "a deployment, through its own mirrors. No server was stopped or restored"
    )
    yield f'<h1>Failback drill: <span class="{verdict.verdict}">{verdict.verdict}</span></h1>'
    yield (
        f"<p>From {escape(record.started_at)}, {verdict.events:,} events went through "
        f"{escape(', '.join(names))}, and {verdict.probes:,} reads and searches probed them. "
        f"It ran in {where}.</p>"
    )
    problems = [
        *verdict.doubts,
        *[f"{check.title}: {each}" for check in verdict.checks for each in check.examples],
    ]
    problems += [
        f"{each.name} has no vector sets, so search was not probed there"
        for each in record.regions
        if not each.can_search
    ]
    if problems:
        yield "<ul>" + "".join(f"<li>{escape(each)}</li>" for each in problems) + "</ul>"

    yield "<h2>Checks</h2>"
    yield "<p>Each must be zero. The control, a last-arrival-wins store given the same events, must fail.</p>"
    pairs = zip(verdict.checks, verdict.control, strict=True)
    yield _table(
        ["Check", "materializer", "Last arrival wins"],
        [(ours.title, ours.faults, other.faults) for ours, other in pairs],
    )

    yield "<h2>Timeline</h2>"
    counts = Counter(each.act for each in record.sent)
    yield _table(
        ["", "Act", "From", "Events", "Done to the servers"],
        [
            (number, act.name, f"{act.from_us / 1e6:.1f}s", counts[act.name], "; ".join(act.faults))
            for number, act in enumerate(record.acts, 1)
        ],
    )
    yield from _charts(record)

    yield "<h2>Regions</h2>"
    outcomes = sorted({name for each in verdict.outcomes.values() for name in each})
    rows: list[Sequence[object]] = [
        [f"First delivery: {name}", *[verdict.outcomes[each].get(name, 0) for each in names]]
        for name in outcomes
    ]
    rows += [
        ["Deliveries, with replays", *[len(each.deliveries) for each in record.regions]],
        ["Reads answered", *[sum(each.reads.values()) for each in record.regions]],
        ["Searches answered", *[sum(each.searches.values()) for each in record.regions]],
        ["Probes refused while not serving", *[each.unavailable for each in record.regions]],
        ["Digest of the tenant", *[each.digest or "?" for each in record.regions]],
        ["Redis", *[each.redis_version for each in record.regions]],
    ]
    yield _table(["", *names], rows)
    yield "<h2>What was sent</h2>" + _table(["Role", "Events"], verdict.roles.items())
    settings = {"tenant": record.tenant, "seed": str(record.seed), "size": record.size}
    settings["cleaned up"] = "yes" if record.is_cleaned_up else "not confirmed"
    yield "<h2>This run</h2>" + _table(
        ["Setting or package", "Value"], [*settings.items(), *record.versions.items()]
    )
    yield "<p>To judge the record beside this page again: <code>materializer drill verify DIR</code></p>"


def _charts(record: Record) -> Iterator[str]:
    watermarks: dict[str, Series] = {}
    lags: dict[str, Series] = {}
    for region in record.regions:
        for peer in sorted({name for each in region.samples for name in each.watermarks}):
            name, ticks = f"{region.name}, of {peer}", [each.watermarks.get(peer) for each in region.samples]
            first = min(filter(None, ticks))
            watermarks[name] = [
                (each.at_us, tick and (tick - first) / 1000)
                for each, tick in zip(region.samples, ticks, strict=True)
            ]
            lags[name] = [(each.at_us, each.lags_s.get(peer)) for each in region.samples]
    yield chart("Watermarks, in seconds gained", watermarks, record.acts)
    yield chart("Lag, in seconds at most", lags, record.acts)
    held = {
        each.name: [(sample.at_us, sample.tombstones) for sample in each.samples] for each in record.regions
    }
    yield chart("Tombstones held", held, record.acts)
    kinds = sorted({delivery.outcome for region in record.regions for delivery in region.deliveries})
    for region in record.regions:
        down = [(one.at_us, other.at_us) for one, other in pairwise(region.samples) if not one.is_serving]
        yield chart(
            f"Outcomes at {region.name}", {kind: _running(region, kind) for kind in kinds}, record.acts, down
        )


def _running(region: Region, outcome: str) -> Series:
    times = [each.at_us for each in region.deliveries if each.outcome == outcome]
    return [(each.at_us, bisect_right(times, each.at_us)) for each in region.samples]
