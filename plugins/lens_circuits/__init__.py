"""Circuit tracing: find the heads and edges behind a behaviour, then try to refute them."""

from lens_binding import detect_heads, mean_ablate_heads, patch_heads, read_heads
from lens_circuits.circuit import Circuit
from lens_circuits.drawing import draw_circuit
from lens_circuits.faithfulness import cmd, cpr, curves
from lens_circuits.logit_lens import answer_by_layer, logit_lens
from lens_circuits.studies.circuits import Circuits
from lens_circuits.tasks import greater_than, induction, ioi

__all__ = [
    "Circuit",
    "Circuits",
    "answer_by_layer",
    "cmd",
    "cpr",
    "curves",
    "detect_heads",
    "draw_circuit",
    "greater_than",
    "induction",
    "ioi",
    "logit_lens",
    "mean_ablate_heads",
    "patch_heads",
    "read_heads",
]
