"""Exits 0 if standard input is a whole backup that this release can restore."""

import sys
from pathlib import Path

from batchbus.refusal import Refused
from batchbus_admin.backup.copying import check_backup

if __name__ == "__main__":
    try:
        check_backup(Path("/dev/stdin"))
    except Refused as refusal:
        sys.exit(str(refusal))
