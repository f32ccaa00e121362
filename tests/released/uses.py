"""Programs and commands written for release 0.1.0, which must keep running.

They use only that release's exports and flags. Each program returns the values that it read from its result,
so it fails if an attribute or a key has gone. All of them run in a copy of files/, with plugin/ on the import
path.
"""

import json
from pathlib import Path

import l2sim
from l2sim import Gemm, Read, Write, load_kernel

# With the 4 MiB of L2 in chip.toml, small problems overflow the cache, so that the order matters.
CHIP = "chip.toml"
GEMM = Gemm(m=1024, n=3072, k=1024)
SMALL = Gemm(m=512, n=1024, k=1024)
SMALL_FLAGS = "-m 512 -n 1024 -k 1024 --soc chip.toml"


def pick(record, keys):
    return {key: record[key] for key in keys.split()}


def pick_each(records, keys):
    return [pick(record, keys) for record in records]


def counts(result):
    """Return a result's time, and its counters summed over the operands."""
    figures = {"cycles": result.cycles, **pick(result.to_dict(), "time_us schedule bottleneck")}
    for counter in ("read_hits", "read_misses", "merged_reads", "write_hits", "write_misses"):
        figures[counter] = sum(getattr(traffic, counter) for traffic in result.operands.values())
    return figures | pick(result.to_dict(), "memory_read_bytes memory_write_bytes")


def simulated(gemm=GEMM, soc=CHIP, schedule="n-group", settings=None, **options):
    """Return a program that makes this one simulation."""

    def answer():
        return counts(l2sim.simulate(gemm, l2sim.load_soc(soc, **settings or {}), schedule, **options))

    return answer


def column_major(tiles_m, tiles_n):
    return [(m, n) for n in range(tiles_n) for m in range(tiles_m)]


# Each family is run with its defaults, and then with its keys changed.
SCHEDULES = [
    *("n-group", "n-group:width=3,zigzag=false"),
    *("m-group", "m-group:width=2,zigzag=false"),
    "row-major",
    *("spmd", "spmd:core_m=384,core_n=768,inner=m,rounds=2"),
    *("tilelang", "tilelang:group_m=8,xor_n=false,snake=false"),
    *("triton", "triton:group_m=3,persistent=true"),
    *("diagonal", "diagonal:threshold=4"),
    *("matmulv3", "matmulv3:block_m=3,block_n=4,order=1"),
    *("l2-split", "l2-split:block_m=3,block_n=4"),
    *("aswt", "aswt:window=3,split_m=1,split_n=2"),
    *("cutlass", "cutlass:max_swizzle=2,raster=along_n"),
]
KERNELS = [
    *("pto-static", "huawei-csl", "huawei-csl-auto", "huawei-csl-single"),
    *("catlass", "catlass-preload", "ascendc", "triton", "kernel.toml"),
]
CHIPS = ["910B2", "910B4", "Ascend910_9391", "Ascend950PR_9589", "Ascend910A", "Ascend310P3"]
ASSUMPTIONS = ["safe-capacity", "hashed-index", "no-wait"]
L2_SETTINGS = [
    ("l2_replacement", "fifo"),
    ("l2_replacement", "random"),
    ("l2_write_policy", "fetch"),
    ("l2_write_policy", "around"),
    ("l2_merging", "refetch"),
    ("l2_sets", 384),
]
KERNEL_SETTINGS = {
    "split-K": {"split_k": 4},
    "automatic split-K": {"split_k": "auto"},
    "bypass": {"bypass": "b,c"},
    "resident operand": {"resident": "a", "tile": "64x128x256"},
    "soft accumulator wall": {"acc_wall": "soft", "tile": "256x256x128"},
    "fewer blocks": {"block_dim": 5, "unit_flag": True, "l0_buffers": 1},
}
PROBLEMS = {
    "ragged": Gemm(m=500, n=1000, k=700),
    "transposed and padded": Gemm(m=512, n=768, k=512, a_layout="km", b_layout="kn", lda=520, ldc=800),
    "conflicting pitch": Gemm(m=256, n=512, k=512, ldb=16384),
    "quantised fractal": Gemm(m=512, n=1024, k=1024, dtype="int8", out_dtype="int8", b_layout="nz"),
    "batch with bias": Gemm(m=256, n=512, k=512, batch=3, bias=True, accumulate=True),
    "groups of rows": Gemm(group_rows=(300, 0, 17, 600), n=1024, k=512),
    "groups of depths": Gemm(group_depths=(256, 0, 768), m=512, n=512),
}
DEEP = Gemm(m=256, n=512, k=4096)
WIDE = Gemm(m=768, n=3072, k=1024)


