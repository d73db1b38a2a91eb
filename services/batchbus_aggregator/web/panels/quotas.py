"""What each user runs and waits for, against the quotas that they come under."""

from batchbus.model.job import Job, Payer
from batchbus.model.resources import format_value
from batchbus.state.quota_usage import Account
from batchbus_aggregator.web.panels.reading import Data, Reading

_MOST_SHARED = 200


async def quotas(reading: Reading) -> Data:
    state, query = reading.state, reading.query
    payers: dict[Payer, Job] = {}
    async for jobs in reading.stint.batches(reading.live_jobs()):
        payers.update({job.payer: job for job in jobs})
    own: dict[str, dict[Account, None]] = {}
    shared: dict[Account, None] = {}
    for job in payers.values():
        if reading.has_words(user := job.origin.user) and user in state.shares.users:
            accounts = own.setdefault(user, {})
            for account in state.quotas.accounts(job):
                (accounts if account.quota.per == "user" else shared)[account] = None
    users = sorted(own, key=lambda name: (-state.shares.users[name].used.get("ncpus", 0), name))
    return query.paging(len(users)) | {
        "users": [_user(reading, name, list(own[name])) for name in query.rows_of(users)],
        "shared": [
            {"per": account.quota.per, "holder": account.holder, "limits": _limits(reading, account)}
            for account in sorted(shared, key=lambda account: (account.quota.per, account.holder))[:_MOST_SHARED]
        ],
    }


def _user(reading: Reading, name: str, accounts: list[Account]) -> Data:
    tally = reading.state.shares.users[name]
    limits = [limit for account in accounts for limit in _limits(reading, account)]
    if (cap := reading.state.catalog.waiting_cap(name)) and cap.waiting is not None:
        limits.append(_limit(reading, cap.name, "waiting", tally.waiting, cap.waiting))
    running, cpus = tally.used.get("jobs", 0), tally.used.get("ncpus", 0)
    return {"name": name, "running": running, "waiting": tally.waiting, "cpus": cpus, "limits": limits}


def _limits(reading: Reading, account: Account) -> list[Data]:
    quota = account.quota
    return [_limit(reading, quota.name, name, account.used[name], most) for name, most in quota.running.items()]


def _limit(reading: Reading, quota: str, resource: str, used: int, most: int) -> Data:
    text = " of ".join(format_value(reading.state.catalog.resources, resource, amount) for amount in (used, most))
    return {"quota": quota, "resource": resource, "used": used, "most": most, "text": text}
