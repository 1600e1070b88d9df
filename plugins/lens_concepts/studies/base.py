"""What the studies share."""

from dataclasses import dataclass

import lens_binding as lb
from lens_concepts import scores


@dataclass(frozen=True, kw_only=True)
class CorpusStudy(lb.Study):
    corpus: lb.Data = None
    """Ordinary text, a passage on each line. By default, the model's own samples."""
    passages: int = 32
    """How many passages to use."""

    def check(self) -> None:
        self.require(passages=2)
        if self.corpus is not None:
            lb.read_corpus(self.corpus)

    def ordinary(self, lens: lb.Lens, tokens: int = 24) -> list[list[int]]:
        return scores.passages(lens, self.passages, self.corpus, self.seed, tokens)


def at_depth(lens: lb.Lens, share: float | int) -> int:
    return min(int(share * lens.shape.n_layers), lens.shape.n_layers - 1)
