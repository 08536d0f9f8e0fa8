"""A batch job: reading, scoring and writing overlap, and each finished batch is kept."""

import contextlib
import dataclasses
import fcntl
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import knnd
from knnd._files.durable import replacing
from knnd.values import Features
from knnd_cli.batch.scorer import Extras, Scorer, rejects_of
from knnd_cli.files.base import Source
from knnd_cli.files.fields import Fields
from knnd_cli.files.rows import feature_kinds, find_all, model_columns
from knnd_cli.files.sources import STANDARD_INPUT, batches_of, open_source
from knnd_cli.files.writing import Columns, writer_for
from knnd_cli.flags import FileForm, flag, listed
from knnd_cli.terminal import write_data


@dataclass(frozen=True)
class Destination:
    output: Annotated[
        Path | None,
        flag(
            "A .csv, .tsv, .jsonl or .parquet file. Default: CSV on standard output.",
            "Output",
            "--output",
            "-o",
        ),
    ] = None
    keep: Annotated[list[str] | None, flag("Input columns to copy through.", "Output")] = None
    ignore: Annotated[
        list[str] | None,
        flag("Input columns that are not features, for a model fitted on an array.", "File"),
    ] = None
    rejects: Annotated[
        Path | None, flag("List bad rows here and carry on, rather than stop.", "Output")
    ] = None
    restart: Annotated[bool, flag("Discard an interrupted job's work.", "Output", "--restart")] = (
        False
    )


@dataclass(frozen=True)
class Job:
    model: str
    files: list[str]
    form: FileForm
    extras: Extras
    options: dict[str, Any]
    predicting: bool
    to: Destination


@dataclass(frozen=True)
class Piece:
    """One batch's output, and a name that sorts in the order of the input."""

    name: str
    columns: Columns
    rejects: Columns
    blank_rows: int
    done: float


