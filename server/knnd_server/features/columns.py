"""The encoders of single columns: numbers, dates and categories. `blocks` has the wider ones."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self

import numpy as np

from knnd._data.numbers import FLAGS, is_gap
from knnd.errors import show
from knnd.messages import ColumnInfo
from knnd.settings import Settings
from knnd.values import Array, Column, factorise, missing, objects
from knnd_server.features import column_values, dates
from knnd_server.features.checks import check_finite
from knnd_server.features.lexicon import Lexicon
from knnd_server.features.scales import fit_scale

ASKED, ID_LIKE, COUNTER, STRAY = "as asked", "id-like", "a row counter", "empty but for one cell"
_REMEDIES = {
    ID_LIKE: "categorical, numeric or free_text",
    COUNTER: "numeric",
    STRAY: "categorical or numeric",
}
_DAY = np.timedelta64(1, "D")
_EPOCH = np.datetime64(0, "us")
_READ_AS_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none"}  # by pandas, even among words


@dataclass(frozen=True)
class ColumnEncoder:
    """How one column is encoded. This base leaves it out."""

    kind: ClassVar[str] = "ignored"
    name: str
    note: str = ""
    warning: str = ""
    """What was left out or guessed. Erasure never reaches it, so it quotes no value."""
    weight: float = 1.0

    @property
    def used(self) -> bool:
        return type(self) is not ColumnEncoder

    @property
    def what(self) -> str:
        return f"column {show(self.name)}"

    @property
    def size(self) -> int:
        """How many dense coordinates it becomes."""
        return 0

    @property
    def stored(self) -> str:
        """The name of the stored column that its coordinates are made from."""
        return self.name

    def select(self, column: Column, first_row: int) -> Column:
        """The values that are stored, from any form that they can come in."""
        raise NotImplementedError

    def fitted(self, selected: Column, settings: Settings) -> Self:
        return self

    def coordinates(self, selected: Column) -> Array:
        """Scaled and weighted: one for each row, or rows by `size`."""
        raise NotImplementedError

    def describe(self) -> ColumnInfo:
        weight = self.weight if self.used else 0.0
        return ColumnInfo(self.name, self.kind, self.note, weight, self.warning, self.size)

    def to_record(self) -> dict[str, Any]:
        return {"kind": self.kind} | {own.name: getattr(self, own.name) for own in fields(self)}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        return cls(**{own.name: record[own.name] for own in fields(cls) if own.name in record})


def left_out(name: str, why: str) -> ColumnEncoder:
    remedy = _REMEDIES.get(why)
    advice = f"; to use it, name it in {remedy}" if remedy else ""
    return ColumnEncoder(name, why, "" if why == ASKED else f"is left out ({why}){advice}")


@dataclass(frozen=True)
class NumberColumn(ColumnEncoder):
    kind: ClassVar[str] = "number"
    shift: float = 0.0
    spread: float = 1.0
    fill: float = 0.0
    """What a gap counts as."""
    decimal: str = ""

    @property
    def size(self) -> int:
        return 1

    def select(self, column: Column, first_row: int) -> Column:
        if column.dtype == np.float64 and column.ndim == 1:
            return column
        return column_values.as_numbers(column, self.what, self.decimal, first_row)

    def numbers(self, selected: Column) -> Array:
        return selected

    def fitted(self, selected: Column, settings: Settings) -> Self:
        values, gaps, scale = self.numbers(selected), missing(selected), settings.scale
        check_finite(np.where(gaps, 0, values), f"the values of {self.what}")
        present = values[~gaps]
        fill = float((present / len(present)).sum()) if len(present) else 0.0
        # Fitted with its gaps filled, as they will be when distances are measured.
        filled = scale == "standard" and gaps.any()
        shift, spread = fit_scale(np.where(gaps, fill, values) if filled else present, scale)
        notes = [self.note] if self.note else []
        if scale != "none":
            notes.append(f"{scale} scale")
        if gaps.any():
            notes.append(f"{gaps.sum():,} gaps take the mean")
        return replace(self, note=", ".join(notes), shift=shift, spread=spread, fill=fill)

    def coordinates(self, selected: Column) -> Array:
        values = self.numbers(selected)
        values = np.where(values == values, values, self.fill)
        return (values - self.shift) / self.spread * self.weight


@dataclass(frozen=True)
class DateColumn(NumberColumn):
    kind: ClassVar[str] = "date"
    date_format: str = dates.ISO

    def select(self, column: Column, first_row: int) -> Column:
        return column_values.as_dates(column, self.what, self.date_format, first_row)

    def numbers(self, selected: Column) -> Array:
        return (selected - _EPOCH) / _DAY


@dataclass(frozen=True)
class TermsColumn(ColumnEncoder):
    """A column whose categories or words are numbered. Code 0 is a missing value, code n + 1 is
    term n, and the code after the last is any unseen term, which no stored point has.
    """

    @property
    def lexicon(self) -> Lexicon:
        raise NotImplementedError

    def grown(self, selected: Column) -> Self:
        raise NotImplementedError

    def keeping(self, terms: Array) -> Self:
        raise NotImplementedError


@dataclass(frozen=True)
class CategoryColumn(TermsColumn):
    kind: ClassVar[str] = "category"
    categories: Lexicon = field(default_factory=Lexicon)
    boolean: bool = False
    gap_word: str | None = None
    """How the fitted rows wrote a missing value, if they had one way. Other readers drop it."""

    @property
    def lexicon(self) -> Lexicon:
        return self.categories

    def _spelling(self, word: str) -> str:
        """The stored category that an unknown word is another spelling of, or else the word."""
        if self.boolean:
            try:
                return str(column_values.flag_of(word)).lower()
            except ValueError:
                return word
        if found := self.categories.alike(word):
            return found
        if (flag := FLAGS.get(column_values.folded(word))) is not None:
            return self.categories.alike(str(int(flag))) or word
        return word

    def select(self, column: Column, first_row: int) -> Column:
        words = column_values.as_words(column, self.what)
        if not (self.boolean or len(self.categories)):
            return words
        unknown = self.categories.lacking(words.tolist())
        respelled = {word: own for word in unknown if (own := self._spelling(word)) != word}
        if not respelled:
            return words
        distinct, codes = factorise(words)
        return objects([*(respelled.get(word, word) for word in distinct), None])[codes]

    def fitted(self, selected: Column, settings: Settings) -> Self:
        words = dict.fromkeys(selected.tolist())
        gaps = [word for word in words if word is None or word.strip().lower() in _READ_AS_MISSING]
        encoder = replace(self, gap_word=gaps[0] if len(gaps) == 1 else None)
        encoder = encoder.grown(objects(list(words)))
        note = f"{len(words) - (None in words):,} categories"
        if None in words:
            note += f", and {missing(selected).sum():,} missing"
        return replace(encoder, note=note)

    def grown(self, selected: Column) -> Self:
        words = dict.fromkeys(selected.tolist())
        words.pop(self.gap_word, None)
        grown = self.categories.grown(words)
        return self if grown is self.categories else replace(self, categories=grown)

    def keeping(self, terms: Array) -> Self:
        kept = self.categories.keeping(terms)
        return self if kept is self.categories else replace(self, categories=kept)

    def codes(self, selected: Column) -> Array:
        words, places = factorise(selected)
        codes = self.categories.numbers(words) + 1
        for at in np.flatnonzero(codes == 0).tolist():
            codes[at] = 0 if is_gap(words[at]) else self.categories.size + 1
        return np.append(codes, 0)[places]

    def to_record(self) -> dict[str, Any]:
        return super().to_record() | {"categories": self.categories.listed()}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        # Release 0.1.0 did not say which columns are boolean, and spelled their values so.
        terms = record["categories"]
        boolean = record.get("boolean", bool(terms) and FLAGS.keys() >= set(terms) - {None})
        return super().from_record(record | {"categories": Lexicon.of(terms), "boolean": boolean})
