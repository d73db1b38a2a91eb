"""Refuses new jobs while the store's disk is nearly full, so that what is left serves those that it has."""

import os
import shutil

from batchbus import folder, limits
from batchbus.refusal import Code, Refused

_RESERVE = 64 * limits.MIB


class Disk:
    def __init__(self) -> None:
        self._store = os.environ.get("BATCHBUS_STORE") or os.path.join(folder.cluster_folder(), "store")

    def refusal(self) -> Refused | None:
        try:
            free = shutil.disk_usage(self._store).free
        except OSError:
            return None  # The store is on another machine.
        if free >= _RESERVE:
            return None
        cause = f"the cluster's disk is full: {free // limits.MIB} MiB is left, and nothing was stored"
        return Refused(Code.DISK_FULL, cause, "submit again once there is room")
