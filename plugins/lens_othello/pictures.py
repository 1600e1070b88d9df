"""Boards and the squares' geometry, as figures."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from plotly.subplots import make_subplots
from torch import Tensor

import lens_binding as lb
from lens_othello import layout
from lens_othello.cases import PREDICTED, Cases, legal_squares, move_probabilities
from lens_othello.games import EMPTY, NEXT, PLAYABLE, Games, square_name
from lens_othello.probing import CLASS_NAMES
from lens_othello.states import prompts

FELT, BLACK, WHITE, GOLD, RED = "#3f8f63", "#15181d", "#fafafa", "#ffd34d", "#e5412d"
ROWS, COLUMNS = np.divmod(np.arange(64), 8)
NAMES = np.array([square_name(square) for square in range(64)])


def draw_game(game: Games, decoded: Mapping[str, Any]) -> lb.Figure:
    """One game's true boards beside those that each probe decodes, as (move, 64), with a slider."""
    boards = game.boards()[0]
    guesses = [boards, *(np.asarray(board) for board in decoded.values())]

    def traces(move: int) -> list[tuple[int, go.Scatter]]:
        drawn = []
        for panel, guess in enumerate(guesses):
            wrong = _marks(guess[move] != boards[move], "x", RED, 12)
            played = _marks(np.arange(64) == game.squares[0, move], "circle", GOLD, 9)
            discs = _discs(guess[move], game.black_is_next[0, move])
            drawn += [(panel, discs), (panel, wrong if panel else played)]
        return drawn

    n_moves = len(guesses[-1])
    figure = _boards(["True board", *decoded], traces(n_moves // 2))
    frames = ([trace for _, trace in traces(move)] for move in range(n_moves))
    figure.frames = [go.Frame(data=data, name=str(n)) for n, data in enumerate(frames, 1)]
    return lb.Figure.frames(
        "True and decoded boards",
        figure.update_layout(height=470),
        "The first test game. The gold dot is the latest move, and a cross is a wrong square.",
        label="After move",
        start=n_moves // 2,
    )


def draw_edit(cases: Cases, logits: Mapping[str, Tensor]) -> lb.Figure:
    """The first case. `logits` are (case, 61): the unedited model's, and then each edit's."""
    black_is_next, drawn = cases.games.black_is_next[0, cases.lengths[0] - 1], []
    for panel, values in enumerate(logits.values()):
        board = (cases.after if panel else cases.before)[:1]
        offered = PLAYABLE[(move_probabilities(values[0]) > PREDICTED).numpy()]
        drawn += [
            (panel, _discs(board[0], black_is_next)),
            (panel, _marks(np.isin(np.arange(64), cases.squares[0]), "square-open", RED, 27)),
            (panel, _marks(legal_squares(board)[0], "circle-open", WHITE, 18)),
            (panel, _marks(np.isin(np.arange(64), offered), "circle", GOLD, 9)),
        ]
    return lb.Figure.plot(
        "Legal moves before and after an edit",
        _boards(list(logits), drawn),
        f"The first test case, with {'black' if black_is_next else 'white'} to move. The edited "
        "squares are framed. A ring is a legal move on the board shown, and a gold dot is a move "
        f"to which the model gives more than {PREDICTED:.0%}.",
    )


def draw_attention(lens: lb.Lens, game: Games, layer: int, moves: int = 30) -> lb.Figure:
    prompt = prompts(game)[0][:moves]
    patterns = lens.capture([prompt], lb.Site("pattern", layer)).transpose(0, 1)
    return lb.Figure.attention(
        f"Attention over moves in layer {layer}",
        NAMES[game.squares[0, : len(prompt)]].tolist(),
        patterns,
        [lb.head_name((layer, head)) for head in range(len(patterns))],
        "The opening of the first test game. Each row is a move, and shows the moves it looks at.",
    )


def draw_maps(
    title: str, maps: Mapping[str, Any], caption: str, *, columns: int = 3, board: bool = True
) -> lb.Figure:
    """8 × 8 maps on one colour scale: over the squares of a `board`, or else plain matrices."""
    rows = -(-len(maps) // columns)
    figure = make_subplots(rows, columns, subplot_titles=list(maps), vertical_spacing=0.22 / rows)
    for index, values in enumerate(maps.values()):
        heatmap = go.Heatmap(
            z=np.asarray(values, float).reshape(8, 8).round(4).tolist(),
            x=list("abcdefgh" if board else "12345678"),
            y=list("12345678"),
            coloraxis="coloraxis",
            hovertemplate="%{x}, %{y}: %{z:.3f}<extra></extra>",
        )
        figure.add_trace(heatmap, 1 + index // columns, 1 + index % columns)
    figure.update_xaxes(type="category").update_yaxes(type="category", autorange="reversed")
    figure.update_annotations(font_size=13).update_coloraxes(colorscale="Viridis")
    return lb.Figure.plot(title, figure.update_layout(height=40 + 840 // columns * rows), caption)


def draw_isomap(roles: layout.Vectors) -> lb.Figure:
    x, y, z = layout.isomap(roles).round(4).T.tolist()
    ring = np.maximum(abs(ROWS - 3.5), abs(COLUMNS - 3.5))[PLAYABLE].tolist()
    points = go.Scatter3d(x=x, y=y, z=z, mode="markers+text", text=NAMES[PLAYABLE].tolist())
    points.marker = {"color": ring, "colorscale": "Viridis", "size": 5}
    return lb.Figure.plot(
        "Isomap of the square embeddings",
        go.Figure(points, {"height": 520}),
        "The 60 squares outside the centre, from 16 neighbours each, coloured by their distance "
        "from the centre. Drag to turn it.",
    )


def draw_binding(probe: lb.TPRProbe, activation: Float[Tensor, " width"], board: Any) -> lb.Figure:
    [roles], [fillers] = probe.roles_, probe.fillers_
    unbound = roles @ probe.binding(activation[None])[0]
    arrows = fillers - fillers.mean(0)
    arrows *= unbound.norm(dim=1).median() / arrows.norm(dim=1).max()
    points = torch.cat([unbound, arrows, torch.zeros(1, fillers.shape[1])])
    *flat, origin = lb.pca(points, 2).scores(points).numpy()
    plane, figure = np.array(flat), go.Figure(layout={"height": 460})
    for kind, (name, colour) in enumerate(zip(CLASS_NAMES, ("grey", RED, FELT), strict=True)):
        chosen, look = np.asarray(board) == kind, {"marker_color": colour, "legendgroup": name}
        x, y = plane[:64][chosen].T.tolist()
        figure.add_scatter(x=x, y=y, text=NAMES[chosen].tolist(), mode="markers", name=name, **look)
        x, y = np.stack([origin, plane[64 + kind]]).T.tolist()
        figure.add_scatter(x=x, y=y, mode="lines", showlegend=False, **look)
    return lb.Figure.plot(
        "What the binding matrix holds for each square",
        figure.update_yaxes(scaleanchor="x"),
        "Bᵀr for the 64 squares of one test position, coloured by what is truly there. The lines "
        "are the three fillers, centred and stretched. A square reads as the one that it lies "
        "furthest along.",
    )


def _boards(titles: Sequence[str], traces: Sequence[tuple[int, go.Scatter]]) -> go.Figure:
    figure = make_subplots(1, len(titles), subplot_titles=titles, horizontal_spacing=0.05)
    for panel, trace in traces:
        figure.add_trace(trace, 1, panel + 1)
    lines = {"tickvals": np.arange(0.5, 7).tolist(), "showgrid": True, "gridcolor": "#2f6f4c"}
    axis = {"tickvals": list(range(8)), "minor": lines, "showgrid": False, "zeroline": False}
    axis |= {"fixedrange": True, "constrain": "domain"}
    figure.update_xaxes(ticktext=list("abcdefgh"), range=[-0.5, 7.5], **axis)
    for panel in range(1, len(titles) + 1):
        rows = {"ticktext": list("12345678"), "range": [7.5, -0.5], **axis}
        figure.update_yaxes(col=panel, scaleanchor="x" if panel == 1 else f"x{panel}", **rows)
    figure.update_annotations(font_size=13)
    return figure.update_layout(height=370, plot_bgcolor=FELT, showlegend=False)


def _discs(board: np.ndarray, black_is_next: Any) -> go.Scatter:
    black = (board[board != EMPTY] == NEXT) == black_is_next
    return _marks(board != EMPTY, "circle", np.where(black, BLACK, WHITE).tolist(), 23)


def _marks(chosen: np.ndarray, symbol: str, colour: Any, size: int) -> go.Scatter:
    return go.Scatter(
        x=COLUMNS[chosen].tolist(),
        y=ROWS[chosen].tolist(),
        mode="markers",
        marker={"symbol": symbol, "color": colour, "size": size, "line_width": 2 * ("-" in symbol)},
        hoverinfo="skip",
    )
