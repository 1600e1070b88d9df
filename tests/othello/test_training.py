from dataclasses import replace

import pytest
import safetensors.torch
import torch

import lens_binding as lb
from lens_othello import Games
from lens_othello.train import Training, orthogonalised

SMALL = {"layers": 2, "width": 32, "heads": 2, "mlp": 48, "batch": 8, "save_every": 4}


def weights(training):
    return safetensors.torch.load_file(training.out / "model.safetensors")


def test_it_learns_and_the_lens_runs_what_it_saved(tmp_path):
    training = Training(out=tmp_path, **SMALL | {"steps": 150, "save_every": 150})
    assert training.run() > 0.4  # a random token is legal about 14% of the time
    tokens, lens = torch.as_tensor(Games.random(3).tokens()[:, :30]), lb.attach(tmp_path)
    expected = training.logits(weights(training), tokens)[:, -1]
    torch.testing.assert_close(lens.logits(tokens), expected, atol=1e-4, rtol=0)
    assert lens.provenance()["shortcuts_dropped"] == {}


def test_resuming_changes_nothing(tmp_path):
    whole, broken = (Training(out=tmp_path / name, steps=10, **SMALL) for name in "ab")
    whole.run()
    broken.run(stop_after=6)
    assert not torch.equal(weights(whole)["lm_head.weight"], weights(broken)["lm_head.weight"])
    broken.run()
    torch.testing.assert_close(weights(broken), weights(whole), atol=0, rtol=0)
    with pytest.raises(lb.LensError, match='"steps": 10'):
        replace(whole, steps=20).run()


def test_orthogonalising_keeps_the_singular_vectors():
    matrix = torch.randn(48, 16)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    middle = left.T @ orthogonalised(matrix) @ right.T
    torch.testing.assert_close(middle, middle.diagonal().diag(), atol=1e-4, rtol=0)
    assert 0.6 < middle.diagonal().min() <= middle.diagonal().max() < 1.25
