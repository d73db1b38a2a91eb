"""Every request that a client can make. The gate, the services, their rights and the API's reference all read this."""

from typing import Literal, NamedTuple

from batchbus.messages.api import base, channel, jobs, logs, nodes, reservations, site, status, submission, usage
from batchbus.messages.api.lml import LmlPage, LmlQuery


class Verb(NamedTuple):
    service: Literal["router", "aggregator", "agent"]
    request: type
    reply: type
    summary: str


VERBS = {
    "submit": Verb("router", submission.Submit, submission.Accepted, "Store jobs: all of them, or none."),
    "check": Verb("router", submission.Submit, submission.Accepted, "Judge a submit, and store nothing."),
    "preview": Verb("router", submission.Submit, submission.Preview, "Show what would become of one job."),
    "alter": Verb("router", submission.AlterJob, base.Done, "Change a job, or move it to another queue."),
    "delete": Verb("router", submission.ControlJobs, base.Done, "Delete jobs."),
    "hold": Verb("router", submission.ControlJobs, base.Done, "Put holds on jobs."),
    "release": Verb("router", submission.ControlJobs, base.Done, "Take holds off jobs."),
    "signal": Verb("router", submission.ControlJobs, base.Done, "Send a signal to running jobs."),
    "rerun": Verb("router", submission.ControlJobs, base.Done, "Stop running jobs and queue them again."),
    "mark": Verb("router", nodes.ChangeNodes, base.Done, "Take nodes offline or online, or remove them. For managers."),
    "apply": Verb("router", site.ApplySiteFile, base.Done, "Put a site file in force. For managers."),
    "reserve": Verb("router", reservations.Reserve, reservations.Reserved, "Book or update a reservation."),
    "unreserve": Verb("router", reservations.Unreserve, base.Done, "Delete reservations."),
    "jobs": Verb("aggregator", jobs.JobQuery, jobs.JobPage, "List jobs."),
    "table": Verb("aggregator", jobs.TableQuery, jobs.TablePage, "Get the rows of a bare qstat."),
    "wait": Verb("aggregator", jobs.Wait, jobs.Waited, "Wait for jobs to finish."),
    "watch": Verb("aggregator", jobs.Watch, jobs.Watched, "Wait for the next events of the caller's jobs."),
    "explain": Verb("aggregator", jobs.Explain, jobs.Explanation, "Say why a job waits, or why it ended."),
    "nodes": Verb("aggregator", nodes.NodeQuery, nodes.NodePage, "List nodes."),
    "reservations": Verb(
        "aggregator", reservations.ReservationQuery, reservations.ReservationPage, "List reservations."
    ),
    "status": Verb("aggregator", base.Message, status.Status, "Describe the queues and the services."),
    "site": Verb("aggregator", site.SiteQuery, site.SiteView, "Get a version of the site file."),
    "lml": Verb("aggregator", LmlQuery, LmlPage, "Get the cluster as LML."),
    "usage": Verb("aggregator", usage.UsageQuery, usage.Usage, "Total what was used over a period."),
    "history": Verb("aggregator", usage.HistoryQuery, jobs.JobPage, "List what ended since a time."),
    "web": Verb("aggregator", base.Message, status.WebPage, "Get the address of the web page."),
    "logs": Verb(
        "aggregator", logs.LogQuery, logs.LogSource, "Open a channel to the output of one of the caller's jobs."
    ),
    "channel": Verb("agent", channel.Exchange, channel.Exchanged, "Send and receive the next bytes of a channel."),
}


def verbs_of(service: str) -> list[str]:
    return [name for name, verb in VERBS.items() if verb.service == service]
