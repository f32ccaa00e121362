"""`confirm --device npu` and `cuda` from end to end, on CPU tensors under Triton's interpreter.

The devices' own modules are stand-ins, so the times here mean nothing. TORCH_NPU_SOURCES lists folders,
separated as in PATH, that each hold an unpacked torch_npu.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

import ast
import inspect
import json
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from checked_torch_npu import Checked, Source
from l2sim_kernels import cuda, npu, torch_bench, torch_device

import l2sim
from l2sim.readers.measurements import read_measurements

pytestmark = pytest.mark.filterwarnings("ignore:this triton has no compile_hint")

SOURCES = os.environ["TORCH_NPU_SOURCES"].split(os.pathsep)
SMALL = "-m 64 -n 96 -k 40 --tile 32x32x32 --schedule n-group:width=1 --schedule n-group:width=2 --rounds 5"
COUNTERS = (
    "aic_r0_read_cache_hit,aic_r0_read_cache_miss_allocate,"
    "aic_r1_read_cache_hit,aic_r1_read_cache_miss_allocate"
)


class Board:
    """What both vendors' modules do, and a log of what the harness asked of them."""

    def __init__(self, **properties):
        self.log, self.properties, self.writes_profile = [], SimpleNamespace(**properties), True
        board = self

        class Event:
            def __init__(self, enable_timing=False):
                assert enable_timing

            def record(self):
                board.log.append("record")
                self.seconds = time.perf_counter()

            def elapsed_time(self, end_event):
                assert board.log[-1] == "synchronize"
                return (end_event.seconds - self.seconds) * 1e3

        self.api = SimpleNamespace(
            is_available=lambda: True,
            current_device=lambda: 0,
            get_device_properties=lambda index: self.properties,
            synchronize=lambda: self.log.append("synchronize"),
            Event=Event,
        )

    def profiler(self):
        board = self

        class Profile:
            def __init__(self, activities, on_trace_ready, experimental_config):
                assert activities == ["npu"]
                assert vars(experimental_config) == {"profiler_level": "Level1", "aic_metrics": "L2Cache"}
                self.folder = Path(on_trace_ready, "host_1_ascend_pt", "ASCEND_PROFILER_OUTPUT")

            def __enter__(self):
                self.first = len(board.log)

            def __exit__(self, *error):
                print("[INFO] Start parsing profiling data")
                if not board.writes_profile:
                    return
                launches = board.log[self.first :].count("launch")
                # Launch i has i + 1 hits in 10. The rows are out of order, among other kernels'.
                rows = [f'{npu.KERNEL_NAME},"{1e15 + i:.3f}\t",{i},3,1,{6 - i}' for i in range(launches)]
                lines = [f"Name,Start Time(us),{COUNTERS}", "ReduceSum,1,N/A,N/A,N/A,N/A", *rows[::-1]]
                self.folder.mkdir(parents=True)
                (self.folder / "kernel_details.csv").write_text("\n".join(lines))

        return SimpleNamespace(
            profile=Profile,
            tensorboard_trace_handler=lambda folder: folder,
            _ExperimentalConfig=SimpleNamespace,
            ProfilerActivity=SimpleNamespace(NPU="npu"),
            ProfilerLevel=SimpleNamespace(Level1="Level1"),
            AiCMetrics=SimpleNamespace(L2Cache="L2Cache"),
        )


def on_cpu_tensors(monkeypatch, board):
    kernel, real_sum = torch_bench.table_gemm, torch.Tensor.sum

    class Logged:
        def __getitem__(self, grid):
            def launch(*tensors, multibuffer=None, **constants):
                if constants.pop("unit_flag", False) and "launch" not in board.log:
                    print("[WARNING] as triton-ascend warns when it compiles with this option")
                board.log.append("launch")
                board.grid, board.a = grid, [*getattr(board, "a", []), tensors[0].data_ptr()]
                # Stock Triton's interpreter has no hint of Ascend's to call.
                kernel[grid](*tensors, **constants | {"PAD_ONLY_K": False})

            return launch

    monkeypatch.setattr(torch_bench, "table_gemm", Logged())
    monkeypatch.setattr(torch_bench, "FLUSH_BYTES", 1024)
    monkeypatch.setattr(torch.Tensor, "sum", lambda tensor: board.log.append("flush") or real_sum(tensor))
    monkeypatch.setattr(torch_device.TorchDevice, "place", "cpu")
    monkeypatch.setattr(torch_device.TorchDevice, "_triton_faults", lambda _: ())


