"""Refuses new jobs while the store's disk is nearly full, so that what is left serves those that it has."""

import os
import shutil
from functools import cache

from batchbus import limits, paths
from batchbus.refusal import Code, Refused
from batchbus.service.health import Room


class Disk:
    def __init__(self, store: str = "") -> None:
        store = store or os.path.join(paths.cluster_folder(), "store")
        # Held open, as following a path through a container's file system can take longer than a commit.
        self._store = _opened(store)

    def room(self) -> Room | None:
        if self._store is None:
            return None
        usage = shutil.disk_usage(self._store)
        return Room(usage.free, usage.total)

    def refusal(self) -> Refused | None:
        room = self.room()
        if room is None or room.free >= limits.DISK_RESERVE_BYTES:
            return None
        cause = f"the cluster's disk is full: {room.free // limits.MIB} MiB is left, and nothing was stored"
        return Refused(Code.DISK_FULL, cause, "submit again once there is room")


@cache
def _opened(store: str) -> int | None:
    try:
        return os.open(store, os.O_PATH)
    except OSError:
        return None  # The store is on another machine.
