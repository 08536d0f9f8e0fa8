"""How results show themselves: in short, as a table in a notebook, and as a pandas frame."""

import html
from typing import Any

import numpy as np

_FEW_VALUES, _MOST_CHARACTERS = 12, 60
_MOST_LINES, _MOST_COLUMNS = 20, 30


def _cut(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 3] + "..."


def _rounded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_rounded, value))
    return float(f"{value:.6g}") if isinstance(value, float) else value


def _short(value: Any) -> str:
    if isinstance(value, np.ndarray):
        few = value.size <= _FEW_VALUES and repr(_rounded(value.tolist()))
        return few if few and few == _cut(few) else f"<{' x '.join(map(str, value.shape))}>"
    if isinstance(value, dict):
        return _cut(f"<{', '.join(map(repr, value))}>")
    return repr(value) if isinstance(value, Tabular) else _cut(repr(_rounded(value)))


def _cell(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return _short(value)
    gap = value is None or value != value
    return "" if gap else html.escape(_cut(str(_rounded(value))))


def beside(table: dict[str, Any], *others: dict[str, Any] | None) -> dict[str, Any]:
    """The columns that are not None, with an underscore after any name that is taken."""
    joined: dict[str, Any] = {}
    for name, column in (pair for each in (table, *others) for pair in (each or {}).items()):
        while column is not None and name in joined:
            name += "_"
        if column is not None:
            joined[name] = column
    return joined


class Tabular:
    """A dataclass that can be laid out as a table. Declare it with `repr=False`."""

    def _table(self) -> dict[str, Any]:
        """Arrays of equal length. One of two dimensions has a vector in each line."""
        raise NotImplementedError

    def _headline(self) -> dict[str, Any]:
        """The fields that its repr shows."""
        return vars(self)

    def __repr__(self) -> str:
        fields = (f"{n}={_short(v)}" for n, v in self._headline().items() if v is not None)
        return f"{type(self).__name__}({', '.join(fields)})"

    def to_pandas(self) -> Any:
        """As a DataFrame. Only this needs pandas."""
        import pandas

        table = self._table()
        return pandas.DataFrame({n: c if c.ndim == 1 else list(c) for n, c in table.items()})

    def _repr_html_(self) -> str:
        table = self._table()
        names, count = list(table)[:_MOST_COLUMNS], len(next(iter(table.values()), ()))
        head = "".join(f"<th>{_cell(name)}</th>" for name in names)
        lines = "".join(
            "<tr>" + "".join(f"<td>{_cell(table[name][at])}</td>" for name in names) + "</tr>"
            for at in range(min(count, _MOST_LINES))
        )
        note = html.escape(repr(self))
        if count > _MOST_LINES or len(table) > len(names):
            note = f"{count:,} lines of {len(table):,} columns; to_pandas() has them all"
        # The classes keep MathJax from reading two prices as a formula.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<table><thead><tr>{head}</tr></thead><tbody>{lines}</tbody></table>"
            f"<p>{note}</p></div>"
        )
