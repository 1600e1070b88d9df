"""Binding cells: where a model keeps which entity, and which relation, an attribute belongs to."""

from lens_cells.attributes import Attributes
from lens_cells.decoding import Decoders
from lens_cells.monitoring import Monitor
from lens_cells.perturbation import perturb_cells
from lens_cells.plane import Plane
from lens_cells.quiz import Quiz
from lens_cells.steering import Steering, fit_steering
from lens_cells.stimuli.case import Case
from lens_cells.stimuli.discourse import Discourse, Mention
from lens_cells.stimuli.files import read_discourses
from lens_cells.stimuli.generator import Design
from lens_cells.studies.cells import Cells
from lens_cells.studies.heads import Heads
from lens_cells.studies.landscape import Landscape
from lens_cells.studies.monitor import Monitoring
from lens_cells.studies.natural import Natural
from lens_cells.studies.perturb import Perturb
from lens_cells.studies.steer import Steer
from lens_cells.studies.transfer import Transfer
from lens_cells.studies.trilinear import Trilinear

__all__ = [
    "Attributes",
    "Case",
    "Cells",
    "Decoders",
    "Design",
    "Discourse",
    "Heads",
    "Landscape",
    "Mention",
    "Monitor",
    "Monitoring",
    "Natural",
    "Perturb",
    "Plane",
    "Quiz",
    "Steer",
    "Steering",
    "Transfer",
    "Trilinear",
    "fit_steering",
    "perturb_cells",
    "read_discourses",
]
