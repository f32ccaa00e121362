"""The command `l2sim confirm` and its flags. confirm_screen.py prints its result."""

import re
import sys
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import typer

from l2sim.base.errors import InputError
from l2sim.base.files.code import IN_A_FILE
from l2sim.base.settings.fields import parse_assignments
from l2sim.cli.confirm_screen import Written, print_candidates, print_verdict
from l2sim.cli.flags import OutputFlags, ProblemFlags, RunFlags, ShapeFlags, Text, flag
from l2sim.cli.next_commands import command_line
from l2sim.cli.output import plain
from l2sim.devices import DeviceError, device_class
from l2sim.hardware import DEFAULT, DEFAULT_SOC
from l2sim.hardware.soc import UNSETTLED
from l2sim.measuring.confirmation import confirmation
from l2sim.problems import DEFAULT_KERNEL, load_kernel
from l2sim.readers.shape_lists import ShapesLike, load_shapes

_EXIT_DEVICE_FAILED = 1
_SOURCE_PANEL, _DEVICE_PANEL = "Where the times come from", "On a device"


@dataclass(frozen=True)
class ConfirmFlags:
    """The flags that are passed to `l2sim.confirm` unchanged, under the same names."""

    device: Annotated[
        Text,
        flag(
            _SOURCE_PANEL,
            "cpu|cuda|npu",
            "Time l2sim's own kernel on this device. npu needs CANN, torch-npu and triton-ascend, and cuda "
            "needs torch and triton. cpu needs nothing more, but says nothing about Ascend.",
        ),
    ] = None
    write_candidates: Annotated[
        Text,
        flag(
            _SOURCE_PANEL,
            "FILE",
            "Write the candidates to a CSV, for you to fill in with your kernel's times.",
        ),
    ] = None
    script: Annotated[
        Text,
        flag(
            _SOURCE_PANEL,
            "FILE.py",
            "With --write-candidates, also write a script for timing the candidates on a board. It uses "
            "pto-isa's run.py, or mstuner if the kernel is CATLASS's. The board needs no l2sim.",
        ),
    ] = None
    times: Annotated[
        Text,
        flag(
            _SOURCE_PANEL,
            "FILE",
            "Read the times from a CSV that you filled in, a file that --save wrote, or mstuner's results.",
        ),
    ] = None
    baseline: Annotated[
        Text,
        flag(
            _SOURCE_PANEL,
            "FILE",
            "Say whether each candidate is faster or slower than in this file of earlier times. If you give "
            "no shape, the file's candidates are run again.",
        ),
    ] = None
    cases: Annotated[
        Text,
        flag(
            "Order",
            "FILE",
            "Take the shapes and the candidates from a CSV, such as `tune --shortlist` writes.",
        ),
    ] = None
    runs: Annotated[
        Text,
        flag(
            "Order",
            "N",
            "Choose the N candidates, over all shapes, from which `l2sim calibrate` will learn most. 32 is a "
            "good number. By default each shape gets about ten.",
        ),
    ] = None
    rounds: Annotated[
        Text,
        flag(
            _DEVICE_PANEL,
            "N",
            "Time each candidate N times, from 5 to 1,000. The default is 5 to 21, with more for quick "
            "kernels.",
        ),
    ] = None
    threads: Annotated[
        Text,
        flag(_DEVICE_PANEL, "N", "With --device cpu, run N threads that share the cache. The default is 1."),
    ] = None
    counters: Annotated[
        bool,
        flag(
            _DEVICE_PANEL, None, "With --device npu, also read L2's hit rate from the profiler.", "--counters"
        ),
    ] = False
    seed: Annotated[
        str,
        flag(_DEVICE_PANEL, "N", "Seed the random inputs, and the order of the candidates in each round."),
    ] = "0"
    save: Annotated[
        Text,
        flag(
            _DEVICE_PANEL,
            "FILE",
            "Save the times in a CSV after every round. `l2sim calibrate`, --times and --baseline can read "
            "it.",
        ),
    ] = None
    soc: Annotated[
        Text,
        flag(
            "Model",
            "NAME|FILE",
            "Predict the times for this chip. The default is the device's chip, or the one that the file "
            f"names, or else {DEFAULT_SOC}.",
        ),
    ] = None
    kernel: Annotated[
        Text,
        flag(
            "Model",
            "NAME|FILE",
            "Name the kernel, such as pto or catlass. The default is the device's kernel, or the one that "
            "the file names, or else pto.",
        ),
    ] = None
    start: Annotated[
        Text,
        flag(
            "Model",
            "cold|warm|rotating",
            "Say what L2 holds at each launch: nothing (cold), this launch's tensors (warm), or those of "
            "another launch (rotating). The default is what the script or the file has, or else cold.",
        ),
    ] = None
    l2_capacity: Annotated[
        Text,
        flag(
            "Model",
            "full|safe|FRACTION",
            "Predict as if the kernel had only this share of L2. safe is the share that pto-isa's rule "
            "fills. The default is full.",
        ),
    ] = None
    assume: Annotated[
        str,
        flag("Model", "NAME", f"Predict under another assumption about the chip: {', '.join(UNSETTLED)}."),
    ] = DEFAULT


