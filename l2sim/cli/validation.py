"""The commands `validate`, `calibrate` and `profile`, which all read a file of measured times.

validate_screen.py, calibrate_screen.py and profiles.py print their results.
"""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from typer import Argument

from l2sim.base.errors import InputError
from l2sim.base.files.outputs import check_writable
from l2sim.cli import flags
from l2sim.cli.calibrate_screen import print_calibration
from l2sim.cli.flags import Json, Text, Verbose, flag
from l2sim.cli.next_commands import command_line
from l2sim.cli.output import print_json
from l2sim.cli.profiles import print_comparison
from l2sim.cli.validate_screen import print_validation
from l2sim.hardware import DEFAULT_SOC
from l2sim.measuring.validation import calibration, scoring
from l2sim.measuring.validation.profiles import compare_profile

FileStart = Annotated[
    Text,
    flag(
        "Model",
        flags.STARTS,
        "What L2 held at each launch, if the CSV has no start column. Give warm if you timed a loop on the "
        "same tensors, or cold-weights if the loop changed B. Without this option, l2sim assumes an "
        "empty L2 (cold), unless the times clearly fit another start.",
    ),
]


@dataclass(frozen=True)
class ProfileModelFlags(flags.ModelFlags):
    start: FileStart = None

    def arguments(self) -> dict[str, Any]:
        """Return the library's arguments. A start that is left out stays None, so rows keep theirs."""
        return dict(vars(self))


@dataclass(frozen=True)
class FileFlags(flags.TargetFlags):
    """The flags for the chip and the kernel, where a file's rows may name theirs already."""

    soc_name: Annotated[
        Text,
        flag(
            "Chip",
            "NAME|FILE",
            "Name the chip that was measured, or give its TOML or CANN ini file. By default, l2sim takes it "
            f"from a CSV's soc column or infers it from a profile, or else assumes {DEFAULT_SOC}.",
            "--soc",
        ),
    ] = None  # type: ignore[assignment]

    def arguments(self, problem: flags.ProblemFlags) -> dict[str, Any]:
        """Return the library's arguments. The library applies the settings to each row's chip and kernel."""
        shorthands = {"tile": self.tile, "split_k": self.split_k, "bypass": self.bypass}
        of_kernel = self._settings(of_kernel=True)
        of_kernel |= {key: value for key, value in shorthands.items() if value is not None}
        settings = self._settings(of_kernel=False)
        settings |= {f"kernel.{key}": value for key, value in of_kernel.items()}
        gemm = problem.gemm(self.kernel) if problem.given() else None
        return {"soc": self.soc_name, "gemm": gemm, "kernel": self.kernel_name, "settings": settings}


@dataclass(frozen=True)
class RowFlags(FileFlags):
    """The FileFlags, and flags for the order and the start to assume where a file is silent."""

    schedule: Annotated[
        Text,
        flag(
            "Order",
            "NAME[:KEY=VALUE,...]",
            "The tile order that was timed, if the CSV gives none, such as n-group:width=4. The default "
            "is the order that the kernel's framework would use.",
        ),
    ] = None
    start: FileStart = None

    def arguments(self, problem: flags.ProblemFlags) -> dict[str, Any]:
        return super().arguments(problem) | {"schedule": self.schedule, "start": self.start}


def validate(
    problem: flags.ProblemFlags,
    rows: RowFlags,
    run: flags.RunFlags,
    output: flags.OutputFlags,
    path: Annotated[
        Text,
        Argument(
            help="Give a CSV of measured times, or a profile. By default the published measurements that "
            "come with l2sim are used."
        ),
    ] = None,
    calibrated: Annotated[
        bool,
        flag(
            "Model",
            None,
            "For published measurements, use the board that was fitted to each source. With --no-calibrated, "
            "use the chip's preset.",
        ),
    ] = True,
) -> None:
    """Compare measured times with the model's predictions, without fitting anything.

    The simplest file is a CSV with the columns m, n, k and time_us.

    Example: l2sim validate times.csv --soc 910B4
    """
    with run.watched("Predicting") as running:
        validation = scoring.validate(path, calibrated=calibrated, **rows.arguments(problem), **running)
    calibrate = command_line("calibrate", path, problem, rows, {"output": "board.toml"}) if path else ""
    output.report(validation, partial(print_validation, path, calibrate, output.verbose))


def calibrate(
    path: Annotated[str, Argument(help="Give a CSV of times that were measured on one board, or a profile.")],
    problem: flags.ProblemFlags,
    rows: RowFlags,
    run: flags.RunFlags,
    output: flags.OutputFlags,
    board: Annotated[
        Text,
        flag(
            "Output",
            "FILE.toml",
            "Write the fitted board to this file, which --soc accepts. By default nothing is saved.",
            "--output",
            "-o",
        ),
    ] = None,
    fit_sync: Annotated[
        bool,
        flag(
            "Model",
            None,
            "Also fit the cycles that the kernel spends on synchronising each cube step. That needs times of "
            "one shape at several values of kernel.l0_depth.",
            "--fit-sync",
        ),
    ] = False,
) -> None:
    """Fit a board's clock, memory bandwidth and launch cost to times that you measured on it.

    Large GEMMs show the clock, small ones show the launch cost, and a small M with a large B shows the
    bandwidth. `l2sim confirm --runs 32` chooses such runs for you.

    Example: l2sim calibrate times.csv --soc 910B4 --start cold --output board.toml
    """
    if board is not None and not board.lower().endswith(".toml"):
        raise InputError(f"output is {board!r}; its name must end in .toml, for --soc to take it")
    check_writable(board)
    with run.watched("Fitting") as running:
        found = calibration.calibrate(path, fit_sync=fit_sync, **rows.arguments(problem), **running)
    if board:
        found.save(board)
    output.report(found, partial(print_calibration, path, board, rows.kernel_name, output.verbose))


def profile(
    path: Annotated[
        str, Argument(help="Give an op_summary or kernel_details CSV, or the folder that the profiler wrote.")
    ],
    problem: flags.ProblemFlags,
    target: FileFlags,
    model: ProfileModelFlags,
    run: flags.RunFlags,
    name: Annotated[
        Text,
        flag(
            "Problem",
            "TEXT",
            "Read only the kernels whose names contain TEXT. By default all matmuls are read.",
        ),
    ] = None,
    schedule: flags.ScheduleFlag = None,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Rank a profile's matmuls by the time that they could save, and say whether L2 misses limit each.

    A profile does not name its chip, so give --soc if you know it. If the profile has no shape for a kernel
    of your own, give the shape with -m, -n and -k.

    Example: l2sim profile op_summary_1.csv

    Example: l2sim profile op_summary_1.csv -m 4096 -n 4096 -k 4096 --schedule n-group:width=4
    """
    with run.watched("Simulating", model.quicker) as running:
        comparison = compare_profile(
            path, schedule=schedule, name=name, **target.arguments(problem), **model.arguments(), **running
        )
    if json:
        print_json(comparison)
    else:
        print_comparison(comparison, target, model, schedule, verbose)
