"""Labels, targets, ids, tags, weights and kept columns that are named as columns of the table."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from knnd._data import inputs, stand_ins
from knnd._data.names import match_name
from knnd._data.numbers import decimal_mark, is_gap, read_number
from knnd.errors import InvalidInput, show, show_all
from knnd.settings import Settings
from knnd.values import Array, Column, Rows, factorise, kind_of

Names = dict[str, tuple[str, ...]]
"""For some arguments of `fit`, the columns that hold them."""
_ANSWERS = {"classification": "labels", "multilabel": "labels", "regression": "targets"}


def recorded(settings: Settings, task: str) -> Names:
    """The names that a model was fitted with."""
    ids = (settings.id_name,) if settings.id_name else ()
    names = {_ANSWERS.get(task, ""): settings.answer_names, "ids": ids, "tags": settings.tag_names}
    weights = (settings.weight_name,) if settings.weight_name else ()
    names |= {"sample_weight": weights, "keep": settings.kept_names}
    return {field: own for field, own in names.items() if field and own}


def _names_in(field: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        return (value,)
    several = field in ("targets", "tags", "keep") and isinstance(value, list | tuple)
    return tuple(value) if several and all(isinstance(each, str) for each in value) else ()


def _find(field: str, name: str, columns: Collection[str]) -> str:
    if (found := match_name(name, columns)) is None:
        known = f"the columns are {show_all(columns)}" if columns else "there are no named columns"
        hint = "; to predict classes, pass labels=" if field == "targets" else ""
        raise InvalidInput(f"{field} names {show(name)}, but {known}{hint}")
    return found


def _numbers(field: str, name: str, column: Column, decimal: str) -> Array:
    if kind_of(column) != "text":
        return (inputs.as_targets if field == "targets" else inputs.as_weights)(column, field)
    words, codes = factorise(column)
    decimal, values = decimal or decimal_mark(words[:500])[0], []
    for at, word in enumerate(words):
        try:
            values.append(np.nan if is_gap(word) else read_number(word, decimal))
        except ValueError:
            hint = "; to predict classes, pass labels=" if field == "targets" else ""
            raise InvalidInput(
                f"{field} must be numbers, but row {(codes == at).argmax()} of column {show(name)} "
                f"has {show(word)}{hint}"
            ) from None
    return np.array([*values, np.nan])[codes]


def completed(rows: Rows, names: Names, decimal: str = "") -> Rows:
    """The rows, with what they lack taken from those of their own columns that have these names.

    Those columns then leave the table, except for tags, which can be features too.
    """
    if not (names and isinstance(table := rows.points, dict) and table):
        return rows
    fields, taken = dict[str, Any](), set[str]()
    for field, wanted in names.items():
        found = {name: own for name in wanted if (own := match_name(name, table)) is not None}
        if field == "tags":
            fields[field] = {n: table[own] for n, own in found.items()} | (rows.tags or {}) or None
        elif field == "keep":
            taken.update(found.values())
            if found:
                fields["kept"] = {n: table[own] for n, own in found.items()} | (rows.kept or {})
        elif getattr(rows, field) is None and len(found) == len(wanted):
            taken.update(found.values())
            columns = [
                _numbers(field, own, table[own], decimal)
                if field in ("targets", "sample_weight")
                else table[own]
                for own in found.values()
            ]
            fields[field] = columns[0] if len(columns) == 1 else np.column_stack(columns)
    if taken == table.keys():
        hint = "; a kept column is never measured, and include= returns features too"
        raise InvalidInput(
            f"the table has no column besides {show_all(table)}{hint if 'kept' in fields else ''}"
        )
    points = {name: column for name, column in table.items() if name not in taken}
    return dataclasses.replace(rows, points=points, **fields)


def read(
    points: Any,
    given: Mapping[str, Any],
    known: Names,
    decimal: str,
    columns: Collection[str] = (),
    multilabel: bool = False,
) -> tuple[Rows, Names]:
    """Rows from a call's arguments, which hold values or name columns; and the names among them."""
    named = {field: own for field, value in given.items() if (own := _names_in(field, value))}
    rows = inputs.as_rows(
        points, columns, multilabel, **{f: v for f, v in given.items() if f not in named}
    )
    for field, names in named.items():
        held = rows.points if isinstance(rows.points, dict) else ()
        named[field] = tuple(_find(field, name, held) for name in names)
    wanted = {field: own for field, own in known.items() if field in given}
    return completed(rows, wanted | named, decimal), named


