"""Why a request was turned down: a code for programs, and the cause and fix for people."""

from __future__ import annotations

from enum import StrEnum

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable


# These turn the rest of a line around on a terminal.
BIDI_CONTROLS = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"


class Code(StrEnum):
    BAD_MESSAGE = "bad_message"
    BAD_OPTION = "bad_option"
    BAD_SCRIPT = "bad_script"
    BAD_VALUE = "bad_value"
    BAD_SITE = "bad_site"
    BAD_GROUP = "bad_group"
    BAD_USER = "bad_user"
    TOO_LARGE = "too_large"
    UNKNOWN_RESOURCE = "unknown_resource"
    UNKNOWN_QUEUE = "unknown_queue"
    UNKNOWN_JOB = "unknown_job"
    UNKNOWN_NODE = "unknown_node"
    UNKNOWN_RESERVATION = "unknown_reservation"
    BAD_TIME = "bad_time"
    DENIED = "denied"
    READ_ONLY = "read_only"
    NOT_IN_CHUNK = "not_in_chunk"
    REPEATED = "repeated"
    SELECT_CONFLICT = "select_conflict"
    NODES_CONFLICT = "nodes_conflict"
    OVER_LIMIT = "over_limit"
    QUEUE_DISABLED = "queue_disabled"
    NO_ACCESS = "no_access"
    RULE = "rule"
    NOT_ALLOWED = "not_allowed"
    FINISHED = "finished"
    RUNNING = "running"
    WRONG_STATE = "wrong_state"
    KEY_REUSED = "key_reused"
    STALE = "stale"
    DISK_FULL = "disk_full"
    PENDING = "pending"
    UNAVAILABLE = "unavailable"
    INTERNAL = "internal"


class Refused(Exception):
    """A refusal. `line` is the script's line at fault, and `job` the position of the job in its request."""

    def __init__(self, code: Code, cause: str, fix: str = "", *, line: int = 0, job: int | None = None) -> None:
        super().__init__(code, cause, fix)
        self.code = code
        self.cause = cause
        self.fix = fix
        self.line = line
        self.job = job
        # The resource or option at fault, from which the line is found.
        self.about = ""

    def concerning(self, about: str) -> Refused:
        self.about = self.about or about
        return self

    def __str__(self) -> str:
        where = f"line {self.line}: " if self.line else ""
        return printable(where + self.cause + (f"; {self.fix}" if self.fix else ""))


def internal_fault(error: str) -> Refused:
    return Refused(Code.INTERNAL, f"the request met a fault in batchbus ({error})", "the service's log has more")


def not_utf8(what: str, text: str, fix: str = "write it in UTF-8, or rename the file that it is from") -> Refused:
    """Messages are UTF-8, while a file's name or a word of a command line can be any bytes."""
    shown = "".join(f"\\x{ord(char) & 0xFF:x}" if "\udc80" <= char <= "\udcff" else char for char in text)
    return Refused(Code.BAD_VALUE, f"{what} {quoted(shown)} is not UTF-8", fix)


def printable(text: str) -> str:
    """Users' text on one line, with nothing in it that a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(ascii(char)[1:-1] if is_control(char) or char in BIDI_CONTROLS else char for char in text)


def is_control(char: str) -> bool:
    """Narrower than what Python calls unprintable: the spaces and joiners of other scripts are plain text."""
    return char < " " or "\x7f" <= char <= "\x9f" or "\ud800" <= char <= "\udfff" or char in "\u2028\u2029\ufffe\uffff"


def has_control(text: str) -> bool:
    return not text.isprintable() and any(map(is_control, text))


def quoted(value: object) -> str:
    text = str(value)
    return f'"{text}"' if len(text) <= 80 else f'"{text[:77]}..."'


def did_you_mean(word: str, known: Iterable[str]) -> str:
    from difflib import get_close_matches

    close = get_close_matches(word[:100], list(known), n=1, cutoff=0.7)
    return f"did you mean {close[0]}?" if close else ""
