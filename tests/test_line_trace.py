"""Line traces in two other simulators; reuse distances; and traces that users bring."""

import csv
import tracemalloc
from collections import Counter
from unittest import mock

import cachesim
import internals
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROUND_CHIP, counts_of, lines_of, logged, simulated, small_cases

import l2sim
from l2sim import Gemm, Read, Write

GEMM = Gemm(m=512, n=1280, k=1024)
CHIP = l2sim.load_soc(cores=3, l2_sets=64, l2_ways=24, l2_index="modulo")
ON_THE_CHIP = "simulate --set cores=3 --set l2_sets=64 --set l2_ways=24 --set l2_index=modulo"
ATTENTION = l2sim.Attention(heads=2, length=512, head_dim=128)


def accesses_of(result):
    return np.concatenate(list(l2sim.line_trace(result).chunks()))


@settings(settings.get_profile("brief"))
@given(small_cases())
def test_the_trace_is_the_engines_log_line_by_line(case):
    accesses, line_bytes = accesses_of(simulated(case)), case["soc"].line_size_bytes
    expected = [
        (entry["core"], entry["operand"], line * line_bytes)
        for entry in logged(**case)[0]
        if not entry["bypass"]
        for line in lines_of(
            *(entry[key] for key in ("address", "rows", "row_bytes", "pitch_bytes")), line_bytes
        )
    ]
    assert accesses[["core", "operand", "address"]].tolist() == expected
    assert np.all(np.diff(accesses["tick"]) >= 0)


@pytest.mark.parametrize("work", [GEMM, ATTENTION], ids=["gemm", "attention"])
@pytest.mark.parametrize(("policy", "start"), [("lru", "cold"), ("lru", "warm"), ("fifo", "cold")])
def test_pycachesim_gives_our_counts_from_the_csv(tmp_path, work, policy, start):
    result = l2sim.simulate(work, CHIP.replace(l2_replacement=policy), start=start)
    l2sim.line_trace(result).save(tmp_path / "trace.csv")
    memory, cache = cachesim.MainMemory(), cachesim.Cache("L2", 64, 24, 512, policy.upper())
    memory.load_to(cache)
    memory.store_from(cache)
    simulator, counted = cachesim.CacheSimulator(cache, memory), Counter()
    with open(tmp_path / "trace.csv") as file:
        for row in csv.DictReader(file):
            misses = cache.MISS_count
            simulator.load(int(row["address"]))  # its stores do not refresh a line, and ours do
            if row["kind"] == "read" and int(row["tick"]) >= 0:
                counted[row["operand"], cache.MISS_count > misses] += 1
    assert {name: (counted[name, False], counted[name, True]) for name in result.operands} == {
        name: (own.read_hits, own.read_misses) for name, own in result.operands.items()
    }


@pytest.mark.parametrize(("policy", "theirs"), [("lru", "LRU"), ("fifo", "FIFO"), ("belady", "Belady")])
def test_libcachesim_gives_our_counts_from_the_binary_file(tmp_path, monkeypatch, policy, theirs):
    libcachesim = pytest.importorskip("libcachesim", reason="it has no wheel for every Python")
    monkeypatch.setattr(internals.line_trace, "CHUNK", 1000)  # so that next uses cross chunks
    result = l2sim.simulate(GEMM, CHIP.replace(l2_sets=1, l2_ways=1024, l2_replacement=policy))
    l2sim.line_trace(result).save(path := tmp_path / "trace.bin")
    reader = libcachesim.TraceReader(str(path), libcachesim.TraceType.ORACLE_GENERAL_TRACE)
    missed_share, _ = getattr(libcachesim, theirs)(1024 * 512, hashpower=12).process_trace(reader)
    hits, misses = counts_of(result)
    assert reader.get_num_of_req() == hits + misses
    assert round(missed_share * (hits + misses)) == misses


def test_a_hashed_chips_accesses_name_their_sets():
    result = l2sim.simulate(GEMM, CHIP.replace(l2_index="hashed"))
    sets, hits = [[] for _ in range(64)], 0
    for kind, address, index in accesses_of(result)[["kind", "address", "set"]].tolist():
        hits += address in sets[index] and not kind
        sets[index] = [*(other for other in sets[index] if other != address), address][-24:]
    assert hits == sum(own.read_hits for own in result.operands.values())


