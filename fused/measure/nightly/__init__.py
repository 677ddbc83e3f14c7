"""The nightly run: measure, confirm, bisect, and alert once.

A run takes these steps:

1. It adds the new commits to the history, in at most 40% of the budget (2 h by default). A case is
   measured only where a change reaches it, unless you pass `--all`.
2. It compares the tip with last night's, and bisects what got worse. Five of the cases that nothing
   reached are measured as an audit, and a change in one of them is reported as a fault in
   fused-bench.
3. It confirms or dismisses other steps in the history with a comparison. Stored timings alone never
   raise an alert. Then it bisects speed-ups, since one can hide a slowdown.
4. It compares the tip with each case's *anchor*, to catch drift too slow for one night to show. The
   anchor is the first baseline, and moves when a change in that case is reported.
5. It checks whether known regressions have gone.
6. Time that is left goes to profiles, accepted regressions, inconclusive cases and gaps in the
   history.

It writes `index.html`, `summary.md` and `nightly.json` in `fused-nightly/`, with the charts of
`fused report` under `history/`. The headline also counts the cases that stay inconclusive, and the
steps in the history that no comparison has settled, such as those before the first baseline.
Neither changes the exit status. `summary.md` fits a GitHub comment, with the worst first.

A first run's baseline is `--since COMMIT`, or else the oldest stored of the last 100 commits. With
neither, it only measures the tip. A search that runs out of time is reported as a range, and alerts
again on the night that finds the commit, or is withdrawn with a note if that night cannot confirm
it. A build is never interrupted, so allow for one beyond the budget. After a force-push, the
baseline is the point where the new branch parts from the old one.

After a kill or a full disk, run the same command again. No result is lost, and a regression counts
as reported only once its report is written. Runs that share a cache wait for each other to measure,
and a second `fused nightly` on the same results exits 3 at once.

Accepting a regression
----------------------

`fused nightly --accept COMMIT --reason TEXT` adds to `accepted-regressions.toml`, which you commit.
It holds at once in every view, until the regression is fixed. A range goes by its last commit. A
commit that the nightly run has checked and not blamed is refused, and one that the results at hand
cannot judge gets a warning.

Removing an asv benchmark closes its regression. Removing a test or a command does not, since a run
can name just some of those, so accept its regression.
"""
