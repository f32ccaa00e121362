"""Check a seeded corpus of tune's answers against the frameworks' own rules.

An answer is a recommendation, or one range of a dispatch table. Three things must hold:

- An answer that is marked buildable breaks none of the rules in tests/upstream_rules.py.
- `simulate`, with the flags that `tune` was given, gives tune's baseline.
- `simulate`, with the answer's flags added, gives the answer's time.

Give a number of questions for each framework and a seed to draw another corpus: answers.py 200 7
"""

import io
import json
import math
import random
import runpy
import sys
from collections import Counter, defaultdict
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path

import l2sim
from l2sim.cli.main import main as l2sim_main

rules = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "upstream_rules.py"))

KERNELS = ("pto", "huawei-csl", "catlass", "catlass-preload", "triton", "triton-diagonal", "tilelang")
# CATLASS has an example for each kind of GEMM, so it is asked more.
SHARES = {"catlass": 4, "tilelang": 2}
A2_AND_A3 = ("Ascend910B1", "Ascend910B2", "Ascend910B3", "Ascend910B4", "Ascend910_9362", "Ascend910_9382")
ASCEND_950 = ("Ascend950PR_9579", "Ascend950DT_9581", "Ascend950DT_9591")
# The types of the operands and of C.
FLOATS = ("fp16:fp16", "bf16:bf16", "fp32:fp32")
SHARED_TYPES = (*FLOATS, "fp16:fp32", "hf32:fp32", "int8:int32", "int8:fp16", "int8:bf16", "int8:int8")
A2_TYPES = (*SHARED_TYPES, "w8a16:fp16", "w4a8:fp16", "w4a8:bf16", "w4a16:fp16", "int4:bf16")
TYPES_950 = (*SHARED_TYPES, "fp8:bf16", "mxfp8:bf16", "mxfp8:fp32", "mxfp4:bf16", "mxfp4:fp32")
TILES = ("48x48x96", "64x128x128", "96x160x192", "128x128x256", "16x1024x32", "32x512x64", "256x64x80")


@dataclass(frozen=True)
class Question:
    """One call of `tune`. `simulate` takes `flags` too; only `tune` takes `search`."""

    kernel: str
    problem: object
    flags: str
    search: str = ""
    m_flag: str = ""
    is_table: bool = False
    max_kernels: int = 0

    def __str__(self):
        return " ".join(f"tune {self.m_flag} {self.flags} {self.search}".split())


@dataclass
class Answer:
    """What `tune` said, and what is wrong with it."""

    question: Question
    problem: object
    lines: list[str]
    printed: dict
    broken_rules: list[str] = field(default_factory=list)
    baseline_mismatches: list[str] = field(default_factory=list)
    time_mismatches: list[str] = field(default_factory=list)

    @property
    def faults(self):
        return [*self.broken_rules, *self.baseline_mismatches, *self.time_mismatches]


def questions(kernel, count, seed=1):
    """Draw questions for one framework. A shorter list is the start of a longer one."""
    draw = random.Random(f"{kernel} {seed}")
    return [_question(kernel, draw) for _ in range(count)]


def _question(kernel, draw):
    # Most questions for a narrow kernel keep to what it was written for, or few answers would be buildable.
    is_950 = draw.random() < {"catlass": 0.4, "tilelang": 0.5}.get(kernel, 0.1)
    is_wide = kernel == "catlass" or (kernel == "tilelang" and is_950)

    def strays(chance_if_wide):
        return draw.random() < (chance_if_wide if is_wide else 0.1)

    soc = draw.choice(ASCEND_950 if is_950 else A2_AND_A3)
    usual_types = FLOATS[:1] if kernel in ("pto", "huawei-csl") else FLOATS
    types = (TYPES_950 if is_950 else A2_TYPES) if strays(0.8) else usual_types
    dtype, out_dtype = draw.choice(types).split(":")
    flags = [f"--kernel {kernel} --soc {soc} --dtype {dtype} --out-dtype {out_dtype}"]

    has_masks = is_wide or kernel.startswith(("catlass", "triton"))
    is_ragged = draw.random() < (0.4 if has_masks else 0.1)
    m = draw.choice([64] * has_masks + [128, 256, 512, 768, 1280, 2048, 4096])
    n = draw.choice([256, 512, 1280, 2048, 4096, 7168])
    k = draw.choice([512, 1024, 2048, 4096, 7168, 16384])
    if is_ragged:
        m, n, k = draw.randint(1, m), n - 8 * draw.randrange(20), k - 8 * draw.randrange(20)
    form = draw.choice(["batch", "rows", "rows", "depths"]) if strays(0.35) else "plain"
    groups = ",".join(str(64 * draw.randint(1, 12) - is_ragged * draw.randrange(60)) for _ in range(4))
    m_flag = f"--group-rows {groups}" if form == "rows" else f"-m {m}"
    flags += [f"-n {n}", f"--group-depths {groups}" if form == "depths" else f"-k {k}"]
    flags += ["--batch 3"] * (form == "batch")
    flags += [f"--a-layout {draw.choice(['mk', 'km'])}"] * strays(0.25)
    flags += [f"--b-layout {draw.choice(['kn', 'nk', 'nz'])}"] * strays(0.4)
    bias, accumulate = strays(0.15), draw.random() < 0.02
    flags += ["--bias"] * bias + ["--accumulate"] * accumulate

    cores = l2sim.load_soc(soc).cores
    problem = rules["Problem"](m, n, k, dtype, out_dtype, "", "", form, bias, accumulate, is_950, cores)
    searches = ["", "", "--tiles", "--tiles", "--tiles"]
    if form == "plain":
        searches += ["--tiles --vary split_k=1,auto"] * 2 * kernel.startswith("catlass")
        searches += ["table"] * (has_masks or draw.random() < 0.3)
    search = draw.choice(searches)
    # A search avoids what cannot be built. A tile of the user's own shows whether l2sim knows why it cannot.
    if not search and draw.random() < (0.4 if has_masks else 0.2):
        flags.append(f"--tile {draw.choice(TILES)}")
    # The event engine is slow, so it gets a few of the smallest questions.
    is_small = not search and m * n * k < 2**31 and draw.random() < 0.5
    flags.append(f"--engine {'event' if is_small else 'analytic'}")
    if search != "table":
        return Question(kernel, problem, " ".join(flags), search, m_flag)
    most = draw.choice([0, 0, 2, 3])
    search = f"--max-kernels {most}" if most else ""
    return Question(kernel, problem, " ".join(flags), search, f"-m 1:{max(m, 256)}", True, most)


