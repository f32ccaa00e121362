"""Rows of a measurements file that name a captured kernel. None of this needs Triton."""

import json

import pytest

import l2sim

COPY = {
    "name": "copy",
    "grid": [4],
    "tensors": [{"name": "x", "size_bytes": 4096}],
    "shapes": [0] * 4,
    "bases": [[1024 * program] for program in range(4)],
    "steps": {"shape": [0], "unit": ["vector"]},
    "copies": {"step": [0], "tensor": [0], "kind": ["read"], "offset": [0], "row_bytes": [1024]},
}


@pytest.fixture
def times(tmp_path):
    """Return a function that writes a CSV beside the capture copy.json."""
    (tmp_path / "copy.json").write_text(json.dumps(COPY))

    def write(text):
        (tmp_path / "times.csv").write_text(text)
        return tmp_path / "times.csv"

    return write


def test_a_file_may_mix_captures_and_gemms(times):
    path = times("capture_file,m,n,k,start,time_us,left_out\ncopy.json,,,,warm,3,\n,64,64,64,cold,5,busy\n")
    found = l2sim.validate(path, "910B4")
    capture = l2sim.load_capture(path.with_name("copy.json"))
    assert found.rows[0].predicted_us == l2sim.simulate(capture, "910B4", start="warm").time_us
    assert (found.rows[1].gemm.m, found.rows[1].left_out, found.total.rows) == (64, "busy", 1)
    assert any("compiler" in note for note in found.notes)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("capture_file,time_us\nabsent.json,3\n", "line 2: cannot read .*absent.json"),
        ("capture_file,m,time_us\ncopy.json,64,3\n", "m is given, but capture_file says what ran"),
        ("capture_file,tile,time_us\ncopy.json,64x64x64,3\n", "tile is given"),
    ],
)
def test_a_bad_row_is_refused(times, text, words):
    with pytest.raises(l2sim.InputError, match=words):
        l2sim.validate(times(text))


def test_confirm_refuses_captures(times):
    with pytest.raises(l2sim.InputError, match="takes only GEMMs"):
        l2sim.confirm(times=times("capture_file,time_us\ncopy.json,3\n"))
