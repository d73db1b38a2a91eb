"""What a replay comes to: its figures, and a picture of it."""

from collections import defaultdict
from statistics import fmean

from batchbus_cli.replay.simulation import Result

_SHORTEST_RUN = 10
_POINTS = 200


def summary(result: Result, cpus: int) -> dict[str, float | int | None]:
    counts = {"jobs": len(result.runs), "refused": result.refused, "never_started": result.never_started}
    if not result.runs:
        return counts | dict.fromkeys(("mean_wait_s", "max_wait_s", "mean_bounded_slowdown"))
    waits = sorted(start - job.submit for job, start in result.runs)
    slowdowns = (max(1, (start - job.submit + job.run) / max(job.run, _SHORTEST_RUN)) for job, start in result.runs)
    first, last = _span(result)
    return counts | {
        "mean_wait_s": fmean(waits),
        "median_wait_s": waits[len(waits) // 2],
        "p95_wait_s": waits[len(waits) * 95 // 100],
        "max_wait_s": waits[-1],
        "mean_bounded_slowdown": fmean(slowdowns),
        "makespan_s": last - first,
        "utilisation": sum(job.cpus * job.run for job, _ in result.runs) / (cpus * (last - first)),
    }


def _span(result: Result) -> tuple[float, float]:
    return min(job.submit for job, _ in result.runs), max(start + job.run for job, start in result.runs)


def plot(results: dict[str, Result], cpus: int, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 9), layout="constrained")
    spread, waits, busy = figure.subplots(3)
    for label, result in ((label, result) for label, result in results.items() if result.runs):
        first, last = _span(result)
        step = (last - first) / _POINTS
        waited: defaultdict[int, list[float]] = defaultdict(list)
        work: defaultdict[int, float] = defaultdict(float)
        for job, start in result.runs:
            waited[int((job.submit - first) / step)].append((start - job.submit) / 3600)
            begin, end = (start - first) / step, (start + job.run - first) / step
            for point in range(int(begin), int(end) + 1):
                work[point] += job.cpus * (min(end, point + 1) - max(begin, point))
        days = [(point + 0.5) * step / 86400 for point in range(_POINTS)]
        spread.ecdf([max(start - job.submit, 1) / 3600 for job, start in result.runs], label=label)
        waits.plot(days, [fmean(waited[point] or [0]) for point in range(_POINTS)], label=label)
        busy.plot(days, [100 * work[point] / cpus for point in range(_POINTS)], label=label)
    spread.set(xscale="log", xlabel="wait, hours", ylabel="share of jobs that waited no longer")
    waits.set(xlabel="day of submission", ylabel="mean wait, hours")
    busy.set(xlabel="day", ylabel="cpus in use, %", ylim=(0, 101))
    if spread.lines:
        spread.legend()
    figure.savefig(path)
