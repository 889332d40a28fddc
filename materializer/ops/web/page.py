"""The status page: one document with no script, which loads nothing else."""

from base64 import b64encode
from collections.abc import Iterable
from hashlib import sha256
from html import escape
from importlib.resources import files
from typing import Final

from materializer.ops import forms
from materializer.ops.findings import Finding, Verdict
from materializer.ops.status import Status

_REFRESH_S: Final = 10
_STYLE: Final = (files(__package__) / "page.css").read_text(encoding="utf-8")
_STYLE_HASH: Final = b64encode(sha256(_STYLE.encode()).digest()).decode()

POLICY: Final = f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; img-src data:; frame-ancestors 'none'"


def of_status(report: Status) -> str:
    reads = "serving reads" if report.is_serving else "reads are off"
    totals = "".join(f"<dt>{name}</dt><dd>{_text(value)}</dd>" for name, value in forms.totals(report))
    return _document(
        report.replica,
        report.verdict,
        f"State {report.state}, {reads}, at {report.at}.",
        _findings(report.findings),
        f"<h2>Replicas</h2>{_table(forms.replicas(report))}",
        f"<h2>Store</h2><dl>{totals}</dl>",
        f"<h2>Partitions</h2>{_table(forms.partitions(report))}",
    )


def of_outage(replica: str, detail: str) -> str:
    finding = Finding("unknown", detail, "materializer doctor")
    return _document(replica, "unknown", "This worker cannot read the replica's store.", _findings([finding]))


def _document(replica: str, verdict: Verdict, summary: str, *sections: str) -> str:
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="refresh" content="{_REFRESH_S}">
<link rel="icon" href="data:,">
<title>{verdict}: {_text(replica)} - materializer</title>
<style>{_STYLE}</style>
<header>
<h1><span id="verdict" class="{verdict}">{verdict}</span> {_text(replica)}</h1>
<p>{_text(summary)}</p>
</header>
<main>{"".join(sections)}</main>
<footer>? is not known. This page reloads every {_REFRESH_S} seconds.
<a href="status">JSON</a> &middot; <a href="metrics">Metrics</a></footer>
</html>
"""


def _findings(findings: Iterable[Finding]) -> str:
    items = "".join(
        f'<li class="{each.verdict}"><p><b>{each.verdict}:</b> {_text(each.problem)}</p>'
        f"<p>Next: <code>{_text(each.next)}</code></p></li>"
        for each in findings
    )
    return items and f"<ul>{items}</ul>"


def _table(table: forms.Table) -> str:
    head = "".join(f'<th scope="col">{heading}</th>' for heading in table.headings)
    rows = "".join(f"<tr>{''.join(f'<td>{_text(cell)}</td>' for cell in row)}</tr>" for row in table.rows)
    return f'<div class="wide"><table><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table></div>'


def _text(value: object) -> str:
    """Control characters are spelt out, so that none can reorder the command beside it."""
    return escape(forms.plain(value))
