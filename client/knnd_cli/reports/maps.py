"""A model's points on a plane, with decision regions or density behind them."""

__lazy_modules__ = ["scipy.spatial"]

from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy.spatial import Voronoi

import knnd
from knnd._data.names import match_name
from knnd.errors import show_all
from knnd.values import Array, Sparse
from knnd_cli.reports.charts import canvas, label

_POINTS, _DOTS, _CELLS, _GRID = 5000, 1500, 600, 320
_MOST_IN_LEGEND = 20


def _numbers(rows: knnd.Rows, info: knnd.ModelInfo) -> tuple[list[str], Array]:
    points = rows.points
    if isinstance(points, dict):
        drawn = [column for column in info.columns if column.kind in ("number", "vector")]
        names = [
            c.name if c.kind == "number" else f"{c.name} {at + 1}"
            for c in drawn
            for at in range(c.size)
        ]
        matrix = np.column_stack([np.empty((len(rows), 0)), *(points[c.name] for c in drawn)])
    elif isinstance(points, Sparse) or points.ndim == 1:
        names, matrix = [], np.empty((len(rows), 0))
    else:
        names, matrix = [f"column {at}" for at in range(1, points.shape[1] + 1)], points
    if not names or len(matrix) < 3:
        raise knnd.InvalidInput("this picture needs a column of numbers, and at least 3 points")
    matrix = matrix.astype(np.float64)
    return names, np.where(matrix == matrix, matrix, np.nan_to_num(np.nanmean(matrix, axis=0)))


@dataclass(frozen=True)
class Plane:
    """A sample of the points, in two dimensions."""

    info: knnd.ModelInfo
    rows: knnd.Rows
    places: Array
    units: Array
    """What each axis is divided by when distances are measured."""
    axes: list[str]
    remark: str

    @classmethod
    def of(cls, model: knnd.Model, info: knnd.ModelInfo, columns: list[str]) -> Plane:
        rows = model.get(sample=_POINTS)
        names, matrix = _numbers(rows, info)
        weights = {column.name: column.weight for column in info.columns}
        units = (
            np.where(matrix.std(axis=0) > 0, matrix.std(axis=0), 1)
            if info.scale != "none"
            else np.ones(len(names))
        )
        units = units / [weights.get(name) or 1 for name in names]
        remark = f"A sample of {len(rows):,} points. " if len(rows) < info.count else ""
        if len(names) == 1:
            names = [*names, ""]
            matrix = np.column_stack([matrix, np.zeros(len(matrix))])
            units = np.append(units, 1e12)
        if columns or len(names) == 2:
            found = [
                match_name(c, names)
                or (names[int(c) - 1] if c.isdecimal() and 0 < int(c) <= len(names) else None)
                for c in columns or names
            ]
            if len(set(found)) != 2 or None in found:
                raise knnd.InvalidInput(f"--columns takes two of {show_all(names, 20)}")
            chosen = [names.index(name) for name in found if name is not None][
                :: -1 if info.metric == "haversine" and not columns else 1
            ]
            remark += "Refitted on these two columns alone." if info.dimensions > 2 else ""
            return cls(
                info,
                rows,
                matrix[:, chosen],
                units[chosen],
                [label(names[at]) for at in chosen],
                remark,
            )
        used = [weights.get(name, 1) > 0 for name in names]
        scaled = np.where(used, (matrix - matrix.mean(axis=0)) / units, 0.0)
        left, strengths, _ = np.linalg.svd(scaled, full_matrices=False)
        shares = strengths**2 / max((strengths**2).sum(), 1e-300)
        axes = [f"principal component {at + 1} ({shares[at]:.0%} of the variance)" for at in (0, 1)]
        remark += f"A projection of {len(names):,} columns of numbers; the model is refitted on it."
        return cls(info, rows, left[:, :2] * strengths[:2], np.ones(2), axes, remark)

    def draw(self, title: str) -> tuple[Figure, Any, Array, list[float]]:
        """A figure, a grid of queries over it, and the grid's extent."""
        low, high = np.quantile(
            self.places, [0.002, 0.998] if len(self.places) > 500 else [0, 1], axis=0
        )
        margin = np.where(high > low, 0.06 * (high - low), 1)
        low, high = low - margin, high + margin
        figure, axes = canvas(f"{self.info.name}: {title}", self.axes[0], self.axes[1], (8, 6))
        figure.supxlabel(self.remark, fontsize=8, color="dimgrey")
        axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
        grid = np.stack(np.meshgrid(*np.linspace(low, high, _GRID).T), axis=-1).reshape(-1, 2)
        return figure, axes, grid / self.units, [low[0], high[0], low[1], high[1]]


