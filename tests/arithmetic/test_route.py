"""The route on a small model, random but for a flag on digits, whose tokens hold three digits."""

import json
import math
import re
import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest
import safetensors
import safetensors.torch
import tokenizers
import torch
import transformers

import lens_binding as lb
import tiny
from lens_arithmetic import Bundle, Call, Route, audit, generate
from lens_arithmetic.files import read_requests
from lens_arithmetic.fitting import calibrated, fit_decoder
from lens_arithmetic.grading import is_right, parse, says_answer
from lens_arithmetic.interchange import interchange
from lens_arithmetic.reading import Labels, covering_numbers, framed, rare_chunks
from lens_arithmetic.requests import TEMPLATES, Operand, templates_digest

SPLITS = ("training", "validation", "test")
TINY = {"n_train": 60, "n_validation": 10, "positives": 40, "negatives": 40, "epochs": 1}


@pytest.fixture(scope="module")
def lens():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?!"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(
        tokenizers.Regex(r"\d{1,3}|\p{L}+|\S"), "removed", invert=True
    )
    text = [r.text for r in generate("training", 1000, 2000)] + ["Question Answer"]
    text += [f"{n} {n:02} {n:03}" for n in range(1000)]
    trainer = tokenizers.trainers.WordLevelTrainer(
        special_tokens=["<s>", "?!"], show_progress=False
    )
    core.train_from_iterator(text, trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="<s>"
    )
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=128,
    )
    network = transformers.LlamaForCausalLM(config)
    embeddings = network.model.embed_tokens.weight.data.mul_(30)  # so that every layer holds them
    for token, index in tokenizer.get_vocab().items():
        embeddings[index, :6] = 1.0 * token.isdigit()
    for part in (network, tokenizer):
        part.save_pretrained(tiny.SCRATCH / "threes")
    return lb.attach(tiny.SCRATCH / "threes", device="cpu", progress=False)


@pytest.fixture(scope="module")
def route(lens):
    training = generate("training", 2000, 200, numbers=covering_numbers(lens))
    fitted = Route.fit(lens, training, generate("training", 0, 10, seed=1), [0], epochs=14)
    return replace(fitted, decoder=replace(fitted.decoder, threshold=0.5))


def test_the_splits_share_no_template_and_the_test_is_locked():
    seen = [{r.template for r in generate(split, 2000, 3000)} for split in SPLITS]
    assert sum(map(len, seen)) == len(set.union(*seen))
    assert templates_digest("test") == (TEMPLATES / "test.sha256").read_text().strip()
    assert generate("test", 9, 9) == generate("test", 9, 9) != generate("test", 9, 9, seed=1)


@pytest.mark.parametrize("split", SPLITS)
def test_requests_are_what_they_are_labelled(split):
    for request in generate(split, 400, 800):
        assert not re.search(r"\{[a-z_]+\}|[<>]", request.text)
        if request.call:
            typed = [int(re.match(r"\d+", request.text[a.start :])[0]) for a in request.operands]
            assert typed == [request.call.a, request.call.b]
        elif request.category == "too large":
            assert re.search(r"\d{5}", request.text)


def test_the_calculator():
    calls = [Call(op, 84, 18) for op in ("mul", "mod", "gcd", "lcm")]
    assert [call.answer() for call in calls] == [1512, 12, 6, 252]
    assert not Call("mod", 5, 0).is_possible and not Call("mul", 10_000, 1).is_possible
    request = replace(generate("test", 1, 0)[0], call=Call("mul", 4, 6))
    assert is_right(request, Call("mul", 6, 4)) and not is_right(request, Call("mul", 3, 8))
    assert says_answer(request, " 24, I think") and not says_answer(request, " 240")
    assert not says_answer(request, "-24") and not says_answer(request, "24.5")
    assert parse("What is 7 mod 3?") == Call("mod", 7, 3) and parse("-7 times 3") is None


@pytest.mark.slow
def test_it_reads_chunks_and_answers(lens, route, tmp_path):
    assert lens.tokens("9005")[-2:] == ["900", "5"]
    requests = generate("training", 200, 0, seed=2)
    decisions = route.decide(lens, [request.text for request in requests])
    assert sum(is_right(r, d.guess) for r, d in zip(requests, decisions, strict=True)) > 140
    route.save(tmp_path / "route")
    texts = ["What is 9005 times 12?", "What is the capital of France?", "What is 123456 times 12?"]
    answers = Route.load(tmp_path / "route").answer(lens, texts).tables["answers"]
    assert answers.by.tolist() == ["mul(9005, 12)", "the model", "the model"]
    assert answers.answer[0] == "108060"
    with pytest.raises(lb.LensError, match="was fitted on"):
        route.answer(tiny.lens(), "1 times 2")


@pytest.mark.hub
def test_labels_keep_a_chunks_leading_zeros(pretrained):
    request = replace(
        generate("test", 1, 0)[0],
        text="4005 times 7",
        call=Call("mul", 4005, 7),
        operands=(Operand(0, 4), Operand(11, 12)),
    )
    for name in ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"):
        labels = Labels.of(request, framed(pretrained(name), [request.text])[0])
        assert "".join(f"{value:0{length}}" for length, value in labels.chunks) == "40057"
        assert (labels.tags == 1).sum() == 2


