"""Sheets as XML. LLview reads it with line-by-line patterns, so the text is written here and not by an XML library."""

from collections.abc import Callable, Iterable, Iterator

from batchbus_aggregator.lml.sheets import Sheet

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
            for oid, name in zip(sheet.ids, sheet.names, strict=True)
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
    step = sheet.width * _OBJECTS_AT_ONCE
    for start in range(0, len(sheet.values), step):
        values = sheet.values[start : start + step]
        del values[1 :: sheet.width]
        parts = [opening] * (2 * len(values) + 1)
        parts[1::2] = values
        parts[2::2] = between * (len(values) // len(between))
        parts[-1] = after[-1]
        yield "".join(parts)
