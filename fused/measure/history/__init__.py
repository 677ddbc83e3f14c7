"""Measuring many commits into an asv results folder, here or on a cluster.

`fused history` follows first parents, and measures the newest commit, the oldest, and then the
middle of each gap. It skips what is stored, so the same command resumes a run or adds a new
benchmark to old commits. A commit that does not build is stored as failed, and `--retry` runs it
again.

A case is left out at a commit if no change reaches it since the nearest stored commit before, and
it has six values since the last change that did, which a step needs in order to show. No value is
stored for it, and a rerun leaves it out too. The report does not blame a step on such a commit.
`--all` measures every case, also where an earlier run left it out.

Each case takes turns with itself at a fixed *reference commit*, the newest of the first run.
Whatever slows the machine slows both, so `fused report` judges their ratio. The reference commit
changes only when it is gone or cannot run a case. A noisy case gets up to eight more processes. No
round of those begins after a minute, or after 30% of the time that the usual ones took if that is
longer.

Results are in asv's format, so `asv publish` reads them too. A timed case's result is its mean
time. A file holds up to 48 raw samples of each case, and the versions of the packages that were
imported. A series is named after the hardware, so a new runner of the same kind continues it, and
`--threads` starts another. `--machine NAME` adds to a series that asv began, but expect a step
there, since asv's timer reads differently.
"""
