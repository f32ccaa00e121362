"""`advise`: run every check on a kernel, and price each fault by simulating its fixes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from l2sim.advice import cache_checks, copy_checks, core_checks
from l2sim.advice.checks import Check, Subject, Suspicion
from l2sim.advice.findings import Advice, Finding
from l2sim.cases.chips import chip_for
from l2sim.cases.gemm import GemmCase
from l2sim.hardware.assumptions import DEFAULT
from l2sim.hardware.presets import DEFAULT_SOC, SocLike
from l2sim.results import Result
from l2sim.running.model import CACHE, ENGINE, START
from l2sim.running.progress import Progress, part_of
from l2sim.schedules.families import DEFAULT_SCHEDULE, ScheduleLike, as_schedule
from l2sim.tuning.habits import BIAS_PASS, Habits
from l2sim.tuning.ranking import TIE
from l2sim.tuning.setups import ANALYTIC, Runner, Setup
from l2sim.workload.gemm import Gemm
from l2sim.workload.kernel import DEFAULT_KERNEL, KernelLike, load_kernel

CHECKS: dict[str, Check] = {
    "block-dim": core_checks.block_dim,
    "l2-order": cache_checks.l2_order,
    "last-wave": core_checks.last_wave,
    "small-copies": copy_checks.small_copies,
    "row-copies": copy_checks.row_copies,
    "alignment": copy_checks.alignment,
    "pitch-conflict": copy_checks.pitch_conflict,
    "short-rows": copy_checks.short_rows,
    "double-buffering": core_checks.double_buffering,
    "resident-operand": core_checks.resident_operand,
    "partial-sums": core_checks.partial_sums,
    "bias": core_checks.bias,
    "quantisation": core_checks.quantisation,
    "bypass": cache_checks.bypass,
    "same-address": cache_checks.same_address,
}
SIMULATED_FIXES = 5  # of one fault; the analytic engine chooses them from among more


def advise(
    gemm: Gemm,
    soc: SocLike = DEFAULT_SOC,
    schedule: ScheduleLike = DEFAULT_SCHEDULE,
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
    workers: int | None = None,
    progress: Progress | None = None,
) -> Advice:
    """Check a kernel for the usual faults, and say what mending each would gain.

    Three arguments tell of what a Kernel cannot. `separate` lists the work that takes a pass through
    memory: "partial-sums", "bias" or "quantisation". `row_copies` lists the inputs, "a" or "b", that are
    copied in a loop over rows. `offsets` has the bytes by which A, B and C start past a 512 B boundary.
    """
    chip, kernel = chip_for(soc, l2_capacity, assume), load_kernel(kernel)
    habits = Habits.from_keys({"separate": separate, "row_copies": row_copies, "offsets": offsets})
    given = Setup(gemm, kernel, as_schedule(schedule), habits)
    base = given.with_kernel(block_dim=chip.cores) if (kernel.block_dim or 0) > chip.cores else given
    GemmCase.of(gemm, chip, base.schedule, base.kernel)
    habits.check(gemm)
    if BIAS_PASS in habits.separate:
        given, base = given.with_gemm(bias=True), base.with_gemm(bias=True)
    model = ENGINE.parse("engine", engine), CACHE.parse("cache", cache), START.parse("start", start)
    examiner = _Examiner(Runner({DEFAULT: chip}, *model, workers), given, progress)
    baseline = examiner.runner.result(base, examiner.stage(0))

    verdicts = {name: examiner.examine(name, base, step) for step, name in enumerate(CHECKS, 1)}
    if base != given:
        verdicts["block-dim"] = _Priced(_too_many_blocks(given, base, baseline), base, matters=True)
    faults = [one for one in verdicts.values() if isinstance(one, _Priced)]
    faults.sort(key=lambda one: -(one.finding.gain or 0))
    changed, applied = examiner.mend(base, [one.finding.check for one in faults])
    findings = [one.finding for one in faults if one.matters]
    harmless = [one.finding for one in faults if not one.matters and one.finding.check not in applied]
    findings += [
        replace(one.finding, message=f"{one.finding.message} Mending it pays only after the other fixes.")
        for one in faults
        if not one.matters and one.finding.check in applied
    ]
    findings.sort(key=lambda one: (one.gain is None, -(one.gain or 0)))
    if progress:
        progress(1, 1)
    return Advice(
        problem=str(gemm),
        baseline=baseline,
        findings=tuple(findings),
        harmless=tuple(harmless),
        sound={name: why for name, why in verdicts.items() if isinstance(why, str)},
        applied=tuple(applied),
        flags=changed.flags_from(given),
        changed=examiner.runner.result(changed),
        notes=baseline.notes,
    )


def _too_many_blocks(given: Setup, base: Setup, baseline: Result) -> Finding:
    cores = base.kernel.block_dim
    message = (
        f"blockDim is {given.kernel.block_dim}, but the chip has {cores} cube cores: the other blocks wait "
        f"their turn. Launch {cores}. The model cannot run more, so the baseline launches {cores} too."
    )
    return Finding("block-dim", message, None, base.flags_from(given), baseline)


@dataclass(frozen=True)
class _Priced:
    finding: Finding
    fix: Setup
    matters: bool


@dataclass(frozen=True)
class _Examiner:
    """`given` is the setup to which the printed flags are relative."""

    runner: Runner
    given: Setup
    progress: Progress | None

    def stage(self, step: int) -> Progress | None:
        steps = 2 * len(CHECKS) + 1
        return part_of(self.progress, step / steps, (step + 1) / steps)

    def examine(self, name: str, setup: Setup, step: int) -> _Priced | str:
        before = self.runner.result(setup)
        verdict = CHECKS[name](Subject(setup, self.runner.soc, before, self.runner.result))
        if isinstance(verdict, str):
            return verdict
        fixes = self.runner.run(self._promising(verdict, setup), progress=self.stage(step))
        if not fixes:
            message = f"{verdict.fault} No fix was found. {verdict.blind_spot}".strip()
            return _Priced(Finding(name, message, None), setup, bool(verdict.blind_spot))
        fix = self._simplest_of_the_best({one: results[DEFAULT].time_us for one, results in fixes.items()})
        after = fixes[fix][DEFAULT]
        gain = 1 - after.time_us / before.time_us
        unpriced = gain < TIE and bool(verdict.blind_spot)
        matters = gain >= TIE or unpriced
        message = (
            f"{verdict.fault} {verdict.remedy} {verdict.blind_spot}".strip() if matters else verdict.fault
        )
        finding = Finding(name, message, None if unpriced else gain, fix.flags_from(self.given), after)
        return _Priced(finding, fix, matters)

    def mend(self, setup: Setup, first: list[str]) -> tuple[Setup, list[str]]:
        """Run every check again, `first` first, and keep each fix that gains. One fix can expose a fault."""
        applied = []
        for step, name in enumerate(dict.fromkeys([*first, *CHECKS]), len(CHECKS) + 1):
            verdict = self.examine(name, setup, step)
            if isinstance(verdict, _Priced) and (verdict.finding.gain or 0) >= TIE:
                setup = verdict.fix
                applied.append(name)
        return setup, applied

    def _promising(self, suspicion: Suspicion, setup: Setup) -> list[Setup]:
        fixes = [one for one in dict.fromkeys(suspicion.fixes) if one != setup]
        if len(fixes) <= SIMULATED_FIXES:
            return fixes
        plain = {one: replace(one, habits=Habits()) for one in fixes}
        screened = self.runner.run(plain.values(), engine=ANALYTIC)
        runnable = [one for one in fixes if plain[one] in screened]
        return sorted(runnable, key=lambda one: screened[plain[one]][DEFAULT].time_us)[:SIMULATED_FIXES]

    def _simplest_of_the_best(self, times_us: dict[Setup, float]) -> Setup:
        ties = [one for one, time_us in times_us.items() if time_us <= min(times_us.values()) * (1 + TIE)]
        return min(ties, key=lambda one: (len(one.flags_from(self.given).split()), times_us[one]))
