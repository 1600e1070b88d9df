import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import lens_binding as lb
import plain
import tiny

PROMPTS = ["When Mary and John left, John gave a book to", "Hi", "Then Tom met Anna and"]
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def adding(name, vector, positions):
    def hook(current, hook):
        current = current.clone()
        current[0, positions] += vector
        return current

    return name, hook


@pytest.mark.parametrize("hook", ["resid_pre", "resid_post", "attn_out", "z", "v", "post"])
def test_capture_equals_a_full_unpadded_run(each_lens, hook):
    site = lb.Site(hook, 1)
    expected = [plain.activation(each_lens.model, text, site.hook) for text in PROMPTS]
    assert_close(each_lens.capture(PROMPTS, site), torch.cat(expected), **CLOSE)
    second = torch.stack([run[1] for run in expected])
    assert_close(each_lens.capture(PROMPTS, site, lb.At(1)), second, **CLOSE)


def test_capture_attention_patterns(each_lens):
    site = lb.Site("pattern", 1, heads=2)
    ours = each_lens.capture(PROMPTS, site, lb.Last())
    for row, text in zip(ours, PROMPTS, strict=True):
        expected = plain.activation(each_lens.model, text, site.hook)[2, -1]
        assert_close(row[: len(expected)], expected, **CLOSE)
        assert not row[len(expected) :].any()


def test_capture_keeps_only_what_was_asked_for(lens):
    with torch.enable_grad():
        kept = lens.capture(PROMPTS * 170, lb.Site("resid_post", 1), lb.Last())
    assert kept.grad_fn is None
    assert kept.untyped_storage().nbytes() == 510 * tiny.WIDTH * 4


def test_the_last_residual_reads_out_as_the_logits(each_lens):
    expected = torch.stack([plain.next_logits(each_lens.model, text) for text in PROMPTS])
    assert_close(each_lens.logits(PROMPTS), expected, **CLOSE)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.data())
@pytest.mark.parametrize("kind", tiny.CLASSES)
def test_any_mixture_of_variants_equals_plain_hooks(kind, data):
    lens = tiny.lens(data.draw(st.sampled_from(tiny.ARCHITECTURES)), kind)
    hooks = st.sampled_from(["resid_pre", "attn_out", "mlp_out", "resid_post"])
    edit = st.tuples(st.builds(lb.Site, hooks, st.integers(0, 2)), st.integers(-4, 3))
    variants = data.draw(st.lists(st.lists(edit, max_size=2), min_size=1, max_size=5))
    prompts, vector = PROMPTS[::2], torch.linspace(-2, 2, tiny.WIDTH)
    recipes = [[lb.Recipe(site, lb.At(at), lb.Add(vector)) for site, at in v] for v in variants]
    ours = lens.scan(prompts, recipes, " Mary", " John")
    for row, text in zip(ours.values, prompts, strict=True):
        by_hand = [[adding(site.hook, vector, at) for site, at in v] for v in variants]
        expected = [plain.logit_diff(lens.model, text, " Mary", " John", h) for h in by_hand]
        assert row == pytest.approx(expected, abs=1e-4)


def test_resid_mid_reaches_the_skip_connection(lens):
    vector = torch.randn(tiny.WIDTH)
    recipe = lb.Recipe(lb.Site("resid_mid", 1), lb.Last(), lb.Add(vector))
    expected = plain.next_logits(
        lens.model, PROMPTS[0], [adding("blocks.1.hook_attn_out", vector, -1)]
    )
    assert_close(lens.logits(PROMPTS, under=recipe)[0], expected, **CLOSE)


def test_editing_a_pattern(lens):
    def silence(pattern, hook):
        pattern = pattern.clone()
        pattern[:, 1, -1] = 0
        return pattern

    recipe = lb.Recipe(lb.Site("pattern", 0, 1), lb.Last(), lb.Zero())
    expected = [plain.next_logits(lens.model, t, [(recipe.site.hook, silence)]) for t in PROMPTS]
    assert_close(lens.logits(PROMPTS, under=recipe), torch.stack(expected), **CLOSE)