def replayed(engine):
    rows = Read(0, row_bytes=2048, rows=64, pitch_bytes=8192, operand="x")
    streams = [[rows, Write(2**20, row_bytes=4096, operand="y")], [rows, Read(2**21, 700, bypass=True)]]
    return counts(l2sim.replay(streams, "910B2", engine=engine))


def chain(**options):
    return l2sim.simulate_chain([SMALL, Gemm(m=512, n=512, k=1024)], CHIP, **options)


def traced():
    """Return the pipe, the start and the duration of each slice in a trace."""
    l2sim.trace(l2sim.simulate(SMALL, CHIP), "trace.json")
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    names = (event for event in events if event["name"] == "thread_name")
    pipes = {(event["pid"], event["tid"]): event["args"]["name"] for event in names}
    slices = (event for event in events if event["ph"] == "X")
    return [(pipes[event["pid"], event["tid"]], event["ts"], event["dur"]) for event in slices]


def recommendation(ranking):
    document = ranking.to_dict()
    return {
        "recommended": pick(document["recommended"], "schedule tile block_dim paste times_us"),
        "recipe": pick(document["recipe"], "schedule time_us"),
        **pick(document, "gain_range"),
    }


def tile_ranking():
    vary = {"tile_m": "64,128", "tile_n": "128,256", "tile_k": 256, "buffers": 2, "bypass": "none"}
    return l2sim.tune_tiles(Gemm(m=128, n=512, k=2048), CHIP, vary=vary | {"split_k": "1,2"})


def findings(gemm, **options):
    document = l2sim.advise(gemm, CHIP, **options).to_dict()
    return {
        "baseline_us": document["baseline"]["time_us"],
        "findings": pick_each(document["findings"], "check flags time_us"),
        **pick(document, "flags gain"),
    }


def sweep_rows(sweep):
    return sweep.to_dict()["rows"]


def stored_sweep(**options):
    vary = {"l2_size": "2MiB,4MiB", "kernel.buffers": "1,2"}
    return l2sim.sweep(SMALL, vary, CHIP, kernel="kernel.toml", workers=1, **options)


def stored_sizing(**options):
    return l2sim.size(GEMM, CHIP, within="5%", l2_sizes="1MiB,2MiB,3MiB,4MiB", workers=1, **options)


def sizing_answer(sizing):
    document = sizing.to_dict()
    keys = "smallest_l2 steady_l2 least_bandwidth l2_trials bandwidth_trials frontier upgrades"
    return {key: found for key, found in pick(document, keys).items() if found}


def whole_sizing():
    steps = {"l2_sizes": "1MiB,4MiB", "bandwidths": "200GB/s,400GB/s"}
    return l2sim.size(SMALL, CHIP, find="all", retune=False, engine="analytic", **steps)


def scores(validation):
    document = validation.to_dict()
    return {"predicted_us": [row["predicted_us"] for row in document["rows"]], "total": document["total"]}


def profile():
    return l2sim.compare_profile("op_summary_1.csv", "910B2", gemm=GEMM)


def verdict(confirmation):
    document = confirmation.to_dict()
    candidates = pick_each(document["candidates"], "schedule predicted_us measured_us noise")
    return pick(document, "verdict spearman regret") | {"candidates": candidates}


def choices(tuning):
    keys = "soc name tile schedule width block_dim time_us baseline_time_us gain_low gain_high"
    return pick_each(tuning.to_dict()["rows"], keys)


def shape_list(source, **options):
    return [f"{shape.count} x {shape.name}: {shape.gemm}" for shape in l2sim.load_shapes(source, **options)]


