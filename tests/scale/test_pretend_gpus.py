"""No tensor is left on the wrong device. Each check runs in a process that may be changed."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import lens_binding as lb
import tiny
from calls import assert_same, every_call, results
from test_builtin_contract import set_up_on


@pytest.fixture(scope="module")
def apart():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *job: pool.submit(pretending, *job).result()


def pretending(check, *arguments):
    from pretend_gpu import Pretending

    with Pretending():
        check(*arguments)


def mixing():
    return torch.ones(2, device="pretend:0") + torch.ones(2)


def assert_works_as_on_the_cpu(lens, architecture, kind):
    assert not lens.provenance()["shortcuts_dropped"]
    assert_same(*(results(every_call(own, 2)) for own in (lens, tiny.lens(architecture, kind))))


def on_one(architecture, kind):
    lens = lb.attach(tiny.model(architecture, kind), device="pretend:0", progress=False)
    assert_works_as_on_the_cpu(lens, architecture, kind)


def on_two(architecture, last):
    from accelerate import dispatch_model
    from transformer_lens.model_bridge import TransformerBridge
    from transformers import AutoModelForCausalLM

    first = ("model.embed_tokens", "model.rotary_emb", "model.layers.0")
    second = ("model.layers.1", "model.layers.2", "model.norm")
    places = dict.fromkeys(first, "pretend:0") | dict.fromkeys(second, "pretend:1")
    folder = str(tiny.folder(architecture))
    network = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    spread = dispatch_model(network, places | {"lm_head": last})
    model = TransformerBridge.boot_transformers(folder, hf_model=spread)
    assert_works_as_on_the_cpu(lb.attach(model, progress=False), architecture, "bridge")


def studying(name, folder):
    lens, inputs = set_up_on("pretend:0", name, folder)
    result = lens.run(name, preset="tiny", **inputs)
    assert lb.load(result.save(folder / "result")).provenance["device"] == "pretend:0"


@pytest.mark.slow
def test_they_refuse_what_a_gpu_would(apart):
    with pytest.raises(RuntimeError, match="one device"):
        apart(mixing)


@pytest.mark.slow
def test_every_call_on_one(apart, architecture, kind):
    apart(on_one, architecture, kind)


@pytest.mark.parametrize(("name", "last"), [("llama", "pretend:1"), ("gemma2", "pretend:0")])
@pytest.mark.slow
def test_every_call_on_two(apart, name, last):
    apart(on_two, name, last)


@pytest.mark.skipif(tiny.HAS_HOOKED, reason="once is enough")
@pytest.mark.parametrize("name", lb.studies())
@pytest.mark.slow
def test_every_study(apart, name, tmp_path):
    apart(studying, name, tmp_path)
