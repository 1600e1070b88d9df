"""Edges, against TransformerLens's own hooks on a copy of the stream for every receiver."""

import functools

import numpy as np
import pytest
import torch

import lens_binding as lb
import plain
import tiny
from lens_binding.engine.tuning import RATES

PAIRS = lb.Pairs(
    clean=["When Mary and John left, John gave a book to", "Then Tom met Anna and"],
    corrupt=["When Mary and John left, Mary gave a book to", "Then Sam met Anna and"],
    answer=[" Mary", " Tom"],
    foil=[" John", " Sam"],
)
PATHS = [
    ("embed", "0.1 k"),
    ("0.2", "1.3 q"),
    ("0.2", "2.1 k"),
    ("mlp 0", "2.0 v"),
    ("1.1", "mlp 2"),
    ("1.0", "logits"),
]


class Forked:
    """One pair on a model that has a hook at every receiver."""

    def __init__(self, architecture, kind, index):
        self.model, pair = _forked_model(architecture, kind), PAIRS[index]
        self.clean, self.corrupt = pair.clean[0], pair.corrupt[0]
        self.answers = pair.answer[0][0], pair.foil[0][0]

    def output(self, text, sender):
        read = functools.partial(plain.activation, self.model, text)
        if sender == "embed":
            return read("blocks.0.hook_resid_pre")
        if sender.startswith("mlp"):
            return read(f"blocks.{sender[4:]}.hook_mlp_out")
        layer, head = map(int, sender.split("."))
        attention = self.model.blocks[layer].attn
        parts = torch.einsum("phe,hed->hpd", read(f"blocks.{layer}.attn.hook_z"), attention.W_O)
        if not hasattr(self.model.blocks[layer], "ln1_post"):
            return parts[head].detach()
        parts = parts + (0 if attention.b_O is None else attention.b_O / tiny.HEADS)
        return (parts[head] * read(f"blocks.{layer}.hook_attn_out") / parts.sum(0)).detach()

    def change(self, sender):
        return self.output(self.clean, sender) - self.output(self.corrupt, sender)

    def score(self, steps, text=None):
        """The logit difference, with a step added to what each of these receivers sees."""
        hooks = [_adding(receiver, step) for receiver, step in steps.items()]
        return plain.logit_diff(self.model, text or self.corrupt, *self.answers, hooks)

    def slope(self, receiver, step, size=0.01):
        ahead, behind = (self.score({receiver: sign * size * step}) for sign in (1, -1))
        return (ahead - behind) / (2 * size)


@functools.cache
def _forked_model(architecture, kind):
    model = tiny.model(architecture, kind)
    model.set_use_split_qkv_input(True)
    model.set_use_hook_mlp_in(True)
    return model


def _adding(receiver, step):
    if receiver == "logits":
        return f"blocks.{tiny.LAYERS - 1}.hook_resid_post", lambda x, hook: x + step
    if receiver.startswith("mlp"):
        return f"blocks.{receiver[4:]}.hook_mlp_in", lambda x, hook: x + step
    layer, head = map(int, receiver[:-2].split("."))

    def add(x, hook):
        x = x.clone()
        x[0, :, head] += step
        return x

    return f"blocks.{layer}.hook_{receiver[-1]}_input", add


@pytest.fixture
def oracles(architecture, kind):
    return [Forked(architecture, kind, index) for index in range(len(PAIRS))]


def scores(lens, prompts, pairs=PAIRS):
    return lens.score(prompts, pairs.answer, pairs.foil).values


def test_paths_are_exact(each_lens, oracles):
    senders, receivers = (list(dict.fromkeys(names)) for names in zip(*PATHS, strict=True))
    found = each_lens.graph().patch_paths(PAIRS, receivers, senders)
    for sender, receiver in PATHS:
        expected = [oracle.score({receiver: oracle.change(sender)}) for oracle in oracles]
        np.testing.assert_allclose(found.loc[:, sender, receiver], expected, atol=2e-4)
    assert found.loc[:, "1.1", "1.3 q"].isnull().all()
    np.testing.assert_allclose(found.baseline, [o.score({}) for o in oracles], atol=1e-4)


