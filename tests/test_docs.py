"""Runs each page's `python` and `console` examples, in order, and checks its links."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from knnd.settings import OPTIONS
from knnd_cli.main import COMMANDS
from processes import command

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
EXAMPLE = re.compile(r"^```(python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "name", sorted(n for n, page in PAGES.items() if EXAMPLE.search(page.read_text()))
)
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, variables = {}, os.environ | {"KNND_DATA_DIR": str(tmp_path / "commands")}
    for kind, text in EXAMPLE.findall(PAGES[name].read_text()):
        if kind == "python":
            exec(compile(text, name, "exec"), names)
        for line in re.findall(r"^\$ knnd (.*)", text, re.MULTILINE):
            subprocess.run(command(*shlex.split(line)), env=variables, check=True)


def test_links_lead_somewhere():
    for page in PAGES.values():
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_every_option_and_command_is_listed():
    assert [name for name in OPTIONS if f"`{name}`" not in PAGES["reference.md"].read_text()] == []
    names = [name for group in COMMANDS.values() for name in group]
    assert [name for name in names if f"`{name}" not in PAGES["commands.md"].read_text()] == []
