"""The `l2sim` command."""

import atexit
import gc
import io
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Annotated, Any

import typer

import l2sim
from l2sim.cli.flags import with_flag_groups
from l2sim.cli.output import plain
from l2sim.errors import InputError

BAD_INPUT = 2
_OBJECTS_PER_COLLECTION = 100_000
# Typer exports only this subclass, and its releases differ on where the base class lives.
_UsageError: Any = typer.BadParameter.__base__

# The module of each, in the order of the help.
COMMANDS = {
    **{name: name for name in ("tune", "simulate", "advise")},
    **dict.fromkeys(("recipe", "order", "socs"), "lookups"),
    **dict.fromkeys(("sweep", "size"), "studies"),
    "confirm": "confirm",
    **dict.fromkeys(("profile", "validate", "calibrate"), "validation"),
}


def _app(commands: Iterable[str]) -> typer.Typer:
    app = typer.Typer(
        help="Predict how tile order and L2 decide the time of a GEMM on Huawei Ascend NPUs.",
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for name in commands:
        app.command()(with_flag_groups(getattr(import_module(f"l2sim.cli.{COMMANDS[name]}"), name)))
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
    pass


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' names may not fit the locale
    if arguments is None:
        arguments = sys.argv[1:]
        # Imports and Numba make many objects that last, and searching them for garbage is slow.
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        atexit.register(gc.freeze)
    # Loading every command would take a third of a small simulation's time.
    app = _app(COMMANDS.keys() & arguments[:1] or COMMANDS)
    try:
        status = app(arguments or ["--help"], prog_name="l2sim", standalone_mode=False)
    except (InputError, _UsageError) as error:
        print(f"l2sim: {plain(_explain(error))}", file=sys.stderr)
        status = BAD_INPUT
    sys.exit(status or 0)


def _explain(error: Any) -> str:
    if isinstance(error, InputError):
        return str(error)
    command = error.ctx.command_path if error.ctx else "l2sim COMMAND"
    return f"{error.format_message().rstrip('.')} (see `{command} --help`)"
