"""The faults that show only with real tokenizers and weights."""

import pytest
import torch
from numpy.testing import assert_allclose
from torch.testing import assert_close
from transformer_lens import patching

import lens_binding as lb
import plain

pytestmark = pytest.mark.hub


def test_the_gpt2_head_sweep_equals_transformer_lens(gpt2):
    model = gpt2.model
    clean, corrupt = "Mary met John. John thanked", "Mary met John. Mary thanked"
    mary, john = map(model.to_single_token, (" Mary", " John"))
    with torch.no_grad():
        _, cache = model.run_with_cache(model.to_tokens(clean))
        expected = patching.get_act_patch_attn_head_out_all_pos(
            model, model.to_tokens(corrupt), cache, lambda x: x[0, -1, mary] - x[0, -1, john]
        )
    ours = gpt2.sweep(lb.Pairs([clean], [corrupt], [" Mary"], [" John"]))
    assert gpt2.provenance()["shortcuts_dropped"] == {}
    assert_allclose(ours[0], expected, atol=1e-4)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_moves_no_score(gpt2, side, monkeypatch):
    monkeypatch.setattr(gpt2.model.tokenizer, "padding_side", side)
    together = gpt2.score(["Hi", "One two three"], " there")
    assert float(together[0]) == pytest.approx(
        plain.log_prob(gpt2.model, "Hi", [" there"]), abs=1e-4
    )


def test_answers_that_share_their_first_token(gpt2):
    text, answers = "1231, 1232, 1233,", [" 1234", " 1235"]
    right, wrong = (plain.log_prob(gpt2.model, text, [answer]) for answer in answers)
    assert right - wrong > 1
    assert float(gpt2.score(text, *answers)[0]) == pytest.approx(right - wrong, abs=1e-3)


def test_a_real_chat_template(pretrained):
    lens = pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = [{"role": "user", "content": "2+2?"}]
    expected = lens.model.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert list(lens.tokenise(lens.chat("2+2?"))[0].ids) == expected["input_ids"]
    assert len(lens.provenance()["revision"]) == 40


def test_the_readout_equals_the_logits(gpt2):
    assert_close(gpt2.logits("3+4=")[0], plain.next_logits(gpt2.model, "3+4="), atol=1e-3, rtol=0)
