import json
import os
import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import lens_binding as lb

NASTY = ["</script>", "<!--", "a<b", "<img src=x onerror=alert(1)>", "&amp;"]


@pytest.fixture
def result():
    grid = xr.DataArray(np.arange(10.0).reshape(2, 5) - 4, {"layer": [0, 1], "token": NASTY})
    evidence = lb.Evidence(
        statement=NASTY[3],
        rung="causal",
        measure="effect",
        values=np.arange(12.0),
        controls={NASTY[0]: np.zeros(12)},
        units=range(12),
        min_margin=1,
        published=lb.Published(0.9, "a large model", "a paper"),
    )
    return lb.Result(
        study="example",
        title=NASTY[3],
        claims=lb.judge([evidence]),
        metrics={"count": 3, "share": torch.tensor(0.5), "undefined": np.nan},
        arrays={"grid": grid.where(grid != 0)},
        tables={
            "words": pd.DataFrame({"word": [*NASTY[:3], "NA", "007"], "n": [1, 2, 3, 4, np.nan]})
        },
        figures=[
            lb.Figure.heatmap("Map", grid),
            lb.Figure.attention("Patterns", NASTY, np.tril(np.ones((2, 5, 5))) / 5, ["0.0", "0.1"]),
            lb.Figure.tokens("Tokens", [NASTY], [np.linspace(-1, 1, 5)]),
        ],
        objects={
            "steer": lb.Recipe(lb.Site("resid_post", 1), edit=lb.Add(torch.ones(3).bfloat16()))
        },
    )


def test_a_run_comes_back_whole(result, tmp_path):
    folder = result.save(tmp_path / "run")
    loaded = lb.load(folder)
    assert {path.name for path in folder.iterdir()} == {
        "result.json",
        "tensors.safetensors",
        "report.html",
    }
    record = json.loads((folder / "result.json").read_bytes())
    assert record.keys() >= {"format", "study", "params", "provenance", "claims", "metrics"}
    assert record["metrics"] == {"count": 3, "share": 0.5, "undefined": None}
    assert loaded.claims == result.claims
    xr.testing.assert_identical(loaded.arrays["grid"], result.arrays["grid"])
    pd.testing.assert_frame_equal(loaded.tables["words"], result.tables["words"])
    torch.testing.assert_close(loaded.objects["steer"].edit.values, torch.ones(3).bfloat16())
    assert loaded.to_html() == (folder / "report.html").read_text(encoding="utf-8")


def test_loading_needs_no_model_and_no_plugin(result, tmp_path):
    @lb.storable
    @dataclass
    class Fitted:
        weights: torch.Tensor

    replace(result, objects={"fitted": Fitted(torch.ones(2))}).save(tmp_path / "run")
    program = (
        "import sys, lens_binding as lb; run = lb.load(sys.argv[1]); "
        "print(run.metrics['count'], 'torch' in sys.modules); run.objects['fitted']"
    )
    fresh = subprocess.run(
        [sys.executable, "-c", program, tmp_path / "run"], capture_output=True, text=True
    )
    assert fresh.stdout == "3 False\n"
    assert "Install or import test_results" in fresh.stderr


def test_nothing_is_overwritten_silently(result, tmp_path):
    result.save(tmp_path / "run")
    with pytest.raises(lb.LensError, match="holds a run already"):
        replace(result, title="new").save(tmp_path / "run")
    replace(result, title="new").save(tmp_path / "run", overwrite=True)
    (tmp_path / "run" / "notes.txt").write_text("mine")
    with pytest.raises(lb.LensError, match="notes.txt"):
        result.save(tmp_path / "run", overwrite=True)
    assert lb.load(tmp_path / "run").title == "new"


def test_a_failed_save_leaves_the_old_run(result, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    result.save(tmp_path / "run")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(lb.LensError, match="No space left"):
        replace(result, title="new").save(tmp_path / "run", overwrite=True)
    assert lb.load(tmp_path / "run").title == result.title
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_damaged_and_newer_runs(result, tmp_path):
    folder = result.save(tmp_path / "run")
    (folder / "tensors.safetensors").write_bytes(b"cut")
    with pytest.raises(lb.LensError, match="not a whole run"):
        lb.load(folder)
    (folder / "result.json").write_text('{"format": 99}')
    with pytest.raises(lb.LensError, match="format 99. Upgrade"):
        lb.load(folder)


def test_a_digest_follows_the_values_however_they_are_held():
    rows = np.zeros((2, 2000))
    changed = rows.copy()
    changed[1, 1000] = 1e-12
    for held in (np.ndarray.tolist, np.asarray, torch.tensor, pd.DataFrame):
        assert lb.data_digest(held(rows)) == lb.data_digest(rows.tolist())
        assert lb.data_digest(held(rows)) != lb.data_digest(held(changed))


def test_each_script_is_in_the_page_once(result):
    many = replace(result, figures=result.figures * 5).to_html()
    assert many.count('data-bundle="') == 2
    assert len(many) < len(result.to_html()) + 30_000 < 3_000_000


@pytest.mark.browser
@pytest.mark.parametrize("view", ["to_html", "_repr_html_"])
def test_the_report_draws_offline_and_text_stays_text(result, open_page, view):
    page = open_page(getattr(result, view)()).frames[-1]
    page.wait_for_selector("#figure-3 .colored-tokens")
    assert page.inner_text("h1") == NASTY[3]
    assert page.locator("main > section").first.get_attribute("id") == "verdicts"
    assert page.locator("#figure-1 .xtick text").all_text_contents() == NASTY
    assert page.locator("#figure-2 canvas").count() >= 2
    assert page.inner_text("#figure-3").replace("\xa0", " ").strip() == "".join(NASTY)
    assert page.locator("img").count() == 0


@pytest.mark.browser
def test_the_map_answers_the_pointer(result, open_page):
    page = open_page(result.to_html())
    page.locator("#figure-1 .nsewdrag").hover(position={"x": 5, "y": 5}, force=True)
    assert page.locator("#figure-1 .hovertext").text_content() == "layer 0, token </script>: -4.000"
