"""Linear read-outs of activations."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from sklearn.linear_model import LogisticRegression, RidgeCV
from torch import Tensor

from lens_binding.errors import LensError
from lens_binding.recipes.files import Saved
from lens_binding.serialise import storable


@storable
@dataclass(frozen=True, eq=False)
class Probe(Saved):
    weights: Float[Tensor, "width output"]
    bias: Float[Tensor, " output"]
    classes: tuple[Any, ...] | None = None
    """A classifier's labels, one for each output."""

    def __call__(self, activations: Any) -> Float[Tensor, "*token output"]:
        """The predicted targets or, for a classifier, the logits."""
        return torch.as_tensor(activations).to(self.weights) @ self.weights + self.bias

    def classify(self, activations: Any) -> np.ndarray:
        if self.classes is None:
            raise LensError("This probe predicts numbers. Call it, or fit one with lb.logistic.")
        return np.array(self.classes)[self(activations).argmax(-1).numpy()]


def ridge(activations: Any, targets: Any, penalty: float | int | None = None) -> Probe:
    """Ridge regression. With no penalty given, leave-one-out error on these rows chooses it."""
    x, y = as_rows(activations, targets)
    spread = x.var(0).mean() * len(x) or 1.0
    fitted = RidgeCV(spread * np.logspace(-5, 2, 15) if penalty is None else [penalty]).fit(x, y)
    return Probe(as_tensor(np.atleast_2d(fitted.coef_).T), as_tensor(fitted.intercept_).reshape(-1))


def logistic(activations: Any, labels: Any, penalty: float | int = 1.0) -> Probe:
    """Multinomial logistic regression, fitted on standardised features."""
    classes, indices = np.unique(np.asarray(labels), return_inverse=True)
    if len(classes) < 2:
        raise LensError(f"The labels are all {classes.tolist()}. Give at least two classes.")
    x, _ = as_rows(activations, indices)
    mean, scale = x.mean(0), np.where(x.std(0) > 0, x.std(0), 1)
    fitted = LogisticRegression(C=1 / penalty, max_iter=1000).fit((x - mean) / scale, indices)
    weights = (fitted.coef_ / scale).T
    bias = fitted.intercept_ - mean @ weights
    if len(classes) == 2:  # scikit-learn gives only the second class's log-odds
        weights, bias = weights * [-0.5, 0.5], bias * [-0.5, 0.5]
    return Probe(as_tensor(weights), as_tensor(bias), tuple(classes.tolist()))


def as_rows(activations: Any, targets: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """Checked float64 matrices, with a row for each example."""
    x = torch.as_tensor(activations).double().numpy(force=True)
    y = (
        np.zeros((len(x), 0))
        if targets is None
        else torch.as_tensor(targets).double().numpy(force=True)
    )
    if x.ndim != 2 or len(x) < 2 or len(x) != len(y):
        raise LensError(
            f"Cannot fit activations of the shape {x.shape} to targets of the shape {y.shape}. "
            "Give two or more rows, as (example, width), and a target for each."
        )
    if not (np.isfinite(x).all() and np.isfinite(y).all()):
        raise LensError("Some activations or targets are not finite. Run the model in float32.")
    return x, y[:, None] if y.ndim == 1 else y


def as_tensor(array: Any) -> Tensor:
    return torch.tensor(np.asarray(array), dtype=torch.float32)
