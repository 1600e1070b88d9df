"""Figures as plain data, so that a saved run draws without its plugin."""

import html
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from lens_binding.errors import LensError
from lens_binding.results import report

BLUE, RED = "#2563b0", "#c2412d"
DIVERGING = [[0, RED], [0.5, "#fafafa"], [1, BLUE]]


@dataclass(frozen=True, repr=False)
class Figure:
    title: str
    caption: str
    library: Literal["plotly", "circuitsvis"]
    spec: Mapping[str, Any]

    def __repr__(self) -> str:
        return f"Figure({self.title!r})"

    def _repr_html_(self) -> str:
        return report.framed(report.render({"figures": [self]}))

    def showing_attention(self, attention: "Figure") -> "Figure":
        """This plot, in which a click shows the head that a point's `customdata` names."""
        return replace(self, spec={**self.spec, "attention": attention.spec["rows"][0]})

    @property
    def libraries(self) -> set[str]:
        return {self.library, *["circuitsvis"] * ("attention" in self.spec)}

    @staticmethod
    def plot(title: str, figure: Any, caption: str = "") -> "Figure":
        """Any plotly figure. Its labels show as typed; only its hover templates are markup."""
        spec = json.loads(figure.to_json())
        spec["layout"].pop("template", None)  # the report has a look of its own
        return Figure(title, caption, "plotly", _as_text(spec))

    @staticmethod
    def frames(
        title: str, figure: Any, caption: str = "", *, label: str, start: int = 0
    ) -> "Figure":
        """A plotly figure with a slider over its named frames. Its data is frame `start`'s."""
        at_once = {"mode": "immediate", "frame": {"duration": 0}, "transition": {"duration": 0}}
        steps = [
            {"label": frame.name, "method": "animate", "args": [[frame.name], at_once]}
            for frame in figure.frames
        ]
        slider = {"steps": steps, "active": start, "currentvalue": {"prefix": f"{label} "}}
        return Figure.plot(title, figure.update_layout(sliders=[slider]), caption)

    @staticmethod
    def heatmap(
        title: str,
        values: Any,
        caption: str = "",
        *,
        label: str = "value",
        columns: Sequence[str] | None = None,
        marked: Sequence[tuple[int, int]] = (),
        limit: float | int | None = None,
    ) -> "Figure":
        """A two-dimensional DataArray, coloured about zero, with the `marked` cells ringed.

        The colours run out at ±`limit`, or else at the largest value.
        """
        import plotly.graph_objects as go

        rows_name, columns_name = map(str, values.dims)
        row_labels = [str(row) for row in values[rows_name].values]
        names = list(columns or map(str, values[columns_name].values))
        hover = html.escape(f"{rows_name} %{{y}}, {columns_name} %{{text}}: %{{z:.3f}}")
        figure = go.Figure(
            go.Heatmap(
                z=_rounded(values),
                y=row_labels,
                text=[names] * len(row_labels),
                colorscale=DIVERGING,
                **({"zmid": 0} if limit is None else {"zmin": -limit, "zmax": limit}),
                xgap=1,
                ygap=1,
                colorbar={"title": {"text": label, "side": "right"}, "thickness": 12},
                hovertemplate=hover + "<extra></extra>",
            )
        )
        for row, column in marked:
            box = {"x0": column - 0.5, "x1": column + 0.5, "y0": row - 0.5, "y1": row + 0.5}
            figure.add_shape(type="rect", line={"color": "#1b2430", "width": 1.5}, **box)
        ticks = {"tickvals": list(range(len(names))), "ticktext": names}
        figure.update_xaxes(title=columns_name, showgrid=False, zeroline=False, **ticks)
        figure.update_yaxes(title=rows_name, type="category", autorange="reversed", showgrid=False)
        figure.update_layout(height=min(900, max(320, 130 + 26 * len(row_labels))))
        return Figure.plot(title, figure, caption)

    @staticmethod
    def lines(
        title: str,
        values: Any,
        caption: str = "",
        *,
        label: str = "value",
        dashed: Any = (),
        log: bool = False,
    ) -> "Figure":
        """A DataArray of (series, x), one line a series. Dash the series that are controls."""
        import plotly.graph_objects as go

        series_name, x_name = map(str, values.dims)
        figure = go.Figure(layout={"height": 380, "hovermode": "x unified", "showlegend": True})
        for name, row in zip(values[series_name].values.tolist(), values.values, strict=True):
            look = {"mode": "lines", "line_dash": "dash"} if name in dashed else {}
            x = values[x_name].values.tolist()
            figure.add_scatter(x=x, y=_rounded(row), name=str(name), **look)
        figure.update_xaxes(
            title=x_name, **({"type": "log", "dtick": 1} if log else {})
        ).update_yaxes(title=label)
        return Figure.plot(title, figure, caption)

    @staticmethod
    def attention(
        title: str, tokens: Sequence[str], patterns: Any, names: Sequence[str], caption: str = ""
    ) -> "Figure":
        """CircuitsVis attention patterns, from (head, query, key)."""
        if np.shape(patterns) != (len(names), len(tokens), len(tokens)):
            raise LensError(f"{title!r} needs one square pattern over its tokens for each name.")
        props = {
            "tokens": list(tokens),
            "attention": _rounded(patterns),
            "attentionHeadNames": list(names),
        }
        return Figure(title, caption, "circuitsvis", {"view": "AttentionHeads", "rows": [props]})

    @staticmethod
    def tokens(
        title: str, texts: Sequence[Sequence[str]], values: Sequence[Any], caption: str = ""
    ) -> "Figure":
        """CircuitsVis coloured tokens: texts on one scale, blue above zero and red below."""
        if [len(tokens) for tokens in texts] != [len(row) for row in values]:
            raise LensError(f"{title!r} needs one value for each token.")
        limit = max(float(np.nanmax(np.abs(np.asarray(row)), initial=1e-9)) for row in values)
        scale = {"minValue": -limit, "maxValue": limit, "positiveColor": BLUE, "negativeColor": RED}
        rows = [
            {"tokens": list(tokens), "values": _rounded(row), **scale}
            for tokens, row in zip(texts, values, strict=True)
        ]
        return Figure(title, caption, "circuitsvis", {"view": "ColoredTokens", "rows": rows})


def _rounded(values: Any) -> list[Any]:
    numbers = np.asarray(values).astype(np.float64).round(5)
    return np.where(np.isfinite(numbers), numbers, np.array(None)).tolist()


def _as_text(node: Any) -> Any:
    """Escape every label, since plotly reads tags such as <a href> in them."""
    if isinstance(node, dict):
        return {k: v if k.endswith("template") else _as_text(v) for k, v in node.items()}
    if isinstance(node, list):
        return [_as_text(item) for item in node]
    return html.escape(node, quote=False) if isinstance(node, str) else node
