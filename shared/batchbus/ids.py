"""Job ids as users write them (17, 17.demo, 17[].demo, 17[3].demo), and the index ranges of arrays."""

import re

from batchbus import limits
from batchbus.refusal import Code, Refused, quoted

# The index of a job that is not a member of an array.
WHOLE = -1
_LARGEST_INDEX = (1 << 31) - 1


def format_id(number: int, server: str, index: int = WHOLE, array: bool = False) -> str:
    member = f"[{index}]" if index != WHOLE else "[]" if array else ""
    return f"{number}{member}.{server}"


def names_server(text: str, server: str) -> bool:
    """Whether a user's name for a server means this one. As with hosts, the domain is optional."""
    return text.lower().partition(".")[0] == server.lower().partition(".")[0]


def parse_id(text: str, server: str) -> tuple[int, list[range] | None]:
    """The job's number, and the members named, if any."""
    match = re.fullmatch(r"(\d{1,15})(?:\[([\d,:-]*)\])?(?:\.([\w.-]+))?(?:@([\w.-]+))?", text, re.ASCII)
    if not match:
        raise Refused(Code.BAD_SCRIPT, f"illegally formed job identifier: {text[:80]}", f"write it like 17.{server}")
    if not all(names_server(name, server) for name in match.group(3, 4) if name):
        raise Refused(Code.UNKNOWN_JOB, f"Unknown Job Id {text[:80]}", f"this server is {server}")
    return int(match[1]), parse_indices(match[2]) if match[2] else None


def reservation_id(number: int, server: str) -> str:
    return f"R{number}.{server}"


def reservation_in(queue: str) -> int:
    """The number of the reservation whose queue this is, or 0."""
    return int(queue[1:]) if re.fullmatch(r"[Rr][0-9]{1,15}", queue) else 0


def parse_reservation_id(text: str, server: str) -> int:
    name, _, suffix = text.partition("@")[0].partition(".")
    if not (number := reservation_in(name)) or (suffix and not names_server(suffix, server)):
        raise unknown_reservation(text, server)
    return number


def unknown_reservation(text: str, server: str) -> Refused:
    return Refused(Code.UNKNOWN_RESERVATION, f"Unknown Reservation Id {text[:80]}" + f".{server}" * ("." not in text))


def parse_indices(text: str) -> list[range]:
    """1-10, 1-10:3, 5, or a list of those."""
    parts = text.split(",")
    limits.check("the array", len(parts), limits.ARRAY_RANGES, "ranges")
    ranges = []
    for part in parts:
        match = re.fullmatch(r"(\d{1,10})(?:-(\d{1,10})(?::(\d{1,10}))?)?", part.strip(), re.ASCII)
        if not match:
            raise _bad_array(part, "is not a range of indices", "write it like 1-100, 1-100:2 or 1,5,7-9")
        first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        if last < first:
            raise _bad_array(part, "runs backwards", f"write {last}-{first}")
        if step == 0:
            raise _bad_array(part, "has a step of 0", "use 1 or more")
        if last > _LARGEST_INDEX:
            raise _bad_array(part, "has too large an index", f"the most is {_LARGEST_INDEX}")
        ranges.append(range(first, last + 1, step))
    limits.check("the array", sum(map(len, ranges)), limits.ARRAY_MEMBERS, "members")
    return ranges


def format_indices(ranges: list[range]) -> str:
    def one(part: range) -> str:
        if len(part) == 1:
            return str(part[0])
        return f"{part[0]}-{part[-1]}" + (f":{part.step}" if part.step > 1 else "")

    return ",".join(map(one, ranges))


def _bad_array(text: str, fault: str, fix: str) -> Refused:
    return Refused(Code.BAD_OPTION, f"the array range {quoted(text)} {fault}", fix)
