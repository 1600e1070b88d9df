"""The folder that keeps captured activations between runs: its place, its cap and its files.

Every shard can be computed again, so no failure here is an error. See docs/scale.md.
"""

import math
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from lens_binding.errors import LensError

DEFAULT_GB = 10
LEFT_FREE = 2e9  # bytes of the disk, so that the store never costs a run its result
SLACK = 0.1  # of the cap, which may be written before the folder is counted again
OURS = re.compile(r"[0-9a-f]{32}\.(safetensors|draft)")


@dataclass
class Store:
    folder: Path
    cap: float
    """In bytes."""
    room: float = 0.0

    @classmethod
    def configured(cls, folder: str | os.PathLike | None = None) -> "Store":
        given = os.environ.get("LENS_BINDING_STORE_GB") or DEFAULT_GB
        try:
            cap = float(given) * 1e9
        except ValueError:
            cap = math.nan
        if not cap >= 0:
            raise LensError(
                f"LENS_BINDING_STORE_GB is {given!r}. Give a number, or 0 for no store."
            )
        default = platformdirs.user_cache_path("lens-binding") / "activations"
        folder = folder or os.environ.get("LENS_BINDING_STORE") or default
        return cls(Path(folder).expanduser().absolute(), cap)

    def __str__(self) -> str:
        files = dict(self._files())
        size = sum(about.st_size for about in files.values())
        return f"{self.folder}: {len(files)} shards, {size / 1e9:.2f} of {self.cap / 1e9:g} GB"

    def shards(self, model: str) -> set[str]:
        """Those of a model with this fingerprint."""
        with suppress(OSError):
            return {path.name for path in (self.folder / model).glob("*.safetensors")}
        return set()

    def read(self, model: str, shard: str) -> bytes:
        path = self.folder / model / shard
        with suppress(OSError):
            os.utime(path)  # the least recently used go first
        return path.read_bytes()

    def write(self, model: str, content: bytes) -> str | None:
        """A shard appears whole or not at all, under a name that no other run will choose."""
        draft = self.folder / model / f"{uuid.uuid4().hex}.draft"
        with suppress(OSError):
            try:
                if self._make_room(len(content)):
                    draft.parent.mkdir(0o700, exist_ok=True)  # activations give their text away
                    draft.write_bytes(content)
                    return draft.rename(draft.with_suffix(".safetensors")).name
            finally:
                draft.unlink(missing_ok=True)
        return None

    def discard(self, model: str, shard: str) -> None:
        _remove(self.folder / model / shard)

    def trim(self, size: float | int) -> None:
        """Remove shards until they take no more than this. No other file is touched."""
        for path, about in sorted(self._files(), key=lambda file: -file[1].st_mtime):
            if (size := size - max(1, about.st_size)) < 0:
                _remove(path)

    def _make_room(self, size: int) -> bool:
        self.folder.mkdir(parents=True, exist_ok=True)
        if size > (1 - SLACK) * self.cap or shutil.disk_usage(self.folder).free < size + LEFT_FREE:
            return False
        if size > self.room:
            self.room = max(SLACK * self.cap, size)
            self.trim(self.cap - self.room)
        self.room -= size
        return True

    def _files(self) -> Iterator[tuple[Path, os.stat_result]]:
        for path in self.folder.glob("[0-9a-f]" * 32 + "/*"):
            with suppress(OSError):  # another run may have removed it
                if OURS.fullmatch(path.name):
                    yield path, path.stat()


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
        path.parent.rmdir()  # if that was its last
