"""Chips, strategies and helpers that several test files use."""

import json
import os
from pathlib import Path

from hypothesis import assume
from hypothesis import strategies as st
from internals import GemmCase, Log, Machine

import l2sim

# Other people's ini and profiler files, which cannot be shipped. Tests that read them skip without them.
SAMPLES = Path(os.environ.get("L2SIM_SAMPLES", Path(__file__).parents[2] / "shared" / "hardware"))

ALL_TYPES = {"macs_fp8": 8192, "macs_mxfp8": 8192, "macs_mxfp4": 16384}

# Round figures, for sums done by hand: a cycle is a nanosecond, and memory moves one line a cycle.
ROUND_CHIP = l2sim.load_soc(
    cores=1,
    clock="1GHz",
    launch_us=0,
    core_launch_us=0,
    group_list_us=0,
    tiling_read_us=0,
    memory_bandwidth="512GB/s",
    load_bytes_per_cycle=128,
    store_bytes_per_cycle=64,
    l2_index="modulo",
    l2_bandwidth=None,
    l2_contention=0,
    slice_bytes_per_cycle=None,
    memory_channels=None,
    l2_latency_cycles=0,
    store_latency_cycles=0,
    memory_latency=0,
    requests_in_flight=None,
    plain_copy_gain=1,
    request_size=None,
    smallest_request=None,
    partial_write_cost=0,
    burst_size=None,
    row_copy_cycles=0,
    conflict_pitch=0,
    cube_overhead_cycles=0,
    mte1_overhead_cycles=0,
    unit_flag_overlap=0,
    jitter=0,
)


def logs_of(case, start="cold", cache="line", engine="event", steps=0):
    """The Machine after every launch, and each phase with the transfers and first steps that it logged."""
    earlier, measured, _ = case.launches(start)
    machine, logs = Machine(case.soc, [*earlier, *measured], engine, cache, case.ways), []
    for phase in (phase for program in [*earlier, *measured] for phase in program.phases):
        log = Log.with_room(phase.transfer_count, steps)
        machine.run_phase(phase, log)
        logs.append((phase, log.take("transfers"), log.take("steps")))
    return machine, logs


def assert_logs_agree(case, start, cache):
    """Every transfer and K step, and what is left in L2."""
    (fast, fast_logs), (plain, plain_logs) = (
        logs_of(case, start, cache, engine, steps=10**6) for engine in ("event", "simpy")
    )
    for (_, transfers, steps), (_, plain_transfers, plain_steps) in zip(fast_logs, plain_logs, strict=True):
        assert transfers.tolist() == plain_transfers.tolist()
        assert sorted(steps.tolist()) == sorted(plain_steps.tolist())
    assert fast.memory.l2.resident_lines()[1].sum() == plain.memory.l2.resident_lines()[1].sum()
    assert fast.memory.l2.dirty_lines()[1:].tolist() == plain.memory.l2.dirty_lines()[1:].tolist()
    assert fast.memory.counts.tolist() == plain.memory.counts.tolist()


def logged(gemm, soc, schedule="n-group", kernel="pto", start="cold", cache="line"):
    """Every transfer of every launch, in the order in which the engine served them, and the Machine."""
    machine, logs = logs_of(GemmCase.of(gemm, soc, schedule, kernel), start, cache)
    entries = []
    for phase, rows, _ in logs:
        transfers = phase.transfers[rows["transfer"]]
        addresses = phase.bases[rows["item"], transfers["operand"]] + transfers["offset"]
        names = (*rows.dtype.names, *transfers.dtype.names, "address")
        for row, transfer, address in zip(rows.tolist(), transfers.tolist(), addresses.tolist(), strict=True):
            entries.append(dict(zip(names, (*row, *transfer, address), strict=True)))
    return entries, machine


