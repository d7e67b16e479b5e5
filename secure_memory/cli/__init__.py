"""The `secure-memory` command. It only translates to library calls."""

import io
import os
import re
import sys
from collections.abc import Sequence

import typer

from secure_memory._base import files
from secure_memory.cli import options, output
from secure_memory.cli.app import PROGRAM, build
from secure_memory.errors import Interrupted, InvalidInput, VaultError

__all__ = ["main"]

# What a shell reports for a program that a closed pipe has ended.
_CLOSED_PIPE = 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code. No exception gets out."""
    _prepare_streams()
    options.common.reset()
    try:
        code = _run(list(sys.argv[1:] if arguments is None else arguments))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return Interrupted.exit_code
    except OSError as error:
        # Python flushes once more as it exits, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _CLOSED_PIPE if isinstance(error, BrokenPipeError) else VaultError.exit_code
    return code


def _prepare_streams() -> None:
    for name in ("stdin", "stdout", "stderr"):
        # Python has None for a stream that the caller closed.
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), "r+"))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _run(arguments: list[str]) -> int:
    try:
        root = build()
        with root.make_context(PROGRAM, list(arguments)) as context:
            root.invoke(context)
    except typer.Exit as stop:
        return stop.exit_code
    except typer.TyperException as misuse:
        # Parsing may have stopped before it came to --json.
        options.common.json = "--json" in arguments
        return _report_misuse(misuse)
    except (KeyboardInterrupt, typer.Abort):
        return output.report_error(Interrupted())
    except VaultError as error:
        return output.report_error(error)
    except BrokenPipeError:
        raise
    except OSError as error:
        return output.report_error(files.name_os_error(error))
    except Exception as error:
        # Its text could quote what a user wrote.
        return output.report_error(VaultError(f"An unexpected {type(error).__name__} stopped the command."))
    return 0


def _report_misuse(misuse: typer.TyperException) -> int:
    cause = " ".join(misuse.format_message().split())
    if not cause:
        # A group without a command has printed its help.
        return InvalidInput.exit_code
    # The parser repeats stray arguments, which are often the words of a query or a memory.
    if "extra argument" in cause:
        cause = "There are more arguments than this command takes. Put quotes around text that has spaces."
    elif not re.fullmatch(r"--[a-z-]+", getattr(misuse, "option_name", "--none")):
        cause = "An argument starts with a hyphen but is no option. Put such text last, after `--`."
    command = getattr(getattr(misuse, "ctx", None), "command_path", PROGRAM)
    return output.report_error(InvalidInput(cause), f"Run `{command} --help`.")
