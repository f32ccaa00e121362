"""`tilelang_pruner`, called in the ways in which each of the two TileLang packages calls its `configs`."""

from itertools import product
from types import SimpleNamespace

import pytest
from internals import plausible_boards

import l2sim

pytestmark = pytest.mark.filterwarnings("error:l2sim")
T = SimpleNamespace()  # No kernel here is ever run.
CHIP = l2sim.load_soc("910B4")
STAGES = 2


def project(M, N, K, rows, columns, depth, threads=1, kind="float16"):
    across = N // columns

    @T.prim_func
    def kernel(X: T.Tensor((M, K), kind), W: T.Tensor((N, K), kind), Y: T.Tensor((M, N), kind)):
        with T.Kernel(M // rows * across, is_npu=True) as (core, _):
            top, left = core // across * rows, core % across * columns
            x, w = T.alloc_L1((rows, depth), kind), T.alloc_L1((columns, depth), kind)
            sums = T.alloc_L0C((rows, columns), "float")
            for panel in T.Pipelined(K // depth, num_stages=STAGES):
                T.copy(X[top, panel * depth], x)
                T.copy(W[left, panel * depth], w)
                T.gemm_v0(x, w, sums, transpose_B=True, init=panel == 0)
            T.copy(sums, Y[top, left])

    return kernel


def eager(X, W, rows=256, columns=256, depth=128):
    M, N, K = T.const("M, N, K")
    X: T.Tensor((M, K), T.float16)
    W: T.Tensor((K, N), T.float16)
    Y = T.empty((M, N), T.float16)
    with T.Kernel(16) as core:
        x, w = T.alloc_l1((rows, depth), T.float16), T.alloc_l1((depth, columns), T.float16)
        sums = T.alloc_l0c((rows, columns), T.float32)
        for tile in T.Persistent([M // rows * (N // columns)], 16, core):
            top, left = tile // (N // columns) * rows, tile % (N // columns) * columns
            for panel in T.Pipelined(K // depth, num_stages=2):
                T.copy(X[top, panel * depth], x)
                T.copy(W[panel * depth, left], w)
                T.gemm(x, w, sums, clear_accum=panel == 0)
            T.copy(sums, Y[top, left])
    return Y


class Autotuner:
    """Calls `configs` and keeps the winner as tilelang does, or as tilelang-ascend does if `in_pairs`."""

    def __init__(self, function, configs, in_pairs=False, latency_ms=lambda args, config: 0.05):
        self.jit_impl, self._tuner_cache = SimpleNamespace(func=function), {}
        self.configs, self.in_pairs, self.latency_ms = configs, in_pairs, latency_ms

    def __call__(self, *args, **kwargs):
        key = args, tuple(sorted(kwargs.items()))
        kept = self.configs(*key) if self.in_pairs else self.configs(*args, **kwargs)
        kernel = SimpleNamespace(config=dict(kept[-1]), latency=self.latency_ms(args, kept[-1]))
        self._tuner_cache[key] = kernel if self.in_pairs else (kernel, kernel.config)
        return kept


def tiles(*sides, **more):
    return [{"rows": rows, "columns": columns, "depth": depth, **more} for rows, columns, depth in sides]


def time_us(sizes, config, chip, start="cold"):
    """Simulate `project`, with the settings that its source means written out by hand."""
    tile = config["rows"], config["columns"], config["depth"]
    kernel = l2sim.load_kernel("tilelang", tile=tile, l0_depth=128, buffers=STAGES).completed()
    gemm = l2sim.Gemm(**dict(zip("mnk", sizes, strict=True)), b_layout="nk")
    return l2sim.simulate(gemm, chip, schedule="row-major", kernel=kernel, start=start).time_us


def test_it_keeps_the_best_and_the_winner_on_every_board():
    configs, sizes = tiles(*product((64, 128), (64, 128), (64, 256))), (384, 1280, 1024)
    pruner = l2sim.tilelang_pruner([*tiles((128, 640, 64)), *configs], CHIP, top_k=2)
    kept = Autotuner(project, pruner)(*sizes[:2], K=sizes[2])
    boards = plausible_boards(CHIP)
    winners = [min(configs, key=lambda config: time_us(sizes, config, board)) for board in boards]
    best = sorted(configs, key=lambda config: time_us(sizes, config, CHIP))[:2]
    assert all(config in kept for config in (*best, *winners))
    assert len(kept) <= 4
    too_wide, *others = pruner.shortlists[0].verdicts
    assert not too_wide.kept
    assert "L0C" in too_wide.reason
    assert [each.time_us for each in others] == [time_us(sizes, config, CHIP) for config in configs]


def test_a_function_of_configs_gets_the_arguments_as_the_autotuner_gave_them():
    def configs(args, pairs):
        return tiles((32, 32, 32), (args[0] // 8, 128, dict(pairs)["K"]))

    pruner = l2sim.tilelang_pruner(configs, CHIP, 1)
    assert Autotuner(project, pruner, in_pairs=True)(1024, 1024, K=128) == tiles((128, 128, 128))


def test_the_sizes_of_an_eager_kernel_come_from_its_tensors():
    pruner = l2sim.tilelang_pruner(tiles((32, 32, 64), (256, 256, 128)), "Ascend950PR_9599", 1)
    tuned = Autotuner(eager, pruner)
    assert tuned(l2sim.Tensor((2048, 512)), l2sim.Tensor((512, 1024))) == tiles((256, 256, 128))
    assert pruner.shortlists[0].problem == "eager(X=fp16[2048, 512] W=fp16[512, 1024])"
    gemm = l2sim.Gemm(m=2048, n=1024, k=512, b_layout="kn")
    kernel = l2sim.load_kernel("tilelang", tile="256x256x128", block_dim=16)
    expected = l2sim.simulate(gemm, pruner.soc, schedule="row-major", kernel=kernel)
    assert pruner.shortlists[0].verdicts[1].time_us == expected.time_us


def test_a_config_that_may_fail_does_not_push_out_the_best_that_should_work():
    pruner = l2sim.tilelang_pruner(
        tiles((16, 16, 16), (32, 32, 32), (128, 256, 256)), CHIP, 1, kernel=project
    )
    assert pruner(512, 1280, 512) == tiles((32, 32, 32), (128, 256, 256))
    assert "overflow L0A or L0B" in pruner.shortlists[0].verdicts[2].reason


def test_a_key_without_a_visible_effect_is_left_to_the_autotuner():
    configs = [
        *tiles((32, 32, 32), (128, 128, 128), threads=1),
        *tiles((32, 32, 32), (64, 64, 64), (128, 128, 128), threads=2),
        *tiles((32, 32, 32), (64, 64, 64), threads=2, pass_configs={"fast": True}),
    ]
    pruner = l2sim.tilelang_pruner(configs, CHIP, 1, kernel=project)
    assert pruner(1024, 1280, 512) == [configs[1], *configs[3:5], configs[6]]
    assert "no effect of threads or pass_configs" in pruner.shortlists[0].notes[0]


@pytest.mark.parametrize(
    ("kernel", "sizes", "chip", "words"),
    [
        (None, (512, 512, 512), CHIP, "needs kernel="),
        (lambda size, rows, columns, depth: None, (512,), CHIP, "cannot judge"),
        (project, (512, 512, object()), CHIP, "does not fix K"),
        (project, (512, 512, 512), "Ascend950PR_9599", "written for A2"),
        (project, (500, 500, 512), CHIP, "cannot judge"),
    ],
)
def test_what_it_cannot_judge_is_kept_with_one_warning(kernel, sizes, chip, words):
    configs = tiles((32, 32, 32), (128, 128, 128))
    with pytest.warns(UserWarning, match=words) as caught:
        assert l2sim.tilelang_pruner(configs, chip, 1, kernel=kernel)(*sizes) == configs
    assert len(caught) == 1


@pytest.mark.parametrize("configs", [[], {"rows": 64}, [64], None])
def test_other_things_than_configs_are_refused(configs):
    with pytest.raises(l2sim.InputError, match="list of dictionaries"):
        l2sim.tilelang_pruner(configs, CHIP)


def test_the_times_of_the_winners_go_to_calibrate(tmp_path):
    truth = CHIP.replace(memory_bandwidth=450e9, launch_us=8)
    pruner = l2sim.tilelang_pruner(tiles((32, 32, 32), (128, 128, 128)), CHIP, 1)
    for in_pairs, sizes in (0, (128, 128, 256)), (1, (128, 2560, 2048)), (0, (128, 5120, 1024)):
        Autotuner(project, pruner, in_pairs, lambda *run: time_us(*run, truth, "dirty") / 1e3)(*sizes)
    pruner.save_times(path := tmp_path / "times.csv")
    assert l2sim.validate(path, truth).total.worst_error < 1e-9
    found = l2sim.calibrate(path, workers=1)
    assert found.values["launch_us"].value == pytest.approx(8, rel=0.1)
    assert found.values["memory_bandwidth"].value == pytest.approx(450e9, rel=0.1)
    assert "compiler" in found.soc.caution
    assert set(found.assumptions.values()) == {"undecided"}
    assert found.plausible[0] == found.plausible[1]
