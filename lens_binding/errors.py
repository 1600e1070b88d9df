"""The error for anything that the user can fix, and help with its wording."""

import difflib
import reprlib
from collections.abc import Iterable

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 70
brief = _brief.repr


class LensError(ValueError):
    """Bad input. The message names the row or value, and the fix."""


def unknown(kind: str, name: object, known: Iterable[str]) -> LensError:
    """The error for a name that is not on offer: all the choices if few, else the nearest."""
    choices = list(known)
    if len(choices) <= 16:
        return LensError(f"Unknown {kind} {name!r}. Choose from: {', '.join(choices)}.")
    nearest = difflib.get_close_matches(str(name), choices, n=4, cutoff=0)
    return LensError(f"Unknown {kind} {name!r}. The nearest are: {', '.join(nearest)}.")


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
