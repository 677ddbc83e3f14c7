"""The folder that a night leaves for the morning: its own report, and the history's beside it."""

from pathlib import Path

from fused.errors import FusedError
from fused.measure.nightly.night import Night
from fused.measure.nightly.report import HISTORY_FOLDER, write_night
from fused.perf.report import build_report, write_report
from fused.perf.results.loading import load_quietly


def publish(night: Night, folder: Path, results: Path, repo: Path, min_effect: float) -> None:
    try:
        report = build_report(load_quietly(results, repo), night.project, min_effect=min_effect)
        write_report(report, folder / HISTORY_FOLDER)
    except FusedError as error:
        night.notes.append(f"There are no charts: {error}")
        write_night(night, folder, has_history=False)
    else:
        write_night(night, folder, has_history=True)
