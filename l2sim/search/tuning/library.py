"""torch.matmul on the problem being tuned, which says whether a kernel of one's own is worth writing."""

from l2sim.base.errors import InputError
from l2sim.problems.kernel import CANN, load_kernel
from l2sim.running import Model, Runner
from l2sim.running.results import Result
from l2sim.schedules.l2_blocks import MatMulV3
from l2sim.search.tuning.search import quick_model
from l2sim.workloads.gemm import GemmCase

_MAX_EXACT_LINES = 2**23  # it is only for comparison, so it must not take as long as the search


def torch_matmul(own: GemmCase, model: Model, runner: Runner) -> Result | None:
    """None where CANN cannot run the problem. A is taken as given, as it is for the user's kernel."""
    case = GemmCase(own.gemm, own.soc, MatMulV3(), load_kernel(CANN, quantises_a=False))
    try:
        (result,) = runner.require([(case, quick_model(case, model, _MAX_EXACT_LINES))])
    except InputError:
        return None
    return result
