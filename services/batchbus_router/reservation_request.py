"""Checks a request for a reservation, and works out the window of each occurrence."""

import re
from datetime import datetime
from itertools import islice, pairwise
from zoneinfo import ZoneInfo

from dateutil.rrule import rrulestr
from msgspec.structs import replace

from batchbus import api, limits
from batchbus.feasibility.pending_reasons import clock
from batchbus.feasibility.reservation_plan import divisible
from batchbus.model.job import Origin
from batchbus.model.reservation import Definition, Stage
from batchbus.pbs.option_values import plain
from batchbus.refusal import Code, Refused, quoted
from batchbus.units import format_duration, parse_duration
from batchbus_router.job_options import resource_texts
from batchbus_router.routing import Routing

_YEAR = 365 * 86400
_LATEST = 1 << 35
# Rules with other parts can search for ever for a day that never comes.
_RULE_PART = (
    r"FREQ=(HOURLY|DAILY|WEEKLY|MONTHLY)|(COUNT|INTERVAL)=[1-9]\d{0,3}"
    r"|UNTIL=\d{8}(T\d{6}Z?)?|BYDAY=[A-Z,]+|BY(HOUR|MINUTE)=[\d,]+"
)


def _bad_time(cause: str, fix: str = "") -> Refused:
    return Refused(Code.BAD_TIME, cause, fix)


