"""Probes that name the filler of every role at once, such as the colour on each square of a board.

They follow scikit-learn's `fit` and `predict`. All share one fitter: Adam on whitened activations,
where a few hundred steps do what takes thousands on raw ones.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from jaxtyping import Float, Int
from sklearn.base import BaseEstimator
from torch import Tensor

from lens_binding.errors import LensError
from lens_binding.products import fast_products
from lens_binding.recipes.files import Saved
from lens_binding.recipes.site import Site
from lens_binding.recipes.subspace import Subspace
from lens_binding.serialise import storable

Sizes = tuple[int, ...]
Fitted = TypeVar("Fitted", bound=BaseEstimator)

CURVATURE = 0.1  # of the loss by a logit, roughly: it sets how far the penalty tempers whitening
EMBEDDING_PACE = 0.1  # embeddings have unit length, and the weights that they multiply grow large
PREDICTED_AT_ONCE = 4096


@dataclass(eq=False, repr=False, kw_only=True)
class RoleProbe(BaseEstimator, Saved, ABC):
    penalty: float | int = 1e-6
    """On the squared parameters, for activations that are scaled to a mean variance of 1."""
    steps: int = 300
    batch: int = 2048
    rate: float | int = 0.1
    seed: int = 0

    weights_: Any = field(init=False, default=None)
    """(width, *role, *filler): the linear probe that this one amounts to."""
    bias_: Any = field(init=False, default=None)
    parts_: Any = field(init=False, default=None)
    """The factors of the weights. The first acts on activations, and its last row is the bias."""
    role_axes_: int = field(init=False, default=0)

    @abstractmethod
    def _shapes(self, roles: Sizes, fillers: Sizes) -> tuple[Sizes, list[Sizes]]:
        """The shape of what is read from an activation, and of each embedding."""

    @abstractmethod
    def _compose(self, read: Tensor, *embeddings: Tensor) -> Tensor:
        """The factors as weights, of the size (input, *role, *filler) in any shape."""

    def fit(
        self: Fitted, activations: Any, labels: Any, classes: Sequence[int] | None = None
    ) -> Fitted:
        """`labels` is (example, *role), of class numbers from 0.

        `classes` lays the classes out as a grid, in which a label counts row by row. A class that
        no example has is left out of the softmax, so that only the factors say what it scores.
        """
        x, y = _checked(activations, labels)
        roles, fillers = tuple(y.shape[1:]), tuple(classes or [int(y.max()) + 1])
        if y.max() >= math.prod(fillers) or min(self.steps, self.batch) < 1 or self.penalty <= 0:
            raise LensError(
                f"Cannot fit labels up to {int(y.max())} with {self} and classes of {fillers}. "
                "Give a class for each label, and positive steps, batch and penalty."
            )
        generator = torch.Generator().manual_seed(self.seed)
        order = torch.randperm(len(x), generator=generator)
        mean, whitening, stiffness = _whitening(x, self.penalty)
        inputs = torch.nn.functional.pad((x[order] - mean) @ whitening, (0, 1), value=1.0)

        read_shape, shapes = self._shapes(roles, fillers)
        read = x.new_zeros(inputs.shape[1], *read_shape)
        embeddings = [(torch.randn(s, generator=generator) / s[-1] ** 0.5).to(x) for s in shapes]
        targets = y[order].reshape(len(y), -1)
        self._descend(read, embeddings, inputs, targets, stiffness, math.prod(fillers))

        raw = torch.tensordot(whitening, read[:-1], 1)
        read = torch.cat([raw, read[-1:] - torch.tensordot(mean[None], raw, 1)])
        self.parts_ = [part.detach().cpu() for part in (read, *embeddings)]
        whole = self._compose(*self.parts_).reshape(-1, *roles, *fillers)
        self.weights_, self.bias_, self.role_axes_ = whole[:-1], whole[-1], len(roles)
        return self

    def _descend(
        self,
        read: Tensor,
        embeddings: list[Tensor],
        inputs: Float[Tensor, "example input"],
        targets: Int[Tensor, "example role"],
        stiffness: Float[Tensor, " input"],
        n_classes: int,
    ) -> None:
        absent = targets.flatten().bincount(minlength=n_classes) == 0
        pieces = math.ceil(len(inputs) / self.batch)
        # With the class first, the softmax runs along whole rows, many times faster.
        by_role = [rows.T[None].contiguous() for rows in targets.tensor_split(pieces)]
        batches = list(zip(inputs.tensor_split(pieces), by_role, strict=True))
        parts = [part.requires_grad_() for part in (read, *embeddings)]
        adam = torch.optim.Adam([read], lr=self.rate, betas=(0.9, 0.98))
        adam.add_param_group({"params": embeddings, "lr": EMBEDDING_PACE * self.rate})
        steps = max(self.steps, pieces)  # every example has its turn
        schedule = torch.optim.lr_scheduler.LambdaLR(adam, lambda step: 1 - step / steps)
        with torch.enable_grad():
            for step in range(steps):
                x, y = batches[step % pieces]
                weights = self._compose(*parts).reshape(x.shape[1], -1, n_classes).permute(2, 1, 0)
                with fast_products():
                    logits = weights.detach() @ x.T
                    logits[absent] = -torch.inf
                    errors = logits.softmax(0).scatter_add_(
                        0, y, x.new_tensor(-1.0).expand(y.shape)
                    )
                    slope = errors @ x / len(x)
                read.grad = torch.einsum("i,i...->i...", stiffness, read.detach()).contiguous()
                for embedding in embeddings:
                    embedding.grad = self.penalty * embedding.detach()
                weights.backward(slope)
                adam.step()
                schedule.step()

    def decision_function(self, activations: Any) -> Float[Tensor, "*logit"]:
        """The logits, as (example, *role, *filler)."""
        return torch.tensordot(self._fitting(activations), self.weights_, 1) + self.bias_

    def predict(self, activations: Any) -> Int[Tensor, "example *role"]:
        parts = self._fitting(activations).split(PREDICTED_AT_ONCE)
        logits = (self.decision_function(part).flatten(1 + self.role_axes_) for part in parts)
        return torch.cat([part.argmax(-1) for part in logits])

    def score(self, activations: Any, labels: Any) -> float:
        """The share of all the roles of all the examples that it gets right."""
        predicted, y = self.predict(activations), torch.as_tensor(labels).cpu()
        if y.shape != predicted.shape:
            raise LensError(f"Give labels of the shape {tuple(predicted.shape)}, as when fitting.")
        return float((predicted == y).double().mean())

    @property
    def n_parameters(self) -> int:
        return sum(part.numel() for part in self.parts_)

    def directions(self) -> Float[Tensor, "width *output"]:
        """The weights less each role's mean, which the softmax ignores."""
        flat = self.weights_.flatten(1 + self.role_axes_)
        return (flat - flat.mean(-1, keepdim=True)).reshape(self.weights_.shape)

    def subspace(self, site: Site, model: str | None = None) -> Subspace:
        """All that its predictions depend on."""
        basis, sizes, _ = torch.linalg.svd(self.directions().flatten(1), full_matrices=False)
        return Subspace(basis[:, sizes > 1e-5 * sizes[0]], site, model)

    def _fitting(self, activations: Any) -> Float[Tensor, "example width"]:
        if self.weights_ is None:
            raise LensError("This probe is not fitted. Call fit(activations, labels) first.")
        x = torch.as_tensor(activations).to(self.weights_)
        if x.shape[1:] != self.weights_.shape[:1]:
            raise LensError(
                f"The activations have the shape {tuple(x.shape)}. "
                f"Give them as (example, {len(self.weights_)})."
            )
        return x


