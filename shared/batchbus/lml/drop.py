"""Writes the folder from which an LLview server takes its input."""

import os
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

from batchbus.lml.markup import document
from batchbus.lml.sheets import SYSTEM_TIME, Sheet, of_type

FILES = {
    "system": "sysinfo_LML.xml",
    "node": "nodes_LML.xml",
    "job": "jobs_LML.xml",
    "reservation": "reservation_LML.xml",
    "class": "classes_LML.xml",
    "step": "jobs_step_LML.xml",
    "usermap": "slurmaccounts_LML.xml",
}
READY = "datafiles.xml.ready"


def write_folder(folder: Path, sheets: list[Sheet]) -> None:
    """Nothing is replaced until all of it is written."""
    folder.mkdir(parents=True, exist_ok=True)
    _advance_clock(of_type(sheets, "system")[0], folder / FILES["system"])
    drafts = {kind: folder / f".{name}.{os.getpid()}" for kind, name in FILES.items()}
    try:
        for kind, draft in drafts.items():
            with open(draft, "w", encoding="utf-8") as file:
                file.writelines(document(of_type(sheets, kind)))
                file.flush()
                os.fsync(file.fileno())
        (folder / READY).unlink(missing_ok=True)
        for kind, draft in drafts.items():
            draft.replace(folder / FILES[kind])
        (folder / READY).touch()
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def _advance_clock(system: Sheet, previous: Path) -> None:
    """A time that LLview has seen breaks its index, and one comes again within a second or when clocks go back."""
    (stamp,) = system.column("system_time")
    now = datetime.strptime(stamp, SYSTEM_TIME)
    with suppress(OSError, ValueError):
        written = previous.read_text("utf-8").partition('key="system_time" value="')[2].partition('"')[0]
        last = datetime.strptime(written, SYSTEM_TIME)
        if now <= last < now + timedelta(days=1):
            system.rows[0] = system.rows[0].replace(stamp, (last + timedelta(seconds=1)).strftime(SYSTEM_TIME))