def test_memory_does_not_grow_with_the_trace(tmp_path):
    def peak_bytes(passes):
        trace = l2sim.line_trace(l2sim.replay([[Read(0, 2**27)] * passes], CHIP))
        tracemalloc.start()
        trace.save(tmp_path / "trace.bin")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (tmp_path / "trace.bin").stat().st_size == 24 * 2**18 * passes
        return peak

    assert peak_bytes(3) > 0.9 * peak_bytes(12)


def test_a_chain_and_a_frame():
    frame = l2sim.line_trace(links := l2sim.simulate_chain([GEMM, GEMM.replace(k=1280)], CHIP)).to_frame()
    assert len(frame) == sum(sum(counts_of(link)) for link in links)
    assert set(frame[frame.kind == "write"].operand) == {"C"}


def test_reuse_distances_by_hand():
    a, b, c = (Read(512 * line, 512, operand="x") for line in range(3))
    stream = [a, a, b, Write(1024, 512, operand="y"), a, c]
    found = l2sim.line_trace(l2sim.replay([stream], CHIP)).reuse_distances()
    reuses = {size // 512: n for size, n in zip(found.sizes_bytes, found.counts["x"], strict=True) if n}
    assert (reuses, found.first_touches) == ({1: 1, 2: 1, 3: 1}, {"x": 2, "y": 1})
    assert found.to_frame()["counts.x"].sum() == 5


@pytest.mark.parametrize("start", ["cold", "warm"])
def test_reuse_distances_give_the_hits_of_a_fully_associative_l2(monkeypatch, start):
    for module in ("engines.served", "running.traces.reuse"):  # so that the clock is renumbered many times
        monkeypatch.setattr(f"l2sim.{module}.CHUNK", 500)
    result = l2sim.simulate(GEMM.replace(m=1536), CHIP.replace(l2_sets=1, l2_ways=1000), start=start)
    found = l2sim.line_trace(result).reuse_distances()
    within = np.array(found.sizes_bytes) <= found.l2_size_bytes
    for name in "AB":
        own, counts = result.operands[name], np.array(found.counts[name])
        assert counts[within].sum() == own.read_hits
        assert counts[~within].sum() + found.first_touches[name] == own.read_misses
    assert result.l2_read_hit_rate > 0


def test_an_exported_trace_reads_back_to_the_same_counts(cli, tmp_path):
    written = cli.json(f"{ON_THE_CHIP} -m 512 -n 1280 -k 1024 --line-trace", tmp_path / "trace.csv")
    assert (tmp_path / "trace.csv").read_text().startswith("tick,core,operand,kind,address\n")
    same = {"merged_reads": 0, "distinct_bytes": None}  # one core has no other to wait for
    expected = {name: counts | same for name, counts in written["operands"].items()}
    assert cli.json(f"{ON_THE_CHIP} --replay", tmp_path / "trace.csv")["operands"] == expected
    assert "Read the counts" in cli.text(f"{ON_THE_CHIP} --replay", tmp_path / "trace.csv")


@given(st.lists(st.tuples(st.integers(0, 40), st.booleans()), min_size=1), st.sampled_from([0, 0x7FFE << 32]))
def test_a_listed_trace_counts_as_its_single_accesses_do(tmp_path_factory, accesses, base):
    path, chip = tmp_path_factory.getbasetemp() / "trace.txt", ROUND_CHIP.replace(l2_sets=4, l2_ways=2)
    path.write_text("".join(f"{'RW'[writes]} {base + 200 * at:#x}\n" for at, writes in accesses))
    single = [(Write if writes else Read)(200 * at // 512 * 512, 512) for at, writes in accesses]
    assert l2sim.replay(l2sim.load_trace(path, chip), chip).operands == l2sim.replay([single], chip).operands


@pytest.mark.parametrize(
    "text",
    ["0\n1024 w\n0\n", "# mine\r\nr 0x0\r\nW,0X400\r\n\r\nload 0", "\ufeffAddr;RW\n0;R\n1024;W\n0;R\n"],
)
def test_the_forms_of_a_trace_agree(tmp_path, text):
    (tmp_path / "trace").write_text(text, newline="")
    assert l2sim.load_trace(tmp_path / "trace") == [
        [kind(address, 512, 1, 512) for kind, address in ((Read, 0), (Write, 1024), (Read, 0))]
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no accesses|empty"),
        ("0\n00400\n", "line 2: address is '00400'"),
        ("7ffe10\n", "hexadecimal after 0x"),
        ("address\n1.4E+14\n", "line 2: address"),
        ("address,is_write\n0,1\n", "no column kind"),
        ("0 512\n", "one address"),
        ("512 x\n", "kind is"),
        ("-512\n", "address is '-512'"),
    ],
)
def test_a_doubtful_trace_is_refused(tmp_path, text, cause):
    (tmp_path / "trace.csv").write_text(text)
    with pytest.raises(l2sim.InputError, match=cause):
        l2sim.load_trace(tmp_path / "trace.csv")


def test_what_cannot_be_done_is_refused_and_writes_nothing(cli, tmp_path):
    assert ".csv" in cli.error("simulate -m 64 -n 64 -k 64 --line-trace", tmp_path / "trace.txt")
    huge = "simulate -m 65536 -n 131072 -k 65536 --engine analytic --line-trace"
    assert "at most" in cli.error(huge, tmp_path / "trace.csv")
    assert not list(tmp_path.iterdir())
    (path := tmp_path / "mine.csv").write_text("0\n")
    assert "leave out" in cli.error("simulate -m 64 -n 64 -k 64 --replay", path)
    assert "mine.csv" in cli.error("simulate --replay", path, "--line-trace", path)
    assert path.read_text() == "0\n"


def test_a_replay_can_start_warm(cli, tmp_path):
    (path := tmp_path / "mine.txt").write_text("0\n4096\n")
    read = [
        cli.json(f"simulate --start {start} --replay", path)["memory_read_bytes"]
        for start in ("cold", "warm")
    ]
    assert read == [1024, 0]


def test_too_long_a_trace_is_refused_before_anything_is_simulated(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(l2sim, "simulate", lambda *_, **__: pytest.fail("the work was simulated first"))
    huge = "simulate -m 32768 -n 65536 -k 65536 --line-trace"
    assert "a line trace takes at most" in cli.error(huge, tmp_path / "trace.bin")
    wide = "simulate -m 16 -n 1048576 -k 65536 --line-trace"
    assert "the tensors span" in cli.error(wide, tmp_path / "trace.bin")


@pytest.mark.parametrize(
    "problem",
    ["-m 512 -n 2048 -k 2048 --dtype int8 --out-dtype bf16 --b-layout nz", "-m 512 -n 1024 -k 1001"],
    ids=["quantising", "converting"],
)
def test_the_trace_of_canns_matmul_has_one_launch_after_the_vector_cores_writes(cli, tmp_path, problem):
    path = tmp_path / "trace.csv"
    written = cli.json(f"simulate {problem} --kernel cann --line-trace", path)["operands"]
    with path.open() as file:
        earlier = {(row["operand"], row["kind"]) for row in csv.DictReader(file) if int(row["tick"]) < 0}
    assert ("A", "write") in earlier
    assert earlier <= {("A", "write"), ("B", "write")}
    replayed = cli.json("simulate --replay", path)["operands"]
    for name in "ABC":
        for count in ("read_hits", "read_misses", "memory_read_bytes"):
            assert replayed[name][count] == written[name][count]
    assert replayed["C"]["memory_write_bytes"] == written["C"]["memory_write_bytes"]


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(1, 9)), min_size=1))
def test_sized_accesses_touch_each_of_their_lines_in_order(tmp_path_factory, accesses):
    path = tmp_path_factory.getbasetemp() / "sized.csv"
    path.write_text("address,size\n" + "".join(f"{512 * at},{512 * count}\n" for at, count in accesses))
    with mock.patch.object(internals.address_traces, "_REGION_LINES", 6):
        (stream,) = l2sim.load_trace(path)
    lines = [(run.address + row * run.pitch_bytes) // 512 for run in stream for row in range(run.rows)]
    assert lines == [line for at, count in accesses for line in range(at, at + count)]


def test_huge_accesses_are_read_whole_up_to_a_limit(cli, tmp_path):
    (path := tmp_path / "huge.csv").write_text("address,size\n" + "0,1073741824\n" * 2000)
    assert l2sim.load_trace(path) == [[Read(0, 512, 2**21, 512)] * 2000]
    path.write_text("address,size\n" + "0,1073741824\n" * 3000)
    assert "over 4,294,967,296 accesses" in cli.error("simulate --replay", path)
