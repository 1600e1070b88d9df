"""The studies find boards that are planted, or that our model learnt, and none in noise."""

import functools
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cosine

import lens_binding as lb
import plain_othello
import tiny
from lens_binding.cli import main
from lens_othello import Cases, Games, States, editing, layout, load_model
from lens_othello.cases import legal_squares
from lens_othello.games import PLAYABLE
from lens_othello.network import Network
from lens_othello.probing import Fitter, role_rank_within

QUICK = {"n_train": 60, "n_validation": 10, "n_test": 30, "steps": 40}
ROWS, COLUMNS = torch.arange(64) // 8, torch.arange(64) % 8


def verdicts(result):
    return [claim.verdict for claim in result.claims]


@functools.cache
def random_lens(width=16):
    network = Network(layers=2, width=width, heads=2, mlp=8)
    model = lb.build_gpt2("random", network.config(), network.initial_weights(0))
    return lb.attach(model, progress=False)


@functools.cache
def bundled():
    return lb.attach(load_model(hooked=tiny.HAS_HOOKED), progress=False)


def planted(monkeypatch, roles):
    """A random model whose layer 1 is the board bound to these roles, unless it is 'untrained'."""
    lens, fillers = random_lens(128), torch.tensor([[1.0, 0], [-0.5, 0.87], [-0.5, -0.87]])
    capture, active = lens.capture, [True]

    def planting(prompts, sites, *args):
        found = capture(prompts, sites, *args)
        if isinstance(sites, list) and lb.Site("resid_post", 1) in sites and active:
            games = Games.replay([PLAYABLE[np.array(prompt) - 1].tolist() for prompt in prompts])
            binding = roles.T @ fillers[States(games, {}).boards.long()]
            residual = found[sites.index(lb.Site("resid_post", 1))].normal_(0, 0.01)
            residual[:, : 2 * roles.shape[1]] += binding.flatten(1)
        return found

    @contextmanager
    def untrained(seed):
        active.clear()
        yield
        active.append(True)

    monkeypatch.setattr(lens, "capture", planting)
    monkeypatch.setattr(lens, "untrained", untrained)
    return lens


def test_a_planted_board_is_read(monkeypatch):
    result = planted(monkeypatch, torch.eye(64)).run("othello", role_rank=64, **QUICK)
    assert verdicts(result) == ["not supported", "supported", "supported"]
    assert result.metrics["layer"] == 1
    assert min(result.metrics[f"{n}_accuracy"] for n in ("linear", "tpr", "trilinear")) > 0.99
    assert result.arrays["cosines"].sel(probe="bilinear").mean() > 0.6


def test_a_random_model_holds_no_board():
    assert verdicts(random_lens().run("othello", **QUICK))[:2] == ["not supported"] * 2


def test_the_rank_sweep(monkeypatch):
    noise = random_lens().run("othello.ranks", ranks=(), **QUICK)
    assert verdicts(noise)[1] == "not supported"
    roles = torch.linalg.qr(torch.randn(64, 40)).Q
    result = planted(monkeypatch, roles).run("othello.ranks", ranks=(4,), role_rank=40, **QUICK)
    assert verdicts(result) == ["supported"] * 2
    assert result.arrays["accuracy"].sel(probe="bilinear TPR").diff("role_rank") > 0.1
    assert result.tables["Squares right, %"].parameters[40] == 129 * 80 + 64 * 40 + 6


@pytest.mark.slow
def test_the_geometry_study(monkeypatch):
    sizes = QUICK | {"n_train": 24, "steps": 50, "role_rank": 8, "layer": 1}
    waves = torch.tensor([[1, 0], [0, 1], [2, 0], [0, 2.0]]) @ torch.stack([ROWS, COLUMNS]).float()
    roles = torch.cat([(waves * np.pi / 4).cos(), (waves * np.pi / 4).sin()]).T
    result = planted(monkeypatch, roles).run("othello.geometry", **sizes)
    assert verdicts(result) == ["supported"] * 4
    r2 = result.arrays["gap_r2"].mean("repeat")
    assert r2.sel(source="shuffled squares").max() < 0.05
    monkeypatch.undo()
    assert "supported" not in verdicts(random_lens().run("othello.geometry", **sizes))[1::2]


def test_layout_measures():
    vectors = torch.randn(64, 5)
    assert layout.gap_table(vectors)[7, 7] == pytest.approx(
        1 - (cosine(vectors[0], vectors[63]) + cosine(vectors[7], vectors[56])) / 2, abs=1e-5
    )
    distances = torch.cdist(*[torch.stack([ROWS, COLUMNS], 1).double()] * 2)
    smooth = torch.linalg.cholesky((-distances).exp())
    assert layout.gap_r2(smooth) == pytest.approx(1)
    assert layout.neighbours(smooth)["adjacent"] == pytest.approx(1)
    assert layout.gap_r2(layout.shuffled(smooth, 0)) < 0.06
    free = [layout.gauge_free(v) for v in (vectors, layout.in_random_gauge(vectors, 0))]
    np.testing.assert_allclose(*map(layout.gram, free), atol=1e-4)


def test_sizes_match_the_papers():
    assert role_rank_within(0.58, 512) == 52


@pytest.mark.parametrize("n", [1, 4])
def test_cases_follow_the_rules(n):
    cases = Cases.draw(Games.random(60), 60, n)
    assert len(set(cases.games.transcripts())) == 60
    assert ((cases.before != cases.after).sum(1) == n).all()
    assert 0.25 < (cases.targets == 0).all(1).mean() < 0.75
    for prompt, before, after in zip(cases.prompts, cases.before, cases.after, strict=True):
        moves = iter(PLAYABLE[np.array(prompt) - 1])
        game = plain_othello.play(lambda legal, moves=moves: next(moves))
        _, board, colour, old = [next(game) for _ in prompt][-1]
        assert [[0, -colour, colour][square] for square in before] == board
        changed = [[0, -colour, colour][square] for square in after]
        new = plain_othello.legal(changed, colour) or plain_othello.legal(changed, -colour)
        assert np.flatnonzero(legal_squares(after[None])).tolist() == new != old


