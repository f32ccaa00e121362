"""The `l2sim` command."""

import io
import sys
from typing import Annotated, Any

import typer

import l2sim
from l2sim.cli import advise, confirm, lookups, simulate, studies, tune, validation
from l2sim.cli.flags import with_flag_groups
from l2sim.cli.output import plain
from l2sim.errors import InputError

BAD_INPUT = 2
# Typer exports only this subclass, and its releases differ on where the base class lives.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(
    help="Predict how tile order and L2 decide the time of a GEMM on Huawei Ascend NPUs.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (
    *(tune.tune, simulate.simulate, advise.advise, lookups.recipe, lookups.order, lookups.socs),
    *(studies.sweep, studies.size),
    *(confirm.confirm, validation.profile, validation.validate, validation.calibrate),
):
    app.command()(with_flag_groups(_command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"l2sim {l2sim.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' names may not fit the locale
    arguments = sys.argv[1:] if arguments is None else arguments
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
