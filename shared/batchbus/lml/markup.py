"""Sheets as XML. LLview reads it with line-by-line patterns, so the text is written here and not by an XML library."""

from collections.abc import Callable, Iterable, Iterator

from batchbus.lml.sheets import Sheet

# Pieces that stay in the processor's cache are written several times faster than one string.
_OBJECTS_AT_ONCE = 200


def document(
    sheets: list[Sheet], views: Iterable[str] = (), colour: Callable[[str], str] | None = None
) -> Iterator[str]:
    """In pieces. `colour` gives a job's from its name."""
    yield '<?xml version="1.0" encoding="UTF-8"?>\n'
    yield '<lml:lgui xmlns:lml="http://eclipse.org/ptp/lml" version="1.1">\n<objects>\n'
    for sheet in sheets:
        kind, paint = sheet.type, colour if sheet.type == "job" else None
        yield "".join(
            f'<object id="{oid}" name="{name}" type="{kind}" color="{paint(name)}"/>\n'
            if paint
            else f'<object id="{oid}" name="{name}" type="{kind}"/>\n'
            for oid, name, *_ in (row.split("\t", 2) for row in sheet.rows)
        )
    yield "</objects>\n<information>\n"
    for sheet in sheets:
        yield from _infos(sheet)
    yield "</information>\n"
    yield from views
    yield "</lml:lgui>\n"


def _infos(sheet: Sheet) -> Iterator[str]:
    lines = "".join(f' <data key="{key}" value="\t"/>\n' for key in sheet.keys)
    opening, *after = f'<info oid="\t" type="short">\n{lines}</info>\n'.split("\t")
    between = [*after[:-1], after[-1] + opening]
    for start in range(0, len(sheet.rows), _OBJECTS_AT_ONCE):
        values = "\t".join(sheet.rows[start : start + _OBJECTS_AT_ONCE]).split("\t")
        del values[1 :: len(sheet.keys) + 2]  # The names.
        parts = [opening] * (2 * len(values) + 1)
        parts[1::2] = values
        parts[2::2] = between * (len(values) // len(between))
        parts[-1] = after[-1]
        yield "".join(parts)
