"""Any kind of work can follow any other, with any start, and finds its input where the other wrote."""

from itertools import product

import pytest
from matplotlib.figure import Figure
from toy_kind import BLOCK_BYTES, Transpose

import l2sim
from l2sim import Attention, Chain, Compute, Gemm, InputError, Layers, Read, Sequence, StateUpdate, Write

CHIP = l2sim.load_soc("910B4", l2_size="24MiB", cores=4)
STARTS = ("cold", "warm", "rotating", "dirty", "cold-weights", "weights:3")
# Each of these reads an input of 128 KiB, and writes an output of 128 KiB.
HANDED_BYTES = 2**17
GEMM = Gemm(m=256, n=256, k=256)


def item(m, n):
    place = (2 * m + n) * BLOCK_BYTES
    yield Read(2**20 + place, BLOCK_BYTES, operand="x")
    yield Read(n * BLOCK_BYTES, BLOCK_BYTES, operand="weights")
    yield Compute(macs=2**20)
    yield Write(2**22 + place, BLOCK_BYTES, operand="y")


WORKS = {
    "gemm": GEMM,
    "attention": Attention(heads=4, length=128, kv_length=256),
    "tiled": l2sim.TiledKernel(2, 2, item),
    "streams": [
        [step for step in item(*divmod(core, 2)) if step != Compute(macs=2**20)] for core in range(4)
    ],
    "toy": Transpose(2, 2),
    "chain": Chain([GEMM, GEMM]),
    "layers": Layers({"up": GEMM, "down": GEMM}),
}


def fetched_bytes(result):
    return [operator.memory_read_bytes for operator in result.operators]


@pytest.mark.parametrize(("first", "second"), list(product(WORKS, repeat=2)))
def test_the_second_finds_exactly_its_input_in_l2(first, second):
    alone = [l2sim.simulate(Sequence([WORKS[name]]), CHIP) for name in (first, second)]
    both = l2sim.simulate(Sequence([WORKS[first], WORKS[second]]), CHIP)
    before, (head, *rest) = map(fetched_bytes, alone)
    assert fetched_bytes(both) == [*before, head - HANDED_BYTES, *rest]
    assert both.flops == sum(result.flops for result in alone)
    assert both.time_us == pytest.approx(sum(row.count * row.time_us for row in both.operators))


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("form", [Sequence, Layers])
def test_every_start_reads_what_it_says(form, start):
    works = [WORKS[name] for name in ("gemm", "tiled", "attention", "toy", "streams")]
    weights = [2**17, 2 * BLOCK_BYTES, 2 * 4 * 256 * 128 * 2, 2 * BLOCK_BYTES, 2 * BLOCK_BYTES]
    expected = [0] * 5 if start in ("warm", "weights:3") else weights
    # Layers find their first input where the layer before left it.
    if form is Sequence and start in ("cold", "rotating", "dirty"):
        expected[0] += HANDED_BYTES
    assert fetched_bytes(l2sim.simulate(form(works), CHIP, start=start)) == expected


@pytest.mark.parametrize("start", STARTS)
def test_the_two_event_engines_agree_on_a_mixed_sequence(start):
    state = StateUpdate(heads=4, key_heads=4, key_dim=64, value_dim=64, length=16)
    mixed, chip = Sequence([WORKS["streams"], GEMM, state, WORKS["tiled"]]), CHIP.replace(l2_size="768KiB")
    event, simpy = (l2sim.simulate(mixed, chip, engine=name, start=start) for name in ("event", "simpy"))
    assert (event.operators, event.operands) == (simpy.operators, simpy.operands)


