"""Measuring one revision, or two in turns.

Other costs
-----------

Users pay for more than a warm call. Each of these gets a row of its own when it has changed, and
then counts in the exit status like any case.

`CASE [first call]`
    A process's first call, after the setup, with any cost that the next few calls pay only once.
    The least change: 10%, and 5 ms.
`CASE [CPU time]`
    The CPU time of all threads, child processes and asyncio tasks, with up to 2 s of waiting for
    work that goes on after the calls. The least change: 5%, and 5% of the case's time.
`importing the project`
    The import of those of your modules that the suite imports. The least change: 5%, and 10 ms.
`CASE [heap peak]`
    With `--check-memory`: the most that a warm call has allocated at once. The least change: 5%,
    and 64 KiB.
`CASE [first call heap]`
    With `--check-memory`: the same for the first call, with the caches that it fills. The least
    change: 10%, and 256 KiB.
`CASE [heap growth]`
    With `--check-memory`: what each further call keeps. The least change: 10%, and 16 bytes.

A larger `--min-effect` raises these percentages, and so does a threshold that matches the row's
name. A first call or CPU time that only follows the case's own time gets no second row. The first
process of each side fills caches on disk, so its first call and its import are not counted.

Give `-b` a row's whole name to measure or bisect it alone. `bisect`, `nightly` and `--profile`
follow these rows too, but `fused history` does not store them. A command's time includes its start,
so it has only CPU time. A case with a `timer` of its own has no CPU time.

The heap is measured by memray (https://bloomberg.github.io/memray/), which sees Python's, NumPy's
and native allocations, though not those of child processes. Growth is taken over at most 1,500
calls, so a cache that is still filling counts as growth. A case that can be called only once has
just its first call's heap.

A process gives only one rough reading of each of these costs. So one is taken as unchanged once its
estimate shows no sign of a change that counts, and its interval lies within three times the least
such change. Together they get 15% of a comparison's allowed error. The heap is counted exactly, so
one pair of processes that agrees clears it, and two that show the same change convict it.

Tensor memory
-------------

For a case that uses torch, the table also has one call's peak bytes and count of allocations, both
exact, from torch's allocator. The peak includes outputs but not inputs. More tensor memory is a
regression in a `peakmem_` case, or in any case with `--check-memory`. It is not measured for a
command of over 30 s, a case that can be called only once, or one that runs torch's profiler. `fused
history` does not store it.

The budget
----------

A case stops as soon as it is clear. The default budget is 4 s for each case that is reached, or
twice that with `--check-memory`. It is at least 60 s and at most 3 minutes, and stretches for slow
cases.

A suite that needs more is screened. Every case gets one pair of processes, and those that look 25%
worse are followed up at once. The others get at least four pairs, unless a regression has been
found and the time is up. Many of them then stay inconclusive, so give a large suite a `--budget` to
find small changes.

A `--budget` that you give does not stretch, and starts once the revisions are built and the cases
are found. Tracing takes at most a quarter of it, and every case is measured if the imports alone
would take that. It stops a benchmark that has not answered in half of the time that is left. A `-b`
that names a file, class or function also saves importing the rest of the suite.

Cases that may have changed get up to three times as many pairs as the rest. If the budget cannot
give every case a pair, sweeps are cut short, and each begins with the 16 likeliest regressions. A
short budget therefore finds regressions, and leaves the other cases inconclusive.

What a turn counts for
----------------------

A mean keeps the program's own slow calls, and would keep the machine's interruptions too. Linux can
tell them apart. If the thread never slept during a turn, the turn counts for its CPU time. If it
slept, the time that it then waited for a core is taken off. Commands, and cases with a `timer` of
their own, are taken as the clock reads.

If a case has a setup around every call, the garbage that a call leaves is collected at once, and
counts for that call.

Rare slow calls
---------------

Some code is slow only now and then, as when a buffer is flushed. To meet such calls, a case's first
pair of processes goes on until each side has made 10,000 calls or 0.8 s have passed. If that is
fewer than 100 calls, it may take up to 6 s. It never gets more than a fifth of the case's share of
the budget.

If the first pair meets slow calls, each later pair waits for up to eight of them, and for fewer if
they add little to the mean. It begins at a random point between two of them. Slow calls that come
regularly count at their own rate, however many of them a pair happened to catch.

The interval
------------

It is Student's, over the pairs. From 13 pairs on it uses a trimmed mean, so that one freak pair
cannot hold it open. A case is judged after set numbers of pairs, from 4 to 100, and a change by a
factor of 1.5 can stop after 2.

Of a pair's two processes, the one that runs its setup first gets other pages of physical memory
than the second, which can make it slightly faster or slower. So the base goes first in one pair,
and the head in the next. From 16 pairs on, the effect of going first is estimated and taken out.
"""
