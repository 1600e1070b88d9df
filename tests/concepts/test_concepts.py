"""Each tool agrees with a plain version of itself, finds what is planted, and nothing in noise."""

import functools
import itertools

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from sklearn.linear_model import orthogonal_mp
from torch.testing import assert_close
from transformers import GPT2Config, GPT2LMHeadModel

import lens_binding as lb
import lens_concepts as lc
import plain
import tiny
from lens_circuits.tasks import EVENTS, NAMES, WORDS

GOOD, BAD = WORDS[:30], EVENTS
CONTRASTS = [(f"Then {good}", f"Then {bad}") for good, bad in zip(GOOD, BAD, strict=True)]
JUMBLED = [pair[:: (-1) ** n] for n, pair in enumerate(CONTRASTS)]
CHAINS = [" ".join(WORDS[start : start + 8]) for start in range(len(WORDS) - 8)]
FACTS = [
    (f"Then {a} left the", a, b, c, f"When {a} met the", f"Then {d} left the")
    for a, b, c, d in zip(NAMES[:12], GOOD, BAD, NAMES[12:], strict=False)
]
ORDINARY = {"corpus": CHAINS, "passages": 24}


def verdicts(result):
    return [claim.verdict for claim in result.claims]


def ids(words):
    return [tiny.tokenizer().encode(f" {word}")[-1] for word in words]


@functools.cache
@torch.no_grad()
def wired(name):
    torch.manual_seed(0)
    sizes = {"n_layer": 3, "n_head": 4, "n_embd": 64, "n_inner": 48, "n_positions": 128}
    network = GPT2LMHeadModel(GPT2Config(vocab_size=len(tiny.tokenizer()), **sizes))
    embeddings, last = network.transformer.wte.weight.normal_(0, 0.1), network.transformer.h[2]
    if name in ("valenced", "tuned"):  # the first dimension, which a head and a neuron pass on
        embeddings[ids(GOOD), 0], embeddings[ids(BAD), 0] = 0.5, -0.5
        for block in network.transformer.h:
            block.attn.c_attn.weight[:, 128:] = 0
        last.attn.c_attn.weight[0, 128], last.attn.c_proj.weight[0, 0] = 1, 0.2
        last.mlp.c_fc.weight[0, 0], last.mlp.c_fc.bias[:2] = -1, 4
        last.mlp.c_proj.weight[0, 0], last.mlp.c_proj.weight[1, 1] = -0.03, 0.2
    if name == "tuned":
        network.transformer.ln_f.bias[0] = 2
    if name == "chained":  # each neuron fires on a word, and writes the next
        words = embeddings[ids(WORDS[:49])]
        last.mlp.c_fc.weight[:], last.mlp.c_proj.weight[:] = words[:-1].T, words[1:] / 10
    if name == "parallel":
        embeddings[ids(BAD)] = embeddings[ids(GOOD)] / 2 + torch.randn(64) / 4
    for part in (network, tiny.tokenizer()):
        part.save_pretrained(tiny.SCRATCH / name)
    return lb.attach(tiny.SCRATCH / name, device="cpu", progress=False)


@pytest.mark.parametrize("study", ["concepts", "concepts.icv", "concepts.iti", "concepts.project"])
def test_a_planted_concept_steers_and_a_jumbled_one_does_not(study, tmp_path):
    options = ORDINARY | {"draws": 2}
    planted, jumbled = (
        wired(name).run(study, data=data, **options)
        for name, data in [("valenced", CONTRASTS), ("blank", JUMBLED)]
    )
    assert verdicts(planted)[0] == "supported" != verdicts(jumbled)[0], (planted, jumbled)
    assert lb.load(planted.save(tmp_path / "run")).objects.keys() == planted.objects.keys()
    assert all(lb.load(tmp_path / "run").objects.values())


