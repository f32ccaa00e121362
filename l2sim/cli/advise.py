"""The command `l2sim advise`, and what it prints."""

from functools import partial
from typing import Annotated

from l2sim.base.files.outputs import check_writable, write_text
from l2sim.base.settings.units import counted, format_bytes
from l2sim.cli.flags import (
    Json,
    ModelFlags,
    OutputFlags,
    ProblemFlags,
    RunFlags,
    ScheduleFlag,
    Text,
    Verbose,
    flag,
)
from l2sim.cli.next_commands import command_line
from l2sim.cli.output import (
    WithFlags,
    expected_time,
    print_results,
    say,
    say_conclusion,
    say_labelled,
    say_origin,
    say_paragraph,
)
from l2sim.cli.sources import SourceFlags
from l2sim.cli.wording import UNITS, sentences
from l2sim.search.advice.advice import advise as advise_on
from l2sim.search.advice.checks import CHECKS
from l2sim.search.advice.findings import Advice, Finding, shown_gain
from l2sim.search.tuning.ranking import TIE

_PANEL = "What else the kernel does"
_CHECK_WIDTH = max(map(len, CHECKS))
_GAIN_WIDTH = len(shown_gain(None))
_FINDINGS_SHOWN = 3
_LESS_TRAFFIC = 0.9  # The fixes are said to cut the reads from memory if they leave under this share of them.


