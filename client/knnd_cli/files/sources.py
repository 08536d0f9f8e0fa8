"""Opens any input file. A new format is one file and one line here."""

import contextlib
import glob
import importlib
import re
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

import pyarrow as pa

from knnd.errors import InvalidInput, show
from knnd_cli.files.base import Batch, Source
from knnd_cli.files.delimited import open_text
from knnd_cli.flags import FileForm

_FORMATS = {
    "delimited.Delimited": ("csv", "tsv", "txt"),
    "parquet.Parquet": ("parquet", "pq"),
    "json_lines.JsonLines": ("jsonl", "ndjson", "json"),
    "workbook.Workbook": ("xlsx", "xlsm", "xls", "ods"),
    "arrays.Arrays": ("npy", "npz"),
    "arff.Arff": ("arff",),
    "libsvm.Libsvm": ("libsvm", "svm", "svmlight"),
}
_BY_ENDING = {ending: path for path, endings in _FORMATS.items() for ending in endings}
_LIBSVM = re.compile(r"[-+]?[\d.]+( qid:\d+)?\s+(0|[1-9]\d*):[-+.\deE]+(\s+\d+:|\s*$)")
STANDARD_INPUT = "-"


def expand(patterns: list[str]) -> list[str]:
    """File names, with any globs that the shell left alone expanded."""
    names = []
    for pattern in patterns:
        found = (
            [pattern]
            if pattern == STANDARD_INPUT or Path(pattern).exists()
            else sorted(glob.glob(pattern, recursive=True))
        )
        if not found:
            raise InvalidInput(f"there is no file {show(pattern)}")
        names += found
    return names


@contextlib.contextmanager
def _titled(title: str) -> Iterator[None]:
    try:
        yield
    except (InvalidInput, pa.ArrowInvalid, EOFError, OSError) as error:
        raise InvalidInput(f"{title}: {getattr(error, 'strerror', None) or error}") from None


def _looks_like_libsvm(path: Path, form: FileForm) -> bool:
    """Such files seldom have an ending."""
    with open_text(path, form.encoding) as (text, _):
        lines = [line for line in text.read(1 << 16).split("\n") if line.strip()[:1] not in "#"]
    return bool(lines) and not form.separator and all(map(_LIBSVM.match, lines[:2]))


@contextlib.contextmanager
def open_source(name: str, form: FileForm, expected: Collection[str] = ()) -> Iterator[Source]:
    """`expected` names columns that should be there, which helps to recognise a header."""
    title, path = "standard input" if name == STANDARD_INPUT else name, Path(name)
    if form.decimal not in (None, ".", ","):
        raise InvalidInput(f"--decimal takes . or , and not {show(form.decimal)}")
    if form.format and form.format not in _BY_ENDING:
        raise InvalidInput(
            f"--format takes one of {', '.join(_BY_ENDING)}, not {show(form.format)}"
        )
    endings = [suffix[1:].lower() for suffix in reversed(path.suffixes[-2:])]
    ending = form.format or next((each for each in endings if each in _BY_ENDING), "txt")
    with contextlib.ExitStack() as stack:
        with _titled(title):
            if name == STANDARD_INPUT or not path.is_file():  # a pipe can be read only once
                stream = (
                    sys.stdin.buffer
                    if name == STANDARD_INPUT
                    else stack.enter_context(path.open("rb"))
                )
                copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="knnd-"))
                shutil.copyfileobj(stream, copy)
                copy.flush()
                path = Path(copy.name)
            if ending == "txt" and not form.format and _looks_like_libsvm(path, form):
                ending = "libsvm"
            module, kind = _BY_ENDING[ending].split(".")
            source: Source = getattr(importlib.import_module(f"{__package__}.{module}"), kind)(
                path, form, expected
            )
        source.title, source.decimal = title, form.decimal or source.decimal
        yield source


def batches_of(source: Source) -> Iterator[Batch]:
    with _titled(source.title):
        yield from source.batches()
