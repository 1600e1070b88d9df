"""The oracle: hand-written hooks on one unpadded prompt at a time, with none of the engine."""

import itertools

import numpy as np
import torch

HOOKS = {
    "head": "attn.hook_z",
    "attn": "hook_attn_out",
    "mlp": "hook_mlp_out",
    "resid": "hook_resid_pre",
    "k": "attn.hook_k",
    "pattern": "attn.hook_pattern",
}


@torch.no_grad()
def activation(model, text, name):
    seen = []
    model.run_with_hooks(
        model.to_tokens(text), fwd_hooks=[(name, lambda x, hook: seen.append(x.clone()))]
    )
    return seen[0][0]


@torch.no_grad()
def next_logits(model, text, hooks=()):
    return model.run_with_hooks(model.to_tokens(text), fwd_hooks=list(hooks))[0, -1]


@torch.no_grad()
def log_prob(model, text, answers, hooks=()):
    """Of any of the answers, each run whole after the prompt."""
    start, totals = model.to_tokens(text).shape[1], []
    for answer in answers:
        tokens = model.to_tokens(text + answer)
        log_p = model.run_with_hooks(tokens[:, :-1], fwd_hooks=list(hooks))[0].log_softmax(-1)
        totals.append(sum(log_p[i - 1, tokens[0, i]] for i in range(start, tokens.shape[1])))
    return float(torch.stack(totals).logsumexp(0))


def logit_diff(model, text, answer, foil, hooks=()):
    logits = next_logits(model, text, hooks)
    return float(logits[model.to_single_token(answer)] - logits[model.to_single_token(foil)])


def writing(name, values, index=(slice(None),)):
    """A hook that copies `values[index]` into the same cells of its activation."""

    def hook(current, hook):
        current = current.clone()
        current[0][index] = values[index]
        return current

    return name, hook


def sweep(model, pairs, over, by_position=False, donor=None):
    """One example's cells as a list, since examples differ in length."""
    rows = []
    for clean, corrupt, [answer], [foil] in zip(
        pairs.clean, pairs.corrupt, pairs.answer, pairs.foil, strict=True
    ):
        layers = []
        for layer in range(model.cfg.n_layers):
            name = f"blocks.{layer}.{HOOKS[over]}"
            values = activation(model, clean, name)
            values = values if donor is None else donor(name, values)
            positions = range(len(values)) if by_position else [slice(None)]
            heads = range(values.shape[1]) if values.ndim == 3 else [slice(None)]
            run = corrupt if donor is None else clean
            scores = [
                logit_diff(model, run, answer, foil, [writing(name, values, (position, head))])
                for head, position in itertools.product(heads, positions)
            ]
            layers.append(np.reshape(scores, (len(heads), len(positions))))
        rows.append(np.squeeze(layers))
    return rows
