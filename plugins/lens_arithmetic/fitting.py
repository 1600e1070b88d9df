"""Fit a decoder to labelled activations."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import lens_binding as lb
from lens_arithmetic.decoder import (
    OUTSIDE,
    Decision,
    Decoder,
    by_length,
    layer_sizes,
    padded,
    score,
    unit_length,
)
from lens_arithmetic.reading import NO_LABEL, Chunk, Labels

WIDTH, BATCH, RATE, DECAY, DROPOUT = 128, 32, 2e-3, 0.1, 0.2
SHRINKAGE = 0.05  # of the chunks' shared covariance, towards a sphere
LOWEST_THRESHOLD, FALSE_FIRES = 0.5, 0.001


def fit_decoder(
    prompts: Sequence[Tensor], labels: Sequence[Labels], epochs: int, seed: int
) -> Decoder:
    deviation, mean = torch.std_mean(
        torch.cat([unit_length(x) for x in prompts[:: 1 + len(prompts) // 1000]]), 0
    )
    blank = Decoder(mean, deviation.clamp(min=1e-6), {}, None)
    inputs = [blank.standardised(x) for x in prompts]
    digits = torch.cat([x[own.tags != OUTSIDE, -1] for x, own in zip(inputs, labels, strict=True)])
    chunks = _discriminant(digits, [chunk for own in labels for chunk in own.chunks])
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(seed)
        return replace(blank, weights=_trained(inputs, labels, epochs, seed), chunks=chunks)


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


def _trained(
    inputs: Sequence[Tensor], labels: Sequence[Labels], epochs: int, seed: int
) -> dict[str, Tensor]:
    weights = {}
    for name, (outputs, size) in layer_sizes(inputs[0][0].numel(), WIDTH).items():
        weights[f"{name}.weight"] = (
            torch.randn(outputs, size) / math.sqrt(3 * size)
        ).requires_grad_()
        weights[f"{name}.bias"] = torch.zeros(outputs, requires_grad=True)
    batches, rng = list(by_length(inputs, BATCH // 4)), random.Random(seed)
    steps = epochs * math.ceil(len(batches) / 4)
    adam = torch.optim.AdamW(weights.values(), RATE, weight_decay=DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        adam, RATE, total_steps=steps + 20, pct_start=0.1
    )
    for _ in range(epochs):
        # Small batches of like length waste no padding. Several make a step, to mix the lengths.
        for count, rows in enumerate(rng.sample(batches, len(batches)), 1):
            _loss(weights, [inputs[row] for row in rows], [labels[row] for row in rows]).backward()
            if count % 4 == 0 or count == len(batches):
                adam.step()
                adam.zero_grad()
                schedule.step()
    return {name: values.detach() for name, values in weights.items()}


def _loss(weights: dict[str, Tensor], inputs: list[Tensor], labels: list[Labels]) -> Tensor:
    x, present = padded(inputs)
    gate, tagged, roles = score(weights, x, present, DROPOUT)
    tags = pad_sequence([own.tags for own in labels], batch_first=True, padding_value=NO_LABEL)
    among_digits = roles.masked_fill((tags <= OUTSIDE)[..., None], -1e4)
    ends = torch.tensor([own.ends for own in labels])
    return (
        F.cross_entropy(gate, torch.tensor([own.gate for own in labels]), reduction="sum")
        + F.cross_entropy(among_digits, ends, reduction="sum")
        + F.cross_entropy(tagged.mT, tags, reduction="sum") / 4
    )
