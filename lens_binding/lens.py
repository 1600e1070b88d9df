"""The lens: a model, and everything that users and plugins ask of it."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from lens_binding.engine.capture import capture
from lens_binding.engine.controls import match_norms
from lens_binding.engine.fwd_hooks import fwd_hooks
from lens_binding.engine.generate import generate, sampler
from lens_binding.engine.metrics import Scoring
from lens_binding.engine.placement import place_edits, place_reads
from lens_binding.engine.ranks import Ranks, own_gpu
from lens_binding.engine.runner import Runner
from lens_binding.engine.scoring import Metric
from lens_binding.engine.sweep import Sweep
from lens_binding.errors import LensError
from lens_binding.graph import Graph
from lens_binding.model import text
from lens_binding.model.adapter import Shape
from lens_binding.model.loading import adapt, load
from lens_binding.model.weights import Weights, untrained
from lens_binding.recipes.positions import At, Each, Every, Positions
from lens_binding.recipes.recipe import Recipe, Recipes, as_list
from lens_binding.recipes.site import Site
from lens_binding.recipes.subspace import Subspace
from lens_binding.results.provenance import versions
from lens_binding.results.result import Result
from lens_binding.stimuli.alignment import differing_partners, partners
from lens_binding.stimuli.pairs import Pairs
from lens_binding.stimuli.prompt import Chat, Prompt
from lens_binding.store import Store
from lens_binding.study import Study, configure

Prompts = Any
"""One text, or a sequence in which each prompt is text, a `lens.chat(...)` or token ids."""


def attach(
    model: Any,
    *,
    device: str | torch.device | None = None,
    device_map: str | Mapping[str, Any] | None = None,
    dtype: str | torch.dtype | None = None,
    memory_gb: float | int | None = None,
    batch_size: int | None = None,
    store: bool | str | os.PathLike = True,
    distributed: bool = False,
    shortcuts: bool = True,
    progress: bool = True,
) -> "Lens":
    """A lens on a HookedTransformer, a TransformerBridge, a hub name or a folder.

    `memory_gb` bounds the working memory beside the weights, and `batch_size` the rows in a pass.
    `store` is whether, or in which folder, captures are kept for later runs. With `distributed`,
    the processes that torchrun started share every call. With `shortcuts=False`, every run is a
    plain hooked forward pass.
    """
    for name, value in {"memory_gb": memory_gb, "batch_size": batch_size}.items():
        if value is not None and not value > 0:
            raise LensError(f"{name} is {value}. Give a positive number, or leave it out.")
    kept = Store.configured(None if store is True else store) if store else None
    ranks = Ranks.launched() if distributed else Ranks()
    if ranks.count > 1 and device in (None, "cuda") and device_map is None:
        device = own_gpu() or device
    loaded = load(model, device, dtype, progress and not ranks.index, device_map)
    return Lens(Runner(loaded, memory_gb, batch_size, shortcuts, progress, kept, ranks))


class Lens:
    def __init__(self, runner: Runner) -> None:
        self.runner, self.model = runner, runner.model
        self.shape: Shape = adapt(self.model).shape

    @property
    def name(self) -> str:
        return self.model.cfg.model_name

    @property
    def device(self) -> str:
        return str(adapt(self.model).device)

    @property
    def weights(self) -> Weights:
        return Weights(adapt(self.model))

    def __repr__(self) -> str:
        return f"Lens({self.name!r}, {self.shape})"

    def attach(self, model: Any) -> "Lens":
        """A lens on a second model, with this one's settings. A name is loaded as this one was."""
        if isinstance(model, str | os.PathLike):
            adapter = adapt(self.model)
            device, spread = (None, "auto") if len(adapter.devices) > 1 else (adapter.device, None)
            model = load(model, device, adapter.dtype, self.runner.progress, spread)
        return Lens(replace(self.runner, model=load(model, None, None, False)))

    # Text.

    def tokenise(self, prompts: Prompts, rows: Sequence[str] = ()) -> list[Prompt]:
        """The prompts as the model will see them. Any call accepts these in place of text.

        `rows` are what error messages call them.
        """
        return text.tokenise(self.model, prompts, rows)

    def in_parts(self, prompts: Iterable[Any], tokens: int) -> Iterator[list[Prompt]]:
        """Any number of prompts, in order and tokenised, about so many tokens at a time."""
        return text.in_parts(self.model, prompts, tokens)

    def tokens(self, prompt: Any) -> list[str]:
        """One prompt's tokens as text, at the indices that positions refer to."""
        return [self.decode([id_]) for id_ in self.tokenise([prompt])[0].ids]

    def answer_tokens(self, prompt: Any, answers: Sequence[str | int]) -> list[list[str]]:
        """The tokens that are scored for each of a prompt's answers."""
        return [[self.decode([id_]) for id_ in ids] for ids in self.answer_ids(prompt, answers)]

    def answer_ids(self, prompt: Any, answers: Sequence[str | int]) -> Sequence[Sequence[int]]:
        return text.answer_tokens(self.model, self.tokenise([prompt])[0], answers)

    def decode(self, ids: Sequence[int]) -> str:
        return text.decode(self.model, ids)

    def chat(self, messages: str | Sequence[Mapping[str, str]], reply: str = "") -> Chat:
        """A user's message, or a conversation, in the model's template, and the reply's start."""
        return text.chat(self.model, messages, reply)

    def locate(self, prompts: Prompts, at: Positions) -> list[list[int]]:
        """The chosen token indices of each prompt."""
        return at.find_all(self.tokenise(prompts))

    def align(self, pairs: Pairs) -> tuple[Positions, Positions]:
        """The clean tokens, and the corrupt ones that they patch, from where each pair differs."""
        sides = zip(*text.tokenise_pairs(self.model, pairs), strict=True)
        matched = [differing_partners(clean, corrupt, pairs.align) for clean, corrupt in sides]
        source, target = (Each([At([p[i] for p in row]) for row in matched]) for i in (0, 1))
        return source, target

    def check(self, pairs: Pairs) -> None:
        """Raise any error that these pairs would cause in a sweep, without running the model."""
        clean, corrupt = text.tokenise_pairs(self.model, pairs)
        for sides in zip(clean, corrupt, strict=True):
            partners(*sides, pairs.align)
        for prompts in (clean, corrupt):
            Scoring.prepare(self.model, "logit_diff", prompts, pairs.answer, pairs.foil, clean)

    # Running.

    def capture(
        self,
        prompts: Prompts,
        sites: Site | Recipe | Sequence[Site | Recipe],
        at: Positions | None = None,
        *,
        under: Recipes = (),
    ) -> Any:
        """Activations as (token, ...), prompt after prompt. A list of sites gives a list.

        A site is read `at` these tokens, or at every one; a recipe is read at its own. `under`
        edits the run. Tensors come back on the CPU, and half precision as float32.
        """
        tokenised = self.tokenise(prompts)
        single = isinstance(sites, Site | Recipe)
        wanted = [sites] if isinstance(sites, Site | Recipe) else list(sites)
        at = at or Every()
        recipes = [s if isinstance(s, Recipe) else Recipe(s, at) for s in wanted]
        if not recipes or any(recipe.edit for recipe in recipes):
            raise LensError("Give `capture` one or more sites to read, and any edits as `under`.")
        with self.runner.engine("Capturing", len(tokenised)) as engine:
            reads = place_reads(engine.adapter, recipes, tokenised)
            edits = place_edits(engine.adapter, under, tokenised)
            shelf = None if edits else self.runner.shelf(engine.adapter, sum(map(len, tokenised)))
            found = capture(engine, tokenised, reads, edits, to_cpu=True, shelf=shelf)
        return found[0] if single else found

    def stream(
        self,
        prompts: Iterable[Any],
        sites: Site | Sequence[Site],
        at: Positions | None = None,
        *,
        under: Recipes = (),
        tokens: int = 4096,
    ) -> Iterator[tuple[list[Prompt], Any]]:
        """Any number of prompts, in order: about so many tokens at a time, with their `capture`."""
        for part in self.in_parts(prompts, tokens):
            yield part, self.capture(part, sites, at, under=under)

    def logits(self, prompts: Prompts, *, under: Recipes = ()) -> Tensor:
        """The next token's logits, as (prompt, vocab)."""
        scores = self.score(prompts, metric=lambda logits, examples: logits, under=under)
        return torch.from_numpy(scores.values)

    def unembed(self, residuals: Tensor) -> Tensor:
        """The logits that the model's last norm and unembedding make of these residual vectors."""
        if residuals.shape[-1] != self.shape.d_model:
            raise LensError(f"Give vectors of this model's width, {self.shape.d_model}.")
        with self.runner.engine("Unembedding", 1) as engine:
            adapter, rows = engine.adapter, residuals.reshape(1, -1, self.shape.d_model)
            logits = torch.zeros(1, rows.shape[1], len(adapter.unembedding()[0]))
            step = engine.budget.rows_of_logits()
            for part, found in zip(rows.split(step, 1), logits.split(step, 1), strict=True):
                found.copy_(adapter.logits(part.to(adapter.device, adapter.dtype)))
        return logits.reshape(*residuals.shape[:-1], -1)

    def token_directions(self, tokens: Any) -> Tensor:
        """These token ids' rows of the unembedding, as (token, d_model)."""
        weight, _ = adapt(self.model).unembedding()
        return weight.detach()[torch.as_tensor(tokens, device=weight.device)].float().cpu()

    def score(
        self,
        prompts: Prompts,
        answer: Any = None,
        foil: Any = None,
        *,
        metric: str | Metric | None = None,
        under: Recipes = (),
    ) -> xr.DataArray:
        """One run's value for each prompt. The arguments are those of `scan`."""
        return self.scan(prompts, [under], answer, foil, metric=metric).isel(variant=0, drop=True)

    def scan(
        self,
        prompts: Prompts,
        variants: Iterable[Recipes] | Mapping[Any, Recipes],
        answer: Any = None,
        foil: Any = None,
        *,
        metric: str | Metric | None = None,
    ) -> xr.DataArray:
        """Score the prompts under each variant, as (example, variant). `[]` is the unedited run.

        The metric is "logit_diff" if there is a foil, "log_prob" if there is only an answer, and
        else "kl" from the unedited run. It may also be "prob", or a function of (logits, examples).
        """
        tokenised = self.tokenise(prompts)
        named = dict(variants) if isinstance(variants, Mapping) else dict(enumerate(variants))
        if not named:
            raise LensError("There are no variants. Give a list of recipes, or of lists of them.")
        scoring = Scoring.prepare(self.model, metric, tokenised, answer, foil, tokenised)
        with self.runner.engine("Scoring", len(tokenised)) as engine:
            placed = [place_edits(engine.adapter, recipes, tokenised) for recipes in named.values()]
            values = scoring.scan(engine, placed).numpy()
        dims = ["example", "variant", *(f"value_{axis}" for axis in range(values.ndim - 2))]
        labels = np.fromiter(named, dtype=object) if isinstance(variants, Mapping) else list(named)
        return xr.DataArray(values, {"example": range(len(values)), "variant": labels}, dims)

    def differentiable_score(
        self,
        prompts: Prompts,
        answer: Any = None,
        foil: Any = None,
        *,
        metric: str | Metric | None = None,
        under: Recipes,
    ) -> Tensor:
        """`score` as a tensor, which autograd can differentiate by the edits' values.

        It holds every prompt's activations until it is freed, so pass a few prompts at a time.
        """
        tokenised = self.tokenise(prompts)
        scoring = Scoring.prepare(self.model, metric, tokenised, answer, foil, tokenised)
        with (
            self.runner.engine("Scoring", len(tokenised)) as engine,
            engine.adapter.differentiating(),
        ):
            edits = place_edits(engine.adapter, under, tokenised)
            return scoring.scan(engine.alone(), [edits])[:, 0]  # no gradient crosses processes

    def match_norms(
        self, prompts: Prompts, recipes: Recipes, controls: Iterable[Recipes]
    ) -> list[list[Recipe]]:
        """Each control, made to move every token of these prompts as far as `recipes` do."""
        tokenised = self.tokenise(prompts)
        with self.runner.engine("Measuring edits", len(tokenised)) as engine:
            return match_norms(engine, tokenised, as_list(recipes), list(map(as_list, controls)))

    def sweep(
        self,
        pairs: Pairs,
        over: str = "head",
        *,
        by_position: bool = False,
        at: Positions | None = None,
        edit: str = "patch",
        metric: str | Metric = "logit_diff",
        layers: Iterable[int] | None = None,
        screen: int | None = None,
    ) -> xr.DataArray:
        """Edit one cell at a time, and score each example, as (example, layer[, head][, position]).

        "patch" puts one clean activation into the corrupt run. "zero", "mean" and "position_mean"
        ablate it in the clean run. `at` confines the edit to some tokens of the prompt that is run.
        The coordinate `baseline` holds the score with no edit.

        With `screen`, every cell is estimated from one gradient, and only so many of the largest
        are measured. The coordinate `exact` says which.
        """
        clean, corrupt = text.tokenise_pairs(self.model, pairs)
        prompts = corrupt if edit == "patch" else clean
        chosen = list(map(int, range(self.shape.n_layers) if layers is None else layers))
        tokens = [set(found) for found in (at or Every()).find_all(prompts)]
        sweep = Sweep(over, by_position, edit, chosen, clean, prompts, pairs.align, tokens, screen)
        scoring = Scoring.prepare(self.model, metric, prompts, pairs.answer, pairs.foil, clean)
        with self.runner.engine(f"Sweeping {over}", len(pairs)) as engine:
            return sweep.run(engine, scoring)

    def generate(
        self,
        prompts: Prompts,
        *,
        under: Recipes = (),
        max_new_tokens: int = 20,
        temperature: float | int = 0.0,
        seed: int = 0,
    ) -> list[str]:
        """Each prompt's continuation, up to the end-of-text token. Greedy by default."""
        tokenised = self.tokenise(prompts)
        if max_new_tokens < 1 or temperature < 0:
            raise LensError("Give max_new_tokens of 1 or more, and a temperature of 0 or more.")
        for prompt in tokenised:
            text.check_fits(self.model, prompt, following=max_new_tokens - 1)
        choose = sampler(temperature, seed, len(tokenised), max_new_tokens)
        stops = text.stop_tokens(self.model)
        with self.runner.engine("Generating", len(tokenised)) as engine:
            edits = place_edits(engine.adapter, under, tokenised)
            written = generate(engine, tokenised, edits, max_new_tokens, choose, stops)
        return [
            text.continuation(self.model, prompt, ids)
            for prompt, ids in zip(tokenised, written, strict=True)
        ]

    def fwd_hooks(self, recipes: Recipes, prompts: Prompts) -> list[tuple[str, Callable[..., Any]]]:
        """The recipes as hooks for `model.run_with_hooks(prompts, ...)` or `model.hooks(...)`."""
        adapter, tokenised = adapt(self.model), self.tokenise(prompts)
        return fwd_hooks(adapter, tokenised, place_edits(adapter, recipes, tokenised))

    def untrained(self, seed: int = 0) -> AbstractContextManager[None]:
        """A control: inside `with lens.untrained():` the model has fresh random weights."""
        self.provenance()  # checks the shortcuts on the real weights, since the verdict is kept
        return untrained(adapt(self.model), seed)

    # Edges.

    def graph(self) -> Graph:
        """The model as senders and receivers, for direct effects, paths, edges and circuits."""
        return Graph(self.runner)

    def trace(
        self, subspace: Subspace, pairs: Pairs, at: Positions | None = None, **options: Any
    ) -> xr.Dataset:
        """Which heads and MLPs write a subspace of the residual stream, and which read it.

        `writes` is each sender's share in how the coordinates differ between clean and corrupt
        runs. `reads` is the metric gained when one receiver alone gets the clean coordinates. Both
        are given for `draws` random subspaces too. The receivers named in `exact` are patched, and
        the others estimated from one gradient. `at` chooses corrupt tokens, and `source` the clean
        ones that they are compared with, if those are not their partners.
        """
        return self.graph().trace(subspace, pairs, at, **options)

    # Studies.

    def run(self, study: str | Study, *, preset: str | None = None, **params: Any) -> Result:
        """Run a study, given by name or as an instance. Keywords set its parameters."""
        configured = configure(study, preset, params)
        return configured.stamp(configured.run(self), self.provenance())

    def provenance(self) -> dict[str, Any]:
        """The model, the shortcuts that are used on it now, and the libraries' versions."""
        with self.runner.engine("Checking", 1) as engine:
            adapter, checked = engine.adapter, self.runner.checked(engine.adapter)
        return {
            **adapter.describe(),
            **getattr(self.model, "built_from", {}),
            "dtype": str(adapter.dtype).removeprefix("torch."),
            "device": str(adapter.device),
            "processes": engine.ranks.count,
            "shortcuts": sorted(map(str, checked.kept)),
            "shortcuts_dropped": dict(checked.dropped),
            "versions": versions(),
        }
