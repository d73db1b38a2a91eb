"""What ADMITTED has given out: job numbers, and the first answer to each recent request."""

from collections import Counter, OrderedDict, deque

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from batchbus import limits
from batchbus.messages.events import Command, Submitted, Verdict
from batchbus.model.job import Origin
from batchbus.refusal import Code, Refused

Key = tuple[str, str]  # The user, and the request's key.


class Receipt(Struct, array_like=True, gc=False):
    """A submit's has the jobs' numbers. Any other command's gets its `verdict` from DECIDED."""

    time: float  # When this process first saw the request, on its monotonic clock. In an image, relative to the image.
    digest: bytes
    first: int = 0
    count: int = 0
    arrays: tuple[int, ...] = ()
    verdict: Verdict | None = None

    def matching(self, origin: Origin) -> "Receipt":
        if self.digest != origin.digest:
            raise Refused(Code.KEY_REUSED, "this key was used for another request", "give each request its own")
        return self


def jobs_in(command: Submitted) -> int:
    """With each member of an array counted."""
    return sum(len(entry.spec.array.indices()) if entry.spec.array else 1 for entry in command.bundle.entries)


class Ledger:
    """Each `now` is from the monotonic clock, so that no host's time of day can cut the retry window short."""

    def __init__(self, last_id: int, image: bytes, now: float) -> None:
        self.last_id = last_id
        self._receipts = OrderedDict(msgspec.msgpack.decode(image, type=list[tuple[Key, Receipt]]) if image else ())
        for receipt in self._receipts.values():
            receipt.time = now + min(receipt.time, 0)  # Format 1 has times of day, which count as new.
        self._undecided: deque[tuple[int, str, int]] = deque()  # Each submit's last number, user and size.
        self.undecided: Counter[str] = Counter()  # Each user's jobs that DECIDED has not reached.

    def __len__(self) -> int:
        return len(self._receipts)

    def __contains__(self, key: Key) -> bool:
        return key in self._receipts

    def image(self, now: float) -> bytes:
        self._expire(now)
        return msgspec.msgpack.encode([(key, replace(r, time=r.time - now)) for key, r in self._receipts.items()])

    def find(self, origin: Origin) -> Receipt | None:
        receipt = self._receipts.get(origin.request)
        return receipt.matching(origin) if receipt else None

    def admitted(self, command: Command, now: float) -> Receipt:
        origin = command.origin
        receipt = self._receipt(origin, now)
        if isinstance(command, Submitted):
            entries = command.bundle.entries
            receipt.first, receipt.count = command.first, len(entries)
            receipt.arrays = tuple(number for number, entry in enumerate(entries, command.first) if entry.spec.array)
            self.last_id = command.first + len(entries) - 1
            self._undecided.append((self.last_id, origin.user, size := jobs_in(command)))
            self.undecided[origin.user] += size
        return receipt

    def reached(self, last_decided: int) -> None:
        while self._undecided and self._undecided[0][0] <= last_decided:
            _, user, size = self._undecided.popleft()
            self.undecided[user] -= size

    def decided(self, verdict: Verdict, now: float) -> None:
        self._receipt(verdict.origin, now).verdict = verdict

    def _receipt(self, origin: Origin, now: float) -> Receipt:
        """The two streams are read apart, so either may mention a request first."""
        self._expire(now)
        return self._receipts.setdefault(origin.request, Receipt(now, origin.digest))

    def _expire(self, now: float) -> None:
        receipts = self._receipts
        while receipts and next(iter(receipts.values())).time < now - limits.RETRY_WINDOW_SECONDS:
            receipts.popitem(last=False)