PROGRAMS = {
    "README's problem": simulated(Gemm(m=4096, n=16384, k=16384), "910B2", "n-group:width=11"),
    "analytic engine": simulated(engine="analytic"),
    "analytic engine, warm": simulated(SMALL, engine="analytic", start="warm"),
    "analytic engine, groups": simulated(PROBLEMS["groups of rows"], engine="analytic"),
    "analytic engine, split-K": simulated(DEEP, engine="analytic", kernel=load_kernel(split_k=4)),
    "simpy engine": simulated(SMALL, engine="simpy"),
    "block cache": simulated(cache="block"),
    "warm start": simulated(SMALL, start="warm"),
    "rotating start": simulated(SMALL, start="rotating"),
    "half of L2": simulated(l2_capacity=0.5),
    "assume other-memory": simulated(Gemm(m=16, n=8192, k=2048), "910B4", assume="other-memory"),
    **{f"assume {name}": simulated(assume=name) for name in ASSUMPTIONS},
    **{f"{key}={value}": simulated(settings={key: value}) for key, value in L2_SETTINGS},
    **{f"chip {name}": simulated(SMALL, name) for name in CHIPS},
    "chip GB10": simulated(SMALL.replace(dtype="fp8"), "GB10", "cutlass", kernel="cutlass"),
    **{f"kernel {name}": simulated(kernel=name) for name in KERNELS},
    **{
        name: simulated(DEEP if "split" in name else SMALL, kernel=load_kernel(**changes))
        for name, changes in KERNEL_SETTINGS.items()
    },
    **{f"schedule {text}": simulated(GEMM.replace(m=1408), schedule=text) for text in SCHEDULES},
    "schedule function": simulated(schedule=column_major),
    **{name: simulated(gemm) for name, gemm in PROBLEMS.items()},
    "scaled inputs": simulated(SMALL.replace(dtype="mxfp8"), "Ascend950PR_9589"),
    "fused weights": simulated(SMALL.replace(weights=2), kernel=load_kernel(tile="128x128x256")),
    "replay": lambda: replayed("event"),
    "replay on simpy": lambda: replayed("simpy"),
    "simulate_chain": lambda: [counts(result) for result in chain()],
    "simulate_chain, warm": lambda: [counts(result) for result in chain(start="warm")],
    "miss_curve": lambda: l2sim.miss_curve(GEMM, CHIP, sizes=["1MiB", "3MiB", "8MiB"]).to_dict(),
    "trace": traced,
    "order": lambda: l2sim.order(Gemm(m=384, n=1024, k=256), CHIP, "n-group:width=3").to_dict(),
    "recipe": lambda: l2sim.recipe(Gemm(m=4096, n=16384, k=16384), "910B4").to_dict(),
    "recipe_width": lambda: l2sim.recipe_width(n=16384, k=16384, l2_size_bytes=96 * 2**20),
    "load_shapes": lambda: shape_list("mixtral-8x7b", tokens=512, tensor_parallel=2, expert_parallel=2),
    "tune": lambda: recommendation(l2sim.tune(GEMM, CHIP)),
    "tune, away from the recipe": lambda: recommendation(l2sim.tune(WIDE, CHIP)),
    "tune, analytic": lambda: recommendation(l2sim.tune(WIDE, CHIP, engine="analytic")),
    "tune, two families": lambda: recommendation(l2sim.tune(WIDE, CHIP, ["m-group", "triton"])),
    "tune_tiles": lambda: recommendation(tile_ranking()),
    "tune_shapes": lambda: choices(l2sim.tune_shapes("shapes.csv", CHIP)),
    "advise": lambda: findings(SMALL.replace(k=1000), kernel=load_kernel(buffers=1)),
    "advise, separate": lambda: findings(
        SMALL.replace(dtype="int8", out_dtype="int8"), separate="bias,quantisation"
    ),
    "advise, partial sums": lambda: findings(SMALL, separate="partial-sums"),
    "advise, row copies": lambda: findings(SMALL, row_copies="a,b"),
    "advise, offsets": lambda: findings(SMALL, offsets=(0, 64, 32)),
    "sweep": lambda: sweep_rows(stored_sweep()),
    "sweep, retuned": lambda: sweep_rows(l2sim.sweep(GEMM, {"l2_size": "2MiB,4MiB"}, CHIP, retune=True)),
    "sweep, spread": lambda: sweep_rows(l2sim.sweep("shapes.csv", {"cores": [4, 8]}, CHIP, spread=True)),
    "size": lambda: sizing_answer(stored_sizing()),
    "size, every question": lambda: sizing_answer(whole_sizing()),
    "validate": lambda: scores(l2sim.validate("times.csv", "910B4")),
    "compare_profile": lambda: pick_each(profile().to_dict()["rows"], "name predicted_us miss_bound"),
}

