"""Time a routed answer against the model's own 12 tokens, in one run.

python benchmarks/arithmetic.py [RUN], where RUN is the folder of an `arithmetic` run. By default a
route is fitted to GPT-2.
"""

import argparse
from dataclasses import replace
from functools import partial

import torch

import lens_binding as lb
from lens_arithmetic.reading import PREFIX, SUFFIX
from lens_arithmetic.route import NATIVE_TOKENS
from measuring import header
from timing import timed

REQUESTS = [f"What is {1000 + 37 * n} times {200 + 11 * n}?" for n in range(10)]


@torch.no_grad()
def generated(model, text):
    """Hugging Face's loop, with its cache."""
    tokens = model.to_tokens(PREFIX + text + SUFFIX)
    length = {"min_new_tokens": NATIVE_TOKENS, "max_new_tokens": NATIVE_TOKENS}
    return model.original_model.generate(
        tokens, attention_mask=torch.ones_like(tokens), pad_token_id=0, do_sample=False, **length
    )


def each(answer):
    return [answer(text) for text in REQUESTS]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?")
    run = parser.parse_args().run
    result = lb.load(run) if run else lb.attach("openai-community/gpt2").run("arithmetic")
    route = result.objects["route"]
    # Otherwise a route that abstains would be timed on the model's own generation.
    route = replace(route, decoder=replace(route.decoder, threshold=0))
    lens = lb.attach(route.model, progress=False)
    ours, peer = partial(route.answer, lens), partial(generated, lens.model)
    ours(REQUESTS[0]), peer(REQUESTS[0])
    (answers, before), (_, slow), (_, after) = (
        timed(partial(each, way)) for way in (ours, peer, ours)
    )
    routed = sum(result.tables["answers"].by[0] != "the model" for result in answers)
    fast, count = (before + after) / 2, len(REQUESTS)
    header("Model", "Routed", "Peer, ms", "Ours, ms", "Ratio")
    print(
        f"| {route.model} | {routed} of {count} | {1e3 * slow / count:.0f} | "
        f"{1e3 * fast / count:.0f} | {slow / fast:.1f}× |"
    )


if __name__ == "__main__":
    main()
