"""The studies that read activations find cells that are planted there, and none in noise."""

import numpy as np
import pytest
import torch
from sklearn.metrics import r2_score

import lens_binding as lb
import planted
from lens_cells import Design, Discourse, Monitor, grid, hessian

QUICK_MONITOR = {"n_fit": 48, "n_test": 32, "hessian_prompts": 1, "hessian_rank": 2}


def verdicts(result):
    return [claim.verdict for claim in result.claims]


@pytest.fixture
def lens():
    return planted.random_lens()


@pytest.fixture
def plant(lens, monkeypatch):
    """Adds each attribute's cell to layer 2, with an offset that depends on the first relation."""
    known, make, capture = {}, Discourse.__init__, lens.capture
    axes = torch.randn(2, 32) / 8

    def remember(discourse, *args, **kwargs):
        make(discourse, *args, **kwargs)
        known.setdefault(discourse.prompt, discourse)

    def signal(prompt):
        discourse = known[prompt.text]
        offset = sum(map(len, discourse.relations)) / 4
        return (
            torch.tensor([fact.cell for fact in discourse.facts]) + offset * plant.shifts
        ) @ axes

    def planting(prompts, sites, at=None, **options):
        found = capture(prompts, sites, at, **options)
        pairs = zip(sites, found, strict=True) if isinstance(sites, list) else [(sites, found)]
        for site, values in pairs:
            if site == lb.Site("resid_post", 2):
                added = torch.cat([signal(prompt) for prompt in lens.tokenise(prompts)])
                values += added if len(added) == len(values) else 0  # names get none
        return found

    plant.shifts = False
    monkeypatch.setattr(Discourse, "__init__", remember)
    monkeypatch.setattr(lens, "capture", planting)
    return plant


def test_cells_finds_a_planted_grid(lens, plant, tmp_path):
    result = lens.run("cells", n=48, ranks=6)
    assert verdicts(result) == ["supported"] * 2
    assert result.metrics["layer"] == 2
    assert (
        min(result.metrics[name] for name in ("entity_r2", "relation_r2", "grid_regularity")) > 0.95
    )
    arrays = result.arrays
    assert result.metrics["entity_r2"] == pytest.approx(
        r2_score(arrays["cells"][:, 0], arrays["decoded"][:, 0])
    )
    assert result.claims[0].value == pytest.approx(result.metrics["entity_r2"], abs=1e-5)
    assert result.claims[0].controls["position and count"] < 0.1
    assert arrays["by_layer"].p.sel(layer=2).max() == 0.001
    assert lb.load(result.save(tmp_path / "run")).objects["subspace"].site.layer == 2


def test_cells_finds_nothing_in_a_random_model(kind):
    result = planted.random_lens(kind).run("cells", n=96, ranks=6)
    assert verdicts(result) == ["not supported"] * 2
    assert result.arrays["by_layer"].p.sel(index="entity").min() > 0.05


def test_a_perfect_score_is_not_supported_where_position_gives_it_away(lens, plant):
    result = lens.run("cells", n=48, ranks=6, variant="plain", filler=0)
    assert result.metrics["entity_r2"] > 0.95
    assert verdicts(result) == ["not supported"] * 2


@pytest.mark.slow
def test_unseen_cells_are_named_only_where_they_are_planted(lens, plant, monkeypatch):
    sizes = {"n": 48, "ranks": (2, 3), "steps": 60}
    result = lens.run("cells.trilinear", **sizes)
    assert verdicts(result)[0] == "supported"
    assert result.metrics["additive_accuracy"] > 0.5 > 0.1 > result.metrics["free_accuracy"]
    monkeypatch.undo()
    assert verdicts(lens.run("cells.trilinear", **sizes))[0] != "supported"


def test_the_test_split_chooses_nothing(lens):
    discourses = Design(variant="interleaved").generate(36)
    held_out = lb.split([d.unit for d in discourses], (21, 6, 9))[2]
    changed = [d.with_names_swapped(1, 2) if i in held_out else d for i, d in enumerate(discourses)]
    one, other = (lens.run("cells", data=data, n=36, ranks=4) for data in (discourses, changed))
    assert one.metrics["entity_r2"] != other.metrics["entity_r2"]
    assert torch.equal(one.objects["probe"].weights, other.objects["probe"].weights)


def test_each_discourse_is_run_once_for_all_layers(lens, monkeypatch):
    rows, block = [], lens.model.blocks[0]
    lens.provenance()

    def counting(residual, *args, forward=block.forward, **kwargs):
        rows.append(len(residual))
        return forward(residual, *args, **kwargs)

    monkeypatch.setitem(vars(block), "forward", counting)
    lens.run("cells", n=24, ranks=3)
    assert sum(rows) == 24


