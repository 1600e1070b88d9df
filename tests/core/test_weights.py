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


def test_unembedding_the_last_layer_gives_the_logits(each_lens):
    residuals = each_lens.capture(PROMPT, lb.Site("resid_post", tiny.LAYERS - 1))
    expected = each_lens.model(torch.tensor(PROMPT))[0]
    torch.testing.assert_close(each_lens.unembed(residuals), expected, atol=1e-4, rtol=0)
