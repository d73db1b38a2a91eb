"""The row of qstat's plain table, which both the command and the aggregator write."""


def cut(text: str, width: int) -> str:
    return text.ljust(width) if len(text) <= width else f"{text[: width - 1]}*"


def plain_row(job_id: str, name: str, owner: str, used: str, state: str, queue: str, wide: bool = False) -> str:
    """Tools read ids back, so a long one shifts its row and is never cut."""
    first, rest = (30, 15) if wide else (17, 16)
    return f"{job_id.ljust(first)} {cut(name, rest)} {cut(owner, rest)}  {used:>8} {state} {cut(queue, rest)}\n"
