"""How a column is found by its name."""

import unicodedata
from collections.abc import Collection


def _loose(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def match_name(name: str, names: Collection[str]) -> str | None:
    """The name itself, or else the only one that differs from it in letter case and spacing."""
    if name in names:
        return name
    alike = [other for other in names if _loose(other) == _loose(name)]
    return alike[0] if len(alike) == 1 else None
