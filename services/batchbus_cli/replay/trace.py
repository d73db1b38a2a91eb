"""Reads a trace in the Standard Workload Format."""

import gzip
import io
import zlib
from pathlib import Path

from msgspec import Struct

from batchbus import limits
from batchbus.refusal import Code, Refused, quoted

# Columns, from 0.
_SUBMIT, _RUN, _GIVEN_CPUS, _ASKED_CPUS, _ASKED_TIME, _USER = 1, 3, 4, 7, 8, 11


class Arrival(Struct, frozen=True, gc=False):
    submit: float
    run: float
    walltime: int
    cpus: int
    user: str


class Trace(Struct):
    arrivals: list[Arrival] = []
    dropped: int = 0


def read_trace(path: Path, cpus: int) -> Trace:
    """Drops jobs with an unknown time or size, and those wider than the machine. A run is cut to its walltime."""
    trace, number = Trace(), 0
    try:
        # Opened once, as it may be a pipe.
        with open(path, "rb") as file:
            source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            lines = io.TextIOWrapper(source, "utf-8-sig", "replace")
            for number, line in enumerate(lines, 1):  # noqa: B007
                if fields := line.partition(";")[0].split():
                    arrival = _arrival(fields)
                    if min(arrival.run, arrival.walltime, arrival.cpus) > 0 <= arrival.submit and arrival.cpus <= cpus:
                        trace.arrivals.append(arrival)
                    else:
                        trace.dropped += 1
    except (ValueError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise Refused(Code.BAD_VALUE, f"{path}, line {number}: {error}") from None
    if not trace.arrivals:
        raise Refused(Code.BAD_VALUE, f"{path} has no job with a run time, a requested time and at most {cpus} cpus")
    trace.arrivals.sort(key=lambda arrival: arrival.submit)
    return trace


def _arrival(fields: list[str]) -> Arrival:
    if len(fields) <= _USER:
        raise ValueError(f"{quoted(' '.join(fields))} has {len(fields)} columns, and a job has 18, parted by blanks")

    def column(position: int) -> float:
        try:
            value = float(fields[position])
        except ValueError:
            value = float("nan")
        if not abs(value) <= limits.LONGEST_SECONDS:
            raise ValueError(f"column {position + 1} is {quoted(fields[position])}, which is not a usable number")
        return value

    walltime, asked = int(column(_ASKED_TIME)), column(_ASKED_CPUS)
    cpus = asked if asked > 0 else column(_GIVEN_CPUS)
    return Arrival(column(_SUBMIT), min(column(_RUN), walltime), walltime, int(cpus), fields[_USER])
