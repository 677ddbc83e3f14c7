"""Where measurements are taken: here, or on a Dask cluster.

Workers are sent the repository and the suite, up to 1 GiB, so no files need be shared. Each commit
is measured once, in the series of the machine that took it, and the comparisons of a bisection all
go to one worker. Dask runs any code that it is sent, so keep the scheduler on a private network.

For `fused compare`, one worker finds the cases that the change reaches, and those are then dealt
out to all of them, with both sides of a case on one machine. The working tree is sent too, with
every file that git does not ignore. The workers divide the allowed error and the default budget
among them, while each gets the whole of a `--budget`. If one is lost, another starts its cases
afresh. From Python, pass `scheduler=` to `fused.compare`.
"""