@storable
@dataclass(eq=False, repr=False)
class LinearProbe(RoleProbe):
    """A free direction for every role and filler, all through `rank` numbers if one is given."""

    rank: int | None = None

    def _shapes(self, roles: Sizes, fillers: Sizes) -> tuple[Sizes, list[Sizes]]:
        outputs = math.prod(roles + fillers)
        return ((outputs,), []) if self.rank is None else ((self.rank,), [(outputs, self.rank)])

    def _compose(self, read: Tensor, *embeddings: Tensor) -> Tensor:
        return read @ embeddings[0].T if embeddings else read


@storable
@dataclass(eq=False, repr=False)
class TPRProbe(RoleProbe):
    """A tensor-product probe: logit(role, filler) = rᵀ B(h) f, where B is linear in h.

    Give a rank for each axis of the roles and of the classes. Two role axes make it trilinear.
    """

    role_rank: int | Sequence[int]
    filler_rank: int | Sequence[int]

    @property
    def roles_(self) -> list[Float[Tensor, "_role _rank"]]:
        """The embeddings of each role axis."""
        return self.parts_[1 : 1 + self.role_axes_]

    @property
    def fillers_(self) -> list[Float[Tensor, "_filler _rank"]]:
        return self.parts_[1 + self.role_axes_ :]

    @property
    def reader_(self) -> Float[Tensor, "width *rank"]:
        """What each unit of an activation adds to B."""
        return self.parts_[0][:-1]

    def binding(self, activations: Any) -> Float[Tensor, "example *rank"]:
        """B(h)."""
        return torch.tensordot(self._fitting(activations), self.reader_, 1) + self.parts_[0][-1]

    def _shapes(self, roles: Sizes, fillers: Sizes) -> tuple[Sizes, list[Sizes]]:
        given = (self.role_rank, self.filler_rank)
        role, filler = (tuple(r) if isinstance(r, Sequence) else (r,) for r in given)
        if (len(role), len(filler)) != (len(roles), len(fillers)) or min(role + filler) < 1:
            raise LensError(
                f"The roles have the shape {roles} and the classes {fillers}, but the ranks are "
                f"{role} and {filler}. Give a rank of 1 or more for each axis."
            )
        return role + filler, list(zip(roles + fillers, role + filler, strict=True))

    def _compose(self, read: Tensor, *embeddings: Tensor) -> Tensor:
        for embedding in embeddings:  # each turns the first rank axis into a last, full one
            read = torch.tensordot(read, embedding, ([1], [1]))
        return read


