"""Every file in vectors/, each made by running upstream's own code."""

import json
from pathlib import Path

import pytest

import l2sim
from l2sim.schedules.l2_blocks import MatMulV3
from l2sim.schedules.schedule import Grid
from l2sim.schedules.tilelang import TileLang

FILES = {
    path.stem: json.loads(path.read_text()) for path in (Path(__file__).parent / "vectors").glob("*.json")
}
TYPES = {1: "int8", 2: "fp16", 4: "fp32"}


def keys(family, params, *names):
    return f"{family}:" + ",".join(f"{name}={params[name]}" for name in names)


def band(p):
    if p["width"] <= 0 or p["direction"] not in (0, 1):
        return "row-major"
    return keys(["m-group", "n-group"][p["direction"]], p, "width")


def tilelang(p):
    return keys("tilelang", p, "group_m", "xor_n", "snake")


SCHEDULE_OF = {
    "pto_swizzle": lambda p: keys("n-group", p, "width"),
    "pto_spmd": lambda p: keys("spmd", p, "core_m", "core_n"),
    "catlass_swizzle": band,
    "catlass_splitk": band,
    "csl_swizzle": band,
    "tilelang_flat": tilelang,
    "tilelang_batched": tilelang,
    "tilelang_mgrouped": tilelang,
    "tilelang_kgrouped": tilelang,
    "triton_grouped": lambda p: keys("triton", p, "group_m", "persistent"),
    "triton_diagonal": lambda p: keys("diagonal", p, "threshold"),
    "matmulv3_l2split": lambda p: keys("matmulv3", p, "block_m", "block_n", "order"),
    "ascendc_l2split": lambda p: "l2-split",
    "aswt": lambda p: keys("aswt", p, "window", "split_m", "split_n"),
    "cutlass": lambda p: keys("cutlass", p, "max_swizzle"),
}
ACCESSES = {
    "access_pto_swizzle": ("pto", SCHEDULE_OF["pto_swizzle"]),
    "access_pto_spmd": ("pto-static", SCHEDULE_OF["pto_spmd"]),
    "access_csl": ("huawei-csl", band),
    "access_catlass": ("catlass", band),
}
OTHERS = [
    "swizzle_budget",
    "catlass_splitk_factor",
    "matmulv3_l2split_choice",
    "aswt_choice",
    "tilelang_xor_defect",
]


def cases(*names):
    return [
        pytest.param(name, case, id=f"{name}-{i}") for name in names for i, case in enumerate(FILES[name])
    ]


def inputs(name, p, kernel="pto"):
    tile_k = p.get("tile_k", p.get("base_k", 64) * p.get("step_k", 4))
    changes = {key: p[key] for key in ("preload", "shuffle_k") if key in p}
    kernel = l2sim.load_kernel(
        kernel, tile=(p["tile_m"], p["tile_n"], tile_k), split_k=p.get("split", 1), **changes
    )
    fields = {
        "m": p["M"],
        "n": p["N"],
        "k": p.get("K", 256),
        "batch": p.get("batch", 1),
        "dtype": TYPES[p.get("in_bytes", 2)],
        "out_dtype": TYPES[p.get("out_bytes", 2)],
        "a_layout": "km" if p.get("trans_a") else "mk",
        "b_layout": "nk" if p.get("trans_b", True) else "kn",
    }
    if "ends" in p:
        del fields["m" if name == "tilelang_mgrouped" else "k"]
        gemm = l2sim.gemm_from_grouped_layout(p["ends"], alignment=p["alignment"], **fields)
    else:
        gemm = l2sim.Gemm(**fields)
    return gemm, kernel, l2sim.load_soc(cores=p["cores"], l2_size=p.get("l2_bytes", "192MiB"))


def ordered(name, p, schedule, kernel="pto"):
    gemm, kernel, soc = inputs(name, p, kernel)
    return l2sim.order(gemm, soc, schedule, kernel=kernel)


def test_every_file_is_tested():
    assert sorted(FILES) == sorted([*SCHEDULE_OF, *ACCESSES, *OTHERS])


@pytest.mark.parametrize(("name", "case"), cases(*SCHEDULE_OF))
def test_order(name, case):
    p = case["params"]
    found = ordered(name, p, SCHEDULE_OF[name](p))
    whole_k = [0, p["K"]] if p.get("split") == 1 else []
    assert [[entry + whole_k for entry in core] for core in found.cores] == case["cores"]
    if "block_m" in case:
        assert found.schedule == keys("l2-split", case, "block_m", "block_n")


@pytest.mark.parametrize(("name", "case"), cases(*ACCESSES))
def test_access_stream(name, case):
    kernel, schedule = ACCESSES[name]
    assert ordered(name, case["params"], schedule(case["params"]), kernel).accesses() == case["cores"]


def test_width_rule():
    for case in FILES["swizzle_budget"]:
        p = case["params"]
        tile = {"tile_m": p["tile_m"], "tile_n": p["tile_n"]}
        assert (
            l2sim.recipe_width(n=p["N"], k=p["K"], l2_size_bytes=p.get("l2_bytes"), **tile) == case["width"]
        ), p


@pytest.mark.parametrize(("name", "case"), cases("catlass_splitk_factor"))
def test_automatic_split_k(name, case):
    cores = ordered(name, case["params"] | {"split": "auto"}, "m-group").cores
    assert len({entry[0] for core in cores for entry in core}) == case["split"]


@pytest.mark.parametrize(("name", "case"), cases("matmulv3_l2split_choice"))
def test_matmulv3_choice(name, case):
    block = MatMulV3.choose_block(Grid.largest(*inputs(name, case["params"])))
    assert block == (case["block_m"], case["block_n"], case["fits"])


@pytest.mark.parametrize(("name", "case"), cases("aswt_choice"))
def test_aswt_choice(name, case):
    assert ordered(name, case["params"], "aswt").schedule == keys(
        "aswt", case, "window", "split_m", "split_n"
    )


@pytest.mark.parametrize(("name", "case"), cases("tilelang_xor_defect"))
def test_tilelang_defect_is_reproduced_and_refused(name, case):
    p, defects = case["params"], case["defects"]
    order = TileLang(p["group_m"], p["xor_n"], p["snake"]).order(Grid.largest(*inputs(name, p)))
    listed = [[0, m, n] for m, n in zip(order.m, order.n, strict=True)]
    assert [listed[core :: p["cores"]] for core in range(p["cores"])] == case["cores"]
    with pytest.raises(l2sim.InputError, match="group_m=8 with xor_n") as refused:
        ordered(name, p, tilelang(p))
    message = str(refused.value)
    assert f"misses {defects['missed']} tiles (m,n): (4,0) (4,1)" in message
    assert (f"repeats {defects['repeated']} tiles" in message) == (defects["repeated"] > 0)
    assert f"grid at {defects['out_of_range']} tiles" in message
