import numpy as np
import pytest
import torch
from torch.testing import assert_close
from transformers import GPT2Config, GPT2LMHeadModel

import lens_binding as lb
import lens_circuits
import plain
import tiny
from lens_circuits.tasks import TASKS, ioi
from relay import name_pairs

COPIER = (1, 2)


@pytest.fixture(scope="module")
@torch.no_grad()
def copier(tmp_path_factory):
    """A nearly silent model in which one head attends evenly and copies what it sees."""
    torch.manual_seed(0)
    sizes = {"n_layer": 3, "n_head": 4, "n_embd": 64, "n_positions": 64, "initializer_range": 0.01}
    network = GPT2LMHeadModel(GPT2Config(vocab_size=len(tiny.tokenizer()), **sizes))
    network.transformer.wte.weight.normal_()
    layer, head = COPIER
    attention, part = network.transformer.h[layer].attn, slice(16 * head, 16 * head + 16)
    attention.c_attn.weight[:16, 128:][:, part] = torch.eye(16)
    attention.c_proj.weight[part, :16] = 3 * torch.eye(16)
    folder = tmp_path_factory.mktemp("copier")
    network.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return lb.attach(folder, progress=False)


def test_it_finds_a_planted_head(copier):
    result = copier.run("circuits", data=name_pairs(60), top=1)
    assert result.objects["top_heads"] == [COPIER]
    assert [claim.verdict for claim in result.claims] == ["supported"] * 4
    assert result.metrics["share_restored"] == pytest.approx(1, abs=0.1)


def test_it_finds_nothing_in_noise(lens):
    result = lens.run("circuits", data=name_pairs(80, answers_follow=False), top=3)
    assert "supported" not in [claim.verdict for claim in result.claims]


def test_heads_are_confirmed_on_other_templates(lens):
    result = lens.run("circuits", n=40, top=2, draws=2)
    templates = np.array(lens_circuits.ioi(lens, 40).group)
    found, tested = (set(templates[result.arrays[key].example]) for key in ("sweep", "clean"))
    assert len(found) == len(tested) == 15
    assert not found & tested
    assert "ioi_top10_in_circuit" not in result.metrics


@pytest.mark.parametrize("task", TASKS)
def test_each_task_runs_and_saves(kind, task, tmp_path):
    lens = tiny.lens("llama", kind)
    result = lens.run("circuits", task=task, n=4, top=2, draws=2)
    assert {claim.verdict for claim in result.claims} == {"underpowered"}
    assert (
        lb.load(result.save(tmp_path / "run")).objects["top_heads"] == result.objects["top_heads"]
    )
    assert TASKS[task](lens, 4, 0) == TASKS[task](lens, 4, 0) != TASKS[task](lens, 4, 1)


def test_the_tasks_answers_are_right(lens):
    ioi, years, repeats = (task(lens, 30, 0) for task in TASKS.values())
    for text, [answer], [foil] in zip(ioi.clean, ioi.answer, ioi.foil, strict=True):
        assert (text.count(answer), text.count(foil)) == (1, 2)
    for text, answers, foils in zip(years.clean, years.answer, years.foil, strict=True):
        assert max(foils) == text.split()[6][2:] < min(answers)
    for text, [answer] in zip(repeats.clean, repeats.answer, strict=True):
        assert " ".join(text.split()[-3:]) + answer in text


@pytest.mark.parametrize("options", [{"chat": True}, {"align": "end"}])
def test_own_pairs_with_awkward_rows(lens, options):
    corrupt = "Then Anastasia left" if "align" in options else "Then Amy left"
    rows = [
        ("Then Tom left", "Then Tom left"),
        ("Then Mary left", corrupt),
        ("Sam left", "Ben left"),
    ]
    data = [{"clean": a, "corrupt": b, "answer": "Mary", "foil": "1234"} for a, b in rows]
    result = lens.run("circuits", data=data, top=2, draws=1, **options)
    shown = result.tables["What was scored"].iloc[0]
    assert ("assistant" in shown["clean"]) == ("chat" in options)
    assert shown["foil tokens"].endswith("'1', '2', '3', '4']")


def test_the_recipes_work_as_plain_hooks(lens):
    clean, corrupt, name = "Then Tom left", "Then Sam left", "blocks.1.attn.hook_z"
    outputs, z = (
        lens_circuits.read_heads(lens, clean, [(1, 2)]),
        plain.activation(lens.model, clean, name),
    )
    donors = {lens_circuits.patch_heads: z, lens_circuits.mean_ablate_heads: z.mean(0).expand_as(z)}
    for recipe, donor in donors.items():
        hooks = lens.fwd_hooks(recipe([(1, 2)], outputs), corrupt)
        by_hand = [plain.writing(name, donor, (slice(None), 2))]
        assert_close(*(plain.next_logits(lens.model, corrupt, h) for h in (hooks, by_hand)))


@pytest.mark.hub
def test_gpt2s_ioi_heads(gpt2):
    result = gpt2.run("circuits", n=24, draws=2)
    assert result.metrics["ioi_top10_in_circuit"] >= 9
    assert result.metrics["clean_accuracy"] > 0.9


@pytest.mark.browser
def test_the_report(copier, open_page):
    page = open_page(copier.run("circuits", data=name_pairs(24), top=2).to_html())
    page.wait_for_selector("#figure-3 .colored-tokens")
    assert page.locator(".claim").count() == 4
    assert page.locator("#figure-1 .heatmaplayer image").count() == 1
    assert "1.2" in page.inner_text("#figure-2")


def test_a_model_that_cannot_do_the_task_is_no_success(lens):
    pairs = ioi(lens, 30)
    right = lens.score(pairs.clean, pairs.answer, pairs.foil).values > 0
    answer, foil = np.where(right[:, None], [pairs.foil, pairs.answer], [pairs.answer, pairs.foil])
    wrong = lb.Pairs(pairs.clean, pairs.corrupt, answer, foil)
    result = lens.run("circuits", data=wrong, top=2, draws=1)
    assert result.claims[0].verdict == "not supported"
    assert all("cannot do this task" in claim.statement for claim in result.claims[1:])
    assert "Of 30 pairs, 30 favour the foil" in result.summary
    assert sorted(result.tables["What was scored"]["where"]) == sorted(wrong.rows)


def test_a_row_with_nothing_corrupted_is_named(lens):
    pairs = lb.Pairs(["a", "b", "c", "d"], ["b", "b", "a", "c"], ["x"] * 4, ["y"] * 4)
    summary = lens.run("circuits", data=pairs, top=2, draws=1).summary
    assert "1 have one prompt as clean and corrupt: row 1." in summary


def test_heads_are_not_chosen_on_such_rows_alone(lens):
    pairs = lb.Pairs(["a", "b", "c"], ["b", "b", "a"], ["x"] * 3, ["y"] * 3)
    with pytest.raises(lb.LensError, match="Make each corrupt prompt differ"):
        lens.run("circuits", data=pairs, top=2, draws=1)
