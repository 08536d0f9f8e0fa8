"""A model's options. Each is declared here once, for the library, the server and the commands."""

import dataclasses
import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from knnd.errors import InvalidInput, show

MAX_K = 100_000


@dataclass(frozen=True)
class Option:
    kind: type
    help: str
    expected: str
    accepts: Callable[[Any], object]

    def check(self, name: str, value: Any) -> Any:
        """The value as a plain Python one, or a refusal."""
        wider = {int: numbers.Integral, float: numbers.Real}.get(self.kind, self.kind)
        typed = isinstance(value, wider) and isinstance(value, bool) == (self.kind is bool)
        if not (typed and self.accepts(value)):
            raise InvalidInput(f"{name} must be {self.expected}, not {show(value)}")
        return self.kind(value)


def _option(default: Any, help: str, expected: str, accepts: Callable[[Any], object]) -> Any:
    option = Option(type(default), help, expected, accepts)
    return dataclasses.field(default=default, metadata={"option": option})


def _choice(help: str, *choices: str) -> Any:
    return _option(choices[0], help, "one of " + ", ".join(choices), choices.__contains__)


@dataclass(frozen=True)
class Settings:
    """The options of `Client.fit`, with their defaults."""

    k: int = _option(
        5,
        "How many neighbours to use",
        f"a whole number from 1 to {MAX_K}",
        lambda k: 1 <= k <= MAX_K,
    )
    weights: str = _choice("How neighbours count", "uniform", "distance", "adaptive")
    metric: str = _choice("How distance is measured", "euclidean", "cosine", "manhattan")
    scale: str = _choice(
        "How columns are scaled (named ones default to standard)",
        *("none", "standard", "minmax", "robust"),
    )
    index: str = _choice(
        "What proposes candidates", "auto", "scan", "kdtree", "faiss-flat", "torch"
    )
    device: str = _option(
        "auto",
        "Where to search",
        "auto, cpu, cuda or cuda:N",
        re.compile(r"auto|cpu|cuda(:[0-9]{1,3})?").fullmatch,
    )


OPTIONS: dict[str, Option] = {f.name: f.metadata["option"] for f in dataclasses.fields(Settings)}


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are not None, each checked."""
    for name in options.keys() - OPTIONS.keys():
        raise InvalidInput(f"there is no option {show(name)}; the options are {', '.join(OPTIONS)}")
    return {n: OPTIONS[n].check(n, value) for n, value in options.items() if value is not None}
