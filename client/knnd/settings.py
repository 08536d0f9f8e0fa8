"""A model's options. Each is declared here once, for the library, the server and the commands."""

import dataclasses
import numbers
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from knnd._options.indexes import EXPERT_SETTINGS, INDEXES, MAX_K, indexes_with
from knnd._options.metrics import METRICS, TEXT_METRIC
from knnd.errors import InvalidInput, show

EARTH_RADIUS = 6371.0088
"""The mean, in km."""
_SCALES = "none", "standard", "minmax", "robust"
_STAND_INS = "uuid", "bytes", "integer"
_DEVICE = re.compile(r"auto|cpu|cuda(:[0-9]{1,3})?")
APPROXIMATE_ONLY = tuple(name for name, kind in INDEXES.items() if not kind.exact)
INDEX_OPTIONS = ("index", "recall", "device", *EXPERT_SETTINGS)
"""Those that change how neighbours are found, and not which ones are right."""
RECORDED = (
    "answer_names",
    "id_name",
    "tag_names",
    "kept_names",
    "weight_name",
    "id_type",
    "label_type",
)
"""Those that record how the fitted rows were given, which the library and the commands set."""


@dataclass(frozen=True)
class Option:
    kind: type
    help: str
    expected: str
    accepts: Callable[[Any], object]

    def check(self, name: str, value: Any) -> Any:
        """The value as a plain Python one, or a refusal."""
        if type(value) is self.kind is not tuple and self.accepts(value):
            return value
        if self.kind is tuple and isinstance(value, Iterable):
            value = (value,) if isinstance(value, str) else tuple(map(str, value))
        wider = {int: numbers.Integral, float: numbers.Real}.get(self.kind, self.kind)
        typed = isinstance(value, wider) and isinstance(value, bool) == (self.kind is bool)
        if not (typed and self.accepts(value)):
            raise InvalidInput(f"{name} must be {self.expected}, not {show(value)}")
        return self.kind(value)


def _option(
    default: Any, help: str, expected: str, accepts: Callable[[Any], object] = lambda _: True
) -> Any:
    option = Option(type(default), help, expected, accepts)
    return dataclasses.field(default=default, metadata={"option": option})


def _choice(help: str, *choices: str) -> Any:
    return _option(choices[0], help, "one of " + ", ".join(choices), choices.__contains__)


def _count(default: int, help: str, most: int) -> Any:
    return _option(default, help, f"a whole number from 1 to {most}", lambda n: 1 <= n <= most)


def _expert(name: str) -> Any:
    setting = EXPERT_SETTINGS[name]
    return _count(0, f"{', '.join(indexes_with(name))}: {setting.help}", setting.most)


def _columns(help: str) -> Any:
    return _option((), help, "column names")


@dataclass(frozen=True)
class Settings:
    """The options of `Client.fit`, with their defaults."""

    k: int = _count(5, "How many neighbours to use", MAX_K)
    weights: str = _choice("How neighbours count", "uniform", "distance", "adaptive")
    metric: str = _choice(f"How distance is measured (text defaults to {TEXT_METRIC})", *METRICS)
    p: float = _option(2.0, "The power of the minkowski metric", "at least 1", lambda p: p >= 1)
    scale: str = _choice("How columns are scaled (named ones default to standard)", *_SCALES)
    text: str = _choice("How words are counted", "tfidf", "counts", "binary")
    class_weights: str = _choice("Whether rare classes count for more", "none", "balanced")
    multilabel: bool = _option(False, "Each row has any number of labels", "true or false")
    label_separator: str = _option("", "What parts several labels in one cell", "a string")
    index: str = _choice("What proposes candidates", "auto", *INDEXES)
    recall: float = _option(
        1.0,
        "The share of true neighbours to find; 1 is exact",
        "above 0 and at most 1",
        lambda r: 0 < r <= 1,
    )
    device: str = _option("auto", "Where to search", "auto, cpu, cuda or cuda:N", _DEVICE.fullmatch)
    tune: bool = _option(
        False, "Choose k, weights, metric, column weights and a guide", "true or false"
    )
    guide: bool = _option(
        True, "Whether tuning may add a quick model's scores as coordinates", "true or false"
    )
    groups: str = _option(
        "", "The column whose values are each judged as unseen", "a column's name"
    )
    order: str = _option(
        "", "The column by which rows are judged on earlier ones", "a column's name"
    )
    shards: int = _count(1, "How many parts to spread over a Dask cluster", 4096)

    ignore: tuple[str, ...] = _columns("Columns to leave out")
    categorical: tuple[str, ...] = _columns("Columns to treat as categories")
    numeric: tuple[str, ...] = _columns("Columns to treat as numbers")
    free_text: tuple[str, ...] = _columns("Columns to treat as text")
    embed: str = _option("", "A sentence-transformers model, to match text by meaning", "its name")
    answer_names: tuple[str, ...] = _columns("What the labels or targets are called in files")
    date_format: str = _option("", "How dates are written, as in %d/%m/%Y", "a strptime format")
    decimal: str = _option("", "The decimal mark in strings", ". or ,", ("", ".", ",").__contains__)
    id_name: str = _option("", "What the ids are called in tables", "a column name")
    tag_names: tuple[str, ...] = _columns("What the tags are called in tables")
    kept_names: tuple[str, ...] = _columns("What the kept columns are called in tables")
    weight_name: str = _option("", "What the sample weights are called in tables", "a column name")
    id_type: str = _choice("What string ids stand for", "", *_STAND_INS)
    label_type: str = _choice("What string labels stand for", "", *_STAND_INS)

    nbits: int = _expert("nbits")
    hnsw_m: int = _expert("hnsw_m")
    nlist: int = _expert("nlist")
    nprobe: int = _expert("nprobe")
    ef_search: int = _expert("ef_search")
    candidates: int = _expert("candidates")

    @property
    def fixes_search(self) -> bool:
        """Whether an expert has set search parameters in place of a recall."""
        return bool(self.nprobe or self.ef_search or self.candidates)

    @classmethod
    def of(cls, named: Mapping[str, Any]) -> "Settings":
        """From checked options, with the defaults that depend on other options."""
        if "p" in named and named.get("metric") != "minkowski":
            raise InvalidInput(
                "p is the power of the minkowski metric; set metric to minkowski too"
            )
        recall = 0.95 if named.get("index") in APPROXIMATE_ONLY else 1.0
        return cls(**{"recall": recall, **named})


OPTIONS: dict[str, Option] = {f.name: f.metadata["option"] for f in dataclasses.fields(Settings)}


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are not None, each checked."""
    for name in options.keys() - OPTIONS.keys():
        raise InvalidInput(f"there is no option {show(name)}; the options are {', '.join(OPTIONS)}")
    return {n: OPTIONS[n].check(n, value) for n, value in options.items() if value is not None}
