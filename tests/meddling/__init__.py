"""Wrong clocks and planted faults in a real cluster's own processes. The machine's clock is never touched."""

import json
from pathlib import Path


class Meddling:
    """`faults` has, for a service, pairs of `module:function` and a condition on its `args`. Give a cluster `env`."""

    def __init__(self, folder, **faults):
        self._folder = Path(folder, "meddling")
        self._folder.mkdir()
        (self._folder / "faults.json").write_text(json.dumps(faults))
        (self._folder / "armed").touch()
        self.env = {"MEDDLING": str(self._folder), "PYTHONPATH": str(Path(__file__).parent)}

    def mend(self):
        (self._folder / "armed").unlink()

    def move_clock(self, seconds, *processes):
        for process in processes:
            (draft := self._folder / "draft").write_text(str(seconds))
            draft.replace(self._folder / f"{process}.clock")
