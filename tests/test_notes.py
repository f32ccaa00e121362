"""Notes keep their values as data, so that they can be stored, found and folded without parsing them."""

import json
import pickle

import pytest
from internals import Note, folded, note_as_data, note_from_data

import l2sim
from l2sim import Gemm

FAST = {"engine": "analytic", "workers": 1}


def refusal(*faults):
    return Note("would-not-build", "It would not build: {faults}.", faults=list(faults))


def odd(m):
    return Note("odd", "M = {m:,} is odd", m=m)


def strip(size_bytes):
    return Note("strip", "A strip is {size:bytes}.", size=size_bytes)


def through_json(note):
    return note_from_data(json.loads(json.dumps(note_as_data(note))))


@pytest.mark.parametrize("restored", [through_json, lambda note: pickle.loads(pickle.dumps(note))])
def test_a_stored_note_keeps_its_code_and_values(restored):
    again = restored(refusal("it takes fp16", odd(2001)))
    assert (again, again.code) == ("It would not build: it takes fp16; M = 2,001 is odd.", "would-not-build")
    assert again.values["faults"][1].values == {"m": 2001}


def test_notes_that_differ_only_in_their_numbers_become_one():
    notes = {
        "a": [
            refusal("it takes fp16", odd(16)),
            Note("panels", "Only {panels} panel, at {rate} GB/s.", panels=1, rate=1.5),
            "On a 910B2.",
        ],
        "b": [
            refusal("it takes fp16", odd(2000)),
            Note("panels", "Only {panels} panels, at {rate} GB/s.", panels=12, rate=1.5),
        ],
        "c": [refusal("it takes fp16"), "On a 910B4."],
    }
    assert folded(list(notes.items())) == [
        "It would not build: it takes fp16; M = 16 to 2,000 is odd (a, b).",
        "a, b: Only 1 to 12 panels, at 1.5 GB/s.",
        "a: On a 910B2.",
        "c: On a 910B4.",
    ]


@pytest.mark.parametrize(
    ("sizes_bytes", "span"),
    [
        ((16 << 20, 8 << 20), "8 to 16 MiB"),
        ((512 << 10, 16 << 20), "512 KiB to 16 MiB"),
        ((8 << 20, (8 << 20) + 1), "8 MiB"),
    ],
)
def test_a_span_of_sizes_keeps_its_units(sizes_bytes, span):
    assert folded([(str(size), [strip(size)]) for size in sizes_bytes]) == [f"A strip is {span}."]


def test_only_the_first_three_shapes_are_named():
    notes = [(shape, [odd(1)]) for shape in "abcde"]
    assert folded([*notes, ("f", [])]) == ["a, b, c and 2 more: M = 1 is odd"]


def test_a_users_text_is_neither_a_template_nor_a_number():
    chips = [l2sim.load_soc("910A", name=f"{{chip}} {number}", vectors_per_core=2) for number in (1, 2)]
    notes = l2sim.tune_shapes({"{up}": Gemm(m=128, n=256, k=512)}, chips, kernel="cann", **FAST).notes
    for chip in chips:
        assert f"{{up}} on {chip.name}: No measurement backs the timing constants of {chip.name}" in "".join(
            notes
        )
        (doubt,) = (
            note
            for note in l2sim.simulate(Gemm(m=128, n=256, k=512), chip, kernel="cann").notes
            if "known only" in note
        )
        assert doubt.endswith(f"On {chip.name} it may tile differently.")


@pytest.mark.parametrize("kernel", ["pto", "huawei-csl", "catlass", "triton", "tilelang", "cann"])
@pytest.mark.parametrize(
    "gemm",
    [
        Gemm(m=100, n=300, k=70000, dtype="w8a16"),
        Gemm(group_rows=[100, 30], n=300, k=1000, dtype="int8", out_dtype="bf16", b_layout="nz"),
    ],
    ids=["long", "grouped"],
)
def test_the_notes_of_a_result_are_json_data(kernel, gemm):
    notes = list(l2sim.simulate(gemm, kernel=kernel, engine="analytic").notes)
    assert any(isinstance(note, Note) for note in notes)
    assert note_as_data(through_json(notes)) == note_as_data(notes)


def test_a_resumed_search_folds_its_notes_in_the_same_way(tmp_path):
    """It uses the event engine, because a checkpoint does not keep the analytic engine's runs."""
    shapes = {"up": Gemm(m=16, n=256, k=66048), "down": Gemm(m=100, n=256, k=67072)}
    first, resumed = (l2sim.tune_shapes(shapes, checkpoint=tmp_path / "saved", workers=1) for _ in range(2))
    assert resumed.notes == first.notes
    assert "pto-isa's kernel would not build: M = 16 to 100 must be divisible by 128." in resumed.notes
    assert any("(A: 66,048 to 67,072, B: 66,048 to 67,072)" in note for note in resumed.notes)


def test_a_step_leaves_out_what_cann_chose_for_each_operator():
    operators = {"up": Gemm(m=16, n=256, k=256), "attention": l2sim.Attention(heads=2, length=64)}
    for work in operators.values():
        assert any("CANN is expected to run" in note for note in l2sim.simulate(work, kernel="cann").notes)
    step = l2sim.simulate(l2sim.Layers(operators), kernel="cann")
    assert not any("CANN is expected to run" in note for note in step.notes)


def test_the_comparison_with_torch_says_where_canns_rules_are_in_doubt(cli):
    command = "tune -m 256 -n 512 -k 512 --engine analytic"
    assert "known only" not in cli.text(command)
    assert "rules are known only for A2" in " ".join(cli.text(f"{command} --set family=none").split())
