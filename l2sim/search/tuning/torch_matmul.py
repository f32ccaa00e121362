"""Times torch.matmul on the problem being tuned, to show whether a kernel of one's own is worth writing."""

from l2sim.base.errors import InputError
from l2sim.problems.kernel import CANN, load_kernel
from l2sim.running import Model, Runner
from l2sim.running.results import Result
from l2sim.schedules.l2_blocks import MatMulV3
from l2sim.search.tuning.search import fast_model_for
from l2sim.workloads.gemm import GemmCase

_MAX_EXACT_LINES = 2**23  # The run is only for comparison, so it must not take as long as the search.


def torch_matmul(tuned: GemmCase, model: Model, runner: Runner) -> Result | None:
    """Return the Result of CANN's matmul on the same problem, or None if CANN cannot run it.

    A is taken as already quantised, as it is for the user's kernel.
    """
    case = GemmCase(tuned.gemm, tuned.soc, MatMulV3(), load_kernel(CANN, quantises_a=False))
    try:
        (result,) = runner.require([(case, fast_model_for(case, model, _MAX_EXACT_LINES))])
    except InputError:
        return None
    return result