@pytest.mark.parametrize("side", ["left", "right"])
def test_recipes_as_fwd_hooks_on_either_padding_side(lens, side):
    vector, model = torch.randn(tiny.WIDTH), lens.model
    recipe = lb.Recipe(lb.Site("resid_post", 0), lb.At(1), lb.Add(vector))
    logits = model.run_with_hooks(
        PROMPTS, padding_side=side, fwd_hooks=lens.fwd_hooks(recipe, PROMPTS)
    )
    for row, text in zip(logits, PROMPTS, strict=True):
        expected = plain.next_logits(model, text, [adding(recipe.site.hook, vector, 1)])
        assert_close(row[-1 if side == "left" else len(lens.tokens(text)) - 1], expected, **CLOSE)


def test_fwd_hooks_refuse_other_prompts(lens):
    hooks = lens.fwd_hooks(lb.Recipe(lb.Site("z", 0), edit=lb.Zero()), PROMPTS[0])
    with pytest.raises(lb.LensError, match="not in this batch"):
        lens.model.run_with_hooks(
            "Then Tom met Anna and Sam at the garden after the war", fwd_hooks=hooks
        )
    lens.model.reset_hooks()


@pytest.mark.parametrize("at", [lb.Last(), lb.Every(), lb.Generated()], ids=repr)
def test_generation_edits_the_documented_tokens(each_lens, at):
    model, vector = each_lens.model, 3 * torch.randn(tiny.WIDTH)
    recipe = lb.Recipe(lb.Site("resid_post", 0), at, lb.Add(vector))
    expected = []
    for text in PROMPTS:
        tokens = model.to_tokens(text)
        n = tokens.shape[1]
        edited = {lb.Last(): n - 1, lb.Every(): slice(None), lb.Generated(): slice(n, None)}[at]
        for _ in range(3):
            logits = model.run_with_hooks(
                tokens, fwd_hooks=[adding(recipe.site.hook, vector, edited)]
            )
            tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], dim=1)
        expected.append(model.tokenizer.decode(tokens[0, n:], clean_up_tokenization_spaces=False))
    uncached = lb.attach(model, shortcuts=False, progress=False)
    assert each_lens.generate(PROMPTS, under=recipe, max_new_tokens=3) == expected
    assert uncached.generate(PROMPTS, under=recipe, max_new_tokens=3) == expected


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("at", [lb.Last(), lb.Every()], ids=repr)
def test_fwd_hooks_in_the_models_own_generate(lens, cached, at):
    model, text = lens.model, PROMPTS[0]
    recipe = lb.Recipe(lb.Site("resid_post", 0), at, lb.Add(3 * torch.randn(tiny.WIDTH)))
    options = {"do_sample": False, "use_past_kv_cache": cached, "verbose": False}
    with model.hooks(fwd_hooks=lens.fwd_hooks(recipe, text)):
        tokens = model.generate(model.to_tokens(text), max_new_tokens=3, **options)
    assert [lens.decode(tokens[0, -3:].tolist())] == lens.generate(
        text, under=recipe, max_new_tokens=3
    )


def test_sampling_follows_the_seed_and_not_the_batch(lens):
    def sample(lens, seed):
        return lens.generate(PROMPTS, max_new_tokens=5, temperature=1, seed=seed)

    assert sample(lens, 0) == sample(lb.attach(lens.model, batch_size=1), 0) != sample(lens, 1)


@pytest.mark.parametrize(
    ("at", "tokens"),
    [
        (lb.Span(5, 13), [" Mary", " and"]),
        (lb.Span(5, 13, last=True), [" and"]),
        (lb.Text("book"), [" book"]),
        (lb.Text("John", occurrence=-1) + lb.Last(), [" John", " to"]),
        (lb.Each([lb.At([-1, -2])]), [" to", " book"]),
    ],
    ids=repr,
)
def test_positions(lens, at, tokens):
    [found] = lens.locate(PROMPTS[0], at)
    assert [lens.tokens(PROMPTS[0])[index] for index in found] == tokens


