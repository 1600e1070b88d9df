"""The plugin contract: what every study must keep to, as checks that can be run."""

import atexit
import dataclasses
import functools
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from lens_binding.errors import LensError
from lens_binding.lens import Lens, attach
from lens_binding.model.loading import adapt
from lens_binding.model.tiny import save_tiny_model
from lens_binding.model.watching import silent_hooks, state
from lens_binding.results.result import Result, load
from lens_binding.serialise import encode
from lens_binding.study import Study, configure

BATCHING_TOLERANCE = 5e-3
SMALLEST_SCALE = 0.01  # below which a difference may be rounding


def tiny_lens(architecture: str = "gpt2", words: Iterable[str] = ()) -> Lens:
    """On a new random gpt2, llama, neox, qwen3 or gemma2, with a token for each of these words."""
    return attach(
        _tiny_folder(architecture, tuple(words)), device="cpu", store=False, progress=False
    )


def check_study(study: str | Study, lens: Lens | None = None, **params: Any) -> None:
    """For a test: raise an AssertionError that names every check that the study fails."""
    if failed := [
        f"{name}: {fault}" for name, fault in contract(study, lens, **params).items() if fault
    ]:
        raise AssertionError("\n".join(failed))


def contract(study: str | Study, lens: Lens | None = None, **params: Any) -> dict[str, str | None]:
    """Each check, and its fault if it has one. A named study runs at its `tiny` preset."""
    configured = configure(study, "tiny" if isinstance(study, str) else None, params)
    if lens is None and configured.check_model:
        lens = attach(configured.find_model(configured.check_model), progress=False)
    runner = (lens or tiny_lens(words=configured.check_words)).runner
    # Stored activations would be the same whatever the batching. Alone, no prompt is padded.
    lens = Lens(dataclasses.replace(runner, store=None))
    alone = Lens(dataclasses.replace(runner, store=None, batch_size=1))

    def run(lens: Lens) -> Result:
        return lens.run(dataclasses.replace(configured))

    lens.logits([[0]])  # a bridge may attach hooks of its own in its first pass
    before = state(adapt(lens.model))
    with silent_hooks() as silent:
        first = run(lens)
    changed = [name for name, value in state(adapt(lens.model)).items() if value != before[name]]
    return {
        "repeatable by seed": _difference(first, run(lens), 1e-6),
        "unchanged by batching and padding": _difference(first, run(alone), BATCHING_TOLERANCE),
        "every hook fired": f"one at {min(silent.values())} did not" if silent else None,
        "the model restored": f"its {' and '.join(changed)} changed" if changed else None,
        "saved and loaded whole": _round_trip(first),
    }


def _round_trip(result: Result) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        try:
            loaded = load(result.save(folder))
            stored = [_stored(own) for own in (result, loaded)]
        except (LensError, TypeError) as error:
            return str(error)
    return _difference(result, loaded, 0) or (
        "its objects differ" if stored[0] != stored[1] else None
    )


def _stored(result: Result) -> tuple[Any, list[bytes]]:
    tensors: dict[str, np.ndarray] = {}
    return encode(dict(result.objects), tensors), [array.tobytes() for array in tensors.values()]


def _difference(one: Result, other: Result, tolerance: float | int) -> str | None:
    first, second = dict(_parts(one)), dict(_parts(other))
    for name in {**first, **second}:
        a, b = first.get(name), second.get(name)
        if a is None or b is None or a.shape != b.shape:
            return f"{name} is not in both, or not in one shape"
        if a.dtype.kind != "f" or b.dtype.kind != "f":
            if a.astype(str).tolist() != b.astype(str).tolist():
                return f"{name} differs"
            continue
        scale = np.abs(a[np.isfinite(a)]).max(initial=SMALLEST_SCALE)
        if not np.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True):
            return f"{name} differs by {np.nanmax(np.abs(a - b)):.3g}"
    return None


def _parts(result: Result) -> Iterator[tuple[str, np.ndarray]]:
    named: dict[str, Any] = {f"the metric {name}": value for name, value in result.metrics.items()}
    for number, claim in enumerate(result.claims, 1):
        named[f"claim {number}"] = [claim.value, *claim.controls.values(), *claim.margin_interval]
        named[f"claim {number}'s verdict"] = [claim.statement, claim.verdict]
    for name, array in result.arrays.items():
        named[f"the array {name}"] = array
        named |= {f"{axis} of the array {name}": labels for axis, labels in array.coords.items()}
    for name, table in result.tables.items():
        named |= {f"{column} of the table {name!r}": cells for column, cells in table.items()}
    return ((name, np.asarray(values)) for name, values in named.items())


@functools.cache
def _tiny_folder(architecture: str, words: tuple[str, ...]) -> str:
    folder = tempfile.mkdtemp(prefix=f"tiny-{architecture}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    save_tiny_model(folder, architecture, [f" {word}" for word in words])
    return folder
