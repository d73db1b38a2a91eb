"""batchbus backup and batchbus restore"""

import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click

from batchbus.refusal import Code, Refused
from batchbus_cli.output import clock, json_option, report
from batchbus_cli.private_files import private_file


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path))
@json_option
def backup(file: Path, as_json: bool) -> None:
    """Copy the cluster's jobs, history and site into FILE, while it runs. Run it as the owner of its folder.

    With - for FILE, it goes to standard output.
    """
    from batchbus_cli.backup.copying import write_backup
    from batchbus_cli.backup.reaching import on_the_store

    if str(file) == "-":
        if as_json or sys.stdout.isatty():
            raise click.UsageError("with -, send standard output to a file or a pipe, and leave out --json")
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
@click.option("--hold", is_flag=True, help="Put a system hold on every unfinished job; qrls -h s releases one.")
@json_option
def restore(file: Path, hold: bool, as_json: bool) -> None:
    """Fill a new cluster's store from a backup, or with - from standard input. Then start it, as with batchbus up."""
    from batchbus_cli.backup.copying import check_backup, restore_backup
    from batchbus_cli.backup.reaching import on_the_store

    with ExitStack() as stack:
        if str(file) == "-":
            # It is read twice: nothing is stored until all of it has been checked.
            file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "standard input")
            with open(file, "wb") as copy:
                shutil.copyfileobj(sys.stdin.buffer, copy)
        head = check_backup(file)
        on_the_store(lambda bus: restore_backup(bus, file, head, hold), new=True)
    taken = clock(head.time)
    jobs = "are held" if hold else "will run, even if they have run since"
    report(as_json, {"time": head.time, "held": hold}, f"restored as of {taken}; jobs that were unfinished then {jobs}")