def lines_of(address, rows, row_bytes, pitch_bytes, line_bytes=512):
    starts = (address + row * pitch_bytes for row in range(rows))
    spans = (range(start // line_bytes, (start + row_bytes - 1) // line_bytes + 1) for start in starts)
    return sorted({line for span in spans for line in span})


def _spelt(family, **keys):
    values = st.fixed_dictionaries({}, optional=keys)
    return values.map(lambda chosen: f"{family}:" + ",".join(f"{k}={v}" for k, v in chosen.items()))


_SMALL = st.integers(1, 9)
SCHEDULES = {
    "n-group": _spelt("n-group", width=_SMALL, zigzag=st.booleans()),
    "m-group": _spelt("m-group", width=_SMALL, zigzag=st.booleans()),
    "row-major": _spelt("row-major"),
    "spmd": _spelt("spmd", inner=st.sampled_from("mn"), rounds=st.integers(1, 3)),
    "tilelang": _spelt("tilelang", xor_n=st.booleans(), snake=st.booleans())
    | st.just("tilelang:group_m=8,xor_n=false"),
    "triton": _spelt("triton", group_m=_SMALL, persistent=st.booleans()),
    "diagonal": _spelt("diagonal", threshold=_SMALL),
    "matmulv3": _spelt("matmulv3", block_m=_SMALL, block_n=_SMALL, order=st.integers(0, 2)),
    "l2-split": _spelt("l2-split", block_m=_SMALL, block_n=_SMALL),
    "aswt": _spelt("aswt", window=_SMALL),
    "cutlass": _spelt("cutlass", max_swizzle=_SMALL, raster=st.sampled_from(["along_m", "along_n"])),
}
TASK_SCHEDULES = _spelt("ranges", inner=st.sampled_from("mn"), balanced=st.booleans()) | _spelt(
    "sections", kv_heads=_SMALL, dynamic=st.booleans()
)


@st.composite
def small_cases(draw, general=False):
    """Arguments of `simulate`, with a cache small enough to overflow.

    Only `general` cases have sectors, partitions, and the policies that the fast caches lack.
    """
    aligned = draw(st.booleans())
    side = st.integers(1, 4).map(lambda n: 64 * n) if aligned else st.integers(1, 200)
    sizes = {"m": draw(side), "n": draw(side), "k": draw(side)}
    groups = st.lists(st.just(0) | side, min_size=1, max_size=3).filter(any)
    form = draw(st.sampled_from(["plain", "plain", "batch", "group_rows", "group_depths"]))
    if form == "batch":
        sizes["batch"] = 2
    elif form != "plain":
        del sizes["m" if form == "group_rows" else "k"]
        sizes |= {form: draw(groups), "alignment": 64}
    gemm = l2sim.Gemm(
        **sizes,
        dtype=draw(st.sampled_from(["fp16", "fp16", "fp32", "int8", "int4", "mxfp8", "mxfp4"])),
        out_dtype=draw(st.sampled_from([None, None, "int8", "fp32"])),
        a_layout=draw(st.sampled_from(["mk", "km"])),
        b_layout=draw(st.sampled_from(["nk", "kn", "nz"])),
        weights=draw(st.sampled_from([1, 1, 2])),
        bias=draw(st.booleans()),
        accumulate=draw(st.booleans()),
    )
    schedule = draw(st.one_of(*SCHEDULES.values()))
    persistent = not schedule.startswith(("triton", "cutlass"))
    kernel = l2sim.load_kernel(
        tile=draw(st.sampled_from(["32x64x32", "64x64x64", "64x32x128"])),
        l0_depth=draw(st.sampled_from([16, 32, 64])),
        a_depth_ratio=draw(st.integers(1, 2)),
        b_depth_ratio=draw(st.sampled_from([1, 1, 2, 3])),
        buffers=draw(st.integers(1, 3)),
        l0_buffers=draw(st.integers(1, 2)),
        accumulators=draw(st.integers(1, 2)),
        resident=draw(st.sampled_from([None, None, "a", "b"])) if persistent else None,
        bypass=draw(st.sampled_from(["", "", "", "a", "b,c"])),
        split_k=draw(st.sampled_from([1, 1, "auto"])) if gemm.weights == 1 else 1,
        shuffle_k=draw(st.booleans()),
        preload=draw(st.booleans()),
        unit_flag=draw(st.booleans()),
        sync_cycles=draw(st.sampled_from([0, 29])),
    )
    soc = l2sim.load_soc(
        draw(st.sampled_from([l2sim.load_soc(), ROUND_CHIP])),
        **ALL_TYPES,
        l1_size="4MiB",
        cores=draw(st.integers(1, 6)),
        memory_bandwidth=draw(st.sampled_from(["64GB/s", "1TB/s"])),
        line_size=draw(st.sampled_from([64, 128, 512])),
        l2_sets=draw(st.sampled_from([1, 7, 32, 64, 256])),
        l2_ways=draw(st.sampled_from([1, 3, 8])),
        l2_index=draw(st.sampled_from(["modulo", "modulo", "hashed"])),
        l2_replacement=draw(st.sampled_from(["lru", "lru", "lru", "fifo", "random"])),
        l2_write_policy=draw(st.sampled_from(["allocate", "fetch", "around"])),
        loads_in_flight=draw(st.sampled_from([1, 2, 8])),
        burst_size=draw(st.sampled_from([None, 32, 128])),
        l2_merging=draw(st.sampled_from(["wait", "run-ahead", "no-wait", "refetch"])),
    )
    if general:
        soc = soc.replace(
            l2_replacement=draw(st.sampled_from(["lru", "lru", "plru", "srrip", "fifo", "random"])),
            sector_size=draw(st.sampled_from([None, 16, 32, 64])),
            l2_partitions=min(draw(st.integers(1, 3)), soc.cores, soc.l2_sets),
            l2_placement=draw(st.sampled_from(["copy", "home"])),
            partition_bandwidth=draw(st.sampled_from([None, "30GB/s"])),
        )
    start = draw(st.sampled_from(["cold", "cold", "warm", "rotating"]))
    return {"gemm": gemm, "soc": soc, "schedule": schedule, "kernel": kernel, "start": start}


def simulated(case, **options):
    """Hypothesis draws again if the case is refused."""
    try:
        return l2sim.simulate(**case, **options)
    except l2sim.InputError:
        assume(False)


def counts_of(result):
    """Hits and misses, of reads and writes together."""
    each = result.operands.values()
    return (
        sum(own.read_hits + own.write_hits for own in each),
        sum(own.read_misses + own.write_misses for own in each),
    )


def write_checkpoint(path, tensors):
    """A safetensors file that ends after its header. `tensors` has each one's type and shape."""
    entries = {name: {"dtype": dtype, "shape": list(shape)} for name, (dtype, shape) in tensors.items()}
    header = json.dumps({"__metadata__": {"format": "pt"}} | entries).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)


def assert_counts_runs(heard):
    """Check the reports that a `progress` function heard: both counts only rise, and they meet at the end."""
    done, asked = map(list, zip(*heard, strict=True))
    assert (done, asked) == (sorted(done), sorted(asked))
    assert all(finished <= total for finished, total in heard)
    assert done[0] < done[-1] == asked[-1]
