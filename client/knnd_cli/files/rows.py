"""Which of a file's columns are points, labels, targets, ids, tags and so on."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import pyarrow as pa

import knnd
from knnd._data.names import match_name
from knnd.values import Column, Features, join, kind_of
from knnd_cli.files.base import Batch, Source
from knnd_cli.files.fields import GUESS, NUMBER, UNNAMED, WORD, Fields
from knnd_cli.files.sources import batches_of, open_source
from knnd_cli.flags import FileForm, flag, listed
from knnd_cli.terminal import note, progress


@dataclass(frozen=True)
class Roles:
    """A column is a name, a position from 1, or `last`."""

    classify: Annotated[str | None, flag("The column of labels.", "Columns")] = None
    regress: Annotated[list[str] | None, flag("The column of targets, or several.", "Columns")] = (
        None
    )
    ids: Annotated[str | None, flag("The column of ids.", "Columns")] = None
    tags: Annotated[
        list[str] | None, flag("Columns to filter on, rather than measure.", "Columns")
    ] = None

    kept: Annotated[
        list[str] | None,
        flag("Columns to store and return, but never measure.", "Columns", "--keep"),
    ] = None
    sample_weight: Annotated[
        str | None, flag("The column that each row's vote is multiplied by.", "Columns")
    ] = None

    def named(self) -> list[str]:
        several = [*(self.regress or ()), *(self.tags or ()), *(self.kept or ())]
        return [
            *filter(None, [self.classify, self.ids, self.sample_weight]),
            *several,
            *listed(several),
        ]


def find_all(source: Source, values: list[str] | None) -> list[str]:
    """Commas part the names, unless a column has that very name."""
    return [
        source.find(n)
        for v in values or ()
        for n in ([v] if match_name(v, source.names) else listed([v]))
    ]


def model_columns(info: knnd.ModelInfo) -> list[str]:
    return [column.name for column in info.columns if column.kind != "ignored"]


def feature_kinds(source: Source, info: knnd.ModelInfo, others: Collection[str]) -> dict[str, str]:
    """How to read each column that an existing model needs."""
    if source.has_points:
        if info.form in ("array", "sparse"):
            source.expect_width(info.dimensions)
        return {}
    named = any(match_name(name, source.names) for name in model_columns(info))
    if not info.columns or (info.form == "array" and not named):
        names = [name for name in source.names if name not in others]
        return dict.fromkeys(names, WORD if info.form == "text" else UNNAMED)
    used = (column for column in info.columns if column.kind != "ignored")
    return {
        source.find(column.name): NUMBER if column.kind == "number" else WORD for column in used
    }


def _whole(source: Source) -> Batch:
    with progress(f"Reading {source.title}", 1) as advance:
        batches = []
        for batch in batches_of(source):
            batches.append(batch)
            advance(batch.done)
    return Batch(
        {
            name: pa.concat_arrays([batch.columns[name] for batch in batches])
            for name in source.names
        },
        np.concatenate([batch.numbers for batch in batches]),
        matrix=None if batches[0].matrix is None else join([b.matrix for b in batches]),
        broken=[line for batch in batches for line in batch.broken],
    )


def _answer_columns(
    source: Source, roles: Roles, info: knnd.ModelInfo | None, optional: bool
) -> tuple[str | None, list[str]]:
    """Those named, or else the ones that the model was fitted with."""
    if roles.classify and roles.regress:
        raise knnd.InvalidInput("pass --classify or --regress, not both")
    if roles.classify or roles.regress or info is None or info.task == "search":
        return roles.classify and source.find(roles.classify), find_all(source, roles.regress)
    found = [match_name(name, source.names) for name in info.answer_names]
    if not found or None in found:
        found = list(source.names) if source.has_points else []
        if len(found) != 1 and optional:
            return None, []
        if len(found) != 1:
            raise source.refusal(
                "say which column holds the answers, with "
                f"--{'regress' if info.task == 'regression' else 'classify'}"
            )
    return (found[0], []) if info.task != "regression" else (None, list(filter(None, found)))


def _tag_columns(source: Source, named: list[str] | None, known: Collection[str]) -> dict[str, str]:
    """For each tag or kept column, its own: the model's under their names, and any others named."""
    found = {tag: match_name(tag, source.names) for tag in known}
    tags = {tag: name for tag, name in found.items() if name == tag or (name and name not in known)}
    return tags | {name: name for name in find_all(source, named) if name not in tags.values()}


