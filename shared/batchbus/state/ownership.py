"""Finds the job that a command names, or says in PBS's words why there is none."""

from batchbus.ids import WHOLE, format_id, unknown_reservation
from batchbus.model.job import Job, Origin
from batchbus.model.reservation import Reservation
from batchbus.refusal import Code, Refused
from batchbus.state.cluster import State


def unknown_job(number: int, server: str, index: int = WHOLE) -> Refused:
    return Refused(Code.UNKNOWN_JOB, f"Unknown Job Id {format_id(number, server, index)}")


def job_to_change(state: State, number: int, origin: Origin) -> Job:
    job, server = state.jobs.get(number), state.catalog.name
    if job is None and state.has_had(number):
        raise Refused(Code.FINISHED, f"Job has finished {format_id(number, server)}")
    if job is None:
        raise unknown_job(number, server)
    if job.origin.user != origin.user and not origin.manager:
        raise Refused(Code.NOT_ALLOWED, f"Unauthorized Request {job.name_on(server)}: it belongs to {job.origin.user}")
    return job


def reservation_to_change(state: State, number: int, origin: Origin) -> Reservation:
    if (reservation := state.calendar.live.get(number)) is None:
        raise unknown_reservation(f"R{number}", state.catalog.name)
    if reservation.origin.user != origin.user and not origin.manager:
        raise Refused(Code.NOT_ALLOWED, f"Unauthorized Request R{number}: it belongs to {reservation.origin.user}")
    return reservation