def plug_in_npu(monkeypatch, root):
    board = Board(name="Ascend910B3", cube_core_num=4, L2_cache_size=96 * 2**20)
    board.source = Source(root)
    fake = SimpleNamespace(__version__=torch.__version__, npu=board.api, profiler=board.profiler())
    checked = Checked(board.source, board.source.module("torch_npu"), fake, "torch_npu")
    monkeypatch.setitem(sys.modules, "torch_npu", checked)
    monkeypatch.setattr(npu, "tool_faults", tuple)
    on_cpu_tensors(monkeypatch, board)
    return board


@pytest.fixture
def ascend(monkeypatch):
    return plug_in_npu(monkeypatch, SOURCES[0])


@pytest.fixture
def gpu(monkeypatch):
    board = Board(name="NVIDIA H100 80GB HBM3", multi_processor_count=132, L2_cache_size=50 * 2**20)
    limits = {"max_shared_mem": 232_448, "sm_clock_rate": 1_410_000, "mem_clock_rate": 1_593_000}
    board.limits = limits | {"mem_bus_width": 5120}
    monkeypatch.setattr(cuda.Cuda, "_open", lambda *_: board.api)
    monkeypatch.setattr(cuda.Cuda, "_limits", board.limits)
    on_cpu_tensors(monkeypatch, board)
    return board


@pytest.mark.parametrize("root", SOURCES)
def test_a_whole_npu_run_makes_only_calls_that_torch_npu_has(root, monkeypatch, cli, tmp_path):
    board, saved = plug_in_npu(monkeypatch, root), tmp_path / "run.csv"
    result = cli.json(f"confirm --device npu {SMALL} --counters --save", saved)
    assert (result["device"], result["device_name"], result["soc"]) == ("npu", "Ascend910B3", "Ascend910B3")
    assert result["versions"].keys() == {"l2sim", "torch", "torch_npu", "triton"}
    assert result["shapes"][0]["matmul_ratio"] > 1
    assert board.grid == (4,)
    rows = read_measurements(saved)
    assert [row.l2_read_hit_rate for row in rows] == pytest.approx([0.1, 0.2, 0.3])
    soc = l2sim.load_soc(rows[0].soc)
    assert (soc.cores, soc.l2_size_bytes) == (4, 96 * 2**20)

    # No use of torch_npu in the kernels' own source escaped this run.
    used = {name.rpartition(".")[2] for name in board.source.checked}
    for module in (npu, torch_device, torch_bench):
        for node in ast.walk(ast.parse(inspect.getsource(module))):
            owner = ast.unparse(node.value).split(".") if isinstance(node, ast.Attribute) else []
            if {"api", "_torch_npu", "profiler", "properties", "began", "ended"} & set(owner):
                assert node.attr in used
    assert {"cube_core_num", "L2_cache_size", "elapsed_time", "L2Cache"} <= used


def test_the_stand_in_refuses_what_torch_npu_lacks(ascend):
    api = sys.modules["torch_npu"].npu
    with pytest.raises(AssertionError, match="flush_l2"):
        api.flush_l2()
    with pytest.raises(TypeError, match="timing"):
        api.Event(timing=True)
    with pytest.raises(AssertionError, match="l2_cache_size_bytes"):
        _ = api.get_device_properties(0).l2_cache_size_bytes


@pytest.mark.parametrize(
    ("start", "before", "inputs"), [("cold", [], 1), ("warm", ["launch"], 1), ("rotating", ["launch"], 2)]
)
def test_only_the_launch_lies_between_the_events(start, before, inputs, ascend, cli):
    result = cli.json(f"confirm --device npu {SMALL} --counters --start {start}")
    timed = " ".join(["flush", *before, "record", "launch", "record", "synchronize"])
    assert " ".join(ascend.log).count(timed) >= 3 * 5
    assert len(set(ascend.a)) == inputs
    rates = sorted(row["measured_l2_read_hit_rate"] for row in result["candidates"])
    assert rates == pytest.approx([0.1, 0.2, 0.3] if start == "cold" else [0.2, 0.4, 0.6])


def test_the_compilers_warnings_stay_out_of_the_json(ascend, cli):
    code, out, err = cli.run(f"confirm --device npu {SMALL} --set kernel.unit_flag=true --json")
    assert (code, json.loads(out)["device"]) == (0, "npu")
    assert "[WARNING]" in err


def test_a_failed_profiler_spoils_no_time(ascend, cli):
    ascend.writes_profile = False
    result = cli.json(f"confirm --device npu {SMALL} --counters")
    assert any("No L2 counters" in note for note in result["notes"])
    assert all(row["measured_us"] > 0 for row in result["candidates"])


