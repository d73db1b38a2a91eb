"""Loaded by every Python of a cluster that `tests.meddling` sets up. It moves a service's clock, or plants a fault."""

import json
import os
import sys
import time
from importlib import import_module
from pathlib import Path

_folder, _words = Path(os.environ["MEDDLING"]), sys.orig_argv
_process = _words[-1] if "serve" in _words else "keeper" if "batchbus_agent.keeper.process" in _words else "command"
_real_time = time.time


def _moved_time():
    try:
        return _real_time() + float((_folder / f"{_process}.clock").read_text())
    except FileNotFoundError:
        return _real_time()


def _plant(target, condition):
    module, _, path = target.partition(":")
    *owners, name = path.split(".")
    owner = import_module(module)
    for part in owners:
        owner = getattr(owner, part)
    real, test = getattr(owner, name), compile(condition, "<planted>", "eval")

    def planted(*args, **kwargs):
        if (_folder / "armed").exists() and eval(test, {"args": args}):
            raise ZeroDivisionError("planted")
        return real(*args, **kwargs)

    setattr(owner, name, planted)


time.time = _moved_time
for _line in json.loads((_folder / "faults.json").read_text()).get(_process, []):
    _plant(*_line)
