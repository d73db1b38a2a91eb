"""One user's steady load, until standard input ends. It prints a line for each answer, and then one for each job."""

import asyncio
import getpass
import itertools
import json
import random
import sys
import time
from contextlib import suppress

from batchbus import Client, JobRequest, Refused, api
from batchbus.refusal import Code

_SUBMITTERS = 15
_DRAIN_SECONDS = 90
_SIZES = ({"ncpus": 1}, {"ncpus": 1}, {"ncpus": 2}, {"select": "2:ncpus=1", "place": "scatter"})
_RESERVATION_GONE = (Code.UNKNOWN_QUEUE, Code.QUEUE_DISABLED)
folder, seed, reserved_cpus = sys.argv[1], sys.argv[2], int(sys.argv[3])
user, numbers = getpass.getuser(), itertools.count()


def note(event, **facts):
    print(json.dumps(facts | {"event": event, "user": user, "time": time.time()}), flush=True)


async def answered(verb, call):
    """The client repeats a request by itself. What it gives up on is an error that a user would have seen."""
    while True:
        try:
            return await call()
        except Refused as refused:
            if refused.code not in (Code.UNAVAILABLE, Code.PENDING):
                raise
            note("error", verb=verb, cause=str(refused))


async def one_job(client, chance, queue=None):
    key, began = f"{user}-{next(numbers)}", time.monotonic()
    job = JobRequest(
        name=key,
        command=[sys.executable, "-IS", "/test/mark.py", folder, str(chance.uniform(0.1, 1.5))],
        resources={"walltime": "1:00"} | (_SIZES[0] if queue else chance.choice(_SIZES)),
        directory=chance.choice((None, "/srv")),  # That one sometimes hangs.
        queue=queue,
        stdout="/dev/null",
        join="oe",
    )
    job_id = await answered("submit", lambda: client.submit(job, key=key))
    note("acknowledged", key=key, job=job_id, seconds=time.monotonic() - began)
    try:
        await answered("read", lambda: client.job(job_id))
        if chance.random() < 0.1:
            note("deleting", job=job_id)
            await answered(
                "delete", lambda: client.request("delete", api.ControlJobs([job_id], key=f"-{key}"), api.Done)
            )
        await client.wait(job_id)
    except Refused as refused:
        note("refused", job=job_id, cause=str(refused))


async def submit_jobs(client, chance, stop):
    while not stop.done():
        await one_job(client, chance)


async def use_reservation(client, chance, stop):
    """It books again if the reservation was given up with its nodes."""

    async def fill(queue):
        try:
            while not stop.done():
                await one_job(client, chance, queue)
        except Refused as refused:
            if refused.code not in _RESERVATION_GONE:
                raise

    while not stop.done():
        stage = api.StageRequest("2:00:00", {"select": f"{reserved_cpus}:ncpus=1"})
        request = api.Reserve([stage], key=f"{user}-{next(numbers)}")
        booked = await answered("reserve", lambda request=request: client.reserve(request))
        if booked.granted:
            await asyncio.gather(*(fill(booked.id.partition(".")[0]) for _ in range(reserved_cpus + 2)))
        await asyncio.sleep(1)


async def main():
    stop = asyncio.create_task(asyncio.to_thread(sys.stdin.read))
    async with Client() as client:
        work = [submit_jobs] * _SUBMITTERS + [use_reservation] * bool(reserved_cpus)
        load = asyncio.gather(*(do(client, random.Random(f"{seed} {user} {n}"), stop) for n, do in enumerate(work)))
        await asyncio.wait([stop, load], return_when=asyncio.FIRST_COMPLETED)
        with suppress(TimeoutError):
            await asyncio.wait_for(load, _DRAIN_SECONDS)
        async for job in client.jobs(api.JobQuery(users=[user], finished=True)):
            if job.name.startswith(f"{user}-"):
                note("listed", job=job.id, key=job.name, state=job.state, status=job.exit_status, comment=job.comment)


asyncio.run(main())