@pytest.mark.parametrize(
    "problem",
    [
        "--group-rows 40,0,20 --alignment 32 -k 40",
        "--batch 2 -m 32 -k 40 --a-layout km --b-layout kn --ldb 80",
        "--group-depths 40,0,20 --alignment 32 -m 32 --dtype fp32",
    ],
)
def test_other_problems_pass_the_check(problem, ascend, cli):
    result = cli.json(f"confirm --device npu {problem} -n 64 --tile 32x32x32 --schedule m-group --rounds 5")
    assert (result["shapes"][0]["matmul_us"] is None) == ("group" in problem)


@pytest.mark.parametrize("layouts", [("mk", "nk"), ("mk", "kn"), ("km", "kn")])
def test_torch_matmul_is_timed_on_the_same_product(layouts, ascend):
    gemm = l2sim.Gemm(m=20, n=30, k=40, a_layout=layouts[0], b_layout=layouts[1], lda=48, ldb=48)
    bench = npu.Npu().load(gemm, "cold", 0)
    torch.testing.assert_close(bench.library_launch()(*bench._inputs), bench._true[0])


def test_a_kernel_that_drops_a_tile_gets_no_time(ascend, cli, monkeypatch):
    whole = torch_bench.table_of

    def short(plan, queues):
        table = whole(plan, queues)
        table.starts[-1] -= 1
        return table

    monkeypatch.setattr(torch_bench, "table_of", short)
    code, out, err = cli.run(f"confirm --device npu {SMALL}")
    assert (code, out) == (1, "")
    assert "wrong product" in err
    assert "record" not in ascend.log


def test_a_known_gpu_gets_its_preset(gpu, cli):
    result = cli.json(f"confirm --device cuda {SMALL}")
    assert result["soc"] == "H100"
    assert gpu.grid == (6,)
    assert "counters" in cli.error(f"confirm --device cuda {SMALL} --counters")
    assert "power of two" in cli.error("confirm --device cuda -m 96 -n 96 -k 96 --tile 48x48x48")


def test_another_gpu_is_described_from_its_own_report(gpu):
    vars(gpu.properties).update(name="NVIDIA A100", multi_processor_count=108, L2_cache_size=40 * 2**20)
    soc = cuda.Cuda().soc(None)
    assert (soc.name, soc.cores, soc.l2_size_bytes) == ("NVIDIA A100", 108, 40 * 2**20)
    assert soc.memory_bandwidth_bytes_per_s == pytest.approx(2.039e12, rel=1e-3)
    assert not soc.backed_by_measurements


@pytest.mark.parametrize(("name", "shared_bytes"), [("H100", 232_448), ("H200", 232_448), ("GB10", 101_376)])
def test_each_gpu_preset_takes_its_usual_tile(name, shared_bytes):
    gemm = l2sim.Gemm(m=512, n=512, k=512)
    assert l2sim.simulate(gemm, name, kernel=cuda.kernel_within(shared_bytes)).time_us > 0


def test_the_cuda_names_are_torchs_and_tritons(gpu):
    import triton

    assert all(hasattr(torch.cuda, name) for name in vars(gpu.api))
    stubs = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
    properties = stubs.partition("class _CudaDeviceProperties:")[2].partition("\n\n")[0]
    assert all(f" {name}:" in properties for name in vars(gpu.properties))
    driver = (Path(triton.__file__).parent / "backends" / cuda.Cuda.triton_backend / "driver.c").read_text()
    assert all(f'"{name}"' in driver for name in gpu.limits)


def test_the_wrong_triton_and_the_interpreter_are_refused(monkeypatch):
    board = Board(name="any")
    for device, reason in ((npu.Npu, "no ascend back end"), (cuda.Cuda, "TRITON_INTERPRET")):
        monkeypatch.setattr(device, "_open", lambda *_: board.api)
        with pytest.raises(l2sim.InputError, match=reason):
            device()


def test_a_real_torch_npu_without_cann_is_explained():
    environment = {k: v for k, v in os.environ.items() if k != "TORCH_DEVICE_BACKEND_AUTOLOAD"}
    environment["PYTHONPATH"] = SOURCES[-1]

    def run(*arguments):
        return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)

    assert "Failed to load the backend extension" in run("-c", "import torch").stderr
    refused = run("-m", "l2sim", "confirm", "--device", "npu")
    assert refused.returncode == 2
    (line,) = refused.stderr.splitlines()
    assert "torch_npu cannot be imported" in line
    assert "set_env.sh" in line
