"""The command `l2sim advise`, and what it prints."""

from typing import Annotated

from l2sim.base.files.outputs import check_writable, write_text
from l2sim.cli.flags import Json, ModelFlags, ProblemFlags, RunFlags, ScheduleFlag, TargetFlags, Text, flag
from l2sim.cli.output import print_json, print_results, say, say_labelled, say_notes, say_origin
from l2sim.search.advice.advice import advise as advise_on
from l2sim.search.advice.checks import CHECKS
from l2sim.search.advice.findings import Advice, Finding, shown_gain
from l2sim.search.tuning.ranking import TIE

_PANEL = "What else the kernel does"
_CHECK_WIDTH = max(map(len, CHECKS))
_GAIN_WIDTH = len(shown_gain(None))


def advise(
    problem: ProblemFlags,
    target: TargetFlags,
    model: ModelFlags,
    run: RunFlags,
    schedule: ScheduleFlag = None,
    separate: Annotated[
        Text, flag(_PANEL, "WORK,...", "What takes a pass through memory: partial-sums, bias, quantisation.")
    ] = None,
    row_copies: Annotated[Text, flag(_PANEL, "a,b", "Inputs that are copied in a loop over rows.")] = None,
    offsets: Annotated[
        Text, flag(_PANEL, "A,B,C", "Bytes by which each tensor starts past a 512 B boundary.")
    ] = None,
    report: Annotated[Text, flag("Output", "FILE.md", "Write a Markdown report too.")] = None,
    json: Json = False,
) -> None:
    """Check a kernel for the usual faults, and simulate what each fix would gain.

    Example: l2sim advise -m 4096 -n 16384 -k 8192 --schedule row-major --set kernel.buffers=1
    """
    gemm = problem.gemm(target.kernel)
    given = {"separate": separate, "row_copies": row_copies, "offsets": offsets}
    check_writable(report)
    with run.watched("Checking") as running:
        advice = advise_on(
            gemm,
            target.soc,
            schedule,
            kernel=target.kernel.replace(**{key: value for key, value in given.items() if value is not None}),
            **running,
            **model.arguments(),
        )
    if report is not None:
        write_text(report, advice.to_markdown())
    (print_json if json else _print_advice)(advice)


def _print_advice(advice: Advice) -> None:
    baseline = advice.baseline
    say(f"{advice.problem} on {baseline.soc}, tile {baseline.tile}, {baseline.schedule} (simulated)")
    say_origin(advice.origin)
    say()
    say("Findings, by the time that each fix saves alone" if advice.findings else "No findings", style="bold")
    for finding in advice.findings:
        _print_finding(finding)
        if finding.flags:
            say(f"{'':{_CHECK_WIDTH + _GAIN_WIDTH + 2}}{finding.flags}")
    say()
    rows = {"baseline": baseline}
    if advice.applied:
        say(f"Together ({', '.join(advice.applied)}): {advice.gain:.1%} less time", style="bold")
        say(advice.flags)
        say()
        rows["changed"] = advice.changed
    print_results(rows)
    if advice.harmless:
        say()
        say(f"Present, but harmless here: no fix saves {TIE:.0%}", style="bold")
        for finding in advice.harmless:
            _print_finding(finding)
    say()
    say("Checked and sound", style="bold")
    for check, why in advice.sound.items():
        say_labelled(check, why, _CHECK_WIDTH)
    say_notes(advice.notes)


def _print_finding(finding: Finding) -> None:
    say_labelled(f"{finding.check:{_CHECK_WIDTH}} {shown_gain(finding.gain):>{_GAIN_WIDTH}}", finding.message)
