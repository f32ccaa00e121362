"""Captures that need no Triton: saved files, their timing, and the parts that turn pointers into copies.

tests/devices/ has the tests of `from_triton` itself.
"""

import json
from copy import deepcopy

import numpy as np
import pytest
from internals import BlockType, case_for, footprint_of
from support import ROUND_CHIP, assert_logs_agree

import l2sim
from l2sim import InputError

KIB = 1024
# Loads take 8 cycles for each KiB, stores 16, and a pass of the two vector cores 2.
CHIP = ROUND_CHIP.replace(
    memory_bandwidth="1000TB/s", vector_pass_bytes_per_cycle=256, vector_step_cycles=0, vector_launch_us=0
)
# Each program reads 1 KiB, multiplies, and hands 2 KiB to the vector cores, which pass over it and
# store 1 KiB.
FUSED = {
    "grid": [3],
    "tensors": [{"name": "x", "size_bytes": 3 * KIB}, {"name": "y", "size_bytes": 3 * KIB}],
    "shapes": [0, -1, 0],
    "bases": [[0, 0], [0, 0], [2 * KIB, 2 * KIB]],
    "steps": {
        "shape": [0, 0],
        "unit": ["cube", "vector"],
        "m": [160, 0],
        "n": [160, 0],
        "k": [16, 0],
        "vector_bytes": [0, 10 * KIB],
    },
    "copies": {
        "step": [0, 1],
        "tensor": [0, 1],
        "kind": ["read", "write"],
        "offset": [0, 0],
        "row_bytes": [KIB, KIB],
    },
    "hand_overs": {"producer": [0], "consumer": [1], "offset": [0], "size_bytes": [2 * KIB]},
}


@pytest.fixture
def loaded(tmp_path):
    def load(data):
        (tmp_path / "kernel.json").write_text(json.dumps(data))
        return l2sim.load_capture(tmp_path / "kernel.json")

    return load


def test_a_hand_written_capture_takes_the_time_that_was_worked_out_by_hand(loaded):
    result = l2sim.simulate(capture := loaded(FUSED), CHIP)
    # The one core loads, and then twice multiplies and stores, since L0C holds one result. Last, its vector
    # cores load, work and store.
    assert result.cycles == 8 + 2 * (100 + 32) + 16 + 20 + 16
    assert (result.tiles, result.flops) == (2, 2 * 2 * 160 * 160 * 16)
    assert result.operands["(workspace)"].written_bytes == 4 * KIB
    assert capture.copies(2)[["tensor", "unit", "offset"]].to_numpy().tolist() == [
        ["x", "cube", 2048],
        ["y", "vector", 2048],
    ]
    assert capture.copies(1).empty


def test_a_direct_path_saves_the_trip_through_l2(loaded):
    usual, direct = (
        l2sim.simulate(loaded(FUSED), CHIP.replace(direct_vector_path=each)) for each in (False, True)
    )
    assert list(direct.operands) == ["x", "y"]
    assert direct.cycles < usual.cycles - 2 * (8 + 16) + 1


def test_a_kernel_with_no_dot_runs_one_program_on_each_vector_core(loaded):
    def cycles(programs):
        data = deepcopy(FUSED) | {
            "grid": [programs],
            "shapes": [0] * programs,
            "bases": [[0, 0]] * programs,
            "hand_overs": {},
        }
        data["steps"] = {"shape": [0], "unit": ["vector"], "vector_bytes": [1000 * KIB]}
        data["copies"]["step"] = [0, 0]
        return l2sim.simulate(loaded(data), CHIP.replace(cores=2)).cycles

    # One vector core needs 4,000 cycles for a program, and the chip has four of them.
    assert [round(cycles(programs) / 4000) for programs in (1, 3, 4, 5, 9)] == [1, 1, 1, 2, 3]


def test_a_persistent_programs_tiles_stay_on_one_core_and_short_programs_share_the_other(loaded):
    data = FUSED | {"programs": [0, 0, 0, 0, 1, 1, 2, 2], "shapes": [0] * 8, "bases": [[0, 0]] * 8}
    plan = case_for(loaded(data), CHIP.replace(cores=2)).plan
    assert plan.items.core.tolist() == [0, 1] * 4
    assert not plan.queued
    assert len(loaded(data).copies(0)) == 8
    with pytest.raises(InputError, match="every program in order"):
        loaded(data | {"programs": [0, 0, 0, 0, 2, 2, 2, 2]})


@pytest.mark.parametrize("seed", range(12))
def test_programs_may_use_different_pipes(loaded, seed):
    random = np.random.default_rng(seed)
    shape = np.sort([*range(4), *random.integers(0, 4, 4)])
    on_cube, copies = random.random(8) < 0.5, 7
    data = {
        "grid": [4, 5],
        "tensors": [{"name": "x", "size_bytes": 64 * KIB}],
        "shapes": [*range(4), *random.integers(-1, 4, 16).tolist()],
        "bases": (512 * random.integers(0, 64, (20, 1))).tolist(),
        "steps": {
            "shape": shape.tolist(),
            "unit": ["cube" if each else "vector" for each in on_cube],
            **{side: (64 * on_cube).tolist() for side in "mnk"},
            "vector_bytes": (4 * KIB * ~on_cube).tolist(),
        },
        "copies": {
            "step": random.integers(0, 8, copies).tolist(),
            "kind": random.choice(["read", "write", "atomic"], copies).tolist(),
            "tensor": [0] * copies,
            "offset": [0] * copies,
            "row_bytes": [KIB] * copies,
        },
    }
    capture, soc = loaded(data), CHIP.replace(cores=3)
    assert_logs_agree(case_for(capture, soc), "cold", "line")
    traffic = l2sim.simulate(capture, soc).operands["x"]
    assert traffic.read_bytes + traffic.written_bytes == KIB * sum(
        len(capture.copies(each)) for each in range(20)
    )


