"""Running jobs, the largest first, and reservations, with their times."""

from batchbus.model.job import Job
from batchbus.model.reservation import Reservation
from batchbus_aggregator.web.panels.reading import Data, Reading

_MOST_RESERVATIONS = 50
_MOST_PERIODS = 100


async def timeline(reading: Reading) -> Data:
    query, now = reading.query, reading.model.now
    found: list[Job] = []
    async for jobs in reading.stint.batches(list(reading.state.running.values())):
        found += reading.matching(jobs)
    found.sort(key=lambda job: -job.run.usage.get("ncpus", 0) if job.run else 0)
    reservations = [item for item in reading.state.calendar.live.values() if _wanted(reading, item)]
    reservations.sort(key=lambda item: min((b.start for b in item.bookings if b.end > now), default=now))
    return query.paging(len(found)) | {
        "rows": await reading.rows(job.key for job in query.rows_of(found)),
        "reservations": [_reservation(item, now) for item in reservations[:_MOST_RESERVATIONS]],
        "reservation_count": len(reservations),
    }


def _wanted(reading: Reading, item: Reservation) -> bool:
    query, definition = reading.query, item.definition
    return (
        query.user in ("", item.origin.user, *definition.users)
        and query.queue in ("", definition.queue, f"R{item.id}")
        and reading.has_words(f"R{item.id} {definition.name} {item.origin.user}")
    )


def _reservation(item: Reservation, now: float) -> Data:
    periods: dict[tuple[int, int], set[str]] = {}
    for booking in item.bookings:
        if booking.end > now:
            periods.setdefault((booking.start, booking.end), set()).update(booking.amounts)
    return {
        "id": f"R{item.id}",
        "name": item.definition.name,
        "user": item.origin.user,
        "maintenance": item.definition.maintenance is not None,
        "periods": [(*times, len(periods[times])) for times in sorted(periods)[:_MOST_PERIODS]],
    }
