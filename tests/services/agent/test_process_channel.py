"""A channel's process does not outlive its user's interest."""

import psutil
import pytest

from batchbus import Refused, api
from batchbus_agent.channel import process_channel
from batchbus_agent.channel.process_channel import ProcessChannel


async def test_a_channel_that_is_left_idle_is_closed_and_its_process_ended(monkeypatch):
    monkeypatch.setattr(process_channel, "IDLE_SECONDS", 2)
    before = set(psutil.Process().children())
    channel = ProcessChannel("json.tool", b"[")
    await channel.exchange(api.Exchange(channel="c"))
    (child,) = set(psutil.Process().children()) - before
    await channel.gone
    assert not child.is_running()
    with pytest.raises(Refused, match="has been closed"):
        await channel.exchange(api.Exchange(channel="c"))


async def test_a_process_that_crashes_is_a_fault_and_not_the_end_of_the_output():
    channel = ProcessChannel("json.tool", b"[")
    with pytest.raises(Refused, match=r"a fault in batchbus \(Expecting value"):
        while not (await channel.exchange(api.Exchange(channel="c", end=True))).ended:
            pass
    channel.close()
    await channel.gone
