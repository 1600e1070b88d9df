"""The studies find concepts that are planted, and nothing in noise."""

import functools

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import tokenizers
import torch
import transformers
from scipy.spatial.distance import cosine
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import lens_binding as lb
import tiny
from lens_binding.cli import main
from lens_fars import Texts, crossfit, find_subspace, generate, patching, read, structure
from lens_fars.subspaces import FARS, concept_axes, finders
from lens_fars.targets import Targets

BENCHMARK, FIND = Texts.read(generate()), finders(10)[FARS]
CONCEPTS, FORMS, WIDTH, PLANTED = 12, ["english", "math", "python", "steps"], 64, 4
QUICK = {"draws": 200, "refits": 9, "rank": PLANTED}


def verdicts(result):
    return [claim.verdict for claim in result.claims]


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_noise_passes_the_papers_routine_and_fails_ours():
    x, templates = noise(324, 1600), structure.Templates.of(BENCHMARK)
    assert np.nanmean(crossfit.transfer(x, BENCHMARK, FIND, circular=True)) > 0.9
    assert structure.paper_rsa(x, BENCHMARK, FIND)[0] > 0.38
    ours = [crossfit.accuracy(draw, BENCHMARK, FIND) for draw in noise(12, 324, 1600)]
    assert np.mean(ours) == pytest.approx(1 / 18, abs=0.01)
    test = templates.refitted([x], FIND, draws=19, seed=0)
    assert abs(test.observed) < 0.04 and test.p > 0.05


def test_form_rsa_is_unbiased_with_few_forms():
    texts = BENCHMARK[BENCHMARK.forms < 3]
    templates = structure.Templates.of(texts)
    distances = [templates.distances(x, None) for x in noise(10, len(texts), 960)]
    assert abs(lb.rsa(distances, templates.forms, groups=templates.concepts).mean()) < 0.03


@pytest.mark.parametrize("shared", ["forms", "instances"])
def test_what_only_a_template_or_a_problem_shares_is_no_concept(shared):
    x = noise(18, 6, 200)[BENCHMARK.concepts, getattr(BENCHMARK, shared)] + noise(324, 200) / 10
    assert crossfit.accuracy(x, BENCHMARK, FIND).mean() < 0.1
    templates = structure.Templates.of(BENCHMARK)
    assert templates.rsa_parts(templates.distances(x, FIND))[0].mean() < 0.08


def test_choosing_among_many_layers_of_noise_gains_nothing():
    scores = np.random.default_rng(0).random((50, 40, 324)) < 1 / 18
    chosen = [crossfit.best_by_others(layers, BENCHMARK.concepts).mean() for layers in scores]
    assert np.mean(chosen) < 0.065 < scores.mean(2).max(1).mean()


@pytest.mark.parametrize("width", [5, 80])
def test_the_probe_is_scikit_learns(width):
    x, labels = noise(240, width) * np.arange(1, width + 1), np.arange(40) % 7
    oracle = make_pipeline(StandardScaler(), RidgeClassifier(0.1)).fit(x[:40], labels)
    assert (crossfit.classify(x[:40], labels, x[40:]) == oracle.predict(x[40:])).all()


def test_the_subspace_is_the_centroids_svd():
    x = noise(324, 50)
    means = pd.DataFrame(x).groupby(BENCHMARK.concepts).mean().to_numpy()
    expected = np.linalg.svd(means - means.mean(0))[2][:10].T
    assert lb.principal_angles(FIND(x, BENCHMARK.concepts, BENCHMARK.forms), expected).max() < 0.1


def test_template_distances_against_a_loop():
    texts = BENCHMARK[np.random.default_rng(0).random(324) < 0.9]
    x, templates = noise(len(texts), 30), structure.Templates.of(texts)
    found = templates.distances(x, FIND)
    for one, other in [(0, 7), (3, 10), (50, 101)]:
        expected = []
        for i in np.flatnonzero(templates.of_text == one):
            for j in np.flatnonzero((templates.of_text == other) & (texts.folds != texts.folds[i])):
                fit = ~np.isin(texts.folds, texts.folds[[i, j]]) & ~np.isin(
                    texts.forms, texts.forms[[i, j]]
                )
                basis = concept_axes(x[fit], texts.concepts[fit], texts.forms[fit], 10)
                expected.append(cosine(*((x[[i, j]] - x[fit].mean(0)) @ basis)))
        assert found[one, other] == pytest.approx(np.mean(expected), abs=1e-4)
    across = np.triu(templates.forms[:, None] != templates.forms)
    differ = templates.concepts[:, None] != templates.concepts
    spearman = scipy.stats.spearmanr(found[across], differ[across]).statistic
    assert templates.rsa_parts(found)[0].mean() == pytest.approx(spearman)


