"""Users' text cannot drive a terminal, and reaches a file or a pipe as it is."""

import json
import os
import pty
import sys
import tty
from concurrent.futures import ThreadPoolExecutor

import pytest

HOSTILE = "é\x1b[31mred\x07\x9b2J\x7f\u202e"
COMMANDS = [
    "get m",
    "predict m rows.csv",
    "neighbors m rows.csv",
    "suspects m",
    "info m",
    "info m --json",
    "evaluate m",
    "evaluate m --json",
]


@pytest.fixture
def on_a_terminal(run, monkeypatch):
    def read(master):
        shown = b""
        while not shown.endswith(b"\0"):
            shown += os.read(master, 1 << 16)
        return shown[:-1].decode()

    def ran(*arguments):
        master, slave = pty.openpty()
        tty.setraw(slave)
        with ThreadPoolExecutor(1) as thread, open(slave, "w", encoding="utf-8") as terminal:
            reading = thread.submit(read, master)
            with monkeypatch.context() as patch:
                patch.setattr(sys, "stdout", terminal)
                try:
                    run(*arguments)
                finally:
                    print(end="\0", file=terminal, flush=True)
            shown = reading.result()
        os.close(master)
        return shown

    return ran


@pytest.fixture(autouse=True)
def model(run, tmp_path):
    rows = [f"{n % 10},{HOSTILE if n != 5 else 'other'}" for n in range(40)]
    (tmp_path / "rows.csv").write_text("\n".join([f"x{HOSTILE},y", *rows]), "utf-8")
    run("fit", "m", "rows.csv", "--classify", "y")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_terminal_shows_control_characters_as_text(on_a_terminal, command):
    shown = on_a_terminal(*command.split())
    assert "é" in shown and "[31mred" in shown
    assert shown.replace("\n", "").isprintable()
    if "--json" in command:
        assert HOSTILE in json.loads(shown)["classes"]


@pytest.mark.parametrize("command", COMMANDS[:4])
def test_a_pipe_gets_them_unchanged(run, command):
    assert HOSTILE in run(*command.split()).out
