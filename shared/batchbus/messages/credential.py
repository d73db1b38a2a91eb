"""A credential: all that one client, node or service needs to reach a cluster."""

from pathlib import Path
from typing import Literal

import msgspec

from batchbus.refusal import Code, Refused

Kind = Literal["user", "node", "gate", "router", "planner", "negotiator", "aggregator", "admin", "backup"]


class Credential(msgspec.Struct, frozen=True, omit_defaults=True):
    servers: list[str]
    user: str  # The credential's own name, which the server knows it by.
    password: str
    inbox: str
    ca: str  # The cluster's certificate, and the only one that is trusted.
    kind: Kind
    name: str = ""  # Of the user, node or replica that it stands for.
    requests: str = ""  # The start of the subjects that a user or a gate sends requests to.
    managers: bool = False  # Whether a gate's users can act as managers.
    owner: str = ""  # Of a private cluster.
    issued: int = 0

    @classmethod
    def read(cls, path: str | Path) -> "Credential":
        try:
            return msgspec.json.decode(Path(path).read_text("utf-8-sig"), type=cls)
        except (OSError, ValueError) as error:
            fix = "start a cluster with batchbus up, or set BATCHBUS_DIR or BATCHBUS_CREDENTIAL"
            raise Refused(Code.UNAVAILABLE, f"cannot read the credential {path}: {error}", fix) from None
