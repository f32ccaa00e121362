"""What a user's kernel does that no Gemm or Kernel describes, and how each habit changes the Program."""

from dataclasses import dataclass

from l2sim.cases.gemm import GemmCase
from l2sim.errors import InputError
from l2sim.program.passes import with_vector_pass
from l2sim.program.tensors import A, B, C
from l2sim.results import launch_time_us
from l2sim.running.model import Model
from l2sim.schedules.sub_tiles import cut_items
from l2sim.settings.fields import Settings, setting
from l2sim.settings.values import choice, several, size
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


def vector_pass_us(case: GemmCase, fragment: tuple[int, int], engine: str, start: str) -> float | None:
    """What it adds to a launch to read C in fragments and write it back. None if they are too many."""
    try:
        fragments = cut_items(cut_items(case.plan, "row", fragment[0]), "col", fragment[1])
    except InputError:
        return None
    earlier, measured, _ = case.launches(start)
    programs = [*earlier, *measured]
    with_pass, alone = (
        launch_time_us(Model(engine).tallies(case, each)[-1].ticks, case.soc)
        for each in (with_vector_pass(programs, fragments, case.soc), programs)
    )
    return with_pass - alone