# A model of one token a text. The wired one embeds its concept and form, and answers by concept.

WORDS = [f"w{n}" for n in np.random.default_rng(0).permutation(CONCEPTS * len(FORMS) * 3)]
ROWS = [
    {
        "concept": f"c{concept}",
        "form": FORMS[form],
        "instance": instance,
        "domain": f"d{concept // 3}",
        "text": f"so {word}",
        "question": f"so {word}",
        "answer": f"a{concept}",
        "foil": f"a{(concept + 5) % CONCEPTS}",
    }
    for word, (concept, form, instance) in zip(
        WORDS, np.ndindex(CONCEPTS, len(FORMS), 3), strict=True
    )
]


@functools.cache
@torch.no_grad()
def toy(name, seed=0):
    vocabulary = [*WORDS, *(f"a{n}" for n in range(CONCEPTS)), "so", "<s>", "?"]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(vocabulary)}, "?")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="<s>"
    )
    torch.manual_seed(0)
    codes = torch.nn.functional.normalize(torch.randn(CONCEPTS, PLANTED), dim=1)
    torch.manual_seed(seed + 1)
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": WIDTH, "n_positions": 64}
    network = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=len(vocabulary), tie_word_embeddings=False, **sizes)
    )
    embeddings = network.transformer.wte.weight.normal_(0, 0.1)
    if name == "wired":
        concepts, forms, _ = torch.tensor(list(np.ndindex(CONCEPTS, len(FORMS), 3))).T
        styles = torch.randn(len(FORMS), 20)
        styles[1] = styles[0]  # mathematics is near prose
        embeddings[: len(WORDS), :PLANTED] = codes[concepts]
        embeddings[: len(WORDS), PLANTED : PLANTED + 20] += styles[forms] / 2
        embeddings[: len(WORDS), -20:] *= 4
        network.lm_head.weight[len(WORDS) :][:CONCEPTS, :PLANTED] = codes
        network.lm_head.weight[:, PLANTED : PLANTED + 20] *= 20
        network.lm_head.weight[len(WORDS) :, PLANTED:] = 0
    folder = tiny.SCRATCH / f"{name}{seed}"
    for part in (network, tokenizer):
        part.save_pretrained(folder)
    return lb.attach(folder, device="cpu", progress=False)


@pytest.fixture
def wired(monkeypatch):
    """What it knows is in its embeddings, so that control is given a blank model's."""
    lens = toy("wired")
    monkeypatch.setattr(
        "lens_fars.reading.mean_embeddings", lambda _, prompts: noise(len(prompts), 8)
    )
    return lens


def test_fars_finds_planted_concepts(wired, tmp_path):
    result = wired.run("fars", data=ROWS, **QUICK)
    assert verdicts(result)[:3] == ["supported"] * 3
    assert result.claims[3].value > 0.5 > result.claims[3].controls["whole space"]
    assert result.metrics["cross_form_accuracy"] > 0.5
    subspace = lb.load(result.save(tmp_path / "run")).objects["subspace"]
    assert lb.principal_angles(subspace, np.eye(WIDTH)[:, :PLANTED]).mean() < 35


def test_what_the_embeddings_hold_is_not_credited_to_the_model():
    assert verdicts(toy("wired").run("fars", data=ROWS, **QUICK))[0] != "supported"


def test_fars_finds_nothing_in_unbalanced_noise():
    kept = [row for n, row in enumerate(ROWS) if n % 11]
    result = toy("random").run("fars", data=kept, pooling="mean", **QUICK)
    assert "supported" not in verdicts(result)
    assert result.metrics["cross_form_accuracy"] < 0.15 < result.metrics["in_sample_accuracy"]


@pytest.mark.parametrize(
    ("study", "params", "claims"),
    [
        ("fars.patch", {"rank": PLANTED}, [2]),
        ("fars.ablate", {"rank": PLANTED, "passages": 4}, [0, 1]),
        ("fars.unseen", {"rank": PLANTED, "held_out": (3,), "repeats": 2}, [0]),
        ("fars.gap", {"suffix": " so"}, [0]),
    ],
)
def test_each_study_tells_wiring_from_noise(study, params, claims, tmp_path):
    planted, blank = (toy(name).run(study, data=ROWS, **params) for name in ("wired", "random"))
    assert {verdicts(planted)[n] for n in claims} == {"supported"}, planted
    assert "supported" not in {verdicts(blank)[n] for n in claims}, blank
    assert lb.load(planted.save(tmp_path / "run")).metrics == planted.metrics


