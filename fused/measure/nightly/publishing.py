"""The folder that a night leaves for the morning: its own report, and the history's beside it."""

from pathlib import Path

from fused.errors import FusedError
from fused.measure.nightly.night import Night
from fused.measure.nightly.report import HISTORY_FOLDER, write_night
from fused.perf.report import build_report, write_report
from fused.perf.thresholds import Thresholds


def publish(night: Night, folder: Path, min_effect: float, thresholds: Thresholds) -> None:
    has_history = False
    if night.table is not None:
        try:
            report = build_report(
                night.table,
                night.project,
                min_effect=min_effect,
                thresholds=thresholds,
                paired=night.paired,
            )
            write_report(report, folder / HISTORY_FOLDER)
            has_history = True
        except FusedError as error:
            night.notes.append(f"There are no charts: {error}")
    write_night(night, folder, has_history)
