"""Running out of memory, half precision and device maps, with no GPU."""

import contextlib
import gc
from unittest.mock import patch

import pytest
import torch
from transformer_lens.model_bridge import TransformerBridge

import lens_binding as lb
import tiny
from calls import assert_roughly_same, assert_same, every_call, results


@pytest.fixture(autouse=True)
def _no_slow_collections(monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: 0)


def holding_only(lens, rows):
    """A stand-in for a small GPU. A hook would switch the shortcuts off."""
    block = type(lens.model.blocks[0])
    forward, failures = block.forward, []

    def limited(self, residual, *args, **kwargs):
        if len(residual) > rows and self is lens.model.blocks[1]:
            failures.append(len(residual))
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return forward(self, residual, *args, **kwargs)

    return patch.object(block, "forward", limited), failures


@pytest.mark.slow
def test_batches_shrink_until_they_fit(lens):
    calls = every_call(lens)
    expected = results(calls)
    limit, failures = holding_only(lens, 2)
    with limit:
        assert_same(results(calls), expected)
    assert len(failures) > len(calls)


def test_when_one_prompt_does_not_fit(lens):
    lens.provenance()
    with holding_only(lens, 0)[0], pytest.raises(lb.LensError, match="Even one prompt"):
        lens.logits(["Then Tom left", "Then Amy left"])


def test_running_out_while_the_shortcuts_are_checked_costs_none_of_them(lens):
    fresh = lb.attach(lens.model, progress=False)
    with holding_only(fresh, 2)[0], contextlib.suppress(torch.OutOfMemoryError):
        fresh.provenance()
    assert not fresh.provenance()["shortcuts_dropped"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.slow
def test_half_precision_gives_full_precision_numbers(architecture, kind, dtype):
    lens = lb.attach(tiny.model(architecture, kind), dtype=dtype, progress=False)
    assert_roughly_same(*(results(every_call(x, 2)) for x in (lens, tiny.lens(architecture, kind))))


@pytest.mark.skipif(tiny.HAS_HOOKED, reason="TransformerLens 3 offloads nothing")
@pytest.mark.slow
def test_a_model_that_is_partly_on_disk(tmp_path):
    places = {"model.layers.1": "disk", "model.layers.2": "disk", "lm_head": "disk"}
    rest = ("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm")
    model = TransformerBridge.boot_transformers(
        str(tiny.folder("llama")),
        device_map=places | dict.fromkeys(rest, "cpu"),
        offload_folder=str(tmp_path),
    )
    lens = lb.attach(model, progress=False)
    assert_same(*(results(every_call(own)) for own in (lens, tiny.lens("llama", "bridge"))))
    assert not lens.provenance()["shortcuts_dropped"]
    with pytest.raises(lb.LensError, match="offloaded"), lens.untrained():
        pass


def test_a_device_map_is_passed_on():
    boot = TransformerBridge.boot_transformers
    with patch.object(TransformerBridge, "boot_transformers", wraps=boot) as booting:
        lens = lb.attach(tiny.folder("llama"), device_map="auto", progress=False)
    assert booting.call_args.kwargs["device_map"] == "auto"
    expected = tiny.lens("llama", "bridge").logits("Then Tom left")
    torch.testing.assert_close(lens.logits("Then Tom left"), expected, atol=1e-3, rtol=1e-3)
    with pytest.raises(lb.LensError, match="needs a hub name or a folder"):
        lb.attach(lens.model, device_map="auto")