def test_receivers_are_patched_together(lens, kind):
    oracle, group = Forked("gpt2", kind, 0), ["2.0 q", "2.1 v"]
    found = lens.graph().patch_paths(PAIRS[0], [group], "0.1")
    expected = oracle.score(dict.fromkeys(group, oracle.change("0.1")))
    assert found.loc[0, "0.1", "2.0 q + 2.1 v"] == pytest.approx(expected, abs=1e-4)

    # Across layers, each gets what it would have computed had the sender alone changed.
    hooks = []
    for layer in (1, 2):
        name = f"blocks.{layer}.hook_mlp_out"
        with oracle.model.hooks([_adding(f"mlp {layer}", oracle.change("0.1"))]):
            hooks.append(plain.writing(name, plain.activation(oracle.model, oracle.corrupt, name)))
    expected = plain.logit_diff(oracle.model, oracle.corrupt, *oracle.answers, hooks)
    found = lens.graph().patch_paths(PAIRS[0], [["mlp 1", "mlp 2"]], "0.1")
    assert found.item() == pytest.approx(expected, abs=1e-4)


def test_edge_scores_are_finite_differences(each_lens, oracles):
    found = each_lens.graph().attribute(PAIRS, steps=1)
    for sender, receiver in PATHS:
        expected = np.mean([oracle.slope(receiver, oracle.change(sender)) for oracle in oracles])
        assert found.loc[sender, receiver] == pytest.approx(expected, rel=0.02, abs=3e-4)


def test_integrated_scores_add_up_to_the_whole_change(lens):
    found = lens.graph().attribute(PAIRS, steps=20, by_position=True)
    gap = (scores(lens, PAIRS.clean) - scores(lens, PAIRS.corrupt)).mean()
    assert found.sel(sender="embed").sum() == pytest.approx(gap, rel=0.03, abs=2e-3)
    differs = found.sel(sender="embed").sum("receiver").values.nonzero()[0]
    assert differs.tolist() == sorted(
        row[0] for row in lens.locate(PAIRS.corrupt, lens.align(PAIRS)[1])
    )


def test_every_edge_gives_the_clean_run_and_none_the_corrupt(each_lens):
    graph = each_lens.graph()
    only_reading = graph.edges & (graph.edges.sender != "embed")  # nothing brings the change in
    found = graph.score(PAIRS, [graph.edges, 0 * graph.edges, only_reading]).values.T
    clean, corrupt = scores(each_lens, PAIRS.clean), scores(each_lens, PAIRS.corrupt)
    np.testing.assert_allclose(found, [clean, corrupt, corrupt], atol=2e-4)


def test_cutting_one_edge(each_lens, oracles):
    graph, masks = each_lens.graph(), []
    for path in PATHS:
        masks.append(graph.edges.copy())
        masks[-1].loc[path] = False
    expected = [[o.score({r: -o.change(s)}, o.clean) for s, r in PATHS] for o in oracles]
    np.testing.assert_allclose(graph.score(PAIRS, masks), expected, atol=2e-4)


@pytest.mark.parametrize("architecture", ["gpt2", "neox"])
def test_tuning_follows_the_gradient_inside_the_circuit(architecture):
    graph = tiny.lens(architecture).graph()
    start = abs(graph.attribute(PAIRS, steps=1))
    slopes = (graph.tune(PAIRS, start, [150], goal="raise") - start) / RATES["raise"]
    kept = 1.0 * (start >= np.sort(start.fillna(-1), axis=None)[-150])
    for path in [("embed", "0.1 k"), ("embed", "mlp 1"), ("mlp 0", "2.0 v")]:
        step = 0 * kept
        step.loc[path] = 0.02
        ahead, behind = graph.score(PAIRS, [kept + step, kept - step]).mean("example")
        assert slopes.loc[path] == pytest.approx(float(ahead - behind) / 0.04, rel=0.02, abs=2e-4)


