"""A study: a frozen dataclass of parameters with one method, `run`."""

import dataclasses
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin, get_type_hints

from tyro.constructors import PrimitiveConstructorSpec

from lens_binding import registry
from lens_binding.errors import LensError, unknown
from lens_binding.results.result import Result

Data = Annotated[
    Any,
    PrimitiveConstructorSpec(
        nargs=1,
        metavar="FILE",
        instance_from_str=lambda words: Path(words[0]),
        is_instance=lambda value: True,
        str_from_instance=lambda value: [str(value)],
    ),
]
"""The type of a study's `data` field: a file on the command line, and any value from Python."""

Presets = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Study(ABC):
    """Subclass this as a frozen dataclass. Its fields are its keywords and its flags."""

    seed: int = 0
    """Seeds the stimuli, the splits, the controls and the intervals."""

    default_model: ClassVar[str] = "openai-community/gpt2"
    check_model: ClassVar[str | None] = None
    """For `lens-binding check`, if a tiny random language model will not do."""
    check_words: ClassVar[Collection[str]] = ()
    """The words for which that tiny model needs a token each."""
    presets: ClassVar[Presets] = {}
    """Named sets of parameters: "full" for the sizes behind the study's recorded results, and
    "tiny" for `lens-binding check`. Where either is left out, it is the defaults."""

    @abstractmethod
    def run(self, lens: Any) -> Result:
        """Do the study. The lens adds its name, parameters and provenance to the result."""

    @staticmethod
    def find_model(name: str) -> Any:
        """What `lb.attach` is given for `--model`. A study may know names and files of its own."""
        return name

    def check(self) -> None:  # noqa: B027  (optional, so not abstract)
        """Raise a LensError for bad parameters or data. It is called before the model loads."""

    def unused(self) -> Collection[str]:
        """The parameters that have no effect on this run. The result does not record them."""
        return ()

    def require(self, **minimums: float | int) -> None:
        """For `check`: refuse a parameter that is below its minimum. A default of None may stay."""
        for name, minimum in minimums.items():
            if (value := getattr(self, name)) is None and getattr(type(self), name, 0) is None:
                continue
            if not isinstance(value, int | type(minimum)) or not value >= minimum:
                kind = "a whole number" if isinstance(minimum, int) else "a number"
                raise LensError(f"{name} is {value!r}. Give {kind}, {minimum} or more.")

    def stamp(self, result: Result, provenance: Mapping[str, Any]) -> Result:
        name = registry.name_of(type(self))
        if not isinstance(result, Result):
            raise LensError(f"{name} returned a {type(result).__name__}. Return an lb.Result.")
        used = [field.name for field in dataclasses.fields(self) if field.name not in self.unused()]
        params = {name: _printable(getattr(self, name)) for name in used}
        provenance = {**provenance, "seed": self.seed, **result.provenance}
        return dataclasses.replace(result, study=name, params=params, provenance=provenance)


def preset_values(study: type[Study], preset: str | None) -> Mapping[str, Any]:
    presets: Presets = {"full": {}, "tiny": {}, **study.presets}
    if preset is not None and preset not in presets:
        raise unknown("preset", preset, presets)
    return presets[preset] if preset else {}


def configure(study: str | Study, preset: str | None, params: Mapping[str, Any]) -> Study:
    """A checked study, from a name or an instance, a preset and then keywords."""
    cls = registry.find(study) if isinstance(study, str) else type(study)
    if not issubclass(cls, Study):
        raise LensError(f"{study!r} is not a study. Give a name, or an instance of an lb.Study.")
    values = {**preset_values(cls, preset), **params}
    fields = {field.name: field for field in dataclasses.fields(cls)}
    if strange := [name for name in values if name not in fields]:
        raise unknown("parameter", strange[0], fields)
    configured = cls(**values) if isinstance(study, str) else dataclasses.replace(study, **values)
    for name, hint in get_type_hints(cls).items():
        if get_origin(hint) is Literal and getattr(configured, name) not in get_args(hint):
            raise unknown(name, getattr(configured, name), map(str, get_args(hint)))
    configured.require(seed=0)
    configured.check()
    return configured


def _printable(value: Any) -> Any:
    """A parameter as JSON. Data is named and not copied: provenance holds its hash."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple) and all(isinstance(v, str | int | float) for v in value):
        return list(value)
    if value is None or isinstance(value, str | int | float):
        return value
    return f"<{type(value).__name__}>"
