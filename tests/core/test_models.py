"""Attaching to a model, leaving it as it was, and dropping shortcuts that it cannot take."""

import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from torch.testing import assert_close
from transformer_lens.config import TransformerBridgeConfig
from transformer_lens.model_bridge import TransformerBridge

import lens_binding as lb
import plain
import tiny

PAIRS = lb.Pairs(
    ["Then Tom met Anna and"] * 3, ["Then Sam met Anna and"] * 3, [" Tom"] * 3, [" Sam"] * 3
)


def state(model):
    modules = list(getattr(model, "original_model", model).modules()) + list(model.modules())
    return (
        [
            (m.training, len(m._forward_hooks), len(m._forward_pre_hooks), "forward" in vars(m))
            for m in modules
        ],
        [(p.requires_grad, p.detach().numpy().tobytes()) for p in model.parameters()],
        [len(point.fwd_hooks) for point in model.hook_dict.values()],
        repr(model.cfg),
        torch.is_grad_enabled(),
    )


@pytest.mark.parametrize("with_hook", [False, True])
def test_the_model_survives_a_run_that_raises(kind, with_hook):
    model, calls = tiny.model("gpt2", kind).train(), []
    next(iter(model.parameters())).requires_grad_(False)
    if with_hook:
        model.add_hook("blocks.0.hook_mlp_out", lambda x, hook: None)
    model.eval()("warm up")
    before = state(model.train())

    def metric(logits, examples):
        calls.append(1)
        if len(calls) == 2:
            raise KeyError("batch two")
        return logits[:, 0]

    with pytest.raises(KeyError, match="batch two"):
        lb.attach(model, batch_size=2).sweep(PAIRS, metric=metric)
    assert state(model) == before


def test_the_users_hooks_act_in_every_run_and_stay(kind):
    model, calls = tiny.model("gpt2", kind), []
    lens = lb.attach(model, progress=False)
    unhooked = lens.sweep(PAIRS[0])

    def by_position(x, hook):
        calls.append(1)
        return x * torch.arange(x.shape[1])[:, None]

    model.add_hook("blocks.0.hook_mlp_out", by_position, is_permanent=True)
    hooked = lens.sweep(PAIRS[0])
    assert abs(hooked - unhooked).max() > 0.01
    assert_allclose(hooked[0], plain.sweep(model, PAIRS[0], "head")[0], atol=1e-4)
    assert lens.provenance()["shortcuts"] == []
    calls.clear()
    model("Hi")
    assert calls == [1]


def test_torch_hooks_are_not_bypassed_either(kind):
    model, shapes = tiny.model("gpt2", kind), []
    model.blocks[2].register_forward_hook(lambda module, args, output: shapes.append(1))
    lb.attach(model).capture("Hi", lb.Site("resid_pre", 0))
    assert shapes == [1]


def test_a_shortcut_that_disagrees_is_dropped(kind):
    model = tiny.model("gpt2", kind)
    mlp = model.blocks[1].mlp

    def by_position(x, forward=mlp.forward):
        return forward(x) * (1 + torch.arange(x.shape[1])[:, None])

    vars(mlp)["forward"] = by_position  # wrong under padding or a shared prefix
    lens = lb.attach(model, progress=False)
    provenance = lens.provenance()
    assert "times the tolerance" in provenance["shortcuts_dropped"]["shared_prefix"]
    assert "resume" in provenance["shortcuts"]
    assert_allclose(lens.sweep(PAIRS[0])[0], plain.sweep(model, PAIRS[0], "head")[0], atol=1e-4)


def test_a_native_bridge_with_no_tokenizer_and_as_many_tokens_as_dimensions():
    sizes = {"d_model": 16, "d_head": 4, "n_heads": 4, "n_layers": 3, "n_ctx": 12, "d_vocab": 16}
    model = TransformerBridge.boot_native(TransformerBridgeConfig(**sizes, act_fn="gelu"))
    tokens, other = torch.randint(16, (2, 2, 9))
    _, cache = model.run_with_cache(tokens)
    lens, slow = lb.attach(model), lb.attach(model, shortcuts=False)
    expected = cache["blocks.1.hook_resid_post"].flatten(0, 1)
    assert_close(lens.capture(tokens, lb.Site("resid_post", 1)), expected)
    pairs = lb.Pairs(tokens, torch.cat([tokens[:, :5], other[:, 5:]], 1), [1, 2], [3, 4])
    assert_allclose(lens.sweep(pairs), slow.sweep(pairs), atol=1e-5)


def test_gated_hooks_work_once_switched_on(kind):
    model = tiny.model("gpt2", kind)
    model.set_use_attn_result(True)
    lens, logits = lb.attach(model), []
    for hook in ("result", "z"):
        logits.append(
            lens.logits("Then Tom left", under=lb.Recipe(lb.Site(hook, 1, 2), edit=lb.Zero()))
        )
    assert_close(*logits, atol=1e-4, rtol=0)
    assert model.cfg.use_attn_result


def test_half_precision(kind):
    lens = lb.attach(tiny.model("llama", kind), dtype="bfloat16", progress=False)
    assert lens.provenance()["dtype"] == "bfloat16"
    assert lens.capture("Hi", lb.Site("resid_post", 0)).dtype == torch.float32
    assert_allclose(lens.sweep(PAIRS), tiny.lens("llama", kind).sweep(PAIRS), atol=0.15)
    itself = lens.sweep(lb.Pairs(PAIRS.clean, PAIRS.clean, PAIRS.answer, PAIRS.foil))
    assert (itself == itself.baseline).all()


def test_a_folder_loads_with_a_dtype():
    lens = lb.attach(tiny.folder("neox"), dtype="float64", device="cpu")
    assert lens.provenance()["dtype"] == "float64"
    assert lens.provenance()["model_class"] == "TransformerBridge"


def test_an_encoder_is_refused(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertForMaskedLM(transformers.BertConfig(**sizes)).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(lb.LensError, match="decoder-only"):
        lb.attach(tmp_path)


def test_a_model_that_will_not_download(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(lb.LensError, match="Could not get the model 'nobody/nothing'.*HF_TOKEN"):
        lb.attach("nobody/nothing")


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("./nowhere", {}, "no config.json"),
        (torch.nn.Linear(1, 1), {}, "Cannot attach to a Linear"),
        ("any", {"dtype": "int8"}, "Unknown dtype 'int8'"),
        ("any", {"device": "abacus"}, "Cannot use the device 'abacus'"),
        ("any", {"memory_gb": 0}, "memory_gb is 0"),
    ],
)
def test_bad_attachments(model, options, message):
    with pytest.raises(lb.LensError, match=message):
        lb.attach(model, **options)
