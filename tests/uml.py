"""Boots User-mode Linux on this machine's files, read-only, for tests that need a kernel of their own."""

import os
import subprocess


def boot(folder, script):
    """Runs the script as its first process, and gives all that was printed."""
    (init := folder / "init").write_text(script)
    init.chmod(0o755)
    options = ["mem=2G", "rootfstype=hostfs", "ro", "con=null", "con0=null,fd:1", "quiet", f"uml_dir={folder}"]
    return subprocess.run(
        ["linux.uml", *options, f"init={init}"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        env=os.environ | {"TMPDIR": str(folder)},
    ).stdout
