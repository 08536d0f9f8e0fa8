"""--where, from text to the library's filters."""

import re
from typing import Any

import knnd
from knnd.errors import show
from knnd_cli.flags import QueryFlags, listed

_CONDITION = re.compile(r"\s*(.+?)\s*(<=|>=|==|<|>|=)\s*(.*?)\s*")


def parse_where(conditions: list[str] | None) -> dict[str, dict[str, Any]]:
    """The values stay strings, which the server reads as each tag's kind."""
    where = dict[str, dict[str, Any]]()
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
        where[tag][test] = values
    return where


def query_options(flags: QueryFlags) -> dict[str, Any]:
    return vars(flags) | {"where": parse_where(flags.where)}
