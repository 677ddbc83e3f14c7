"""Small result files, laid out as each tool writes them."""

import json

import numpy as np

DAY_MS = 86_400_000
START_MS = 1_700_000_000_000
COLUMNS = ["result", "params", "version", "started_at", "duration", "stats_ci_99_a"]
COLUMNS += ["stats_ci_99_b", "stats_q_25", "stats_q_75", "stats_number", "stats_repeat", "samples"]


def write(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document, indent=1), encoding="utf-8")
    return path


def commit_hash(number):
    return f"{number + 0xA000:04x}" * 10


def asv_file(results, number=0, machine="box", env="py3.12", commit=None, **fields):
    return {
        "commit_hash": commit or commit_hash(number),
        "env_name": env,
        "date": START_MS + number * DAY_MS,
        "params": {"machine": machine},
        "requirements": {},
        "result_columns": COLUMNS,
        "results": results,
        "version": 2,
        **fields,
    }


def asv_row(values, params=(), version="v1", started=START_MS):
    quartiles = [[value and value * factor for value in values] for factor in (0.995, 1.005)]
    return [values, list(params), version, started, 1.0, None, None, *quartiles]


def noisy(length=40, steps=(), noise=0.005, seed=0, level=1e-3):
    """`steps` are pairs of an index and a factor."""
    values = level * np.exp(np.random.default_rng(seed).normal(0, noise, length))
    for index, factor in steps:
        values[index:] *= factor
    return values.tolist()


def asv_history(folder, series, about=lambda number: {}, row=lambda number: {}):
    """A file for each commit. A series of pairs is a case and its control."""
    index = {"version": 2}
    for number in range(max(map(len, series.values()))):
        results = {}
        for name, values in series.items():
            if number >= len(values):
                continue
            if isinstance(values[number], tuple):
                index[name] = {"param_names": ["impl"], "unit": "seconds"}
                grid = [["'fused'", "'control'"]]
                results[name] = asv_row(list(values[number]), grid, **row(number))
            else:
                results[name] = asv_row([values[number]], **row(number))
        document = asv_file(results, number, **about(number))
        write(
            folder / document["params"]["machine"] / f"{number}-{document['env_name']}.json",
            document,
        )
    write(folder / "benchmarks.json", index)
    return folder


def pytest_file(times, commit="c" * 40, dirty=False, day=1, rounds=50):
    return {
        "machine_info": {"node": "laptop", "python_version": "3.12.1"},
        "commit_info": {"id": commit, "dirty": dirty},
        "datetime": f"2024-01-{day:02}T10:00:00",
        "version": "5.1.0",
        "benchmarks": [
            {
                "name": name.rpartition(":")[2],
                "fullname": name,
                "params": None,
                "stats": {"median": time, "q1": time * 0.99, "q3": time * 1.01, "rounds": rounds},
            }
            for name, time in times.items()
        ],
    }


def hosted(benchmarks, seed=0, runs=120):
    """Times from runners of two kinds, whose shares change halfway, and each of its own speed."""
    rng = np.random.default_rng(seed)
    is_fast = rng.random((runs, 1)) < np.repeat([[0.15], [0.6]], runs // 2, axis=0)
    runner = rng.normal(0, 0.02, (runs, 1)) - is_fast * rng.uniform(0.15, 0.35, benchmarks)
    return 1e-3 * np.exp(runner + rng.normal(0, 0.006, (runs, benchmarks)))
