"""What the silence of a node costs. It proves nothing, so no job is failed for it, or repeated unless the site says."""

from batchbus.messages import events
from batchbus.messages.node_protocol import HEARTBEAT_SECONDS, SILENCE_SECONDS
from batchbus.model.job import GRACE_SECONDS, Job, Run
from batchbus.model.life_cycle import Phase
from batchbus.model.setback import Setback
from batchbus.scheduling.transaction import Transaction
from batchbus_negotiator.completion import Completion
from batchbus_negotiator.contacts import Contacts

_PATIENCE_SECONDS = 300
# A node that was only just found silent, as when the bus comes back, has a chance to answer.
_LEAST_SECONDS = 2 * HEARTBEAT_SECONDS


class Silence:
    def __init__(self, transaction: Transaction, contacts: Contacts, completion: Completion) -> None:
        self._transaction = transaction
        self._state = transaction.state
        self._contacts = contacts
        self._completion = completion
        self._found: list[str] = []

    def check(self, now: float) -> None:
        state, contacts = self._state, self._contacts
        self._found = [name for name, time in contacts.heard.items() if time < now - SILENCE_SECONDS]
        for name in self._found:
            if name in state.nodes and not state.nodes[name].silent:
                self._transaction.make(events.NodeDown(name))
        if now > contacts.began + SILENCE_SECONDS:
            # These have not answered this negotiator at all.
            for node in state.nodes.values():
                if not (node.up or node.silent or node.name in contacts.heard):
                    self._transaction.make(events.NodeDown(node.name))
        for name in state.silent_nodes:
            contacts.silent_since.setdefault(name, now)
        self.release_forced()
        for job in state.stranded_jobs():
            assert job.run
            self._see_to(job, job.run, now)

    def release_forced(self) -> None:
        """A job that is deleted by force waits for no silent node. If that comes back, the part is stopped there."""
        for job in self._state.stranded_jobs():
            assert job.run
            if job.run.stop and job.run.stop.force:
                for name in self._state.silent_nodes_of(job.run):
                    self._completion.end_part(job, name, self._contacts.last_known(job, name))

    def round_worked(self) -> None:
        """Only now, as a round that is tried again must find the same nodes silent."""
        while self._found:
            self._contacts.heard.pop(self._found.pop(), None)

    def _see_to(self, job: Job, run: Run, now: float) -> None:
        state, contacts = self._state, self._contacts
        silent = state.silent_nodes_of(run)
        seconds = now - max(contacts.silent_since[name] for name in silent)
        if seconds < _LEAST_SECONDS:
            return
        requeue_after = state.catalog.requeue_after if job.spec.rerunnable and not run.result else 0
        # A script that was never allowed to start cannot be running, so that job can be tried elsewhere.
        if run.held_back or 0 < requeue_after <= seconds:
            self._give_up_parts(job, silent)
        elif not requeue_after and self._is_over(run, seconds):
            self._stop_parts(job, run, [name for name in run.live_nodes if name not in silent])
            if len(run.live_nodes) == len(silent):
                self._completion.end_without(job, silent, contacts.last_known(job, run.first_node))
        elif run.first_node in silent and seconds >= _PATIENCE_SECONDS:
            self._stop_parts(job, run, [name for name in run.live_nodes if self._long_idle(job, name)])

    def _is_over(self, run: Run, silence: float) -> bool:
        certain = min(self._transaction.now, self._transaction.certain)
        script_over = run.result is not None and silence >= _PATIENCE_SECONDS
        return script_over or certain >= run.end + GRACE_SECONDS

    def _long_idle(self, job: Job, name: str) -> bool:
        status = self._contacts.status(job, name)
        return self._state.nodes[name].up and status is not None and status.idle >= _PATIENCE_SECONDS

    def _give_up_parts(self, job: Job, silent: list[str]) -> None:
        for name in silent:
            self._completion.end_part(job, name, self._contacts.last_known(job, name), Setback("silent", name))

    def _stop_parts(self, job: Job, run: Run, names: list[str]) -> None:
        for name in names:
            if run.parts[name].phase in (Phase.SETUP, Phase.RUNNING):
                self._transaction.make(events.PartMoved(job.id, name, Phase.STOPPING, job.index))
