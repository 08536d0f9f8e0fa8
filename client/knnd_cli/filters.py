"""--where, from text to the library's filters."""

import re
from typing import Any

import numpy as np

import knnd
from knnd.errors import show
from knnd_cli.flags import QueryFlags, listed

_CONDITION = re.compile(r"\s*(.+?)\s*(<=|>=|==|<|>|=)\s*(.*?)\s*")


def typed(text: str, kind: str, what: str) -> Any:
    """A value from the command line, as one of a stored column's kind."""
    try:
        if kind == "boolean":
            return {"true": True, "false": False}[text.lower()]
        if kind == "time":
            return np.datetime64(text)
        if kind in ("text", ""):
            return text
        return int(text) if re.fullmatch(r"[-+]?\d+", text) else float(text)
    except KeyError, ValueError:
        raise knnd.InvalidInput(
            f"{what} holds {kind} values, and {show(text)} is not one"
        ) from None


def parse_where(conditions: list[str] | None, info: knnd.ModelInfo) -> dict[str, dict[str, Any]]:
    kinds, where = dict(zip(info.tags, info.tag_kinds, strict=True)), dict[str, dict[str, Any]]()
    for condition in conditions or ():
        if not (match := _CONDITION.fullmatch(condition)):
            raise knnd.InvalidInput(
                f"--where takes tag=a,b or tag>=1 and the like, not {show(condition)}"
            )
        tag, test, text = match.groups()
        test, values = ("in", listed([text])) if test in ("=", "==") else (test, [text])
        if test in where.setdefault(tag, {}):
            raise knnd.InvalidInput(
                f"--where tests {show(tag)} in the same way twice; for any of several, write "
                f"{tag}=a,b"
            )
        where[tag][test] = [
            typed(value, kinds.get(tag, ""), f"tag {show(tag)}") for value in values
        ]
    return where


def query_options(flags: QueryFlags, info: knnd.ModelInfo) -> dict[str, Any]:
    return vars(flags) | {"where": parse_where(flags.where, info)}
