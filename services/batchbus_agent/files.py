"""Scripts and node files in the spool. Equal ones are written once, and go when no attempt uses them."""

import hashlib
import os
from collections.abc import Collection
from pathlib import Path


class Files:
    def __init__(self, spool: str) -> None:
        self._folder = Path(spool, "files")
        self._folder.mkdir(0o700, exist_ok=True)
        self._written: dict[bytes, str] = {}

    def path_of(self, content: bytes) -> str:
        if content not in self._written:
            path = self._folder / hashlib.sha256(content).hexdigest()[:32]
            # A job from before a restart may be reading the file, so it is replaced and never rewritten.
            fresh = path.with_suffix(".new")
            fresh.unlink(missing_ok=True)
            with open(fresh, "wb", opener=lambda name, flags: os.open(name, flags, 0o500)) as file:
                file.write(content)
            self._written[content] = str(fresh.replace(path))
        return self._written[content]

    def keep_only(self, paths: Collection[str]) -> None:
        self._written = {content: path for content, path in self._written.items() if path in paths}
        for entry in os.scandir(self._folder):
            if entry.path not in paths:
                os.unlink(entry.path)
