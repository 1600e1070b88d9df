"""Each check of the plugin contract fails on a plugin that breaks it."""

import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd
import pytest
import torch

import lens_binding as lb
from lens_binding.cli import main
from lens_binding.contract import contract

TEXTS = ["Hi", "One two three four"]


@dataclass(frozen=True)
class Doing(lb.Study):
    act: Callable = lambda lens: {}

    def run(self, lens):
        return lb.Result(**{"metrics": {"logit": lens.logits(TEXTS)[0, 0]}} | self.act(lens))


def unseeded(lens):
    return {"metrics": {"draw": torch.rand(1)}}


def unseeded_text(lens):
    return {"tables": {"Drawn": pd.DataFrame({"text": [str(torch.rand(3))]})}}


def centred_by_batch(lens):
    scores = lens.score(["Hi", "Ho"], metric=lambda logits, _: logits[:, 0] - logits[:, 0].mean())
    return {"arrays": {"centred": scores}}


def hooking_past_the_stop(lens):
    hooks = [("blocks.2.attn.hook_z", lambda z, hook: 0 * z)]
    with torch.no_grad(), lens.model.hooks(hooks):
        lens.model("Hi", stop_at_layer=1)
    return {}


def leaving_a_hook(lens):
    lens.model.add_hook("blocks.0.attn.hook_z", lambda z, hook: z)
    lens.model("Hi")
    return {}


def leaving_an_edit(lens):
    lens.weights.edit_permanently(lb.WeightEdit([(("o", 2), -lens.weights["o", 2])]))
    return {"metrics": {}}


@pytest.mark.parametrize(
    ("act", "failures"),
    [
        (lambda lens: {}, []),
        (unseeded, ["repeatable by seed", "unchanged by batching and padding"]),
        (unseeded_text, ["repeatable by seed", "unchanged by batching and padding"]),
        (centred_by_batch, ["unchanged by batching and padding"]),
        (hooking_past_the_stop, ["every hook fired"]),
        (leaving_a_hook, ["the model restored"]),
        (leaving_an_edit, ["the model restored"]),
        (lambda lens: {"objects": {"function": print}}, ["saved and loaded whole"]),
    ],
)
def test_each_check_catches_its_fault(act, failures):
    assert [name for name, fault in contract(Doing(act)).items() if fault] == failures


def test_the_helper_names_the_fault():
    with pytest.raises(AssertionError, match="repeatable by seed: the metric draw differs"):
        lb.check_study(Doing(unseeded))


@pytest.mark.slow
def test_a_new_plugin_installs_and_keeps_the_contract(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["new", "first-try"]) == 0
    assert len((tmp_path / "first-try/first_try/__init__.py").read_text().splitlines()) < 40
    assert [main(["new", name]) for name in ("first-try", "circuits", "json", "a b")] == [2] * 4

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        done = subprocess.run(
            [sys.executable, "-m", *arguments], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    python("pip", "install", "--quiet", "--target", "site", "./first-try")
    assert python("lens_binding", "check", "first-try").count("passed") == 5
    assert "2 passed" in python("pytest", "first-try", "--quiet")