def _has_several(labels: Any, columns: dict[str, Any]) -> bool:
    """[["a"], ["b"]] is a column of single labels, as scikit-learn reads it."""
    if isinstance(labels, str):
        return inputs.holds_lists(columns.get(match_name(labels, columns) or ""))
    if not inputs.holds_lists(labels):
        return False
    plain = isinstance(labels, list | tuple)
    return not (
        plain and all(isinstance(c, list | tuple | np.ndarray) and np.size(c) == 1 for c in labels)
    )


def read_for_fit(
    points: Any, given: Mapping[str, Any], options: dict[str, Any]
) -> tuple[Rows, dict[str, Any]]:
    """Also the options, with what later calls need to know of how the rows were given."""
    columns, found = inputs.columns_of(points) or {}, dict[str, Any]()
    several = options.get("multilabel", _has_several(given.get("labels"), columns))
    found["multilabel"] = several = several or bool(options.get("label_separator"))
    rows, named = read(points, given, {}, options.get("decimal", ""), (), several)
    found["answer_names"] = named.get("labels") or named.get("targets")
    found["id_name"], found["tag_names"] = named.get("ids", ("",))[0], named.get("tags")
    found["weight_name"] = named.get("sample_weight", ("",))[0]
    found["kept_names"] = named.get("keep")
    for field, option in (("ids", "id_type"), ("labels", "label_type")):
        if (column := getattr(rows, field)) is not None and not (several and field == "labels"):
            source = columns[named[field][0]] if field in named else given[field]
            found[option] = stand_ins.type_of(source, column)
    if rows.ids is not None and rows.ids.dtype == np.uint64 and rows.ids.max(initial=0) >= 2**63:
        found["id_type"] = "integer"
    options = {name: value for name, value in found.items() if value} | options
    if isinstance(table := rows.points, dict):
        # Naming an answer or the ids among the columns to leave out does no harm.
        gone = [name for name in columns if name not in table]
        if "ignore" in options:
            options["ignore"] = tuple(n for n in options["ignore"] if not match_name(n, gone))
        chosen = (
            n for o in ("ignore", "numeric", "free_text", "categorical") for n in options.get(o, ())
        )
        settled = {match_name(name, table) for name in chosen}
        declared = [n for n in table if n not in settled and inputs.is_categorical(columns.get(n))]
        if declared:
            options["categorical"] = (*options.get("categorical", ()), *declared)
    return rows, options


def with_judging(
    rows: Rows, options: dict[str, Any], given: Mapping[str, Any]
) -> tuple[Rows, dict[str, Any]]:
    """With `groups` and `order` among the tags, and the options naming those."""
    options, tags = dict(options), dict(rows.tags or {})
    table = rows.points if isinstance(rows.points, dict) else {}
    for option, value in given.items():
        if isinstance(value, str):
            name = options[option] = match_name(value, tags) or _find(option, value, table)
            if name not in tags:
                tags[name] = table[name]
                options["tag_names"] = (*options.get("tag_names", ()), name)
        elif value is not None:
            if option in tags:
                raise InvalidInput(f"a tag is called {option} already; pass {option}={option!r}")
            options[option], tags[option] = option, inputs.as_column(value, option)
    if isinstance(given["groups"], str) and (name := options["groups"]) in table:
        if len(table) == 1:
            raise InvalidInput(f"the table has no column besides {show(name)}")
        rows = dataclasses.replace(rows, points={n: c for n, c in table.items() if n != name})
        for option in ("ignore", "numeric", "free_text"):
            if option in options:
                options[option] = tuple(n for n in options[option] if not match_name(n, [name]))
    return dataclasses.replace(rows, tags=tags or None), options
