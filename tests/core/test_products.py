"""Products through oneDNN equal torch's own, on any processor that has it."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import lens_binding as lb
import tiny
from calls import assert_same, every_call, results
from lens_binding import products

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")

MATRIX, BIAS = torch.randn(2, 12, 30, generator=torch.Generator().manual_seed(0))
WAYS = {
    "linear": lambda x: F.linear(x, MATRIX.T, BIAS[0]),
    "a slice of the weights": lambda x: F.linear(
        x.view(2, 4, 12), MATRIX[:, 5:20].T, BIAS[:, 0][:1].expand(15)
    ),
    "addmm": lambda x: torch.addmm(BIAS[0], x, MATRIX),
    "strided rows": lambda x: x.repeat(1, 2)[:, ::2] @ MATRIX,
}


@pytest.fixture
def products_taken(monkeypatch):
    taken, linear = [], products._linear
    monkeypatch.setattr(products, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(products, "NARROWEST", 0)
    monkeypatch.setattr(products, "_linear", lambda *parts: taken.append(1) or linear(*parts))
    return taken


@pytest.mark.parametrize("way", WAYS)
def test_values_and_two_derivatives(way, products_taken):
    x = torch.randn(8, 12, requires_grad=True)

    def derivatives():
        y = WAYS[way](x)
        [first] = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return y, first, *torch.autograd.grad(first.square().sum(), x)

    expected = derivatives()
    with products.fast_products():
        assert_close(derivatives(), expected, atol=1e-3, rtol=1e-4)
    assert len(products_taken) == 4


def test_a_weight_that_changed_since_gives_no_gradient(products_taken):
    x, weight = torch.randn(8, 12, requires_grad=True), MATRIX.clone()
    with products.fast_products():
        y = x @ weight
    weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    assert products_taken


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.slow
def test_every_call_is_unchanged(architecture, products_taken, monkeypatch):
    def run():
        lens = lb.attach(tiny.model(architecture, "bridge"), progress=False, store=False)
        return results(every_call(lens, 2)), "onednn" in lens.provenance()["shortcuts"]

    found, is_recorded = run()
    assert is_recorded and products_taken
    monkeypatch.setattr(products, "onednn_is_faster", lambda: False)
    expected, is_recorded = run()
    assert not is_recorded
    assert_same(found, expected)


def test_what_does_not_suit_is_left_to_torch(products_taken):
    x, learnt = torch.randn(8, 12), MATRIX.clone().requires_grad_()
    with products.fast_products():
        (x @ learnt).sum().backward()
        assert (x.double() @ MATRIX.double()).dtype == torch.float64
        assert torch.addmm(BIAS[:8], x, MATRIX).shape == (x[None] @ MATRIX[None]).shape[1:]
        assert (x @ MATRIX[:, 0]).shape == (x[0] @ MATRIX[:, :8]).shape
        assert (x[0, 0] * x[0] @ x[1]).ndim == 0
    assert_close(learnt.grad, x.sum(0)[:, None].expand(12, 30))
    assert not products_taken
