"""The encoding of text: a sparse bag of words, as TF-IDF, counts or presence."""

import dataclasses
import itertools
import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from knnd.errors import InvalidInput, show
from knnd.messages import ColumnInfo
from knnd.settings import Settings
from knnd.values import Array, Column, Features, Sparse, Table
from knnd_server.features.base import Encoding, form_of
from knnd_server.features.column_values import as_words, pick
from knnd_server.features.sparse import check_sparse_settings
from knnd_server.search.metrics import Metric
from knnd_server.search.sparse_points import SparsePoints

# Chinese and Japanese put no spaces between words, so each character counts as one. Python's \w
# leaves out combining marks, which would cut words of Indic scripts and Thai to pieces.
_UNSPACED, _MARKS = "\u3040-\u30ff\u3400-\u9fff", "\u0300-\u036f\u0900-\u0963\u0966-\u0e4e"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]|[{_MARKS}])+")
_ASCII_WORD = re.compile(r"\w+")


def words_of(text: str | None) -> list[str]:
    if text is None or text.isascii():
        return _ASCII_WORD.findall((text or "").lower())
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


@dataclass(frozen=True)
class TextEncoding(Encoding):
    metric: str
    p: float
    weighting: str
    column: str
    """The name of the column that held the text, if it came in a table."""
    ignored: dict[str, str]
    """The table's other columns, and why each is left out."""
    words: list[str]
    frequencies: list[int]
    """How many of the fitted texts had each word. A word that came later counts as in one."""
    documents: int

    @classmethod
    def fit(
        cls, texts: Column, settings: Settings, column: str, ignored: dict[str, str]
    ) -> "TextEncoding":
        check_sparse_settings(settings, "text")
        empty = cls(settings.metric, settings.p, settings.text, column, ignored, [], [], len(texts))
        grown = empty.grown(texts)
        frequencies = np.bincount(grown._counts(texts).columns, minlength=len(grown.words))
        return dataclasses.replace(grown, frequencies=frequencies.tolist())

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return dict(zip(self.words, itertools.count()))

    @cached_property
    def _idf(self) -> Array:
        """With one more at the end, for every later word."""
        return np.asarray(np.log((1 + self.documents) / (1 + np.array([*self.frequencies, 1]))) + 1)

    @property
    def dimensions(self) -> int:
        return 1

    def select(self, features: Features, first_row: int) -> Column | Table:
        if isinstance(features, dict) and (self.column or len(features) == 1):
            (texts,) = pick(features, [self.column or next(iter(features))]).values()
        elif isinstance(features, np.ndarray) and (features.dtype == object or len(features) == 0):
            texts = features.reshape(len(features))
        else:
            wanted = f"the column {show(self.column)}" if self.column else "one column of them"
            raise InvalidInput(
                f"this model takes a list of strings or {wanted}, not {form_of(features)}"
            )
        return {self.column: as_words(texts)} if self.column else as_words(texts)

    def _texts(self, selected: Column | Table) -> list[str | None]:
        return (selected[self.column] if isinstance(selected, dict) else selected).tolist()  # type: ignore[no-any-return]

    def grown(self, selected: Column | Table) -> "TextEncoding":
        seen = dict.fromkeys(itertools.chain.from_iterable(map(words_of, self._texts(selected))))
        new = [word for word in seen if word not in self._numbers]
        return dataclasses.replace(self, words=self.words + new) if new else self

    def _counts(self, selected: Column | Table) -> Sparse:
        """How often each text has each known word."""
        texts, width = list(map(words_of, self._texts(selected))), len(self.words)
        words = itertools.chain.from_iterable(texts)
        numbers = np.fromiter(map(self._numbers.get, words, itertools.repeat(-1)), np.int64)
        rows = np.repeat(np.arange(len(texts)), np.fromiter(map(len, texts), np.int64))
        entries, counts = np.unique((rows * width + numbers)[numbers >= 0], return_counts=True)
        offsets = entries.searchsorted(np.arange(len(texts) + 1) * width)
        return Sparse(offsets, entries % max(width, 1), counts.astype(np.float64), width)

    def encode(self, selected: Column | Table, first_row: int) -> SparsePoints:
        matrix = self._counts(selected)
        if self.weighting == "tfidf":
            idf = self._idf[np.minimum(matrix.columns, len(self.frequencies))]
            matrix = dataclasses.replace(matrix, values=(1 + np.log(matrix.values)) * idf)
        elif self.weighting == "binary":
            matrix.values[:] = 1
        return SparsePoints.of(matrix, Metric.named(self.metric, self.p))

    def describe(self) -> tuple[ColumnInfo, ...]:
        if not self.column:
            return ()
        note = f"{self.weighting} over {len(self.words):,} words"
        others = (ColumnInfo(name, "ignored", why) for name, why in self.ignored.items())
        return ColumnInfo(self.column, "text", note, 1.0), *others
