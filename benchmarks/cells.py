"""Time the binding studies' two inner loops against the usual way to write them, in one run.

python benchmarks/cells.py [--model NAME] [--discourses 100] [--cases 12]
"""

import argparse
import itertools
from functools import partial

import numpy as np
import torch
from sklearn.cross_decomposition import PLSRegression
from sklearn.metrics import r2_score

import lens_binding as lb
from lens_cells import Attributes, Decoders, Design, Quiz, fit_steering
from lens_cells.attributes import band
from lens_cells.studies.steer import Steer
from timing import HEADER, compare


def refits(train, validation, ranks, **options):
    def score(layer, rank):
        fit = PLSRegression(rank, **options).fit(train.activations[layer].double(), train.cells)
        predicted = fit.predict(validation.activations[layer].double())
        return r2_score(validation.cells, predicted, multioutput="raw_values")

    return np.array([[score(n, k) for k in range(1, ranks + 1)] for n in train.activations])


def scan(lens, quiz, steerings):
    answers = quiz.ask(lens, enumerate(steering.recipes(quiz.cases) for steering in steerings))
    return np.stack([answers.probability(n, "relation") for n in range(len(steerings))], axis=1)


def hook_loop(lens, quiz, steerings):
    """One batched `run_with_hooks` call for each setting. Tables give prompts of one length."""
    tokens, scores = torch.tensor([prompt.ids for prompt in quiz.prompts]), []
    rows = torch.arange(len(tokens))
    for steering in steerings:
        recipes = steering.recipes(quiz.cases)
        columns = torch.tensor(lens.locate(quiz.prompts, recipes[0].at))

        def adding(vectors, columns=columns, scale=steering.scale):
            def hook(residual, hook):
                residual[rows[:, None], columns] += scale * vectors
                return residual

            return hook

        hooks = [(r.site.hook, adding(v)) for r, v in zip(recipes, steering.vectors, strict=True)]
        logits = lens.model.run_with_hooks(tokens, fwd_hooks=hooks)[:, -1]
        scores.append(logits.softmax(-1)[rows, quiz.tokens("relation")])
    return torch.stack(scores, dim=1).numpy()


def same_length(lens, count):
    cells = (2, 1)
    quiz = Quiz.of(
        lens, Design(form="table").generate(8 * count), "analogy", cells, rivals=["relation"]
    )
    lengths = [len(prompt) for prompt in quiz.prompts]
    usual = [
        d
        for d, n in zip(quiz.discourses, lengths, strict=True)
        if n == max(lengths, key=lengths.count)
    ]
    return Quiz.of(lens, usual[:count], "analogy", cells)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--discourses", type=int, default=100)
    parser.add_argument("--cases", type=int, default=12)
    options = parser.parse_args()
    lens = lb.attach(options.model, progress=False)
    print(HEADER)

    design, layers, ranks = Design(variant="interleaved"), range(0, lens.shape.n_layers, 4), 24
    train, validation = (
        Attributes.read(lens, design.generate(n, seed), layers)
        for seed, n in enumerate((options.discourses, options.discourses // 4))
    )
    # scikit-learn iterates, and by default stops a little short of the exact components.
    for name, stopping in {
        "refits": {},
        "refits to convergence": {"tol": 1e-16, "max_iter": 5000},
    }.items():
        compare(
            f"{len(layers)} layers × {ranks} ranks | scikit-learn {name}",
            lambda: Decoders.fit(train, validation, ranks).validation.values,
            partial(refits, train, validation, ranks, **stopping),
        )

    quiz, study = same_length(lens, options.cases), Steer()
    bands = [band(lens, depth, depth + study.band) for depth in study.depths]
    steerings = fit_steering(lens, quiz.cases, ["relation"], sorted(set().union(*bands)))
    settings = list(itertools.product(bands, 0.15 * np.arange(1, 9)))
    for fitted in (steering for steering in steerings if not steering.projected):
        tried = [fitted.using(*setting) for setting in settings]
        compare(
            f"Steering the {fitted.place}, {len(tried)} settings | run_with_hooks",
            partial(scan, lens, quiz, tried),
            partial(hook_loop, lens, quiz, tried),
        )


if __name__ == "__main__":
    main()
