from contextlib import nullcontext

import pytest
import torch

import lens_binding as lb
import tiny

PROMPT = [[3, 9, 4, 7]]


def test_an_untrained_model_owes_nothing_to_the_real_one(architecture, kind):
    lens, other = (lb.attach(tiny.model(architecture, kind), progress=False) for _ in range(2))
    with torch.no_grad():
        for weights in other.model.parameters():
            weights += torch.rand_like(weights) / 10
    before = lens.logits(PROMPT)
    with pytest.raises(ZeroDivisionError), lens.untrained(1), other.untrained(1):
        blank = lens.logits(PROMPT)
        assert torch.equal(blank, other.logits(PROMPT))
        torch.testing.assert_close(blank, lens.model(torch.tensor(PROMPT))[:, -1])
        assert 0.01 < blank.std() < 0.5
        raise ZeroDivisionError
    assert torch.equal(lens.logits(PROMPT), before)
    with lens.untrained(2):
        assert not torch.equal(lens.logits(PROMPT), blank)


def test_a_model_that_was_moved_has_the_same_weights_to_list_edit_and_draw(architecture, kind):
    lens = lb.attach(tiny.model(architecture, kind), progress=False)
    moved = lb.attach(tiny.model(architecture, kind), dtype="float64", progress=False)
    assert list(moved.weights) == list(lens.weights)
    halving = lb.WeightEdit([(name, -lens.weights[name] / 2) for name in lens.weights])
    for changed in (lambda x: x.weights.edited(halving), lambda x: x.untrained(), nullcontext):
        with changed(lens), changed(moved):
            assert torch.equal(moved.weights["v", 1], lens.weights["v", 1])
            torch.testing.assert_close(moved.logits(PROMPT), lens.logits(PROMPT), atol=1e-4, rtol=0)


def test_every_listed_matrix_is_one_that_the_model_reads(architecture, kind):
    lens = lb.attach(tiny.model(architecture, kind), progress=False)
    before = lens.logits(PROMPT)
    for name in lens.weights:
        if (matrix := lens.weights[name]).ndim > 1 and matrix.any():
            noise = torch.randn(matrix.shape, generator=torch.Generator().manual_seed(0))
            with lens.weights.edited(lb.WeightEdit([(name, noise)])):
                assert not torch.equal(lens.logits(PROMPT), before), name


def test_unembedding_the_last_layer_gives_the_logits(each_lens):
    residuals = each_lens.capture(PROMPT, lb.Site("resid_post", tiny.LAYERS - 1))
    expected = each_lens.model(torch.tensor(PROMPT))[0]
    torch.testing.assert_close(each_lens.unembed(residuals), expected, atol=1e-4, rtol=0)


def test_an_edit_holds_inside_its_block_and_then_is_gone(architecture, kind, tmp_path):
    lens = lb.attach(tiny.model(architecture, kind), progress=False)
    left, right = torch.randn(lens.shape.d_mlp, 2), torch.randn(2, tiny.WIDTH) / 10
    keys = torch.randn(lens.shape.n_kv_heads, tiny.WIDTH, 8) / 10
    one, other = (
        lb.WeightEdit([change], lens.name)
        for change in [(("mlp_out", 1), left, right), (("k", 0), keys)]
    )
    (2 * one - other).save(tmp_path / "edit")
    before = {name: lens.weights[name] for name in lens.weights}
    sites = [lb.Site("k", 0), lb.Site("resid_post", 2)]
    old_keys, old = lens.capture("Then Tom left", sites)

    with (
        pytest.raises(KeyboardInterrupt),
        lens.weights.edited(lb.WeightEdit.load(tmp_path / "edit")),
    ):
        new_keys, new = lens.capture("Then Tom left", sites)
        changed = lens.weights["mlp_out", 1]
        raise KeyboardInterrupt
    assert all(torch.equal(lens.weights[name], values) for name, values in before.items())
    torch.testing.assert_close(changed, lens.weights["mlp_out", 1] + 2 * left @ right)
    assert not torch.allclose(old, new) and not torch.allclose(old_keys, new_keys)

    lens.weights.edit_permanently(2 * one - other)
    torch.testing.assert_close(lens.capture("Then Tom left", sites)[1], new)


def test_gains():
    gpt2, gemma = (tiny.lens(architecture, "bridge") for architecture in ("gpt2", "gemma2"))
    before, after = gpt2.model.blocks[1].ln1, gemma.model.blocks[1].ln2_post
    torch.testing.assert_close(
        gpt2.weights.gain("ln1", 1), before.original_component.weight.detach(), atol=1e-4, rtol=0
    )
    torch.testing.assert_close(
        gemma.weights.gain("ln2_post", 1),
        1 + after.original_component.weight.detach(),
        atol=1e-4,
        rtol=0,
    )
    assert gpt2.weights.gain("ln2_post", 1).tolist() == [1] * tiny.WIDTH


def test_a_bad_edit_changes_nothing():
    lens, good = lb.attach(tiny.model(), progress=False), (("o", 0), torch.ones(4, 8, 32))
    before = lens.weights["o", 0]
    for edit, message in [
        (lb.WeightEdit([good, ("embed", torch.ones(3))]), "has the shape"),
        (lb.WeightEdit([good, ("nowhere", torch.ones(3))]), "Unknown name"),
        (lb.WeightEdit([good, (("k", 7), torch.ones(3))]), "layer 7"),
        (lb.WeightEdit([good], "another"), "made for another"),
    ]:
        with pytest.raises(lb.LensError, match=message):
            lens.weights.edit_permanently(edit)
    assert torch.equal(lens.weights["o", 0], before)
