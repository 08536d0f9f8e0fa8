"""Explanations as columns of a file, a line for each neighbour, or as text for people to read."""

import numpy as np

from knnd._data.arrow import to_arrow
from knnd._data.display import beside
from knnd.messages import QueryResponse
from knnd.results import Explanation
from knnd.values import Array, Table
from knnd_cli.files.writing import Columns
from knnd_cli.terminal import abridged, table_lines

_MOST_COLUMNS, _MOST_CAUSES = 8, 3


def _explanation(reply: QueryResponse) -> Explanation:
    return Explanation(**vars(reply.neighbors), predictions=reply.predictions)


def as_columns(reply: QueryResponse, places: list[str], inputs: Columns) -> Columns:
    table = _explanation(reply)._table()
    rows = to_arrow(table.pop("row"))
    own = {"place": to_arrow(np.array(places, object)).take(rows)}
    own |= {f"input_{name}": column.take(rows) for name, column in inputs.items()}
    return beside(own, {name: to_arrow(column) for name, column in table.items()})


def _by_feature(shares: Table) -> tuple[list[str], Array]:
    """Names, and an array of [row, neighbour, feature]."""
    first = next(iter(shares.values()))
    if first.ndim == 3:
        return [f"column {at + 1}" for at in range(first.shape[2])], first
    return list(shares), np.stack(list(shares.values()), axis=2)


def _causes(names: list[str], shares: Array) -> str:
    largest = (-shares).argsort(kind="stable")[:_MOST_CAUSES]
    return ", ".join(f"{names[at]} {shares[at]:.0%}" for at in largest if shares[at] >= 0.005)


def as_text(reply: QueryResponse, places: list[str], asked: Table, every: bool) -> list[str]:
    """A paragraph for each row. Without `every`, many features give way to the weightiest."""
    why = _explanation(reply)
    names, shares = _by_feature(why.shares or {})
    columns = dict(why.columns or {})
    if not every and len(columns) > _MOST_COLUMNS:
        weightiest = [names[at] for at in (-shares.sum(axis=(0, 1))).argsort(kind="stable")]
        ranked = [*(n for n in columns if n not in names), *(n for n in weightiest if n in columns)]
        columns = {name: columns[name] for name in ranked[:_MOST_COLUMNS]}
    answers = {"label": why.labels, "target": why.targets}
    shown = beside({"id": why.ids, "distance": why.distances}, answers)
    paragraphs = []
    for row, place in enumerate(places):
        table = {name: ["", *map(abridged, column[row])] for name, column in shown.items()}
        if why.weights is not None:
            table["vote"] = ["", *(f"{share:.0%}" for share in why.weights[row])]
        table["id"][0] = "(this row)"
        values = {
            name: [abridged(asked[name][row]) if name in asked else "", *map(abridged, column[row])]
            for name, column in columns.items()
        }
        causes = ["", *(_causes(names, own) for own in shares[row])] if len(names) > 1 else None
        table = beside(table, values, {"distance is due to": causes})
        title = place if why.predictions is None else f"{place}: {abridged(why.predictions[row])}"
        lines = table_lines([title], []) + table_lines(
            list(table), zip(*table.values(), strict=True), "  "
        )
        paragraphs.append("\n".join(lines) + "\n\n")
    return paragraphs
