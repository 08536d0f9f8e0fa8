"""A pytest plugin that puts knnd's estimators in place of scikit-learn's."""

import json
import os
from pathlib import Path

import sklearn.cluster  # these keep scikit-learn's own search, to be compared with
import sklearn.manifold
import sklearn.neighbors

import knnd.sklearn
from knnd.sklearn._fitted import Fitted

outcomes, searches = {}, []

for name in knnd.sklearn.__all__:
    setattr(sklearn.neighbors, name, getattr(knnd.sklearn, name))


def _counted(search):
    def counted(*arguments):
        found = search(*arguments)
        searches.append(search.__name__)
        return found

    return counted


Fitted.nearest, Fitted.within = _counted(Fitted.nearest), _counted(Fitted.within)


def pytest_runtest_logreport(report):
    if report.when == "call" or report.failed:
        outcomes[report.nodeid.partition("::")[2]] = report.outcome


def pytest_sessionfinish():
    Path(os.environ["OUTCOMES"]).write_text(json.dumps([outcomes, len(searches)]))
