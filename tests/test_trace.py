"""The timeline and its trace, against the engines' own accounts."""

import gzip
import json
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import chain, pairwise

import pytest
from hypothesis import given, settings
from internals import EARLIER, MIB, timeline_of, whole_chain
from support import ROUND_CHIP, simulated, small_cases

import l2sim
from l2sim import Read, Write

GEMM = l2sim.Gemm(m=512, n=1024, k=1024)
CHIP = ROUND_CHIP.replace(cores=3)


@pytest.mark.slow
@settings(max_examples=settings().max_examples * 2 // 3)
@given(small_cases() | small_cases(general=True))
def test_the_timeline_adds_up_to_the_result(case):
    result = simulated(case)
    # Vector work that is timed in closed form makes no transfers, so the timeline lacks it.
    operands = {name: traffic for name, traffic in result.operands.items() if name != "vector"}
    result = replace(result, operands=operands)
    (timeline, _), sector_bytes = timeline_of(result), case["soc"].sector_bytes
    assert timeline.edges_us[-1] == pytest.approx(1e6 * result.cycles / case["soc"].clock_hz)
    assert timeline.flow("fetched_sectors").sum() * sector_bytes == pytest.approx(result.memory_read_bytes)
    assert timeline.flow("load_bytes").sum() == pytest.approx(
        sum(t.read_bytes for t in result.operands.values())
    )
    misses = Counter()
    for item in chain.from_iterable(run.items for run in timeline.phases):
        misses[item["core"]] += item["misses"]
    assert misses == Counter({core.core: core.read_misses for core in result.cores})
    assert all(
        sum(sample) <= timeline.usable_bytes for sample in zip(*timeline.occupancy()[1].values(), strict=True)
    )


def held_mib(result, sample=-1):
    """Return how much of each operand L2 holds at one sample of the run, by default the last."""
    return {name: sizes[sample] / MIB for name, sizes in timeline_of(result)[0].occupancy()[1].items()}


def test_occupancy_ends_with_each_operand_whole_if_all_fit():
    assert held_mib(l2sim.simulate(GEMM, CHIP, start="rotating")) == {"A": 1, "B": 2, "C": 1, EARLIER: 3}


def test_a_link_finds_its_input_in_l2_and_a_whole_chain_names_each_launch():
    links = l2sim.simulate_chain([GEMM, GEMM.replace(n=512)], CHIP)
    assert held_mib(links[1], 0)["A"] == 1
    assert held_mib(links[1]) == {"A": 1, "B": 1, "C": 0.5, EARLIER: 3}
    first = {"A of launch 1": 1, "B of launch 1": 2, "C of launch 1": 1}
    assert held_mib(whole_chain(links)) == first | {"B of launch 2": 1, "C of launch 2": 0.5}


def test_interleaved_streams_are_told_apart():
    streams = [[Read(0, 512, 2048, 2048, "even")], [Write(512, 1024, 2048, 2048, "odd")]]
    assert held_mib(l2sim.replay(streams, CHIP)) == {"even": 1, "odd": 2}


def test_a_pass_adds_its_own_output_to_c():
    kernel = l2sim.load_kernel(separate="quantisation", offsets=(512, 512, 1024))
    held = held_mib(l2sim.simulate(GEMM.replace(out_dtype="int8"), CHIP, kernel=kernel))
    assert held == {"A": 1, "B": 2, "C": 2 + 0.5, "quant_scale": 1024 * 8 / MIB}


def events_of(path, phase):
    """Return a trace's events of one kind: "M" for names, "X" for slices, "C" for counters, "i" for marks."""
    text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_text()
    return [event for event in json.loads(text)["traceEvents"] if event["ph"] == phase]


def test_a_trace_has_each_pipe_of_each_core_under_ptos_names(cli, tmp_path):
    path = tmp_path / "trace.json.gz"
    result = cli.json("simulate -m 512 -n 1024 -k 1024 --set cores=3 --b-layout nz --trace", path)
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events_of(path, "M") if "name" in e["args"]}
    tracks = defaultdict(list)
    for event in events_of(path, "X"):
        tracks[names[event["pid"], None], names[event["pid"], event["tid"]]].append(event)
    for core in result["cores"]:
        for pipe in ("MTE2", "MTE1", "cube", "Fixpipe"):
            slices = tracks[f"core {core['core']}", pipe]
            assert sum(e["dur"] for e in slices) == pytest.approx(core[f"{pipe.lower()}_us"], rel=0.01)
            assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-9 for a, b in pairwise(slices))
    # 16 tiles of 4 panels of 4 steps. A is cut into fractals on its way, and B already is.
    assert Counter(e["name"] for e in events_of(path, "X") if not e["name"].startswith("tile")) == {
        "mte_gm_l1_fractal": 64,
        "mte_gm_l1_burst": 64,
        "mte_l0c_gm": 16,
        "mte_l1_l0a": 256,
        "mte_l1_l0b": 256,
        "mad": 256,
    }
    rates = [e for e in events_of(path, "C") if e["name"] == "memory read"]
    read_bytes = sum(a["args"]["GB/s"] * 1e3 * (b["ts"] - a["ts"]) for a, b in pairwise(rates))
    assert read_bytes == pytest.approx(result["memory_read_bytes"], rel=0.01)
    assert not events_of(path, "i")


