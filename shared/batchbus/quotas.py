"""Quota arithmetic: which accounts a job is charged to, and whether they have room for it."""

from msgspec import Struct

from batchbus.catalog import Catalog, Quota
from batchbus.jobs import Job


class Account(Struct, eq=False):
    """What the running jobs of one user, project or queue, or of the site, have used of one quota."""

    quota: Quota
    holder: str
    used: dict[str, int]

    def lacks(self, usage: dict[str, int]) -> str | None:
        """The first resource that this usage would take above its limit."""
        for name, limit in self.quota.running.items():
            if (amount := usage.get(name, 0)) and self.used[name] + amount > limit:
                return name
        return None


class Quotas:
    def __init__(self, catalog: Catalog) -> None:
        self._quotas = catalog.quotas
        self._accounts: dict[tuple[str, str], Account] = {}
        self._charged: dict[tuple[str, str, str], list[Account]] = {}

    def accounts(self, job: Job) -> list[Account]:
        key = job.origin.user, job.spec.project, job.request.queue
        if (accounts := self._charged.get(key)) is None:
            accounts = self._charged[key] = self._match(*key)
        return accounts

    def charge(self, job: Job, sign: int) -> None:
        if self._quotas and job.run:
            usage = job.run.usage
            for account in self.accounts(job):
                for name in account.used:
                    account.used[name] += sign * usage.get(name, 0)

    def _match(self, user: str, project: str, queue: str) -> list[Account]:
        holders = {"user": user, "project": project, "queue": queue, "site": ""}
        first: dict[str, Account] = {}
        for quota in self._quotas:
            if quota.running and quota.per not in first and quota.applies(user, project, queue):
                account = Account(quota, holders[quota.per], dict.fromkeys(quota.running, 0))
                first[quota.per] = self._accounts.setdefault((quota.name, account.holder), account)
        return list(first.values())
