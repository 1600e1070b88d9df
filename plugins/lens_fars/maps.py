"""The texts on a plane, coloured by concept and by form."""

import numpy as np
from plotly.colors import qualitative
from plotly.subplots import make_subplots

import lens_binding as lb
from lens_fars.crossfit import held_out
from lens_fars.reading import Vectors
from lens_fars.subspaces import Finder, principal_axes
from lens_fars.texts import Texts


def draw_maps(x: Vectors, texts: Texts, find: Finder, layer: int) -> list[lb.Figure]:
    inside = np.empty_like(x)
    for fit, test in held_out(texts):
        basis = find(x[fit], texts.concepts[fit], texts.forms[fit])
        inside[test] = (x[test] - x[fit].mean(0)) @ basis @ basis.T
    planes = {"The whole residual stream": _plane(x), "Inside FARS, cross-fitted": _plane(inside)}
    caption = (
        f"The first two principal components at layer {layer}. On the right, each text is first "
        "projected on a subspace that has seen neither its form nor its instance."
    )
    return [_coloured(planes, texts, by, caption) for by in ("concept", "form")]


def _plane(x: np.ndarray) -> np.ndarray:
    return np.pad((x - x.mean(0)) @ principal_axes(x, 2), ((0, 0), (0, 2)))[:, :2].round(3)


def _coloured(planes: dict[str, np.ndarray], texts: Texts, by: str, caption: str) -> lb.Figure:
    figure = make_subplots(1, len(planes), subplot_titles=list(planes))
    notes = (texts.table.concept + ", " + texts.table.form).to_numpy(str)
    for number, (name, rows) in enumerate(texts.table.groupby(by, sort=False).indices.items()):
        colour = qualitative.Dark24[number % len(qualitative.Dark24)]
        look = {"mode": "markers", "marker_color": colour, "hoverinfo": "text", "legendgroup": name}
        for column, plane in enumerate(planes.values(), 1):
            x, y = plane[rows].T.tolist()
            labels = {"name": name, "text": notes[rows].tolist(), "showlegend": column == 1}
            figure.add_scatter(x=x, y=y, row=1, col=column, **labels, **look)
    figure.update_annotations(font_size=13).update_layout(height=500, legend_y=1.08)
    return lb.Figure.plot(f"The texts by {by}", figure, caption)
