"""One value in one safetensors file. See docs/formats.md."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from lens_binding.errors import LensError, first_line
from lens_binding.serialise import decode, encode

FORMAT = 1


class Saved:
    """Gives a `@storable` dataclass a file of its own."""

    def save(self, path: str | os.PathLike, *, overwrite: bool = False) -> None:
        path = Path(path).expanduser()
        if path.exists() and not overwrite:
            raise LensError(f"{path} exists. Choose another name, or pass overwrite=True.")
        tensors: dict[str, np.ndarray] = {}
        metadata = {"format": str(FORMAT), "value": json.dumps(encode(self, tensors))}
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_bytes(safetensors.numpy.save(tensors, metadata))
            draft.replace(path)

    @classmethod
    def load(cls, path: str | os.PathLike) -> Any:
        path = Path(path).expanduser()
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
            version, node = int(metadata["format"]), json.loads(metadata["value"])
            tensors = safetensors.numpy.load_file(path)
        except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
            raise LensError(
                f"{path} is not a saved {cls.__name__} ({first_line(error)}). Check the path."
            ) from error
        if version > FORMAT:
            raise LensError(f"{path} has format {version}. Upgrade lens-binding.")
        value = decode(node, tensors)
        if not isinstance(value, cls):
            raise LensError(f"{path} holds a {type(value).__name__}. Load it with that class.")
        return value
