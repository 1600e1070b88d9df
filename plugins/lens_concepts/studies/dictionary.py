"""Are activations sparse in an over-complete dictionary?"""

from collections.abc import Sequence, Sized
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

import lens_binding as lb
from lens_concepts.dictionaries import Dictionary, learn_atoms, read_atoms
from lens_concepts.scores import losses, streamed
from lens_concepts.studies.base import CorpusStudy, at_depth
from lens_concepts.vocabulary import listed, top_tokens

OURS, PCA, RANDOM = "dictionary", "PCA", "random atoms"
NAMED, CONTEXT = 20, 6
SKIPPED = 2  # the first token is a huge outlier, and many passages share the second


@dataclass(frozen=True, kw_only=True)
class Sparse(CorpusStudy):
    """Learn a sparse dictionary of one layer's activations, or test an SAE's decoder."""

    layer: int | None = None
    """The dictionary is of this block's output. By default the middle one."""
    atoms: int | None = None
    """By default, half as many again as the model is wide."""
    sparsity: int = 8
    """How many atoms each token gets."""
    decoder: lb.Data = None
    """An outside decoder, in place of a learned one: a matrix, or a safetensors file."""
    passages: int = 256
    """How many passages to use. A sixth are for testing."""

    presets: ClassVar[lb.Presets] = {"tiny": {"passages": 16, "atoms": 8, "sparsity": 2}}

    def check(self) -> None:
        self.require(sparsity=1, atoms=1)
        super().check()

    def run(self, lens: lb.Lens) -> lb.Result:
        width = lens.shape.d_model
        outside = None if self.decoder is None else read_atoms(self.decoder, width)
        site = lb.residual(at_depth(lens, 0.5) if self.layer is None else self.layer)
        training, test = lb.split_rows(self.ordinary(lens, 32), [5, 1], self.seed)
        seen, new = (lens.capture(own, site, _past_opening(own)) for own in (training, test))
        count = self.atoms or 3 * width // 2
        atoms = learn_atoms(seen, count, seed=self.seed) if outside is None else outside
        dictionary = Dictionary(atoms, seen.mean(0), site, lens.name)
        noise = torch.randn(atoms.shape, generator=torch.Generator().manual_seed(self.seed))
        rivals = {
            PCA: torch.linalg.eigh(seen.T.cov()).eigenvectors.T,
            RANDOM: F.normalize(noise, dim=1),
        }
        coders = {OURS: dictionary, **{n: replace(dictionary, atoms=a) for n, a in rivals.items()}}

        def by_passage(values: Tensor) -> np.ndarray:
            return np.array(
                [float(own.sum()) for own in values.split([len(ids) - SKIPPED for ids in test])]
            )

        spread = by_passage((new - dictionary.mean).square())
        explained = {
            n: spread - by_passage((new - own.reconstruct(new, self.sparsity)).square())
            for n, own in coders.items()
        }
        intact = losses(lens, test)
        harm = {
            name: self._patched_losses(lens, own, test) - intact for name, own in coders.items()
        }
        evidence = [
            lb.Evidence(
                statement=f"{self.sparsity} atoms explain a token better than its best principal "
                "components.",
                rung="decodable",
                measure="variance explained",
                values=explained[OURS],
                controls={name: explained[name] for name in rivals},
                denominator=spread,
                units=range(len(test)),
                min_margin=0.02,
            ),
            lb.Evidence(
                statement="Patched in, they harm the model's predictions less.",
                rung="causal",
                measure="log p gained a token",
                values=-harm[OURS],
                controls={name: -harm[name] for name in rivals},
                units=range(len(test)),
                min_margin=0.05,
            ),
        ]
        return lb.Result(
            title="A sparse dictionary",
            summary=f"{len(atoms):,} atoms at {site.hook}, tested on {len(new):,} new tokens. Each "
            f"rival also gets each token's best {self.sparsity}.",
            claims=lb.judge(evidence, self.seed),
            metrics={
                "variance_explained": explained[OURS].sum() / spread.sum(),
                "loss_added": harm[OURS].mean(),
            },
            tables={"The most used atoms": self._named(lens, dictionary, new, test)},
            objects={"dictionary": dictionary},
        )

    def _patched_losses(
        self, lens: lb.Lens, dictionary: Dictionary, texts: list[list[int]]
    ) -> np.ndarray:
        found = []
        for part, x in streamed(lens, texts, dictionary.site):
            later = torch.cat([own[SKIPPED:] for own in x.split(list(map(len, part)))])
            made = lb.Patch(dictionary.reconstruct(later, self.sparsity))
            found.append(
                losses(lens, part, [lb.Recipe(dictionary.site, _past_opening(part), made)])
            )
        return np.concatenate(found)

    def _named(
        self, lens: lb.Lens, dictionary: Dictionary, x: Tensor, texts: list[list[int]]
    ) -> pd.DataFrame:
        chosen, weights = dictionary.encode(x, self.sparsity)
        contexts = [
            ids[max(1, stop - CONTEXT) : stop]
            for ids in texts
            for stop in range(SKIPPED + 1, len(ids) + 1)
        ]
        rows = []
        for atom in chosen.flatten().bincount().argsort(descending=True)[:NAMED].tolist():
            own = (weights * (chosen == atom)).sum(1)
            sign = own.sum().sign()
            strongest = [
                lens.decode(contexts[token]) for token in (sign * own).argsort(descending=True)[:3]
            ]
            [promotes] = top_tokens(lens, sign * dictionary.atoms[atom], 6)
            rows.append((atom, listed(strongest), listed(promotes)))
        return pd.DataFrame(rows, columns=["atom", "strongest at the end of", "promotes"])


def _past_opening(texts: Sequence[Sized]) -> lb.Positions:
    return lb.Each([lb.At(range(SKIPPED, len(ids))) for ids in texts])
