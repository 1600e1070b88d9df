"""The studies of paths and edges find a planted circuit, and nothing in noise."""

import numpy as np
import pytest
import torch
import xarray as xr

import lens_binding as lb
import lens_circuits
import plain
import relay
import tiny
from lens_circuits import Circuit, faithfulness
from relay import name_pairs

PLANTED = {("embed", "0.1 v"), ("0.1", "2.3 v"), ("2.3", "logits")}
NOISE = name_pairs(60, answers_follow=False)
SMALL = {"size": 3, "epochs": 1, "draws": 1}


def verdicts(result):
    return [claim.verdict for claim in result.claims]


@pytest.fixture(scope="module")
def edges():
    return relay.lens().run("circuits.edges", data=name_pairs(30), **SMALL)


def test_the_planted_edges_are_found(edges, tmp_path):
    circuit = lb.load(edges.save(tmp_path / "run")).objects["circuit"]
    assert {edge[:2] for edge in circuit.edges} == PLANTED
    assert edges.metrics["circuit_faithfulness"] == pytest.approx(1, abs=0.1)
    assert verdicts(edges)[::3] == ["supported"] * 2
    assert edges.metrics["cmd"] < 0.05 < 0.5 < edges.metrics["random_cmd"]
    np.testing.assert_allclose(edges.arrays["knock_out"].mean("example"), 1, atol=0.1)
    assert '"0.1" -> "2.3" [label="v"' in circuit.to_dot()
    with pytest.raises(lb.LensError, match="was found on"):
        circuit.faithfulness(tiny.lens(), NOISE)


@pytest.mark.browser
def test_choosing_a_head_shows_its_attention(edges, open_page):
    page = open_page(edges.to_html())
    page.wait_for_selector(".chosen-head canvas")
    [other] = {"0.1", "2.3"} - {page.input_value("select")}
    shown = page.locator(".chosen-head > div").get_attribute("id")
    page.locator("#figure-1 .textpoint", has_text=other).click(force=True)
    page.wait_for_selector(f".chosen-head > div:not(#{shown}) canvas")
    assert page.input_value("select") == other


def test_paths_lead_back_along_them():
    result = relay.lens().run("circuits.paths", data=name_pairs(40), top=1, depth=3)
    assert result.objects["leaders"] == [["2.3"], ["0.1"]]
    assert result.claims[2].statement == "The answer comes into the values of 2.3 from 0.1."
    assert verdicts(result) == ["supported"] * 3


def test_the_last_head_writes_the_answer():
    result = relay.lens().run("circuits.direct", data=name_pairs(40), top=1)
    assert result.tables["Top writers"]["head"].tolist() == ["2.3"]
    assert verdicts(result) == ["supported"] * 2
    clean = result.arrays["logit_lens"].loc["clean"].mean("example")
    assert clean.loc[2] == pytest.approx(result.metrics["clean_logit_diff"], rel=1e-3)
    assert abs(clean.loc[1]) < 0.05 * clean.loc[2]


def test_a_subspace_is_traced_to_its_writer_and_reader():
    lens, halves = relay.lens(), [lb.Aligned(name_pairs(40)[n::2]) for n in (0, 1)]
    scratch = lb.Subspace(torch.eye(64)[:, relay.SCRATCH], lb.residual(1))
    result = lb.confirm_trace(lens, scratch, *halves, top=1)
    assert (result.objects["writers"], result.objects["readers"]) == (["0.1"], ["2.3 v"])
    assert verdicts(result)[::2] == ["supported"] * 2
    assert result.metrics["writers_share"] == pytest.approx(1, abs=0.02)
    unused = lb.Subspace(torch.eye(64)[:, 48:60], lb.residual(1))
    assert lb.confirm_trace(lens, unused, *halves, top=1).claims[2].verdict == "not supported"


@pytest.mark.parametrize("study", ["direct", "paths"])
def test_nothing_is_found_in_noise(study):
    assert "supported" not in verdicts(tiny.lens("llama").run(f"circuits.{study}", data=NOISE))


def test_noise_has_no_circuit():
    with pytest.raises(lb.LensError, match="no circuit to find"):
        tiny.lens("llama").run("circuits.edges", data=NOISE, **SMALL)


