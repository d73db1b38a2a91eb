"""qstat"""

from __future__ import annotations

import binascii
import sys
import zlib

from batchbus.ids import names_server
from batchbus.refusal import Code, Refused, quoted
from batchbus_cli.gate import Gate
from batchbus_cli.pbs import attributes, tables
from batchbus_cli.pbs.command import Command, Usage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from batchbus_cli.gate import Json

_USAGE = """qstat [-f] [-J] [-p] [-t] [-x] [-F json|dsv | -w] [-D delimiter] [job_identifier... | destination...]
       qstat [-a|-i|-r|-H] [-J] [-t] [-x] [-u user] [-n] [-s] [-G|-M] [-1] [-w] [job_identifier... | destination...]
       qstat -Q [-f] [-F json|dsv] [destination...]
       qstat -q [destination...]
       qstat -B [-f] [-F json|dsv] [server]"""
_ALTERNATE = set("airHunsGM1")
_STATES = {"i": "QHW", "r": "REB", "H": "FX"}


def main() -> int:
    return Command("qstat", _USAGE).run(_show)


def _show(command: Command) -> None:
    options, operands = command.options("fJptxEwairHnsGM1QqB", "FDu")
    options["style"] = options.get("F", "wide" if "w" in options else "").lower()
    if "F" in options and (options["style"] not in ("json", "dsv") or "f" not in options):
        raise Usage("-F takes json or dsv, and needs -f")
    if sum(letter in options for letter in "QqB") > 1 or ("f" in options and options.keys() & set("1nsq")):
        raise Usage("conflicting options")
    if options.keys() & set("QqB"):
        _show_server(command, options, operands)
    elif "f" in options:
        _show_long(options, "Job Id", "Jobs", _long_jobs(command, options, operands))
    elif not command.words:
        _show_all()
    else:
        _show_table(command, options, operands)


def _pages(command: Command, options: Json, operands: list[str], **wanted: bool) -> Iterator[tuple[str, list[Json]]]:
    """The server's name, with some of the jobs."""
    query: Json = {"finished": "x" in options or "H" in options, "members": "t" in options, **wanted}
    query["states"] = "".join(states for letter, states in _STATES.items() if letter in options) or None
    if "u" in options:
        query["users"] = [user.partition("@")[0] for user in options["u"].split(",")]
    queries: list[Json] = []
    for operand in operands:
        if not operand[:1].isdigit():
            queries.append({"queue": operand})
        elif queries and "ids" in queries[-1]:
            queries[-1]["ids"].append(operand)
        else:
            queries.append({"ids": [operand]})
    gate = Gate()
    for which in queries or [{}]:
        try:
            for page in gate.pages("jobs", query | which):
                command.complain_of(page["refusals"])
                jobs = page["jobs"]
                if "J" in options:
                    jobs = [job for job in jobs if "[" in job["id"] and ("[]" in job["id"]) != ("t" in options)]
                yield page["server"], jobs
        except Refused as refused:
            if refused.code != Code.UNKNOWN_QUEUE:
                raise
            command.complain(refused)


def _show_all() -> None:
    head = tables.brief_head({}).encode()
    for page in Gate().pages("table", {}):
        for block in page["blocks"]:
            sys.stdout.buffer.write(head + zlib.decompress(binascii.a2b_base64(block), bufsize=1 << 16))
            head = b""


def _show_table(command: Command, options: Json, operands: list[str]) -> None:
    alternate, headed = bool(options.keys() & _ALTERNATE), False
    row = tables.alternate_row if alternate else tables.brief_row
    for server, jobs in _pages(command, options, operands, size=alternate, full=("n" if alternate else "p") in options):
        if jobs and not headed:
            sys.stdout.write(tables.alternate_head(server, options) if alternate else tables.brief_head(options))
            headed = True
        sys.stdout.write("".join(row(job, options) for job in jobs))


def _long_jobs(command: Command, options: Json, operands: list[str]) -> Iterator[tuple[str, Json]]:
    for server, jobs in _pages(command, options, operands, full=True):
        yield server, {job["id"]: attributes.job_attributes(job, server) for job in jobs}


def _show_long(options: Json, title: str, json_title: str, parts: Iterator[tuple[str, Json]]) -> None:
    if options["style"] == "json":
        sys.stdout.writelines(attributes.json_texts(json_title, parts))
        return
    for _, items in parts:
        for name, item in items.items():
            sys.stdout.write(attributes.long_text(title, name, item, options["style"], options.get("D") or "|"))


def _show_server(command: Command, options: Json, operands: list[str]) -> None:
    status = Gate().ask("status", {})
    server = status["server"]
    if "B" in options:
        if unknown := [name for name in operands if not names_server(name, server)]:
            raise Refused(Code.UNKNOWN_QUEUE, f"there is no server {quoted(unknown[0])}", f"this one is {server}")
        described = attributes.server_attributes(status)
        if "f" in options:
            _show_long(options, "Server", "Server", iter([(server, {server: described})]))
        else:
            print(tables.server_table(status, described["server_state"]))
        return
    names = [name for operand in operands if (name := operand.partition("@")[0])]
    queues = [queue for queue in status["queues"] if not names or queue["name"] in names]
    for name in set(names) - {queue["name"] for queue in queues}:
        command.complain(Refused(Code.UNKNOWN_QUEUE, f"Unknown queue {quoted(name)}"))
    if "f" in options:
        _show_long(
            options, "Queue", "Queue", iter([(server, {q["name"]: attributes.queue_attributes(q) for q in queues})])
        )
    elif queues:
        print(tables.queue_table(queues) if "Q" in options else tables.limit_table(server, queues))
