"""What each user, project and queue used on each day. These outlast the history window, and are never deleted."""

import datetime
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator

import msgspec
from msgspec import Struct

from batchbus.model.job import Payer

_BLOCK_SECONDS = 32 * 86400


class UsedRun(Struct, gc=False):
    """A run that is over. It is `final` unless its job was queued again."""

    user: str
    project: str
    queue: str
    final: bool
    succeeded: bool
    submitted: float
    started: float
    ended: float
    cpus: int
    gpus: int
    mem: float
    cput: float


class Counts(Struct, array_like=True, gc=False):
    jobs: int = 0
    failed: int = 0
    waited: float = 0.0


class Day(Struct, array_like=True, gc=False):
    """A job counts once in a period: as `carried` on the first day if it began before, and else where it `began`."""

    began: Counts
    carried: Counts
    cpu_seconds: float = 0.0
    gpu_seconds: float = 0.0
    byte_seconds: float = 0.0
    cput: float = 0.0


_Block = dict[tuple[int, Payer], Day]  # By the day's start.
_BLOCKS: msgspec.msgpack.Decoder[_Block] = msgspec.msgpack.Decoder(_Block)


class TotalsImage(Struct, frozen=True):
    since: int  # The start of the first day that they have whole.
    edges: list[int]
    blocks: dict[int, bytes]

    def days(self, since: float, until: float) -> Iterator[tuple[int, Payer, Day]]:
        """Those that start in the period."""
        for number, data in self.blocks.items():
            if since // _BLOCK_SECONDS <= number <= until // _BLOCK_SECONDS:
                block = _unpacked(data)
                yield from ((start, payer, day) for (start, payer), day in block.items() if since <= start < until)


class DailyTotals:
    """Days end at local midnight. Their edges are stored, so that a change of time zone counts nothing twice."""

    def __init__(self, image: TotalsImage) -> None:
        self.since = image.since
        self._edges = list(image.edges)
        self._packed = dict(image.blocks)
        self._open: dict[int, _Block] = {}

    @classmethod
    def starting(cls, moment: float) -> "DailyTotals":
        """With the day that the moment is in."""
        midnight = _midnight(moment, 0)
        return cls(TotalsImage(midnight, [midnight], {}))

    def image(self) -> TotalsImage:
        for number, block in self._open.items():
            self._packed[number] = zlib.compress(msgspec.msgpack.encode(block), 1)
        self._open = {}
        return TotalsImage(self.since, list(self._edges), dict(self._packed))

    def edge_before(self, moment: float) -> int:
        """Or at it."""
        self._cover(moment)
        return self._edges[bisect_right(self._edges, moment) - 1]

    def edge_after(self, moment: float) -> int:
        """Or at it."""
        self._cover(moment)
        return self._edges[bisect_left(self._edges, moment)]

    def nearest_edge(self, moment: float) -> int:
        return min(self.edge_before(moment), self.edge_after(moment), key=lambda edge: abs(edge - moment))

    def add(self, run: UsedRun, sign: int = 1) -> None:
        started, ended, edges = run.started, max(run.ended, run.started), self._edges
        if started < edges[0] or ended >= edges[-1]:
            self._cover(started)
            self._cover(ended)
        first = bisect_right(edges, started) - 1
        for position in range(first, bisect_right(edges, ended)):
            day = self._day(edges[position], (run.user, run.project, run.queue))
            seconds = sign * (min(ended, edges[position + 1]) - max(started, edges[position]))
            day.cpu_seconds += run.cpus * seconds
            day.gpu_seconds += run.gpus * seconds
            day.byte_seconds += run.mem * seconds
            day.cput += run.cput * seconds / (ended - started) if ended > started else sign * run.cput
            if run.final:
                counts = day.began if position == first else day.carried
                counts.jobs += sign
                counts.failed += 0 if run.succeeded else sign
                counts.waited += sign * (started - run.submitted)

    def _day(self, start: int, payer: Payer) -> Day:
        number = start // _BLOCK_SECONDS
        if number not in self._open:
            self._open[number] = _unpacked(self._packed[number]) if number in self._packed else {}
        block = self._open[number]
        if (start, payer) not in block:
            block[start, payer] = Day(Counts(), Counts())
        return block[start, payer]

    def _cover(self, moment: float) -> None:
        edges = self._edges
        while edges[-1] <= moment:
            edges.append(_midnight(edges[-1], 1))
        while edges[0] > moment:
            edges.insert(0, _midnight(edges[0] - 1, 0))


def _unpacked(data: bytes) -> _Block:
    return _BLOCKS.decode(zlib.decompress(data))


def _midnight(moment: float, days_later: int) -> int:
    day = datetime.date.fromtimestamp(moment) + datetime.timedelta(days_later)
    return int(datetime.datetime.combine(day, datetime.time()).timestamp())
