"""The report for programs and spreadsheets."""

import json
import math
from dataclasses import asdict
from typing import Any

from fused.perf.regressions.describe import confirmation
from fused.perf.report.content import HistoryReport
from fused.text.escape import escape_csv, plain

FORMAT = "fused-report"
VERSION = 1

_COMMIT_FIELDS = {"order": "commit", "since": "since", "until": "until"}
_COMMIT_FIELDS["recovered_at"] = "recovered_at"


def to_json(report: HistoryReport) -> str:
    analysis = report.analysis

    def record(fields: dict[str, Any]) -> dict[str, Any]:
        """Positions in the table become commits, and JSON has no infinity."""
        spelled = {}
        for key, value in fields.items():
            if key in _COMMIT_FIELDS and value is not None:
                value = analysis.commits[value].hash or analysis.commits[value].label
            is_number = not isinstance(value, float) or math.isfinite(value)
            spelled[_COMMIT_FIELDS.get(key, key)] = value if is_number else None
        return spelled

    findings = [
        record({key: getattr(finding, key) for key in ("order", "since", "until")})
        | {key: getattr(analysis.commits[finding.order], key) for key in ("date", "subject")}
        | {key: getattr(finding, key) for key in ("worse", "confidence", "cause", "state", "note")}
        | {"confirmed": finding.confirmed, "command": confirmation(finding, analysis) or None}
        | {"changes": [record(asdict(each) | {"ratio": each.ratio}) for each in finding.changes]}
        for finding in analysis.findings
    ]
    is_regression = set(map(id, analysis.regressions))
    pairs = list(zip(findings, analysis.findings, strict=True))
    document = {
        "format": FORMAT,
        "version": VERSION,
        "title": report.title,
        "headline": report.headline,
        "min_effect": analysis.min_effect,
        "regressions": [data for data, finding in pairs if id(finding) in is_regression],
        "other_findings": [data for data, finding in pairs if id(finding) not in is_regression],
        "failures": [record(asdict(each)) for each in analysis.failures],
        "suspects": [record(asdict(each)) for each in analysis.suspects],
        "too_noisy": [
            {"name": each.name, "machine": each.machine, "smallest_change": each.smallest_change}
            for each in analysis.noisy
        ],
        "recent": {name: json.loads(each.to_json()) for name, each in report.recent.items()},
        "problems": report.problems,
    }
    return json.dumps(document, indent=1) + "\n"


def to_csv(report: HistoryReport) -> str:
    """A row for each change. The byte-order mark tells Excel that it is UTF-8."""
    frame = report.analysis.to_frame()
    safe = frame.map(lambda cell: escape_csv(plain(cell)) if isinstance(cell, str) else cell)
    return "\ufeff" + safe.to_csv(index=False, lineterminator="\n")
