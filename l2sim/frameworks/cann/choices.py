"""What CANN's rules return: a kernel with its order, and the whole operator that is built from them."""

from dataclasses import replace
from typing import NamedTuple

from l2sim.base.errors import InputError
from l2sim.base.notes import Note, code_of
from l2sim.frameworks.upstream import A2, A5
from l2sim.hardware import Soc
from l2sim.problems import Gemm, Kernel
from l2sim.problems.kernel import check_fit
from l2sim.problems.vector_work import VectorPass, inclusion_note
from l2sim.schedules.plan import Plan, cut_items, make_plan
from l2sim.schedules.schedule import Schedule

# These are the codes of the notes that say what CANN chose for a matmul or for attention, and of the note
# that says that its rules may not hold on this chip.
_MATMUL_CHOICE, _ATTENTION_CHOICE, _DOUBT = "cann-matmul", "cann-attention", "cann-unknown-chip"


class Operator(NamedTuple):
    """All that one of CANN's operators runs.

    Attributes:
        title: The kernel's name in notes.
        plan: The cube's work, on the operands as any earlier passes leave them.
        passes: The vector cores' work before, beside and after the cube's.
    """

    title: str
    plan: Plan
    passes: tuple[VectorPass, ...]

    def with_more_setup(self, added_us: float) -> "Operator":
        """Return this operator with a longer time before its first load."""
        kernel = self.plan.kernel.replace(setup_us=self.plan.kernel.setup_us + added_us)
        return self._replace(plan=replace(self.plan, kernel=kernel))

    def notes(self, soc: Soc) -> list[str]:
        """Say what CANN chose, and warn if its rules are not known for this chip's family."""
        kernel = self.plan.kernel
        details = [f"{name.upper()} bypasses L2." for name in kernel.bypass]
        if self.passes:
            details.append(inclusion_note(self.passes))
        choice = Note(
            _MATMUL_CHOICE,
            "CANN is expected to run {title}. Each load into L1 covers {a_depth} elements of K for A, and "
            "{b_depth} for B.{details}",
            title=self.title,
            a_depth=kernel.a_depth,
            b_depth=kernel.b_depth,
            details="".join(f" {sentence}" for sentence in details),
        )
        if soc.family in (A2, A5):
            return [choice]
        template = "CANN's rules are known only for A2, A3 and the 950. On {chip} it may tile differently."
        return [choice, Note(_DOUBT, template, chip=soc.name)]


class Choice(NamedTuple):
    """A kernel and an order that CANN's rules have chosen. `title` names the kernel in notes.

    If `task_columns` is wider than a tile, the schedule deals out tasks of that many columns, and a core
    computes the tiles of each task from left to right.
    """

    title: str
    kernel: Kernel
    schedule: Schedule
    task_columns: int = 0

    def run_on(self, gemm: Gemm, soc: Soc) -> Operator:
        """Return the cube's work on this problem. Raises InputError if the chip's buffers are too small."""
        kernel = self.kernel
        try:
            check_fit(gemm, kernel, soc)
        except InputError as error:
            fault = str(error).partition(";")[0]  # The rest advises another tile, which CANN would not take.
            raise InputError(
                f"CANN's rules need larger buffers than this chip has: CANN's {fault}; "
                "to choose a smaller tile, use --kernel ascendc"
            ) from None
        if self.task_columns <= kernel.tile_n:
            return Operator(self.title, make_plan(gemm, kernel, soc, self.schedule), ())
        tasks = make_plan(gemm, kernel.replace(tile_n=self.task_columns), soc, self.schedule)
        plan = cut_items(replace(tasks, kernel=kernel), "col", kernel.tile_n)
        items = plan.items._replace(n=plan.items.col_begin // kernel.tile_n)
        return Operator(self.title, replace(plan, items=items), ())


def attention_choice_note(kernel_name: str) -> Note:
    """Say which kernel CANN chose for a call of attention."""
    template = "CANN is expected to run the attention kernel that l2sim calls {kernel}."
    return Note(_ATTENTION_CHOICE, template, kernel=kernel_name)


def is_choice(note: str) -> bool:
    """Return whether a note says what CANN chose, which holds for one shape only."""
    return code_of(note) in (_MATMUL_CHOICE, _ATTENTION_CHOICE)


def is_doubt(note: str) -> bool:
    """Return whether a note says that CANN's rules are applied to a chip on which they may not hold."""
    return code_of(note) == _DOUBT
