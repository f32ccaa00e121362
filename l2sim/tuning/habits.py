"""What a user's kernel does that no Gemm or Kernel describes, and how each habit changes the Program."""

from dataclasses import dataclass, replace

from l2sim.cases.gemm import Case
from l2sim.errors import InputError
from l2sim.hardware.soc import Soc
from l2sim.program.lowering import ShapeBuilder, reduction_phase
from l2sim.program.program import Phase, Program
from l2sim.program.tensors import BIAS, QUANT_SCALE, WORKSPACE, A, B, C, allocate, tensors_of
from l2sim.results import Result
from l2sim.schedules.plan import Plan
from l2sim.schedules.sub_tiles import cut_items
from l2sim.settings.fields import Settings, setting
from l2sim.settings.values import choice, several, size
from l2sim.simulation import EVENT_ENGINE, START, Progress, launch_all, launches_of
from l2sim.workload.gemm import Gemm

PARTIAL_SUMS, BIAS_PASS, QUANT_PASS = "partial-sums", "bias", "quantisation"
OPERAND_INDEX = {"a": A, "b": B, "c": C}
MAX_OFFSET_BYTES = 2**16

_PASS = choice(PARTIAL_SUMS, BIAS_PASS, QUANT_PASS, aliases={"quant": QUANT_PASS, "quantization": QUANT_PASS})


@dataclass(frozen=True)
class Habits(Settings):
    separate: tuple[str, ...] = setting(several(_PASS), "work that takes a pass through memory", ())
    row_copies: tuple[str, ...] = setting(several(choice("a", "b")), "operands copied row by row", ())
    offsets: tuple[int, ...] = setting(
        several(size(0, MAX_OFFSET_BYTES)), "bytes by which A, B and C start past a boundary", (0, 0, 0)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.offsets) != len(OPERAND_INDEX):
            raise InputError(f"offsets is {self.offsets}; it must have three items, for A, B and C")

    def offset_of(self, operand: str) -> int:
        return self.offsets[OPERAND_INDEX[operand]]

    def check(self, gemm: Gemm) -> None:
        if QUANT_PASS in self.separate and not gemm.is_quantised:
            raise InputError(
                f"separate is {QUANT_PASS}, but {gemm.dtype} to {gemm.output_dtype} needs none; "
                "give the quantised type as out_dtype"
            )


def run_with_habits(
    case: Case, habits: Habits, engine: str, start: str, progress: Progress | None = None
) -> Result:
    """The launch and its separate passes, as one result. Each pass finds in L2 what came before it."""
    engine, soc = EVENT_ENGINE.parse("engine", engine), case.soc
    plan, passes = _split_off_passes(case.plan, habits)
    programs = launches_of([Case(plan, soc)], START.parse("start", start))
    free_address = programs[-1].end_address + MAX_OFFSET_BYTES
    amended = []
    for program in programs:
        phases = _amended(program, habits, soc).phases
        later, end_address = _pass_phases(case, plan.gemm, passes, program, habits, free_address)
        amended.append(replace(program, phases=(*phases, *later), end_address=end_address))
    result = case.result(
        launch_all(amended, soc, engine, "line", case.ways, progress)[-1], engine=engine, cache="line"
    )
    return replace(result, time_us=result.time_us + len(passes) * soc.launch_us)


def vector_pass_us(case: Case, fragment: tuple[int, int], engine: str, start: str) -> float | None:
    """What it adds to a launch to read C in fragments and write it back. None if they are too many."""
    gemm, soc = case.plan.gemm.replace(bias=False, accumulate=False), case.soc
    try:
        fragments = cut_items(cut_items(case.plan, "row", fragment[0]), "col", fragment[1])
    except InputError:
        return None
    *earlier, last = (_amended(one, Habits(), soc) for one in launches_of([case], start))
    phase, _, _ = _elementwise_pass(Case(fragments, soc), gemm, gemm, last.addresses[C], last.end_address)
    with_pass, alone = (
        case.result(
            launch_all([*earlier, one], soc, engine, "line", case.ways)[-1], engine=engine, cache="line"
        )
        for one in (replace(last, phases=(*last.phases, phase)), last)
    )
    return with_pass.time_us - alone.time_us


def _accumulator_type(gemm: Gemm) -> str:
    return "int32" if gemm.dtype.startswith("int") else "fp32"


def _split_off_passes(plan: Plan, habits: Habits) -> tuple[Plan, list[Gemm]]:
    """What is left for the cube's kernel, and for each later pass a Gemm that describes its output."""
    gemm, passes = plan.gemm, []
    unrounded = _accumulator_type(gemm)
    sums_in_memory = PARTIAL_SUMS in habits.separate
    # Sums that are kept in memory are kept unrounded, so a last pass has to convert them.
    if QUANT_PASS in habits.separate or (sums_in_memory and gemm.output_dtype != unrounded):
        passes.append(gemm.replace(bias=False))
        gemm = gemm.replace(out_dtype=unrounded, accumulate=False)
    if BIAS_PASS in habits.separate:
        passes.insert(0, gemm.replace(accumulate=False))
        gemm = gemm.replace(bias=False)
    if sums_in_memory:
        gemm, plan = gemm.replace(accumulate=True), cut_items(plan, "k", plan.kernel.a_depth)
    return replace(plan, gemm=gemm), passes


def _amended(program: Program, habits: Habits, soc: Soc) -> Program:
    phases = (_with_copy_habits(phase, habits, soc.max_pitch_elements) for phase in program.phases)
    return replace(program, phases=tuple(phases))


def _with_copy_habits(phase: Phase, habits: Habits, max_pitch_elements: int) -> Phase:
    transfers, bases = phase.transfers.copy(), phase.bases.copy()
    for name in habits.row_copies:
        # The model copies row by row whatever one instruction cannot span.
        transfers["pitch_elements"][transfers["operand"] == OPERAND_INDEX[name]] = max_pitch_elements + 1
    for name, operand in OPERAND_INDEX.items():
        bases[:, operand] += habits.offset_of(name)
    # Later passes read C in rectangles of their own, and a shifted tensor may end in the next one's line.
    transfers["exclusive"] &= (transfers["operand"] != C) & (not any(habits.offsets))
    return replace(phase, transfers=transfers, bases=bases)


def _pass_phases(
    case: Case, source: Gemm, passes: list[Gemm], program: Program, habits: Habits, free_address: int
) -> tuple[list[Phase], int]:
    address, phases = program.addresses[C] + habits.offset_of("c"), []
    for target in passes:
        phase, address, free_address = _elementwise_pass(case, source, target, address, free_address)
        phases.append(phase)
        source = target
    return phases, free_address


def _elementwise_pass(
    case: Case, source: Gemm, target: Gemm, address: int, free_address: int
) -> tuple[Phase, int, int]:
    """Read `source`'s C at `address` and write `target`'s, item by item and double-buffered.

    It works in place if the element size stays. Returns the phase, where its output is, and the next
    free address.
    """
    written = tensors_of(target, 1)
    in_place = source.output_bits == target.output_bits
    own = [BIAS] * target.bias + [QUANT_SCALE] * (target.is_quantised and not source.is_quantised)
    tensors = {operand: written[operand] for operand in own + [C] * (not in_place)}
    addresses, free_address = allocate(tensors, free_address, case.soc.line_size_bytes)
    addresses = {WORKSPACE: address, C: address} | addresses
    tensors |= {WORKSPACE: tensors_of(source, 1)[C], C: written[C]}
    builder = ShapeBuilder(target, case.plan.kernel, tensors, 1, case.soc.cube_edge)
    return reduction_phase(case.plan, builder, addresses), addresses[C], free_address
