"""HTML pages that need no other file, and run no script."""

import base64
import contextlib
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from matplotlib.figure import Figure

import knnd
from knnd._files.durable import replacing
from knnd_cli.load.results import Result
from knnd_cli.reports import charts, maps, tables
from knnd_cli.terminal import figure

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430 }
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: .2rem } h2 { font-size: 1.1rem; margin: 2rem 0 .5rem }
div { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .7rem; border-bottom: 1px solid #dde2e8 }
th, td { text-align: right; white-space: nowrap }
th:first-child, td:first-child { text-align: left } th { background: #f2f5f8 }
img { display: block; width: 100%; max-width: 48rem; margin: 1.5rem 0 }
"""
Block = str | tables.Table | Figure | None


def _html(block: Block) -> str:
    if isinstance(block, tables.Table):
        head = (
            "".join(f"<th>{escape(heading)}</th>" for heading in block.headings)
            if any(block.headings)
            else ""
        )
        rows = ("".join(f"<td>{escape(figure(cell))}</td>" for cell in row) for row in block.rows)
        body = "".join(f"<tr>{row}</tr>" for row in (head, *rows))
        return f"<h2>{escape(block.title)}</h2><div><table>{body}</table></div>"
    if isinstance(block, Figure):
        data = base64.b64encode(charts.as_png(block)).decode()
        return f'<img alt="{escape(block.axes[0].get_title())}" src="data:image/png;base64,{data}">'
    return f"<p>{escape(block)}</p>" if block else ""


def _write(path: Path, title: str, blocks: Iterable[Block]) -> None:
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>\n"
    )
    with replacing(path) as draft:
        draft.write_text(page + "\n".join(map(_html, blocks)) + "\n</html>\n", "utf-8")


def _summary(info: knnd.ModelInfo) -> str:
    return (
        f"{info.task.capitalize()} on {info.count:,} points of {info.dimensions:,} columns, with "
        f"k={info.k} and the {info.metric} metric."
    )


def evaluation_page(
    model: knnd.Model,
    info: knnd.ModelInfo,
    result: knnd.Evaluation,
    examples: tables.Table | None,
    path: Path,
) -> None:
    headline, by_k, *others = tables.evaluation(result, 200, examples)
    blocks: list[Block] = [
        _summary(info),
        *result.notes,
        headline,
        by_k,
        charts.error_against_k(result),
        *others,
    ]
    for chart in (charts.precision, charts.confusion, charts.residuals):
        with contextlib.suppress(knnd.InvalidInput):  # each is for one task
            blocks.append(chart(result))
    blocks.append(charts.column_weights(info) if info.columns and info.form == "table" else None)
    with contextlib.suppress(knnd.InvalidInput):  # text has no plane to be drawn on
        plane = maps.Plane.of(model, info, [])
        blocks += [maps.regions(plane, info.k), maps.density(plane)]
    _write(path, f"Evaluation of {info.name}", blocks)


def load_page(
    info: knnd.ModelInfo, results: Sequence[Result], method: str, choice: str, path: Path
) -> None:
    terms = (
        "Recall is the share of neighbours found that are no farther than the true k-th. "
        "Agreement is the share of predictions that equal those of exact search. Latency counts "
        "from when each request was due."
    )
    figures = (
        charts.speed_against_recall(results),
        charts.quality_against_speed(results),
        charts.latencies(results),
    )
    _write(
        path,
        f"Load test of {info.name}",
        [f"{_summary(info)} {method}", choice, tables.load(results), terms, *figures],
    )
