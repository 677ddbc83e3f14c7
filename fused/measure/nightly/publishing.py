"""The folder that a night leaves for the morning: its own report, and the history's beside it."""

from dataclasses import replace
from pathlib import Path

from fused.errors import FusedError
from fused.measure.nightly.night import Night
from fused.measure.nightly.page import HISTORY_FOLDER, to_page
from fused.measure.nightly.report import write_night
from fused.perf.report import build_report, write_report
from fused.perf.thresholds import Thresholds


def publish(
    night: Night,
    folder: Path,
    min_effect: float,
    thresholds: Thresholds,
    commit_url: str | None = None,
) -> None:
    analysis = None
    if night.table is not None:
        try:
            report = build_report(
                night.table,
                night.project,
                min_effect=min_effect,
                commit_url=commit_url,
                thresholds=thresholds,
                paired=night.paired,
            )
            write_report(replace(report, night_page="../index.html"), folder / HISTORY_FOLDER)
            analysis = report.analysis
        except FusedError as error:
            night.notes.append(f"There are no charts: {error}")
    write_night(night, folder, to_page(night, analysis, commit_url))
