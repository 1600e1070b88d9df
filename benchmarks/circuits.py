"""Time edge attribution, path patching and the screened sweep against TransformerLens, in one run.

python benchmarks/circuits.py [--model NAME] [--pairs 16]
"""

import argparse
from functools import partial

import numpy as np
import torch
from transformer_lens import patching
from transformer_lens.tools.analysis.attribution_patching import (
    EdgeAttributionConfig,
    attribution_patch,
)

import lens_binding as lb
from sweeps import HEADS, make_pairs, tokens_and_metric, with_transformer_lens
from timing import HEADER, compare

SENDERS = [(0, 1)]  # which reaches every later layer
SCREEN, LEADERS = 16, 10


def peer_edges(model, pairs):
    """It takes one metric for a whole batch, so pairs with other answers go one at a time."""
    total = 0
    for index in range(len(pairs)):
        clean, corrupt, metric = tokens_and_metric(model, pairs[index])
        found = attribution_patch(model, clean, corrupt, metric, EdgeAttributionConfig("edge"))
        total += np.fromiter(found.edge_scores.values(), float)
    return np.sort(total / len(pairs))


def our_edges(lens, pairs):
    scores = lens.graph().attribute(pairs, steps=1, by_position=True).values
    return np.sort(scores[~np.isnan(scores)])


@torch.no_grad()
def peer_paths(model, pairs):
    clean, corrupt, metric = tokens_and_metric(model, pairs)
    caches = [
        model.run_with_cache(side, names_filter=lambda name: name.endswith("hook_z"))[1]
        for side in (clean, corrupt)
    ]
    patch = partial(
        patching.get_act_patch_direct_path, model, corrupt, *caches, metric, verbose=False
    )
    return np.concatenate([patch(*head)[head[0] + 1 :].flatten() for head in SENDERS])


def our_paths(lens, pairs):
    graph = lens.graph()
    queries = [name for name in graph.edges.receiver.values.tolist() if name.endswith("q")]
    scores = graph.patch_paths(pairs, queries, map(lb.head_name, SENDERS)).values.mean(0)
    return scores[~np.isnan(scores)]


def leaders(scores, baseline):
    """The strongest heads' indices and scores, in order."""
    scores = np.asarray(scores).flatten()
    order = np.argsort(-abs(scores - baseline))[:LEADERS]
    return order, scores[order]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--pairs", type=int, default=16)
    parser.add_argument("--case", choices=["edges", "paths", "screen"], action="append")
    options = parser.parse_args()

    lens = lb.attach(options.model, progress=False)
    pairs, model = make_pairs(lens, options.pairs, "late"), lens.model
    baseline = float(lens.score(pairs.corrupt, pairs.answer, pairs.foil).mean())
    cases = {
        "edges": (partial(our_edges, lens, pairs), partial(peer_edges, model, pairs)),
        "paths": (partial(our_paths, lens, pairs), partial(peer_paths, model, pairs)),
        "screen": (
            lambda: leaders(lens.sweep(pairs, screen=SCREEN).mean("example"), baseline),
            torch.no_grad(lambda: leaders(with_transformer_lens(model, pairs, HEADS), baseline)),
        ),
    }
    print(HEADER)
    for case in options.case or cases:
        compare(f"{case} | TransformerLens", *cases[case])


if __name__ == "__main__":
    main()
