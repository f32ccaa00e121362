"""The timeline and its trace, against the engines' own accounts."""

import gzip
import json
from collections import Counter, defaultdict
from itertools import chain, pairwise

import pytest
from hypothesis import assume, given, settings
from support import ROUND_CHIP, small_cases

import l2sim
from l2sim.engines import reference
from l2sim.settings.units import MIB
from l2sim.studies.spans import spans_of
from l2sim.studies.timeline import EARLIER, Timeline

GEMM = l2sim.Gemm(m=512, n=1024, k=1024)
CHIP = ROUND_CHIP.replace(cores=3)


def simulated(case, **options):
    try:
        return l2sim.simulate(**case, **options)
    except l2sim.InputError:
        assume(False)


@settings(max_examples=40)
@given(small_cases())
def test_the_timeline_adds_up_to_the_result(case):
    result = simulated(case)
    timeline, line_bytes = Timeline(result), case["soc"].line_size_bytes
    assert timeline.edges_us[-1] + case["soc"].launch_us == pytest.approx(result.time_us)
    assert timeline.flow("fetched_lines").sum() * line_bytes == pytest.approx(result.memory_read_bytes)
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


@settings(max_examples=25)
@given(small_cases())
def test_derived_steps_end_when_the_reference_engines_do(case):
    ends = defaultdict(list)

    class Watched(reference.Core):
        def __setattr__(self, name, value):
            if name in ("mte1_ticks", "cube_ticks") and value and self.phase.computes["macs"].any():
                ends[self.index, name[:4]].append(self.env.now - (self.bubble() if name[0] == "c" else 0))
            super().__setattr__(name, value)

        def bubble(self):
            return self.chip.costs.computes["bubble_ticks"][0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reference, "Core", Watched)
        result = simulated(case | {"start": "cold"}, engine="simpy")
    derived = defaultdict(list)
    for span in chain(*spans_of(Timeline(result, logged=10**6).phases[0], case["soc"])):
        if span.name in ("mte_l1_l0b", "mad"):
            derived[span.core, span.pipe].append(span.end_tick)
    assert ends
    assert derived == ends


def test_occupancy_ends_with_each_operand_whole_if_all_fit():
    held = Timeline(l2sim.simulate(GEMM, CHIP, start="rotating")).occupancy()[1]
    assert {name: sizes[-1] / MIB for name, sizes in held.items()} == {"A": 1, "B": 2, "C": 1, EARLIER: 3}


def events_of(path, phase):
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
        l2sim.trace(l2sim.simulate_chain([GEMM])[0], tmp_path / "trace.json")
    assert not list(tmp_path.iterdir())
