"""The table of `l2sim`'s commands, and the one-line message with which each kind of failure ends."""

import errno
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from typing import Annotated, Any

import typer

import l2sim
from l2sim.base.errors import InputError
from l2sim.cli.flags import with_flag_groups
from l2sim.cli.help import CommandWithHelp, GroupWithHelp
from l2sim.cli.output import plain

FAULT, BAD_INPUT = 1, 2
_WRITE_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF)
# Typer exports only this subclass, and its releases differ on where the base class lives.
_UsageError: Any = typer.BadParameter.__base__

# This maps each command to its module in l2sim/cli/. The help lists the commands in this order.
COMMANDS = {
    **{name: name for name in ("tune", "simulate", "advise")},
    **dict.fromkeys(("recipe", "order", "socs"), "lookups"),
    **dict.fromkeys(("sweep", "size"), "studies"),
    "confirm": "confirm",
    **dict.fromkeys(("profile", "validate", "calibrate"), "validation"),
}


def application(commands: Iterable[str] = COMMANDS) -> typer.Typer:
    """Return the Typer application with these commands, importing only their modules."""
    app = typer.Typer(
        cls=GroupWithHelp,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for name in commands:
        command = getattr(import_module(f"l2sim.cli.{COMMANDS[name]}"), name)
        app.command(cls=CommandWithHelp)(with_flag_groups(command))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"l2sim {l2sim.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Predict how the tile order and the L2 cache decide the time of a GEMM on Huawei Ascend NPUs.

    Start with `l2sim tune`, which chooses swizzleCountN for your GEMM, as in the example at the end. Add
    --help after any command to see its options.

    Example: l2sim tune -m 1024 -n 7168 -k 8192 --soc Ascend910B4
    """


def run(arguments: list[str]) -> int:
    """Run a command, and return its exit status. Bad input and faults of the host each print one line."""
    # Loading every command would take a third of a small simulation's time.
    app = application(COMMANDS.keys() & arguments[:1] or COMMANDS)
    try:
        if sys.stdout is None:
            raise InputError("standard output is closed; send it to /dev/null if it is not wanted")
        status = app(arguments or ["--help"], prog_name="l2sim", standalone_mode=False)
        sys.stdout.flush()
    except (InputError, _UsageError) as error:
        return _fail(_explain(error), BAD_INPUT)
    except BrokenPipeError:
        return FAULT  # A program such as `head` has stopped reading, which needs no message.
    except OSError as error:
        return _fail(f"cannot {_what_failed(error)}: {error.strerror or error}", FAULT)
    except MemoryError:
        return _fail("out of memory; try fewer --workers, a larger tile, or --engine analytic", FAULT)
    return int(status or 0)


def _what_failed(error: OSError) -> str:
    """Return the words that complete "cannot ..." for this error.

    An error in writing a file has that file's name, so a failed write without a name was to standard output.
    """
    if error.filename is not None:
        return f"use {error.filename}"
    return "write to standard output" if error.errno in _WRITE_FAULTS else "go on"


def _fail(message: str, status: int) -> int:
    with suppress(OSError):
        if sys.stderr:
            print(f"l2sim: {plain(message)}", file=sys.stderr)
    return status


def _explain(error: Any) -> str:
    """Return the message for bad input. Typer's own messages get a pointer to the help."""
    if isinstance(error, InputError):
        return str(error)
    command = error.ctx.command_path if error.ctx else "l2sim COMMAND"
    return f"{error.format_message().rstrip('.')} (see `{command} --help`)"
