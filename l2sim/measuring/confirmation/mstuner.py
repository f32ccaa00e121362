"""This module writes candidates as a search space for mstuner_catlass, which is CATLASS's tuner.

The script that it writes replaces the whole of tools/library/scripts/search_space_config.py in CATLASS.

mstuner clears L2 before each launch and reports only one launch of each kernel, so the start is cold and each
row of its results counts as one round. The kernels used here have no split-K, bias, accumulation, batches,
groups or padded rows.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from l2sim.base.files.text import PathLike
from l2sim.frameworks.catlass.example import PLAIN_TYPES
from l2sim.frameworks.catlass.syntax import LAYOUTS
from l2sim.hardware import Soc, load_soc
from l2sim.hardware.presets import preset_names
from l2sim.measuring.confirmation.agreement import MIN_ROUNDS
from l2sim.measuring.confirmation.timing_program import TimingProgram, band_of, settings_changed_from
from l2sim.problems import Gemm
from l2sim.workloads.gemm import GemmCase


class _Architecture(NamedTuple):
    """What CATLASS calls one family of chips.

    Attributes:
        number: The value of CATLASS_ARCH in the build.
        tag: The member of ArchTag in the generator of kernels.
        basic_kernel: The name of the family's plain GEMM kernel.
    """

    number: int
    tag: str
    basic_kernel: str


_ARCHITECTURES = {
    "a2": _Architecture(2201, "A2", "00_basic_matmul"),
    "a5": _Architecture(3510, "ASCEND_950", "43_ascend950_basic_matmul"),
}
_PRELOAD_KERNEL = "06_optimized_matmul_without_padding"
# The preload kernel refuses to run unless the rows of A and B are within these bounds.
_UNPADDED_ALIGNMENT_ELEMENTS, _UNPADDED_LIMIT_ELEMENTS = 256, 65536
_LAYOUTS_IN_FLAGS = {"RowMajor": "row", "ColumnMajor": "column", "zN": "zN"}
_FRACTAL_ROWS, _FRACTAL_ROW_BITS = 16, 256

_CONFIG = '''\
"""l2sim's candidates, as the search space of mstuner_catlass.

Copy this file over tools/library/scripts/search_space_config.py in a checkout of CATLASS. If you have edited
that file, keep a copy of it first. Then run these commands at the root of the checkout:

{commands}

mstuner reports a single launch of each kernel, so the loop repeats it. The results of all rounds are joined
in one file, whose name the last command prints. Take that file back, and run:

l2sim confirm --times FILE.csv --soc {chip}
"""

import search_space  # noqa: F401  (this registers the stock kernels, so that they can be dropped below)
from gemm_operation import GemmOperation
from library import ArchTag, DataType, GemmTypeDescription, LayoutType
from manifest import OperationRegistry

ARCH = ArchTag.{tag}

# Each entry is a kernel, the types and layouts of A, B and C, the L1 tile, the L0 tile, and the swizzle.
CANDIDATES = [
{candidates}
]

OperationRegistry.register_functions[ARCH].clear()


@OperationRegistry.register_high_priority("l2sim", [ARCH])
def register(manifest):
    for kernel_type, tensors, l1_tile, l0_tile, (offset, direction) in CANDIDATES:
        a, b, c = (GemmTypeDescription(DataType[dtype], LayoutType[layout]) for dtype, layout in tensors)
        swizzle = f"Gemm::Block::GemmIdentityBlockSwizzle<{{offset}}, {{direction}}>"
        manifest.append(GemmOperation(kernel_type, l1_tile, l0_tile, a, b, c, swizzle, ARCH))
'''


class _Operation(NamedTuple):
    """One kernel in mstuner's library. A kernel is built once, and serves every shape.

    Attributes:
        kernel_type: The name of the CATLASS kernel.
        tensors: The type and the layout of each of A, B and C.
        l1_tile: The tile's M, N and K in L1.
        l0_tile: The tile's M, N and K in L0.
        swizzle: The swizzle's offset, which is the width, and its direction.
    """

    kernel_type: str
    tensors: tuple[tuple[str, str], ...]
    l1_tile: tuple[int, int, int]
    l0_tile: tuple[int, int, int]
    swizzle: tuple[int, int]

    @classmethod
    def of(cls, case: GemmCase) -> "_Operation":
        kernel, (width, counts_columns) = case.kernel, band_of(case)
        return cls(
            _PRELOAD_KERNEL if kernel.preload else _ARCHITECTURES[case.soc.family].basic_kernel,
            _tensors(case.gemm),
            (kernel.tile_m, kernel.tile_n, kernel.tile_k),
            (kernel.tile_m, kernel.tile_n, kernel.step_depth),
            (width, int(counts_columns)),
        )

    @property
    def description(self) -> str:
        """Return the name that this kernel has in mstuner's results."""
        parts = ["x".join(map(str, part)) for part in (*self.tensors, self.l1_tile, self.l0_tile)]
        offset, direction = self.swizzle
        return "_".join(["catlass_gemm", self.kernel_type, *parts, f"swizzle{offset}x{direction}"])