def test_the_baseline_knows_who_placed_each_disc():
    games = Games.random(20)
    features = States(games, {}).move_list()
    for state, (game, move) in enumerate(zip(*States(games, {}).where, strict=True)):
        square = games.squares[game, move]
        assert features[state, 128 + int(square)] == 1
        assert features[state, :128].sum() == move + 5
        assert features[state, int(square)] == (games[game].boards()[0, move, square] == 2)


def test_edits_do_what_their_formulas_say():
    x, boards = torch.randn(500, 200), torch.randint(3, (500, 64))
    tpr = Fitter(5).tpr(x, boards, 10)
    [roles], [fillers] = tpr.roles_, tpr.fillers_
    moved = tpr.binding(x + editing.rebinding(tpr)[9, 1, 2]) - tpr.binding(x)
    torch.testing.assert_close(moved[0], roles[9].outer(fillers[2] - fillers[1]), atol=1e-3, rtol=0)
    vectors = torch.randn(64, 3, 200)
    summed = vectors[torch.arange(64), boards].sum(1)
    change = editing.encoding(summed, boards)[9, 1, 2]
    torch.testing.assert_close(change, vectors[9, 2] - vectors[9, 1], atol=1e-2, rtol=0)


@pytest.fixture(scope="module")
def edited():
    sizes = {"cases": 25, "scales": (0.1, 0.2), "emphases": 2, "n_train": 150}
    return bundled().run("othello.edit", **QUICK | sizes)


@pytest.mark.slow
def test_edits_steer_the_bundled_model_and_no_random_one(edited):
    assert verdicts(edited)[:3] == ["supported"] * 3
    noise = random_lens().run("othello.edit", cases=25, scales=(0.1,), emphases=1, **QUICK)
    assert "supported" not in verdicts(noise)


@pytest.mark.slow
def test_a_saved_editor_works_through_plain_hooks(edited, tmp_path):
    editor = lb.load(edited.save(tmp_path / "run")).objects["TPR"]
    lens, cases = bundled(), Cases.draw(Games.random(1, seed=9), 1, 2)
    recipes, tokens = editor.recipes(editor.steps(cases), 0.2, 2), torch.tensor(cases.prompts)
    logits = lens.model.run_with_hooks(tokens, fwd_hooks=lens.fwd_hooks(recipes, cases.prompts))
    torch.testing.assert_close(logits[:, -1], lens.logits(tokens, under=recipes), atol=1e-3, rtol=0)
    offered = set(PLAYABLE[logits[0, -1, 1:].softmax(0) > 0.01])
    legal = set(np.flatnonzero(legal_squares(cases.after)))
    assert cases.errors(lens, [[], recipes])[0, 1] == len(offered ^ legal)


@pytest.mark.slow
def test_test_games_choose_nothing_and_copies_count_once():
    one, other = (
        random_lens().run("othello", data=games, **QUICK)
        for games in (["f5d6c3"] * 12, Games.random(12))
    )
    assert torch.equal(one.objects["bilinear"].weights_, other.objects["bilinear"].weights_)
    assert [result.claims[1].n_units for result in (one, other)] == [1, 12]


@pytest.mark.browser
@pytest.mark.slow
def test_the_command_on_tournament_games(outside_data, tmp_path, open_page):
    flags = ["--n-train=150", "--n-validation=10", "--n-test=40", "--steps=60", "--quiet"]
    games = str(outside_data / "othello/tournament-2021.pgn")
    assert main(["run", "othello", "--data", games, "--out", str(tmp_path / "run"), *flags]) == 0
    result = lb.load(tmp_path / "run")
    assert result.metrics["legal_move_rate"] > 0.97
    assert verdicts(result)[:2] == ["supported"] * 2
    page = open_page((tmp_path / "run/report.html").read_text())
    discs = page.locator("#figure-1 .scatterlayer .trace").first.locator("path.point")
    assert discs.count() == 34
    page.locator("#figure-1 .slider-rail-touch-rect").click(position={"x": 1, "y": 10})
    page.wait_for_function("document.querySelector('#figure-1').textContent.includes('move 1')")
    page.wait_for_timeout(300)
    assert discs.count() == 5


def test_bad_requests(lens):
    with pytest.raises(lb.LensError, match="is no Othello-GPT"):
        lens.run("othello")
    for message, (study, params) in {
        "game 2, move 2 \\(a1\\) is illegal": ("othello", {"data": ["f5d6", "f5a1"]}),
        "Add longer games": ("othello.edit", {"data": ["f5d6"]}),
        "role_rank is 65": ("othello", {"role_rank": 65}),
        "names layer 9": ("othello.ranks", {"layer": 9}),
    }.items():
        with pytest.raises(lb.LensError, match=message):
            random_lens().run(study, **params)


@pytest.mark.slow
def test_the_colours_are_traced_in_our_model_and_not_in_a_random_one():
    sizes = QUICK | {"n_train": 200, "n_validation": 40, "n_test": 80, "draws": 2}
    assert verdicts(bundled().run("othello.trace", layer=3, **sizes))[:2] == ["supported"] * 2
    assert verdicts(random_lens(96).run("othello.trace", layer=0, **sizes))[2] == "not supported"
