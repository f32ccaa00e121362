"""How a model runs where the caller does not say: as vllm-ascend would run it. Every command asks here."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from l2sim.base.errors import InputError
from l2sim.base.settings.values import Default
from l2sim.frameworks.cann.operators import may_be_set
from l2sim.frameworks.upstream import A2, A5
from l2sim.hardware import DEFAULT_SOC, Soc, load_soc
from l2sim.problems import Gemm, Kernel, KernelLike, load_kernel
from l2sim.problems.kernel import CANN
from l2sim.problems.served import ServedModel
from l2sim.workloads.starts import COLD_WEIGHTS, START

DEFAULT_START: str = Default("cold")
# Of the kernels that take a tile and an order, CATLASS's can be built for the most types that models have.
TUNABLE_KERNEL = "catlass"
_TITLES = {"pto": "pto-isa's kernel", TUNABLE_KERNEL: "CATLASS's kernels"}
_STARTS = {
    "cold": "with an empty L2",
    "warm": "with L2 as the same work just left it",
    "rotating": "with L2 as the same work left it after running on other inputs",
    "dirty": "with L2 full of another kernel's dirty lines",
    "weights": "with L2 as a loop over several copies of the weights left it",
}
_FLOATS = ("bf16", "fp16", "fp32")
_SUGGESTED_SOCS = (DEFAULT_SOC, "Ascend950PR_9599")


@dataclass(frozen=True, kw_only=True)
class ServedRun(ServedModel):
    """A served model, with the kernel that ran its GEMMs and the state of L2 at their start.

    Attributes:
        kernel: The kernel's name. It is None in a sweep that varies the kernel.
        kernel_in_words: A sentence on the kernel, which also says why a default is not CANN's.
        start: What L2 held at the start. It is None in a sweep that varies the start.
    """

    kernel: str | None
    kernel_in_words: str
    start: str | None

    def heading(self) -> dict[str, str]:
        """Return the sentences that describe the model, the step, the kernel and the start, by label."""
        subject = "Each GEMM" if self.context is None else "The step"
        if self.start is None:
            start = "As varied below."
        elif self.start == COLD_WEIGHTS:
            start = "Weights come from memory, and activations are still in L2 if they fit (cold-weights)."
        else:
            start = f"{subject} starts {_STARTS[self.start.partition(':')[0]]} ({self.start})."
        return super().heading() | {"Kernel": self.kernel_in_words, "Start": start}


class Setup(NamedTuple):
    """The kernel and the start to run with. `served` is None unless the work is a model."""

    kernel: KernelLike
    start: str
    served: ServedRun | None = None


def setup_for(
    served: ServedModel | None, socs: Sequence[Soc], kernel: KernelLike, start: str, chooses: bool = False
) -> Setup:
    """Fill in the kernel and the start of a model, if the caller named none. Other work keeps what it has.

    `chooses` says that the caller sets, varies or searches a tile or an order, which CANN would not allow.
    One kernel serves all the `socs`, so that they are compared on equal terms.
    """
    if served is None:
        return Setup(kernel, start)
    chosen, reason = _kernel_for(load_kernel(kernel), socs, chooses)
    start = COLD_WEIGHTS if isinstance(start, Default) else START.parse("start", start)
    # The operators of a whole step follow one another, so every start leaves their activations in L2.
    real_start = COLD_WEIGHTS if served.context is not None and start in ("cold", "rotating") else start
    title = f"The GEMMs run {_title_of(chosen)}{reason}."
    return Setup(
        chosen, start, ServedRun(**vars(served), kernel=chosen.name, kernel_in_words=title, start=real_start)
    )


def _kernel_for(given: Kernel, socs: Sequence[Soc], chooses: bool) -> tuple[Kernel, str]:
    """Return the kernel, with the caller's changes, and the clause that says why it is not CANN's."""
    if given.preset is None or given.preset.is_named:
        return given, ""
    changes = {key: value for key, value in given.to_dict().items() if key in given.preset.stated}
    for soc in socs:
        if soc.family not in (A2, A5) or not soc.vectors_per_core:
            return given, f", because l2sim does not know CANN's tiling on {soc.name}"
    if chooses or not all(may_be_set(key, value) for key, value in changes.items()):
        return load_kernel(TUNABLE_KERNEL, **changes), ", because CANN does not let you choose the tiling"
    return load_kernel(CANN, **changes), ""


def _title_of(kernel: Kernel) -> str:
    if kernel.chosen_by:
        return "CANN's own matmuls, as in vllm-ascend"
    return _TITLES.get(kernel.name, f"the kernel named {kernel.name}")


def check_types(served: ServedModel | None, gemms: Iterable[Gemm], socs: Sequence[Soc]) -> None:
    """Refuse a model unless one of these chips can multiply all its types. A part of a model is no answer."""
    if served is None:
        return
    types = list(dict.fromkeys(gemm.needed_dtype for gemm in gemms))
    if not all(_lacking(soc, types) for soc in socs):
        return
    soc, missing = socs[0], _lacking(socs[0], types)
    ways = [f"other types, such as {_other_types(soc, types)}"]
    if able := next((name for name in _SUGGESTED_SOCS if not _lacking(load_soc(name), types)), None):
        ways.insert(0, f"a chip that can, such as --soc {able}")
    raise InputError(
        f"{served.model} is in {served.quantisation}, but {soc.name} cannot multiply "
        f"{' or '.join(missing)}; give {', or '.join(ways)}"
    )


def _other_types(soc: Soc, types: Sequence[str]) -> str:
    """Return a flag that suits this chip. W8A8 leaves the head in floating point, so it may not do."""
    if not _lacking(soc, ["int8", *(dtype for dtype in types if dtype in _FLOATS)]):
        return "--quantisation W8A8"
    return f"--dtype {next((dtype for dtype in _FLOATS if not _lacking(soc, [dtype])), 'int8')}"


def _lacking(soc: Soc, types: Iterable[str]) -> list[str]:
    return [dtype for dtype in types if not getattr(soc, f"macs_{dtype}")]
