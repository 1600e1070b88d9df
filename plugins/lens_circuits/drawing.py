"""A circuit as a graph, from the embedding at the bottom to the logits at the top."""

from dataclasses import replace
from typing import Any

import numpy as np
import plotly.graph_objects as go

import lens_binding as lb
from lens_circuits.circuit import Circuit

MOST_EDGES = 80
COLOURS = {"q": "#2563b0", "k": "#17693f", "v": "#c98a12", "MLP or logits": "#7b8594"}


def draw_circuit(lens: lb.Lens, circuit: Circuit, prompt: Any) -> lb.Figure:
    """Its best edges. Choosing a head shows that head's attention on the prompt."""
    shown = replace(circuit, edges=circuit.edges[:MOST_EDGES])
    lines = [(s, owner, r, score) for s, r, score in shown.edges for owner in shown.owners(r)]
    nodes = list(dict.fromkeys(name for line in lines for name in line[:2]))
    places = _places(nodes, lens.shape.n_layers)
    strongest = max((abs(score) for *_, score in lines), default=0) or 1.0

    figure = go.Figure(layout={"height": 680, "hovermode": "closest", "legend_itemclick": False})
    for sender, owner, receiver, score in reversed(lines):
        strength = (abs(score) / strongest) ** 0.5
        colour = COLOURS.get(receiver[-1], COLOURS["MLP or logits"])
        figure.add_scatter(
            **dict(zip("xy", zip(places[sender], places[owner], strict=True), strict=True)),
            mode="lines",
            line={
                "color": colour,
                "width": 0.6 + 5 * strength,
                "dash": "solid" if score > 0 else "dot",
            },
            opacity=0.3 + 0.6 * strength,
            hoverinfo="skip",
            showlegend=False,
        )
    for name, colour in COLOURS.items():
        figure.add_scatter(x=[None], y=[None], mode="lines", line_color=colour, name=f"into {name}")
    figure.add_scatter(
        x=[places[name][0] for name in nodes],
        y=[places[name][1] for name in nodes],
        text=nodes,
        customdata=nodes,
        mode="markers+text",
        marker={"size": 40, "color": "white", "line": {"color": "#1b2430", "width": 1}},
        textfont_size=11,
        hoverinfo="text",
        showlegend=False,
    )
    figure.update_xaxes(visible=False, range=[0, 1]).update_yaxes(visible=False)
    plot = lb.Figure.plot(
        "The circuit",
        figure,
        f"The best {len(shown)} of its {len(circuit)} edges. Wider ones matter more, and dotted "
        "ones work against the answer. Click a head to see where it looks.",
    )
    heads = [head for name in nodes if (head := lb.parse_head(name))]
    return plot.showing_attention(lb.draw_attention(lens, prompt, heads)) if heads else plot


def _places(nodes: list[str], n_layers: int) -> dict[str, tuple[float, float]]:
    """A row for each layer in use, shifted a little so that no edge hides behind a node."""

    def layer(name: str) -> int:
        ends = {"embed": -1, "logits": n_layers}
        return ends[name] if name in ends else int(name.removeprefix("mlp ").partition(".")[0])

    places = {}
    for height, own in enumerate(sorted(set(map(layer, nodes)))):
        row = sorted((n for n in nodes if layer(n) == own), key=lambda n: (len(n), n))
        shift = 0.3 * np.sin(2.4 * height)
        for index, name in enumerate(row):
            places[name] = (index + 1 + shift) / (len(row) + 1), height + 0.25 * ("mlp" in name)
    return places
