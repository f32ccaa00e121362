"""A note is given once, and only on a result that it concerns."""

import pytest
from internals import ORDERS_UNMEASURED

import l2sim

ATTENTION = l2sim.Attention(heads=2, length=256, causal=True)


@pytest.mark.parametrize(
    ("work", "schedule", "is_warned"),
    [
        (ATTENTION, None, False),
        (ATTENTION.replace(kernel="catlass"), None, False),
        (ATTENTION, "sections", True),
        (ATTENTION.replace(order="sections"), None, True),
        (ATTENTION.replace(kernel="catlass").replace(order="sections"), None, True),
    ],
)
def test_attention_warns_of_untested_orders_only_if_one_is_chosen(work, schedule, is_warned):
    assert (ORDERS_UNMEASURED in l2sim.simulate(work, schedule=schedule).notes) == is_warned


def test_tuning_attention_warns_even_if_the_order_is_kept():
    ranking = l2sim.tune(ATTENTION, workers=1)
    assert ranking.gain == 0
    assert ORDERS_UNMEASURED in ranking.notes


def test_a_sweep_over_orders_of_attention_warns():
    assert ORDERS_UNMEASURED in l2sim.sweep(ATTENTION, {"schedule": ["ranges", "sections"]}, workers=1).notes


def test_a_listing_of_attention_says_only_which_kernel_runs():
    (note,) = l2sim.order(ATTENTION, "910A").notes
    assert "cann-general" in note


def test_a_chip_without_measurements_is_called_so_once():
    notes = l2sim.simulate(ATTENTION, "910A").notes
    assert sum(note.startswith("No measurement") for note in notes) == 1


def test_merely_storing_c_on_the_vector_cores_needs_no_note():
    assert not l2sim.simulate(l2sim.Gemm(m=256, n=256, k=256), kernel="triton").notes


def test_one_note_names_all_the_operators_whose_weights_are_widened():
    gemm = l2sim.Gemm(m=128, n=256, k=256, dtype="w8a16")
    notes = l2sim.simulate(l2sim.Layers({"up": gemm, "down": gemm}), kernel="cann").notes
    (note,) = (note for note in notes if "widening B" in note)
    assert "up, down" in note
