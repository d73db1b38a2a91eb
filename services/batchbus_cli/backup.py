"""batchbus backup, restore and recover"""

from __future__ import annotations

import os
import shutil
import stat
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import click

from batchbus.refusal import Code, Refused
from batchbus_admin.private_files import private_file
from batchbus_cli.output import clock, json_option, report

if TYPE_CHECKING:
    from batchbus.bus.connection import Bus
    from batchbus_admin.backup.restoring import Result


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path))
@json_option
def backup(file: Path, as_json: bool) -> None:
    """Copy the cluster's jobs, history and site into FILE, while it runs. Run it as the owner of its folder.

    With - for FILE, it goes to standard output.
    """
    from batchbus_admin.backup.copying import write_backup
    from batchbus_admin.backup.reaching import on_the_store

    if str(file) == "-":
        if as_json or sys.stdout.isatty():
            raise click.UsageError("with -, send standard output to a file or a pipe, and leave out --json")
        # The shell made the file, with the user's umask, and it is about to hold everyone's scripts.
        if stat.S_ISREG(os.fstat(1).st_mode):
            os.fchmod(1, 0o600)
        # A copy that a trim overtakes starts again, which a pipe cannot.
        with tempfile.TemporaryFile() as whole:
            on_the_store(lambda bus: write_backup(bus, whole), new=False)
            whole.seek(0)
            shutil.copyfileobj(whole, sys.stdout.buffer)
        sys.stdout.flush()
        return
    if not file.parent.is_dir() or (file.exists() and not file.is_file()):
        raise Refused(Code.BAD_VALUE, f"cannot write {file}: it must be a plain file, in a folder that exists")
    with private_file(file) as output:
        head = on_the_store(lambda bus: write_backup(bus, output), new=False)
    size = file.stat().st_size
    report(as_json, {"file": str(file), "time": head.time, "bytes": size}, f"{file}: {size:,} bytes")


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path))
@click.option(
    "--hold/--no-hold", default=True, help="Hold every unfinished job, as it may have run since. Default: hold."
)
@json_option
def restore(file: Path, hold: bool, as_json: bool) -> None:
    """Fill a new cluster's store from a backup, or with - from standard input. Then start it, as with batchbus up."""
    from batchbus_admin.backup.copying import check_backup
    from batchbus_admin.backup.reaching import on_the_store
    from batchbus_admin.backup.restoring import restore_backup

    with ExitStack() as stack:
        if str(file) == "-":
            # It is read twice: nothing is stored until all of it has been checked.
            file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "standard input")
            with open(file, "wb") as copy:
                shutil.copyfileobj(sys.stdin.buffer, copy)
        head = check_backup(file)
        result = on_the_store(lambda bus: restore_backup(bus, file, head, hold), new=True)
    found = {"time": head.time, "held": hold, "unfinished": result.unfinished, "next_job": result.next_job}
    report(as_json, found, f"restored as of {clock(head.time)}\n{_what_next(result, hold)}")


@click.command()
@json_option
def recover(as_json: bool) -> None:
    """Mend a store that has lost data, keeping all that can be read. Stop the cluster's services first.

    It is then as after a restore: unfinished jobs are held, and job numbers skip ahead.
    """
    from batchbus import paths
    from batchbus.bus.jetstream import exists, has_readers
    from batchbus.messages import subjects
    from batchbus_admin.backup.copying import write_salvage
    from batchbus_admin.backup.reaching import on_the_store
    from batchbus_admin.backup.restoring import restore_backup

    file = Path(paths.cluster_folder(), time.strftime("recovered-%Y%m%d-%H%M%S.backup"))

    async def work(bus: Bus) -> Result:
        if await exists(bus, subjects.RESTORING):
            fix = f"run batchbus restore with its file; that of a recover is in {file.parent}"
            raise Refused(Code.WRONG_STATE, "a restore into this store has not finished", fix)
        if await has_readers(bus, subjects.DECIDED):
            raise Refused(Code.WRONG_STATE, "services are using the store", "stop them first")
        with private_file(file) as output:
            head = await write_salvage(bus, output)
        return await restore_backup(bus, file, head, hold=True, replace=True)

    result = on_the_store(work, new=False)
    found = {"file": str(file), "unfinished": result.unfinished, "next_job": result.next_job}
    report(as_json, found, f"recovered, with a copy of all that could be read in {file}\n{_what_next(result, True)}")


def _what_next(result: Result, hold: bool) -> str:
    numbers = f"New jobs are numbered from {result.next_job}."
    if not result.unfinished:
        return numbers
    if not hold:
        return f"Unfinished jobs, {result.unfinished:,} in all, will run even if they have run since. {numbers}"
    return (
        f"Unfinished jobs, {result.unfinished:,} in all, are held, as they may have run since. {numbers}\n"
        "Once the cluster is up, qdel those that have run. Release one with qrls -h s ID, "
        "or the rest with: batchbus release --cause restore"
    )
