import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import lens_binding as lb
import plain
import tiny

PAIRS = lb.Pairs(
    clean=["When Mary and John left, John gave a book to", "Then Tom met Anna and"],
    corrupt=["When Mary and John left, Mary gave a book to", "Then Sam met Anna and"],
    answer=[" Mary", " Tom"],
    foil=[" John", " Sam"],
)


def assert_same(ours, expected):
    for row, cells in zip(ours.values, expected, strict=True):
        assert np.ptp(cells) > 0.01
        assert_allclose(row[..., : cells.shape[-1]], cells, atol=1e-4)
        assert np.isnan(row[..., cells.shape[-1] :]).all()


def test_every_shortcut_passes_its_check(each_lens):
    assert each_lens.provenance()["shortcuts_dropped"] == {}


@pytest.mark.parametrize(
    ("over", "by_position"),
    [("head", False), ("attn", False), ("mlp", False), ("k", False), ("resid", True)],
)
def test_fast_equals_plain(each_lens, over, by_position):
    ours = each_lens.sweep(PAIRS, over, by_position=by_position)
    assert_same(ours, plain.sweep(each_lens.model, PAIRS, over, by_position))


def test_heads_by_position(lens):
    ours = lens.sweep(PAIRS, "head", by_position=True)
    assert ours.dims == ("example", "layer", "head", "position")
    assert_same(ours, plain.sweep(lens.model, PAIRS, "head", True))


def test_grouped_queries_have_one_key_cell_for_each_group(kind):
    assert tiny.lens("llama", kind).sweep(PAIRS, "k").sizes["head"] == 2


def test_zero_ablation(each_lens):
    expected = plain.sweep(each_lens.model, PAIRS, "head", donor=lambda name, x: 0 * x)
    assert_same(each_lens.sweep(PAIRS, edit="zero"), expected)


def test_mean_ablation_keeps_the_first_token_apart(lens):
    def mean(name, values):
        runs = [plain.activation(lens.model, text, name) for text in PAIRS.clean]
        pooled = torch.cat([run[1:] for run in runs]).mean(0).expand_as(values).clone()
        pooled[0] = torch.stack([run[0] for run in runs]).mean(0)
        return pooled

    assert_same(lens.sweep(PAIRS, edit="mean"), plain.sweep(lens.model, PAIRS, "head", donor=mean))


def test_position_mean_ablation(lens):
    pairs = lb.Pairs(
        ["Then Tom left", "Then Sam left"], ["Then Amy left"] * 2, [" Tom"] * 2, [" Amy"] * 2
    )

    def mean(name, values):
        return torch.stack([plain.activation(lens.model, t, name) for t in pairs.clean]).mean(0)

    expected = plain.sweep(lens.model, pairs, "mlp", donor=mean)
    assert_same(lens.sweep(pairs, "mlp", edit="position_mean"), expected)
    with pytest.raises(lb.LensError, match="positions cannot be averaged"):
        lens.sweep(PAIRS, edit="position_mean")


def test_each_metric(each_lens):
    model, name = each_lens.model, "blocks.1.hook_mlp_out"
    hook = plain.writing(name, plain.activation(model, PAIRS.clean[1], name))
    patched = plain.next_logits(model, PAIRS.corrupt[1], [hook]).log_softmax(-1)
    clean = plain.next_logits(model, PAIRS.clean[1]).log_softmax(-1)
    expected = {
        "prob": patched[model.to_single_token(" Tom")].exp(),
        "log_prob": patched[model.to_single_token(" Tom")],
        "kl": torch.nn.functional.kl_div(patched, clean, reduction="sum", log_target=True),
        lambda logits, examples: logits.log_softmax(-1)[:, 7] + examples: patched[7] + 1,
    }
    for metric, value in expected.items():
        ours = each_lens.sweep(PAIRS, "mlp", metric=metric).sel(example=1, layer=1)
        assert float(ours) == pytest.approx(float(value), rel=1e-3, abs=1e-6)


