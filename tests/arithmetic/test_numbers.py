"""The studies of how numbers are held, on a random model with and without planted structure."""

import functools
import re

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import lens_binding as lb
import tiny
from lens_arithmetic import helix
from lens_arithmetic.forcing import Forced, last_layer, top_tokens
from lens_arithmetic.studies.chunks import PERIODS
from lens_arithmetic.studies.limits import edit_distance


def verdicts(result):
    return [claim.verdict for claim in result.claims]


@functools.cache
def numbers_lens(wound=False):
    """Every run of up to three digits is a token. If wound, 10 to 99 lie on a helix."""
    runs = dict.fromkeys(f"{n:0{width}}" for width in (1, 2, 3) for n in range(1000))
    vocabulary = {word: n for n, word in enumerate(["<s>", "?", *"+-=,:.", *runs])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(
        tokenizers.Regex(r"\d{1,3}|\p{L}+|\S"), "removed", invert=True
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="<s>"
    )
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 48, "n_positions": 64}
    network = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=len(vocabulary), **sizes)
    )
    if wound:
        terms = torch.tensor(helix.helix(np.arange(10, 100), (2, 5, 10, 100))).float()
        network.transformer.wte.weight.data[[vocabulary[str(n)] for n in range(10, 100)], :9] += (
            terms
        )
    for part in (network, tokenizer):
        part.save_pretrained(tiny.SCRATCH / f"numbers{wound}")
    return lb.attach(tiny.SCRATCH / f"numbers{wound}", device="cpu", progress=False)


@pytest.mark.browser
@pytest.mark.slow
def test_a_planted_helix_is_fitted_and_drawn(open_page):
    result = numbers_lens(True).run("arithmetic.helix")
    assert verdicts(result)[0] == "supported" and result.metrics["helix_r2"] > 0.9
    fourier = result.arrays["fourier_r2"].sel(layer=0)
    assert fourier.sel(period=[2, 5, 10]).min() > 0.95 > 0.2 > fourier.sel(period=[3, 7]).max()
    assert open_page(result.to_html()).locator("#figure-1 .slider-container").count() == 1


def test_a_random_model_has_no_helix():
    result = numbers_lens().run("arithmetic.helix")
    assert result.metrics["helix_r2"] < 0.05
    assert "supported" not in verdicts(result)[1:]


def test_chunks_are_read_only_where_they_are_planted(monkeypatch):
    lens, sizes = numbers_lens(), {"chunks": (2,), "n": 60}
    blank = lens.run("arithmetic.chunks", **sizes)
    assert verdicts(blank) == ["not supported"] and "Teacher-forced" in blank.summary
    capture = lens.capture

    def planting(prompts, reads):
        before, steps = capture(prompts, reads)
        chunks = np.array([re.findall(r"\d+", prompt.text)[-2:] for prompt in prompts], int)
        for chunk in range(2):
            place = before[chunk::2, 10 * chunk :][:, :10]
            place += torch.tensor(helix.circles(chunks[:, chunk], PERIODS))
        return before, steps

    monkeypatch.setattr(lens, "capture", planting)
    planted = lens.run("arithmetic.chunks", **sizes)
    [table] = planted.tables.values()
    assert verdicts(planted) == ["supported"] and table.angle[0] > 45


def test_forcing_agrees_with_greedy_decoding():
    lens, questions = numbers_lens(), ["12 + 7 =", "5 - 3 ="]
    own = lens.generate(questions[0], max_new_tokens=3)[0]
    forced = Forced.of(lens, questions, [own, " 999 998"])
    steps = lens.capture(forced.prompts, last_layer(lens), forced.predicting)
    assert forced.exact(top_tokens(lens, steps) == forced.tokens).tolist() == [True, False]


def test_limits_grade_a_known_answerer(monkeypatch):
    def answer(prompts, max_new_tokens):
        """It subtracts right but for the third digit, and sticks when a count would carry."""
        for prompt in prompts:
            a, b = map(int, re.findall(r"\d+", prompt)[-2:])
            counted = b if b % 10 == 9 else b + 1
            yield f" {counted}," if prompt.endswith(",") else f" {str(a - b)[:2]}\n"

    lens = numbers_lens()
    assert verdicts(lens.run("arithmetic.limits", digits=(2,), n=12)) == ["not supported"]
    monkeypatch.setattr(lens, "generate", answer)
    result = lens.run("arithmetic.limits", digits=(2, 4), n=12)
    assert result.tables["Subtraction"].to_numpy().tolist() == [[1, 1, 0], [0, 0.5, 2]]
    assert verdicts(result) == ["supported"] and result.metrics["stuck_copy_rate"] == 1
    assert edit_distance("kitten", "sitting") == 3


def test_a_write_works_and_only_it_disturbs():
    result = numbers_lens().run("arithmetic.write", n=30, depth=0.5)
    [table] = result.tables.values()
    assert verdicts(result)[0] == "supported" != verdicts(result)[1]
    disturbance = table["KL among the other tokens"]
    assert disturbance["residual write"] > 1e-3 > abs(disturbance["logit bias"])


def test_a_planted_helix_is_traced_to_the_embedding():
    result = numbers_lens(True).run("arithmetic.trace")
    inside = result.objects["subspace"].project(torch.eye(48)[:9]).square().sum()
    assert inside == pytest.approx(8, abs=0.2)
    assert result.arrays["writes"].loc[:, "fitted", "embed"].mean() > 0.95
    assert verdicts(result)[::2] == ["not supported"] * 2  # nothing in this model adds
