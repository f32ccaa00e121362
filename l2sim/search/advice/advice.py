"""`advise`: runs every check on a kernel, and prices each fault by simulating its fixes.

Each fault is first priced alone, under one assumption, so the gains do not add up. It is a finding if its
best fix saves TIE, and harmless otherwise. The fixes are then made one after another, each chosen again for
the kernel as it then is. Of a fault's fixes only the few that screen best are simulated, and of those that
tie, the one with the fewest flags is shown.
"""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace

from l2sim.base.files.text import PathLike
from l2sim.hardware import DEFAULT, DEFAULT_SOC, SocLike, chip_for
from l2sim.problems import Gemm
from l2sim.problems.kernel import BIAS_PASS, DEFAULT_KERNEL, PLAIN, KernelLike, load_kernel
from l2sim.running import Model, Progress, Runner, open_runner
from l2sim.running.results import Result
from l2sim.schedules.families import ScheduleLike
from l2sim.search.advice.checks import CHECKS, Subject
from l2sim.search.advice.findings import Advice, Finding
from l2sim.search.tuning.baseline import editable_kernel, notes_on_copy
from l2sim.search.tuning.flags import flags_between
from l2sim.search.tuning.ranking import TIE
from l2sim.search.tuning.search import Listed
from l2sim.search.tuning.setups import search_orders, set_up_for_fixes
from l2sim.workloads.gemm import GemmCase

# These checks run again after all other fixes, since any fix can change which order is best.
_AGAIN = ("l2-order",)


