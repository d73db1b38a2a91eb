"""pbsnodes"""

from __future__ import annotations

import itertools
import sys
import time

from batchbus.pbs.qstat_row import cut
from batchbus.refusal import printable
from batchbus_cli.gate import Gate
from batchbus_cli.pbs.attributes import flattened, json_texts, kilobytes, long_text
from batchbus_cli.pbs.command import Command, Usage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from batchbus_cli.gate import Json

_USAGE = """pbsnodes [-o | -r] [-C comment] node...
       pbsnodes [-a] [-v] [-S [-j] [-L]] [-F json|dsv] [-D delimiter] [node...]
       pbsnodes -l"""
_JOB_HEAD = """\
                                                        mem       ncpus   nmics   ngpus
vnode           state           njobs   run   susp      f/t        f/t     f/t     f/t   jobs
--------------- --------------- ------ ----- ------ ------------ ------- ------- ------- -------"""
_HEAD = """\
vnode           state           OS       hardware host            queue        mem     ncpus   nmics   ngpus  comment
--------------- --------------- -------- -------- --------------- ---------- -------- ------- ------- ------- ---------\
"""


def main() -> int:
    return Command("pbsnodes", _USAGE).run(_run)


def _run(command: Command) -> None:
    options, names = command.options("acHjLlorSv", "CDF")
    if options.keys() & set("Ccor"):
        _mark(command, options, names)
        return
    style = options.get("F", "").lower()
    if not (names or options.keys() & set("al")) or style not in ("", "json", "dsv"):
        raise Usage
    server = ""
    nodes: list[Json] = []
    for page in Gate().pages("nodes", {"names": names or None}):
        command.complain_of(page["refusals"])
        nodes, server = nodes + page["nodes"], page["server"]
    describe = _attributes if "S" not in options else _job_summary if "j" in options else _summary
    if "l" in options:
        for node in nodes:
            if "down" in node["state"] or "offline" in node["state"]:
                print(f"{node['name']:20} {node['state']} {printable(node['comment'])}".rstrip())
    elif style == "json":
        print(*json_texts("nodes", [(server, {node["name"]: describe(node) for node in nodes})]), sep="", end="")
    elif "S" in options and not style:
        _print_table(nodes, options)
    else:
        for node in nodes:
            _print_long(node, describe(node), style, options.get("D") or "|")


def _mark(command: Command, options: Json, names: list[str]) -> None:
    back = bool(options.keys() & set("cr"))
    if not names or (back and "o" in options):
        raise Usage
    change = {
        "nodes": names,
        "offline": True if "o" in options else False if back else None,
        "comment": options.get("C"),
    }
    command.complain_of(Gate().change_each("mark", change))


def _in_kilobytes(shown: Json, values: Json) -> Json:
    sizes = (name for name, text in shown.items() if type(values[name]) is int and str(text).endswith("b"))
    return shown | {name: kilobytes(values[name]) for name in sizes}


def _attributes(node: Json) -> Json:
    attributes = {
        "Mom": node["resources"].get("host", node["name"]),
        "ntype": "PBS",
        "state": node["state"],
        "pcpus": node["resources"].get("ncpus", 0),
        "jobs": list(node["jobs"]),
        "resources_available": _in_kilobytes(node["resources_available"], node["resources"]),
        "resources_assigned": _in_kilobytes(node["resources_assigned"], node["used"]),
        "comment": node["comment"],
        "enforcement": node["enforcement"],
        "sharing": "default_shared",
        "last_state_change_time": int(node["changed"]),
    }
    return {name: value for name, value in attributes.items() if value or value == 0}


def _print_long(node: Json, attributes: Json, style: str, delimiter: str) -> None:
    if "jobs" in attributes:
        cpus = itertools.count()
        attributes["jobs"] = ", ".join(f"{job}/{next(cpus)}" for job, n in node["jobs"].items() for _ in range(n or 1))
    if "last_state_change_time" in attributes:
        attributes["last_state_change_time"] = time.ctime(node["changed"])
    if style == "dsv":
        sys.stdout.write(long_text("Name", node["name"], attributes, style, delimiter).replace("Name: ", "Name=", 1))
    else:
        print(node["name"], *(f"     {line}" for line in flattened(attributes)), "", sep="\n")


def _rough_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 10) // 10, 5)
    return f"{round(size / 1024**power)}{' kmgtp'[power]}b"


def _summary(node: Json) -> Json:
    has = node["resources"]
    return {
        "State": node["state"],
        "OS": "--",
        "hardware": "--",
        "host": has.get("host", node["name"]),
        "queue": "--",
        "Memory": _rough_size(has.get("mem", 0)),
        "ncpus": has.get("ncpus", 0),
        "nmics": 0,
        "ngpus": has.get("ngpus", 0),
        "comment": printable(node["comment"]) or "--",
    }


def _job_summary(node: Json) -> Json:
    def free_of_total(name: str) -> str:
        total = node["resources"].get(name, 0)
        amounts = max(total - node["used"].get(name, 0), 0), total
        return "/".join(_rough_size(amount) if name == "mem" else str(amount) for amount in amounts)

    counts = {"Total Jobs": len(node["jobs"]), "Running Jobs": len(node["jobs"]), "Suspended Jobs": 0}
    shares = {f"{name} f/t": free_of_total(name) for name in ("mem", "ncpus", "nmics", "ngpus")}
    return {"State": node["state"], **counts, **shares, "jobs": list(node["jobs"])}


def _print_table(nodes: list[Json], options: Json) -> None:
    print(_JOB_HEAD if "j" in options else _HEAD)
    for node in nodes:
        name, state = (f"{text:15}" if "L" in options else cut(text, 15) for text in (node["name"], node["state"]))
        if "j" in options:
            _, *numbers, jobs = _job_summary(node).values()
            listed = ",".join(job.partition(".")[0] for job in jobs) or "--"
            print(name, state, "{:6} {:5} {:6} {:>12} {:>7} {:>7} {:>7}".format(*numbers), listed)
        else:
            _, *fields = _summary(node).values()
            print(name, state, "{:8} {:8} {:15} {:10} {:>8} {:7} {:7} {:7} {}".format(*fields))
