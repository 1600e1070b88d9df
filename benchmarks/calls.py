"""Every engine call, on a small input and on ten times as much, against a peer.

python benchmarks/calls.py [--model NAME] [--call capture] [--dtype bfloat16] [--scale 4]
"""

import argparse
from contextlib import suppress
from functools import partial

import numpy as np
import torch

import lens_binding as lb
from circuits import our_edges, our_paths, peer_edges, peer_paths
from measuring import apart, flops, header, multiply_rates, row, watched
from shaped import SHAPES, attached, default_device
from sweeps import HEADS, make_pairs, with_transformer_lens
from timing import ratio, within

MODELS = ["distilbert/distilgpt2", "EleutherAI/pythia-70m"]  # nothing was tuned to these
PEER_BATCH, NEW_TOKENS, PLAIN = 32, 16, "no shortcuts"


def ragged(lens, n):
    """Mostly short and a few long, as texts are: 8 to 128 tokens."""
    rng = np.random.default_rng(0)
    lengths = rng.permutation(np.geomspace(8, 128, n).astype(int))
    return [rng.integers(lens.shape.d_vocab, size=length).tolist() for length in lengths]


def padded(lens, prompts):
    for start in range(0, len(prompts), PEER_BATCH):
        rows = [torch.tensor(ids) for ids in prompts[start : start + PEER_BATCH]]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, True, -1, "left").to(lens.device)
        yield tokens.clamp(min=0), (tokens >= 0).long()