@contextlib.contextmanager
def read_rows(
    name: str,
    form: FileForm,
    roles: Roles,
    info: knnd.ModelInfo | None,
    options: dict[str, Any] | None = None,
    answers_optional: bool = False,
    stored: bool = False,
    with_points: bool = True,
) -> Iterator[tuple[Features, dict[str, Any]]]:
    """A whole file as points, and the keyword arguments that go with them, for a model or a new
    one.

    For a new one, `options` are its settings, whose column names are resolved in place. A refusal
    raised within the block gets the file's own line number. Rows to be `stored` in a model bring
    whichever of its tags, kept columns and weights the file has.
    """
    options = {} if options is None else options
    expected = [*roles.named(), *(model_columns(info) + list(info.answer_names) if info else ())]
    known_tags, known_kept = (info.tags, info.kept) if info and stored else ((), ())
    expected += [*known_kept, *filter(None, [info.id_name, info.weight_name] if info else ())]
    with open_source(name, form, [*expected, *known_tags]) as source:
        label, targets = _answer_columns(source, roles, info, answers_optional)
        ids, tags = (
            roles.ids and source.find(roles.ids),
            _tag_columns(source, roles.tags, known_tags),
        )
        kept = _tag_columns(source, roles.kept, known_kept)
        weight = roles.sample_weight and source.find(roles.sample_weight)
        if not weight and info and stored and info.weight_name:
            weight = match_name(info.weight_name, source.names)
        if not ids and info and stored and info.id_name:
            ids = match_name(info.id_name, source.names)
            if not (ids or match_name("id", [*expected, *known_tags])):
                ids = match_name("id", source.names)  # as `knnd get` writes them
        for option in ("groups", "order"):
            if options.get(option):
                column = options[option] = source.find(options[option])
                if option == "groups" or column in find_all(source, options.get("ignore")):
                    tags[column] = column
        if not (ids or with_points or (ids := match_name("id", source.names))):
            raise source.refusal("say which column holds the ids, with --ids")
        taken = [*filter(None, [label, ids, weight]), *targets, *tags.values(), *kept.values()]
        if not with_points:
            kinds = {}
        elif info:
            kinds = feature_kinds(source, info, taken)
        else:
            chosen = {
                o: find_all(source, options.pop(o, None))
                for o in ("ignore", "categorical", "numeric", "free_text")
            }
            settled = [name for names in chosen.values() for name in names]
            chosen["categorical"] += [
                n for n in source.names if n in source.categorical and n not in settled
            ]
            left = [] if source.has_points else source.names
            kinds = {name: GUESS for name in left if name not in taken + chosen["ignore"]}
            for option, kind in (("categorical", WORD), ("numeric", NUMBER), ("free_text", WORD)):
                options[option] = [name for name in chosen[option] if name in kinds]
                kinds |= dict.fromkeys(options[option], kind)
            options["categorical"] += [name for name in tags if name in chosen["categorical"]]
        cells = Fields(source, _whole(source), dict.fromkeys([*kinds, *taken]))
        cells.settle_decimal(
            [
                *(name for name, kind in kinds.items() if kind != WORD),
                *targets,
                *filter(None, [weight]),
            ]
        )
        points, given = cells.features(kinds), dict[str, Any]()
        if label and not info and cells.holds_lists(label):
            options["multilabel"] = True
        several = (
            info.multilabel if info else options.get("multilabel") or options.get("label_separator")
        )
        if label and several:
            given["labels"] = cells.words(label)
        elif label:
            given["labels"] = cells.required(cells.exact(label, label_kind(info)), label)
        if targets:
            columns = [cells.required(cells.numbers(target), target) for target in targets]
            given["targets"] = columns[0] if len(columns) == 1 else np.column_stack(columns)
        if ids:
            given["ids"] = cells.required(cells.exact(ids, (info and info.id_kind) or None), ids)
        if weight:
            given["sample_weight"] = cells.required(cells.numbers(weight), weight)
        tag_kinds = dict(zip(info.tags, info.tag_kinds, strict=True)) if info else {}
        kept_kinds = dict(zip(info.kept, info.kept_kinds, strict=True)) if info else {}
        if kept:
            given["keep"] = {n: _tag(cells, own, kept_kinds.get(n)) for n, own in kept.items()}
        if tags:
            given["tags"] = {
                tag: cells.words(column)
                if tag in options.get("categorical", ())
                else _tag(cells, column, tag_kinds.get(tag))
                for tag, column in tags.items()
            }
        if info is None:
            options["answer_names"] = [label] if label else targets
            options |= {"kept_names": list(kept), "weight_name": weight or None}
            options |= {"id_name": ids, "tag_names": list(tags), "decimal": form.decimal}
        cells.refuse_total_row()
        cells.stop_at_faults()
        if info is None and not len(cells.batch) and options.get("scale") != "none":
            raise source.refusal("there are no rows in it")
        if cells.blank_rows:
            note(f"{source.title}: passed over {cells.blank_rows:,} blank rows")
        try:
            yield points, given
        except knnd.InvalidInput as refusal:
            if str(refusal).endswith("must give ids"):
                raise source.refusal(f"{refusal}; name their column with --ids") from None
            raise cells.located(refusal) from None


def label_kind(info: knnd.ModelInfo | None) -> str | None:
    if info is None or info.multilabel or info.classes is None or len(info.classes) == 0:
        return None
    return "text" if info.label_type or info.classes.dtype.kind == "U" else kind_of(info.classes)


def _tag(cells: Fields, name: str, kind: str | None) -> Column:
    if kind and kind.startswith("vector"):
        return cells.words(name)
    column = cells.exact(name, kind or None)
    if kind or kind_of(column) != "text" or not cells.source.textual:
        return column
    # Prices are numbers, so that ranges work. Codes such as 007 are not.
    if any(word and word[0] == "0" and word[1:2].isdigit() for word in set(column)):
        return column
    return cells.guessed(name)
