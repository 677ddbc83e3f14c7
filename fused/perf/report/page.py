"""The report as one HTML file, which needs no server and no network."""

import base64
import hashlib
import json
from functools import cache
from importlib.resources import files
from typing import Any
from urllib.parse import urlencode

import jinja2
import numpy as np
from markupsafe import Markup
from plotly.offline import get_plotlyjs

import fused
from fused.perf import theme
from fused.perf.regressions import describe
from fused.perf.regressions.analysis import Analysis
from fused.perf.regressions.attribution import Cause, Change, State
from fused.perf.regressions.histories import History
from fused.perf.regressions.level_line import level_line, place_of
from fused.perf.regressions.levels import Floats
from fused.perf.report.content import HistoryReport
from fused.text.escape import escape_html, plain
from fused.text.names import split_name
from fused.text.units import count, format_value, scale_for

_ASSETS = files(__package__) / "assets"
# Points at each end of a history whose medians give its overall change.
_ENDS = 10


def to_page(report: HistoryReport) -> str:
    analysis = report.analysis
    script = "\n".join(_asset(name) for name in ("charts.js", "page.js"))
    plotly = get_plotlyjs()
    digests = (
        base64.b64encode(hashlib.sha256(code.encode()).digest()) for code in (script, plotly)
    )
    return page_template(_asset("page.html")).render(
        report=report,
        analysis=analysis,
        sections=report.sections,
        commits=analysis.commits,
        describe=describe,
        count=count,
        split_name=split_name,
        version=fused.__version__,
        link=_link,
        comparisons={name: Markup(each.to_html()) for name, each in report.recent.items()},
        allowed_scripts=Markup(" ".join(f"'sha256-{digest.decode()}'" for digest in digests)),
        style=page_style(),
        script=Markup(script),
        plotly=Markup(plotly),
        # With no "<" in it, nothing can close the element that holds it.
        data=Markup(json.dumps(_data(analysis), separators=(",", ":")).replace("<", "\\u003c")),
    )


@cache
def page_template(source: str) -> jinja2.Template:
    """Whatever it is given stays text, unless it is `Markup`."""

    def as_text(value: object) -> Markup:
        return value if isinstance(value, Markup) else Markup(escape_html(str(value)))

    environment = jinja2.Environment(
        autoescape=True,
        finalize=as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.from_string(source)


def page_style() -> Markup:
    return Markup(_asset("page.css"))


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


def _link(name: str, machine: str) -> str:
    """By name, so that it still holds in tomorrow's report."""
    return "#" + urlencode({"benchmark": plain(name), "machine": plain(machine)})


def _data(analysis: Analysis) -> dict[str, Any]:
    """What the page's script draws from. All wording and formatting is done here."""
    # Most histories of a machine share their commits, so each list is stored once.
    axes: dict[bytes, int] = {}
    histories = [
        _history(each, analysis)
        | {"axis": axes.setdefault(each.orders.astype(np.int32).tobytes(), len(axes))}
        for each in analysis.histories
    ]
    return {
        "commits": {
            order: [plain(commit.label), (commit.date or "")[:10], plain(commit.subject or "")]
            for order, commit in analysis.commits.items()
        },
        "axes": [np.frombuffer(axis, np.int32).tolist() for axis in axes],
        "histories": histories,
        "template": theme.TEMPLATE,
    }


def _history(history: History, analysis: Analysis) -> dict[str, Any]:
    changes = analysis.changes_of(history)
    finite = history.judged[np.isfinite(history.judged)]
    divisor, symbol = scale_for(float(np.median(finite)) if len(finite) else 0, history.unit)
    missing = "failed" if history.failed[-1] else "skipped"
    latest = history.judged[-1]
    return {
        "name": [plain(part) for part in split_name(history.name)],
        "machine": plain(history.machine),
        "control": history.control and plain(history.control),
        "symbol": plain(symbol),
        "values": _packed(history.values, divisor),
        "net": None if history.net is None else _packed(history.net, divisor),
        "netOf": history.net_of,
        "sensitivity": describe.sensitivity_of(history),
        "failed": np.flatnonzero(history.failed).tolist(),
        "divisor": divisor,
        "line": [[place, level / divisor] for place, level in level_line(history, changes)],
        "latest": plain(format_value(latest, history.unit)) if np.isfinite(latest) else missing,
        **_overall(history, finite, changes),
        "changes": [
            {
                "at": place_of(change, history),
                "after": change.after / divisor,
                "kind": describe.kind_of(change),
                "size": plain(describe.size_of(change)),
                "lines": [plain(line) for line in describe.describe_change(change)],
                "range": plain(describe.range_of(change, analysis)),
                "status": describe.state_of(change, analysis),
                "confirmed": change.confirmed,
            }
            for change in changes
        ],
    }


def _packed(values: Floats, divisor: float) -> str:
    with np.errstate(over="ignore"):
        return base64.b64encode((values / divisor).astype("<f4").tobytes()).decode()


def _overall(history: History, finite: Floats, changes: list[Change]) -> dict[str, Any]:
    """The list's figure: the largest open regression, or else the newest values on the oldest."""
    regressions = [
        c for c in changes if c.worse and (c.state, c.cause) == (State.OPEN, Cause.COMMIT)
    ]
    if regressions:
        worst = max(regressions, key=lambda change: change.size)
        first, last = worst.before, worst.after
    elif len(finite) > 1:
        ends = min(_ENDS, max(1, len(finite) // 4))
        first, last = float(np.median(finite[:ends])), float(np.median(finite[-ends:]))
    else:
        return {"overall": "", "badness": 0.0, "regressed": False}
    badness = (last - first) / (abs(first) + abs(last) or 1)
    return {
        "overall": plain(describe.difference(first, last, history.unit)),
        "badness": round(-badness if history.higher_is_better else badness, 4),
        "regressed": bool(regressions),
    }
