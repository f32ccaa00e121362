"""Two seeded corpora of problems, chips and schedules, on which the fast models meet the exact one.

`llm_cases` has the chips as they are sold, and the GEMMs of LLMs. `cases` is for stress: it cuts L2 down, and
has any sizes and layouts.
"""

import random
from collections.abc import Iterator
from typing import Any

import l2sim
from l2sim.problems.llms.loading import load_llm
from l2sim.schedules.families import FAMILIES
from l2sim.schedules.schedule import Grid
from l2sim.workloads.candidates import list_schedules
from l2sim.workloads.gemm import GemmCase

SOCS = ("910B1", "910B2", "910B3", "910B4", "910_9392", "950PR_9599")
L2_SIZES_MIB = (16, 24, 32, 48, 64, 96, 128, 168, 192)
KERNELS = ("pto", "pto", "huawei-csl", "catlass", "catlass-preload", "triton")
TILES = ("128x256x256", "128x256x256", "128x256x256", "256x128x256", "128x128x256", "128x256x128")
_ROUND_SIDES = (1024, 1536, 2048, 3072, 4096, 5120, 6144, 7168, 8192, 12288, 14336, 16384)
FORMS = ("round", "round", "round", "ragged", "ragged", "skinny", "batched", "experts", "k-groups")

LLMS = ("deepseek-v3", "llama-3-8b", "llama-3-70b", "llama-3.1-405b", "mixtral-8x7b", "qwen2.5-72b")
LLM_FORMS = ("decode", "prefill", "experts")
_MAX_TOKENS_LOG2 = 14
_MAX_DECODE_TOKENS = 256


def _gemm(draw: random.Random, form: str) -> l2sim.Gemm:
    sizes: dict[str, Any] = {side: draw.choice(_ROUND_SIDES) for side in "mnk"}
    if form == "ragged":
        unit = draw.choice((1, 8, 64))
        sizes = {side: draw.randrange(768, 6144, unit) for side in "mnk"}
    elif form == "skinny":
        sizes["m"] = draw.choice((1, 16, 64, 128, 256, 512))
    elif form == "batched":
        sizes = {side: draw.choice(_ROUND_SIDES[:5]) for side in "mnk"} | {"batch": draw.randint(2, 16)}
    elif form != "round":
        groups = [int(draw.expovariate(1 / 700)) for _ in range(draw.choice((4, 8, 16, 32)))]
        sizes |= (
            {"m": None, "group_rows": groups} if form == "experts" else {"k": None, "group_depths": groups}
        )
    return l2sim.Gemm(
        **sizes,
        dtype=draw.choice(("fp16", "fp16", "bf16", "int8")),
        a_layout="km" if form == "k-groups" else draw.choice(("mk",) * 5 + ("km",)),
        b_layout=draw.choice(("nk", "nk", "kn", "kn", "nz")),
    )


def problems(seed: int, max_flops: float) -> Iterator[tuple[str, dict[str, Any]]]:
    """Without end: a form, and the arguments of `simulate` but for the schedule."""
    draw = random.Random(seed)
    while True:
        form = draw.choice(FORMS)
        while (gemm := _gemm(draw, form)).flops > max_flops:
            pass
        soc = l2sim.load_soc(draw.choice(SOCS), l2_size=f"{draw.choice(L2_SIZES_MIB)}MiB")
        kernel = l2sim.load_kernel(draw.choice(KERNELS), tile=draw.choice(TILES)).completed()
        if draw.random() < 0.15:
            kernel = kernel.replace(**draw.choice(({"split_k": "auto"}, {"buffers": 1}, {"bypass": "b"})))
        start = draw.choice(("cold",) * 4 + ("warm", "rotating"))
        try:
            _ = GemmCase.of(gemm.completed(), soc, "row-major", kernel).plan
        except l2sim.InputError:
            continue
        yield form, {"gemm": gemm.completed(), "soc": soc, "kernel": kernel, "start": start}


def schedules_of(problem: dict[str, Any]) -> list[str]:
    """What `tune --schedules all` would try."""
    return list(list_schedules("all", Grid.largest(problem["gemm"], problem["kernel"], problem["soc"])))


