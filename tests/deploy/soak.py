"""The fault test: seeded faults under steady load, and then the checker. Run it with: make soak"""

import argparse
import ast
import json
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from tests.cluster import until
from tests.deploy import upgrading
from tests.deploy.checker import Limits, Record
from tests.deploy.deployment import NODE_CPUS, PYTHON, SERVERS, USERS, Deployment, log_of, said
from tests.deploy.faults import crash, cut, fill_disks, hang_folder, kill, pause, shut_down, split
from tests.deploy.images import docker, why_not

LIMITS = Limits(NODE_CPUS, 2, {"alice": ("jobs", 3), "bob": ("ncpus", 5), "carol": ("jobs", 4)})
SITE = 'name = "soak"\n[reservations]\nusers = ["alice"]\n' + "".join(
    f'[[quotas]]\nname = "{user}"\nusers = ["{user}"]\nrunning = {{ {unit} = {most} }}\n'
    for user, (unit, most) in LIMITS.quotas.items()
)
_MARKS = "/home/marks"
_AT_WORK = {"negotiator": '"leading"', "planner": '"normalised"'}


@dataclass
class Lane:
    """Its faults come one after another, and beside those of the other lanes."""

    share: float
    choices: list
    seconds: tuple[float, ...]
    rest: float
    upgrades: tuple[str, ...] = ()  # The services that it upgrades, between its faults.


_LANES = (
    Lane(0.1, [("nats", fault) for fault in (kill, pause, cut, split)], (2, 6, 12, 20), 18),
    Lane(
        0.42,
        [(s, f) for s in ("negotiator", "negotiator", "planner", "router", "aggregator") for f in (kill, pause, cut)],
        (1, 4, 5, 6),
        2,
        ("negotiator", "router", "aggregator", "planner"),
    ),
    Lane(
        0.48,
        [(s, f) for s in ("agent", "agent", "agent", "gate") for f in (kill, pause, cut)]
        + [("agent", fault) for fault in (crash, shut_down, fill_disks, hang_folder)] * 3,
        (0.5, 1, 1, 2, 2, 3, 5, 18),
        1.5,
        ("agent",),
    ),
)


@dataclass
class Strike:
    fault: str
    service: str
    container: str
    began: float
    landed: float
    ended: float


def run(deployment, seed, count, upgrade=False):
    """Gives the record, and the faults."""
    deployment.apply_site(SITE)
    deployment.run("sh", "-c", f"mkdir -m 777 {_MARKS} {_MARKS}/new {_MARKS}/alive; umask 0; : >{_MARKS}/marks")
    # One user talks to NATS herself, and the others go through the gate.
    deployment.give_credential("carol")
    with ExitStack() as stack:
        outputs = {user: stack.enter_context(tempfile.TemporaryFile("w+")) for user in USERS}
        loads = [_start_load(deployment, "alice", seed, outputs["alice"])]
        try:
            # Once the others have filled the nodes, her reservation could start only after their walltime.
            until(lambda: "R1" in deployment.run("pbs_rstat"))
            loads += [_start_load(deployment, user, seed, outputs[user]) for user in USERS if user != "alice"]
            strikes = _strike(deployment, seed, count, upgrade)
            if upgrade:
                until(lambda: upgrading.is_done(deployment), 120)
        finally:
            for load in loads:
                load.stdin.close()
        failures = [load.wait() for load in loads]
        notes = [json.loads(line) for output in outputs.values() if output.seek(0) == 0 for line in output]
    notes += map(ast.literal_eval, deployment.run("cat", f"{_MARKS}/marks").splitlines())
    notes += [{"event": "refused", "job": "all", "cause": "a client failed"}] * any(failures)
    for strike in strikes:
        if strike.service == "agent" and strike.fault in ("kill", "shut_down"):
            host = docker("inspect", "--format", "{{.Config.Hostname}}", strike.container)
            notes.append({"event": "rebooted", "host": host, "from": strike.began, "to": strike.landed})
    return Record(notes, LIMITS), strikes


def breakdowns(deployment):
    """No fault is a reason for a service to give up."""
    lines = ((name, line) for name in deployment.logged() for line in log_of(name).splitlines())
    signs = ('"crashed"', '"cannot go on"', '"request failed"', "panic:")
    return [f"{name}: {line[:3000]}" for name, line in lines if any(sign in line for sign in signs)]


def _start_load(deployment, user, seed, output):
    options = ["-u", user, "-w", f"/home/{user}", *["-e", "BATCHBUS_CREDENTIAL=credential.json"] * (user == "carol")]
    load = [PYTHON, "/test/load.py", _MARKS, str(seed), str(LIMITS.reserved_cpus * (user == "alice"))]
    command = ["docker", "exec", "-i", *options, deployment.one("login"), *load]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output)


