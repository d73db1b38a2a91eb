"""One safe command for each task: none ends a job, drops a node or deletes a home folder that it was not asked to."""

import argparse
import signal
import sys
from pathlib import Path

from deploy.tasks import backups, lifecycle, nodes, settings, users
from deploy.tasks.compose import DEPLOY, Failed, compose, configuration


def up(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("make up", allow_abbrev=False)
    parser.add_argument("--scale", action="append", default=[])
    known, options = parser.parse_known_args(arguments)
    counts = _counts(known.scale)
    lifecycle.build()
    lifecycle.stop_outdated_services()
    lifecycle.start(options)
    _scale(counts)


def up_and_tell(arguments: list[str]) -> None:
    up(arguments)
    lifecycle.note_outdated_nodes()


def upgrade(arguments: list[str]) -> None:
    up(arguments)
    nodes.replace_outdated()


def down(arguments: list[str]) -> None:
    lifecycle.guard_homes()
    compose("down", *arguments)


def scale(arguments: list[str]) -> None:
    if not arguments:
        raise Failed('say what to scale, as in: make scale ARGS="agent=4 router=2"')
    _scale(_counts(arguments))


def add_user(arguments: list[str]) -> None:
    users.add_user(arguments[0])


def backup(arguments: list[str]) -> None:
    backups.back_up(Path(arguments[0] or DEPLOY / f"{backups.dated('batchbus')}.backup"))


def restore(arguments: list[str]) -> None:
    path = Path(arguments[0])
    if not path.is_file():
        raise Failed(f'there is no file "{arguments[0]}"; name a backup, as in: make restore FILE=today.backup')
    lifecycle.build()
    backups.restore(path)
    lifecycle.start()
    lifecycle.note_outdated_nodes()


def _counts(texts: list[str]) -> dict[str, int]:
    counts = {}
    for text in texts:
        service, _, count = text.partition("=")
        if service not in settings.SCALABLE or not count.isdecimal() or int(count) < 1:
            raise Failed(f'cannot scale "{text}"; give SERVICE=COUNT, from 1, for {", ".join(settings.SCALABLE)}')
        counts[service] = int(count)
    most_nodes = int(configuration()["services"]["init"]["environment"]["MOST_NODES"])
    if counts.get("agent", 0) > most_nodes:
        raise Failed(f"there are names for {most_nodes} nodes; first run: make up MOST_NODES={counts['agent']}")
    return counts


def _scale(counts: dict[str, int]) -> None:
    for service, count in counts.items():
        if service == "agent":
            nodes.scale(count)
        else:
            settings.keep_count(service, count)
            compose("up", "--detach", "--wait", "--no-deps", "--no-recreate", service)


TASKS = {
    "up": up_and_tell,
    "upgrade": upgrade,
    "down": down,
    "scale": scale,
    "add-user": add_user,
    "backup": backup,
    "restore": restore,
}


def main() -> None:
    # As an exception, so that nodes that are being drained are put back.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit("batchbus: interrupted; run it again to go on"))
    task, *arguments = sys.argv[1:]
    try:
        if task != "backup":
            settings.keep_present()
        TASKS[task](arguments)
    except (Failed, OSError) as error:
        sys.exit(f"batchbus: {error}")


if __name__ == "__main__":
    main()
