"""A tokenised prompt that remembers which characters each token came from."""

from dataclasses import dataclass

from lens_binding.errors import brief


class Chat(str):
    """Text that a chat template wrote. It holds its own special tokens, so it gets no BOS."""


@dataclass(frozen=True)
class Prompt:
    ids: tuple[int, ...]
    row: str
    """Where it came from, for error messages: "row 3" or "line 5 of pairs.csv"."""
    text: str | None = None
    spans: tuple[tuple[int, int], ...] | None = None
    """Each token's characters in `text`. An added BOS has an empty span."""

    def __len__(self) -> int:
        return len(self.ids)

    def __str__(self) -> str:
        return f"{self.row} ({brief(self.ids if self.text is None else str(self.text))})"
