import contextlib
import csv
import io
import sys
from types import SimpleNamespace

import pytest

import knnd
from knnd_cli.main import build


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Runs a command in this process, in a directory of its own. A refusal is raised."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KNND_DATA_DIR", str(tmp_path / "data"))

    def ran(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["knnd", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capfd.readouterr()
        with contextlib.suppress(SystemExit):
            build()(prog_name="knnd")
        sys.stdout.flush()
        out, err = capfd.readouterr()
        assert "Usage:" not in err, err
        return SimpleNamespace(out=out, err=err, rows=list(csv.DictReader(io.StringIO(out))))

    return ran


@pytest.fixture
def stored(tmp_path):
    def rows(name="m"):
        with knnd.embedded(tmp_path / "data") as client:
            found = client.model(name).get()
        points = found.points
        listed = (
            {n: c.tolist() for n, c in points.items()}
            if isinstance(points, dict)
            else points.tolist()
        )
        answers = found.labels if found.targets is None else found.targets
        return repr(listed), None if answers is None else answers.tolist()

    return rows