def test_steering_against_plain_hooks(each_lens):
    model, name = each_lens.model, "blocks.1.hook_resid_post"
    steering = lc.concept_vectors(each_lens, CONTRASTS[:4], [1])[1]
    good, bad = (
        torch.stack([plain.activation(model, text, name)[-1] for text in side])
        for side in zip(*CONTRASTS[:4], strict=True)
    )
    hooks = [(name, lambda x, hook: x + 2 * (good - bad).mean(0))]
    expected = plain.log_prob(model, "Then Tom", [" left the store"], hooks) - plain.log_prob(
        model, "Then Tom", [" met Anna"], hooks
    )
    pair = [("Then Tom left the store", "Then Tom met Anna")]
    assert lc.preference(each_lens, pair, [steering.recipes(2)]).item() == pytest.approx(
        expected, abs=1e-3
    )


def test_an_in_context_vector_keeps_every_norm(lens):
    steering, site = lc.in_context_vector(lens, CONTRASTS[:6]), lb.residual(0)
    before, after = (lens.capture("Then Tom left", site, under=steering.recipes(s)) for s in (0, 5))
    assert_close(before.norm(dim=1), after.norm(dim=1))
    assert not torch.allclose(before, after, atol=0.01)


def test_losses_are_the_models_own(each_lens):
    tokens = each_lens.model.to_tokens(CHAINS[0])
    with torch.no_grad():
        expected = F.cross_entropy(each_lens.model(tokens)[0, :-1], tokens[0, 1:])
    assert lc.losses(each_lens, ["Then Tom", CHAINS[0]])[1] == pytest.approx(
        float(expected), abs=1e-4
    )


def test_analogies():
    pairs = list(zip(GOOD, BAD, strict=True))
    assert lc.analogy(wired("parallel"), *pairs[0], GOOD[1], top=1) == [f" {BAD[1]}"]
    planted, blank = (
        wired(name).run("concepts.factors", data=pairs) for name in ("parallel", "blank")
    )
    assert verdicts(planted) + verdicts(blank) == ["supported", "not supported"]
    with pytest.raises(lb.LensError, match="'Zqx' is several tokens"):
        lc.analogy(wired("blank"), "apple", "Zqx", "river")


def test_sub_updates_sum_to_the_output(each_lens, architecture):
    model = each_lens.model
    bias = model.blocks[1].mlp.b_out
    total = lc.sub_updates(each_lens, "Then Tom left", 1).sum(0) + (0 if bias is None else bias)
    if architecture == "gemma2":
        total = model.blocks[1].ln2_post(total[None, None])[0, 0]
    assert_close(
        total,
        plain.activation(model, "Then Tom left", "blocks.1.hook_mlp_out")[-1],
        atol=1e-4,
        rtol=1e-4,
    )


def test_triggers_are_the_strongest_of_all_parts(lens, monkeypatch):
    monkeypatch.setattr("lens_concepts.scores.TOKENS_AT_ONCE", 20)
    found = lc.key_triggers(lens, iter(CHAINS[:9]), 1, top=3)
    every = [
        plain.activation(lens.model, text, "blocks.1.mlp.hook_post")[1:-1] for text in CHAINS[:9]
    ]
    assert_close(found.strengths, torch.cat(every).T.topk(3).values, atol=1e-4, rtol=1e-4)
    fired = [id_ for id_ in found.contexts[5, 0, :-1].tolist() if id_ >= 0]
    assert lens.capture([fired], lb.Site("post", 1))[-1, 5] == pytest.approx(
        float(found.strengths[5, 0]), abs=1e-4
    )


def test_planted_memories():
    lens = wired("chained")
    assert [tokens[0] for tokens in lc.value_tokens(lens, 2)] == [
        f" {word}" for word in WORDS[1:49]
    ]
    planted, blank = (
        wired(n).run("concepts.memories", corpus=CHAINS, layer=2) for n in ("chained", "blank")
    )
    assert verdicts(planted) == ["supported"] != verdicts(blank)