def _strike(deployment, seed, count, upgrade):
    strikes, stop = [], threading.Event()

    def follow(lane, chance):
        deck, rest, faults = [], 2, round(lane.share * count)
        upgrades = upgrading.steps(deployment, lane.upgrades) if upgrade else []
        for number in range(faults):
            if upgrades and number >= faults // 4 and number % 3 == 0:
                upgrades.pop(0)()
            # Dealt from a deck, so that even a short run has many kinds.
            deck = deck or chance.sample(lane.choices, len(lane.choices))
            (service, fault), seconds = deck.pop(), chance.choice(lane.seconds)
            if stop.wait(rest):
                return
            container, rest = _target(deployment, service, chance), lane.rest
            with fault(container) as began:
                landed = time.time()
                stop.wait(seconds * (fault is not crash))
            strikes.append(Strike(fault.__name__, service, container, began, landed, time.time()))
            print(f"{len(strikes)}: {time.strftime('%T')} {fault.__name__} {container}, {seconds} s", file=sys.stderr)
        for step in upgrades:
            step()

    with ThreadPoolExecutor() as pool:
        try:
            for lane in [pool.submit(follow, lane, random.Random(f"{seed} {n}")) for n, lane in enumerate(_LANES)]:
                lane.result()
        finally:
            stop.set()
    return strikes


def _target(deployment, service, chance):
    if service == "nats":
        return deployment.stream_leader(chance.choice(("ADMITTED", "PLANNED", "DECIDED")))
    if service in _AT_WORK:
        return deployment.leader(service, _AT_WORK[service])
    return chance.choice(deployment.containers(service))


def _outages(deployment, strikes):
    """Each lasts until the last election before the next, as a server that comes back forces some too."""
    signs = ("new stream leader", "new metadata leader")
    elections = [moment for name in deployment.containers(*SERVERS) for sign in signs for moment in said(name, sign)]
    faults = [strike for strike in strikes if strike.service == "nats"]
    for fault, following in zip_longest(faults, faults[1:]):
        yield fault.began, max([fault.ended, *(t for t in elections if not following or t < following.began)])


def _takeovers(deployment, strikes, service, outages):
    """From each fault of a leader until another was at work, in seconds, by whether the bus was whole.

    A leader that came back before 5 s, and before another took over, says nothing either way.
    """
    times = {name: said(name, _AT_WORK[service]) for name in deployment.logged(service)}
    found = {"with the bus whole": [], "during a NATS fault": []}
    for strike in (strike for strike in strikes if strike.service == service):
        others = [t for name in times if name != strike.container for t in times[name] if t > strike.began]
        taken = min(others, default=float("inf"))
        if taken < strike.ended or strike.ended - strike.began >= 5:
            taken = min(taken, min((t for t in times[strike.container] if t > strike.ended), default=taken))
            troubled = any(start < taken and strike.began < end for start, end in outages)
            found["during a NATS fault" if troubled else "with the bus whole"].append(taken - strike.began)
    return found


def _spread(seconds):
    return f"{len(seconds)} times, median {statistics.median(seconds):.2f} s, longest {max(seconds):.2f} s"


def summary(deployment, record, strikes):
    minutes = (max(s.ended for s in strikes) - min(s.began for s in strikes)) / 60
    yield f"faults: {len(strikes)} in {minutes:.1f} minutes"
    for service in sorted({strike.service for strike in strikes}):
        yield f"  {service}: {dict(sorted(Counter(s.fault for s in strikes if s.service == service).items()))}"
    for event in ("acknowledged", "deleting", "started", "finished"):
        yield f"{event}: {len(record.of(event))}"
    attempts = Counter(mark["job"] for mark in record.of("started"))
    yield f"jobs with more than one attempt: {sum(count > 1 for count in attempts.values())}"
    yield "peaks: " + ", ".join(f"{name} {used}/{most}" for name, (used, most) in record.peaks().items())
    yield f"snapshots: {sum(len(said(name, 'snapshot stored')) for name in deployment.logged('aggregator'))}"
    yield f"attempts on several nodes: {sum(len(mark['nodes']) > 1 for mark in record.of('started'))}"
    for words in ("queued again", "node paused", "late result", "format raised"):
        yield f"{words}: {sum(len(said(name, json.dumps(words))) for name in deployment.logged('negotiator'))}"
    yield f"submits: {_spread([note['seconds'] for note in record.of('acknowledged')])}"
    errors = Counter(f"{note['verb']}: {note['cause']}" for note in record.of("error"))
    yield f"errors seen by clients: {errors.total()}"
    yield from (f"  {count} of {error}" for error, count in errors.items())
    outages = list(_outages(deployment, strikes))
    for service in _AT_WORK:
        for circumstance, seconds in _takeovers(deployment, strikes, service, outages).items():
            if seconds:
                yield f"takeover of a {service} {circumstance}: {_spread(seconds)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--logs", type=Path, help="a folder for the containers' logs and the record")
    options = parser.parse_args()
    if reason := why_not():
        sys.exit(reason)
    with Deployment() as deployment:
        try:
            deployment.scale()
            record, strikes = run(deployment, options.seed, options.faults, upgrade=True)
        finally:
            for name in deployment.logged() if options.logs else ():
                options.logs.mkdir(exist_ok=True)
                (options.logs / f"{name.removeprefix(f'{deployment.project}-')}.log").write_text(log_of(name))
        if options.logs:
            (options.logs / "record.jsonl").write_text(
                "\n".join(map(json.dumps, record.notes + list(map(vars, strikes))))
            )
        violations = record.violations() + breakdowns(deployment)
        print(*summary(deployment, record, strikes), f"violations: {len(violations)}", *violations, sep="\n")
    sys.exit(bool(violations))


if __name__ == "__main__":
    main()
