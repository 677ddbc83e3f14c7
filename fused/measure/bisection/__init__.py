"""Finding the commits behind a change, by paired comparisons.

`fused bisect` compares the ends, and follows the clearest case that got worse, whether in time,
memory or any tracked value. A commit is named only after a fresh comparison with its parent, and is
then profiled.

Commits that edit a function which the case runs are tried first, and then those that edit other
code in its modules. The others are built only if none of these shows the change. `--all` halves the
range blindly, and leaves no case out.

- It steps over a broken commit, and gives a range if the change lies among broken commits.
- If there are two slowdowns, it names both.
- At a merge, it searches the merged branch, and blames the merge only if the branch is clean.
- If the change is gradual, or the budget ends, it gives the narrowest range that it has proved.

Like `git bisect`, it can name a slowdown that was later undone, if another lies in the range. Cases
for a GPU are included only by a pattern with `cuda` in it.
"""