def test_the_edges_follow_the_architecture(each_lens, architecture):
    edges = each_lens.graph().edges
    assert bool(edges.loc["1.0", "mlp 1"]) == (architecture != "neox")
    assert (
        sum(name.endswith("k") for name in edges.receiver.values)
        == tiny.LAYERS * each_lens.shape.n_kv_heads
    )


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "neox"])
def test_direct_effects_sum_to_the_logit_difference(architecture):
    lens = tiny.lens(architecture, "bridge")
    found, oracle = (
        lens.graph().direct_effects(PAIRS.clean, PAIRS.answer, PAIRS.foil),
        Forked(architecture, "bridge", 0),
    )
    model, norm = lens.model, lens.model.ln_final.original_component
    answer, foil = map(model.to_single_token, oracle.answers)
    direction = (model.W_U[:, answer] - model.W_U[:, foil]).detach()
    scale = plain.activation(model, oracle.clean, "ln_final.hook_scale")[-1]

    def through_norm(x):
        return float(
            (x - x.mean() * (architecture != "llama")) / scale * norm.weight.detach() @ direction
        )

    for sender in ("embed", "1.2", "mlp 2"):
        expected = through_norm(oracle.output(oracle.clean, sender)[-1])
        assert found.loc[0, sender] == pytest.approx(expected, abs=1e-4)
    biases = 0.0
    if architecture != "llama":
        biases = through_norm(sum(b.attn.b_O for b in model.blocks).detach()) + float(
            norm.bias.detach() @ direction
        )
    assert found.rest[0] == pytest.approx(biases, abs=1e-4)
    np.testing.assert_allclose(found.total, scores(lens, PAIRS.clean), atol=1e-4)


def test_direct_effects_follow_each_sender_into_the_logits(each_lens, oracles):
    found = each_lens.graph().direct_effects(PAIRS.corrupt, PAIRS.answer, PAIRS.foil)
    model, text = oracles[0].model, oracles[0].corrupt
    frozen = plain.activation(model, text, "ln_final.hook_scale")[None]
    scale = "ln_final.hook_scale", lambda x, hook: frozen
    step = 0.01 * oracles[0].output(text, "1.2")
    ahead, behind = (
        plain.logit_diff(model, text, *oracles[0].answers, [scale, _adding("logits", s)])
        for s in (step, -step)
    )
    assert found.loc[0, "1.2"] == pytest.approx((ahead - behind) / 0.02, abs=1e-3)


def test_a_trace_is_what_swapping_the_coordinates_does(each_lens, oracles):
    subspace = lb.Subspace(torch.randn(tiny.WIDTH, 3), lb.Site("resid_post", 0))
    found = each_lens.trace(subspace, PAIRS, draws=2, exact=["2.1 v", "mlp 1"])
    assert found.sender[-1] == "mlp 0" and found.receiver[0] == "1.0 q"
    np.testing.assert_allclose(found.writes.mean("example").sum("sender"), 1, atol=1e-4)

    def moved(oracle, layer):
        name = f"blocks.{layer}.hook_resid_pre"
        clean, corrupt = (
            plain.activation(oracle.model, t, name) for t in (oracle.clean, oracle.corrupt)
        )
        return (clean - corrupt) @ subspace.basis @ subspace.basis.T

    fitted = found.sel(subspace="fitted")
    total = np.mean([moved(o, 1).square().sum() for o in oracles])
    shares = [(moved(o, 1) * o.change("0.2")).sum() / total for o in oracles]
    np.testing.assert_allclose(fitted.writes.loc[:, "0.2"], shares, atol=1e-4)
    exact = [o.score({"2.1 v": moved(o, 2)}) - o.score({}) for o in oracles]
    np.testing.assert_allclose(fitted.reads.loc[:, "2.1 v"], exact, atol=1e-4)
    estimated = [o.slope("2.0 k", moved(o, 2), 0.05) for o in oracles]
    np.testing.assert_allclose(fitted.reads.loc[:, "2.0 k"], estimated, rtol=0.02, atol=2e-4)
    assert found.receiver[fitted.exact].values.tolist() == ["mlp 1", "2.1 v"]


