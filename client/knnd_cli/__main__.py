"""Starts the command. Most commands are brief, so starting and stopping are much of their time."""

__lazy_modules__ = ["knnd_cli.main"]

import gc

from knnd_cli.main import run


def main() -> None:
    # Imports make a great many objects and no garbage, so collecting during them is wasted.
    gc.set_threshold(200_000)
    try:
        run()
    finally:
        gc.freeze()  # and so is collecting on the way out


if __name__ == "__main__":
    main()
