"""The table of metrics. Other code asks an entry what it can do, and never tests its name."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class MetricKind:
    name: str
    power: float | None
    """The p of the Lp norm in which indexes measure, which decides the indexes that serve it.
    None where the `p` option gives it. 0 where no norm bounds it, so that every row is compared.
    """
    unit_length: bool = False
    """Rows are normalised first, and a zero vector is refused."""
    geographic: bool = False
    """Rows are a latitude and a longitude, which cannot be scaled, weighted or imputed."""
    categorical: bool = False
    """Values are only equal or not. So columns take no weights, and text is not split."""
    sparse: bool = True
    """It serves sparse matrices and text."""
    standardised: bool = True
    """A table's columns are scaled to unit variance by default."""
    density: bool = True
    """The distance is the norm itself, so that a ball has a known volume."""
    tuned_for: tuple[str, ...] = ()
    """The encodings for which `tune` tries it."""


_KINDS = (
    MetricKind("euclidean", 2.0, tuned_for=("table",)),
    MetricKind(
        "cosine", 2.0, unit_length=True, standardised=False, density=False, tuned_for=("array",)
    ),
    MetricKind("manhattan", 1.0, tuned_for=("array", "table")),
    MetricKind("chebyshev", math.inf),
    MetricKind("minkowski", None),
    MetricKind("hamming", 0.0, categorical=True, standardised=False, density=False),
    MetricKind("haversine", 2.0, geographic=True, sparse=False, standardised=False, density=False),
)
METRICS = {kind.name: kind for kind in _KINDS}
"""The first is the default."""
TEXT_METRIC = "cosine"
NORMS = {1.0: "manhattan", 2.0: "euclidean", math.inf: "chebyshev"}
"""The Lp norms that have names, and kernels, of their own."""
