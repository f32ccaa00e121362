"""A result says each thing once, however many rows, candidates or fixes it holds for."""

import l2sim
from l2sim import Gemm

PROFILE = """\
Op Name,OP Type,Task Duration(us),Input Shapes,Input Data Types,Output Shapes,Output Data Types
MatMulV3,MatMulV3,9.0,"16,512;1024,512",DT_BF16;DT_BF16,"16,1024",DT_BF16
"""


def notes_with(words, result):
    return [note for note in result.notes if words in note]


def test_tune_gives_every_reason_for_not_building_in_one_note():
    ranking = l2sim.tune(Gemm(m=100, n=512, k=512), "950PR_9599", engine="analytic")
    (note,) = notes_with("would not build", ranking)
    assert "A2 and A3" in note
    assert "M = 100" in note


def test_tune_blames_idle_cores_only_if_some_are_idle():
    full, short = (l2sim.tune(Gemm(m=128, n=256 * tiles, k=1024), engine="analytic") for tiles in (24, 23))
    assert not notes_with("idle cores", full)
    assert notes_with("idle cores", short)


def test_advise_does_not_repeat_a_findings_warning_in_a_note():
    advice = l2sim.advise(Gemm(m=128, n=512, k=16384), engine="analytic", workers=1)
    assert any("it has no split-K" in finding.message for finding in advice.findings)
    assert not notes_with("it has no split-K", advice)


def test_confirm_folds_the_notes_of_its_shapes(tmp_path):
    shapes = [Gemm(m=rows, n=256, k=512) for rows in (100, 200)]
    result = l2sim.confirm(shapes, write_candidates=tmp_path / "runs.csv", schedules="row-major", workers=1)
    assert len(notes_with("would not build", result)) == len(notes_with("no ranking to test", result)) == 1


def test_calibrate_gives_one_note_for_rows_that_have_no_time(tmp_path):
    path = tmp_path / "times.csv"
    path.write_text("m,n,k,start,time_us\n128,256,512,cold,8\n256,256,512,cold,\n384,256,512,cold,\n")
    (note,) = notes_with("Not fitted", l2sim.calibrate(path, "910B2", workers=1))
    assert note == "Not fitted, line 3: its time is empty. The same holds for 1 more of the rows."


def test_a_profile_says_that_cann_ignores_a_schedule_only_if_one_is_given(tmp_path):
    path = tmp_path / "op_summary.csv"
    path.write_text(PROFILE)
    plain, ordered = (l2sim.compare_profile(path, "910B2", order, workers=1) for order in (None, "row-major"))
    assert not notes_with("do not apply", plain)
    assert notes_with("do not apply", ordered)


def test_a_bare_width_or_tile_is_explained_only_for_a_kernel_that_is_unlike_pto_isas(tmp_path):
    def notes(columns, cells, kernel):
        (path := tmp_path / "times.csv").write_text(f"m,n,k,time_us,{columns}\n512,1024,512,20,{cells}\n")
        return notes_with(". If your ", l2sim.validate(path, kernel=kernel))

    assert len(notes("width", "3", "catlass")) == 1
    assert notes("width", "3", "pto") == notes("width,schedule", "3,m-group", "catlass") == []
    assert len(notes("tile", "128x256x256", "catlass")) == 1
    assert (
        notes("tile,b_layout", "128x256x256,kn", "catlass")
        == notes("tile,trans_b", "128x256x256,N", "catlass")
        == []
    )
