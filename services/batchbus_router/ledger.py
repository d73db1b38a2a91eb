"""What ADMITTED has given out: job numbers, and the first answer to each recent request."""

from collections import OrderedDict

from msgspec import Struct

from batchbus import limits
from batchbus.api import Problem
from batchbus.events import Command, Submitted, Verdict

Key = tuple[str, str]  # The user, and the request's key.


class Receipt(Struct, gc=False):
    """A submit's has the jobs' numbers. Any other command's gets its `refusals` from DECIDED."""

    time: float
    digest: bytes = b""
    first: int = 0
    count: int = 0
    arrays: tuple[int, ...] = ()
    refusals: list[Problem] | None = None


class Ledger:
    def __init__(self) -> None:
        self.last_id = 0
        self.receipts: OrderedDict[Key, Receipt] = OrderedDict()

    def admitted(self, command: Command) -> None:
        origin = command.origin
        receipt = self._receipt((origin.user, origin.key), origin.time)
        if isinstance(command, Submitted):
            entries = command.bundle.entries
            receipt.digest, receipt.first, receipt.count = command.digest, command.first, len(entries)
            receipt.arrays = tuple(number for number, entry in enumerate(entries, command.first) if entry.spec.array)
            self.last_id = command.first + len(entries) - 1

    def decided(self, verdict: Verdict, time: float) -> None:
        self._receipt((verdict.user, verdict.key), time).refusals = verdict.refusals

    def _receipt(self, key: Key, time: float) -> Receipt:
        """The two streams are read apart, so either may mention a request first."""
        receipts = self.receipts
        while receipts and next(iter(receipts.values())).time < time - limits.RETRY_WINDOW_SECONDS:
            receipts.popitem(last=False)
        return receipts.setdefault(key, Receipt(time))