def _ahead[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Works out each next item on another thread, while the last is in use."""
    with ThreadPoolExecutor(1) as thread:
        pending = thread.submit(next, items, None)
        while (item := pending.result()) is not None:
            pending = thread.submit(next, items, None)
            yield item


@contextlib.contextmanager
def open_input(job: Job, name: str, info: knnd.ModelInfo) -> Iterator[Source]:
    with open_source(name, job.form, [*model_columns(info), *listed(job.to.keep)]) as source:
        yield source


def score_source(
    job: Job,
    source: Source,
    prefix: str,
    model: knnd.Model,
    info: knnd.ModelInfo,
    finished: Callable[[str], bool],
) -> Iterator[Piece]:
    keep = find_all(source, job.to.keep)
    others = [*keep, *find_all(source, job.to.ignore), *info.answer_names]
    kinds = feature_kinds(source, info, others)
    scorer = Scorer(model, info, job.extras, job.options, job.predicting, job.to.output is None)

    def read() -> Iterator[tuple[str, Fields, Features]]:
        for number, batch in enumerate(batches_of(source)):
            name = f"{prefix}-{number:08d}"
            # A finished batch is still read while it could show the file's decimal mark.
            if not finished(name) or (source.textual and source.decimal is None):
                fields = Fields(source, batch, dict.fromkeys([*kinds, *keep]))
                points = fields.features(kinds)
                if not finished(name):
                    yield name, fields, points

    for name, fields, points in _ahead(read()):
        if job.to.rejects is None:
            fields.stop_at_faults("; to carry on past such rows, pass --rejects FILE")
        columns = scorer.score(fields, points, keep, job.to.rejects is not None)
        yield Piece(name, columns, rejects_of(fields), fields.blank_rows, fields.batch.done)


class Workspace:
    """OUTPUT.partial: a file for each finished piece, and a record of what the job was."""

    def __init__(self, folder: Path, job: Job) -> None:
        self.folder, self._job = folder, job

    def finished(self, name: str) -> bool:
        return (self.folder / f"{name}.part").exists()

    def save(self, piece: Piece) -> None:
        to, first = self._job.to, not piece.name.strip("0-")
        notes = {
            "columns": list(piece.columns),
            "blank": piece.blank_rows,
            "rejected": len(piece.rejects["place"]),
        }
        notes["rows"] = len(next(iter(piece.columns.values())))
        files = {"notes": json.dumps(notes).encode()}
        if to.rejects:
            files["rejects"] = writer_for(to.rejects).part(piece.rejects, first)
        if to.output:
            files["part"] = writer_for(to.output).part(
                piece.columns, first
            )  # last, as it marks the piece done
        elif self._job.extras.explain:
            write_data("".join(piece.columns["explanation"].to_pylist()).encode())
        else:
            write_data(writer_for(None).part(piece.columns, first))
        for kind, data in files.items():
            with replacing(self.folder / f"{piece.name}.{kind}") as draft:
                draft.write_bytes(data)

    def save_all(self, pieces: Iterable[Piece], advance: Callable[[float], None]) -> None:
        for piece in _ahead(iter(pieces)):
            self.save(piece)
            advance(piece.done)

    def finish(self) -> dict[str, int]:
        """Joins the pieces under the output's own name, and returns the totals."""
        notes = [json.loads(path.read_bytes()) for path in self.folder.glob("*.notes")]
        if len({tuple(each["columns"]) for each in notes}) > 1:
            raise knnd.Error(
                "the output's columns changed during the job, as the model or the files' columns "
                "did"
            )
        for path, kind in ((self._job.to.rejects, "rejects"), (self._job.to.output, "part")):
            if path:
                with replacing(path) as draft, draft.open("wb") as out:
                    writer_for(path).join(sorted(self.folder.glob(f"*.{kind}")), out)
        shutil.rmtree(self.folder)
        return {
            total: sum(each[total] for each in notes) for total in ("rows", "rejected", "blank")
        }


def _identity(job: Job, revision: str, spread: bool) -> dict[str, Any]:
    """What must be unchanged for a job to resume, by what to call it if it is not."""
    paths = [Path(name) for name in job.files]
    inputs = [(str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) for p in paths]
    options = dataclasses.replace(job, files=[], to=dataclasses.replace(job.to, restart=False))
    return {
        "the input": inputs,
        "the model": revision,
        "an option": [repr(options), spread, knnd.__version__],
    }


@contextlib.contextmanager
def workspace(job: Job, revision: str, spread: bool) -> Iterator[Workspace]:
    output = job.to.output
    for path in filter(None, [output, job.to.rejects]):
        writer_for(path)
        if path.is_dir() or not path.parent.is_dir():
            raise knnd.InvalidInput(
                f"cannot write {path}: it must be a file in a directory that exists"
            )
        if (
            any(path.resolve() == Path(name).resolve() for name in job.files)
            or output == job.to.rejects
        ):
            raise knnd.InvalidInput(
                f"{path} would be overwritten, though it is also an input or another output"
            )
    if output is None or not all(
        name != STANDARD_INPUT and Path(name).is_file() for name in job.files
    ):
        with tempfile.TemporaryDirectory(prefix="knnd-", dir=output and output.parent) as scratch:
            Path(scratch, "job").mkdir()  # what comes from a pipe or goes to one cannot be resumed
            yield Workspace(Path(scratch, "job"), job)
        return
    folder = output.resolve().with_name(f"{output.name}.partial")
    folder.mkdir(exist_ok=True)
    with (folder / "job.json").open("a+") as record:
        try:
            fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise knnd.AlreadyExists(f"another job is writing {output}") from None
        identity = json.loads(json.dumps(_identity(job, revision, spread)))
        if any(folder.glob("*.part")) and not job.to.restart:
            earlier = json.loads((folder / "job.json").read_text() or "{}")
            for what in (what for what, value in identity.items() if earlier.get(what) != value):
                raise knnd.InvalidInput(
                    f"cannot resume the job in {folder}, as {what} has changed; pass --restart to "
                    "begin again"
                )
        else:
            for stale in folder.glob("[0-9]*"):
                stale.unlink()
            record.truncate(0)
            print(json.dumps(identity), file=record, flush=True)
        try:
            yield Workspace(folder, job)
        finally:
            if not any(folder.glob("*.part")):
                shutil.rmtree(folder, ignore_errors=True)


def run_here(
    job: Job,
    work: Workspace,
    model: knnd.Model,
    info: knnd.ModelInfo,
    advance: Callable[[float], None],
) -> None:
    for number, name in enumerate(job.files):
        with open_input(job, name, info) as source:
            pieces = score_source(job, source, f"{number:06d}", model, info, work.finished)
            work.save_all(pieces, lambda done, number=number: advance(number + done))  # type: ignore[misc]
