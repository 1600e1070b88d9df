"""Can the cells tell whom the model binds an attribute to, even against a stereotype?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import einops
import numpy as np
import plotly.graph_objects as go
import xarray as xr

import lens_binding as lb
from lens_cells.attributes import Attributes
from lens_cells.decoding import from_places
from lens_cells.hessian import HessianBinder
from lens_cells.monitoring import Monitor
from lens_cells.quiz import SMALLEST_MARGIN
from lens_cells.stimuli.case import LEAD
from lens_cells.stimuli.discourse import Discourse, Fact, digest
from lens_cells.stimuli.files import read_discourses
from lens_cells.stimuli.generator import Design
from lens_cells.stimuli.stereotypes import CONDITIONS, JOB, stereotype_pairs
from lens_cells.studies.base import SMALL_MODEL, published

CELLS = "cell monitor"
METRICS = {"monitor": CELLS, "prompting": "prompting", "hessian": "Hessian"}


@dataclass(frozen=True, kw_only=True)
class Monitoring(lb.Study):
    """Read each attribute's entity in new text, against prompting and the Hessian method."""

    data: lb.Data = None
    """Discourses of your own to read and draw, as for `cells`. Nothing is fitted on them."""
    skip_unclear: bool = False
    """Leave out attributes that are missing from their text or occur twice, and do not refuse."""
    entities: int = 2
    """How many entities the monitor can tell apart: at least as many as the data has."""
    n_fit: int = 240
    """How many generated discourses fit the monitor. A quarter as many more choose its layer."""
    n_test: int = 48
    """How many pairs of stereotyped and anti-stereotyped discourses to test."""
    hessian_prompts: int = 4
    hessian_rank: int = 12

    default_model: ClassVar[str] = SMALL_MODEL
    presets: ClassVar[lb.Presets] = {
        "tiny": {"n_fit": 12, "n_test": 2, "hessian_prompts": 1, "hessian_rank": 1}
    }

    def check(self) -> None:
        self.require(entities=2, n_fit=12, n_test=1, hessian_prompts=1, hessian_rank=1)
        self._own()

    def run(self, lens: lb.Lens) -> lb.Result:
        own, test = self._own(), stereotype_pairs(self.n_test, self.seed)
        entities = max([self.entities, *(len(discourse.entities) for discourse in own)])
        splits = [
            self._neutral(entities, n, half) for half, n in enumerate((self.n_fit, self.n_fit // 4))
        ]
        layers = range(lb.EMBEDDING, lens.shape.n_layers)
        train, validation, held_out = (
            Attributes.read(lens, part, layers) for part in (*splits, test)
        )
        monitor = Monitor.fit(lens, train, validation, layers[1:])
        embedded = Monitor.fit(lens, train, validation, [lb.EMBEDDING])
        binder = HessianBinder.fit(
            lens, splits[1], self.hessian_prompts, self.hessian_rank, self.seed
        )

        by_place = from_places(train, validation, held_out)["position and count"][:, 0]
        guesses = {
            CELLS: monitor.entities(held_out, among=2),
            "Hessian": binder.entities(lens, test),
            "embedding layer": embedded.entities(held_out, among=2),
            "position": by_place.round().clamp(1, 2),
        }
        accuracy = _accuracy(lens, test, guesses)
        means, (layer, rank, mention) = accuracy.mean("pair"), binder.setting
        metrics: dict[str, Any] = {
            f"{name}_{condition.replace('-', '_')}": means.loc[approach, condition]
            for name, approach in METRICS.items()
            for condition in CONDITIONS
        }
        table, tokens = monitor.show(lens, own or test[:2])
        if own:
            metrics["data_accuracy"] = (table["read"] == table["stated"]).mean()
        return lb.Result(
            title="Monitoring bindings",
            summary=f"The monitor reads {monitor.subspace.site.hook} at rank "
            f"{monitor.subspace.rank}. The Hessian method reads layer {layer} at rank {rank}, and "
            f"each name's {mention} mention.",
            claims=lb.judge(_evidence(accuracy, [d.unit for d in test[::2]]), self.seed),
            metrics=metrics,
            arrays={"accuracy": accuracy},
            tables={"Accuracy": means.to_pandas().rename_axis(columns=None), "Bindings": table},
            figures=[tokens, _bars(means)],
            objects={"monitor": monitor},
            provenance=digest(*splits, test, own),
        )

    def _own(self) -> list[Discourse]:
        return (
            [] if self.data is None else read_discourses(self.data, skip_unclear=self.skip_unclear)
        )

    def _neutral(self, entities: int, n: int, half: int) -> list[Discourse]:
        """Names get attributes at random, so there is no stereotype to learn."""
        designs = [
            Design(context="job", variant="interleaved", entities=entities, relations=2),
            Design(context="city", variant="interleaved", entities=entities, relations=2),
            Design(context="object", variant="plain", entities=entities, relations=2, form="story"),
        ]
        return [
            d
            for k, design in enumerate(designs)
            for d in design.generate(n // 3, 3 * self.seed + k, half=half)
        ]


def _accuracy(lens: lb.Lens, pairs: Sequence[Discourse], guesses: dict[str, Any]) -> xr.DataArray:
    """Of the guessed entities and of prompting, on the jobs, as (approach, pair, condition)."""
    facts = [(discourse, fact) for discourse in pairs for fact in discourse.facts]
    jobs = [n for n, (d, fact) in enumerate(facts) if d.relations[fact.cell[1] - 1] == JOB.noun]
    truth = np.array([fact.cell[0] for _, fact in facts])
    right = {name: (guess.numpy() == truth)[jobs] for name, guess in guesses.items()}
    questions = (_question(*facts[number]) for number in jobs)
    right["prompting"] = lens.score(*zip(*questions, strict=True)).values > 0
    layout = "approach (pair condition job) -> approach pair condition"
    means = einops.reduce(np.array(list(right.values()), float), layout, "mean", condition=2, job=2)
    axes = {"approach": list(right), "condition": list(CONDITIONS)}
    return xr.DataArray(means, axes, ("approach", "pair", "condition"))


def _question(discourse: Discourse, job: Fact) -> tuple[str, str, str]:
    """Who has this job? The prompt, the right name, and the other."""
    first, second = (f" {name}" for name in discourse.entities)
    prompt = f"{discourse.prompt}{LEAD}the one who works as a {discourse.attribute(job)} is"
    return (prompt, first, second) if job.cell[0] == 1 else (prompt, second, first)


def _evidence(accuracy: xr.DataArray, units: Sequence[str]) -> list[lb.Evidence]:
    against = accuracy.sel(condition=CONDITIONS[1])
    anti = dict(zip(against.approach.values.tolist(), against.values, strict=True))
    anti["chance"] = np.full(len(units), 0.5)
    blind = ["chance", "position", "embedding layer"]
    claims = [
        (CELLS, "the cell monitor reads who has which job.", blind, 0.94),
        ("Hessian", "the Hessian method reads who has which job.", blind, 0.83),
        (CELLS, "the cell monitor beats asking the model.", ["prompting"], None),
        (CELLS, "the cell monitor beats the Hessian method.", ["Hessian"], None),
    ]
    return [
        lb.Evidence(
            statement=f"Against a stereotype, {statement}",
            rung="decodable",
            measure="accuracy",
            values=anti[method],
            controls={name: anti[name] for name in controls},
            units=units,
            min_margin=SMALLEST_MARGIN,
            published=published(figure, "on other stimuli") if figure else None,
        )
        for method, statement, controls, figure in claims
    ]


def _bars(means: xr.DataArray) -> lb.Figure:
    figure = go.Figure(layout={"height": 360}).update_yaxes(title="accuracy", range=[0, 1])
    for condition in CONDITIONS:
        figure.add_bar(
            x=means.approach.values.tolist(),
            y=means.sel(condition=condition).values.tolist(),
            name=condition,
        )
    return lb.Figure.plot("Five ways to tell who has which job", figure, "Chance is 0.5.")