def test_regularity_and_additivity():
    cells = torch.cartesian_prod(torch.arange(1, 4), torch.arange(1, 5))
    even, uneven, line = 3.0 * cells, cells.float() ** 2, cells[:, [0, 0]].float()
    scores = [grid.regularity(points, cells) for points in (even, uneven, line)]
    np.testing.assert_allclose(
        scores, [1, np.corrcoef([1, 2, 3, 4], [1, 4, 9, 16])[0, 1] ** 2, 0], atol=1e-6
    )
    assert grid.additivity(uneven, cells) == pytest.approx(1)
    assert grid.additivity(torch.eye(12), cells) == pytest.approx(5 / 11)


def test_transfer_finds_a_planted_offset(lens, plant):
    plant.shifts = True
    result = lens.run("cells.transfer", over=("context",), n=24, rank=4, variant="interleaved")
    assert verdicts(result) == ["supported"] * 2
    assert (
        result.metrics["context_translated_r2"]
        > 0.9
        > 0
        > result.metrics["context_untranslated_r2"]
    )
    assert result.arrays["context"].sel(approach="translation alone").max() < 0


def test_transfer_finds_nothing_in_a_random_model(lens):
    result = lens.run("cells.transfer", over=("form", "variant"), n=16, rank=2)
    assert "supported" not in verdicts(result)[::2]
    assert result.arrays["variant"].sizes["fitted on"] == 9


def test_natural_finds_planted_cells_and_no_recall(lens, plant):
    documents = Design(form="story", variant="interleaved", entities=2).generate(42)
    result = lens.run("cells.natural", data=documents, ranks=4)
    assert [claim.measure for claim in result.claims if claim.verdict == "supported"] == [
        "held-out R²"
    ] * 2


def test_natural_finds_nothing_in_a_random_model(lens):
    documents = Design(form="story", variant="interleaved", entities=2).generate(42)
    assert "supported" not in verdicts(lens.run("cells.natural", data=documents, ranks=4))


def test_the_monitor_reads_planted_bindings_in_new_text(lens, plant, tmp_path):
    own = Discourse.of(
        "Amy met Tom. Tom likes Rome and Amy likes Paris.",
        [("Tom", "r", "Rome"), ("Amy", "r", "Paris")],
    )
    result = lens.run("cells.monitor", data=[own], **QUICK_MONITOR)
    assert verdicts(result)[::2] == ["supported"] * 2
    assert result.metrics["monitor_anti_stereotyped"] == result.metrics["data_accuracy"] == 1
    assert result.tables["Bindings"]["read"].tolist() == ["Tom", "Amy"]

    result.objects["monitor"].save(tmp_path / "monitor")
    monitor = Monitor.load(tmp_path / "monitor")
    table = monitor.read(lens, own.text, ["Tom", "Amy"], ["Paris", ("Rome", 23)]).tables["Bindings"]
    assert table[["attribute", "read"]].values.tolist() == [["Rome", "Tom"], ["Paris", "Amy"]]
    with pytest.raises(lb.LensError, match="entities=3"):
        monitor.read(lens, own.text, ["Tom", "Amy", "Rome"], ["Paris"])


def test_the_monitor_finds_nothing_in_a_random_model(kind):
    assert "supported" not in verdicts(
        planted.random_lens(kind).run("cells.monitor", **QUICK_MONITOR)
    )


def test_the_hessian_estimate_equals_the_exact_one(lens):
    objective, zero = hessian.erased_binding(lens, 1, seed=0), torch.zeros(32)
    exact = torch.autograd.functional.hessian(objective, (zero, zero))[0][1]
    left, values, _ = torch.linalg.svd(exact)
    directions, estimated = hessian.mixed_hessian(objective, 32, rank=28)
    assert values[0] > 0
    torch.testing.assert_close(estimated[:4] / values[0], values[:4] / values[0], atol=1e-3, rtol=0)
    assert abs(directions[:, 0] @ left[:, 0]) > 0.999


def test_a_low_rank_hessian_needs_few_passes():
    matrix = torch.randn(200, 3) @ torch.randn(3, 200)
    directions, values = hessian.mixed_hessian(lambda x, y: x @ matrix @ y + x @ x, 200, rank=3)
    torch.testing.assert_close(
        directions * values**2 @ directions.T, matrix @ matrix.T, atol=0.1, rtol=1e-3
    )


@pytest.mark.browser
def test_the_report(lens, open_page):
    page = open_page(lens.run("cells", n=12, ranks=3).to_html())
    assert page.locator(".js-plotly-plot").count() == 6
