"""batchbus lml"""

from __future__ import annotations

import sys
import time

import click

from batchbus.refusal import Code, Refused
from batchbus_admin.console import note
from batchbus_cli.gate import Gate
from batchbus_cli.output import json_option, report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from batchbus.lml.sheets import Sheet

_TRIES = 3


@click.command()
@click.option("--views", is_flag=True, help="Add job tables, totals by user and queue, and a node display.")
@click.option("--request", metavar="FILE", help="Add the views that this PTP layout asks for. - is standard input.")
@click.option("--merge", is_flag=True, help="Add other clusters' raw LML, from the FILEs.")
@click.option("--llview", metavar="DIR", help="Write LLview's drop folder, and print nothing.")
@click.option("--every", type=click.IntRange(1, 86400), metavar="SECONDS", help="With --llview: again and again.")
@json_option
@click.argument("files", nargs=-1, metavar="[FILE]...")
def lml(
    views: bool,
    request: str | None,
    merge: bool,
    llview: str | None,
    every: int | None,
    as_json: bool,
    files: tuple[str, ...],
) -> None:
    """Print the cluster as LML, for LLview and PTP."""
    if merge != bool(files):
        raise click.UsageError("--merge and FILE go together")
    if llview is None and every:
        raise click.UsageError("--every needs --llview")
    if llview is not None and (views or request is not None):
        raise click.UsageError("--llview writes raw LML, so it takes neither --views nor --request")
    if [request, *files].count("-") > (0 if every else 1):
        raise click.UsageError("standard input can be read only once")
    if llview is not None:
        _keep_folder(llview, files, every, as_json)
        return
    try:
        _print(_document(views, request, files), as_json)
    except Refused as refused:
        if request is not None and not as_json:
            _print(_failure(refused), as_json)
        raise


def _document(views: bool, request: str | None, files: tuple[str, ...]) -> Iterable[str]:
    if not views and request is None:
        from batchbus.lml.markup import document

        return document(_sheets(files))
    from batchbus.lml.layout import requested_layout, usual_layout
    from batchbus.lml.views import full_lml

    layout = usual_layout() if request is None else requested_layout(request)
    if views:
        layout.add_totals()
    return full_lml(_sheets(files), layout)


def _failure(refused: Refused) -> Iterable[str]:
    """PTP's client reads only standard output."""
    from batchbus.lml.markup import document
    from batchbus.lml.sheets import Rows

    rows = Rows()
    rows.add("system", "sys1", "error", {"errormsg": refused})
    return document(rows.sheets())


def _print(pieces: Iterable[str], as_json: bool) -> None:
    if as_json:
        report(True, {"lml": "".join(pieces)}, "")
    else:
        sys.stdout.buffer.writelines(map(str.encode, pieces))
        sys.stdout.buffer.flush()


def _keep_folder(folder: str, files: tuple[str, ...], every: int | None, as_json: bool) -> None:
    from pathlib import Path

    from batchbus.lml.drop import FILES, READY, write_folder

    while True:
        began = time.monotonic()
        try:
            write_folder(Path(folder), _sheets(files, FILES))
            report(as_json, {"folder": folder, "files": [*FILES.values(), READY]}, "")
        except (Refused, OSError) as error:
            if not every:
                raise
            note(f"{folder} was not written, and will be tried again: {error}")
        if not every:
            return
        time.sleep(every - (time.monotonic() - began) % every)


def _sheets(files: tuple[str, ...], llview_types: Iterable[str] = ()) -> list[Sheet]:
    for_llview = bool(llview_types)
    if not files:
        return _ours(for_llview)
    from batchbus.lml.merging import SCHEMA_TYPES, merge, read_clusters

    clusters = read_clusters(files)
    return merge(_ours(for_llview), clusters, llview_types or SCHEMA_TYPES, move_all_jobs=for_llview)


def _ours(accounts: bool, tries: int = _TRIES) -> list[Sheet]:
    from batchbus.lml.sheets import unpack

    texts = []
    try:
        for page in Gate().pages("lml", {"packed": True, "accounts": accounts}):
            texts.append(page["text"])
    except Refused as refused:
        # The replica that had the snapshot has dropped it, or is gone.
        if not texts or tries == 1 or refused.code not in (Code.STALE, Code.UNAVAILABLE):
            raise
        return _ours(accounts, tries - 1)
    return unpack("".join(texts))