def test_a_planted_dictionary_is_recovered():
    atoms = F.normalize(torch.randn(48, 32), dim=1)
    x = F.embedding_bag(
        torch.randint(48, (4000, 3)), atoms, per_sample_weights=torch.randn(4000, 3), mode="sum"
    )
    assert (atoms @ lc.learn_atoms(x, 64, epochs=10).T).abs().amax(1).quantile(0.1) > 0.95
    noisy = x[:50] + torch.randn(50, 32) / 10
    expected = orthogonal_mp(atoms.T.numpy(), noisy.T.numpy(), n_nonzero_coefs=4).T @ atoms.numpy()
    made = lc.Dictionary(atoms, torch.zeros(32), lb.residual(0)).reconstruct(noisy, 4)
    np.testing.assert_allclose(made, expected, atol=1e-3)


def test_an_outside_decoder(tmp_path):
    lens, options = (
        wired("blank"),
        {
            "corpus": [f"{name} {chain}" for name in NAMES[:2] for chain in CHAINS],
            "layer": lb.EMBEDDING,
            "sparsity": 1,
        },
    )
    safetensors.torch.save_file(
        {"W_dec": lens.weights["embed"], "b_dec": torch.zeros(64)}, tmp_path / "sae"
    )
    words, noise = (
        lens.run("concepts.dictionary", decoder=d, **options)
        for d in (tmp_path / "sae", torch.randn(64, 99))
    )
    assert verdicts(words)[0] == "supported" and verdicts(noise)[0] == "not supported"
    with pytest.raises(lb.LensError, match=r"as \(atom, 64\)"):
        lens.run("concepts.dictionary", decoder=torch.ones(5, 5), **options)


def test_keys_lose_a_subspace_or_keep_only_it(each_lens):
    subspace = lc.bridge(each_lens, [(0, 1)], [(1, 3), (2, 0)], 4)
    gain, along = each_lens.weights.gain("ln1", 1)[:, None], subspace.basis @ subspace.basis.T
    keys = gain * each_lens.weights["k", 1]
    for edit, expected in [
        (lc.without_in_keys, keys - along @ keys),
        (lc.only_in_keys, along @ keys),
    ]:
        with each_lens.weights.edited(edit(each_lens, subspace, [1])):
            assert_close(gain * each_lens.weights["k", 1], expected)
    circuit = (gain * each_lens.weights["q", 1][3]) @ keys[-1].T
    assert (
        lb.principal_angles(
            lc.bridging.read_by(each_lens, (1, 3), 3), torch.linalg.svd(circuit).Vh[:3].T
        ).max()
        < 0.1
    )


def test_a_projected_mlp_writes_nothing_along_the_subspace(architecture):
    lens = tiny.lens(architecture, "bridge")
    [subspace] = lc.unwanted_subspaces(lens, CONTRASTS[:8], [1])
    before = lens.capture(CHAINS[:2], lb.Site("mlp_out", 1)) @ subspace.basis
    with lens.weights.edited(lc.project_out(lens, [subspace])):
        after = lens.capture(CHAINS[:2], lb.Site("mlp_out", 1)) @ subspace.basis
    assert after.std(0).max() < 1e-4 < before.std(0).min() / 100


def test_edits_of_one_matrix_under_two_names_add(kind):
    base, tuned = (lb.attach(tiny.model("gpt2", kind), progress=False) for _ in range(2))
    more = lb.WeightEdit(
        [(name, torch.ones_like(base.weights[name])) for name in [("k", 1), ("mlp_out", 1)]],
        base.name,
    )
    with tuned.untrained(), base.weights.edited(lc.weight_difference(base, tuned) + more):
        for name in more.names():
            assert_close(base.weights[name], tuned.weights[name] + 1)


def test_another_model_refuses_a_direction():
    steering = lc.concept_vectors(wired("valenced"), CONTRASTS[:3], [1])[1]
    task = lc.task_vectors(wired("valenced"), [("a", "b"), ("c", "d")], [1])[1]
    for recipes in (steering.recipes(), task.recipe()):
        with pytest.raises(lb.LensError, match="was fitted on"):
            wired("blank").logits("Then Tom", under=recipes)


def test_pairs_that_share_a_text_are_one_unit():
    assert lc.tables.contrast_units([("a", "b"), ("c", "d"), ("a", "e"), ("f", "e")]) == [
        0,
        1,
        0,
        0,
    ]