def test_a_random_subspace_has_no_special_heads():
    lens, halves = tiny.lens("llama"), [lb.Aligned(NOISE[n::2]) for n in (0, 1)]
    subspaces = (lb.Subspace(torch.randn(tiny.WIDTH, 4), lb.residual(1)) for _ in range(5))
    margins = [
        lb.confirm_trace(lens, s, *halves, top=2, seed=10 * n).claims[1].margin
        for n, s in enumerate(subspaces)
    ]
    assert np.median(margins) < 0


def test_a_screened_study_says_what_it_patched():
    result = relay.lens().run("circuits", data=name_pairs(20), top=2, screen=2)
    assert result.figures[0].caption.endswith("from the gradient: 0.1, 2.3.")


def test_the_detectors_tell_content_from_position():
    model = tiny.model("gpt2")

    def look_back(pattern, hook):
        pattern = pattern.clone()
        for head, distance in [(0, 1), (2, 7)]:  # the second is where an induction head would look
            pattern[:, head] = torch.eye(pattern.shape[-1]).roll(-distance, 1).tril()
        return pattern

    model.add_hook("blocks.1.attn.hook_pattern", look_back)
    result = lb.attach(model, progress=False).run("circuits.detect", length=8, top=1, n=12)
    assert result.tables["Top heads"]["head"][[0, 2]].tolist() == ["1.0", "1.2"]
    assert result.metrics["induction_score"] == 1
    assert verdicts(result)[::2] == ["supported", "not supported"]


def test_the_logit_lens_ends_in_the_models_own_prediction(each_lens):
    p, token = plain.next_logits(each_lens.model, "3+4=").softmax(0).max(0)
    last = lens_circuits.logit_lens(each_lens, "3+4=", top=1).iloc[-1]
    assert last.likeliest == repr(each_lens.decode([int(token)]))
    assert last.probability == pytest.approx(float(p), rel=1e-3)


def test_the_areas():
    fractions = np.array(faithfulness.FRACTIONS)
    gains = xr.DataArray(
        [[3 * fractions, np.where(fractions < 1, 6, 3)]], dims=("example", "ranking", "fraction")
    )
    gains = gains.assign_coords(fraction=fractions)
    np.testing.assert_allclose(lens_circuits.cpr(gains), [0.5, 1.748], atol=1e-3)
    np.testing.assert_allclose(lens_circuits.cmd(gains), [0.499, 0.749], atol=1e-3)


def test_choosing_by_size_or_threshold():
    lens = tiny.lens("llama")
    scores = lens.graph().attribute(NOISE[:2], steps=1)
    circuit = Circuit.choose(lens, scores, size=7)
    assert circuit == Circuit.choose(lens, scores, threshold=abs(circuit.edges[-1][2]))
    assert abs(circuit.edges[0][2]) == abs(scores).max()
    assert Circuit((("1.3", "logits", 1.0),), sharing=2).owners("1.1 k") == ["1.3"]
    with pytest.raises(lb.LensError, match="either a size"):
        Circuit.choose(lens, scores)


@pytest.mark.hub
def test_gpt2s_known_heads(gpt2):
    assert gpt2.graph().edges.sum() == 32_491
    pairs = lens_circuits.ioi(gpt2, 8)
    movers = ["9.9 q", "9.6 q", "10.0 q"]
    found = gpt2.graph().patch_paths(
        pairs, [movers], [f"{n}.{h}" for n in (7, 8) for h in range(12)]
    )
    leaders = (found - found.baseline).mean(["example", "receiver"]).to_series().nlargest(3)
    assert set(leaders.index) < {"7.3", "7.9", "8.6", "8.10"}
    direct = gpt2.graph().patch_paths(
        pairs, "logits", [f"{n}.{h}" for n in (9, 10) for h in range(12)]
    )
    assert set(direct.mean(["example", "receiver"]).to_series().nlargest(2).index) == {"9.9", "9.6"}
    induction = lens_circuits.detect_heads(gpt2, n=4).loc["induction"].mean("example")
    assert set(induction.to_series().nlargest(4).index) < {(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)}