@pytest.mark.parametrize("over", ["head", "mlp", "resid", "k", "pattern"])
def test_a_screen_measures_its_leaders_and_estimates_the_rest(each_lens, over):
    exact, screened = (each_lens.sweep(PAIRS, over, screen=screen) for screen in (None, 2))
    assert screened.exact.sum() == 2
    np.testing.assert_allclose(
        screened.where(screened.exact), exact.where(screened.exact), atol=1e-4
    )

    estimated = each_lens.sweep(PAIRS, over, screen=0, by_position=True)
    effects = (estimated - estimated.baseline).sum("position")
    size = abs(effects.mean("example")).values
    assert size[screened.exact.values].min() >= size[~screened.exact.values].max()
    name = f"blocks.1.{plain.HOOKS[over]}"
    model, pair = each_lens.model, PAIRS[0]
    step = plain.activation(model, pair.clean[0], name) - plain.activation(
        model, pair.corrupt[0], name
    )
    ahead, behind = (
        plain.logit_diff(
            model, pair.corrupt[0], " Mary", " John", [(name, lambda x, hook, s=s: x + s * step)]
        )
        for s in (0.005, -0.005)
    )
    assert effects[0, 1].sum() == pytest.approx((ahead - behind) / 0.01, rel=0.03, abs=1e-3)


def test_answers_of_several_tokens(lens):
    pairs = lb.Pairs(PAIRS.clean, PAIRS.corrupt, [[" 123", " Mary"], " 45"], [" Zq", " Sam"])
    graph = lens.graph()
    found = graph.score(pairs, [graph.edges, 0 * graph.edges]).values.T
    expected = [scores(lens, side, pairs) for side in (pairs.clean, pairs.corrupt)]
    np.testing.assert_allclose(found, expected, atol=5e-4)
    total = graph.attribute(pairs, steps=20).sel(sender="embed").sum()
    assert total == pytest.approx((expected[0] - expected[1]).mean(), rel=0.05, abs=0.01)


def test_answers_that_begin_alike_still_have_paths(lens):
    pairs = lb.Pairs(PAIRS.clean, PAIRS.corrupt, [" 12"] * 2, [" 13"] * 2)
    spelled = lb.Pairs(
        *([f"{text} 1" for text in side] for side in (pairs.clean, pairs.corrupt)),
        "2 2".split(),
        "3 3".split(),
        verbatim=True,
    )
    found, expected = (lens.graph().patch_paths(p, "logits") for p in (pairs, spelled))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert abs(found - found.baseline).max() > 1e-3


def test_half_precision(kind):
    model = tiny.model("llama", kind)
    expected = lb.attach(model, progress=False).graph().attribute(PAIRS).fillna(0)
    graph = lb.attach(model.to(torch.bfloat16), progress=False).graph()
    assert (
        np.corrcoef(graph.attribute(PAIRS).fillna(0).values.flat, expected.values.flat)[0, 1] > 0.95
    )
    assert abs(graph.direct_effects(PAIRS.clean, PAIRS.answer, PAIRS.foil).rest).max() < 1


@pytest.mark.skipif(not tiny.HAS_HOOKED, reason="needs HookedTransformer")
def test_a_model_with_no_mlps_and_no_norms():
    from transformer_lens import HookedTransformer, HookedTransformerConfig

    sizes = {
        "n_layers": 2,
        "d_model": 16,
        "d_head": 4,
        "n_ctx": 16,
        "d_vocab": 9,
        "init_mode": "kaiming_normal",
    }
    config = HookedTransformerConfig(**sizes, attn_only=True, normalization_type=None, seed=0)
    lens, pairs = lb.attach(HookedTransformer(config)), lb.Pairs([[0, 1, 2]], [[0, 3, 2]], [4], [5])
    graph, [[clean], [corrupt]] = (
        lens.graph(),
        (scores(lens, p, pairs) for p in (pairs.clean, pairs.corrupt)),
    )
    assert graph.edges.shape == (9, 25)
    assert graph.attribute(pairs, steps=20).loc["embed"].sum() == pytest.approx(
        clean - corrupt, rel=0.05
    )
    assert graph.direct_effects(pairs.clean, 4, 5).sum() == pytest.approx(clean, abs=1e-4)


