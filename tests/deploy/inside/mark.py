"""A job that notes which other attempts are alive beside it, by the locks that they hold. It needs no clock for that.

A file is locked before it is moved into alive/, and stays so until its process ends. So all that are found locked after
the folder was listed were alive at one instant, the end of the listing.
"""

import fcntl
import os
import signal
import sys
import time

folder, seconds = sys.argv[1], float(sys.argv[2])
attempt, environment = os.urandom(8).hex(), os.environ


def note(**facts):
    with open(f"{folder}/marks", "a") as marks:
        marks.write(f"{facts | {'attempt': attempt, 'time': time.time()}!r}\n")


def is_alive(other):
    try:
        with open(f"{folder}/alive/{other}") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        os.unlink(file.name)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


# As a script with a trap may. One that a shutdown interrupts must not count as finished for that.
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
with open(environment["PBS_NODEFILE"]) as file:
    nodes = file.read().split()
note(
    event="started",
    job=environment["PBS_JOBID"],
    key=environment["PBS_JOBNAME"],
    user=environment["USER"],
    queue=environment["PBS_QUEUE"],
    ncpus=int(environment["PBS_NCPUS"]),
    nodes=nodes,
    host=os.uname().nodename,
)
lock = os.open(f"{folder}/new/{attempt}", os.O_CREAT | os.O_WRONLY)
os.fchmod(lock, 0o644)
fcntl.flock(lock, fcntl.LOCK_EX)
os.rename(f"{folder}/new/{attempt}", f"{folder}/alive/{attempt}")
note(event="saw", alive=list(filter(is_alive, os.listdir(f"{folder}/alive"))))
time.sleep(seconds)
note(event="finished")
