import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

import lens_binding as lb


def bound(n=3000, roles=12, rank=4, width=20):
    """Labels that a tensor product of this rank decides, in badly scaled activations."""
    x = torch.randn(n, width)
    binding = (x @ torch.randn(width, rank * 2)).view(n, rank, 2)
    angles = torch.arange(3) * 2 * torch.pi / 3
    labels = (
        torch.randn(roles, rank) @ binding @ torch.stack([angles.cos(), angles.sin()])
    ).argmax(-1)
    return 5 + x * torch.logspace(-1, 1, width), labels


def test_the_linear_probe_is_logistic_regression():
    x, labels = bound(n=500, roles=2)
    labels[:100] = torch.randint(3, (100, 2))
    probe = lb.LinearProbe(penalty=1e-3, steps=1500).fit(x, labels)
    strength = 1 / (1e-3 * len(x) * x.var(0, correction=0).mean().item())
    for role in range(2):
        oracle = LogisticRegression(C=strength, max_iter=5000, tol=1e-9)
        expected = oracle.fit(x.double(), labels[:, role]).predict_proba(x.double())
        np.testing.assert_allclose(
            probe.decision_function(x)[:, role].softmax(-1), expected, atol=2e-3
        )


def test_a_tensor_product_needs_its_rank_and_no_more():
    x, labels = bound()
    fits = [lb.TPRProbe(rank, 2, steps=500).fit(x[:2000], labels[:2000]) for rank in (2, 4)]
    low, enough = (probe.score(x[2000:], labels[2000:]) for probe in fits)
    assert low < 0.85 and enough > 0.97
    assert fits[1].n_parameters == 21 * 4 * 2 + 12 * 4 + 3 * 2
    assert fits[1].subspace(lb.Site("resid_post", 0)).rank == 8


def test_the_logits_are_the_stated_forms():
    x, labels = bound(n=200)
    bilinear = lb.TPRProbe(5, 2, steps=20).fit(x, labels)
    parts = *bilinear.roles_, bilinear.binding(x), *bilinear.fillers_
    torch.testing.assert_close(
        bilinear.decision_function(x), torch.einsum("sr,nrf,cf->nsc", *parts), atol=1e-3, rtol=0
    )
    trilinear = lb.TPRProbe((2, 3), 2, steps=20).fit(x, labels.view(-1, 3, 4))
    parts = trilinear.binding(x), *trilinear.roles_, *trilinear.fillers_
    torch.testing.assert_close(
        trilinear.decision_function(x),
        torch.einsum("nabe,ia,jb,ce->nijc", *parts),
        atol=1e-3,
        rtol=0,
    )
    assert trilinear.predict(x).shape == (200, 3, 4)


def test_factors_reach_a_class_that_was_never_seen():
    rows, columns = (torch.stack([a.cos(), a.sin()], 1) for a in (torch.arange(5.0) * 0.6,) * 2)
    cells = torch.arange(25).repeat(30)
    x = torch.einsum("na,nb->nab", rows[cells // 5], columns[cells % 5]).flatten(1)
    x, seen = x + 0.02 * torch.randn(x.shape), cells != 12
    probes = lb.TPRProbe((), (2, 2), penalty=1e-2), lb.LinearProbe(penalty=1e-2)
    factored, free = (
        p.fit(x[seen], cells[seen], (5, 5)).score(x[~seen], cells[~seen]) for p in probes
    )
    assert factored > 0.8 and free == 0


@pytest.mark.parametrize(
    "probe", [lb.LinearProbe(), lb.LinearProbe(4), lb.TPRProbe(4, 2)], ids=repr
)
def test_noise_gives_chance_under_scikit_learn(probe):
    x, labels = np.random.default_rng(0).normal(size=(600, 10)), torch.randint(3, (600, 8)).numpy()
    scores = cross_val_score(clone(probe).set_params(steps=50), x, labels, cv=3)
    assert scores.mean() == pytest.approx(1 / 3, abs=0.03)


def test_a_saved_probe_predicts_the_same(tmp_path):
    x, labels = bound(n=100)
    with torch.no_grad():
        probe = lb.TPRProbe((2, 2), 2, steps=10).fit(x.bfloat16(), labels.view(-1, 3, 4))
    probe.save(tmp_path / "probe.safetensors")
    loaded = lb.TPRProbe.load(tmp_path / "probe.safetensors")
    assert torch.equal(loaded.decision_function(x), probe.decision_function(x))
    assert torch.equal(loaded.binding(x), probe.binding(x))


def test_bad_input():
    x, labels = bound(n=20)
    for message, call in {
        "not fitted": lambda: lb.LinearProbe().predict(x),
        "labels for each": lambda: lb.LinearProbe().fit(x, labels[1:]),
        "whole numbers": lambda: lb.LinearProbe().fit(x, labels - 1),
        "not finite": lambda: lb.LinearProbe().fit(x / 0, labels),
        "for each axis": lambda: lb.TPRProbe((2, 2), 2).fit(x, labels),
        "a class for each": lambda: lb.LinearProbe().fit(x, labels, [2]),
        "example, 20": lambda: lb.LinearProbe(steps=1).fit(x, labels).predict(x[:, 1:]),
    }.items():
        with pytest.raises(lb.LensError, match=message):
            call()
