"""Judges managers' commands about nodes."""

import math

from batchbus.api import Problem
from batchbus.messages import events
from batchbus.messages.node_protocol import SILENCE_SECONDS
from batchbus.model.node import Node
from batchbus.model.setback import Setback
from batchbus.refusal import Code, Refused, quoted
from batchbus.scheduling.transaction import Transaction
from batchbus_negotiator.completion import Completion
from batchbus_negotiator.contacts import Contacts


class NodeCommands:
    def __init__(self, transaction: Transaction, contacts: Contacts, completion: Completion) -> None:
        self._transaction = transaction
        self._state = transaction.state
        self._contacts = contacts
        self._completion = completion

    def judge(self, command: events.MarkNodes, in_office: float) -> None:
        """`in_office` is for how many seconds this negotiator has led."""
        refusals = []
        for name in command.nodes:
            try:
                node = self._state.nodes.get(name)
                if node is None:
                    raise Refused(Code.UNKNOWN_NODE, f"Unknown node {quoted(name)}")
                if command.remove:
                    self._remove(node, command.origin.user, in_office)
                else:
                    self._mark(node, command)
            except Refused as refused:
                refusals.append(Problem.of(refused))
        self._transaction.make(events.Verdict(command.origin, refusals))

    def _mark(self, node: Node, command: events.MarkNodes) -> None:
        cause = node.fault or node.health
        if command.offline is False and not node.offline and cause:
            raise Refused(Code.WRONG_STATE, f"node {node.name} stays offline while {cause}")
        offline = node.offline if command.offline is None else command.offline
        kept = node.comment if offline or command.offline is None else ""
        self._transaction.make(
            events.NodeMarked(node.name, offline, kept if command.comment is None else command.comment)
        )
        if command.offline is False and node.failing:
            self._transaction.make(events.StartsJudged(node.name, None))

    def _remove(self, node: Node, user: str, in_office: float) -> None:
        """The manager vouches that the node is dead, which is what lets its jobs run again."""
        if node.up:
            fix = "take it offline, let its jobs end, and stop its agent or revoke its credential"
            raise Refused(Code.WRONG_STATE, f"node {node.name} is answering, and would register again", fix)
        if node.jobs and node.changed <= self._state.elected and in_office < SILENCE_SECONDS:
            cause = f"node {node.name} has jobs and may yet answer, as the negotiator has only just started"
            raise Refused(Code.WRONG_STATE, cause, f"try again in {math.ceil(SILENCE_SECONDS - in_office)} s")
        for job in [*node.jobs.values(), *self._state.awaiting_on(node.name)]:
            used = self._contacts.last_known(job, node.name)
            self._completion.end_part(job, node.name, used, Setback("removed", node.name, user))
        self._transaction.make(events.NodeRemoved(node.name))
        self._contacts.forget(node.name)
