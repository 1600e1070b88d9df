"""Fit a decoder to labelled activations."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import lens_binding as lb
from lens_arithmetic.decoder import Decision, Decoder, by_length, padded, unit_length
from lens_arithmetic.network import OUTSIDE, SILENCE, Weights, initial_weights, score
from lens_arithmetic.reading import NO_LABEL, Chunk, Labels

BATCH, RATE, DECAY, DROPOUT = 16, 2e-3, 0.1, 0.2
BATCHES_A_STEP = 2  # a batch has prompts of one length, so it takes several to mix the lengths
SHRINKAGE = 0.05  # of the chunks' shared covariance, towards a sphere
LOWEST_THRESHOLD, FALSE_FIRES = 0.5, 0.001


class Batch(NamedTuple):
    x: Tensor
    """In half precision, since every training prompt is held."""
    present: Tensor
    gates: Tensor
    tags: Tensor
    ends: Tensor
    whole: Tensor

    @classmethod
    def of(cls, inputs: Sequence[Tensor], labels: Sequence[Labels]) -> "Batch":
        tags, whole = (
            pad_sequence([getattr(own, name) for own in labels], True, NO_LABEL)
            for name in ("tags", "whole")
        )
        gates, ends = (torch.tensor([getattr(own, n) for own in labels]) for n in ("gate", "ends"))
        return cls(*padded([x.half() for x in inputs]), gates, tags, ends, whole)


def fit_decoder(
    prompts: Sequence[Tensor],
    labels: Sequence[Labels],
    epochs: int,
    seed: int,
    networks: int = 1,
    rare: Sequence[tuple[Tensor, Labels]] = (),
) -> Decoder:
    """The `rare` prompts teach only the reader of chunks."""
    deviation, mean = torch.std_mean(
        torch.cat([unit_length(x) for x in prompts[:: 1 + len(prompts) // 1000]]), 0
    )
    blank = Decoder(mean, deviation.clamp(min=1e-4), (), None)
    rng = random.Random(seed)
    shuffled = rng.sample(list(zip(prompts, labels, strict=True)), len(prompts))
    groups = [
        [shuffled[row] for row in rows] for rows in by_length([x for x, _ in shuffled], BATCH)
    ]
    batches = [
        Batch.of([blank.standardised(x) for x, _ in group], [own for _, own in group])
        for group in groups
    ]
    digits = [batch.x[batch.tags > OUTSIDE][:, -1].float() for batch in batches]
    digits += [blank.standardised(x)[own.tags > OUTSIDE, -1] for x, own in rare]
    in_order = [own for group in (*groups, rare) for _, own in group]
    chunks = _discriminant(torch.cat(digits), [chunk for own in in_order for chunk in own.chunks])
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(seed)
        trained = [_trained(batches, epochs, rng) for _ in range(networks)]
    return replace(blank, networks=trained, chunks=chunks)


def calibrated(decoder: Decoder, negatives: Sequence[Decision]) -> Decoder:
    """With the lowest threshold at which one in a thousand of these fires, at most."""
    confidences = sorted((decision.confidence for decision in negatives), reverse=True)
    return replace(
        decoder, threshold=max(LOWEST_THRESHOLD, confidences[int(FALSE_FIRES * len(confidences))])
    )


def _discriminant(x: Float[Tensor, "token width"], chunks: Sequence[Chunk]) -> lb.Probe:
    """Linear discriminant analysis, which needs only a few examples of each of many classes."""
    classes = sorted(set(chunks))
    numbering = {chunk: index for index, chunk in enumerate(classes)}
    y = torch.tensor([numbering[chunk] for chunk in chunks])
    means = x.new_zeros(len(classes), x.shape[1]).index_add_(0, y, x) / y.bincount()[:, None]
    spread = (x - means[y]).T.cov().double()
    spread += (SHRINKAGE * spread.diagonal().mean() + 1e-6) * torch.eye(len(spread))
    weights = torch.linalg.solve(spread, means.T.double()).float()
    return lb.Probe(weights, -(means.T * weights).sum(0) / 2, tuple(classes))


def _trained(batches: Sequence[Batch], epochs: int, rng: random.Random) -> Weights:
    gates = 1 + max(SILENCE, *(int(batch.gates.max()) for batch in batches))
    weights = initial_weights(batches[0].x[0, 0].numel(), gates)
    trainable = [values.requires_grad_() for values in weights.values()]
    adam = torch.optim.AdamW(trainable, RATE, weight_decay=DECAY, fused=True)
    steps = epochs * math.ceil(len(batches) / BATCHES_A_STEP)
    schedule = torch.optim.lr_scheduler.OneCycleLR(adam, RATE, steps + 20, pct_start=0.1)
    for _ in range(epochs):
        for count, batch in enumerate(rng.sample(batches, len(batches)), 1):
            _loss(weights, batch).backward()
            if count % BATCHES_A_STEP == 0 or count == len(batches):
                adam.step()
                adam.zero_grad()
                schedule.step()
    return {name: values.detach() for name, values in weights.items()}


def _loss(weights: Weights, batch: Batch) -> Tensor:
    gate, tags, roles, whole = score(weights, batch.x.float(), batch.present, DROPOUT)
    among_digits = roles.masked_fill((batch.tags <= OUTSIDE)[..., None], -1e4)
    loss = partial(F.cross_entropy, reduction="sum")
    by_token = loss(tags.mT, batch.tags) + loss(whole.mT, batch.whole)
    return loss(gate, batch.gates) + loss(among_digits, batch.ends) + by_token / 4