def test_a_warm_model_keeps_its_weights_only_if_those_of_all_its_layers_fit():
    def warm(layers):
        return l2sim.simulate(Layers([("up", GEMM, layers), ("down", GEMM, layers)]), CHIP, start="warm")

    assert fetched_bytes(warm(8)) == [0, 0]
    assert fetched_bytes(warm(1000)) == [2**17, 2**17]


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("kernel", ["pto", "cann", l2sim.load_kernel("catlass", epilogue_passes=2)], ids=str)
def test_a_chain_is_the_sum_of_its_links_with_any_kernel(kernel, start):
    chain = Chain([Gemm(m=512, n=1024, k=256), Gemm(m=512, n=256, k=1024)])
    links = l2sim.simulate_chain(chain, CHIP, kernel=kernel, start=start)
    whole = l2sim.simulate(chain, CHIP, kernel=kernel, start=start)
    assert [row.time_us for row in whole.operators] == [link.time_us for link in links]
    assert links[1].operands["A"].memory_read_bytes == 0


def test_weights_that_cann_widens_are_fetched_once_in_a_chain_too():
    gemm = Gemm(m=64, n=1024, k=1024, dtype="w8a16")
    alone = l2sim.simulate(gemm, "910B2", kernel="cann")
    first, second = l2sim.simulate_chain([gemm, gemm], "910B2", kernel="cann")
    assert first.memory_read_bytes == alone.memory_read_bytes
    assert second.memory_read_bytes == alone.memory_read_bytes - 64 * 1024 * 2
    assert l2sim.plot(second, "occupancy", ax=Figure().add_subplot()).has_data()


def test_a_sequence_is_swept_retuned_saved_and_drawn(tmp_path):
    mixed = Sequence({"in": GEMM, "mix": WORKS["attention"], "turn": WORKS["toy"], "copy": WORKS["streams"]})
    vary = {"m": [128, 256], "kv_length": [512], "height": [4]}
    sweep = l2sim.sweep(mixed, vary, CHIP, retune=True, workers=1)
    changed = Sequence([GEMM, WORKS["attention"].replace(kv_length=512), Transpose(4, 2), WORKS["streams"]])
    result = l2sim.simulate(changed, CHIP)
    assert sweep.rows[1]["memory_read_bytes"] == result.memory_read_bytes
    sweep.save(tmp_path / "sweep.json")
    assert l2sim.repeat_sweep(tmp_path / "sweep.json", workers=1).rows == sweep.rows
    for picture in ("operators", "occupancy", "roofline", "reuse"):
        assert l2sim.plot(result, picture, ax=Figure().add_subplot()).has_data()
    l2sim.trace(result, tmp_path / "trace.json")
    assert "launch 4" in (tmp_path / "trace.json").read_text()


def test_operands_that_overlap_are_not_moved_apart_and_the_result_says_so():
    in_place = [[Write(0, HANDED_BYTES, operand="out"), Read(0, HANDED_BYTES, operand="back")]]
    result = l2sim.simulate(Sequence({"before": GEMM, "mine": in_place, "after": GEMM}), CHIP)
    assert fetched_bytes(result)[1:] == [0, 2 * HANDED_BYTES]
    assert sum("gets nothing from" in note for note in result.notes) == 2
    with pytest.raises(InputError, match="names no inputs to renew"):
        l2sim.simulate(in_place, CHIP, start="rotating")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Sequence([]), "0 operators"),
        (lambda: Sequence(GEMM), "a list of operators"),
        (lambda: Sequence([GEMM, "attention"]), "must be work"),
        (lambda: Sequence(iter(lambda: GEMM, None)), "too many operators"),
        (lambda: l2sim.simulate(Sequence([WORKS["toy"]]), CHIP, "row-major"), "no order that it could set"),
        (lambda: l2sim.simulate(Sequence([WORKS["attention"]]), CHIP, kernel="catlass"), "has no GEMM"),
        (lambda: l2sim.tune(Sequence([GEMM, GEMM]), CHIP), "sweep with retune=True"),
        (lambda: l2sim.tune_tiles(Sequence([GEMM, GEMM]), CHIP), "sweep with retune=True"),
    ],
)
def test_what_cannot_run_is_refused_with_its_cause(call, message):
    with pytest.raises(InputError, match=message):
        call()
