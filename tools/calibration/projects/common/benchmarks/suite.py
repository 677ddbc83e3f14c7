import workloads


def time_work(case):
    workloads.run(case)


time_work.params = list(workloads.STEPS)
