"""Which clean token is patched into which corrupt one."""

from collections.abc import Container, Sequence
from itertools import takewhile

from lens_binding.errors import LensError
from lens_binding.stimuli.pairs import Align
from lens_binding.stimuli.prompt import Prompt


def first_difference(clean: Prompt, corrupt: Prompt) -> int:
    """The number of tokens with which both prompts begin."""
    unlike = (i for i, (a, b) in enumerate(zip(clean.ids, corrupt.ids, strict=False)) if a != b)
    return next(unlike, min(len(clean), len(corrupt)))


def partners(clean: Prompt, corrupt: Prompt, align: Align) -> list[tuple[int, int]]:
    """(clean position, corrupt position): the shared beginning, then the rest matched from the end.

    So the last tokens of two names meet, and the longer name's other tokens have no partner.
    """
    if align == "exact" and len(clean) != len(corrupt):
        raise LensError(
            f"{corrupt} has {len(corrupt)} tokens, but its clean prompt has {len(clean)}, so they "
            "cannot be aligned. Reword one, or match their ends with align='end' (--align end)."
        )
    shorter = min(len(clean), len(corrupt))
    shared = min(first_difference(clean, corrupt), shorter - 1)  # the last tokens always meet
    from_end = [(len(clean) - n, len(corrupt) - n) for n in range(shorter - shared, 0, -1)]
    return [(position, position) for position in range(shared)] + from_end


def differing_partners(
    clean: Prompt, corrupt: Prompt, align: Align, chosen: Container[int] | None = None
) -> list[tuple[int, int]]:
    """The partners of the chosen corrupt tokens, from where the prompts first differ."""
    start = first_difference(clean, corrupt)
    return [
        (source, target)
        for source, target in partners(clean, corrupt, align)
        if target >= start and (chosen is None or target in chosen)
    ]


def shared_start(answers: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """The tokens with which all of these begin, short of any one's last."""
    columns = zip(*(ids[:-1] for ids in answers), strict=False)
    return tuple(column[0] for column in takewhile(lambda ids: len(set(ids)) == 1, columns))