def advise(
    gemm: Gemm,
    soc: SocLike = DEFAULT_SOC,
    schedule: ScheduleLike | None = None,
    *,
    kernel: KernelLike = DEFAULT_KERNEL,
    separate: str | Sequence[str] = (),
    row_copies: str | Sequence[str] = (),
    offsets: str | Sequence[int] = (0, 0, 0),
    engine: str = "event",
    cache: str = "line",
    start: str = "cold",
    l2_capacity: str | float | None = None,
    assume: str = DEFAULT,
    checkpoint: PathLike | None = None,
    cluster: str | None = None,
    executor: Executor | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Advice:
    """Check a kernel for the usual faults, and say what mending each of them would gain.

    Args:
        gemm: The problem.
        soc: The chip, as in `tune`.
        schedule: The order that you have. The default is that of the kernel's framework.
        kernel: The kernel that you have. Its framework supplies any setting that is left out, as in `tune`.
        separate: The work that takes a pass through memory: "partial-sums", "bias" or "quantisation". This
            and the next two arguments set the kernel's settings of the same names.
        row_copies: The inputs, "a" or "b", that are copied in a loop over rows.
        offsets: The bytes by which A, B and C start past a 512 B boundary.
        engine, cache, start, l2_capacity, assume: How the fixes are simulated, as in `simulate`.
        checkpoint, cluster, executor, workers, progress: Where the runs are made, as in `tune`.

    Returns:
        An Advice, whose `findings` are sorted by gain and whose `flags` apply all the fixes together.

    Raises:
        InputError: An argument is invalid, or the chip cannot run the kernel.
    """
    model, chip = Model(engine, cache, start), chip_for(soc, l2_capacity, assume)
    settings = {"separate": separate, "row_copies": row_copies, "offsets": offsets}
    # An argument left at its default must not undo what the kernel itself says.
    stated = {
        key: value for key, value in settings.items() if not isinstance(value, tuple) or value != PLAIN[key]
    }
    kernel = load_kernel(kernel, **stated)
    named = GemmCase.of(gemm, chip, None, kernel)
    runnable = editable_kernel(named.gemm, chip, kernel)
    if (runnable.block_dim or 0) > chip.cores:
        runnable = runnable.replace(block_dim=chip.cores)
    base = GemmCase.of(gemm, chip, schedule, runnable)
    if BIAS_PASS in kernel.separate:
        base = base.with_gemm(bias=True)
    given = replace(base, kernel=kernel)
    with open_runner(workers, checkpoint, cluster, executor, progress) as runner:
        return _advice(_Examiner(runner, model, given), base, str(gemm))


def _advice(examiner: "_Examiner", base: GemmCase, problem: str) -> Advice:
    """Price each fault alone, and then mend the kernel with all the fixes that gain."""
    baseline = examiner.simulate(base)
    verdicts = {name: examiner.examine(name, base) for name in CHECKS}
    if too_many := base.kernel.block_dim != examiner.given.kernel.block_dim:
        verdicts["block-dim"] = _Fault(_too_many_blocks(examiner.given, base, baseline), base, matters=True)
    faults = [verdict for verdict in verdicts.values() if isinstance(verdict, _Fault)]
    faults.sort(key=lambda fault: -(fault.finding.gain or 0))
    changed, applied = examiner.mend(base, [fault.finding.check for fault in faults])
    findings = [fault.finding for fault in faults if fault.matters]
    minor = [fault.finding for fault in faults if not fault.matters]
    findings += [
        replace(finding, message=f"{finding.message} Fixing this saves time only after the other fixes.")
        for finding in minor
        if finding.check in applied
    ]
    findings.sort(key=lambda finding: (finding.gain is None, -(finding.gain or 0)))
    reasons, said = changed.faults_beyond(base), " ".join(finding.message for finding in findings)
    lacking = "" if all(reason in said for reason in reasons.values()) else changed.framework.why_not(reasons)
    return Advice(
        problem=problem,
        origin=base.origin,
        baseline=baseline,
        findings=tuple(findings),
        harmless=tuple(finding for finding in minor if finding.check not in applied),
        sound={name: why for name, why in verdicts.items() if isinstance(why, str)},
        applied=tuple(applied),
        flags=flags_between(examiner.given, changed) if too_many or changed != base else "",
        changed=examiner.simulate(changed),
        notes=(
            *baseline.notes,
            *([f"With all the fixes together, {lacking}"] if lacking else []),
            *notes_on_copy(examiner.given.kernel),
        ),
    )


def _too_many_blocks(given: GemmCase, base: GemmCase, baseline: Result) -> Finding:
    cores = base.kernel.block_dim
    message = (
        f"blockDim is {given.kernel.block_dim}, but the chip has {cores} cube cores, so the other blocks "
        f"wait their turn. Launch {cores} blocks. l2sim cannot simulate more than that, so it cannot say "
        "what this fix saves."
    )
    return Finding("block-dim", message, None, flags_between(given, base), baseline)


@dataclass(frozen=True)
class _Fault:
    """A finding with its best fix. It matters if the fix gains, or if the model cannot tell."""

    finding: Finding
    fix: GemmCase
    matters: bool


@dataclass(frozen=True)
class _Examiner:
    """Runs checks and prices their fixes. The flags that it prints are relative to `given`."""

    runner: Runner
    model: Model
    given: GemmCase

    def simulate(self, case: GemmCase) -> Result:
        return self.runner.require([(case, self.model)])[0]

    def tuned(self, case: GemmCase) -> GemmCase:
        """Return the case in the order that `tune` would recommend, which may be the order that it has."""
        baseline = case.spelt_out()
        _, best = search_orders(self.runner, self.model, baseline, baseline.candidates(None))
        return case if best == baseline else best

    def examine(self, name: str, case: GemmCase) -> _Fault | str:
        """Run one check. Return the fault with its best fix, or a sentence on why the kernel is sound."""
        before = self.simulate(case)
        verdict = CHECKS[name](Subject(case, before, self.simulate, self.tuned))
        if isinstance(verdict, str):
            return verdict
        search = set_up_for_fixes(self.runner, self.model, case, self._words_to_type)
        fixes = Listed([fix for fix in verdict.fixes if fix != case], search.analytic_model)
        if not (fix := search.best(fixes)):
            message = f"{verdict.fault} No fix was found. {verdict.blind_spot}".strip()
            return _Fault(Finding(name, message, None), case, bool(verdict.blind_spot))
        after = search.result(fix)
        gain = 1 - after.time_us / before.time_us
        unpriced = gain < TIE and bool(verdict.blind_spot)
        matters = gain >= TIE or unpriced
        message = (
            f"{verdict.fault} {verdict.remedy} {verdict.blind_spot}".strip() if matters else verdict.fault
        )
        # The user asked what is wrong, so a fix that needs another kernel is named, with what must change.
        if matters and (lacking := fix.framework.why_not(fix.faults_beyond(case))):
            message += f" With this fix, {lacking}"
        finding = Finding(name, message, None if unpriced else gain, flags_between(self.given, fix), after)
        return _Fault(finding, fix, matters)

    def mend(self, case: GemmCase, first: list[str]) -> tuple[GemmCase, list[str]]:
        """Run every check again, starting with those in `first`, and keep each fix that gains.

        All are run because one fix can expose another fault. Return the mended case and the checks applied.
        """
        applied = []
        for name in [*dict.fromkeys([*first, *CHECKS]), *_AGAIN]:
            verdict = self.examine(name, case)
            if isinstance(verdict, _Fault) and (verdict.finding.gain or 0) >= TIE:
                case = verdict.fix
                applied.append(name)
        return case, list(dict.fromkeys(applied))

    def _words_to_type(self, fix: GemmCase) -> int:
        return len(flags_between(self.given, fix).split())