class Refused(Exception):
    """l2sim ended with an error message."""


def _run(command):
    out, err = io.StringIO(), io.StringIO()
    try:
        with redirect_stdout(out), redirect_stderr(err):
            l2sim_main([*command.split(), "--json"])
    except SystemExit as ended:
        if ended.code:
            raise Refused(" ".join(err.getvalue().split())) from None
    return json.loads(out.getvalue())


def _mismatches(flags, time_us):
    try:
        simulated_us = _run(f"simulate {flags}")["time_us"]
    except Refused as refusal:
        return [f"simulate {flags} is refused: {refusal}"]
    if math.isclose(simulated_us, time_us, rel_tol=1e-9):
        return []
    return [f"simulate {flags} gives {simulated_us:.3f} us, and tune said {time_us:.3f} us"]


def answers(question):
    """Ask the question and check each answer. Raises Refused if `tune` will not take the question."""
    found = _run(f"{question} --workers 1")
    if not question.is_table:
        printed = found["recommended"] | {"baseline_time_us": found["baseline"]["time_us"]}
        problem = replace(question.problem, a_layout=found["a_layout"], b_layout=found["b_layout"])
        return [checked(Answer(question, problem, printed["lines"], printed), question.m_flag, [problem.m])]

    lines = {kernel["kernel_index"]: kernel["lines"] for kernel in found["kernels"]}
    ranges = []
    for row in found["ranges"]:
        problem = replace(question.problem, m=row["m"], a_layout=row["a_layout"], b_layout=row["b_layout"])
        answer = Answer(question, problem, lines[row["kernel_index"]], row)
        ranges.append(checked(answer, f"-m {row['m']}", [row["m_min"], row["m"], row["m_max"]]))
    if question.max_kernels and len(lines) > question.max_kernels:
        ranges[0].broken_rules.append(f"the table needs {len(lines)} kernels")
    return ranges


def checked(answer, m_flag, sizes_of_m):
    """Note what is wrong with the answer, which must build at each of these sizes, and return it."""
    question, printed = answer.question, answer.printed
    flags = f"{m_flag} {question.flags}"
    answer.baseline_mismatches += _mismatches(flags, printed["baseline_time_us"])
    answer.time_mismatches += _mismatches(f"{flags} {printed['flags']}", printed["time_us"])
    if not printed["buildable"]:
        return answer
    for m in sorted(set(sizes_of_m)):
        problem = replace(answer.problem, m=m)
        answer.broken_rules += rules["broken_rules"](
            question.kernel, problem, answer.lines, printed["paste"], printed["block_dim"]
        )
    if question.kernel.startswith("catlass"):
        if not any(printed["paste"] in line for line in answer.lines):
            answer.broken_rules.append("the kernel's lines lack the order that was simulated")
        # CATLASS decides the number of slices itself, so the time must be the time with that number.
        slices = rules["catlass_slices"](answer.problem, answer.lines)
        if slices > 1 or "--split-k" in printed["flags"]:
            sliced = f"{flags} {printed['flags']} --split-k {slices}"
            answer.broken_rules += _mismatches(sliced, printed["time_us"])
    return answer


def main(argv=None):
    # The tests load this file by its path, and so cannot import its neighbours.
    from harness import parser_for, report

    parser = parser_for(__doc__)
    parser.add_argument("count", nargs="?", type=int, default=30)
    parser.add_argument("seed", nargs="?", type=int, default=1)
    options, totals = parser.parse_args(argv), defaultdict(Counter)
    for kernel in KERNELS[:2] if options.small else KERNELS:
        count = 1 if options.small else options.count * SHARES.get(kernel, 1)
        for question in questions(kernel, count, options.seed):
            try:
                found = answers(question)
            except Refused as refusal:
                totals[kernel]["refused"] += 1
                print(f"Refused: l2sim {question}\n    {refusal}")
                continue
            for answer in found:
                totals[kernel].update(
                    answers=1,
                    buildable=answer.printed["buildable"],
                    broken=bool(answer.broken_rules),
                    baseline=bool(answer.baseline_mismatches),
                    time=bool(answer.time_mismatches),
                )
                if answer.faults:
                    print(f"Wrong: l2sim {question}", *dict.fromkeys(answer.faults), sep="\n    ", flush=True)

    totals["all"] = sum(totals.values(), Counter())
    columns = {
        "answers": "Answers",
        "buildable": "Marked as buildable",
        "broken": "Break a rule",
        "baseline": "Baseline differs from `simulate`",
        "time": "Time differs from `simulate`",
        "refused": "Questions refused",
    }
    rows = [(kernel, *(counts[key] for key in columns)) for kernel, counts in totals.items()]
    report(
        options, "answers", f"answers.py {options.count} {options.seed}", ("Kernel", *columns.values()), rows
    )
    return any(totals["all"][key] for key in ("broken", "baseline", "time"))


if __name__ == "__main__":
    sys.exit(main())