def _tensors(gemm: Gemm) -> tuple[tuple[str, str], ...]:
    """Return the type and the layout of each of A, B and C, in CATLASS's words."""
    inputs = ((gemm.dtype, LAYOUTS[layout]) for layout in (gemm.a_layout, gemm.b_layout))
    return (*inputs, (gemm.output_dtype, "RowMajor"))


class Mstuner(TimingProgram):
    title = "mstuner"
    column = "mstuner"
    start = "cold"
    note_without_script = (
        "To time these candidates with mstuner_catlass, add --script FILE.py, which writes them as its "
        "search space."
    )

    def limit_broken_by(self, case: GemmCase) -> str:
        gemm, kernel, soc = case.gemm, case.kernel, case.soc
        if gemm.output_dtype not in PLAIN_TYPES.get(gemm.dtype, ()):
            return (
                f"has no plain kernel from {gemm.dtype} to {gemm.output_dtype}; it has fp16, bf16 and fp32, "
                "and int8 to int32"
            )
        if changed := settings_changed_from("catlass-preload" if kernel.preload else "catlass", kernel):
            return f"has no kernel with {changed}"
        if soc.family == "a5" and (kernel.preload or (gemm.a_layout, gemm.b_layout) != ("mk", "kn")):
            return "has only the basic kernel for the 950, with A as mk and B as kn"
        columns = _FRACTAL_ROW_BITS // gemm.input_bits
        if gemm.b_layout == "nz" and (gemm.k % _FRACTAL_ROWS or gemm.n % columns):
            return f"does not pad B as nz, so K must be a multiple of {_FRACTAL_ROWS}, and N of {columns}"
        return _limit_of_preload(gemm) if kernel.preload else ""

    def label(self, case: GemmCase) -> str:
        return _Operation.of(case).description

    def script(self, cases: Sequence[GemmCase], path: PathLike, candidates: PathLike) -> str:
        soc = cases[0].soc
        architecture = _ARCHITECTURES[soc.family]
        commands = [
            f"bash scripts/build.sh -DCATLASS_ARCH={architecture.number} "
            "-DCATLASS_LIBRARY_KERNELS=catlass_gemm mstuner_catlass",
            'export LD_LIBRARY_PATH="$PWD/output/lib64:$LD_LIBRARY_PATH"',
            "results=$(mktemp -d l2sim_XXXX)",
            f"for round in $(seq {MIN_ROUNDS}); do",
            *(
                f"  output/bin/mstuner_catlass {flags} --output=$results/$round-{number}.csv"
                for number, flags in enumerate(_flags_of_runs(cases), start=1)
            ),
            "done",
            "awk 'NR == 1 || FNR > 1' $results/*.csv > $results.csv && echo Wrote $results.csv",
        ]
        operations = dict.fromkeys(map(_Operation.of, cases))
        return _CONFIG.format(
            commands="\n".join(commands),
            chip=soc.name if _is_preset(soc) else "YOUR_CHIP.toml",
            tag=architecture.tag,
            candidates="\n".join(f"    {tuple(operation)!r}," for operation in operations),
        )


def _is_preset(soc: Soc) -> bool:
    return soc.name in preset_names() and soc == load_soc(soc.name)


def _limit_of_preload(gemm: Gemm) -> str:
    """Return the limit of the preload kernel that this GEMM breaks, or "" if it breaks none."""
    # The kernel's launcher stores B's layout in a variable of A's layout type, so the two must be the same.
    if LAYOUTS[gemm.a_layout] != LAYOUTS[gemm.b_layout]:
        return "builds its preload kernel only with A as mk and B as kn, or A as km and B as nk"
    pitches = [gemm.pitch_elements(operand) for operand in "ab"]
    if any(pitch % _UNPADDED_ALIGNMENT_ELEMENTS or pitch >= _UNPADDED_LIMIT_ELEMENTS for pitch in pitches):
        return (
            "runs its preload kernel without padding only if the rows of A and B are multiples of "
            f"{_UNPADDED_ALIGNMENT_ELEMENTS} elements, and under {_UNPADDED_LIMIT_ELEMENTS:,}"
        )
    return ""


def _flags_of_runs(cases: Sequence[GemmCase]) -> Iterator[str]:
    """Yield the flags of the runs of mstuner that together time each case once, and nothing else.

    A run times every kernel of the given types and layouts, unless --kernels names one.
    """
    by_shape: dict[Gemm, list[_Operation]] = defaultdict(list)
    for gemm, operation in dict.fromkeys((case.gemm, _Operation.of(case)) for case in cases):
        by_shape[gemm].append(operation)
    built = {operation for operations in by_shape.values() for operation in operations}
    for gemm, operations in by_shape.items():
        tensors = _tensors(gemm)
        flags = f"--m={gemm.m} --n={gemm.n} --k={gemm.k}" + "".join(
            f" --{name}={dtype}:{_LAYOUTS_IN_FLAGS[layout]}"
            for name, (dtype, layout) in zip("ABC", tensors, strict=True)
        )
        if all(operation in operations for operation in built if operation.tensors == tensors):
            yield flags
        else:
            yield from (f"{flags} --kernels={operation.description}" for operation in operations)
