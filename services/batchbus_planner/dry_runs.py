"""Answers routers' dry runs of reservations, with the search that a real request would get."""

import asyncio
from functools import partial

import msgspec

from batchbus.bus.connection import Bus, Message
from batchbus.bus.event_log import Stream
from batchbus.messages import dry_run
from batchbus.messages.events import Decision, ProposalWanted
from batchbus.service.health import Vitals
from batchbus_planner.proposer import Proposer
from batchbus_planner.search_thread import SearchThread

_MOST_WAITING = 100


async def answer_dry_runs(bus: Bus, decided: Stream[Decision], searches: SearchThread, vitals: Vitals) -> None:
    asked: asyncio.Queue[Message] = asyncio.Queue()
    proposer = Proposer(searches.state, vitals.faults.record)

    def take(message: Message) -> None:
        # Beyond that its router has given up before its turn would come.
        if asked.qsize() < _MOST_WAITING:
            asked.put_nowait(message)

    unsubscribe = await bus.subscribe(dry_run.SUBJECT, take, "planner")
    try:
        while True:
            message = await asked.get()
            await decided.catch_up()
            request = dry_run.REQUESTS.decode(message.data)
            wanted = ProposalWanted(request, request.reservation)
            answer = await searches.run(partial(proposer.answer, wanted, request.origin.time))
            await bus.publish(message.reply, msgspec.msgpack.encode(answer))
    finally:
        await unsubscribe()
