"""`triton_pruner` inside the real autotuner of whichever Triton is installed. No kernel is launched."""

import csv
import gc
import os
import subprocess
import sys
import weakref
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import triton
import triton.testing
from autotuned_kernels import attention, matmul, scale, tiles_of_c

import l2sim
from l2sim.hardware.plausible import plausible_boards

PRESET = l2sim.load_soc("910B4")
CHIP = PRESET.replace(family="none", unsettled=())  # It has one board, so pruning for it is quick.
TILES = ((32, 32, 32), (64, 64, 64), (128, 128, 128), (128, 256, 128), (128, 256, 256))
pytestmark = [pytest.mark.filterwarnings("error:l2sim"), pytest.mark.filterwarnings("ignore:warmup, rep")]


class Board:
    """Stands for a device. It replaces a kernel's launch, and times the launch on a simulated chip."""

    def __init__(self, kernel, chip=None, start="dirty"):
        self.kernel, self.chip, self.start, self.launches = triton.jit(kernel.fn), chip, start, []
        self.kernel.run = self.launch

    def launch(self, *args, grid, warmup, **keywords):
        self.launches.append(constants := {key: keywords[key] for key in keywords if key.isupper()})
        self.time_ms = 1e-3 * len(self.launches)
        if self.chip:
            capture = l2sim.from_triton(self.kernel, grid, *args, **constants)
            self.time_ms = l2sim.simulate(capture, self.chip, start=self.start).time_us / 1e3

    def do_bench(self, launch, **_):
        launch()
        return [self.time_ms, self.time_ms / 2, self.time_ms * 2]

    def tuned(self, configs, key=(), heuristics=None, top_k=1, **keywords):
        self.pruner = keywords.pop("pruner", None) or l2sim.triton_pruner(soc=CHIP, top_k=top_k)
        kernel = triton.heuristics(heuristics)(self.kernel) if heuristics else self.kernel
        keywords = keywords if "rep" in keywords else {"do_bench": self.do_bench, **keywords}
        return triton.autotune(configs, list(key), prune_configs_by=self.pruner, **keywords)(kernel)

    def reasons(self):
        return [(each.kept, each.reason) for each in self.pruner.shortlists[-1].verdicts]


def tiles(sides=TILES, **options):
    return [triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k}, **options) for m, n, k in sides]


def blocks(*sizes, **constants):
    return [triton.Config({"BLOCK": size, **constants}) for size in sizes]


def gemm(m=1024, n=1280, k=512):
    return l2sim.Tensor((m, k)), l2sim.Tensor((k, n)), l2sim.Tensor((m, n)), m, n, k


def vectors(count=2**16):
    return l2sim.Tensor(count), l2sim.Tensor(count), count


def covering(meta):
    return (triton.cdiv(meta["count"], meta["BLOCK"]),)


