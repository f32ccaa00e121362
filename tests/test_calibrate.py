"""`calibrate` finds a board that is known, because the simulator itself made its measurements."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from internals import (
    Fit,
    Fitter,
    Measurement,
    Runner,
    board_quantities,
    bundled_measurements,
    folds_of,
    hold_undetermined,
    listed_boards,
    most_telling,
    open_assumptions,
    read_measurements,
    write_measurements,
    write_table,
)

import l2sim
from l2sim import Gemm

# A small chip, so that small problems overflow its L2.
PRESET = l2sim.load_soc("910B2", cores=4, l2_size="6MiB", memory_bandwidth="300GB/s")
SHAPES = [
    (128, 256, 256),
    (256, 512, 512),
    (2048, 1024, 1024),
    (1024, 1024, 2048),
    (16, 4096, 2048),
    (64, 8192, 1024),
]
NEAR_THE_CLIFF = [((1024, 4096, 2048), width) for width in (3, 5)] + [((2048, 4096, 2048), 5)]


def measured(path, board, cases, start="cold"):
    noise = np.random.default_rng(1).normal(1, 0.005, len(cases))
    rows = []
    for ((m, n, k), width), factor in zip(cases, noise, strict=True):
        time_us = l2sim.simulate(Gemm(m=m, n=n, k=k), board, f"n-group:width={width}", start=start).time_us
        rows.append({"m": m, "n": n, "k": k, "width": width, "time_us": time_us * factor})
    write_table(path, rows)
    return path


@pytest.mark.slow
def test_a_known_board_is_recovered_and_saved(tmp_path):
    board = PRESET.replace(clock="1650MHz", memory_bandwidth="130GB/s", launch_us=12)
    path = measured(tmp_path / "times.csv", board, [(shape, 2) for shape in SHAPES])
    found = l2sim.calibrate(path, PRESET)
    for key, fitted in found.values.items():
        assert fitted.determined
        assert fitted.value == pytest.approx(board.to_dict()[key], rel=0.04)
        assert abs(fitted.value - board.to_dict()[key]) < 2 * fitted.uncertainty
    assert found.after.total.mean_error < found.cross_validated.total.mean_error < 0.03
    assert found.before.total.mean_error > 0.15
    assert (found.start, found.objection, found.cross_validated.total.share_in_range) == ("cold", None, 1)
    assert [note.split(",")[0] for note in found.notes if "far from" in note] == [
        "The fitted memory_bandwidth"
    ]
    found.save(tmp_path / "board.toml")
    assert l2sim.load_soc(tmp_path / "board.toml") == found.soc
    assert l2sim.load_soc(tmp_path / "board.toml").origins["clock"].status == "fitted"
    assert l2sim.validate(path, tmp_path / "board.toml").total == found.after.total


def test_what_the_rows_cannot_determine_stays_as_it_was(tmp_path):
    cases = [((size, size, 1024), 2) for size in (1024, 1536, 2048)]
    path = measured(tmp_path / "times.csv", l2sim.load_soc(launch_us=15), cases)
    found = l2sim.calibrate(path, "910B2")
    bandwidth = found.values["memory_bandwidth"]
    assert (bandwidth.determined, bandwidth.value) == (False, bandwidth.preset)
    found.save(board := tmp_path / "board.toml")
    assert "memory_bandwidth" not in board.read_text()
    assert "launch_us" in board.read_text()
    assert l2sim.validate(path, board).total == found.after.total
    assert found.assumptions["other-memory"] == found.assumptions["safe-capacity"] == "undecided"
    assert {"other-memory", "safe-capacity"} <= open_assumptions(found.soc).keys()


def test_the_determined_values_are_fitted_again_with_the_others_held():
    gemm = Gemm(m=256, n=512, k=512)
    rows = [Measurement(work=gemm, time_us=l2sim.simulate(gemm, PRESET.replace(launch_us=9)).time_us)]
    # The prior is what counts, not the value on the row's chip.
    fitter = Fitter(rows, [PRESET.replace(clock="1GHz")], board_quantities(PRESET, [0], 0.1), Runner())
    spreads = np.array([quantity.spread for quantity in fitter.quantities])
    loose = Fit(fitter.priors * [0.8, 0.7, 1], spreads * [0.9, 0.9, 0.1], 0)
    held = hold_undetermined(fitter, [0], loose)
    assert list(held.values) == [*fitter.priors[:2], pytest.approx(9, abs=0.3)]
    assert list(held.deviations) == list(loose.deviations)


def test_rows_that_determine_nothing_leave_the_preset(tmp_path, cli):
    # One time cannot tell the clock from the launch cost, and the cube hides the memory.
    path, board = tmp_path / "times.csv", tmp_path / "board.toml"
    time_us = 1.03 * l2sim.simulate(Gemm(m=2048, n=3072, k=3072), "910B2").time_us
    path.write_text(f"m,n,k,time_us,soc\n2048,3072,3072,{time_us},910B2\n")
    text = " ".join(cli.text("calibrate", path, "--output", board).split())
    assert "determine nothing about the board: keep the preset" in text
    assert "Use it" not in text
    assert "fitted" not in board.read_text()
    found = cli.json("calibrate", path)
    assert found["after"] == found["before"]


@pytest.mark.parametrize(("capacity", "verdict"), [("safe", "supported"), ("full", "refuted")])
@pytest.mark.slow
def test_widths_near_the_cliff_decide_the_capacity(capacity, verdict, tmp_path):
    preset = PRESET.replace(memory_bandwidth="100GB/s", l2_size="7.5MiB")
    cases = [(shape, 1) for shape in SHAPES] + NEAR_THE_CLIFF
    found = l2sim.calibrate(measured(tmp_path / "t.csv", preset.replace(l2_capacity=capacity), cases), preset)
    assert found.assumptions["safe-capacity"] == verdict
    assert found.soc.l2_capacity == capacity
    assert "safe-capacity" not in found.soc.unsettled


def test_one_wrong_row_does_not_drag_the_fit(tmp_path):
    path = measured(tmp_path / "times.csv", PRESET, [(shape, 2) for shape in SHAPES])
    path.write_text(path.read_text() + "1536,1024,1024,2,9999\n")
    found = l2sim.calibrate(path, PRESET)
    assert found.soc.clock_hz == pytest.approx(PRESET.clock_hz, rel=0.04)
    assert found.objection is None


def test_a_poor_fit_decides_nothing(tmp_path):
    (path := tmp_path / "times.csv").write_text("m,n,k,time_us\n16,4096,2048,900\n32,4096,2048,90\n")
    found = l2sim.calibrate(path, "910B2")
    assert set(found.assumptions.values()) == {"undecided"}
    assert found.soc.unsettled == PRESET.unsettled
    assert any("poor" in note for note in found.notes)


def looped(path, start, shapes):
    """Write times from a 910B2 whose launch costs 4.96 us, without saying how they were taken."""
    return measured(path, l2sim.load_soc(launch_us=4.96), [(shape, 2) for shape in shapes], start)


@pytest.mark.parametrize("start", ["cold", "warm"])
@pytest.mark.slow
def test_the_start_is_found_from_the_times(start, tmp_path):
    found = l2sim.calibrate(path := looped(tmp_path / "times.csv", start, SHAPES), "910B2")
    assert (found.start, found.objection) == (start, None)
    assert found.soc.launch_us == pytest.approx(4.96, rel=0.1)
    assert found.after.total.mean_error < 0.02
    assert l2sim.validate(path, found.soc).total == found.after.total


def test_times_that_fit_two_starts_alike_get_a_question_and_no_board(tmp_path, cli):
    path, board = looped(tmp_path / "times.csv", "warm", [(1024, 1024, 1024)]), tmp_path / "board.toml"
    text = " ".join(cli.text("calibrate", path, "--output", board).split())
    assert "Add --start warm" in text
    assert "Use it" not in text
    assert l2sim.load_soc(board).launch_us == l2sim.load_soc().launch_us
    assert "Use it" in cli.text("calibrate --start warm", path, "--output", board)
    assert l2sim.load_soc(board).launch_us == pytest.approx(4.96, rel=0.1)


def test_a_loop_that_changes_its_weights_is_not_taken_for_a_fast_clock(tmp_path):
    shapes = [*SHAPES, (1024, 1024, 1024), (2048, 2048, 2048), (512, 1536, 2048)]
    found = l2sim.calibrate(looped(tmp_path / "times.csv", "cold-weights", shapes), "910B2")
    assert (found.start, found.objection) == ("cold-weights", None)
    assert found.soc.clock_hz == pytest.approx(1.8e9, rel=0.03)


def test_a_board_that_fits_badly_is_not_offered(tmp_path, cli):
    path, board = looped(tmp_path / "times.csv", "warm", SHAPES), tmp_path / "board.toml"
    found = cli.json("calibrate --start cold", path, "--output", board)
    assert "The fit is poor" in found["objection"]
    assert found["after"] == found["before"]
    assert "fitted" not in board.read_text()
    assert "The fit cannot be trusted" in " ".join(cli.text("calibrate --start cold", path).split())


def test_settings_change_the_chip_that_the_file_names(tmp_path, cli):
    (path := tmp_path / "times.csv").write_text("m,n,k,time_us,soc,start\n256,512,512,30,910B4,cold\n")
    cli.text("calibrate --set l2_size=48MiB", path, "--output", board := tmp_path / "board.toml")
    chip = l2sim.load_soc(board)
    assert (chip.name, chip.cores, chip.l2_size_bytes) == ("Ascend910B4 (calibrated)", 20, 48 * 2**20)


def test_the_sync_cost_is_fitted_on_request(tmp_path):
    # At one depth of a step, the cost of synchronising would look like a slower clock.
    board, rows = PRESET.replace(memory_bandwidth="2TB/s"), []
    for (m, n, k), depth in product(SHAPES, (32, 64)):
        kernel = l2sim.load_kernel(sync_cycles=400, l0_depth=depth)
        time_us = l2sim.simulate(Gemm(m=m, n=n, k=k), board, kernel=kernel).time_us
        rows.append({"m": m, "n": n, "k": k, "kernel.l0_depth": depth, "time_us": time_us})
    write_table(path := tmp_path / "times.csv", rows)
    found = l2sim.calibrate(path, board, start="cold", fit_sync=True)
    assert found.values["kernel.sync_cycles"].value == pytest.approx(400, rel=0.2)
    assert "--set kernel.sync_cycles=" in found.notes[-1]


def test_each_launch_of_a_kernel_with_separate_passes_costs_its_time():
    gemm, kernel = Gemm(m=128, n=256, k=256, bias=True), l2sim.load_kernel(separate="bias")
    rows = [Measurement(work=gemm, kernel=kernel), Measurement(work=gemm)]
    fitter = Fitter(rows, [PRESET] * 2, board_quantities(PRESET, range(2), 0.1), Runner())
    usual, doubled = (fitter.predict(fitter.priors * [1, 1, factor], range(2)) for factor in (1, 2))
    added_us = [slow.predicted_us - fast.predicted_us for fast, slow in zip(usual, doubled, strict=True)]
    assert added_us == pytest.approx([2 * PRESET.launch_us, PRESET.launch_us])


def test_the_command_writes_a_board_that_others_take(tmp_path, cli):
    path, board = tmp_path / "times.csv", tmp_path / "board.toml"
    path.write_text("m,n,k,time_us,soc\n256,512,512,30,910B4\n0,1,1,1,910B4\n")
    text = " ".join(cli.text("calibrate", path, "--output", board).split())
    assert "cannot be cross-validated" in text
    assert "line 3: m is '0'" in text
    assert 'extends = "Ascend910B4"' in board.read_text()
    assert cli.json("simulate -m 256 -n 512 -k 512 --soc", board)["time_us"] == pytest.approx(30, rel=0.03)


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ("1,1,1,5,910B2\n1,1,1,5,910B4", "", "several chips"),
        ("1,1,1,,910B2", "", "no row that can be fitted"),
        ("1,1,1,5,910B2", "--output board.txt", "must end in .toml"),
        ("1,1,1,5,910B2", "--output no/such/board.toml", "cannot write"),
    ],
)
def test_bad_input(rows, flags, message, tmp_path, cli):
    (path := tmp_path / "times.csv").write_text(f"m,n,k,time_us,soc\n{rows}\n")
    assert message in cli.error(f"calibrate {flags}", path)


def test_folds_hold_whole_shapes():
    measurements = [row for row in bundled_measurements() if row.shape and row.time_us]
    folds = folds_of(measurements)
    shapes = [{measurements[row].shape for row in fold} for fold in folds]
    assert sorted(row for fold in folds for row in fold) == list(range(len(measurements)))
    assert (len(folds), sum(map(len, shapes))) == (5, len(set().union(*shapes)))


@pytest.mark.slow
def test_telling_runs_rule_out_boards_but_not_the_true_one(tmp_path, cli):
    preset = l2sim.load_soc("910B2", l2_size="12MiB", unsettled=())
    name, board = max(listed_boards(preset).items(), key=lambda named: named[1].l2_contention)
    shapes = [Gemm(m=m, n=n, k=k) for m, n, k in [(128, 6144, 2048), (768, 4096, 1024), (1536, 1024, 2048)]]
    l2sim.confirm(shapes, soc=preset, runs=12, write_candidates=(path := tmp_path / "runs.csv"), workers=1)
    rows = read_measurements(path)
    assert len(rows) == 12
    assert {row.gemm for row in rows if row.labels.get("role") == "recipe"} == {row.gemm for row in rows}
    timed = [replace(row, time_us=l2sim.simulate(row.gemm, board, row.schedule).time_us) for row in rows]
    write_measurements(path, timed * 16, preset)  # a few small runs alone decide nothing
    counts = cli.json("calibrate --workers 1", path, "--output", tmp_path / "board.toml")["plausible"]
    narrowed = l2sim.load_soc(tmp_path / "board.toml")
    assert counts["before"] > counts["after"] == len(l2sim.tune(shapes[2], narrowed, workers=1).board_gains)
    assert name in listed_boards(narrowed)


def test_the_runs_chosen_are_those_on_which_boards_differ():
    # Run 0 is the recipe's. Run 1 parts the first board from the others, as 2 does; 3 parts those two.
    times_us = np.array([[1, 1, 1], [2, 1, 1], [1.9, 1, 1], [1, 1, 1.1], [5, 5, 5]])
    assert most_telling(times_us, [0] * 5, 3) == [0, 1, 3]
