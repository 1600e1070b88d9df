"""Every engine call on one small job, for tests in which the way that it runs must not matter."""

import numpy as np
import torch

import lens_binding as lb
from lens_circuits import ioi


def every_call(lens, n=5):
    pairs, site = ioi(lens, n), lb.residual(1)
    task, width = (pairs.clean, pairs.answer, pairs.foil), lens.shape.d_model
    vector = torch.randn(width, generator=torch.Generator().manual_seed(0))
    steer = lb.Recipe(site, lb.Last(), lb.Add(vector))
    subspace = lb.Subspace(torch.eye(width)[:, :3], site)
    ablations = [subspace.amplify(-strength / 4) for strength in range(6)]

    def slope():
        step = vector.clone().requires_grad_()
        scores = lens.differentiable_score(*task, under=lb.Recipe(site, lb.Last(), lb.Add(step)))
        return torch.autograd.grad(scores.sum(), step)[0]

    def matched():
        [[control]] = lens.match_norms(pairs.clean, ablations[1], [subspace.random().ablate()])
        return control.edit.values

    def tuned():
        graph = lens.graph()
        return graph.tune(pairs, graph.attribute(pairs), [20, 60])

    return {
        "capture": lambda: lens.capture(pairs.clean, site, under=steer),
        "patterns": lambda: lens.capture(pairs.clean, lb.Site("pattern", 2, heads=[0, 3])),
        "logits": lambda: lens.logits(pairs.clean),
        "unembed": lambda: lens.unembed(vector[None]),
        "long answers": lambda: lens.score(pairs.clean, " qzx", " qy"),
        "scan": lambda: lens.scan(pairs.clean, ablations),
        "sweep": lambda: lens.sweep(pairs),
        "one pair": lambda: lens.sweep(pairs[0], "resid", by_position=True),
        "means": lambda: lens.sweep(pairs, "mlp", edit="mean", metric="prob"),
        "screen": lambda: lens.sweep(pairs, screen=0),
        "generate": lambda: lens.generate(pairs.clean, max_new_tokens=3, temperature=1),
        "gradient": slope,
        "match_norms": matched,
        "direct": lambda: lens.graph().direct_effects(*task),
        "paths": lambda: lens.graph().patch_paths(pairs, ["2.1 q", "mlp 1", "logits"]),
        "attribute": lambda: lens.graph().attribute(pairs, steps=2, by_position=True),
        "circuits": lambda: lens.graph().score(pairs, [lens.graph().edges.cumsum("sender") < 4]),
        "tune": tuned,
        "trace": lambda: lens.trace(subspace, pairs, lb.Last(), exact=["2.0 v"]).reads,
    }


def results(calls):
    return {name: np.asarray(call()) for name, call in calls.items()}


def assert_same(found, expected):
    for name, values in found.items():
        if values.dtype.kind == "U":
            assert values.tolist() == expected[name].tolist(), name
        else:
            np.testing.assert_allclose(values, expected[name], 1e-3, 1e-4, err_msg=name)


def assert_roughly_same(found, expected):
    """For a model in half precision, whose results are still float32."""
    for name in found.keys() - {"generate", "tune"}:
        assert found[name].dtype == np.float32, name
        error, size = (np.nanmean(abs(x)) for x in (found[name] - expected[name], expected[name]))
        assert error < 0.2 * size + 0.02, name
