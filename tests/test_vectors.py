"""The orders and choices in vectors/, each of which was recorded by running upstream's own code."""

import json
from pathlib import Path

import pytest
from internals import Grid, MatMulV3, TileLang

import l2sim

FILES = {
    path.stem: json.loads(path.read_text()) for path in (Path(__file__).parent / "vectors").glob("*.json")
}
TYPES = {1: "int8", 2: "fp16", 4: "fp32"}


def keys(family, params, *names):
    return f"{family}:" + ",".join(f"{name}={params[name]}" for name in names)


def band(params):
    if params["width"] <= 0 or params["direction"] not in (0, 1):
        return "row-major"
    return keys(["m-group", "n-group"][params["direction"]], params, "width")


def tilelang(params):
    return keys("tilelang", params, "group_m", "xor_n", "snake")


SCHEDULE_OF = {
    "pto_swizzle": lambda params: keys("n-group", params, "width"),
    "pto_spmd": lambda params: keys("spmd", params, "core_m", "core_n"),
    "catlass_swizzle": band,
    "catlass_splitk": band,
    "csl_swizzle": band,
    "tilelang_flat": tilelang,
    "tilelang_batched": tilelang,
    "tilelang_mgrouped": tilelang,
    "tilelang_kgrouped": tilelang,
    "triton_grouped": lambda params: keys("triton", params, "group_m", "persistent"),
    "triton_diagonal": lambda params: keys("diagonal", params, "threshold"),
    "matmulv3_l2split": lambda params: keys("matmulv3", params, "block_m", "block_n", "order"),
    "ascendc_l2split": lambda params: "l2-split",
    "aswt": lambda params: keys("aswt", params, "window", "split_m", "split_n"),
    "cutlass": lambda params: keys("cutlass", params, "max_swizzle"),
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


def inputs(name, params, kernel="pto"):
    tile_k = params.get("tile_k", params.get("base_k", 64) * params.get("step_k", 4))
    changes = {key: params[key] for key in ("preload", "shuffle_k") if key in params}
    kernel = l2sim.load_kernel(
        kernel, tile=(params["tile_m"], params["tile_n"], tile_k), split_k=params.get("split", 1), **changes
    )
    fields = {
        "m": params["M"],
        "n": params["N"],
        "k": params.get("K", 256),
        "batch": params.get("batch", 1),
        "dtype": TYPES[params.get("in_bytes", 2)],
        "out_dtype": TYPES[params.get("out_bytes", 2)],
        "a_layout": "km" if params.get("trans_a") else "mk",
        "b_layout": "nk" if params.get("trans_b", True) else "kn",
    }
    if "ends" in params:
        del fields["m" if name == "tilelang_mgrouped" else "k"]
        gemm = l2sim.gemm_from_grouped_layout(params["ends"], alignment=params["alignment"], **fields)
    else:
        gemm = l2sim.Gemm(**fields)
    return gemm, kernel, l2sim.load_soc(cores=params["cores"], l2_size=params.get("l2_bytes", "192MiB"))


def ordered(name, params, schedule, kernel="pto"):
    gemm, kernel, soc = inputs(name, params, kernel)
    return l2sim.order(gemm, soc, schedule, kernel=kernel)


def test_every_file_is_tested():
    assert sorted(FILES) == sorted([*SCHEDULE_OF, *ACCESSES, *OTHERS])


@pytest.mark.parametrize(("name", "case"), cases(*SCHEDULE_OF))
def test_order(name, case):
    params = case["params"]
    found = ordered(name, params, SCHEDULE_OF[name](params))
    whole_k = [0, params["K"]] if params.get("split") == 1 else []
    assert [[entry + whole_k for entry in core] for core in found.cores] == case["cores"]
    if "block_m" in case:
        assert found.schedule == keys("l2-split", case, "block_m", "block_n")


@pytest.mark.parametrize(("name", "case"), cases(*ACCESSES))
def test_access_stream(name, case):
    kernel, schedule = ACCESSES[name]
    assert ordered(name, case["params"], schedule(case["params"]), kernel).accesses() == case["cores"]


def test_width_rule():
    for case in FILES["swizzle_budget"]:
        params = case["params"]
        tile = {"tile_m": params["tile_m"], "tile_n": params["tile_n"]}
        assert (
            l2sim.recipe_width(n=params["N"], k=params["K"], l2_size_bytes=params.get("l2_bytes"), **tile)
            == case["width"]
        ), params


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
    params, defects = case["params"], case["defects"]
    order = TileLang(params["group_m"], params["xor_n"], params["snake"]).order(
        Grid.largest(*inputs(name, params))
    )
    listed = [[0, m, n] for m, n in zip(order.m, order.n, strict=True)]
    assert [listed[core :: params["cores"]] for core in range(params["cores"])] == case["cores"]
    with pytest.raises(l2sim.InputError, match="group_m=8 with xor_n") as refused:
        ordered(name, params, tilelang(params))
    message = str(refused.value)
    assert f"misses {defects['missed']} tiles (m,n): (4,0) (4,1)" in message
    assert (f"repeats {defects['repeated']} tiles" in message) == (defects["repeated"] > 0)
    assert f"grid at {defects['out_of_range']} tiles" in message
