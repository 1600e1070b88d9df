"""Head-level circuit tracing: find the heads behind a behaviour, then try to refute them."""

from lens_binding import mean_ablate_heads, patch_heads, read_heads
from lens_circuits.study import Circuits
from lens_circuits.tasks import greater_than, induction, ioi

__all__ = [
    "Circuits",
    "greater_than",
    "induction",
    "ioi",
    "mean_ablate_heads",
    "patch_heads",
    "read_heads",
]