def confirm(
    flags: ConfirmFlags,
    problem: ProblemFlags,
    many: ShapeFlags,
    run: RunFlags,
    output: OutputFlags,
    schedules: Annotated[
        list[str] | None,
        flag(
            "Order",
            "NAME[:KEY=VALUE,...]",
            "Time this tile order beside the kernel's default order. Give one such as n-group:width=4, or "
            "FILE.py:function. You can repeat this flag. By default about ten orders are chosen for you.",
            "--schedule",
        ),
    ] = None,
    tile: Annotated[
        Text,
        flag(
            "Model",
            "MxNxK",
            "Set the tile of C and the depth of one panel. The default is the kernel's tile.",
        ),
    ] = None,
    settings: Annotated[
        list[str] | None,
        flag(
            "Model",
            "KEY=VALUE",
            "Change a setting of the chip or the kernel, as in l2_ways=16 or kernel.shuffle_k=true. You can "
            "repeat this flag.",
            "--set",
        ),
    ] = None,
) -> None:
    """Time several tile orders on a real device, and say whether they rank as predicted.

    Each order to be timed is called a candidate. Give exactly one of --device, --write-candidates and
    --times. The exit status is 0 whatever the verdict.

    If you give no shape, l2sim uses the nine GEMMs that pto-isa's own benchmark times, which --shapes calls
    'upstream'. For --device cpu, it picks three GEMMs that suit the processor's cache instead.

    Example: l2sim confirm --device npu -m 1024 -n 2048 -k 2048 --save runs.csv

    Example: l2sim confirm -m 1024 -n 2048 -k 2048 --write-candidates pto.csv --script time_pto.py
    """
    if output.plot is not None and flags.write_candidates is not None:
        raise InputError("--plot needs measured times; give it with --times, once the file is filled in")
    changes = parse_assignments(settings or ()) | ({} if tile is None else {"kernel.tile": tile})
    shapes = _shapes(problem, many, flags, tile)
    try:
        with run.watched("Confirming") as running:
            result = confirmation.confirm(
                shapes, schedules=schedules or None, settings=changes, **vars(flags), **running
            )
    except DeviceError as error:
        print("l2sim:", "\n".join(map(plain, str(error).splitlines())), file=sys.stderr)
        raise typer.Exit(_EXIT_DEVICE_FAILED) from None
    # A file names an order that is a Python function, but only the flag can supply that function.
    functions = [order for order in schedules or () if re.fullmatch(IN_A_FILE, order)]
    if flags.write_candidates is not None:
        chip = {"soc": flags.soc or DEFAULT_SOC, "set": settings}
        written = Written(flags.write_candidates, flags.script, bool(flags.runs), functions, chip)
        screen = partial(print_candidates, written, output.verbose)
    else:
        calibrate = "" if functions else _calibrate_command(flags, tile, settings)
        screen = partial(print_verdict, flags.times, flags.save, calibrate, output.verbose)
    output.report(result, screen)


def _calibrate_command(flags: ConfirmFlags, tile: Text, settings: list[str] | None) -> str:
    """Return the command that fits a board to the measured times, or "" if they are in no file."""
    board = {"output": "board.toml"}
    if flags.times is not None:
        given = {
            "soc": flags.soc,
            "kernel": flags.kernel,
            "start": flags.start,
            "tile": tile,
            "set": settings,
        }
        return command_line("calibrate", flags.times, given, board)
    # A saved run records its chip, kernel and start.
    return "" if flags.save is None else command_line("calibrate", flags.save, board)


def _shapes(problem: ProblemFlags, many: ShapeFlags, flags: ConfirmFlags, tile: Text) -> ShapesLike | None:
    """Return the shapes that the flags name, or None if they leave the choice to `l2sim.confirm`."""
    given = problem.given()
    if many == ShapeFlags(confirmation.UPSTREAM):
        return load_shapes(confirmation.UPSTREAM_SHAPES, **given)
    if many.given or not given:
        return many.load(problem)
    if flags.device is not None:
        # Without --dtype, the shape takes the type that the device prefers.
        problem = ProblemFlags(**{"dtype": device_class(flags.device).dtype, **given})
    return problem.gemm(load_kernel(flags.kernel or DEFAULT_KERNEL, tile=tile))
