"""Notices when the plan no longer holds."""

from batchbus.faults import OnFault
from batchbus.messages.events import Repair, check_storable_decisions
from batchbus.model.job import Origin
from batchbus.state.cluster import State
from batchbus_planner.search.repairing import needs_repair, repair

_AGAIN_SECONDS = 2


class RepairMonitor:
    """Proposes a repair for each version of the plan that needs one, and again if the negotiator drops it."""

    def __init__(self, state: State, on_fault: OnFault) -> None:
        self._on_fault = on_fault
        self._state = state
        self._settled = -1
        self._proposed = -1, 0.0  # The version, and when.

    def check(self, now: float) -> Repair | None:
        state, version = self._state, self._state.calendar.version
        awaited = version == self._proposed[0] and 0 <= now - self._proposed[1] < _AGAIN_SECONDS
        if version == self._settled or awaited:
            return None
        try:
            changes, unsettled = repair(state, now) if needs_repair(state, now) else ([], False)
            check_storable_decisions(list(changes))
        except Exception as error:
            self._on_fault("repair", "reservations are not repaired until the plan or a node changes", error)
            changes, unsettled = [], False
        if changes:
            self._proposed = version, now
            return Repair(Origin("", "", now), version, changes)
        if not unsettled:
            self._settled = version
        return None