@pytest.mark.parametrize("settings", [{"shortcuts": False}, {"batch_size": 1}])
def test_batching_and_shortcuts_change_nothing(lens, settings):
    subspace = lb.Subspace(torch.randn(tiny.WIDTH, 2), lb.Site("resid_mid", 1))

    def everything(lens):
        graph = lens.graph()
        edges = graph.attribute(PAIRS, by_position=True)
        yield from (edges, graph.score(PAIRS, [edges.sum("position") > 0]))
        yield from lens.trace(subspace, PAIRS, lb.Last()).values()
        yield graph.direct_effects(PAIRS.clean, PAIRS.answer, PAIRS.foil)
        yield graph.tune(PAIRS, edges.sum("position"), [30], goal="raise")
        yield lens.sweep(PAIRS, edit="mean", screen=3)

    other = lb.attach(lens.model, progress=False, **settings)
    for ours, theirs in zip(everything(lens), everything(other), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-4)


def test_tuning_reaches_for_its_goal(lens):
    graph = lens.graph()
    start, clean = graph.attribute(PAIRS, steps=1), scores(lens, PAIRS.clean)

    def circuit(ranking):
        return graph.score(PAIRS, [ranking >= np.sort(ranking.fillna(-np.inf), axis=None)[-40]])[
            :, 0
        ]

    raised = graph.tune(PAIRS, start, [40], goal="raise", epochs=10)
    assert circuit(raised).mean() > circuit(start).mean()
    matched = graph.tune(PAIRS, abs(start), [40], epochs=10)
    assert np.square(circuit(matched) - clean).sum() < np.square(circuit(abs(start)) - clean).sum()


def test_a_failing_metric_leaves_the_model_as_it_was(kind):
    lens = lb.attach(tiny.model("gpt2", kind), progress=False)
    with pytest.raises(ZeroDivisionError):
        lens.graph().attribute(
            PAIRS, metric=lambda logits, examples: 1 / (not logits.requires_grad) * logits[:, 0]
        )
    with pytest.raises(lb.LensError, match="no gradient"):
        lens.graph().attribute(PAIRS, metric=lambda logits, examples: logits.argmax(1))
    assert all(p.requires_grad and p.grad is None for p in lens.model.parameters())
    assert lens.provenance()["shortcuts"]  # a hook left behind would switch them off


@pytest.mark.parametrize("hook", ["hook_resid_post", "attn.hook_q"])
def test_a_model_that_is_wired_otherwise_is_refused(kind, hook):
    model = tiny.model("gpt2", kind)
    model.add_hook(f"blocks.1.{hook}", lambda x, hook: 3 * x)
    with pytest.raises(lb.LensError, match="edges cannot be traced"):
        lb.attach(model, progress=False).graph()


def test_bad_requests(lens):
    graph, ragged = (
        lens.graph(),
        lb.Pairs(["Then Tom left"], ["Then Zqx left"], [" a"], [" to"], align="end"),
    )
    heads = lb.Subspace(torch.randn(tiny.WIDTH), lb.Site("mlp_out", 0))
    for ask, message in [
        (lambda: graph.attribute(ragged), "row 0.*pairs of one length"),
        (lambda: graph.patch_paths(PAIRS, "9.9 q"), "Unknown receiver"),
        (lambda: graph.score(PAIRS, [np.ones((2, 2))]), "does not fit"),
        (lambda: lens.trace(heads, PAIRS), "not in the residual stream"),
        (lambda: lens.sweep(ragged, "pattern"), "does not fit"),
        (lambda: lens.sweep(PAIRS, edit="zero", metric="kl", screen=1), "no gradient"),
    ]:
        with pytest.raises(lb.LensError, match=message):
            ask()
