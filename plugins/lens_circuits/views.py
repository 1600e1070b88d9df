"""The report's figures and tables."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr

import lens_binding as lb
from lens_binding import Head, patch_heads, read_heads
from lens_circuits.confirm import Confirmation

EXAMPLES = 4
MAX_DRAWN_TOKENS = 64  # past this, patching each token is slow


def head_map(effect: xr.DataArray, top: Sequence[Head]) -> lb.Figure:
    return lb.Figure.heatmap(
        "Head map",
        effect,
        "The mean change in logit difference when one head's clean output is patched into the "
        "corrupt run, on the discovery split. Blue helps the answer; the top heads are ringed.",
        label="effect",
        marked=top,
    )


def token_attributions(lens: lb.Lens, pairs: lb.Pairs, helpers: Sequence[Head]) -> lb.Figure:
    texts, values = [], []
    for index in range(min(EXAMPLES, len(pairs))):
        pair = pairs[index]
        tokens = lens.tokens(pair.clean[0])
        source, target = lens.align(pair)
        [sources], [targets] = lens.locate(pair.clean, source), lens.locate(pair.corrupt, target)
        sources, targets = sources[-MAX_DRAWN_TOKENS:], targets[-MAX_DRAWN_TOKENS:]
        outputs = read_heads(lens, pair.clean, helpers, lb.At(sources))
        variants = [
            patch_heads(helpers, {head: z[slot] for head, z in outputs.items()}, lb.At(position))
            for slot, position in enumerate(targets)
        ]
        scores = lens.scan(pair.corrupt, [[], *variants], pair.answer, pair.foil).values[0]
        effects = np.zeros(len(tokens))
        effects[sources] = scores[1:] - scores[0]
        texts.append(tokens[-MAX_DRAWN_TOKENS:])
        values.append(effects[-MAX_DRAWN_TOKENS:])
    return lb.Figure.tokens(
        "Token attributions",
        texts,
        values,
        "The logit difference gained by patching the helping heads at one token alone, on held-out "
        "prompts. Point at a token for its value.",
    )


def top_heads(confirmation: Confirmation, roles: Mapping[str, str]) -> pd.DataFrame:
    selection = confirmation.selection
    held_out = (confirmation.alone - confirmation.corrupt).mean("example")
    names = [lb.head_name(head) for head in selection.top]
    table = pd.DataFrame(
        {
            "head": names,
            "effect in discovery": [selection.effects[head] for head in selection.top],
            "effect held out": held_out.sel(variant=names).values.astype(float),
        }
    )
    if roles:
        table["published role"] = [roles.get(head, "") for head in names]
    return table


def scored_tokens(lens: lb.Lens, pairs: lb.Pairs) -> pd.DataFrame:
    """The first pairs, with their answers cut into the tokens that were scored."""

    def cut(prompt: object, answers: Sequence[str | int]) -> str:
        spelled = [str(tokens) for tokens in lens.answer_tokens(prompt, answers)]
        more = f" and {len(spelled) - 3} more" if len(spelled) > 3 else ""
        return ", ".join(spelled[:3]) + more

    shown = pairs[:8]
    return pd.DataFrame(
        {
            "clean": map(str, shown.clean),
            "corrupt": map(str, shown.corrupt),
            "answer tokens": map(cut, shown.clean, shown.answer),
            "foil tokens": map(cut, shown.clean, shown.foil),
        }
    )
