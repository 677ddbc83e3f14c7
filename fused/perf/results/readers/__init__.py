"""One reader for each tool's format. A file is recognised by its content, never by its name."""

from pathlib import Path
from typing import Any

from fused.errors import FusedError
from fused.perf.documents import UnreadableError, read_documents
from fused.perf.results.readers import (
    asv,
    google_benchmark,
    hyperfine,
    own,
    pyperf,
    pytest_benchmark,
)
from fused.perf.results.readers.run import CaseIndex, Run

FORMATS = "asv, pytest-benchmark, Google Benchmark, hyperfine, pyperf or fused"

_SELF_CONTAINED = (own, pytest_benchmark, google_benchmark, hyperfine, pyperf)


class Reader:
    """Reads the files of one load, which share an index of cases."""

    def __init__(self) -> None:
        self.case_index = CaseIndex()
        self._asv = asv.AsvReader(self.case_index)

    def read(self, path: Path) -> list[Run]:
        """The file's runs. There are none in a file that only accompanies results."""
        try:
            found = [self._runs(document, path) for document in read_documents(path)]
        except FusedError as error:
            raise UnreadableError(str(error)) from None
        except KeyError as error:
            raise UnreadableError(f"an entry lacks the field {error}") from None
        except (TypeError, ValueError, AttributeError, LookupError, OverflowError) as error:
            raise UnreadableError(f"a field holds the wrong kind of value ({error})") from None
        except RecursionError:
            raise UnreadableError("a field nests too deeply") from None
        if all(runs is None for runs in found):
            raise UnreadableError(f"it is JSON, but not results from {FORMATS}")
        return [run for runs in found for run in runs or ()]

    def _runs(self, document: Any, path: Path) -> list[Run] | None:
        if not isinstance(document, dict):
            return None
        if asv.is_results(document):
            return [self._asv.read(document, path)]
        for tool in _SELF_CONTAINED:
            if tool.recognise(document):
                runs: list[Run] = tool.read(document, self.case_index)
                return runs
        is_report = str(document.get("format")).startswith("fused-")
        is_config = "project" in document and "repo" in document
        if is_report or is_config or asv.is_index(document) or asv.is_machine(document):
            return []
        return None
