"""Activations that hold a board without a trained model: the controls for a probe's geometry."""

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

import lens_binding as lb
from lens_othello.probing import CLASSES, SQUARES, Fitter
from lens_othello.states import States

MODEL, UNTRAINED, INDEPENDENT = "model", "untrained model", "independent squares"
CODED, NOISY = "random codes of real boards", "the same, as noisy as the model"
NOISE_LEVELS = (0.0, 0.25, 0.5, 1.0, 2.0, 8.0)

Boards = Int[Tensor, "state 64"]


def of_boards(
    lens: lb.Lens, states: States, layer: int, noise: float, seed: int
) -> dict[str, tuple[Tensor, Tensor]]:
    """Each source's activations, and the boards that they stand for."""
    with lens.untrained(seed):
        untrained = States.read(lens, states.games, [layer]).activations[layer]
    boards, width = states.boards, lens.shape.d_model
    # Each square keeps its frequencies, and loses its ties to the others.
    independent = torch.from_numpy(np.random.default_rng(seed).permuted(boards.numpy(), axis=0))
    return {
        MODEL: (states.activations[layer], boards),
        UNTRAINED: (untrained, boards),
        CODED: (coded(boards, width, 0.0, seed), boards),
        NOISY: (coded(boards, width, noise, seed), boards),
        INDEPENDENT: (coded(independent, width, 0.0, seed), independent),
    }


def coded(boards: Boards, width: int, noise: float, seed: int) -> Float[Tensor, "state width"]:
    """The sum of a random vector for each square's class, with noise as a share of its spread."""
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randn(SQUARES * CLASSES, width, generator=generator)
    x = F.embedding_bag(boards.long() + CLASSES * torch.arange(SQUARES), codes, mode="sum")
    return x + noise * x.std(0).mean() * torch.randn(x.shape, generator=generator)


def matching_noise(fitter: Fitter, boards: Boards, x: Tensor, probe: lb.LinearProbe) -> float:
    """The noise at which random codes are read as well as the model is.

    An imperfect probe gains by consulting a square's neighbours, which alone can give it a layout.
    """
    codes = (coded(boards, x.shape[1], noise, fitter.seed) for noise in NOISE_LEVELS)
    errors = [1 - fitter.linear(z, boards).score(z, boards) for z in codes]
    return float(np.interp(1 - probe.score(x, boards), errors, NOISE_LEVELS))
