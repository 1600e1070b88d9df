import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import lens_binding as lb
import plain
import tiny

TEXT = "Then Tom met Anna and"
SITE = lb.Site("resid_post", 1)
RAW, ORIGIN, DONOR = torch.randn(3, tiny.WIDTH, 2, generator=torch.Generator().manual_seed(0))
ORIGIN, DONOR, PROJECTOR = ORIGIN[:, 0], DONOR[:, 0], RAW @ torch.linalg.pinv(RAW)
SUBSPACE = lb.Subspace(RAW, SITE, origin=ORIGIN)
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.mark.parametrize(
    ("recipe", "formula"),
    [
        (SUBSPACE.ablate(), lambda h: h - (h - ORIGIN) @ PROJECTOR),
        (SUBSPACE.amplify(0.5), lambda h: h + 0.5 * (h - ORIGIN) @ PROJECTOR),
        (SUBSPACE.swap(DONOR), lambda h: h + (DONOR - h) @ PROJECTOR),
        (
            SUBSPACE.set([2, 0], strength=-1),
            lambda h: h - (ORIGIN + 2 * RAW[:, 0] / RAW[:, 0].norm() - h) @ PROJECTOR,
        ),
    ],
    ids=["ablate", "amplify", "swap", "set"],
)
def test_edits_equal_their_formulas(lens, recipe, formula):
    expected = plain.next_logits(lens.model, TEXT, [(SITE.hook, lambda h, hook: formula(h))])
    assert_close(lens.logits(TEXT, under=recipe)[0], expected, **CLOSE)
    assert_close(
        plain.next_logits(lens.model, TEXT, lens.fwd_hooks(recipe, TEXT)), expected, **CLOSE
    )


@pytest.mark.parametrize("strength", [-1, 2])
def test_a_control_moves_every_token_as_far_as_the_real_run_does(lens, strength):
    def steps(recipes):
        seen = []
        watch = [
            (recipe.site.hook, lambda h, hook: seen.append(h[0].clone())) for recipe in recipes
        ]
        plain.next_logits(lens.model, TEXT, [*watch, *lens.fwd_hooks(recipes, TEXT), *watch])
        return torch.stack(seen[1::2]) - torch.stack(seen[::2])

    subspaces = [replace(SUBSPACE, site=lb.Site("resid_post", layer)) for layer in range(3)]
    real = [subspace.amplify(strength) for subspace in subspaces]
    [control] = lens.match_norms(TEXT, real, [[s.random().amplify(strength) for s in subspaces]])
    moved = steps(control)
    assert_close(moved.norm(dim=-1), steps(real).norm(dim=-1), **CLOSE)
    assert_close(SUBSPACE.random().project(moved), moved, **CLOSE)
    assert torch.cosine_similarity(moved[1:], moved[:-1], dim=-1).mean() > 0  # it adds up
    assert lb.principal_angles(SUBSPACE, SUBSPACE.random()).min() > 45
    with pytest.raises(lb.LensError, match="no two for one token"):
        lens.match_norms(TEXT, real * 2, [])
    with pytest.raises(lb.LensError, match="sites and tokens"):
        lens.match_norms(TEXT, real, [real[::-1]])


def test_gradients_agree_with_finite_differences(each_lens):
    def under(vector):
        return lb.Recipe(lb.Site("resid_post", 0), lb.At(2), lb.Add(vector))

    prompts, direction, vector = (
        [TEXT, "Then Sam left"],
        torch.randn(tiny.WIDTH) / 200,
        torch.zeros(tiny.WIDTH, requires_grad=True),
    )
    each_lens.differentiable_score(prompts, " 12", " Amy", under=under(vector)).sum().backward()
    up, down = (
        each_lens.score(prompts, " 12", " Amy", under=under(s * direction)).sum() for s in (1, -1)
    )
    assert float(vector.grad @ direction) == pytest.approx(float(up - down) / 2, rel=0.02, abs=1e-5)
    assert all(
        weights.grad is None and weights.requires_grad for weights in each_lens.model.parameters()
    )


def test_a_sweep_at_some_tokens(lens):
    pairs = lb.Pairs([TEXT], ["Then Sam met Anna and"], [" Tom"], [" Sam"])
    for edit in ("patch", "zero"):
        expected = lens.sweep(pairs, by_position=True, edit=edit)[..., -1].values
        assert_close(lens.sweep(pairs, at=lb.Last(), edit=edit).values, expected, **CLOSE)


def test_a_subspace_and_a_probe_reload_in_a_fresh_process(tmp_path):
    x = torch.randn(50, 8).bfloat16()
    fit = lb.pls(x, x[:, :2], 2)
    subspace, probe = fit.subspace(SITE, "a model"), fit.probe()
    subspace.save(tmp_path / "subspace")
    probe.save(tmp_path / "probe")
    program = (
        "import torch, lens_binding as lb;"
        "s, p = lb.Subspace.load('subspace'), lb.Probe.load('probe');"
        "print(s, s.coordinates(torch.ones(8)).tolist(), p(torch.ones(8)).tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    ones = torch.ones(8)
    assert printed == f"{subspace} {subspace.coordinates(ones).tolist()} {probe(ones).tolist()}\n"
    with pytest.raises(lb.LensError, match="holds a Probe"):
        lb.Subspace.load(tmp_path / "probe")


@pytest.mark.parametrize(
    ("subspace", "message"),
    [
        (lambda: replace(SUBSPACE, model="another"), "fitted on another"),
        (lambda: lb.Subspace(torch.ones(5), SITE), "5 wide and the activations are 32"),
        (lambda: lb.Subspace(torch.ones(32, 2), SITE), "independent directions"),
    ],
)
def test_a_subspace_that_does_not_belong(lens, subspace, message):
    with pytest.raises(lb.LensError, match=message):
        lens.logits(TEXT, under=subspace().ablate())


def test_half_precision_edits(kind):
    lens = lb.attach(tiny.model("neox", kind), dtype="bfloat16", progress=False)
    left = lens.capture(TEXT, SITE, under=SUBSPACE.ablate())
    assert SUBSPACE.coordinates(left).abs().max() < 0.1