def cases(seed: int, count: int, max_flops: float = 3e12) -> Iterator[tuple[str, dict[str, Any]]]:
    """A form, and the arguments of `simulate`. The families take turns."""
    draw, families = random.Random(seed), list(FAMILIES)
    for number, (form, problem) in zip(range(count), problems(seed, max_flops), strict=False):
        every = schedules_of(problem)
        own = [text for text in every if text.partition(":")[0] == families[number % len(families)]]
        yield form, problem | {"schedule": draw.choice(own or every)}


def _llm_gemm(draw: random.Random) -> tuple[str, l2sim.Gemm]:
    """A form and a GEMM. Each octave of tokens is as likely as another, and a third are not round."""
    tokens = 2 ** draw.randint(0, _MAX_TOKENS_LOG2)
    if draw.random() < 1 / 3:
        tokens = draw.randint(tokens // 2 + 1, tokens)
    # Few of the models have experts, so those GEMMs get a fifth of the draws to themselves.
    wants_experts, shapes = draw.random() < 0.2, []
    while not shapes:
        name = draw.choice(LLMS)
        every = l2sim.load_shapes(
            name,
            routing="even" if load_llm(name, []).experts else None,
            tokens=f"{tokens}:{tokens + 1}",  # A range has the same shapes at every size, even at one token.
            sampled_rows=tokens,
            tensor_parallel=draw.choice((1, 2, 4, 8)),
            dtype=draw.choice(("fp16", "bf16", "int8")),
            b_layout=draw.choice(("nk", "kn", "nz")),
        )
        shapes = [shape for shape in every if bool(shape.gemm.group_rows) == wants_experts]
    shape = draw.choice(shapes)
    dense_form = "decode" if tokens <= _MAX_DECODE_TOKENS else "prefill"
    return "experts" if wants_experts else dense_form, shape.at(shape.m_range[0])


def llm_gemms(seed: int, count: int, max_flops: float = 3e12) -> list[l2sim.Gemm]:
    draw, gemms = random.Random(seed), dict[l2sim.Gemm, None]()
    while len(gemms) < count:
        if (gemm := _llm_gemm(draw)[1]).flops <= max_flops:
            gemms[gemm] = None
    return list(gemms)


def _searched_schedule(draw: random.Random, problem: dict[str, Any]) -> str:
    """Mostly a width of `tune`'s default family."""
    family = draw.choices(("n-group", "row-major", draw.choice(list(FAMILIES))), (6, 1, 3))[0]
    every = schedules_of(problem)
    return draw.choice([text for text in every if text.partition(":")[0] == family] or every)


def llm_cases(seed: int, count: int, max_flops: float = 5e12) -> Iterator[tuple[str, dict[str, Any]]]:
    """A form, and the arguments of `simulate`. Only what cannot run, or is too large, is drawn again."""
    draw = random.Random(seed)
    while count:
        form, gemm = _llm_gemm(draw)
        soc = l2sim.load_soc(draw.choice(SOCS))
        kernel = l2sim.load_kernel(draw.choice(KERNELS), tile=draw.choice(TILES)).completed()
        start = draw.choice(("cold",) * 8 + ("warm", "rotating"))
        try:
            _ = GemmCase.of(gemm.completed(), soc, "row-major", kernel).plan
        except l2sim.InputError:
            continue
        if gemm.flops <= max_flops:
            problem = {"gemm": gemm.completed(), "soc": soc, "kernel": kernel, "start": start}
            yield form, problem | {"schedule": _searched_schedule(draw, problem)}
            count -= 1


def describe(case: dict[str, Any]) -> str:
    gemm, soc, kernel = case["gemm"], case["soc"], case["kernel"]
    parts = (
        f"{gemm} ({gemm.a_layout}, {gemm.b_layout})",
        f"{soc.name} with {soc.l2_size_bytes >> 20} MiB",
        f"{kernel.name} {kernel.tile}",
        f"{case['start']} start",
        case.get("schedule"),
    )
    return "; ".join(filter(None, parts))
