"""k-nearest-neighbour classification, regression and search, with the answers of float64 brute
force.

with knnd.connect("localhost:50051") as client:    # or knnd.embedded("./data")
    model = client.fit("digits", X, labels=y, k=5)
    model.predict(Q)
"""

__lazy_modules__ = [
    "knnd.client",
    "knnd.local",
    "knnd.messages",
    "knnd.model",
    "knnd.settings",
    "knnd.tls",
    "knnd.values",
]

import importlib
from typing import Any

from knnd.client import Client, Model, connect
from knnd.errors import (
    AlreadyExists,
    Damaged,
    DataWarning,
    DeadlineExceeded,
    Denied,
    EmptyModel,
    Error,
    Full,
    InvalidInput,
    NotFound,
    Overloaded,
    ReadOnly,
    Unauthenticated,
    Unavailable,
)
from knnd.local import embedded
from knnd.messages import Evaluation, ModelInfo, Neighbors, Output, Suspects
from knnd.results import Explanation, Graph
from knnd.settings import Settings
from knnd.tls import Tls
from knnd.values import Rows

__version__ = "0.1.0"
__all__ = [
    "AlreadyExists",
    "Client",
    "Damaged",
    "DataWarning",
    "DeadlineExceeded",
    "Denied",
    "EmptyModel",
    "Error",
    "Evaluation",
    "Explanation",
    "Full",
    "Graph",
    "InvalidInput",
    "Model",
    "ModelInfo",
    "Neighbors",
    "NotFound",
    "Output",
    "Overloaded",
    "ReadOnly",
    "Rows",
    "Settings",
    "Suspects",
    "Tls",
    "Unauthenticated",
    "Unavailable",
    "connect",
    "embedded",
]


def __getattr__(name: str) -> Any:
    if name in ("aio", "sklearn"):  # they import gRPC and scikit-learn, so only on use
        return importlib.import_module(f"knnd.{name}")
    raise AttributeError(f"module 'knnd' has no attribute {name!r}")
