"""Finds the newest stored format that every replica and every node can read."""

from batchbus.messages.formats import FORMAT
from batchbus.messages.node_protocol import SILENCE_SECONDS
from batchbus.state.cluster import State

SERVICES = ("router", "planner", "negotiator", "aggregator")
# One that stops or falls silent may only be restarting, and may come back as it was.
_REMEMBER_SECONDS = 2 * SILENCE_SECONDS


class FormatWatch:
    """Times are monotonic."""

    def __init__(self, began: float) -> None:
        self._began = began
        self._heard: dict[tuple[str, int], float] = {}  # When a replica of each service last said each format.

    def hear(self, service: str, format: int, now: float) -> None:
        self._heard[service, format] = now

    def readable(self, state: State, now: float) -> int:
        """A node that is silent and has no job is not waited for. If it comes back as it was, it gets none."""
        lately = [key for key, time in self._heard.items() if time > now - _REMEMBER_SECONDS]
        if now < self._began + SILENCE_SECONDS or not {service for service, _ in lately} >= set(SERVICES):
            return state.format
        nodes = (node.format for node in state.nodes.values() if node.jobs or not node.silent)
        return min(FORMAT, *(format for _, format in lately), *nodes)
