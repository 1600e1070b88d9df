"""On a real GPU, against the CPU. All are skipped without one."""

import numpy as np
import pytest
import torch

import lens_binding as lb
import tiny
from calls import assert_roughly_same, assert_same, every_call, results
from lens_binding.contract import BATCHING_TOLERANCE, _difference
from test_builtin_contract import set_up_on

GPU = torch.accelerator.current_accelerator(check_available=True)
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(GPU is None, reason="needs CUDA or MPS")]
# Their tiny fits have so few rows or steps that on a CPU, too, rounding moves a claim by up to 0.1.
SENSITIVE = {"cells", "othello", "othello.geometry", "othello.ranks", "othello.trace"}


def test_every_call(architecture, kind, tmp_path, monkeypatch):
    monkeypatch.delenv("LENS_BINDING_STORE_GB")
    lens = lb.attach(tiny.model(architecture, kind), device=GPU, store=tmp_path)
    assert not lens.provenance()["shortcuts_dropped"]
    expected = results(every_call(tiny.lens(architecture, kind)))
    assert_same(results(every_call(lens)), expected)
    assert list(tmp_path.glob("*/*.safetensors"))
    assert_same(results(every_call(lens)), expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision(architecture, kind, dtype):
    lens = lb.attach(tiny.model(architecture, kind), device=GPU, dtype=dtype, progress=False)
    assert_roughly_same(*(results(every_call(x, 2)) for x in (lens, tiny.lens(architecture, kind))))


@pytest.mark.parametrize("name", lb.studies())
def test_every_study(name, tmp_path):
    on_cpu, cpu_inputs = set_up_on("cpu", name, tmp_path / "cpu")
    lens, inputs = set_up_on(GPU, name, tmp_path / "gpu")
    expected = on_cpu.run(name, preset="tiny", **cpu_inputs)
    found, again = (lens.run(name, preset="tiny", **inputs) for _ in range(2))
    assert _difference(found, again, 1e-6) is None
    if name in SENSITIVE:
        values = ([claim.value for claim in result.claims] for result in (found, expected))
        np.testing.assert_allclose(*values, atol=0.15, rtol=0.05)
    else:
        assert _difference(found, expected, BATCHING_TOLERANCE) is None


@pytest.mark.skipif(not torch.cuda.is_available(), reason="only CUDA's memory can be capped")
def test_batches_shrink_when_the_memory_really_runs_out():
    lens = lb.attach(tiny.model("llama"), device="cuda", progress=False)
    prompts = np.random.default_rng(0).integers(100, size=(500, 60)).tolist()
    expected = lens.logits(prompts)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 24 * 2**20
    failures = torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        found = lens.logits(prompts)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failures
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def spread(second):
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.layers.0"), 0)
    places |= dict.fromkeys(("model.layers.1", "model.layers.2", "model.norm", "lm_head"), second)
    return lb.attach(tiny.folder("llama"), device_map=places, progress=False)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_model_that_is_spread():
    assert_same(*(results(every_call(own)) for own in (spread(1), tiny.lens("llama", "bridge"))))


@pytest.mark.skipif(not torch.cuda.is_available() or tiny.HAS_HOOKED, reason="needs CUDA and 4.x")
def test_a_model_that_spills_to_the_cpu_is_refused():
    with pytest.raises(lb.LensError, match="must all fit on the GPUs"):
        spread("cpu")
