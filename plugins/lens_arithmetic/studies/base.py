"""What the route's studies share: their requests, their fitting and their manifest."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import lens_binding as lb
from lens_arithmetic import bundles
from lens_arithmetic.files import read_requests
from lens_arithmetic.reading import covering_numbers
from lens_arithmetic.requests import TEMPLATES, Request, generate, templates_digest
from lens_arithmetic.route import Route

POSITIVE_SHARE = 0.35  # the requests with unfit operands teach the gate its operations too
FULL = {
    "n_train": 16_000,
    "epochs": 8,
    "networks": 3,
    "n_validation": 3000,
    "positives": 1600,
    "negatives": 3200,
}
TINY = {"n_train": 40, "epochs": 1, "n_validation": 8, "positives": 4, "negatives": 4}


@dataclass(frozen=True, kw_only=True)
class RouteStudy(lb.Study):
    data: lb.Data = None
    """Your own requests to test on: a table with the columns prompt, op, a and b. The route is
    still fitted to generated ones."""
    n_train: int = 3000
    n_validation: int = 400
    """Negatives of other templates, which set the threshold."""
    positives: int = 300
    negatives: int = 500
    """How many of each to test on, from the locked templates."""
    depths: tuple[float, ...] = (0.33, 0.67)
    """The layers that are read, as shares of the model's depth. Chunks are read in the last."""
    epochs: int = 24
    networks: int = 1
    """How many are fitted and averaged."""

    def check(self) -> None:
        self.require(n_train=20, n_validation=1, positives=4, negatives=1, epochs=1, networks=1)
        if not self.depths or not all(0 < depth <= 1 for depth in self.depths):
            raise lb.LensError(f"depths is {self.depths}. Give shares above 0 and up to 1.")
        if templates_digest("test") != (TEMPLATES / "test.sha256").read_text().strip():
            raise lb.LensError("The locked test templates have changed. Reinstall the package.")
        _digest(self.test_requests)

    def unused(self) -> list[str]:
        return [] if self.data is None else ["positives", "negatives"]

    @cached_property
    def test_requests(self) -> list[Request]:
        if self.data is not None:
            return read_requests(self.data)
        return generate("test", self.positives, self.negatives, self.seed)

    def layers(self, lens: lb.Lens) -> list[int]:
        return sorted({max(0, round(depth * lens.shape.n_layers) - 1) for depth in self.depths})

    def fitting_requests(self, lens: lb.Lens) -> tuple[list[Request], list[Request]]:
        positives = round(POSITIVE_SHARE * self.n_train)
        sizes = positives, self.n_train - positives
        training = generate("training", *sizes, self.seed, covering_numbers(lens))
        return training, generate("validation", 0, self.n_validation, self.seed)

    def fit(
        self, lens: lb.Lens, requests: Sequence[Sequence[Request]], layers: Sequence[int]
    ) -> Route:
        training, validation = requests
        return Route.fit(lens, training, validation, layers, self.epochs, self.seed, self.networks)

    def manifest(self, route: Route, *fitted_to: Sequence[Request]) -> dict[str, Any]:
        """All that is fixed before a test request is run."""
        splits = zip(("training", "validation"), fitted_to, strict=True)
        return {
            "seed": self.seed,
            "layers": list(route.layers),
            "threshold": route.decoder.threshold,
            "decoder_sha256": bundles.digest(route.decoder),
            **{f"{name}_sha256": _digest(requests) for name, requests in splits},
            "test_sha256": _digest(self.test_requests),
            "test_templates_sha256": templates_digest("test"),
        }


def _digest(requests: Sequence[Request]) -> str:
    return lb.data_digest((request.text, request.call) for request in requests)["data_sha256"]
