"""Run as `python -m tools.calibration`."""

import json
import statistics
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from fused.cli.options import parse_duration
from fused.errors import FusedError, UsageError
from fused.files import cache_dir, write_text
from fused.machine import describe_machine
from fused.text.tables.layout import Table
from fused.text.tables.markdown import table_markdown
from tools.calibration.trials import SCENARIOS, Calibration, TrialResult
from tools.neighbour import busy_neighbour

_TOOLS = {"fused": "fused compare", "pytest": "fused compare --pytest", "asv": "asv continuous"}
_VERSION = 1


def main(
    unchanged: Annotated[int, typer.Option(help="Comparisons of unchanged code.")] = 20,
    large: Annotated[int, typer.Option(help="With ten cases 5% slower.")] = 4,
    small: Annotated[int, typer.Option(help="With five cases each 1%, 2% and 3% slower.")] = 3,
    asv: Annotated[int, typer.Option(help="The most of each kind for asv continuous.")] = 3,
    pytest: Annotated[
        bool, typer.Option(help="Give fused the same cases as pytest benchmarks.")
    ] = False,
    unchanged_budget: Annotated[
        float | None,
        typer.Option(parser=parse_duration, metavar="TIME", help="--budget for unchanged code."),
    ] = None,
    stop_after: Annotated[
        float | None,
        typer.Option(parser=parse_duration, metavar="TIME", help="Start no comparison after this."),
    ] = None,
    output: Annotated[Path, typer.Option(help="Outcomes so far; a rerun adds to them.")] = Path(
        "calibration.json"
    ),
) -> None:
    """Count right and wrong verdicts on 20 cases, beside a process that saturates memory.

    Example: python -m tools.calibration --unchanged 5 --large 1 --small 0 --asv 1
    """
    output, machine = output.resolve(), str(describe_machine())
    outcomes = _load(output, machine)
    wanted = {"unchanged": unchanged, "large": large, "small": small}
    tools = ["pytest" if pytest else "fused", "asv"]
    queue = [
        (tool, name)
        for index in range(max(wanted.values()))
        for tool in tools
        for name in SCENARIOS
        if index < min(wanted[name], asv if tool == "asv" else wanted[name])
        and index >= sum((done.tool, done.scenario) == (tool, name) for done in outcomes)
    ]
    bench, start = Calibration(cache_dir() / "calibration"), time.monotonic()
    with busy_neighbour():
        for position, (tool, name) in enumerate(queue):
            if stop_after and time.monotonic() - start > stop_after:
                print(f"{len(queue) - position} to go; run this again", file=sys.stderr)
                break
            outcomes.append(
                bench.run(tool, name, unchanged_budget if name == "unchanged" else None)
            )
            lines = ",\n".join(json.dumps(asdict(outcome)) for outcome in outcomes)
            header = f'"version": {_VERSION}, "machine": {json.dumps(machine)}'
            write_text(output, f'{{{header}, "outcomes": [\n{lines}\n]}}\n')
            print(f"{tool}, {name}: {outcomes[-1].seconds} s", file=sys.stderr)
    print(f"{machine}\n\n{summarise(outcomes)}")


def summarise(outcomes: list[TrialResult]) -> str:
    """A Markdown table, with a column for each tool."""
    tools = [tool for tool in _TOOLS if any(done.tool == tool for done in outcomes)] or ["fused"]
    columns = [_figures([done for done in outcomes if done.tool == tool]) for tool in tools]
    rows = ([label, *(column[label] for column in columns)] for label in columns[0])
    return table_markdown(Table.of([["", *(_TOOLS[tool] for tool in tools)], *rows]))


def _figures(outcomes: list[TrialResult]) -> dict[str, str]:
    def called(verdicts: tuple[str, ...], percent: int, among: list[TrialResult]) -> str:
        given = [
            o.verdicts[case] for o in among for case in o.planted if o.planted[case] == percent
        ]
        return f"{sum(verdict in verdicts for verdict in given)} of {len(given)}"

    def seconds(among: list[TrialResult]) -> str:
        times = [outcome.seconds for outcome in among]
        return f"{statistics.median(times):.0f} ({max(times):.0f})" if times else "–"

    null = [outcome for outcome in outcomes if outcome.scenario == "unchanged"]
    small = [outcome for outcome in outcomes if outcome.scenario == "small"]
    usual = [outcome for outcome in outcomes if outcome.scenario != "small" and not outcome.budget]
    mixed = [outcome for outcome in outcomes if outcome.scenario != "unchanged"]
    changed = ("slower", "faster")
    alarms = sum(outcome.status == 1 for outcome in null)
    return {
        "Comparisons of unchanged code that exit 1": f"{alarms} of {len(null)}",
        "Their cases called slower or faster": called(changed, 0, null),
        "Their cases left inconclusive": called(("inconclusive",), 0, null),
        **{f"{n}% slower, called slower": called(("slower",), n, mixed) for n in (5, 3, 2, 1)},
        "Unchanged cases beside those, called slower or faster": called(changed, 0, mixed),
        "Seconds at a 2% threshold: median (longest)": seconds(usual),
        "Seconds at a 0.5% threshold": seconds(small),
    }


def _load(path: Path, machine: str) -> list[TrialResult]:
    if not path.exists():
        return []
    try:
        stored = json.loads(path.read_text())
        if (stored["version"], stored["machine"]) == (_VERSION, machine):
            return [TrialResult(**outcome) for outcome in stored["outcomes"]]
    except (ValueError, KeyError, TypeError):
        pass
    raise UsageError(f"{path} is not a calibration of this machine; choose another with --output")


if __name__ == "__main__":
    try:
        typer.run(main)
    except FusedError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.status)
