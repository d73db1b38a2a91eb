"""The stated limits on input. docs/reference.md lists them for users."""

from batchbus.refusal import Code, Refused

KIB = 1 << 10
MIB = 1 << 20

PAYLOAD_BYTES = 8 * MIB
REQUEST_BYTES = 7 * MIB
REPLY_BYTES = MIB
SCRIPT_BYTES = 4 * MIB
ENVIRONMENT_BYTES = 512 * KIB
# Linux passes a program no argument or variable of 128 KiB or more.
COMMAND_BYTES = VARIABLE_BYTES = 128 * KIB - 1
RESOURCE_BYTES = 64 * KIB
DIRECTIVE_BYTES = 512 * KIB
SITE_BYTES = 256 * KIB
TEXT_BYTES = 4096
NAME_BYTES = 230
KEY_BYTES = 128

OPEN_REQUESTS = 5_000
GATE_CONNECTIONS = 1_000
JOBS_PER_REQUEST = 10_000
IDS_PER_REQUEST = 2_000
CHUNKS = 1_000_000
CHUNK_KINDS = 2_000
MPI_PROCESSES = 4_000_000
ARRAY_MEMBERS = 1_000_000
ARRAY_RANGES = 10_000
# The ranges that may be looked at or made where ranges of members overlap: for a request, and for each that it names.
RANGE_WORK, RANGE_WORK_EACH = 50_000, 20
DEPENDENCIES = 10_000
EXPRESSIONS_PER_REQUEST = 20
STAGES = 100
OCCURRENCES = 1_100
WAVES = 2_500

LARGEST_NUMBER = 1 << 62
LONGEST_SECONDS = 200 * 365 * 86400
DISK_RESERVE_BYTES = 64 * MIB  # With less than this free on the store's disk, new jobs are refused.
RETRY_WINDOW_SECONDS = 15 * 60


def check(what: str, amount: int, limit: int, unit: str = "bytes", fix: str = "") -> None:
    if amount > limit:
        raise Refused(Code.TOO_LARGE, f"{what} has {amount:,} {unit}, and the limit is {limit:,}", fix)