# These programs open the stored files. Each name begins with the file's.
OPENED = {
    "chip.toml": lambda: l2sim.load_soc("chip.toml").to_dict(),
    "kernel.toml": lambda: load_kernel("kernel.toml").to_dict(),
    "board.toml": lambda: l2sim.load_soc("board.toml").to_dict(),
    "run.soc.toml": lambda: l2sim.load_soc("run.soc.toml").to_dict(),
    "run.csv, confirmed": lambda: verdict(l2sim.confirm(times="run.csv")),
    "run.csv, validated": lambda: scores(l2sim.validate("run.csv")),
    "candidates.csv": lambda: scores(l2sim.validate("candidates.csv"))["predicted_us"],
    "shortlist.csv": lambda: scores(l2sim.validate("shortlist.csv"))["predicted_us"],
    "choices.csv": lambda: shape_list("choices.csv"),
}

CONFIRM = "confirm -m 1024 -n 3072 -k 1024 --rounds 5 --schedule row-major --schedule n-group:width=2"
FEW_TILES = "--vary tile_m=128,512 --vary tile_n=256 --vary tile_k=256 --vary split_k=1 --vary bypass=none"

# interface.json has the keys that each of these commands printed with --json.
JSON_COMMANDS = {
    "simulate": f"simulate {SMALL_FLAGS}",
    "simulate, analytic": f"simulate {SMALL_FLAGS} --engine analytic",
    "tune": f"tune {SMALL_FLAGS}",
    "tune --tiles": f"tune --tiles --group-rows 100,300 -n 512 -k 512 --vector buffers=2 {FEW_TILES}",
    "tune --shapes": "tune --shapes shapes.csv --soc chip.toml --engine analytic",
    "advise": f"advise {SMALL_FLAGS} --row-copies a",
    "recipe": f"recipe {SMALL_FLAGS}",
    "order": "order -m 256 -n 256 -k 512",
    "order --accesses": "order -m 256 -n 256 -k 512 --accesses",
    "socs": "socs",
    "socs NAME": "socs 910B2",
    "sweep": f"sweep {SMALL_FLAGS} --vary cores=4,8 --spread",
    "sweep --by-shape": "sweep --shapes shapes.csv --vary cores=4 --by-shape",
    "size": f"size {SMALL_FLAGS} --find all --engine analytic --no-retune --l2-sizes 2MiB,4MiB",
    "confirm": "confirm --device stand-in --rounds 5 --baseline run.csv",
    "profile": "profile op_summary_1.csv -m 512 -n 1024 -k 1024",
    "validate": "validate times.csv --soc 910B4",
    "calibrate": "calibrate times.csv --soc 910B4 --output fitted.toml",
}

# interface.json has the exit code of each of these commands.
EXIT_CODE_COMMANDS = {
    "version": "--version",
    "no command": "",
    "unknown command": "simulat",
    "unknown flag": "simulate --colour",
    "bad value": "simulate -m 0 -n 1 -k 1",
    "missing file": "validate absent.csv",
    "recipe that would not build": "recipe -m 4096 -n 4096 -k 4096 --tile 256x256x256",
    "any verdict": f"{CONFIRM} --device stand-in",
    "wrong product on a device": f"{CONFIRM} --device faulty",
}

SWEEP_RESULTS = ["sweep.csv", "sweep.json", "sweep.parquet"]