def with_kernel(gemm=GEMM, **settings):
    return l2sim.simulate(gemm, CHIP, kernel=l2sim.load_kernel(**settings))


STREAMS = [[Read(0, MIB, operand="in"), Write(MIB, MIB, operand="out")], [], [Read(0, 2 * MIB, operand="in")]]
# Each kind of run has a function that makes it, its number of slices of tiles, and its marks.
RUNS = {
    "streams": (lambda: l2sim.replay(STREAMS, CHIP), 0, []),
    "link": (lambda: l2sim.simulate_chain([GEMM, GEMM.replace(n=512)], CHIP, start="warm")[1], 8, []),
    "chain": (lambda: l2sim.simulate_chain([GEMM, GEMM.replace(n=512)], CHIP), 16 + 8, ["launch 2"]),
    "split-K": (lambda: with_kernel(split_k=2), 32, ["barrier"]),
    "passes": (
        lambda: with_kernel(GEMM.replace(bias=True), separate="partial-sums,bias"),
        64,
        ["barrier"] * 2,
    ),
    "epilogue": (lambda: with_kernel(epilogue_passes=4), 16, []),
    "attention": (lambda: l2sim.simulate(l2sim.Attention(heads=9, length=300), CHIP), 9, []),
    "copies": (lambda: with_kernel(row_copies="a", offsets=(32, 0, 64)), 16, []),
}


@pytest.mark.parametrize("kind", RUNS)
def test_any_run_is_traced_with_the_busy_times_and_traffic_of_its_results(tmp_path, kind):
    (make, tiles, marks), path = RUNS[kind], tmp_path / "trace.json"
    l2sim.trace(made := make(), path)
    results = made if isinstance(made, list) else [made]
    tracks = {e["tid"]: e["args"]["name"] for e in events_of(path, "M") if e["name"] == "thread_name"}
    slices = sorted(events_of(path, "X"), key=lambda e: (e["tid"], e["ts"]))
    assert all(a["tid"] != b["tid"] or a["ts"] + a["dur"] <= b["ts"] + 1e-9 for a, b in pairwise(slices))
    vector_pipes = {"vector MTE2": "vector_load", "vector": "vector", "vector MTE3": "vector_store"}
    for pipe in ("MTE2", "MTE1", "cube", "Fixpipe", *vector_pipes):
        name = vector_pipes.get(pipe, pipe.lower())
        busy_us = sum(getattr(core, f"{name}_us") for result in results for core in result.cores)
        assert sum(e["dur"] for e in slices if tracks[e["tid"]] == pipe) == pytest.approx(busy_us, rel=0.01)
    assert max(e["ts"] + e["dur"] for e in slices) == pytest.approx(
        sum(r.cycles for r in results) / CHIP.clock_hz * 1e6, abs=0.001
    )
    assert sum(tracks[e["tid"]] == "tiles" for e in slices) == tiles
    assert [e["name"] for e in events_of(path, "i")] == marks
    rates = [e for e in events_of(path, "C") if e["name"] == "memory read"]
    read_bytes = sum(a["args"]["GB/s"] * 1e3 * (b["ts"] - a["ts"]) for a, b in pairwise(rates))
    assert read_bytes == pytest.approx(sum(result.memory_read_bytes for result in results), rel=0.01)
    assert all("plan" not in vars(link) for r in results for link in getattr(r._case, "links", [r._case]))


@pytest.mark.parametrize("most", [1, 100])
def test_slices_are_bounded_and_counters_go_on(tmp_path, most):
    result, path = l2sim.simulate(GEMM, CHIP), tmp_path / "trace.json"
    l2sim.trace(result, path, max_slices=most)
    assert len(events_of(path, "X")) == most
    assert len(events_of(path, "i")) == 1
    assert max(event["ts"] for event in events_of(path, "C")) == pytest.approx(result.time_us, abs=0.001)


def test_bad_traces_are_refused(cli, tmp_path):
    assert "cannot write" in cli.error("simulate -m 1 -n 1 -k 1 --trace", tmp_path / "no" / "trace.json")
    assert "max_slices" in cli.error(
        "simulate -m 1 -n 1 -k 1 --max-slices 0 --trace", tmp_path / "trace.json"
    )
    with pytest.raises(l2sim.InputError, match="must come from"):
        l2sim.trace(GEMM, tmp_path / "trace.json")
    links = l2sim.simulate_chain([GEMM, GEMM], CHIP)
    for wrong in ([], links[:1], links[::-1], [l2sim.simulate(GEMM, CHIP)]):
        with pytest.raises(l2sim.InputError, match="all that one `simulate_chain` returned"):
            l2sim.trace(wrong, tmp_path / "trace.json")
    assert not list(tmp_path.iterdir())
