"""What ADMITTED has given out: job numbers, and the first answer to each recent request."""

from collections import Counter, OrderedDict, deque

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


def jobs_in(command: Submitted) -> int:
    """With each member of an array counted."""
    return sum(len(entry.spec.array.indices()) if entry.spec.array else 1 for entry in command.bundle.entries)


class Ledger:
    def __init__(self) -> None:
        self.last_id = 0
        self.receipts: OrderedDict[Key, Receipt] = OrderedDict()
        self._undecided: deque[tuple[int, str, int]] = deque()  # Each submit's last number, user and size.
        self.undecided: Counter[str] = Counter()  # Each user's jobs that DECIDED has not reached.

    def admitted(self, command: Command) -> None:
        origin = command.origin
        receipt = self._receipt((origin.user, origin.key), origin.time)
        if isinstance(command, Submitted):
            entries = command.bundle.entries
            receipt.digest, receipt.first, receipt.count = command.digest, command.first, len(entries)
            receipt.arrays = tuple(number for number, entry in enumerate(entries, command.first) if entry.spec.array)
            self.last_id = command.first + len(entries) - 1
            self._undecided.append((self.last_id, origin.user, size := jobs_in(command)))
            self.undecided[origin.user] += size

    def reached(self, last_decided: int) -> None:
        while self._undecided and self._undecided[0][0] <= last_decided:
            _, user, size = self._undecided.popleft()
            self.undecided[user] -= size

    def decided(self, verdict: Verdict, time: float) -> None:
        self._receipt((verdict.user, verdict.key), time).refusals = verdict.refusals

    def _receipt(self, key: Key, time: float) -> Receipt:
        """The two streams are read apart, so either may mention a request first."""
        receipts = self.receipts
        while receipts and next(iter(receipts.values())).time < time - limits.RETRY_WINDOW_SECONDS:
            receipts.popitem(last=False)
        return receipts.setdefault(key, Receipt(time))
