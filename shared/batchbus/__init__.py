"""What every batchbus service shares, and the client."""

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from batchbus.api import JobRequest
    from batchbus.client.client import Client
    from batchbus.refusal import Refused

__all__ = ["Client", "JobRequest", "Refused"]
_MODULES = {"Client": "client.client", "JobRequest": "api", "Refused": "refusal"}


def __getattr__(name: str) -> object:
    # Loaded on first use, so that qsub does not pay for asyncio, TLS and nats-py.
    if name not in _MODULES:
        raise AttributeError(f"module 'batchbus' has no attribute {name!r}")
    return getattr(import_module(f"batchbus.{_MODULES[name]}"), name)
