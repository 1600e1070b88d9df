"""The report's figures and tables."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr

import lens_binding as lb
from lens_binding import Head, patch_heads, read_heads
from lens_circuits.confirm import Confirmation

EXAMPLES = 4
LEAD = "clean logit difference"
MAX_DRAWN_TOKENS = 64  # past this, patching each token is slow


def head_map(effect: xr.DataArray, top: Sequence[Head]) -> lb.Figure:
    caption = (
        "The mean change in logit difference when one head's clean output is patched into the "
        "corrupt run, on the discovery split. Blue helps the answer; the top heads are ringed."
    )
    if "exact" in effect.coords:
        patched = ", ".join(
            lb.head_name(h) for h, exact in effect.exact.to_series().items() if exact
        )
        caption += f" These were patched, and the rest estimated from the gradient: {patched}."
    return lb.Figure.heatmap("Head map", effect, caption, label="effect", marked=top)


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
    names = [lb.head_name(head) for head in selection.top]
    found = xr.DataArray([selection.effects[head] for head in selection.top], {"head": names})
    held_out = (confirmation.alone - confirmation.corrupt).mean("example")
    return leaders(names, found, held_out, roles)


def leaders(
    names: Sequence[str], found: xr.DataArray, held_out: xr.DataArray, roles: Mapping[str, str]
) -> pd.DataFrame:
    columns = {"effect in discovery": found, "effect held out": held_out}
    table = {
        title: values.loc[list(names)].values.astype(float) for title, values in columns.items()
    }
    return _with_roles(pd.DataFrame({"head": names, **table}), roles)


def knock_outs(
    lost: xr.DataArray, units: Sequence[object], roles: Mapping[str, str]
) -> pd.DataFrame:
    """The faithfulness lost without each head, tested over the units."""
    by_head = {name: lost.sel(sender=name) for name in lost.sender.values.tolist()}
    tests = lb.paired_tests(by_head, units) if by_head else pd.DataFrame()
    return _with_roles(tests.rename_axis("head").reset_index(), roles)


def _with_roles(table: pd.DataFrame, roles: Mapping[str, str]) -> pd.DataFrame:
    published = [roles.get(head, "") for head in table["head"]]
    return table.assign(**{"published role": published}) if roles else table


def scored_tokens(lens: lb.Lens, pairs: lb.Pairs) -> pd.DataFrame:
    """Every pair, the worst answered first, with the tokens that were scored."""

    def cut(prompt: object, answers: Sequence[str | int]) -> str:
        spelled = [str(tokens) for tokens in lens.answer_tokens(prompt, answers)]
        more = f" and {len(spelled) - 3} more" if len(spelled) > 3 else ""
        return ", ".join(spelled[:3]) + more

    table = pd.DataFrame(
        {
            "where": pairs.rows,
            "clean": map(str, pairs.clean),
            "corrupt": map(str, pairs.corrupt),
            "answer tokens": map(cut, pairs.clean, pairs.answer),
            "foil tokens": map(cut, pairs.clean, pairs.foil),
            LEAD: lens.score(pairs.clean, pairs.answer, pairs.foil).values.astype(float),
        }
    )
    # By whole logits, so that rounding does not reorder near ties.
    return table.sort_values(LEAD, key=np.floor, kind="stable", ignore_index=True)


def mistakes(scored: pd.DataFrame) -> str:
    """A swapped answer, or a prompt that was pasted twice, would only blur the verdicts."""
    doubtful = {
        "favour the foil when clean": scored[LEAD] < 0,
        "have one prompt as clean and corrupt": scored.clean == scored.corrupt,
    }
    lines = []
    for doubt, chosen in doubtful.items():
        if rows := scored["where"][chosen].tolist():
            named = ", ".join(rows[:3]) + ", …" * (len(rows) > 3)
            lines.append(f"\nOf {len(scored)} pairs, {len(rows)} {doubt}: {named}.")
    return "".join(lines)
