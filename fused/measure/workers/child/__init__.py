"""The code that runs inside a worker process, beside the revision being measured.

It is loaded under another package name, since the project under test may be an older `fused`, or
may not have `fused` at all. So it uses relative imports, and only of itself and of the files that
are written for it: the timer, the memory probe, the profilers and the labels.
It runs on Python 3.10.
"""
