"""Keeps the kernel's out-of-memory killer from the keeper, and from nothing that the keeper starts."""

from contextlib import suppress
from pathlib import Path

_SCORE = Path("/proc/self/oom_score_adj")
_NEVER = -1000


def own_score() -> int:
    with suppress(OSError):
        return int(_SCORE.read_text())
    return 0


def shield() -> None:
    """It needs CAP_SYS_RESOURCE, which a private cluster and most containers lack."""
    set_score(_NEVER)


def set_score(score: int) -> None:
    with suppress(OSError):
        _SCORE.write_text(str(score))