def test_answers_of_several_tokens_and_sets_of_them(each_lens):
    clean, corrupt = "Then Tom left in", "Then Sam left in"
    answers, foils = [" 1234", " Mary", " 77"], [" 1235"]
    model, name = each_lens.model, "blocks.0.attn.hook_z"
    donor = plain.activation(model, clean, name)
    hooks = [plain.writing(name, donor, (slice(len(donor)), 2))]
    right, wrong = (plain.log_prob(model, corrupt, side, hooks) for side in (answers, foils))
    ours = each_lens.sweep(lb.Pairs([clean], [corrupt], [answers], [foils]))
    assert float(ours[0, 0, 2]) == pytest.approx(right - wrong, abs=1e-4)


@pytest.mark.parametrize("options", [{"batch_size": 1}, {"memory_gb": 1e-4}, {"shortcuts": False}])
def test_batching_changes_nothing(lens, options):
    limited = lb.attach(lens.model, progress=False, **options)
    assert_allclose(limited.sweep(PAIRS), lens.sweep(PAIRS), atol=1e-4)


def test_no_pass_exceeds_the_batch_size(lens, monkeypatch):
    limited, sizes = lb.attach(lens.model, batch_size=3, progress=False), []
    limited.provenance()
    block, forward = lens.model.blocks[-1], lens.model.blocks[-1].forward

    def counting(residual, *args, **kwargs):
        sizes.append(len(residual))
        return forward(residual, *args, **kwargs)

    monkeypatch.setitem(vars(block), "forward", counting)
    limited.sweep(PAIRS[[0, 1] * 4])
    assert max(sizes) == 3


def test_work_is_really_skipped(lens, monkeypatch):
    computed, block = [], lens.model.blocks[0]
    lens.provenance()

    def counting(residual, *args, forward=block.forward, **kwargs):
        computed.append(residual.shape[0] * residual.shape[1])
        return forward(residual, *args, **kwargs)

    monkeypatch.setitem(vars(block), "forward", counting)
    lens.sweep(PAIRS[0])
    length, differing = (
        len(lens.tokens(PAIRS.clean[0])),
        len(lens.tokens("x John gave a book to")) - 2,
    )
    assert sum(computed) == 2 * length + tiny.HEADS * differing


def test_patching_a_prompt_into_itself_changes_nothing(lens):
    scores = lens.sweep(lb.Pairs(PAIRS.clean, PAIRS.clean, PAIRS.answer, PAIRS.foil))
    assert (scores == scores.baseline).all()


def test_ragged_pairs_are_refused_or_aligned_on_request(lens):
    columns = ["Then Tom left", "Then Mary left"], ["Then Sam left", "Then Anastasia left"]
    answers = [" Tom", " Mary"], [" Sam", " John"]
    with pytest.raises(lb.LensError, match=r"row 1 .*Anastasia.*align='end'"):
        lens.sweep(lb.Pairs(*columns, *answers))

    name = "blocks.1.hook_resid_pre"
    donor = plain.activation(lens.model, "Then Anastasia left", name)
    donor[-2:] = plain.activation(lens.model, "Then Mary left", name)[-2:]
    hooks = [plain.writing(name, donor)]
    expected = plain.logit_diff(lens.model, "Then Anastasia left", " Mary", " John", hooks)
    ours = lens.sweep(lb.Pairs(*columns, *answers, align="end"), "resid")
    assert float(ours[1, 1]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"over": "heads"}, "'heads'. Choose from: head, attn"),
        ({"edit": "noise"}, "'noise'. Choose from: patch"),
        ({"metric": "loss"}, "'loss'. Choose from: logit_diff"),
        ({"metric": lambda logits: logits}, r"takes \(logits, examples\)"),
        ({"metric": lambda logits, examples: logits.mean()}, "one value for each row"),
        ({"layers": [99]}, "layer 99.*0 to 2"),
    ],
)
def test_bad_arguments(lens, arguments, message):
    with pytest.raises(lb.LensError, match=message):
        lens.sweep(PAIRS, **arguments)
