"""Groups of flags that several commands share, each declared once."""

import contextlib
import dataclasses
import functools
import inspect
import shlex
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import platformdirs
import typer

import knnd
from knnd.settings import INDEX_OPTIONS, OPTIONS, RECORDED, Settings

Name = Annotated[str, typer.Argument(help="The model's name.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Replace = Annotated[bool, typer.Option("--replace", help="Swap out a model of the same name.")]
DataDir = Annotated[
    Path | None, typer.Option(help="Where models are kept. Default: your user data directory.")
]
_ELSEWHERE = "--data-dir or --server names another place"


def flag(help: str, panel: str | None = None, *names: str, **options: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **options)


def data_directory(given: Path | None) -> Path:
    return (given or platformdirs.user_data_path("knnd")).expanduser()


def listed(values: list[str] | None) -> list[str]:
    """From a flag that can be repeated, and can hold several values with commas between."""
    return [part.strip() for value in values or () for part in value.split(",") if part.strip()]


@dataclass(frozen=True)
class Connection:
    data_dir: DataDir = None
    server: Annotated[
        str | None, flag("HOST:PORT of a server; several, with commas, for replicas.", "Server")
    ] = None
    token: Annotated[str | None, flag("Its bearer token. Prefer the variable.", "Server")] = None
    tls: Annotated[bool, flag("Use TLS, trusting the public roots.", "Server", "--tls")] = False
    tls_ca: Annotated[Path | None, flag("Use TLS, trusting this CA certificate.", "Server")] = None
    client_cert: Annotated[Path | None, flag("A certificate for mutual TLS.", "Server")] = None
    client_key: Annotated[Path | None, flag("Its private key.", "Server")] = None
    timeout: Annotated[float | None, flag("Seconds to allow each call.", "Server")] = None

    @property
    def remote_options(self) -> dict[str, Any]:
        secured = self.tls or self.tls_ca or self.client_cert
        tls = knnd.Tls(self.tls_ca, self.client_cert, self.client_key) if secured else False
        return {"token": self.token, "tls": tls, "timeout": self.timeout}

    @property
    def is_absent(self) -> bool:
        """Whether it names a data directory that has not been made."""
        return not (self.server or data_directory(self.data_dir).exists())

    @contextlib.contextmanager
    def open(self, create: bool = False) -> Iterator[knnd.Client]:
        """Only with `create` is a data directory made. Errors say where the command looked."""
        directory = data_directory(self.data_dir)
        if self.is_absent and not create:
            raise knnd.NotFound(f"there is no data directory {directory}; {_ELSEWHERE}")
        if self.server:
            client = knnd.connect(self.server, **self.remote_options)
        else:
            client = knnd.embedded(directory, wait=self.timeout or 3600)
        with client:
            try:
                yield client
            except knnd.NotFound as error:
                if not str(error).startswith("there is no model"):
                    raise
                place = f"at {self.server}" if self.server else f"in {directory}"
                hint = "" if self.server or self.data_dir else f"; {_ELSEWHERE}"
                raise knnd.NotFound(f"{error} {place}{hint}") from None
            except knnd.Damaged as error:
                flags = ["--server", self.server] if self.server else ["--data-dir", str(directory)]
                text = str(error).replace("--data-dir DIRECTORY", shlex.join(flags))
                raise knnd.Damaged(text) from None

    @contextlib.contextmanager
    def model(self, name: str) -> Iterator[knnd.Model]:
        with self.open() as client:
            yield client.model(name)


@dataclass(frozen=True)
class FileForm:
    """What a file does not always say of itself."""

    format: Annotated[
        str | None,
        flag("csv, parquet, jsonl, xlsx, npy, npz, arff or libsvm. Default: by its name.", "File"),
    ] = None
    header: Annotated[
        bool | None,
        flag(
            "Whether the first row names the columns.",
            "File",
            "--header/--no-header",
            show_default=False,
        ),
    ] = None
    skip_rows: Annotated[
        int | None, flag("Lines to pass over before the table.", "File", min=0)
    ] = None
    separator: Annotated[str | None, flag("The character between values, or 'tab'.", "File")] = None
    decimal: Annotated[str | None, flag("The decimal mark: . or ,", "File")] = None
    encoding: Annotated[str, flag("The text encoding, such as cp1252 or utf-16.", "File")] = "utf-8"
    sheet: Annotated[str | None, flag("The sheet of a workbook.", "File")] = None
    features: Annotated[str | None, flag("The array of points in an .npz file.", "File")] = None


@dataclass(frozen=True)
class QueryFlags:
    k: Annotated[int | None, flag("Override the model's k.", "Query", "--k", "-k")] = None
    weights: Annotated[str | None, flag("Override its weighting.", "Query")] = None
    recall: Annotated[float | None, flag("Override its recall.", "Query")] = None
    where: Annotated[
        list[str] | None, flag("A filter: tenant=a,b or year>=2020. Can be repeated.", "Query")
    ] = None


def _fit_flag(name: str) -> tuple[str, Any, Any]:
    option, default = OPTIONS[name], getattr(Settings, name)
    text = option.help + (
        f": {option.expected.removeprefix('one of ')}." if "one of" in option.expected else "."
    )
    text += f" Default: {default}." if default and "one of" not in option.expected else ""
    names = [f"--{name.replace('_', '-')}", *(["-k"] if name == "k" else [])]
    if default is True:
        names[0] += f"/--no-{name}"
    kind: Any = list[str] if option.kind is tuple else option.kind
    return name, Annotated[kind | None, flag(text, "Model", *names, show_default=False)], None


FitFlags: Any = dataclasses.make_dataclass(
    "FitFlags",
    [_fit_flag(name) for name in OPTIONS if name not in (*RECORDED, "decimal")],
    frozen=True,
)
"""One flag for each of the library's options."""
CopyFlags: Any = dataclasses.make_dataclass(
    "CopyFlags",
    [_fit_flag(name) for name in ("k", "weights", "class_weights", *INDEX_OPTIONS)],
    frozen=True,
)
"""Those that a copy can change."""


def expanded(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of each dataclass that a command takes, as flags of their own."""
    hints = typing.get_type_hints(command, include_extras=True)
    groups = {
        name: hint
        for name, hint in hints.items()
        if isinstance(hint, type) and dataclasses.is_dataclass(hint)
    }
    own = inspect.signature(command).parameters
    parameters = [parameter for name, parameter in own.items() if name not in groups]
    parameters += [
        inspect.Parameter(
            field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type
        )
        for group in groups.values()
        for field in dataclasses.fields(group)
    ]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group)})
        command(**values)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
