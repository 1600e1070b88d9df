"""The published weights are not needed: these are random checkpoints of their formats."""

import os

import pytest
import torch
from torch import nn

import lens_binding as lb
import tiny
from lens_binding.cli import main
from lens_othello import Games, load_model, models

WIDTH, HEADS = 96, 8
TOKENS = torch.as_tensor(Games.random(4).tokens()[:, :59])


class MinGPT(nn.Module):
    """The oracle, with minGPT's names."""

    def __init__(self, width=WIDTH):
        super().__init__()
        self.tok_emb = nn.Embedding(61, width)
        self.pos_emb = nn.Parameter(torch.zeros(1, 59, width))
        self.blocks = nn.ModuleList(self.block(width) for _ in range(2))
        self.ln_f, self.head = nn.LayerNorm(width), nn.Linear(width, 61, bias=False)
        for weights in self.requires_grad_(False).parameters():
            weights += 0.1 * torch.randn_like(weights)

    @staticmethod
    def block(width):
        attn = nn.ModuleDict(
            {n: nn.Linear(width, width) for n in ("query", "key", "value", "proj")}
        )
        attn.register_buffer("mask", torch.ones(1, 1, 59, 59).tril())
        mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        norms = {name: nn.LayerNorm(width) for name in ("ln1", "ln2")}
        return nn.ModuleDict({"attn": attn, "mlp": mlp, **norms})

    def forward(self, tokens):
        h = self.tok_emb(tokens) + self.pos_emb
        for block in self.blocks:
            q, k, v = (
                block.attn[name](block.ln1(h)).unflatten(2, (HEADS, -1)).transpose(1, 2)
                for name in ("query", "key", "value")
            )
            z = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            h = h + block.attn.proj(z.transpose(1, 2).flatten(2))
            h = h + block.mlp(block.ln2(h))
        return self.head(self.ln_f(h))

    def folded(self):
        """As TransformerLens stores it: no norm weights, and the unembedding centred."""

        def fold(norm, layer):
            bias = layer.weight @ norm.bias + (0 if layer.bias is None else layer.bias)
            weight = (layer.weight * norm.weight).T
            return weight - weight.mean(0), bias

        unembedding, bias = fold(self.ln_f, self.head)
        state = {
            "embed.W_E": self.tok_emb.weight,
            "pos_embed.W_pos": self.pos_emb[0],
            "unembed.W_U": unembedding - unembedding.mean(1, keepdim=True),
            "unembed.b_U": bias - bias.mean(),
        }
        for layer, block in enumerate(self.blocks):
            parts = {"attn.b_O": block.attn.proj.bias, "mlp.b_out": block.mlp[2].bias}
            for letter, name in zip("QKV", ("query", "key", "value"), strict=True):
                weight, bias = fold(block.ln1, block.attn[name])
                parts[f"attn.W_{letter}"] = torch.stack(weight.chunk(HEADS, dim=1))
                parts[f"attn.b_{letter}"] = torch.stack(bias.chunk(HEADS))
            parts["attn.W_O"] = torch.stack(block.attn.proj.weight.T.chunk(HEADS))
            parts["mlp.W_in"], parts["mlp.b_in"] = fold(block.ln2, block.mlp[0])
            parts["mlp.W_out"] = block.mlp[2].weight.T
            state |= {f"blocks.{layer}.{name}": tensor for name, tensor in parts.items()}
        return state


def assert_plays_alike(model, oracle):
    found, expected = (network(TOKENS).log_softmax(-1) for network in (model, oracle))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("layout", ["state_dict", "folded"])
def test_both_formats(layout, kind, tmp_path):
    oracle = MinGPT()
    torch.save(getattr(oracle, layout)(), tmp_path / "model.ckpt")
    model = load_model(tmp_path / "model.ckpt", hooked=kind == "hooked")
    assert_plays_alike(model, oracle)
    provenance = lb.attach(model).provenance()
    assert (provenance["weight_processing"] == "norms folded") == (layout == "folded")
    assert provenance["revision"].startswith("sha256:")


@pytest.mark.skipif(not tiny.HAS_HOOKED, reason="needs HookedTransformer")
def test_what_a_hooked_transformer_saves(tmp_path):
    model = load_model(hooked=True)
    assert_plays_alike(model, load_model())
    torch.save(model.state_dict(), tmp_path / "plain.pth")
    model.process_weights_()
    torch.save(model.state_dict(), tmp_path / "processed.pth")
    for name in ("plain.pth", "processed.pth"):
        assert_plays_alike(load_model(tmp_path / name), model)


def test_the_published_name(tmp_path, monkeypatch, capsys):
    oracle, asked = MinGPT(), []
    torch.save(oracle.state_dict(), tmp_path / "final.pth")
    monkeypatch.setattr(
        models, "snapshot_download", lambda name, **_: asked.append(name) or tmp_path
    )
    assert_plays_alike(load_model("othello-gpt"), oracle)
    assert asked == ["Baidicoot/Othello-GPT-Transformer-Lens"]
    assert main(["run", "othello", "--model", "othello-gpt-championship"]) == 2
    assert "Could not get championship_model.pth" in capsys.readouterr().err


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"tok_emb.weight": Trap()}, tmp_path / "model.pth")
    with pytest.raises(lb.LensError, match="could run code"):
        load_model(tmp_path / "model.pth")
    assert not (tmp_path / "ran").exists()


def test_files_that_are_no_model(tmp_path):
    path, state = tmp_path / "model.pth", MinGPT().state_dict()
    for message, content in {
        "no state dict": {"model": state},
        "has no 'head.weight'": {k: v for k, v in state.items() if k != "head.weight"},
        "size mismatch": state | {"head.weight": torch.zeros(60, WIDTH)},
        "output bias": MinGPT(32).folded() | {"unembed.b_U": torch.randn(61)},
    }.items():
        torch.save(content, path)
        with pytest.raises(lb.LensError, match=message):
            load_model(path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(lb.LensError, match="Download it again"):
        load_model(path)
    with pytest.raises(lb.LensError, match="othello-small"):
        load_model("othelo")


def test_the_bundled_model():
    assert (models.BUNDLED / "model.safetensors").stat().st_size <= 8_000_000
    lens = lb.attach(load_model())
    assert lens.name == "othello-small"
    assert lens.provenance()["shortcuts_dropped"] == {}