def rows_in(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


@pytest.mark.parametrize("work", ["matmul", "attention"])
def test_it_keeps_the_best_and_the_winner_on_every_board(work):
    if work == "matmul":
        kernel, grid, args = matmul, tiles_of_c, gemm(768, 1792, 1024)
        sides = product(TILES[2:], (1, 2, 8))
        configs = [triton.Config({**tiles([tile])[0].kwargs, "GROUP_M": group}) for tile, group in sides]
    else:
        kernel, args = attention, (*[l2sim.Tensor((6, 512, 64))] * 4, 512, 0.1, 64)
        grid, sides = (lambda meta: (6, 512 // meta["BLOCK_M"])), product((32, 64), (32, 64, 128))
        configs = [triton.Config({"BLOCK_M": m, "BLOCK_N": n, "CAUSAL": False}) for m, n in sides]
    pruner = l2sim.triton_pruner(kernel, PRESET, top_k=2)
    kept = pruner["early_config_prune"](configs, dict(zip(kernel.arg_names, args, strict=False)), grid=grid)

    captures = [l2sim.from_triton(kernel, grid, *args, **config.kwargs) for config in configs]
    times = np.array(
        [[l2sim.simulate(c, board).time_us for c in captures] for board in plausible_boards(PRESET)]
    )
    wanted = (times == times.min(axis=1, keepdims=True)).any(axis=0) | (times[0] <= np.unique(times[0])[1])
    assert kept == [config for config, is_wanted in zip(configs, wanted, strict=True) if is_wanted]
    assert len(kept) < len(configs)
    assert [each.time_us for each in pruner.shortlists[0].verdicts] == times[0].tolist()


def test_the_autotuner_times_only_the_shortlist_and_prunes_once_for_each_key(monkeypatch, capsys):
    monkeypatch.setenv("TRITON_PRINT_AUTOTUNING", "1")
    board = Board(matmul)
    tuned = board.tuned(tiles([*TILES, (512, 512, 64)]), ["M"], top_k=2)
    for _ in range(2):
        tuned[tiles_of_c](*gemm())
    (found,) = tuned.early_config_prune.shortlists
    assert list(tuned.configs_timings) == found.kept
    assert [each.measured_us is not None for each in found.verdicts] == [each.kept for each in found.verdicts]
    assert not found.verdicts[0].kept
    assert "longer than the best" in found.verdicts[0].reason
    assert "1 MiB of L0C" in found.verdicts[-1].reason
    assert not found.verdicts[-1].kept
    assert str(found) in capsys.readouterr().out
    assert len(found.to_frame()) == 6


def test_configs_that_differ_only_in_their_warps_stay_together():
    board = Board(matmul)
    board.tuned([*tiles(TILES[:3], num_warps=4), *tiles(TILES[:3], num_warps=8)])[tiles_of_c](*gemm())
    assert [kept for kept, _ in board.reasons()] == [False, False, True] * 2


def test_an_ignored_option_is_not_dropped_for_losing_to_another():
    board = Board(matmul)
    flagged = [triton.Config({**config.kwargs, "unit_flag": True}) for config in tiles(TILES[:2])]
    board.tuned([*flagged, *tiles(TILES[2:3])])[tiles_of_c](*gemm())
    assert [kept for kept, _ in board.reasons()] == [False, True, True]
    assert "unit_flag=True, which l2sim ignores" in board.reasons()[1][1]


def test_a_config_that_may_not_compile_does_not_push_out_the_best_that_should():
    board = Board(scale)
    board.tuned(blocks(128, 256, 2**16))[covering](*vectors(40 * 2**16))
    assert [kept for kept, _ in board.reasons()] == [False, True, True]
    assert "may fail, because it probably needs" in board.reasons()[2][1]


def test_heuristics_below_the_autotuner_apply_to_each_config():
    board, seen = Board(scale), set()

    def is_even(arguments):
        seen.add(arguments["BLOCK"])
        return arguments["count"] % arguments["BLOCK"] == 0

    pruner = l2sim.triton_pruner(board.kernel, CHIP, 1)
    board.tuned(blocks(16, 64, 2048), heuristics={"EVEN": is_even}, pruner=pruner)[covering](*vectors())
    assert seen == {16, 64, 2048}
    assert [kept for kept, _ in board.reasons()] == [False, False, True]
    assert "BLOCK is too small" in board.reasons()[0][1]


def test_what_it_cannot_follow_is_kept_with_one_warning():
    board = Board(scale)
    tuned = board.tuned([*blocks(64, 2048), *blocks(64, 128, BY_VALUE=True)])
    with pytest.warns(UserWarning, match="cannot judge 2 of those.*autotuned_kernels.py") as caught:
        tuned[covering](*vectors())
    assert len(caught) == 1
    assert [kept for kept, _ in board.reasons()] == [False, True, True, True]


def test_a_config_that_skips_work_does_not_push_out_one_that_does_it():
    board = Board(scale)
    with pytest.warns(UserWarning, match="writes less"):
        board.tuned(blocks(64, 2048))[32,](*vectors())
    assert [kept for kept, _ in board.reasons()] == [True, True]


@pytest.mark.parametrize(
    ("configs", "grid", "keywords", "words"),
    [
        (blocks(8, 16), covering, {}, "none can run"),
        (blocks(2**19, 2**20), covering, {}, "none can run.*UB"),
        (blocks(64, 128), lambda meta: 1 / 0, {}, "ZeroDivisionError"),
        (blocks(64, 128), covering, {"pruner": l2sim.triton_pruner(matmul, CHIP)}, "another kernel"),
    ],
)
def test_it_keeps_everything_rather_than_fail(configs, grid, keywords, words):
    tuned = Board(scale).tuned(configs, **keywords)
    with pytest.warns(UserWarning, match=words):
        tuned[grid](*vectors(2**20))
    assert list(tuned.configs_timings) == configs


def test_it_neither_changes_nor_keeps_the_tensors():
    tuned = Board(scale).tuned(blocks(64, 2048))
    x, y = np.arange(4096, dtype=np.float32), np.zeros(4096, np.float32)
    gc.disable()
    try:
        tuned[covering](x, y, 4096)
        assert x.tolist() == list(range(4096))
        assert not y.any()
        references = weakref.ref(x), weakref.ref(y)
        del x, y
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "soc is missing"),
        (("910B4",), "first argument"),
        ((print, CHIP), "triton.jit"),
        ((None, CHIP, 0), "top_k"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, words):
    with pytest.raises(l2sim.InputError, match=words):
        l2sim.triton_pruner(*arguments)


def test_it_prunes_under_the_interpreter_whose_times_are_left_out(tmp_path):
    script = (
        "from test_autotuner import *\n"
        "board = Board(scale)\n"
        "board.tuned(blocks(16, 64, 1024, 2048), top_k=2)[covering](*vectors())\n"
        "print([kept for kept, _ in board.reasons()])\n"
        "board.pruner.save_times(sys.argv[1])\n"
    )
    command = [sys.executable, "-c", script, tmp_path / "times.csv"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    printed = subprocess.check_output(command, cwd=Path(__file__).parent, env=environment, text=True)
    assert printed == "[False, False, True, True]\n"
    with pytest.raises(l2sim.InputError, match=r"no row that can be fitted.*interpreter"):
        l2sim.calibrate(tmp_path / "times.csv")


def test_the_times_of_a_changed_chip_move_the_fit_towards_it(tmp_path, monkeypatch):
    truth = CHIP.replace(clock=1.4e9, memory_bandwidth=450e9, launch_us=8)
    board = Board(matmul, truth)
    monkeypatch.setattr(triton.testing, "do_bench", board.do_bench)
    tuned = board.tuned(tiles(TILES[3:]), "MNK", top_k=2, rep=10)
    for sizes in (128, 256, 256), (2560, 1280, 4096), (2560, 2560, 2048), (128, 5120, 2048):
        tuned[tiles_of_c](*gemm(*sizes))
    board.pruner.save_times(path := tmp_path / "times.csv")

    assert {(row["start"], row["timer"]) for row in rows_in(path)} == {("dirty", "events")}
    assert l2sim.validate(path, truth).total.worst_error < 1e-9
    found = l2sim.calibrate(path, workers=1)
    for key, value in {"clock": 1.4e9, "memory_bandwidth": 450e9, "launch_us": 8}.items():
        assert abs(found.values[key].value - value) < abs(found.values[key].preset - value) / 2
    assert "compiler" in found.soc.caution
    assert found.soc.caution in found.notes


def test_the_profiler_of_triton_ascend_gives_microseconds(tmp_path, monkeypatch):
    board = Board(scale)
    monkeypatch.setenv("TRITON_BENCH_METHOD", "npu")
    monkeypatch.setattr(triton.testing, "do_bench", board.do_bench)
    board.tuned(blocks(1024, 2048), top_k=2, rep=10)[covering](*vectors())
    board.pruner.save_times(tmp_path / "times.csv")
    first = rows_in(tmp_path / "times.csv")[0]
    is_ascend = "ascend" in triton.backends.backends
    assert (first["time_us"], first["start"]) == (("0.001", "warm") if is_ascend else ("1.0", "dirty"))


def test_no_measured_time_is_lost(tmp_path):
    board, path = Board(scale), tmp_path / "times.csv"
    hooked = triton.Config({"BLOCK": 64}, pre_hook=lambda _: None)
    tuned = board.tuned([*blocks(2048), hooked, *blocks(64, BY_VALUE=True)], ["count"])
    with pytest.raises(l2sim.InputError, match="nothing to save"):
        board.pruner.save_times(path)
    for count in 4096, 8192:
        with pytest.warns(UserWarning, match="cannot judge"):
            tuned[covering](*vectors(count))
        board.pruner.save_times(path)
    assert [float(row["time_us"]) for row in rows_in(path)] == pytest.approx([1, 2, 3, 5, 6, 7])
    plain, with_hook, unfollowed = l2sim.validate(path, start="cold").rows[:3]
    assert plain.error
    assert not plain.left_out
    assert not rows_in(path)[0]["start"]
    assert "pre_hook" in with_hook.left_out
    assert "autotuned_kernels.py" in unfollowed.reason

    saved, other = path.read_bytes(), Board(scale)
    other.tuned(blocks(1024, 2048), top_k=2)[covering](*vectors())
    with pytest.raises(l2sim.InputError, match="would be lost"):
        other.pruner.save_times(path)
    assert path.read_bytes() == saved


def test_a_config_that_did_not_run_has_no_time():
    board = Board(scale)
    times = iter(([float("inf")] * 3, [0.5, 0.4, 0.6]))
    board.tuned(blocks(1024, 2048), top_k=2, do_bench=lambda *_, **__: next(times))[covering](*vectors())
    assert [each.measured_us for each in board.pruner.shortlists[0].verdicts] == [None, 500]
