"""Runs the random machine for longer, with fresh seeds: python -m tests.machine [--seconds N] [--seed N]"""

import argparse
import secrets
import time

from tests.machine.steps import Machine

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seconds", type=float, default=300)
parser.add_argument("--seed", type=int, help="Run only this one, as named by a failure.")
parser.add_argument("--steps", type=int, default=300)
options = parser.parse_args()

deadline, runs = time.monotonic() + options.seconds, 0
while not runs or (options.seed is None and time.monotonic() < deadline):
    Machine(secrets.randbelow(10**9) if options.seed is None else options.seed).run(options.steps)
    runs += 1
print(f"{runs:,} runs of {options.steps} steps, and no violation")