def test_mask(lens):
    flags = [token == " John" for token in lens.tokens(PROMPTS[0])]
    both = lb.Text("John", 0) + lb.Text("John", 1)
    assert lens.locate(PROMPTS[0], lb.Mask(flags)) == lens.locate(PROMPTS[0], both)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (lambda: lb.Recipe(lb.Site("blocks.99.hook_out"), edit=lb.Zero()), "layer 99"),
        (lambda: lb.Recipe(lb.Site("result", 0), edit=lb.Zero()), "set_use_attn_result"),
        (lambda: lb.Recipe(lb.Site("blocks.0.hook_resid"), edit=lb.Zero()), "hook_resid_"),
        (lambda: lb.Recipe(lb.Site("residual", 0)), "Unknown hook 'residual'"),
        (lambda: lb.Recipe(lb.Site("z", 0, 4), edit=lb.Zero()), "no head 4"),
        (lambda: lb.Recipe(lb.Site("mlp_out", 0, 1)), "has no heads"),
        (lambda: lb.Recipe(lb.Site("z", 0), lb.At(5), lb.Zero()), r"row 1 \('Hi'\) has no token 5"),
        (lambda: lb.Recipe(lb.Site("z", 0), lb.Text("John"), lb.Zero()), "occurs 2 times"),
        (lambda: lb.Recipe(lb.Site("z", 0), lb.Mask([1]), lb.Zero()), "the mask has 1"),
        (lambda: lb.Recipe(lb.Site("mlp_out", 0), edit=lb.Add(torch.ones(5))), "does not fit"),
        (lambda: lb.Recipe(lb.Site("mlp_out", 0), lb.Last(), lb.Patch(torch.ones(2, 32))), "3 are"),
        (lambda: lb.Recipe(lb.Site("z", 0)), "edits nothing"),
    ],
)
def test_a_recipe_fires_or_says_why_not(lens, recipe, message):
    with pytest.raises(lb.LensError, match=message):
        lens.logits(PROMPTS, under=recipe())


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        (["Hi", "Mary " * 70], "row 1 .* past the model's context of 64"),
        (["x" * 10**6], "1000000 characters"),
        ([[1, 10**6]], "token id 1000000"),
        ([], "no prompts"),
        ([None], "row 0 is None"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_bad_prompts(lens, prompts, message):
    with pytest.raises(lb.LensError, match=message):
        lens.logits(prompts)


def test_a_chat_gets_no_second_bos(lens):
    messages = [{"role": "user", "content": "2+2?"}]
    expected = lens.model.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert list(lens.tokenise(lens.chat("2+2?"))[0].ids) == expected["input_ids"]


def test_a_recipe_saves_and_is_not_overwritten(lens, tmp_path):
    at = lb.Span(0, 2) + lb.Last()
    recipe = lb.Recipe(lb.Site("z", 1, [0, 2]), at, lb.Add(torch.randn(2, 8), scale=2.5))
    recipe.save(tmp_path / "steer.safetensors")
    loaded = lb.Recipe.load(tmp_path / "steer.safetensors")
    assert repr(loaded) == repr(recipe)
    assert_close(lens.logits(PROMPTS, under=loaded), lens.logits(PROMPTS, under=recipe))
    with pytest.raises(lb.LensError, match="exists"):
        recipe.save(tmp_path / "steer.safetensors")


@pytest.mark.skipif(torch.cuda.device_count() < 1, reason="needs a GPU")
def test_values_from_the_cpu_apply_on_a_gpu(lens, kind):
    recipe = lb.Recipe(lb.Site("resid_post", 1), lb.Last(), lb.Add(torch.randn(tiny.WIDTH)))
    moved = lb.attach(tiny.model("gpt2", kind), device=f"cuda:{torch.cuda.device_count() - 1}")
    assert_close(moved.logits(PROMPTS, under=recipe), lens.logits(PROMPTS, under=recipe), **CLOSE)
