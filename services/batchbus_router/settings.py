"""What a router reads from its environment."""

from batchbus.service.settings import Settings


class RouterSettings(Settings, frozen=True):
    store: str = ""  # A folder on the store's disk. By default, that of the cluster's folder.
