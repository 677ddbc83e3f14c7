"""In a checkout, makes the top-level `benchmarks/` importable as `fused.benchmarks`.

The wheel carries that folder in this file's place.
"""

from pathlib import Path

__path__ = [str(Path(__file__).parent.parent / "benchmarks")]