def test_every_call_takes_a_capture(loaded, tmp_path):
    capture = loaded(FUSED)
    result = l2sim.simulate(capture, start="warm")
    assert result.memory_read_bytes == 0
    for picture in ("waves", "cores", "occupancy", "roofline", "reuse"):
        assert l2sim.plot(result, picture).axes
    l2sim.trace(result, tmp_path / "trace.json")
    assert len(l2sim.sweep(capture, {"cores": [1, 2]}).rows) == 2
    both = l2sim.simulate(l2sim.Sequence({"gemm": l2sim.Gemm(m=64, n=64, k=64), "mine": capture}))
    assert [operator.name for operator in both.operators] == ["gemm", "mine"]
    capture.save(tmp_path / "again.json")
    assert l2sim.load_capture(tmp_path / "again.json") == capture
    with pytest.raises(InputError, match="saved without its kernel"):
        l2sim.tune(capture, vary={"BLOCK": [1]})
    with pytest.raises(InputError, match="no order"):
        l2sim.simulate(capture, schedule="row-major")


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("grid", [4], "must each have 4 entries"),
        ("grid", [2**20, 2], "1 to 1,048,576 programs"),
        ("shapes", [0, 1, 0], "shapes must be a list of whole numbers from -1 to 0"),
        ("shapes", [-1, -1, -1], "no program has shape 0"),
        ("bases", [[0, 0], [0], [0, 0]], "equally long lists"),
        ("bases", [[0, 0], [0, 0], [0, 3 * KIB]], "writes outside 'y'"),
        ("tensors", [{"name": "x", "size_bytes": 1}] * 2, "its own name"),
        ("steps.shape", [1, 1], "must begin at 0"),
        ("steps.unit", ["cube", "scalar"], "one of cube, vector"),
        ("steps.m", [160, 16], "entry 1 of steps"),
        ("copies.row_bytes", [1.5, 2], "copies.row_bytes must be"),
        ("copies.row_bytes", [KIB], "equally long"),
        ("copies.rows", [2, 1], "pitch_bytes must be at least"),
        ("copies.row_byte", [1, 1], "row_bytes"),
        ("copies.step", [0, 2], "from 0 to 1"),
        ("hand_overs.consumer", [0], "an earlier step"),
        ("hand_over", {}, "hand_overs"),
        ("constants", {"BLOCK": [1]}, "constants.BLOCK"),
        ("format", 99, "reads formats up to"),
    ],
)
def test_a_faulty_file_is_refused_with_its_key(loaded, path, value, message):
    data, (*table, key) = deepcopy(FUSED), path.split(".")
    (data[table[0]] if table else data)[key] = value
    with pytest.raises(InputError, match=f"kernel.json.*{message}"):
        loaded(data)


def test_a_kernel_that_cannot_fit_is_refused_and_one_that_may_not_is_noted(loaded):
    with pytest.raises(InputError, match="at least 1 MiB of L1"):
        l2sim.simulate(loaded(FUSED | {"buffers": {"l1_bytes": 2**20}}))
    notes = l2sim.simulate(loaded(FUSED | {"likely_buffers": {"ub_bytes": 2**20}})).notes
    assert any("may not compile" in note and "1 MiB of UB" in note for note in notes)


def test_a_masked_tile_is_one_rectangle():
    rows, columns = np.arange(128)[:, None], np.arange(64)[None, :]
    footprint = footprint_of(
        [rows * 8192, columns * 2], [rows < 100, columns >= 4], BlockType((128, 64), "f16")
    )
    assert footprint.rectangles.tolist() == [[0, 100, 120, 8192]]
    assert (footprint.lowest, footprint.extents) == (8, (100, 60))


def test_rectangles_cover_each_byte_of_any_block_once():
    random = np.random.default_rng(0)
    for _ in range(400):
        shape = tuple(random.integers(2, 6, random.integers(1, 4)).tolist())

        def term(shape=shape):
            varies = (random.random(len(shape)) < 0.2) | (
                np.arange(len(shape)) == random.integers(len(shape))
            )
            sizes = np.where(varies, shape, 1)
            steps = (
                np.arange(np.prod(sizes)) if random.random() < 0.7 else random.integers(0, 9, np.prod(sizes))
            )
            return steps.reshape(sizes)

        offsets = [4 * term() * random.choice([1, 1, 2, -1, 7, 40]) for _ in range(random.integers(0, 4))]
        masks = [term() < random.integers(0, 6) for _ in range(random.integers(0, 3))]
        kept = np.all([np.broadcast_to(mask, shape) for mask in [*masks, True]], axis=0)
        expected = np.unique(np.broadcast_to(sum(offsets), shape)[kept][:, None] + np.arange(4))
        footprint = footprint_of(offsets, masks, BlockType(shape, "f32"))
        covered = [
            footprint.lowest + offset + row * pitch + byte
            for offset, rows, row_bytes, pitch in footprint.rectangles.tolist()
            for row in range(rows)
            for byte in range(row_bytes)
        ]
        assert sorted(covered) == expected.tolist()
