"""The encoders of columns that become many coordinates under one weight: vectors and text.

Each block is scaled so that, at weight 1, two unrelated rows are about as far apart in it as in one
standardised column of numbers.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from knnd.errors import InvalidInput
from knnd.settings import Settings
from knnd.values import Array, Column, factorise, missing
from knnd_server.features import column_values
from knnd_server.features.checks import check_finite, check_width
from knnd_server.features.columns import ColumnEncoder, TermsColumn
from knnd_server.features.embedders import embedder
from knnd_server.features.lexicon import Lexicon
from knnd_server.features.scales import fit_block_scale
from knnd_server.features.text import TextEncoding
from knnd_server.search.metrics import Metric
from knnd_server.search.sparse_points import owners
from knnd_server.workspace import claim, scratch


def power_of(settings: Settings) -> float:
    return Metric.named(settings.metric, settings.p).power or 2


@dataclass(frozen=True)
class VectorColumn(ColumnEncoder):
    """All its coordinates share one scale, so that distances within it keep their proportions."""

    kind: ClassVar[str] = "vector"
    mean: list[float] = field(default_factory=list)
    """What a missing vector counts as."""
    centred: bool = False
    spread: float = 1.0

    @property
    def size(self) -> int:
        return len(self.mean)

    @cached_property
    def _mean(self) -> Array:
        return np.array(self.mean)

    def select(self, column: Column, first_row: int) -> Column:
        return column_values.as_vectors(column, self.what, self.size or None, first_row)

    def fitted(self, selected: Column, settings: Settings) -> Self:
        check_width(width := selected.shape[1])
        with scratch(2 * selected.nbytes):
            gaps = np.isnan(selected).all(axis=1)
            whole = np.where(gaps[:, None], 0, selected) if gaps.any() else selected
            check_finite(whole, f"the vectors of {self.what}")
            del whole
            mean, spread = fit_block_scale(selected, gaps, power_of(settings))
        scaled = settings.scale != "none"
        if scaled and not len(selected):
            raise InvalidInput(
                "scales cannot be fitted on no rows; give some, or set scale to none"
            )
        notes = [f"{width:,} numbers", *["scaled as one"] * scaled]
        if gaps.any():
            notes.append(f"{gaps.sum():,} gaps take the mean")
        spread = spread if scaled else 1.0
        return replace(
            self, note=", ".join(notes), mean=mean.tolist(), centred=scaled, spread=spread
        )

    def coordinates(self, selected: Column) -> Array:
        values = selected.astype(np.float64)
        if len(gaps := np.flatnonzero(np.isnan(values[:, 0]))):
            values[gaps[np.isnan(values[gaps]).all(axis=1)]] = self._mean
        if self.centred:
            values -= self._mean
        values *= self.weight / self.spread
        return values


@dataclass(frozen=True)
class EmbeddedColumn(ColumnEncoder):
    """Text as a sentence embedding. The vectors are stored beside it, so it is embedded once."""

    kind: ClassVar[str] = "text"
    embedder: str = ""
    revision: str = ""
    width: int = 0
    spread: float = 1.0

    @property
    def size(self) -> int:
        return self.width

    @property
    def stored(self) -> str:
        return f"{self.name}@{self.revision}"

    def select(self, column: Column, first_row: int) -> Column:
        return column_values.as_words(column, self.what)

    def fitted(self, selected: Column, settings: Settings) -> Self:
        model = embedder(settings.embed)
        # A unit vector's coordinates are each about one over the root of their count.
        spread = model.width ** (1 / power_of(settings) - 0.5)
        note = f"embedded by {settings.embed}, revision {model.revision}"
        found = {"revision": model.revision, "width": model.width, "spread": spread}
        return replace(self, note=note, embedder=settings.embed, **found)

    def vectors(self, texts: Column, given: Column | None) -> Array:
        """Those that rows have been given already, or else new ones. A gap is an empty text."""
        if given is not None:
            return column_values.as_vectors(given, self.what, self.width)
        if not len(texts):
            return np.empty((0, self.width), np.float32)
        distinct, codes = factorise(np.where(missing(texts), "", texts))
        claim(4 * self.width * len(texts))
        with scratch(4 * self.width * len(distinct)):
            return embedder(self.embedder, self.revision).embed(distinct)[codes]

    def coordinates(self, selected: Column) -> Array:
        return selected.astype(np.float64) * (self.weight / self.spread)


@dataclass(frozen=True)
class WordsColumn(TermsColumn):
    """A bag of words, of unit length in the model's norm."""

    kind: ClassVar[str] = "text"
    bag: TextEncoding = field(default_factory=TextEncoding.empty)
    power: float = 2.0

    @property
    def lexicon(self) -> Lexicon:
        return self.bag.words

    def select(self, column: Column, first_row: int) -> Column:
        return column_values.as_words(column, self.what)

    def fitted(self, selected: Column, settings: Settings) -> Self:
        bag = TextEncoding.fit(selected, Settings(text=settings.text), "", {})
        return replace(self, note=bag.note, bag=bag, power=power_of(settings))

    def _with(self, bag: TextEncoding) -> Self:
        return self if bag is self.bag else replace(self, bag=bag)

    def grown(self, selected: Column) -> Self:
        return self._with(self.bag.grown(selected))

    def keeping(self, terms: Array) -> Self:
        return self._with(self.bag.keeping([terms]))

    def entries(self, selected: Column) -> tuple[Array, Array, Array]:
        """Rows, codes and values. A text with no known word is a word of its own, since a row of
        zeros would be nearer to every text than any other is.
        """
        matrix = self.bag.weighted(selected.tolist())
        rows, largest = owners(matrix), np.zeros(len(matrix))
        np.maximum.at(largest, rows, matrix.values)
        values = matrix.values / largest[rows]
        if np.isfinite(self.power):
            values /= (np.bincount(rows, values**self.power) ** (1 / self.power))[rows]
        empty = np.flatnonzero(largest == 0)
        return (
            np.concatenate([rows, empty]),
            np.concatenate([matrix.columns + 1, np.zeros_like(empty)]),
            np.concatenate([values, np.ones(len(empty))]) * self.weight,
        )

    def to_record(self) -> dict[str, Any]:
        return super().to_record() | {"bag": self.bag.to_record()}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        return super().from_record(record | {"bag": TextEncoding.from_record(record["bag"])})
