"""What an agent, and the keeper that it starts, read from their environment."""

from batchbus.service.settings import Settings


class AgentSettings(Settings, frozen=True):
    node: str = ""
    tmpdir: str = "/var/tmp"
    cgroup: str = ""
