"""Other ways to make a linear probe small, each with `rank` numbers between input and logits."""

import copy
import warnings

import torch
from jaxtyping import Float
from sklearn.decomposition import NMF
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

import lens_binding as lb
from lens_othello.probing import CLASSES, SQUARES, Fitter


def rank_within(parameters: int, width: int, *, centred: bool) -> int:
    """A centred probe pays for two numbers a square, as a tensor product does. Biases are free."""
    outputs = SQUARES * (CLASSES - centred)
    return min(max(1, parameters // (width + outputs)), width, outputs)


def svd(probe: lb.LinearProbe, x: Tensor, rank: int, *, centred: bool) -> lb.LinearProbe:
    """The paper's baseline truncates the weights as they are, with what the softmax ignores."""
    weights = (probe.directions() if centred else probe.weights_).flatten(1)
    left, sizes, right = torch.linalg.svd(weights, full_matrices=False)
    return _with_weights(probe, x, left[:, :rank] * sizes[:rank] @ right[:rank])


def nmf(probe: lb.LinearProbe, x: Tensor, rank: int, seed: int) -> lb.LinearProbe:
    """Taking each square's least weight from its three makes them non-negative, at no cost."""
    weights = (probe.weights_ - probe.weights_.amin(-1, keepdim=True)).flatten(1)
    factoriser = NMF(rank, init="nndsvda", max_iter=300, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        parts = factoriser.fit_transform(weights.numpy())
    return _with_weights(probe, x, torch.from_numpy(parts @ factoriser.components_))


def pca(fitter: Fitter, x: Tensor, boards: Tensor, rank: int) -> lb.LinearProbe:
    """A new probe, fitted to the activations' first principal components."""
    axes = torch.linalg.eigh(x.T.cov()).eigenvectors[:, -rank:]
    probe = fitter.linear(x @ axes, boards)
    probe.weights_ = torch.tensordot(axes, probe.weights_, 1)
    return probe


def _with_weights(
    probe: lb.LinearProbe, x: Tensor, weights: Float[Tensor, "width output"]
) -> lb.LinearProbe:
    """The mean activation keeps its logits, so that only the rank is lost."""
    changed = copy.copy(probe)
    changed.weights_ = weights.reshape(probe.weights_.shape)
    changed.bias_ = probe.bias_ + torch.tensordot(x.mean(0), probe.weights_ - changed.weights_, 1)
    return changed
