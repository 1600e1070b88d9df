"""Three ways to make the model say the calculator's answer."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

import lens_binding as lb
from lens_arithmetic.forcing import Forced, last_layer
from lens_arithmetic.reading import PREFIX, SUFFIX

AFTER = ". That is the"
WRITE, BIAS, FORCING = "residual write", "logit bias", "forcing the first token"
RANDOM, UNEDITED = "random write", "no edit"
SCALES, BIASES = (0.1, 0.2, 0.4, 0.8, 1.6), (2.0, 4.0, 8.0, 16.0, 32.0)


@dataclass(frozen=True, kw_only=True)
class Write(lb.Study):
    """Write a product into the residual stream, against a logit bias and forcing a token."""

    n: int = 60
    """How many products. A third choose each method's strength."""
    depth: float = 0.8
    """Where to write, as a share of the model's depth."""

    presets: ClassVar[lb.Presets] = {"tiny": {"n": 3}}

    def check(self) -> None:
        self.require(n=3)
        if not 0 < self.depth <= 1:
            raise lb.LensError(f"depth is {self.depth}. Give a share above 0 and up to 1.")

    def run(self, lens: lb.Lens) -> lb.Result:
        rng = random.Random(self.seed)
        problems = [(rng.randrange(10, 1000), rng.randrange(10, 100)) for _ in range(self.n)]
        # The space goes with the question, since some tokenizers make it a token of its own.
        questions = [f"{PREFIX}What is {a} times {b}?{SUFFIX} " for a, b in problems]
        forced = Forced.of(lens, questions, [str(a * b) for a, b in problems], AFTER)
        site = lb.Site("resid_post", max(0, round(self.depth * lens.shape.n_layers) - 1))
        size = lens.capture(forced.prompts, site, forced.predicting).norm(dim=1, keepdim=True)
        directions = lens.token_directions(forced.tokens)
        # Digits share most of their direction, and only the rest tells them apart.
        steps = size * F.normalize(directions - directions.mean(0), dim=1)

        clean = _logits(lens, forced, [])
        wanted = F.one_hot(forced.tokens, lens.shape.d_vocab).bool()
        is_first = torch.from_numpy(np.diff(forced.owners, prepend=-1) > 0)[:, None]

        def written(vectors: Tensor, scale: float) -> pd.DataFrame:
            recipe = lb.Recipe(site, forced.predicting, lb.Add(vectors, scale))
            return _scores(forced, clean, _logits(lens, forced, [recipe]))

        def biased(bias: Tensor) -> pd.DataFrame:
            return _scores(forced, clean, (clean[0] + bias, clean[1]))

        choose, test = lb.split(range(self.n), [1, 2], self.seed)
        tried = {
            WRITE: {scale: written(steps, scale) for scale in SCALES},
            BIAS: {bias: biased(bias * wanted) for bias in BIASES},
        }
        # The weakest of the most accurate.
        strength = {
            name: max(t, key=lambda s: t[s].exact[choose].mean()) for name, t in tried.items()
        }
        runs = {name: by_strength[strength[name]] for name, by_strength in tried.items()} | {
            FORCING: biased(1e4 * (wanted & is_first)),
            RANDOM: written(lb.rotate_randomly(steps, self.seed), strength[WRITE]),
            UNEDITED: biased(torch.zeros(1)),
        }
        evidence = [
            lb.Evidence(
                statement=statement,
                rung="writable",
                measure="exact answers",
                values=runs[WRITE].exact[test],
                controls={name: runs[name].exact[test] for name in rivals},
                units=test,
                min_margin=0.05,
            )
            for statement, rivals in {
                "A residual write makes the model say the answer.": [RANDOM, UNEDITED],
                "It does so more often than acting on the output.": [BIAS, FORCING],
            }.items()
        ]
        table = pd.DataFrame({name: run.loc[test].mean() for name, run in runs.items()}).T
        return lb.Result(
            title="Writing the answer back",
            summary="Each of the answer's tokens is pushed as it falls due. A bias or a forced "
            "token changes nothing else, so any disturbance counts against the write.",
            claims=lb.judge(evidence, self.seed),
            metrics={"write_accuracy": table.exact[WRITE], "bias_accuracy": table.exact[BIAS]},
            tables={"Accuracy and disturbance": table.assign(strength=pd.Series(strength))},
        )


def _logits(lens: lb.Lens, forced: Forced, under: Sequence[lb.Recipe]) -> tuple[Tensor, Tensor]:
    """At each step of the answers, and at each token from an answer's last on."""
    reads = [lb.Recipe(last_layer(lens), at) for at in (forced.predicting, forced.following)]
    steps, ends = map(lens.unembed, lens.capture(forced.prompts, reads, under=under))
    return steps, ends


def _scores(
    forced: Forced, clean: tuple[Tensor, Tensor], edited: tuple[Tensor, Tensor]
) -> pd.DataFrame:
    others = [logits.scatter(1, forced.tokens[:, None], -1e9) for logits in (clean[0], edited[0])]
    return pd.DataFrame(
        {
            "exact": forced.exact(edited[0].argmax(1) == forced.tokens),
            "KL among the other tokens": np.bincount(forced.owners, _kl(*others)),
            "KL on the following text": _kl(clean[1], edited[1])
            .reshape(len(forced.prompts), -1)
            .sum(1),
        }
    )


def _kl(clean: Float[Tensor, "row vocab"], edited: Float[Tensor, "row vocab"]) -> np.ndarray:
    return lb.kl_divergence(clean.log_softmax(1), edited.log_softmax(1)).numpy()
