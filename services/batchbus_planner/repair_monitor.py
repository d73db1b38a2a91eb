"""Notices when the plan no longer holds."""

from batchbus.faults import OnFault
from batchbus.messages.events import Repair, check_storable_decisions
from batchbus.model.job import Origin
from batchbus.reserving.repairing import needs_repair, repair
from batchbus.state.cluster import State


class RepairMonitor:
    """Proposes a repair once for each version of the plan that needs one."""

    def __init__(self, state: State, on_fault: OnFault) -> None:
        self._on_fault = on_fault
        self._state = state
        self._settled = -1

    def check(self, now: float) -> Repair | None:
        state, version = self._state, self._state.calendar.version
        if version == self._settled:
            return None
        try:
            changes, unsettled = repair(state, now) if needs_repair(state, now) else ([], False)
            check_storable_decisions(list(changes))
        except Exception as error:
            self._on_fault("repair", "reservations are not repaired until the plan or a node changes", error)
            changes, unsettled = [], False
        if changes or not unsettled:
            self._settled = version
        return Repair(Origin("", "", now), version, changes) if changes else None
