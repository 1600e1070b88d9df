"""The model's senders, receivers and edges, and what can be asked of them. See docs/circuits.md."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import xarray as xr

from lens_binding.engine import tuning
from lens_binding.engine.circuits import score_circuits
from lens_binding.engine.direct import direct_effects
from lens_binding.engine.edges import attribute
from lens_binding.engine.engine import Engine, Found
from lens_binding.engine.metrics import Scoring
from lens_binding.engine.paths import Contrast, contrasts, patch_paths
from lens_binding.engine.runner import Runner
from lens_binding.engine.scoring import Metric
from lens_binding.engine.trace import trace
from lens_binding.errors import LensError, unknown
from lens_binding.model import text
from lens_binding.model.wiring import Wiring
from lens_binding.recipes.positions import Every, Positions
from lens_binding.recipes.subspace import Subspace
from lens_binding.stimuli.alignment import differing_partners
from lens_binding.stimuli.pairs import Pairs

AXES = ("sender", "receiver")


class Graph:
    """Get one from `lens.graph()`.

    Senders are named "embed", "9.6" and "mlp 9". Receivers are "9.6 q", "mlp 9" and "logits".
    """

    def __init__(self, runner: Runner) -> None:
        self._model, self._wired = runner.model, runner.wired
        with self._wired("Checking", 1) as (_, wiring):
            edges = wiring.edges().numpy()
        self.edges = xr.DataArray(edges, {"sender": wiring.senders, "receiver": wiring.receivers})
        """(sender, receiver): whether there is an edge."""

    def __repr__(self) -> str:
        return "Graph({} senders, {} receivers, {} edges)".format(
            *self.edges.shape, int(self.edges.sum())
        )

    def direct_effects(self, prompts: Any, answer: Any, foil: Any) -> xr.DataArray:
        """Each sender's direct part in the logit difference, as (example, sender).

        The coordinate `total` is the logit difference, and `rest` is what no sender accounts for.
        """
        tokenised = text.tokenise(self._model, prompts)
        scoring = Scoring.prepare(self._model, "logit_diff", tokenised, answer, foil, tokenised)
        with self._wired("Attributing", len(tokenised)) as (engine, wiring):
            total, parts = (x.numpy() for x in direct_effects(engine, wiring, scoring))
        found = xr.DataArray(parts, {"example": range(len(parts)), "sender": wiring.senders})
        return found.assign_coords(total=("example", total), rest=("example", total - parts.sum(1)))

    def patch_paths(
        self,
        pairs: Pairs,
        receivers: str | Iterable[str | Sequence[str]],
        senders: str | Iterable[str] | None = None,
        *,
        at: Positions | None = None,
        metric: str | Metric = "logit_diff",
    ) -> xr.DataArray:
        """Give one sender's clean output to one receiver, as (example, sender, receiver).

        A list among the receivers is patched together. `baseline` is the corrupt run's score.
        """
        groups = [_listed(group) for group in _listed(receivers)]
        with self._wired("Patching paths", len(pairs)) as (engine, wiring):
            reach = max((wiring.port_of(name).upstream for g in groups for name in g), default=0)
            names = wiring.senders[:reach] if senders is None else _listed(senders)
            if not (names and groups):
                raise LensError("There are no paths to patch. Give a sender and a receiver.")
            chosen = [wiring.sender(name) for name in names]
            baseline, paths = (
                torch.empty(len(pairs)),
                torch.empty(len(pairs), len(names), len(groups)),
            )
            work = partial(patch_paths, senders=chosen, groups=groups)
            for rows, found in self._contrasts(engine, wiring, work, pairs, metric, at):
                baseline[rows], paths[rows] = found
        axes = {
            "example": range(len(pairs)),
            "sender": names,
            "receiver": list(map(" + ".join, groups)),
        }
        return xr.DataArray(paths.numpy(), axes).assign_coords(
            baseline=("example", baseline.numpy())
        )

    def attribute(
        self,
        pairs: Pairs,
        *,
        steps: int = 5,
        by_position: bool = False,
        metric: str | Metric = "logit_diff",
    ) -> xr.DataArray:
        """Every edge's mean score, as ([position,] sender, receiver), and NaN where there is none.

        One step is EAP, the first-order estimate of `patch_paths`. More are EAP-IG.
        """
        if steps < 1:
            raise LensError(f"steps is {steps}. Give 1 for EAP, or more for EAP-IG.")
        scoring = self._scoring(pairs, metric)
        with self._wired("Attributing", len(pairs)) as (engine, wiring):
            scores = attribute(engine, wiring, scoring, steps, by_position).numpy()
        found = xr.DataArray(scores, {"position": range(len(scores))}, ("position", *AXES))
        return (found if by_position else found.squeeze("position", drop=True)).where(self.edges)

    def score(
        self, pairs: Pairs, circuits: Iterable[Any], *, metric: str | Metric = "logit_diff"
    ) -> xr.DataArray:
        """Run the clean prompts with the other edges corrupted, as (example, circuit).

        A circuit is a (sender, receiver) array that is true at the edges that it keeps.
        """
        masks, scoring = [self._tensor(kept) for kept in circuits], self._scoring(pairs, metric)
        with self._wired("Running circuits", len(pairs)) as (engine, wiring):
            scores = score_circuits(engine, wiring, scoring, masks).numpy()
        return xr.DataArray(scores, {"example": range(len(pairs)), "circuit": range(len(masks))})

    def tune(
        self,
        pairs: Pairs,
        ranking: Any,
        sizes: Sequence[int],
        *,
        goal: str = "match",
        epochs: int = 1,
        seed: int = 0,
        metric: str | Metric = "logit_diff",
    ) -> xr.DataArray:
        """A better ranking for circuits of these sizes: to "match" the score, or "raise" it."""
        if goal not in tuning.RATES:
            raise unknown("goal", goal, tuning.RATES)
        if not all(0 < size <= self.edges.sum() for size in sizes):
            raise LensError(f"The sizes are {sizes}. Give 1 to {int(self.edges.sum())} edges.")
        start, scoring = self._tensor(ranking).float(), self._scoring(pairs, metric)
        with self._wired("Tuning", len(pairs)) as (engine, wiring):
            tuned = tuning.tune(engine, wiring, scoring, start, list(sizes), goal, epochs, seed)
        return self.edges.copy(data=tuned.numpy()).where(self.edges)

    def trace(
        self,
        subspace: Subspace,
        pairs: Pairs,
        at: Positions | None = None,
        source: Positions | None = None,
        *,
        draws: int = 5,
        exact: Iterable[str] | Mapping[str, Iterable[str]] = (),
        seed: int = 0,
        metric: str | Metric = "logit_diff",
    ) -> xr.Dataset:
        """See `Lens.trace`."""
        subspace.check_model(self._model.cfg.model_name)
        subspace.project(torch.zeros(self._model.cfg.d_model))  # refuses another width
        others = [subspace.random(seed + draw) for draw in range(draws)]
        bases = torch.stack([each.basis for each in (subspace, *others)])
        labels = ["fitted", *(f"random {draw}" for draw in range(draws))]
        wanted = exact if isinstance(exact, Mapping) else dict.fromkeys(labels, _listed(exact))
        verified = [_listed(wanted.get(label, ())) for label in labels]
        with self._wired("Tracing", len(pairs)) as (engine, wiring):
            upstream = wiring.senders_before(subspace.site)
            if early := [
                name for own in verified for name in own if wiring.port_of(name).upstream < upstream
            ]:
                raise LensError(f"{early[0]!r} comes before {subspace}. Name later receivers.")
            work = partial(trace, bases=bases, upstream=upstream, exact=verified)
            found = self._contrasts(engine, wiring, work, pairs, metric, at, source)
            batches, parts = zip(*found, strict=True)
        order = np.concatenate(batches).argsort()
        moved, written, read = (torch.cat(p).numpy()[order] for p in zip(*parts, strict=True))
        if not moved[:, 0].any():
            raise LensError(f"No pair differs in {subspace} at these tokens. Choose others.")
        later = self.edges.values[upstream - 1]
        receivers = self.edges.receiver.values[later]
        return xr.Dataset(
            {
                "writes": (("example", "subspace", "sender"), written / moved.mean(0)[:, None]),
                "reads": (("example", "subspace", "receiver"), read[..., later]),
            },
            {
                "example": range(len(pairs)),
                "subspace": labels,
                "sender": wiring.senders[:upstream],
                "receiver": receivers,
                "exact": (("subspace", "receiver"), [np.isin(receivers, own) for own in verified]),
            },
        )

    def _scoring(self, pairs: Pairs, metric: str | Metric) -> Scoring:
        clean, corrupt = text.tokenise_pairs(self._model, pairs)
        return Scoring.prepare(self._model, metric, corrupt, pairs.answer, pairs.foil, clean)

    def _contrasts(
        self,
        engine: Engine,
        wiring: Wiring,
        work: Callable[[Contrast], Found],
        pairs: Pairs,
        metric: Any,
        at: Positions | None,
        source: Positions | None = None,
    ) -> Iterator[tuple[list[int], Found]]:
        scoring = self._scoring(pairs, metric)
        if at is None and source is None:
            scoring = scoring.past_shared_start()
        targets = (at or Every()).find_all(scoring.prompts)
        if source is None:
            sides = zip(scoring.reference, scoring.prompts, targets, strict=True)
            matched = [differing_partners(a, b, pairs.align, set(own)) for a, b, own in sides]
        else:
            sources = source.find_all(scoring.reference)
            if list(map(len, sources)) != list(map(len, targets)):
                raise LensError("`source` and `at` choose unlike numbers of tokens. Match them.")
            matched = [list(zip(*row, strict=True)) for row in zip(sources, targets, strict=True)]
        return contrasts(engine, wiring, scoring, matched, work)

    def _tensor(self, values: Any) -> torch.Tensor:
        if np.shape(values) != self.edges.shape:
            raise LensError(f"An array of {np.shape(values)} does not fit {self}. Match its edges.")
        return torch.from_numpy(np.nan_to_num(np.asarray(values)))


def _listed(names: Any) -> list[Any]:
    return [names] if isinstance(names, str) else list(names)