def define(routing: Routing, origin: Origin, owner: str, request: api.Reserve, cpus: int) -> Definition:
    """`cpus` is how many the cluster has up."""
    catalog, maintenance = routing.catalog, request.maintenance is not None
    if not origin.manager and (maintenance or not {"*", origin.user} & set(catalog.reservations.users)):
        deed = "book maintenance" if maintenance else "reserve, and those whom the site file names"
        raise Refused(Code.NOT_ALLOWED, f"Unauthorized Request: only managers may {deed}")
    queue = catalog.find_queue(request.queue).name if request.queue else next(iter(catalog.plans))
    if queue not in catalog.plans:
        raise Refused(Code.UNKNOWN_QUEUE, f"queue {queue} is not reservable", f"use one of {', '.join(catalog.plans)}")
    if not (origin.manager or catalog.queues[queue].admits(owner)):
        raise Refused(Code.NO_ACCESS, f"{owner} may not use queue {queue}")
    if not request.stages:
        raise Refused(Code.BAD_VALUE, "a reservation needs at least one stage")
    limits.check("the reservation", len(request.stages), limits.STAGES, "stages")
    stages = [_stage(routing, queue, origin.manager, stage) for stage in request.stages]
    if maintenance and (len(stages) > 1 or request.stages[0].resources or request.arrival is None):
        raise Refused(
            Code.BAD_VALUE, "maintenance takes whole nodes", "give it a start and a duration, and no resources"
        )
    step, now = catalog.reservations.step, int(origin.time)
    if maintenance and (
        request.prefer != "earliest" or request.deadline not in (None, (request.arrival or 0) + stages[0].duration)
    ):
        raise Refused(Code.BAD_VALUE, "maintenance has a fixed time", "give it only a start and a duration")
    # An update of one that is running may name its original start, and then asks for what is left.
    gone = now - request.arrival if request.id and request.arrival is not None and request.deadline is None else 0
    if 0 < gone < stages[0].duration and len(stages) == 1 and not request.recurrence:
        request, stages = replace(request, arrival=now), [replace(stages[0], duration=stages[0].duration - gone)]
    lengths = [stage.duration if maintenance else -(-stage.duration // step) * step for stage in stages]
    length = {"all": max, "any": min}.get(request.order, sum)(lengths)
    windows = _windows(request, *_window(request, length, 1 if maintenance else step, now))
    waves = sum(_waves(stage, cpus) for stage in stages)
    limits.check("the reservation", waves * len(windows), limits.WAVES, "waves of gangs in all its occurrences")
    return Definition(
        plain(request.name),
        queue,
        [(start, start + length) for start, _ in windows] if maintenance else windows,
        list(dict.fromkeys([owner, *(plain(user.partition("@")[0]) for user in request.users)])),
        [] if maintenance else stages,
        request.order,
        request.prefer,
        request.recurrence,
        request.timezone if request.recurrence else "",
        request.maintenance,
    )


def _waves(stage: Stage, cpus: int) -> int:
    at_once = max(cpus // stage.gang.usage["ncpus"], 1) if divisible(stage.gang) else 1
    return -(-stage.gangs // at_once)


def _stage(routing: Routing, queue: str, manager: bool, stage: api.StageRequest) -> Stage:
    if (duration := parse_duration(str(stage.duration))) == 0:
        raise _bad_time("the duration is zero")
    gang = routing.gang(resource_texts(stage), queue, manager)
    size = sum(chunk.count for chunk in gang.chunks)
    count = size if stage.count is None else stage.count
    if count < size or count % size:
        raise Refused(Code.BAD_VALUE, f"count={count} is not a whole number of gangs of {size} chunks")
    limits.check("a stage", count, limits.CHUNKS, "chunks")
    return Stage(gang, count // size, duration)


def _window(request: api.Reserve, length: int, step: int, now: int) -> tuple[int, int]:
    arrival, deadline = request.arrival, request.deadline
    if not all(time is None or 0 <= time < _LATEST for time in (arrival, deadline)):
        raise _bad_time("a time is out of range", "give seconds since 1970")
    if deadline is None and arrival is None:
        if request.recurrence or request.prefer != "earliest":
            raise _bad_time("it needs a start or a deadline, unless it is wanted once and as soon as can be")
        return now, now + length + _YEAR
    if deadline is None and arrival is not None:
        if arrival < now:
            raise _bad_time(f"the start, {clock(arrival)}, is in the past")
        if arrival % step:
            raise _bad_time(
                f"reservations start on steps of {format_duration(step)}",
                f"try {clock(arrival - arrival % step + step)}",
            )
        return arrival, arrival + length
    assert deadline is not None
    arrival = now if arrival is None else arrival
    if deadline <= now:
        raise _bad_time(f"the deadline, {clock(deadline)}, is in the past")
    if deadline - max(arrival, now) < length:
        window = f"from {clock(max(arrival, now))} to {clock(deadline)}"
        raise _bad_time(f"the window {window} is shorter than the {format_duration(length)} that it needs")
    return arrival, deadline


def _windows(request: api.Reserve, arrival: int, deadline: int) -> list[tuple[int, int]]:
    """Occurrences keep the time on the clock of their zone, across changes of daylight saving."""
    if not request.recurrence:
        return [(arrival, deadline)]
    rule, example = request.recurrence.upper().removeprefix("RRULE:"), "write it like FREQ=WEEKLY;BYDAY=MO,TH;COUNT=10"
    if odd := [part for part in rule.split(";") if not re.fullmatch(_RULE_PART, part)]:
        raise _bad_time(f"the recurrence cannot have {quoted(odd[0])}", example)
    if "FREQ=" not in rule or ("COUNT=" in rule) == ("UNTIL=" in rule):
        raise _bad_time("the recurrence needs FREQ, and one of COUNT and UNTIL", example)
    if "INTERVAL=" in rule and "BYDAY=" in rule and re.search("HOURLY|DAILY", rule):
        raise _bad_time("with both INTERVAL and BYDAY, FREQ must be WEEKLY or MONTHLY", example)
    try:
        zone = ZoneInfo(request.timezone)
    except (ValueError, KeyError, OSError):
        raise _bad_time(f"there is no time zone {quoted(request.timezone)}", "write it like Europe/Prague") from None
    try:
        first = datetime.fromtimestamp(arrival, zone)
        # An UNTIL with no Z is on the zone's clock, and one with no time takes in its whole day.
        local = re.sub(r"(UNTIL=\d{8})(;|$)", r"\1T235959\2", rule)
        moments = rrulestr(local, dtstart=first if re.search(r"\dZ", rule) else first.replace(tzinfo=None))
        starts = [int(moment.replace(tzinfo=zone).timestamp()) for moment in islice(moments, limits.OCCURRENCES + 1)]
    except (ValueError, OverflowError) as error:
        raise _bad_time(f"the recurrence is not usable: {error}", example) from None
    # The hour that the clocks skip has no occurrence of its own.
    starts = sorted(set(starts))
    limits.check("the reservation", len(starts), limits.OCCURRENCES, "or more occurrences")
    if not starts or starts[-1] >= _LATEST:
        raise _bad_time("the recurrence has no occurrence, or goes on too long")
    if any(after - before < deadline - arrival for before, after in pairwise(starts)):
        raise _bad_time(
            f"its window of {format_duration(deadline - arrival)} is longer than the time between occurrences"
        )
    return [(start, start + deadline - arrival) for start in starts]