def _backdrop(axes: Any, values: Array, extent: list[float], **style: Any) -> Any:
    return axes.imshow(
        values.reshape(_GRID, _GRID, *values.shape[1:]),
        origin="lower",
        extent=extent,
        aspect="auto",
        **style,
    )


def _voronoi(axes: Any, plane: Plane, extent: list[float]) -> None:
    # Four far-off corners close every cell that is in view.
    centre = np.mean(np.reshape(extent, (2, 2)), axis=1) / plane.units
    reach = np.ptp(plane.places / plane.units) + 1
    corners = centre + 10 * reach * np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]])
    cells = Voronoi(
        np.vstack([np.unique(plane.places, axis=0) / plane.units, corners]), qhull_options="QJ"
    )
    edges = [
        cells.vertices[ridge] * plane.units for ridge in cells.ridge_vertices if -1 not in ridge
    ]
    axes.add_collection(
        LineCollection(
            edges, colors="dimgrey", linewidths=0.4 if len(plane.places) < _CELLS else 0.1
        )
    )


def regions(plane: Plane, k: int) -> Figure:
    rows, info = plane.rows, plane.info
    if info.multilabel:
        raise knnd.InvalidInput("regions need one label for each row; try --kind k")
    figure, axes, grid, extent = plane.draw(
        f"predictions with k = {k}" + (", and Voronoi cells" if k == 1 else "")
    )
    targets = None if rows.targets is None else rows.targets.reshape(len(rows), -1)[:, 0]
    metric = "manhattan" if info.metric == "manhattan" and k > 1 else "euclidean"
    with knnd.embedded() as client:
        flat = client.fit(
            "plane",
            plane.places / plane.units,
            labels=rows.labels,
            targets=targets,
            k=k,
            weights=info.weights,
            metric=metric,
        )
        predicted, classes = flat.predict(grid), flat.classes
    dots = np.random.default_rng(0).permutation(len(rows))[:_DOTS]
    style = {
        "s": 22 if len(dots) < 400 else 9,
        "edgecolors": "black",
        "linewidths": 0.3,
        "zorder": 3,
    }
    if targets is not None:
        limits = {"vmin": targets.min(), "vmax": targets.max()}
        figure.colorbar(
            _backdrop(axes, predicted, extent, **limits),
            label=label((*info.answer_names, "target")[0]),
        )
        axes.scatter(*plane.places[dots].T, c=targets[dots], **limits, **style)
    elif classes is not None and rows.labels is not None:
        palette = matplotlib.colormaps["tab10" if len(classes) <= 10 else "tab20"]
        colours = palette(np.arange(len(classes)) % palette.N)
        _backdrop(axes, colours[classes.searchsorted(predicted)], extent, alpha=0.35)
        axes.scatter(
            *plane.places[dots].T, c=colours[classes.searchsorted(rows.labels[dots])], **style
        )
        if len(classes) <= _MOST_IN_LEGEND:
            keys = [Line2D([], [], marker="o", linestyle="", color=colour) for colour in colours]
            figure.legend(
                keys,
                [f" {label(name)}" for name in classes],
                loc="outside right upper",
                title=label((*info.answer_names, "class")[0]),
            )
    if k == 1:
        _voronoi(axes, plane, extent)
    return figure


def density(plane: Plane) -> Figure:
    figure, axes, grid, extent = plane.draw("Gaussian density")
    with knnd.embedded() as client:
        values = client.fit("plane", plane.places / plane.units).density(grid) / plane.units.prod()
    figure.colorbar(_backdrop(axes, values, extent, cmap="magma_r"), label="density")
    axes.scatter(
        *plane.places[:: len(plane.places) // _DOTS + 1].T,
        s=3,
        color="teal",
        alpha=0.5,
        linewidths=0,
    )
    return figure
