"""The Othello engine, probes and edits, each against a plain way of doing the same, in one run.

PYTHONPATH=tests python benchmarks/othello.py [games] [probes] [edits]
"""

import sys
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F

import lens_binding as lb
import plain_othello
from lens_othello import BoardEditor, Cases, Games, States, editing, load_model
from lens_othello.cases import PREDICTED, legal_squares, move_probabilities
from lens_othello.games import PLAYABLE
from lens_othello.probing import Fitter
from timing import HEADER, compare, timed

RECIPE_BATCH, RECIPE_STEPS, RECIPE_VALIDATION = 128, 400, 512


def games(_):
    def with_labels(n):
        games = Games.random(n)
        return games.boards(), games.legal_tokens()

    plain = 500 / timed(lambda: plain_othello.random_games(500))[1]
    print("| Games | Plain, games/s | Ours, games/s | Ratio |\n" + "|---" * 4 + "|")
    for n in (1000, 10_000, 100_000):
        ours = n / timed(lambda n=n: with_labels(n))[1]
        print(f"| {n} | {plain:.0f} | {ours:.0f} | {ours / plain:.0f}× |")


def paper_recipe(lens, layers):
    """AdamW on fresh games, keeping the lowest validation loss.

    The paper runs the model anew for each layer, and on until 1,000 steps bring no gain. Here the
    layers share a pass and the run is cut short, and both make it faster.
    """
    names, width = [lb.residual(layer).hook for layer in layers], lens.shape.d_model

    def losses(weights, games):
        games = games[games.played.all(1)]
        with torch.no_grad():
            tokens = torch.as_tensor(games.tokens()[:, :-1])
            _, cache = lens.model.run_with_cache(tokens, names_filter=names)
        boards = torch.as_tensor(games.boards()[:, :-1]).flatten(0, 1).long()
        logits = (cache[name].flatten(0, 1) @ w for name, w in zip(names, weights, strict=True))
        return [192 * F.cross_entropy(values.view(-1, 3, 64), boards) for values in logits]

    weights = [(torch.randn(width, 192) / width**0.5).requires_grad_() for _ in layers]
    adam = torch.optim.AdamW(weights, lr=0.01, weight_decay=0.01, betas=(0.9, 0.99))
    train, validation = (
        Games.random(RECIPE_BATCH * RECIPE_STEPS, 1),
        Games.random(RECIPE_VALIDATION, 2),
    )
    best = [(np.inf, None)] * len(weights)
    for step in range(1, RECIPE_STEPS + 1):
        adam.zero_grad()
        sum(losses(weights, train[(step - 1) * RECIPE_BATCH : step * RECIPE_BATCH])).backward()
        adam.step()
        if step % 100 == 0:
            with torch.no_grad():
                now = zip(losses(weights, validation), map(torch.clone, weights), strict=True)
            best = [min(pair, key=lambda kept: kept[0]) for pair in zip(best, now, strict=True)]
    return [lambda x, w=w: (x @ w).view(-1, 3, 64).argmax(1) for _, w in best]


def probes(lens):
    layers = range(lens.shape.n_layers)

    def ours():
        train = States.read(lens, Games.random(1500, 1), layers)
        return [Fitter(300).linear(x, train.boards).predict for x in train.activations.values()]

    test = States.read(lens, Games.random(1000, 3), layers)
    print("| Probes | Seconds | Accuracy by layer, % |\n" + "|---" * 3 + "|")
    for name, fit in {
        "Ours": ours,
        "The paper's recipe": lambda: paper_recipe(lens, layers),
    }.items():
        fitted, seconds = timed(fit)
        right = (
            p(x) == test.boards for p, x in zip(fitted, test.activations.values(), strict=True)
        )
        scores = ", ".join(f"{100 * squares.float().mean():.1f}" for squares in right)
        print(f"| {name} | {seconds:.1f} | {scores} |", flush=True)


def edits(lens):
    train = States.read(lens, Games.random(200, 1), range(lens.shape.n_layers))
    editor = BoardEditor.of(train, lambda x: editing.encoding(x, train.boards))
    cases = Cases.draw(Games.random(50, 2), 50, 2)
    steps, settings = editor.steps(cases), list(product(np.arange(1, 11) / 25, editor.tables))

    @torch.no_grad()
    def errors(case, prompt, legal, scale, first_layer):
        def add(activation, hook):
            activation[0, -1] += scale * steps[hook.layer(), case]

        hooks = [(lb.residual(layer).hook, add) for layer in editor.tables if layer >= first_layer]
        logits = lens.model.run_with_hooks(torch.tensor([prompt]), fwd_hooks=hooks)[0, -1]
        return ((move_probabilities(logits) > PREDICTED).numpy() != legal).sum()

    def loop():
        each = enumerate(zip(cases.prompts, legal_squares(cases.after)[:, PLAYABLE], strict=True))
        return [[errors(n, *case, *setting) for setting in settings] for n, case in each]

    print(HEADER)
    compare(
        f"{len(cases)} cases × {len(settings)} settings | one forward pass a setting",
        lambda: cases.errors(lens, [editor.recipes(steps, *setting) for setting in settings]),
        loop,
    )


def main():
    lens = lb.attach(load_model(), device="cpu", progress=False)
    lens.provenance()
    for name in sys.argv[1:] or ["games", "probes", "edits"]:
        {"games": games, "probes": probes, "edits": edits}[name](lens)


if __name__ == "__main__":
    main()
