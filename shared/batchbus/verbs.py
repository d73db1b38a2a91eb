"""Every request that a client can make. The gate, the services, their rights and the API's reference all read this."""

from typing import Literal, NamedTuple

from batchbus import api
from batchbus.lml import LmlPage, LmlQuery


class Verb(NamedTuple):
    service: Literal["router", "aggregator"]
    request: type
    reply: type
    summary: str


VERBS = {
    "submit": Verb("router", api.Submit, api.Accepted, "Store jobs: all of them, or none."),
    "check": Verb("router", api.Submit, api.Accepted, "Judge a submit, and store nothing."),
    "preview": Verb("router", api.Submit, api.Preview, "Show what would become of one job."),
    "alter": Verb("router", api.AlterJob, api.Done, "Change a job, or move it to another queue."),
    "delete": Verb("router", api.ControlJobs, api.Done, "Delete jobs."),
    "hold": Verb("router", api.ControlJobs, api.Done, "Put holds on jobs."),
    "release": Verb("router", api.ControlJobs, api.Done, "Take holds off jobs."),
    "signal": Verb("router", api.ControlJobs, api.Done, "Send a signal to running jobs."),
    "rerun": Verb("router", api.ControlJobs, api.Done, "Stop running jobs and queue them again."),
    "mark": Verb("router", api.ChangeNodes, api.Done, "Take nodes offline or online, or remove them. For managers."),
    "apply": Verb("router", api.ApplySiteFile, api.Done, "Put a site file in force. For managers."),
    "reserve": Verb("router", api.Reserve, api.Reserved, "Book or update a reservation."),
    "unreserve": Verb("router", api.Unreserve, api.Done, "Delete reservations."),
    "jobs": Verb("aggregator", api.JobQuery, api.JobPage, "List jobs."),
    "table": Verb("aggregator", api.TableQuery, api.TablePage, "Get the rows of a bare qstat."),
    "wait": Verb("aggregator", api.Wait, api.Waited, "Wait for jobs to finish."),
    "watch": Verb("aggregator", api.Watch, api.Watched, "Wait for the next events of the caller's jobs."),
    "explain": Verb("aggregator", api.Explain, api.Explanation, "Say why a job waits, or why it ended."),
    "nodes": Verb("aggregator", api.NodeQuery, api.NodePage, "List nodes."),
    "reservations": Verb("aggregator", api.ReservationQuery, api.ReservationPage, "List reservations."),
    "status": Verb("aggregator", api.Message, api.Status, "Describe the queues and the services."),
    "site": Verb("aggregator", api.SiteQuery, api.SiteView, "Get a version of the site file."),
    "lml": Verb("aggregator", LmlQuery, LmlPage, "Get the cluster as LML."),
    "usage": Verb("aggregator", api.UsageQuery, api.Usage, "Total what was used over a period."),
    "history": Verb("aggregator", api.HistoryQuery, api.JobPage, "List what ended since a time."),
    "web": Verb("aggregator", api.Message, api.WebPage, "Get the address of the web page."),
}


def verbs_of(service: str) -> list[str]:
    return [name for name, verb in VERBS.items() if verb.service == service]