def middle(lens):
    return lb.residual(lens.shape.n_layers // 2)


def capture(lens, n):
    return lens.capture(ragged(lens, n), middle(lens), lb.Last())


def stream(lens, n):
    return sum(x.sum(0) for _, x in lens.stream(ragged(lens, n), middle(lens)))


@torch.no_grad()
def run_with_cache(lens, n):
    site = middle(lens)
    for tokens, mask in padded(lens, ragged(lens, n)):
        _, cache = lens.model.run_with_cache(
            tokens, attention_mask=mask, names_filter=site.hook, stop_at_layer=site.layer + 1
        )
        cache[site.hook][:, -1].cpu()


@torch.no_grad()
def forward(lens, n):
    for tokens, mask in padded(lens, ragged(lens, n)):
        lens.model.original_model(tokens, attention_mask=mask, logits_to_keep=1).logits.cpu()


def steps(lens):
    return torch.randn(12, lens.shape.d_model, generator=torch.Generator().manual_seed(0))


def steering(lens, step):
    return lb.Recipe(middle(lens), lb.Last(), lb.Add(step))


def scan(lens, n):
    return lens.scan(ragged(lens, n), [steering(lens, step) for step in steps(lens)], 100)


@torch.no_grad()
def run_with_hooks(lens, n):
    def add(step, residual, hook):
        residual[:, -1] += step.to(residual)

    for tokens, mask in padded(lens, ragged(lens, n)):
        for step in steps(lens):
            with lens.model.hooks([(middle(lens).hook, partial(add, step))]):
                found = lens.model.original_model(tokens, attention_mask=mask, logits_to_keep=1)
            found.logits.log_softmax(-1)[..., 100].cpu()


def generate(lens, n):
    return lens.generate(ragged(lens, n), max_new_tokens=NEW_TOKENS)


@torch.no_grad()
def peer_generate(lens, n):
    for tokens, mask in padded(lens, ragged(lens, n)):
        lens.model.original_model.generate(
            tokens, attention_mask=mask, pad_token_id=0, do_sample=False, max_new_tokens=NEW_TOKENS
        ).cpu()


@torch.no_grad()
def peer_unembed(lens, n):
    x = torch.ones(1, n, lens.shape.d_model).to(lens.model.W_E)
    return lens.model.unembed(lens.model.ln_final(x)).cpu()


def gradient(lens, n):
    step = steps(lens)[0].requires_grad_()
    for start in range(0, n, 16):
        prompts = ragged(lens, n)[start : start + 16]
        lens.differentiable_score(prompts, 100, under=steering(lens, step)).sum().backward()


def subspace(lens):
    return lb.Subspace(steps(lens).T, middle(lens))


def match_norms(lens, n):
    real = subspace(lens)
    return lens.match_norms(ragged(lens, n), real.ablate(), [real.random().ablate()])


def on_pairs(work):
    return lambda lens, n: work(lens, make_pairs(lens, n, "late"))


def circuits(lens, pairs):
    edges = lens.graph().edges
    return lens.graph().score(pairs, [edges.cumsum("sender") > cut for cut in range(0, 40, 5)])


patching = torch.no_grad(on_pairs(lambda lens, p: with_transformer_lens(lens.model, p, HEADS)))

# Each has its small size, our call, and a peer. Where there is none, it is the lens made plain.
CALLS = {
    "capture": (16, capture, "`run_with_cache`", run_with_cache),
    "stream": (16, stream, "`run_with_cache`", run_with_cache),
    "logits": (16, lambda lens, n: lens.logits(ragged(lens, n)), "Hugging Face", forward),
    "score": (16, lambda lens, n: lens.score(ragged(lens, n), 100), "Hugging Face", forward),
    "scan": (4, scan, "hook loop", run_with_hooks),
    "generate": (16, generate, "Hugging Face", peer_generate),
    "unembed": (
        256,
        lambda lens, n: lens.unembed(torch.ones(n, lens.shape.d_model)),
        "the model's modules",
        peer_unembed,
    ),
    "differentiable_score": (8, gradient, PLAIN, None),
    "match_norms": (16, match_norms, PLAIN, None),
    "sweep": (2, on_pairs(lambda lens, p: lens.sweep(p)), "TransformerLens", patching),
    "sweep, screened": (
        2,
        on_pairs(lambda lens, p: lens.sweep(p, screen=8)),
        "TransformerLens",
        patching,
    ),
    "direct_effects": (
        16,
        on_pairs(lambda lens, p: lens.graph().direct_effects(p.clean, p.answer, p.foil)),
        PLAIN,
        None,
    ),
    "patch_paths": (
        2,
        on_pairs(our_paths),
        "TransformerLens",
        on_pairs(lambda lens, p: peer_paths(lens.model, p)),
    ),
    "attribute": (
        2,
        on_pairs(our_edges),
        "TransformerLens",
        on_pairs(lambda lens, p: peer_edges(lens.model, p)),
    ),
    "graph.score": (4, on_pairs(circuits), PLAIN, None),
    "tune": (
        8,
        on_pairs(lambda lens, p: lens.graph().tune(p, 1.0 * lens.graph().edges, [100])),
        PLAIN,
        None,
    ),
    "trace": (8, on_pairs(lambda lens, p: lens.trace(subspace(lens), p)), PLAIN, None),
}


def measure(model, name, options):
    """At each size: our seconds, peak bytes and share of each rate, and the peer's seconds."""
    lens = attached(model, options.dtype)
    small, ours, peer_name, peer = CALLS[name]
    sizes = options.scale * small, 10 * options.scale * small
    lens.graph()  # checks the model, which is done once
    found = []
    for work in (partial(ours, lens, n) for n in sizes):
        count = flops(work)
        seconds, peak = min(watched(work) for _ in range(2))
        found.append((seconds, peak, count / seconds))
    rates = multiply_rates(default_device(), getattr(torch, options.dtype))
    found = [(s, peak, rate / max(rates), rate / rates[0]) for s, peak, rate in found]

    def time_peer(work):
        within(1, partial(work, 1))  # to warm up
        return [within(options.patience, partial(work, n)) for n in sizes]

    if peer:
        # TransformerLens cannot do everything on every model.
        with suppress(NotImplementedError, ValueError, torch.OutOfMemoryError):
            return sizes, found, peer_name, time_peer(partial(peer, lens))
    plain = lb.attach(lens.model, shortcuts=False, progress=False)
    return sizes, found, PLAIN, time_peer(partial(ours, plain))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", help=f"or one of {', '.join(SHAPES)}")
    parser.add_argument("--call", choices=CALLS, action="append")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--scale", type=int, default=1, help="of every input, to fill a GPU")
    parser.add_argument("--patience", type=float, default=120, help="seconds, for a peer")
    options = parser.parse_args(arguments)
    rates = multiply_rates(default_device(), getattr(torch, options.dtype))
    print(f"GFLOP/s: {max(rates) / 1e9:.0f} at best, {rates[0] / 1e9:.0f} by torch.matmul")
    shares = "Share of best rate", "Of torch's"
    for model in options.model or MODELS:
        header(model, "Size", "Seconds", "Growth", "Peer", "Ratio", "Peak, GB", *shares)
        for name in options.call or CALLS:
            sizes, found, peer, slow = apart(measure, model, name, options)
            seconds, peaks, *of_rates = np.array(found).T
            row(
                f"`{name}`",
                "{} / {}".format(*sizes),
                "{:.2f} / {:.2f}".format(*seconds),
                f"{seconds[1] / seconds[0]:.1f}×",
                peer,
                " / ".join(map(partial(ratio, limit=options.patience), slow, seconds)),
                "{:.1f} / {:.1f}".format(*peaks / 1e9),
                *("{:.0%} / {:.0%}".format(*share) for share in of_rates),
            )


if __name__ == "__main__":
    main()
