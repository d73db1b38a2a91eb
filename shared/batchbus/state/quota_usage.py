"""Quota arithmetic: which accounts a job is charged to, and whether they have room for it."""

from functools import lru_cache
from weakref import WeakValueDictionary

from msgspec import Struct

from batchbus.model.catalog import Catalog, Quota
from batchbus.model.job import Job

_MOST_REMEMBERED = 2048


class Account(Struct, eq=False, weakref=True):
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
    """An account lasts while a job is charged to it or waits on it, or while it is among those lately asked for."""

    def __init__(self, catalog: Catalog) -> None:
        self._quotas = catalog.quotas
        self._accounts: WeakValueDictionary[tuple[str, str], Account] = WeakValueDictionary()
        self._in_use: set[Account] = set()
        self._matched = lru_cache(_MOST_REMEMBERED)(self._match)

    def accounts(self, job: Job) -> list[Account]:
        return self._matched(*job.payer)

    def charge(self, job: Job, sign: int) -> None:
        if self._quotas and job.run:
            usage = job.run.charged
            for account in self.accounts(job):
                for name in account.used:
                    account.used[name] += sign * usage.get(name, 0)
                if any(account.used.values()):
                    self._in_use.add(account)
                else:
                    self._in_use.discard(account)

    def _match(self, user: str, project: str, queue: str) -> list[Account]:
        holders = {"user": user, "project": project, "queue": queue, "site": ""}
        first: dict[str, Account] = {}
        for quota in self._quotas:
            if quota.running and quota.per not in first and quota.applies(user, project, queue):
                account = Account(quota, holders[quota.per], dict.fromkeys(quota.running, 0))
                first[quota.per] = self._accounts.setdefault((quota.name, account.holder), account)
        return list(first.values())
