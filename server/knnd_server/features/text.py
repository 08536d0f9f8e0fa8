"""The encoding of text: a sparse bag of words, as TF-IDF, counts or presence."""

import dataclasses
import itertools
import re
import unicodedata
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from knnd.errors import InvalidInput, show
from knnd.messages import ColumnInfo
from knnd.settings import Settings
from knnd.values import Array, Column, Features, Sparse, Table
from knnd_server.features.base import Encoding, form_of
from knnd_server.features.column_values import as_words, pick
from knnd_server.features.columns import left_out
from knnd_server.features.lexicon import Lexicon
from knnd_server.features.sparse import check_sparse_settings, in_pieces
from knnd_server.search.metrics import Metric
from knnd_server.search.sparse_points import SparsePoints
from knnd_server.workspace import beyond_a_piece, claim, scratch, uneven_spans

# Chinese and Japanese put no spaces between words, so each character counts as one. Python's \w
# leaves out combining marks, which would cut words of Indic scripts and Thai to pieces.
_UNSPACED, _MARKS = "\u3040-\u30ff\u3400-\u9fff", "\u0300-\u036f\u0900-\u0963\u0966-\u0e4e"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]|[{_MARKS}])+")
_ASCII_WORD = re.compile(r"\w+")


def words_of(text: str | None) -> list[str]:
    if text is None or text.isascii():
        return _ASCII_WORD.findall((text or "").lower())
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def _text_bytes(text: str | None) -> int:
    """The most that counting its words takes. Only outside ASCII can each character be one."""
    return 160 + (len(text) * (32 if text.isascii() else 128) if text else 0)


def text_bytes(texts: list[str | None]) -> Array:
    """Cumulative."""
    return np.fromiter(itertools.accumulate(map(_text_bytes, texts)), np.int64, len(texts))


@dataclass(frozen=True)
class TextEncoding(Encoding):
    metric: str
    p: float
    weighting: str
    column: str
    """The name of the column that held the text, if it came in a table."""
    ignored: dict[str, str]
    """The table's other columns, and why each is left out."""
    words: Lexicon
    frequencies: Array
    """How many of the fitted texts had each word. A word that came later counts as in one."""
    documents: int

    @classmethod
    def fit(
        cls, texts: Column, settings: Settings, column: str, ignored: dict[str, str]
    ) -> "TextEncoding":
        check_sparse_settings(settings, "text")
        options = settings.metric, settings.p, settings.text, column, ignored
        grown = cls(*options, Lexicon(), np.empty(0), len(texts)).grown(texts)
        frequencies, listed = np.zeros(grown.words.size, np.int64), texts.tolist()
        for span, size in uneven_spans(text_bytes(listed)):
            with scratch(beyond_a_piece(size)):
                np.add.at(frequencies, grown._counts(listed[span]).columns, 1)
        return dataclasses.replace(grown, frequencies=frequencies)

    @classmethod
    def empty(cls) -> "TextEncoding":
        return cls.fit(np.empty(0, object), Settings(), "", {})

    def to_record(self) -> dict[str, Any]:
        lists = {"words": self.words.listed(), "frequencies": self.frequencies.tolist()}
        return super().to_record() | lists

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        words, frequencies = Lexicon.of(record["words"]), np.array(record["frequencies"], np.int64)
        return super().from_record(record | {"words": words, "frequencies": frequencies})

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
        texts = self._texts(selected)
        longest = beyond_a_piece(max(map(_text_bytes, texts), default=0))
        with scratch(longest):
            words = self.words.grown(itertools.chain.from_iterable(map(words_of, texts)))
        claim(words.nbytes - self.words.nbytes)
        return self if words is self.words else dataclasses.replace(self, words=words)

    @property
    def lexicons(self) -> list[Lexicon]:
        return [self.words]

    @property
    def nbytes(self) -> int:
        return self.words.nbytes + self.frequencies.nbytes

    def terms_in(self, points: SparsePoints) -> list[Array]:
        return [np.flatnonzero(np.bincount(points.values.columns))]

    def count_known(self, points: SparsePoints) -> Array:
        return np.diff(points.values.offsets)

    def keeping(self, terms: list[Array]) -> "TextEncoding":
        if (words := self.words.keeping(terms[0])) is self.words:
            return self
        frequencies, kept = (
            np.ones_like(self.frequencies),
            terms[0][terms[0] < len(self.frequencies)],
        )
        frequencies[kept] = self.frequencies[kept]
        return dataclasses.replace(self, words=words, frequencies=frequencies)

    def _counts(self, given: list[str | None]) -> Sparse:
        """How often each text has each known word."""
        texts, width = list(map(words_of, given)), self.words.size
        numbers = self.words.numbers(itertools.chain.from_iterable(texts))
        rows = np.repeat(np.arange(len(texts)), np.fromiter(map(len, texts), np.int64))
        entries, counts = np.unique((rows * width + numbers)[numbers >= 0], return_counts=True)
        offsets = entries.searchsorted(np.arange(len(texts) + 1) * width)
        return Sparse(offsets, entries % max(width, 1), counts.astype(np.float64), width)

    def encode(self, selected: Column | Table, first_row: int) -> SparsePoints:
        texts = self._texts(selected)
        metric = Metric.named(self.metric, self.p)
        return in_pieces(
            text_bytes(texts), lambda span: SparsePoints.of(self.weighted(texts[span]), metric)
        )

    def weighted(self, given: list[str | None]) -> Sparse:
        matrix = self._counts(given)
        if self.weighting == "tfidf":
            texts, fitted = np.ones(len(matrix.columns)), matrix.columns < len(self.frequencies)
            texts[fitted] = self.frequencies[matrix.columns[fitted]]
            idf = np.log((1 + self.documents) / (1 + texts)) + 1
            matrix = dataclasses.replace(matrix, values=(1 + np.log(matrix.values)) * idf)
        elif self.weighting == "binary":
            matrix.values[:] = 1
        return matrix

    @property
    def note(self) -> str:
        return f"{self.weighting} over {len(self.words):,} words"

    def describe(self) -> tuple[ColumnInfo, ...]:
        if not self.column:
            return ()
        others = (left_out(name, why).describe() for name, why in self.ignored.items())
        return ColumnInfo(self.column, "text", self.note, 1.0), *others
