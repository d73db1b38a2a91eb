"""A stand-in for the next release: this code, able to read one more stored format."""

import os
import shutil
import subprocess
import sys

from batchbus.messages.formats import FORMAT
from tests.cluster import ROOT

NEXT_FORMAT = FORMAT + 1
# It changes whichever batchbus it imports.
BECOME_NEXT = (
    "import pathlib; from batchbus.messages import formats; path = pathlib.Path(formats.__file__); "
    f"path.write_text(path.read_text() + 'FORMAT = {NEXT_FORMAT}\\n')"
)


def install_next(folder):
    """Gives the environment in which it runs."""
    for part in ("shared", "services"):
        shutil.copytree(ROOT / part, folder, dirs_exist_ok=True)
    env = {"PYTHONPATH": str(folder)}
    own = f"import batchbus; assert batchbus.__file__.startswith({str(folder)!r}); "
    subprocess.run([sys.executable, "-c", own + BECOME_NEXT], env=os.environ | env, cwd=folder, check=True)
    return env