def test_the_difference_of_two_models_turns_one_into_the_other(architecture, kind):
    base, tuned = (lb.attach(tiny.model(architecture, kind), progress=False) for _ in range(2))
    with tuned.untrained(), base.weights.edited(lc.weight_difference(base, tuned)):
        assert_close(
            base.logits("Then Tom left"), tuned.logits("Then Tom left"), atol=1e-4, rtol=1e-4
        )
    with pytest.raises(lb.LensError, match="has the weights of"):
        lc.weight_difference(base, tuned)


def test_task_arithmetic():
    lens, options = wired("valenced"), ORDINARY | {"tuned": wired("tuned").model}
    liked, other = (
        lens.run("concepts.merge", data=[" ".join(p) for p in itertools.pairwise(words)], **options)
        for words in (GOOD, BAD)
    )
    assert liked.metrics["reproduction_error"] < 1e-4
    assert liked.claims[0].value > 0.1 > -0.1 > other.claims[0].value


def test_rome_is_the_least_change_that_gives_the_key_its_value(lens):
    moment = lc.key_moment(lens, CHAINS, 0)
    keys = torch.cat(
        [plain.activation(lens.model, text, "blocks.0.mlp.hook_post")[1:] for text in CHAINS]
    )
    assert_close(moment, keys.T @ keys / len(keys), atol=1e-4, rtol=1e-4)
    steady, blind = (
        lc.rome(lens, FACTS[:1], 0, m, steps=3)[0].change(("mlp_out", 0))
        for m in (moment, torch.eye(len(moment)))
    )
    texts = [context + FACTS[0][0] for context in lc.facts.CONTEXTS]
    key = lens.capture(texts, lb.Site("post", 0), lb.Text(FACTS[0][1], last=True)).mean(0)
    assert_close(key @ steady, key @ blind, atol=1e-3, rtol=1e-3)
    assert (keys @ steady).norm() < (keys @ blind).norm()


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2"])
def test_rome_rewrites_facts_and_a_random_value_does_not(architecture):
    lens, facts = tiny.lens(architecture), FACTS[:4]

    def new_answer(fact, edit):
        with lens.weights.edited(edit):
            return lens.score(fact[0], f" {fact[3]}").item()

    edits = lc.rome(lens, facts, 0, lc.key_moment(lens, CHAINS, 0))
    scores = np.array(
        [
            [new_answer(f, e) for e in (own, lc.with_random_signs(own), 0 * own)]
            for f, own in zip(facts, edits, strict=True)
        ]
    )
    assert (scores[:, 0] > scores[:, 1:].max(1)).all()


def test_rome_traces_some_facts_and_edits_the_others(tmp_path):
    result = tiny.lens("llama").run("concepts.rome", data=FACTS, steps=1, **ORDINARY)
    assert len(lb.load(result.save(tmp_path / "run")).objects["edits"]) == 9
    assert result.metrics["efficacy_before"] == result.tables["Means"].efficacy["no edit"]
    assert verdicts(result) == ["underpowered"] * 3


def test_a_random_model_neither_copies_nor_learns_a_task():
    assert "supported" not in verdicts(tiny.lens("llama").run("concepts.bridge", heads=2, n=10))
    task = tiny.lens("llama").run("concepts.task", data=list(zip(GOOD, BAD, strict=True)), shots=2)
    assert "supported" not in verdicts(task)


@pytest.mark.hub
def test_gpt2_has_a_bridge_and_a_task_vector(gpt2):
    assert verdicts(gpt2.run("concepts.bridge", n=10, draws=1))[0] == "supported"
    assert verdicts(gpt2.run("concepts.task", shots=3)) == ["supported"] * 2


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (lc.read_contrasts, "positive,negative\na,a ", "same text"),
        (lc.read_examples, "input,output\na,b\na,c", "a second output"),
        (lc.read_facts, "prompt,subject,answer,new\nParis is in,Rome,France,Peru", "exactly once"),
    ],
)
def test_bad_rows(read, text, message, tmp_path):
    (tmp_path / "rows.csv").write_text(text)
    with pytest.raises(lb.LensError, match=message):
        read(tmp_path / "rows.csv")