def test_noise_gives_no_call(lens):
    requests = generate("training", 200, 200)
    labels = list(map(Labels.of, requests, framed(lens, [r.text for r in requests])))
    seen, new = ([torch.randn(len(own.tags), 1, 32) for own in labels] for _ in range(2))
    decisions = fit_decoder(seen, labels, 2, 0).decide(new)
    assert not any(is_right(r, d.guess) for r, d in zip(requests[:200], decisions, strict=False))


@pytest.mark.slow
def test_the_threshold_lets_one_in_a_thousand_through(lens, route):
    [decision] = route.decide(lens, ["1 times 2"])
    negatives = [replace(decision, confidence=n / 2000) for n in range(2000)]
    threshold = calibrated(route.decoder, negatives).threshold
    assert sum(d.confidence > threshold for d in negatives) == 2


@pytest.mark.slow
def test_the_decoder_takes_only_floats(route):
    with pytest.raises(lb.LensError, match="as floats"):
        route.decoder.decide([torch.ones(5, 1, 64, dtype=torch.long)])


@pytest.mark.slow
def test_the_route_follows_an_upstream_patch(lens, route):
    table = interchange(lens, route, generate("training", 40, 0, seed=3), -1, 0)
    assert table["route, patched"].mean() > 0.7
    assert not table["route, random"].any() and not table["route, unedited"].any()


@pytest.fixture
def bundle(lens, route, tmp_path):
    Bundle.record(route.decoder, route.read(lens, ["What is 12 times 7?", "Hello"])).save(
        tmp_path / "b"
    )
    return tmp_path / "b"


@pytest.mark.slow
def test_a_bundle_replays_in_a_process_with_no_tokenizer(bundle):
    code = (
        "import runpy, sys; runpy.run_module('lens_arithmetic', run_name='__main__'); "
        "assert not {'tokenizers', 'transformers', 'transformer_lens'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code, bundle], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "2 prompts replayed.\n"), done.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fields, tensors: fields.update(text="12 times 7"), "forbidden field"),
        (lambda fields, tensors: fields["activations"][0].update(text="12"), "forbidden field"),
        (lambda fields, tensors: tensors.update(ids=torch.arange(3)), "forbidden field or tensor"),
        (lambda fields, tensors: fields["activations"][0].update(dtype="int64"), "forbidden"),
        (lambda fields, tensors: tensors[max(tensors, key=int)].mul_(1.01), "has changed"),
        (lambda fields, tensors: fields.update(calls=["gcd(1, 2)"] * 2), "does not replay"),
    ],
)
@pytest.mark.slow
def test_the_audit_fails(bundle, change, message):
    assert audit(bundle) == 2
    with safetensors.safe_open(bundle, "pt") as file:
        value = json.loads(file.metadata()["value"])
    tensors = safetensors.torch.load(bundle.read_bytes())
    change(value["fields"], tensors)
    safetensors.torch.save_file(tensors, bundle, {"format": "1", "value": json.dumps(value)})
    with pytest.raises(lb.LensError, match=message):
        audit(bundle)


@pytest.mark.slow
def test_the_test_requests_choose_nothing(lens, tmp_path):
    own = pd.DataFrame(
        {"Prompt": ["2 times 3", "hi"], "op": ["MUL ", None], "a": [2, None], "b": [3, None]}
    )
    one, other = (lens.run("arithmetic", data=data, native=4, **TINY) for data in (None, own))
    frozen = [
        lb.load(r.save(tmp_path / str(n))).provenance["manifest"]
        for n, r in enumerate((one, other))
    ]
    assert [name for name in frozen[0] if frozen[0][name] != frozen[1][name]] == ["test_sha256"]
    assert other.metrics["parser_accuracy"] == 1
    assert all(math.isfinite(one.metrics[name]) for name in ("routed_accuracy", "false_fire_rate"))


@pytest.mark.slow
def test_a_random_model_gets_no_credit(lens):
    result = lens.run("arithmetic.controls", pairs=10, **TINY)
    assert "supported" not in [claim.verdict for claim in result.claims]


def test_users_files(outside_data):
    for name, counts in {"deepmind": (281, 130), "gsm8k-no-fire": (0, 60)}.items():
        path = outside_data / f"arithmetic/{name}.jsonl"
        answers = [r.call and r.call.answer() for r in read_requests(path)]
        assert answers == [
            json.loads(line)["op"] and json.loads(line)["answer"] for line in path.open()
        ]
        assert (len(answers) - answers.count(None), answers.count(None)) == counts


def test_bad_rows():
    for message, row in {
        "no column 'op'": {"prompt": "2 times 3"},
        "the op 'add'": {"prompt": "2 plus 3", "op": "add"},
        "needs a and b": {"prompt": "2.5 times 3", "op": "mul", "a": "2.5", "b": 3},
    }.items():
        with pytest.raises(lb.LensError, match=message):
            read_requests([row])


@pytest.mark.hub
def test_every_token_of_digits_is_taught(pretrained):
    lens = pretrained("openai-community/gpt2")
    requests = rare_chunks(lens, [])
    labels = map(Labels.of, requests, framed(lens, [request.text for request in requests]))
    assert {(5, 10_000), (6, 200_000), (3, 7)} <= {chunk for own in labels for chunk in own.chunks}
