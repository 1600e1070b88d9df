"""Which heads write the discs' colours, and which read them?"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

import lens_binding as lb
from lens_othello.games import NEXT, OTHER, PLAYABLE, Games
from lens_othello.probing import square_directions
from lens_othello.states import prompts
from lens_othello.studies.base import TINY, OneLayerStudy

EARLIEST, LATEST = 8, 50  # moves, between which games branch


@dataclass(frozen=True, kw_only=True)
class Trace(lb.TraceStudy, OneLayerStudy):
    """Trace the board's colours to the heads that write them and read them."""

    draws: int = 5

    presets: ClassVar[lb.Presets] = {"tiny": TINY | {"top": 2, "draws": 1}}

    def run(self, lens: lb.Lens) -> lb.Result:
        before_the_last = range(max(1, lens.shape.n_layers - 1))  # which no head could read
        _, probes = self.probe_layers(lens, before_the_last if self.layer is None else [self.layer])
        layer, directions = probes.layer, square_directions(probes.best)
        colours = directions[..., NEXT] - directions[..., OTHER]
        return self.confirm(
            lens,
            lb.Subspace(colours, lb.residual(layer), lens.name),
            self._branching(self.validation_games()),
            self._branching(self.test_games),
            name="the discs' colours",
            note=f"{self.describe()} Two games differ in their last move, and each is scored by "
            "the moves that are legal in it alone.",
        )

    def _branching(self, games: Games) -> lb.Aligned:
        rng, rows = np.random.default_rng(self.seed), []
        legal, transcripts = games.legal_tokens(), games.transcripts()
        for game, tokens in enumerate(prompts(games)):
            turn = min(int(rng.integers(EARLIEST, LATEST)), len(tokens) - 1)
            others = np.setdiff1d(np.flatnonzero(legal[game, turn - 1]), tokens[turn])
            if turn and len(others):
                rows.append(
                    (game, turn, tokens[: turn + 1], [*tokens[:turn], int(rng.choice(others))])
                )
        pairs = []
        branches = Games.replay([PLAYABLE[np.array(row[-1]) - 1].tolist() for row in rows])
        for (game, turn, own, other), after in zip(rows, branches.legal_tokens(), strict=True):
            # The two squares just played on are left out, since no colour is needed to tell those.
            mine, theirs = (
                set(np.flatnonzero(x).tolist()) - {own[-1], other[-1]}
                for x in (legal[game, turn], after[turn])
            )
            if mine - theirs and theirs - mine:
                pairs.append((own, other, mine - theirs, theirs - mine, transcripts[game]))
        if not pairs:
            raise lb.LensError(
                "No game has a choice that changes the legal moves. Add longer ones."
            )
        return lb.Aligned(lb.Pairs(*zip(*pairs, strict=True)), lb.Last())
