"""The causal studies succeed on a model that is wired to bind by cells, and not on a random one."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

import lens_binding as lb
import lens_cells
import plain
import planted
from lens_cells import Attributes, Design, Discourse, Quiz
from lens_cells.quiz import Answers

SMALL = {
    "cells.steer": {
        "n_validation": 4,
        "n_test": 16,
        "depths": (0.0, 0.25, 0.5),
        "scales": (1.0, 2.0),
    },
    "cells.perturb": {"n_test": 40, "depth": (0.0, 0.25), "strengths": ()},
    "cells.heads": {"n_fit": 4, "n_test": 16, "top": 2},
    "cells.landscape": {"depth": (0.0, 0.25), "resolution": 1},
}


def run(lens, study, **changes):
    return lens.run(study, **{"n_fit": 40} | SMALL[study] | changes)


@pytest.fixture
def wired():
    return planted.wired_lens()


@pytest.mark.parametrize("from_relation", [1, 3])
def test_steering_works_at_every_place(wired, from_relation, tmp_path):
    result = run(wired, "cells.steer", from_relation=from_relation)
    verdicts = {
        claim.statement.removeprefix("Steering the "): claim.verdict for claim in result.claims
    }
    assert [v for text, v in verdicts.items() if "subspace" not in text][:7] == ["supported"] * 7
    assert [v for text, v in verdicts.items() if "overtakes" in text] == ["supported"] * 2
    assert result.claims[0].value == 1
    means = result.arrays["scores"].mean("case")
    whole = [name for name in means.steering.values if "subspace" not in name]
    assert means.sel(measure="expected is top", steering=whole).min() == 1
    # The query's cells are wired into other dimensions than the attributes'.
    assert result.metrics["relation_at_query_token_in_subspace"] < 0.01

    steering = lb.load(result.save(tmp_path / "run")).objects["relation at the query token"]
    case = lens_cells.Case(Design(form="table").generate(1, seed=9)[0], (2, from_relation))
    hooks = wired.fwd_hooks(steering.recipes([case]), case.prompt)
    said = wired.decode([int(plain.next_logits(wired.model, case.prompt, hooks).argmax())])
    assert f" {said}" == case.spelled((2, from_relation + 1))


def test_perturbation_hurts_only_in_the_cell_subspace(wired):
    result = run(wired, "cells.perturb")
    assert [claim.verdict for claim in result.claims] == ["supported"] * 2


def test_the_wired_heads_rank_first(wired):
    result = run(wired, "cells.heads")
    assert set(result.objects["top_heads"]) == planted.READERS
    assert [claim.verdict for claim in result.claims] == ["supported"] * 3
    assert result.metrics["knocked_out_accuracy"] < 0.2


def test_the_landscape_favours_each_attributes_own_cell(wired):
    result = run(wired, "cells.landscape")
    assert [claim.verdict for claim in result.claims] == ["supported"] * 2
    assert result.arrays["landscape"].shape == (24, 5, 6)


@pytest.mark.parametrize("study", SMALL)
def test_a_model_that_cannot_do_the_task_is_told_so(kind, study, tmp_path):
    result = run(planted.random_lens(kind), study, n_fit=8)
    assert {claim.verdict for claim in result.claims} == {"not supported"}
    assert all("cannot do this task" in claim.statement for claim in result.claims[1:])
    assert result.summary.startswith("Clean accuracy is 0%")
    assert "--entities 2 --relations 2" in result.summary
    assert lb.load(result.save(tmp_path / "run")).claims == result.claims


@pytest.mark.parametrize("study", SMALL)
@pytest.mark.parametrize("query", ["direct", "analogy"])
def test_the_smaller_grid_on_offer_runs(study, query):
    result = run(
        planted.random_lens(), study, n_fit=4, form="story", entities=2, relations=2, query=query
    )
    assert np.isfinite(list(result.metrics.values())).all()


@pytest.mark.parametrize("study", SMALL)
def test_own_discourses_set_the_grid_and_the_sizes_still_hold(study):
    own = Design(entities=4, relations=2, variant="shuffled").generate(200)
    result = run(planted.random_lens(), study, n_fit=8, data=own)
    assert result.claims[0].n == SMALL[study].get("n_test", 2 * 8)
    assert "variant" not in result.params
    assert "--entities" not in result.summary


def test_a_model_that_ignores_the_entity_does_not_do_the_task():
    quiz = Quiz.of(planted.random_lens(), Design().generate(400), "analogy", (2, 1))
    runs = np.zeros((400, 1, 13))
    runs[::2, 0, 4] = runs[1::2, 0, 8] = runs[..., -1] = 1  # cell (2, 1) or (3, 1), by turns
    [able], _ = Answers(quiz, {None: runs}).judge([], seed=0)
    assert able.value == able.controls["a wrong entity's attribute"] == 0.5
    assert able.verdict != "supported"


def test_a_forced_choice_is_among_the_attributes_alone():
    lens, discourses = planted.random_lens(), Design().generate(1) + Design(entities=2).generate(1)
    quiz = replace(Quiz.of(lens, discourses, "direct"), forced_choice=True)
    rows = zip(lens.logits(quiz.prompts), quiz.first_tokens, quiz.slots(), strict=True)
    expected = [logits[tokens].softmax(0)[slot] for logits, tokens, slot in rows]
    np.testing.assert_allclose(quiz.ask(lens).probability(), expected, rtol=1e-4)


def test_an_entitys_rival_is_never_the_example():
    quiz = Quiz.of(planted.random_lens(), Design().generate(12), "analogy", rivals=["entity"])
    assert sorted(case.cell for case in quiz.cases) == sorted([(2, r) for r in (1, 2, 3, 4)] * 3)


def test_projected_steering_keeps_only_part_of_the_change():
    lens = planted.random_lens()
    cases = Quiz.of(lens, Design().generate(8), "analogy", (2, 1)).cases
    inside, whole = (
        s.vectors for s in lens_cells.fit_steering(lens, cases, ["entity"], [1], 2)[:2]
    )
    assert 0 < inside.norm() < 0.99 * whole.norm()
    assert abs((inside * (whole - inside)).sum()) < 1e-4 * whole.norm() ** 2


def test_the_recipes_work_as_plain_hooks(kind):
    lens, discourses = planted.random_lens(kind), Design().generate(8)
    read, first = Attributes.read(lens, discourses, [1]), discourses[0]
    [subspace], [tokens] = read.subspaces(lens, [1], 3), lens.locate(first.prompt, first.at())

    def amplify(h, hook):
        h = h.clone()
        h[0, tokens] += 9 * h[0, tokens] @ subspace.basis @ subspace.basis.T
        return h

    hooks = lens.fwd_hooks(lens_cells.perturb_cells([subspace], [first], 9), first.prompt)
    ours, by_hand = (
        plain.next_logits(lens.model, first.prompt, h)
        for h in (hooks, [(subspace.site.hook, amplify)])
    )
    torch.testing.assert_close(ours, by_hand)

    plane = lens_cells.Plane.fit(lens, read, 1)
    hooks = lens.fwd_hooks(plane.move_to((1, 2.5), first.at()), first.prompt)
    with lens.model.hooks(fwd_hooks=hooks):
        moved = plain.activation(lens.model, first.prompt, "blocks.2.hook_resid_pre")[tokens]
    fit = Ridge(1e-3).fit(read.cells, read.activations[1])
    np.testing.assert_allclose((moved.numpy() - fit.predict([[1, 2.5]])) @ fit.coef_, 0, atol=1e-5)


def test_attributes_that_begin_alike_are_never_asked_for():
    facts = [("Tom", "a", "Mary Anna"), ("Tom", "b", "Mary Sam"), ("Tom", "c", "lamp")]
    discourse = Discourse.of("Tom: Mary Anna, Mary Sam, lamp.", facts)
    lens = planted.random_lens()
    assert {case.cell for case in Quiz.of(lens, [discourse] * 9, "direct").cases} == {(1, 3)}
    with pytest.raises(lb.LensError, match="No discourse"):
        Quiz.of(lens, [discourse], "analogy")


@pytest.mark.parametrize(
    ("study", "params", "message"),
    [
        ("cells", {"entities": 1}, "entities is 1"),
        ("cells", {"entities": 20, "n": 6}, "past the model's context"),
        ("cells", {"data": Design().generate(2)}, "3 independent units"),
        ("cells", {"data": Design(entities=1).generate(9)}, "same entity index"),
        ("cells.steer", {"from_relation": 4}, "from_relation below 4"),
        ("cells.perturb", {"depth": (10.0, 19.0)}, "0 to 1"),
        ("cells.transfer", {"data": Design().generate(9)}, "`condition` column"),
        ("cells.perturb", {"depth": (0.6, 0.3)}, "in order"),
        ("cells", {"data": Design().generate(9), "filler": 3}, "`filler` shapes generated"),
        ("cells.natural", {}, "--data"),
    ],
)
def test_bad_parameters(study, params, message):
    with pytest.raises(lb.LensError, match=message):
        planted.random_lens().run(study, **params)


@pytest.mark.browser
@pytest.mark.parametrize("study", SMALL)
@pytest.mark.slow
def test_the_reports(wired, study, open_page):
    result = run(wired, study, n_fit=8)
    assert open_page(result.to_html()).locator(".figure:has(svg, canvas)").count() == len(
        result.figures
    )


@pytest.mark.slow
def test_the_trace_finds_the_head_that_looks_cells_up(wired):
    result = wired.run("cells.trace", depth=0.5, top=1, n_fit=60, n_test=80, draws=4)
    assert result.objects["readers"] == ["3.2 k"]
    assert result.claims[2].verdict == "supported"
    assert planted.random_lens().run("cells.trace").claims[2].verdict == "not supported"
