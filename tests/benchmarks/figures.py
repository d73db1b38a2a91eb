"""A benchmark's results, and the timing of them."""

import time
from dataclasses import dataclass


@dataclass
class Row:
    what: str
    value: float | None  # None if it could not be measured.
    unit: str
    ratio: float | None = None
    against: str = ""

    def __str__(self):
        if self.value is None:
            return f"{self.what:72}{'missing':>12} ({self.against})"
        value = f"{self.value:,.0f}" if self.value >= 100 else f"{self.value:.3g}"
        compared = f"{self.ratio:.2f}x {self.against}" if self.ratio is not None else ""
        return f"{self.what:72}{value:>12} {self.unit:10}{compared}".rstrip()


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
