"""pbs_rsub, pbs_rstat and pbs_rdel."""

from __future__ import annotations

import os
import time

from batchbus.pbs.options import fields_of, parse_start_time
from batchbus.refusal import Code, Refused, printable
from batchbus.units import format_duration, parse_duration
from batchbus_cli.gate import Gate
from batchbus_cli.pbs.attributes import exec_vnode, flattened
from batchbus_cli.pbs.command import Command, Usage
from batchbus_cli.zones import local_zone

TYPE_CHECKING = False
if TYPE_CHECKING:
    from batchbus_cli.gate import Json

_OPTIONS = "DEIlmMNqrRU"
_USAGE = """pbs_rsub [-R start] [-E end] [-D duration] [-l resource_list] [-N name] [-q reservable_queue]
                [-r recurrence_rule] [-U user,...] [-I seconds] [--hosts host...]"""
# state: (PBS's two letters, its name, its number)
_STATES = {
    "confirmed": ("CO", "RESV_CONFIRMED", 2),
    "running": ("RN", "RESV_RUNNING", 5),
    "finished": ("FN", "RESV_FINISHED", 6),
    "deleted": ("DE", "RESV_DELETED", 8),
    "given_up": ("DE", "RESV_DELETED", 8),
    "degraded": ("DG", "RESV_DEGRADED", 10),
}
_HEAD = "Resv ID    Queue    User     State             Start / Duration / End              \n" + "-" * 69


def pbs_rsub() -> int:
    return Command("pbs_rsub", _USAGE).run(_submit)


def pbs_rstat() -> int:
    return Command("pbs_rstat", "pbs_rstat [-B | -f | -S] [-x] [reservation_id...]").run(_show)


def pbs_rdel() -> int:
    return Command("pbs_rdel", "pbs_rdel reservation_id...").run(_delete)


def _submit(command: Command) -> None:
    maintenance = "--hosts" in command.words
    command.words = [word for word in command.words if word != "--hosts"]
    listed, hosts = command.every_option("", _OPTIONS)
    options = dict(listed)
    if bool(hosts) != maintenance:
        raise Usage
    resources = fields_of([option for option in listed if option[0] == "l"]).get("resources", {})
    request = _times(options, resources.pop("walltime", None))
    request["stages"] = [{"resources": resources, "duration": request.pop("duration")}]
    request |= {"name": options.get("N", ""), "queue": options.get("q", ""), "host": os.uname().nodename}
    request |= {
        "users": [user.removeprefix("+") for user in options.get("U", "").split(",") if user],
        "maintenance": hosts or None,
    }
    if any(user.startswith("-") for user in request["users"]):
        raise Refused(Code.BAD_OPTION, "-U lists who may use it, and nobody else can", "leave out the names with a -")
    if "r" in options:
        request |= {"recurrence": options["r"], "timezone": os.environ.get("PBS_TZID") or local_zone()}
    reply = Gate().change("reserve", request)
    print(reply["id"], "CONFIRMED" if reply["granted"] else "DENIED")
    for note in reply["notes"] + [
        f"-{letter} has no effect: batchbus sends no mail" for letter in "mM" if letter in options
    ]:
        command.note(note)
    if not reply["granted"]:
        command.complain(Refused(Code.DENIED, reply["cause"]))


def _times(options: Json, walltime: str | None) -> Json:
    """As in PBS, any two of start, end and duration give the third. All three give a window to search."""
    if "r" in options and "PBS_TZID" in os.environ:
        os.environ["TZ"] = os.environ["PBS_TZID"]
        time.tzset()
    try:
        start, end = (
            parse_start_time(options[letter], time.time(), letter) if letter in options else None for letter in "RE"
        )
    except Refused as refused:
        raise Refused(Code.BAD_TIME, refused.cause, refused.fix) from None
    duration = parse_duration(text) if (text := options.get("D", walltime)) else None
    if duration is None:
        if start is None or end is None or end < start:
            raise Refused(Code.BAD_TIME, "Bad time specification(s)", "give a duration, or a start and a later end")
        return {"arrival": start, "duration": end - start}
    if end is not None and start is None:
        return {"arrival": end - duration, "duration": duration}
    return {"arrival": start, "deadline": end, "duration": duration}


def _show(command: Command) -> None:
    options, ids = command.options("BfFSx")
    headed = False
    for page in Gate().pages("reservations", {"ids": ids or None, "finished": "x" in options}):
        # PBS exits 0 for an unknown reservation.
        for problem in page["refusals"]:
            command.note(problem["message"])
        for item in page["reservations"]:
            if options.keys() & set("fF"):
                print(f"Resv ID: {item['id']}", *flattened(_attributes(item, page["server"])), "", sep="\n")
            elif "B" in options:
                print(f"Resv ID: {item['id']}")
            else:
                print(*[_HEAD] * (not headed), _row(item), sep="\n")
                headed = True


def _row(item: Json) -> str:
    start, end = (_short_time(item[edge]) for edge in ("start", "end"))
    owner, state = printable(f"{item['owner']}@{item['host']}"), _STATES[item["state"]][0]
    times = f"{start:>17.17} / {item['end'] - item['start']} / {end:17.17}"
    return f"{item['id']:10} {_queue(item):8} {owner:8.8} {state:5} {times}"


def _short_time(moment: int) -> str:
    then, now = time.localtime(moment), time.localtime()
    pattern = "Today %H:%M" if then[:3] == now[:3] else "%a %b %d %H:%M" if then[0] == now[0] else "%a %b %d %Y %H:%M"
    return time.strftime(pattern, then)


def _queue(item: Json) -> str:
    return str(item["id"].partition(".")[0])


def _attributes(item: Json, server: str) -> Json:
    def when(moment: float) -> str:
        return time.strftime("%a %b %d %H:%M:%S %Y", time.localtime(moment))

    host, history, length = item["host"] or server, item["history"], item["end"] - item["start"]
    nodes = item["bookings"][0]["nodes"] if item["bookings"] else {}
    attributes = {
        "Reserve_Name": item["name"] or "NULL",
        "Reserve_Owner": f"{item['owner']}@{host}",
        "reserve_state": _STATES[item["state"]][1],
        "reserve_substate": _STATES[item["state"]][2],
        "reserve_start": when(item["start"]),
        "reserve_end": when(item["end"]),
        "reserve_duration": length,
        "queue": _queue(item),
        "Resource_List": item["resource_list"] | {"walltime": format_duration(length)},
        "resv_nodes": exec_vnode([{"node": node, "count": 1, "resources": held} for node, held in nodes.items()]),
        "Authorized_Users": ",".join(f"{user}@{host}" for user in item["users"]),
        "server": server,
        "ctime": when(history[0]["time"]),
        "mtime": when(history[-1]["time"]),
        "reserve_rrule": item["recurrence"],
        "reserve_timezone": item["timezone"],
        "reserve_index": item["recurrence"] and item["occurrence"],
        "reserve_count": item["occurrences"],
        "Submit_Host": host,
        "comment": len(history) > 1 and history[-1]["text"],
    }
    return {name: value for name, value in attributes.items() if value}


def _delete(command: Command) -> None:
    if not (ids := command.options("")[1]):
        raise Usage
    command.complain_of(Gate().change_each("unreserve", {"ids": ids}))