def _checked(activations: Any, labels: Any) -> tuple[Tensor, Tensor]:
    x, y = torch.as_tensor(activations).detach().float(), torch.as_tensor(labels)
    if x.ndim != 2 or len(x) < 2 or y.shape[:1] != x.shape[:1]:
        raise LensError(
            f"Cannot fit activations of the shape {tuple(x.shape)} to labels of the shape "
            f"{tuple(y.shape)}. Give two or more rows, as (example, width), and labels for each."
        )
    if y.is_floating_point() or y.min() < 0:
        raise LensError("Give the labels as whole numbers from 0.")
    if not x.sum().isfinite():
        raise LensError("Some activations are not finite. Run the model in float32.")
    return x, y.to(x.device, torch.long)


def _whitening(x: Float[Tensor, "example width"], penalty: float | int) -> tuple[Tensor, ...]:
    """The mean, the whitening matrix, and the penalty on each whitened input and on the bias."""
    mean = x.mean(0)
    centred = x - mean
    variances, axes = torch.linalg.eigh((centred.T @ centred).cpu().double() / len(x))
    cost = penalty * variances.mean().clamp(min=1e-30)
    scales = (variances.clamp(min=0) + cost / CURVATURE).rsqrt()
    stiffness = torch.nn.functional.pad(cost * scales**2, (0, 1))
    return mean, (axes * scales).to(x), stiffness.to(x)
