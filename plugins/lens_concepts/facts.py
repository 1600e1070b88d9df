"""Rank-one model editing (Meng et al.): rewrite one fact in one MLP."""

from collections.abc import Sequence
from typing import Any

import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

import lens_binding as lb
from lens_concepts.scores import streamed
from lens_concepts.tables import Fact, read_facts

CONTEXTS = ("", "The article went on. ", "I looked it up. ")
"""Before the prompt, so that the edit holds wherever the subject stands."""
NOISE = 3  # deviations of the embeddings
SHRINKAGE = 0.03  # of the keys' second moment, which comes from little text
RATE, ESSENCE, LONGEST = 0.1, 0.0625, 4.0
FACTS_AT_ONCE = 8


def causal_trace(lens: lb.Lens, facts: Any, *, window: int = 3, seed: int = 0) -> xr.DataArray:
    """With the subject noised, what restoring its last token's MLPs about each layer gains."""
    facts, layers = read_facts(facts), range(lens.shape.n_layers)
    prompts, sites = [fact.prompt for fact in facts], [lb.Site("mlp_out", n) for n in layers]
    subject, end = (
        lb.Each([lb.Text(f.subject, last=last) for f in facts]) for last in (False, True)
    )
    embedded = lens.capture(prompts, lb.residual(lb.EMBEDDING), subject)
    noise = torch.randn(embedded.shape, generator=torch.Generator().manual_seed(seed))
    noised = lb.Recipe(
        lb.residual(lb.EMBEDDING), subject, lb.Add(noise, NOISE * float(embedded.std()))
    )
    clean = lens.capture(prompts, sites, end)
    restored = [lb.Recipe(site, end, lb.Patch(x)) for site, x in zip(sites, clean, strict=True)]
    windows = (restored[max(0, n - window // 2) : n + window // 2 + 1] for n in layers)
    answers = [lb.spaced_answer(fact.prompt, fact.answer) for fact in facts]
    scores = lens.scan(prompts, [noised, *([noised, *own] for own in windows)], answers).values
    return xr.DataArray(scores[:, 1:] - scores[:, :1], {"fact": prompts, "layer": layers})


def key_moment(lens: lb.Lens, texts: Any, layer: int) -> Float[Tensor, "d_mlp d_mlp"]:
    """The second moment of an MLP's keys on ordinary text, without first tokens."""
    width = len(lens.weights["mlp_out", layer])
    total, count = torch.zeros(width, width), 0
    for part, neurons in streamed(lens, texts, lb.Site("post", layer)):
        keys = torch.cat([own[1:] for own in neurons.split(list(map(len, part)))])
        total.addmm_(keys.T, keys)
        count += len(keys)
    if not count:
        raise lb.LensError("There is too little text. Give passages of several words.")
    return total / count


def rome(
    lens: lb.Lens, facts: Any, layer: int, moment: Tensor, steps: int = 20
) -> list[lb.WeightEdit]:
    """An edit for each fact: W += (C⁻¹k) δᵀ / (kᵀC⁻¹k), so that the subject's key k gains δ."""
    facts, keys, shifts = read_facts(facts), [], []
    for start in range(0, len(facts), FACTS_AT_ONCE):
        some = facts[start : start + FACTS_AT_ONCE]
        prompts, at = _in_contexts(lens, some)
        keys.append(
            lens.capture(prompts, lb.Site("post", layer), at).unflatten(0, (len(some), -1)).mean(1)
        )
        shifts.append(_shifts(lens, some, layer, keys[-1] @ lens.weights["mlp_out", layer], steps))
    steady = moment + SHRINKAGE * moment.diagonal().mean() * torch.eye(len(moment))
    selectors = torch.linalg.solve(steady, torch.cat(keys).T).T
    return [
        lb.WeightEdit(
            [(("mlp_out", layer), (selector / (selector @ key))[:, None], shift[None])], lens.name
        )
        for selector, key, shift in zip(selectors, torch.cat(keys), torch.cat(shifts), strict=True)
    ]


def _in_contexts(lens: lb.Lens, facts: Sequence[Fact]) -> tuple[list[str], lb.Positions]:
    rows = [(context, fact.prompt, fact.subject) for fact in facts for context in CONTEXTS]
    return _at_subjects(lens, rows)


def _at_subjects(
    lens: lb.Lens, rows: Sequence[tuple[str, str, str]]
) -> tuple[list[str], lb.Positions]:
    """Each context and prompt, and its subject's last token: never the first, an outlier."""
    prompts, places = [], []
    for context, prompt, subject in rows:
        stop = prompt.index(subject) + len(subject)
        is_first = len(lens.tokenise(context + prompt[:stop])[0]) == 1
        context = "So: " if is_first else context
        prompts.append(context + prompt)
        places.append(lb.Span(len(context) + stop - 1, len(context) + stop, last=True))
    return prompts, lb.Each(places)


def _shifts(
    lens: lb.Lens,
    facts: Sequence[Fact],
    layer: int,
    values: Float[Tensor, "fact d_model"],
    steps: int,
) -> Float[Tensor, "fact d_model"]:
    """What each subject's value must gain to bring the new answer, and leave the subject itself."""
    prompts, at = _in_contexts(lens, facts)
    answers = [lb.spaced_answer(fact.prompt, fact.new) for fact in facts for _ in CONTEXTS]
    essences, subjects = _at_subjects(lens, [("", f"{f.subject} is a", f.subject) for f in facts])
    # The shift is fitted at the neurons, where a norm after the MLP acts on it as on the edit.
    writer, site = torch.linalg.pinv(lens.weights["mlp_out", layer]), lb.Site("post", layer)
    sizes, shares = values.norm(dim=1, keepdim=True), torch.zeros_like(values, requires_grad=True)
    adam = torch.optim.Adam([shares], RATE * LONGEST / lens.shape.d_model**0.5)
    for _ in range(steps):
        with torch.enable_grad():
            added = (shares * sizes) @ writer
            edit = lb.Recipe(site, at, lb.Add(added.repeat_interleave(len(CONTEXTS), 0)))
            log_p = lens.differentiable_score(prompts, answers, under=edit)
            drift = lens.differentiable_score(
                essences, under=lb.Recipe(site, subjects, lb.Add(added))
            )
            adam.zero_grad()
            (ESSENCE * drift.sum() - log_p.sum() / len(CONTEXTS)).backward()
        adam.step()
        shares.data.renorm_(2, 0, LONGEST)
    return shares.detach() * sizes