def test_the_trace_finds_that_only_the_logits_read_a_planted_subspace():
    planted, blank = (
        toy(name).run("fars.trace", data=ROWS, rank=PLANTED) for name in ("wired", "random")
    )
    gains = [r.arrays["reads"].loc[:, :, "logits"].mean("example") for r in (planted, blank)]
    assert gains[0][0] > 5 * max(abs(gains[0][1:]).max(), abs(gains[1][0]))
    assert "supported" not in (verdicts(planted)[2], verdicts(blank)[2])


@pytest.mark.parametrize("study", ["fars.patch", "fars.ablate", "fars.unseen", "fars.gap"])
def test_unbalanced_data(study):
    kept = [row for n, row in enumerate(ROWS) if n % 11]
    result = toy("wired").run(study, data=kept, **({"repeats": 1} if "unseen" in study else {}))
    assert np.isfinite(list(result.metrics.values())).all()


def test_models_agree_only_if_both_are_wired(tmp_path, capsys):
    runs = [
        str(toy(*model).run("fars", data=ROWS, **QUICK).save(tmp_path / model[0]))
        for model in [("wired", 1), ("random", 2)]
    ]
    result = toy("wired").run("fars.models", data=ROWS[::-1], runs=runs, draws=49, rank=PLANTED)
    assert verdicts(result)[0] == "supported" not in verdicts(result)[1:]
    [table] = result.tables.values()
    assert table["p, held-out"].iloc[0] < 0.05 < table["p, held-out"].iloc[1]
    assert main(["run", "fars.models", "--runs", *runs]) == 2
    assert "not a `fars` run on these texts" in capsys.readouterr().err


def test_the_patch_grid_against_plain_hooks(lens):
    rows = [row | {"text": f"Then {n} left"} for n, row in enumerate(ROWS)]
    texts, site = Texts.read(rows), lb.Site("resid_post", 1)
    targets = Targets.read(lens, texts, texts.prompts(lens), [1])
    sources = (targets.labels.forms[None] + 1) % len(FORMS)
    grid = patching.across_forms(
        lens,
        targets,
        sources,
        lambda n, donors: patching.patches(targets, n, donors, finders(3)),
        5,
    )
    x = read(lens, texts.prompts(lens), [1])[1]
    for target in (0, 17):
        row = targets.rows[target]
        fit = (texts.folds != 0) & (texts.forms != texts.forms[row])
        [donor] = texts.find([texts.concepts[row]], [sources[0, target]], [0])
        swap = find_subspace(lens, x[fit], texts[fit], 1, 3).swap(x[donor], lb.Last())
        recipes = {FARS: swap, patching.FULL: lb.Recipe(site, lb.Last(), lb.Patch(x[donor]))}
        for edit, recipe in recipes.items():
            text = texts.table.text[row]
            clean = lens.model(text)[0, -1].log_softmax(0)
            logits = lens.model.run_with_hooks(text, fwd_hooks=lens.fwd_hooks(recipe, text))[0, -1]
            cell = grid.sel(edit=edit, layer=1).isel(target=target, donor=0)
            kl = (clean.exp() * (clean - logits.log_softmax(0))).sum().item()
            assert cell.kl == pytest.approx(kl, abs=1e-4)
            shared = set(clean.topk(5).indices.tolist()) & set(logits.topk(5).indices.tolist())
            assert cell.overlap == pytest.approx(len(shared) / 5)


def test_mean_pooling_leaves_out_the_first_token(lens):
    prompts = lens.tokenise(["Then Mary left", "Then John and Mary left", [5]])
    expected = [lens.capture([p], lb.Site("resid_post", 1))[len(p) > 1 :].mean(0) for p in prompts]
    np.testing.assert_allclose(
        read(lens, prompts, [1], "mean")[1], torch.stack(expected), atol=1e-4
    )


@pytest.mark.browser
def test_labels_stay_text_in_the_report(open_page):
    rows = [row | {"concept": f"<b>{row['concept']}</b>"} for row in ROWS]
    page = open_page(toy("wired").run("fars", data=rows, **QUICK).to_html())
    assert "<b>c3</b>" in page.locator("#figure-1 .legend").text_content()
