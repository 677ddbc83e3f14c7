"""What a comparison says about the circumstances in which it ran."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fused.machine import Machine, describe_machine
from fused.measure.workers.handle import Worker
from fused.perf.comparison.model import Row
from fused.text.units import count

_HEADLINE_PACKAGES = ("torch", "numpy")
_LISTED_DIFFERENCES = 12


def machine_of(workers: Sequence[Worker], threads: int) -> Machine:
    """With the threads that the cases really had, which a suite or its matrix may have set."""
    versions = {}
    for name in _HEADLINE_PACKAGES:
        if found := [worker.versions[name] for worker in workers if name in worker.versions]:
            versions[name] = " → ".join(dict.fromkeys(found))
    used = [each for worker in workers for each in worker.threads_used]
    machine = describe_machine(threads=max(used, default=threads), versions=versions)
    pythons = dict.fromkeys(worker.build.environment.interpreter.version for worker in workers)
    return replace(machine, python=" → ".join(pythons) or machine.python)


def notes_on(workers: Mapping[str, Worker]) -> list[str]:
    notes = [note for worker in workers.values() for note in worker.build.notes]
    if any(worker.shares_process for worker in workers.values()):
        notes.append(
            "Forking was unsafe here, so cases shared a process. To give each its own, at the cost "
            'of an import, set launch_method to "spawn" in asv.conf.json or [tool.fused].'
        )
    notes += [
        f"The suite chose {most} threads itself, which shared {count(worker.threads, 'core')}; "
        f"--threads {most} gives it more."
        for worker in workers.values()
        if (most := max(worker.threads_used, default=0)) > worker.threads
    ]
    if len(workers) == 2:
        notes += _differences(*workers.values())
    return list(dict.fromkeys(notes))


def on_newer_code(rows: Sequence[Row], base: str) -> list[str]:
    """A failure stays one, since a file that cannot be imported hides its older cases too."""
    starts = tuple(f"on {base}: {error}" for error in ("ImportError", "ModuleNotFoundError"))
    if not any(row.note.startswith(starts) for row in rows):
        return []
    return [
        f"Today's benchmarks import something that {base} lacks. Import it only where it is "
        "needed, and skip if it is missing: with pytest.importorskip, or by raising "
        "NotImplementedError in an asv setup."
    ]


def _differences(base: Worker, head: Worker) -> list[str]:
    if base.build.folder == head.build.folder:
        return ["Both sides are the same code."]
    notes = [
        f"The sides ran on different versions of {name}: {version} and {head.versions[name]}."
        for name, version in base.versions.items()
        if head.versions.get(name, version) != version and name not in head.build.packages
    ]
    old, new = (worker.build.environment.interpreter for worker in (base, head))
    if old == new:
        return notes
    before, after = ({"Python": each.version, **each.versions()} for each in (old, new))
    changed = [name for name in before if after.get(name, before[name]) != before[name]]
    imported = {name.lower() for name in (*_HEADLINE_PACKAGES, *head.versions, "python")}
    changed.sort(key=lambda name: name.lower() not in imported)
    texts = [f"{name} {before[name]} → {after[name]}" for name in changed[:_LISTED_DIFFERENCES]]
    if len(changed) > len(texts):
        texts.append(f"and {len(changed) - len(texts)} more")
    if alone := len(before.keys() ^ after.keys()):
        texts.append(f"{count(alone, 'package')} that only one has")
    if not texts:
        return [*notes, "The two environments have the same versions of everything."]
    unlisted = [note for note in notes if not any(f" of {name}:" in note for name in changed)]
    return [f"The environments differ: {', '.join(texts)}.", *unlisted]
