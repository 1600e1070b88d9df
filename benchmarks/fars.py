"""RSA's permutation test and the patching grid, against plain loops in the same run.

python benchmarks/fars.py [--model NAME]
"""

import argparse

import numpy as np
import scipy.stats
import torch

import lens_binding as lb
from lens_fars import Texts, generate, patching
from lens_fars.reading import spaced_layers
from lens_fars.subspaces import finders
from lens_fars.targets import NO_EDIT, Targets
from timing import HEADER, compare

DRAWS, TOP = 10_000, 10


def rsa(texts):
    random = np.random.default_rng(0)
    distances = lb.cosine_distances(random.normal(size=(len(texts), 768)))
    pairs = np.triu_indices(len(texts), 1)
    target = (texts.concepts[:, None] != texts.concepts)[pairs]

    def loop():
        draws = np.random.default_rng(0).random((DRAWS, len(texts)))  # the orders that ours draws
        shuffled = (distances[np.ix_(order, order)][pairs] for order in draws.argsort(1))
        return [scipy.stats.spearmanr(values, target).statistic for values in shuffled]

    label = f"RSA, {len(texts)} texts, {DRAWS:,} permutations | `spearmanr` loop"
    compare(label, lambda: lb.rsa_test(distances, texts.concepts, draws=DRAWS).null, loop)


def grid(lens, texts):
    targets = Targets.read(lens, texts, texts.prompts(lens), spaced_layers(lens, 2))
    n_forms, labels = len(texts.form_names), targets.labels
    sources = (labels.forms + np.arange(1, n_forms)[:, None]) % n_forms
    donors = np.stack([labels.find(labels.concepts, forms, labels.instances) for forms in sources])
    steps = {n: patching.patches(targets, n, donors, finders(2)) for n in targets.activations}
    steps = {n: {k: v for k, v in edits.items() if k != NO_EDIT} for n, edits in steps.items()}

    def ours():
        return patching.across_forms(lens, targets, sources, lambda n, _: steps[n], TOP).kl

    @torch.no_grad()
    def patched(target, layer, step):
        def add(activation, hook):
            activation[0, -1] += torch.from_numpy(step)

        tokens = torch.tensor([targets.prompts[targets.rows[target]].ids])
        logits = lens.model.run_with_hooks(tokens, fwd_hooks=[(lb.residual(layer).hook, add)])[
            0, -1
        ]
        clean = targets.log_p[target]
        return (clean.exp() * (clean - logits.log_softmax(0))).sum().item()

    def loop():
        return [
            [[[patched(t, n, s[t]) for s in edit] for edit in steps[n].values()] for n in steps]
            for t in range(len(labels))
        ]

    cells = len(labels) * sum(len(edit) for edits in steps.values() for edit in edits.values())
    compare(f"Patching grid, {cells:,} cells | `run_with_hooks` loop", ours, loop)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    lens, texts = lb.attach(parser.parse_args().model, progress=False), Texts.read(generate())
    print(HEADER)
    rsa(texts)
    grid(lens, texts[texts.concepts % 9 == 0])  # two concepts, or the loop would take half an hour


if __name__ == "__main__":
    main()