def advise(
    problem: ProblemFlags,
    flags: SourceFlags,
    model: ModelFlags,
    run: RunFlags,
    schedule: ScheduleFlag = None,
    separate: Annotated[
        Text,
        flag(
            _PANEL,
            "WORK,...",
            "Name the work that your kernel does in a separate pass through memory: partial-sums, bias or "
            "quantisation. By default there is no such pass.",
        ),
    ] = None,
    row_copies: Annotated[
        Text,
        flag(
            _PANEL,
            "a,b",
            "Name the inputs that your kernel copies in a loop, one row at a time. By default one "
            "instruction copies a whole panel.",
        ),
    ] = None,
    offsets: Annotated[
        Text,
        flag(
            _PANEL,
            "A,B,C",
            "Say how many bytes past a 512 B boundary A, B and C each begin. The default is 0,0,0.",
        ),
    ] = None,
    report: Annotated[
        Text, flag("Output", "FILE.md", "Also write the outcome of every check to this Markdown file.")
    ] = None,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Check a kernel for the usual faults, and simulate what each fix would gain.

    Describe your kernel as it is today. The checks cover idle cores, the tile order, small or misaligned
    copies, double buffering, extra passes through memory, and the use of L2.

    Example: l2sim advise -m 1024 -n 2048 -k 2048 --set kernel.buffers=1
    """
    inputs = flags.load(problem, schedule)
    target = inputs.target
    gemm = inputs.problem.gemm(target.kernel)
    passes = {"separate": separate, "row_copies": row_copies, "offsets": offsets}
    given = {key: value for key, value in passes.items() if value is not None}
    check_writable(report)
    with run.watched("Checking") as running:
        kernel = target.kernel.replace(**given)
        advice = advise_on(gemm, target.soc, inputs.schedule, kernel=kernel, **running, **model.arguments())
    if report is not None:
        write_text(report, advice.to_markdown())
    settings = {"set": [f"kernel.{key}={value}" for key, value in given.items()], "schedule": schedule}
    tile_search = command_line("tune --tiles", problem, flags.as_typed, model, settings)
    screen = partial(_print_advice, tile_search=tile_search, verbose=verbose)
    inputs.report(OutputFlags(json=json, verbose=verbose), advice, screen)


def _print_advice(advice: Advice, tile_search: str, verbose: bool) -> None:
    """Print the screen. `tile_search` is the command to suggest if the checks find nothing to change."""
    baseline = advice.baseline
    say(f"{advice.problem} on {baseline.soc}, tile {baseline.tile}, order {baseline.schedule} (simulated)")
    say_origin(advice.origin)
    say()
    say(_answer(advice), style="bold")
    say()
    if advice.findings:
        _print_findings(advice, len(advice.findings) if verbose else _FINDINGS_SHOWN)
        say()
    if verbose:
        _print_details(advice)
        say()
    fixed = " The range is for the kernel with the fixes." if advice.applied else ""
    how_sure = f"The times are simulated.{fixed} {expected_time(advice.changed, verbose)}"
    say_conclusion(_cause(advice), how_sure, _next_step(advice, tile_search), advice.notes)


def _next_step(advice: Advice, tile_search: str) -> WithFlags:
    if not advice.flags:
        return WithFlags("Another tile may still be faster. To search for one, run:", tile_search)
    needless = [found.check for found in advice.findings if found.gain and found.check not in advice.applied]
    text = sentences(
        f"In your kernel, fix {', '.join(advice.applied or ['block-dim'])}.",
        f"After that, fixing {' or '.join(needless)} gains under {TIE:.0%}." if needless else "",
        "To check the changed kernel first, add these flags to this command:",
    )
    return WithFlags(text, advice.flags)


def _answer(advice: Advice) -> str:
    before, after = (f"{run.time_us:,.1f} us" for run in (advice.baseline, advice.changed))
    if advice.applied:
        fixes = "One fix saves" if len(advice.applied) == 1 else f"{len(advice.applied)} fixes together save"
        return f"{fixes} {advice.gain:.1%} of the time: the kernel would take {after} instead of {before}."
    if advice.findings:
        found = counted(len(advice.findings), "fault")
        return f"The checks found {found}, but the model shows no gain from a fix. The kernel takes {before}."
    return f"No findings: no check has a fix that saves {TIE:.0%}. The kernel takes {before}."


def _print_findings(advice: Advice, most: int) -> None:
    """Print the `most` largest findings in full, and name the others."""
    titles = f"{'Check':{_CHECK_WIDTH}} {'Saves':>{_GAIN_WIDTH}}"
    say(f"{titles} The fault, its fix, and the flags that simulate that fix alone")
    for finding in advice.findings[:most]:
        _print_finding(finding)
        if finding.flags:
            say(f"{'':{_CHECK_WIDTH + _GAIN_WIDTH + 2}}{finding.flags}")
    if others := [f"{finding.check} ({shown_gain(finding.gain)})" for finding in advice.findings[most:]]:
        say_paragraph(f"Add --verbose to read about the rest: {', '.join(others)}.")


def _print_details(advice: Advice) -> None:
    rows = {"as it is": advice.baseline}
    if advice.applied:
        rows["with the fixes"] = advice.changed
    print_results(rows, "the kernel")
    if advice.harmless:
        say()
        say(f"These faults are present but harmless here, since no fix saves {TIE:.0%}", style="bold")
        for finding in advice.harmless:
            _print_finding(finding)
    say()
    say("These checks found nothing wrong", style="bold")
    for check, why in advice.sound.items():
        say_labelled(check, why, _CHECK_WIDTH)


def _print_finding(finding: Finding) -> None:
    say_labelled(f"{finding.check:{_CHECK_WIDTH}} {shown_gain(finding.gain):>{_GAIN_WIDTH}}", finding.message)


def _cause(advice: Advice) -> str:
    before, after = advice.baseline, advice.changed
    busiest = "" if before.bottleneck == "cube" else f"Most time goes to {UNITS[before.bottleneck].activity}."
    now = sentences(busiest, f"The cube is busy for {before.pipe_ratios['cube']:.0%} of the time.")
    if not advice.applied:
        return now
    reads = (
        f"They cut the reads from memory from {format_bytes(before.memory_read_bytes)} to "
        f"{format_bytes(after.memory_read_bytes)}."
    )
    return sentences(
        now,
        f"With the fixes it is busy for {after.pipe_ratios['cube']:.0%}.",
        reads if after.memory_read_bytes < _LESS_TRAFFIC * before.memory_read_bytes else "",
    )
