"""Reading a kernel from its source, and patching that source. Every source here was written for the tests."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import l2sim

CASES = Path(__file__).parent / "cases" / "kernel_sources"
WIDE, TALL = {"m": 512, "n": 2048, "k": 512}, {"m": 2048, "n": 512, "k": 512}
# This problem's weights overflow the small L2, so a search advises another order.
TUNE = "tune -m 1024 -n 4096 -k 2048 --set l2_size=12MiB --engine analytic --workers 1"
TOOLS = [["git", "apply"], ["patch", "-p1"]]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def source(name, *changes):
    """Copy one of the cases here, with each pair of texts replaced, and return its path."""
    text = next(CASES.glob(f"{name}*")).read_text(encoding="utf-8")
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    Path(name).write_text(text, encoding="utf-8")
    return Path(name)


def choice(read, schedule=None, **changes):
    return SimpleNamespace(kernel=read.kernel.replace(**changes), schedule=schedule or str(read.schedule))


def apply(diff, tool=TOOLS[0], folder="."):
    if not shutil.which(tool[0]):
        pytest.skip(f"{tool[0]} is not installed")
    subprocess.run(tool, input=diff, cwd=folder, check=True, capture_output=True)


@pytest.mark.parametrize(("sizes", "order"), [(WIDE, "n-group:width=3"), (TALL, "m-group:width=3")])
def test_a_catlass_source_is_simulated_as_its_flags_would_be(sizes, order):
    read = l2sim.read_kernel(source("branches.cpp"), **sizes)
    assert (str(read.schedule), read.ignored) == (order, {})
    by_flags = l2sim.simulate(l2sim.Gemm(**sizes, b_layout="nk"), schedule=order, kernel="catlass")
    assert l2sim.simulate(read.gemm, read.soc, read.schedule, kernel=read.kernel).time_us == by_flags.time_us


def test_a_branch_that_cannot_be_decided_is_named():
    read = l2sim.read_kernel(source("branches.cpp"))
    assert "shape.m() > shape.n()` on line 24" in read.ignored["other kernels"]
    with pytest.raises(l2sim.InputError, match="does not fix M, N, K"):
        read.gemm  # noqa: B018


def test_library_defaults_macros_and_the_chip_of_a_950_source():
    read = l2sim.read_kernel(source("tla_950.cpp"), **WIDE)
    assert (read.soc.family, read.kernel.tile, read.kernel.l0_depth) == ("a5", "256x256x128", 64)
    assert (read.gemm.dtype, read.gemm.output_dtype, read.gemm.b_layout) == ("bf16", "fp32", "nk")
    assert (str(read.schedule), read.kernel.l1_stages, read.kernel.unit_flag) == (
        "m-group:width=1",
        (2, 2),
        True,
    )
    assert "options.wide" in read.ignored["other kernels"]
    assert "DEPTH" in read.ignored["macros"]


def test_a_given_type_chooses_among_the_kernels():
    read = l2sim.read_kernel(source("tla_950.cpp"), dtype="half", **WIDE)
    assert (read.kernel.tile, read.gemm.b_layout) == ("128x256x256", "kn")
    assert "other kernels" not in read.ignored


def test_a_source_for_another_chip():
    with pytest.raises(l2sim.InputError, match=r"written for the 950: tile 256x256x128 needs .* L0C"):
        l2sim.read_kernel(source("tla_950.cpp"), "910B2", **WIDE)
    read = l2sim.read_kernel(source("branches.cpp"), "Ascend950PR_9599", **WIDE)
    assert "written for A2 and A3" in read.ignored["architecture"]
    with pytest.raises(l2sim.InputError, match="written for A2 and A3"):
        read.patch(choice(read, "n-group:width=2"))


ROWS = "constexpr uint32_t kRows = 128;"


@pytest.mark.parametrize(
    "text",
    [
        "#define HALF(x) ((x) / 2)\nconstexpr uint32_t kRows = HALF(0x80u);",
        "#define SUM 16 + 24\nconstexpr uint32_t kRows = SUM * 2;",
        "#if 0\nconst int kRows = 1;\n#elif CATLASS_ARCH == 2201\nconst int kRows = 64;\n#else\n{\n#endif",
        "/* constexpr uint32_t kRows = 32; */ enum { kNone = 63, kRows };",
        "namespace a { constexpr int v = 32; } namespace b { constexpr int v = 64; } const int kRows = b::v;",
        "template <int N = 8> struct S { static constexpr int v = N * N; }; constexpr int kRows = S<>::v;",
        "template <class T> struct S { enum { v = 1 }; }; template <> struct S<half> { enum { v = 64 }; };"
        "constexpr int kRows = S<half>::v;",
        "template <class T> constexpr int kBytes = sizeof(T); constexpr int kRows = 128 / kBytes<half>;",
        "constexpr int Rows(int n) { if (n > 2) { return 64; } return 1; } constexpr int kRows{Rows(3)};",
        '#include "sides.h"',
    ],
)
def test_a_constant_is_followed_as_the_compiler_would(text):
    Path("sides.h").write_text("#pragma once\nconstexpr int kRows = 64;\n")
    assert l2sim.read_kernel(source("branches.cpp", ROWS, text), **WIDE).kernel.tile == "64x256x256"


def test_an_alias_in_an_inner_block_does_not_leak():
    inner = "    { using Panel = GemmShape<16, 16, 16>; }\n    using Step"
    assert l2sim.read_kernel(source("branches.cpp", "    using Step", inner), **WIDE).kernel.tile_m == 128


def test_a_variable_that_changes_decides_no_branch():
    test = "bool tall = false; Parse(tall);\n    if (tall)"
    read = l2sim.read_kernel(source("branches.cpp", "if (shape.m() > shape.n())", test), **WIDE)
    assert "`tall`" in read.ignored["other kernels"]


POLICY, KERNEL = "MmadAtlasA2Pingpong<true>", "BasicMatmul<Mmad, void, Order>"
GELU = (
    "Epilogue::BlockEpilogue<EpilogueAtlasA2ElemWiseNoSource, Activations, Activations, TileElemWiseGelu<>>"
)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ((POLICY, "MmadAtlasA2Pingpong<>"), {"unit_flag": False}),
        (
            (POLICY, "MmadAtlasA2PreloadAsync<1, 2, 4, 2, 1, false, true>"),
            {"preload": True, "shuffle_k": True, "l0a_buffers": 4, "l0b_buffers": 2},
        ),
        (("::GemmIdentity", "::SplitkGemmIdentity", "BasicMatmul", "SplitkMatmul"), {"split_k": "auto"}),
        (
            ("::GemmIdentity", "::StreamkGemmIdentity", "BasicMatmul", "StreamkMatmul"),
            {"schedule": "stream-k:width=3,direction=1"},
        ),
        ((KERNEL, f"MatmulActivation<Mmad, {GELU}, Order>"), {"epilogue": "Gelu", "epilogue_passes": 7}),
        (("Weights, Activations>", "Weights, Activations, Gemm::GemmType<float>>"), {"bias": True}),
        (("(stream, cores);\n}", "(stream, 12);\n}"), {"block_dim": 12}),
    ],
)
def test_what_catlass_templates_mean(changes, expected):
    read = l2sim.read_kernel(source("branches.cpp", *changes), **WIDE)
    assert {key: read.read[key] for key in expected} == expected


def test_groups_come_from_the_caller():
    path = source("branches.cpp", "BasicMatmul", "GroupedMatmulSliceM")
    assert "--group-rows" in l2sim.read_kernel(path, **WIDE).ignored["group_rows"]
    read = l2sim.read_kernel(path, group_rows=[600, 600], n=1024, k=512)
    assert (read.gemm.group_rows, str(read.schedule), read.ignored) == ((600, 600), "m-group:width=3", {})


def test_the_full_load_swizzle_gives_each_core_consecutive_tiles():
    read = l2sim.read_kernel(source("branches.cpp", "Swizzle<kOffset, 0>", "SwizzleL1FullLoad<>"), **TALL)
    runs = [run.tolist() for run in read.schedule.function(2, 3, cores=4)]
    assert runs == [[[0, 0], [0, 1]], [[0, 2], [1, 2]], [[1, 1]], [[1, 0]]]


def test_a_static_kernel_of_pto_isa():
    read = l2sim.read_kernel(source("static_pto.cpp"))
    assert read.gemm == l2sim.Gemm(m=1024, n=1024, k=512, out_dtype="fp32", a_layout="mk", b_layout="nk")
    assert (read.kernel.tile, read.kernel.block_dim, read.ignored) == ("128x256x128", 8, {})
    assert str(read.schedule) == "spmd:core_m=256,core_n=512,inner=m,rounds=1"
    with pytest.raises(l2sim.InputError, match=r"needs another kernel.*kernels/python/gemm"):
        read.patch(choice(read, "n-group:width=2"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("settings.h", "constexpr int {};"),
        ("bench.py", "from gemm_builder import build\nbuild({})"),
    ],
)
def test_the_constants_of_pto_isa_are_enough(name, text):
    constants = "m=512, n=2048, k=1024, baseM=64, baseK=32, baseN=256, stepKa=4, stepKb=8, swizzleCountN=1"
    Path(name).write_text(text.format(constants))
    read = l2sim.read_kernel(name)
    assert (read.gemm.n, read.kernel.tile, read.kernel.b_depth_ratio) == (2048, "64x256x128", 2)
    assert list(read.ignored) == ["instructions"]
    apply(read.patch(choice(read, "n-group:width=4")).diff)
    assert Path(name).read_text() == text.format(constants.replace("N=1", "N=4"))


def test_the_aliases_that_tune_prints_can_be_read_back():
    gemm = l2sim.Gemm(**WIDE, dtype="bf16")
    best = l2sim.tune(gemm, kernel="catlass-preload", engine="analytic", workers=1).recommended
    Path("aliases.h").write_text("\n".join(best.lines))
    read = l2sim.read_kernel("aliases.h", **WIDE)
    assert (read.gemm.dtype, read.kernel.preload, read.ignored) == ("bf16", True, {})
    assert not read.patch(best).diff


def test_a_given_size_replaces_only_its_own_use_of_a_constant():
    read = l2sim.read_kernel(source("static_pto.cpp"), m=4096)
    assert (read.gemm.m, read.gemm.n, read.read["m"], read.schedule.core_m) == (4096, 1024, 1024, None)
    assert read.ignored.keys() == {"m", "singleCoreM and singleCoreN"}


PLACE = "core // across * rows, core % across * columns"
BANDS = "(core // (2 * across) * 2 + core % 2) * rows, core % (2 * across) // 2 * columns"
SWIZZLE = "core = T.use_swizzle(core, M, N, K, rows, columns, 5)\n            top,"


@pytest.mark.parametrize(
    ("changes", "order"),
    [
        ((), "row-major"),
        ((PLACE, "core % (M // rows) * rows, core // (M // rows) * columns"), "m-group:width=8"),
        ((PLACE, BANDS), "m-group:width=2,zigzag=false"),
        (("top, left =", f"{SWIZZLE} left ="), "m-group:width=5"),
        ((PLACE, "core // across * rows, (core * 3) % across * columns"), None),
    ],
)
def test_the_order_of_a_tilelang_kernel_follows_from_its_indices(changes, order):
    read = l2sim.read_kernel(source("rows.py", *changes), n=2048)
    assert read.gemm == l2sim.Gemm(
        m=1024, n=2048, k=512, dtype="bf16", out_dtype="fp32", a_layout="mk", b_layout="nk"
    )
    assert (read.kernel.tile, read.kernel.buffers, read.read.get("schedule")) == ("128x128x64", 2, order)
    assert ("order" in read.ignored) == (order is None)


def test_a_tile_that_depends_on_a_size_follows_the_given_size():
    path = source("rows.py", "    across =", "    rows = 256 if M > 2000 else rows\n    across =")
    assert [l2sim.read_kernel(path, m=m).kernel.tile_m for m in (1024, 2048)] == [128, 256]


def test_a_source_is_never_run():
    l2sim.read_kernel(source("rows.py", "SIZE = 1024", "SIZE = 1024\nopen('ran', 'w').close()"))
    assert not Path("ran").exists()


def test_a_tilelang_kernel_for_the_950():
    read = l2sim.read_kernel(source("scheduled_950.py"))
    assert (read.soc.family, read.kernel.buffers, read.kernel.bypass, read.kernel.block_dim) == (
        "a5",
        3,
        ("b",),
        32,
    )
    assert (read.schedule.group_m, read.schedule.xor_n, read.schedule.snake) == (4, True, False)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("branches.cpp", ("BlockMmad<", "Copy<"), "no matmul was found"),
        ("branches.cpp", (ROWS, '#include "elsewhere.h"'), "tile_m, which is kRows on line 13"),
        ("branches.cpp", ("256, 256>;", "256, 256;"), "line 13|no matmul"),
        ("branches.cpp", ("    }\n}\n", ""), "cut short"),
        ("branches.cpp", (ROWS, f"#ifdef A\n{ROWS}"), "has no #endif"),
        ("branches.cpp", (POLICY, "MmadOfMyOwn<true>"), "DispatchPolicy MmadOfMyOwn"),
        ("branches.cpp", ("<Mmad, void", "<Mmad, Mmad"), "2 matmuls"),
        ("branches.cpp", ("<half, layout::ColumnMajor>", "<double, layout::ColumnMajor>"), "B is double"),
        ("branches.cpp", ("kOffset = 3", "kOffset = 0"), "offset from 1"),
        ("branches.cpp", ("    if (shape", "    if (shape.k() > 256) { return; }\n    if (shape"), "line 24"),
        (
            "branches.cpp",
            (
                ROWS,
                "#define A0 1 1 1 1\n"
                + "".join(f"#define A{i + 1} A{i} A{i} A{i} A{i}\n" for i in range(12))
                + "A12",
            ),
            "limit of 300,000",
        ),
        ("rows.py", (", is_npu=True", ", threads=128"), "for a GPU"),
        ("rows.py", ("depth=64", "depth=tuned()"), "the result of tuned on line 29.* without running"),
        ("rows.py", ("SIDE = 128", "SIDE = 128\nSIDE //= os.cpu_count()"), "without running"),
        ("rows.py", ("SIDE = 128", "SIDE = 0"), "tile_m is 0"),
        ("rows.py", ("SIZE = 1024", "SIZE = ("), "not valid Python.*line 5"),
        ("rows.py", ("T.gemm_v0", "T.add"), "no matmul was found"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(name, changes, cause):
    with pytest.raises(l2sim.InputError, match=f"^{name}: .*({cause})"):
        l2sim.read_kernel(source(name, *changes), **WIDE)


@pytest.mark.parametrize("name", ["branches.cpp", "tla_950.cpp", "static_pto.cpp", "rows.py", "builder.py"])
@settings(settings.get_profile("brief"))
@given(place=st.floats(0, 1), length=st.integers(1, 12))
def test_a_damaged_source_is_read_or_refused(name, place, length):
    text = (path := source(name)).read_text(encoding="utf-8")
    start = int(place * len(text))
    path.write_text(text[:start] + text[start + length :], encoding="utf-8")
    try:
        outcome = l2sim.read_kernel(path, **WIDE).read["file"]
    except l2sim.InputError as error:
        outcome = str(error)
    assert outcome.startswith(name)


@pytest.mark.parametrize("tool", TOOLS, ids=lambda tool: tool[0])
@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.rstrip().encode("gbk"),
    ],
    ids=["plain", "crlf-bom", "gbk-unterminated"],
)
@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("branches.cpp", "<kOffset, 1>", "<2, 1>"),
        (
            "rows.py",
            "top, left =",
            "core = T.use_swizzle(core, M, N, K, rows, columns, off=2, dir=1)\n            top, left =",
        ),
    ],
)
def test_a_patch_changes_only_its_bytes(name, old, new, encode, tool):
    text = source(name).read_text(encoding="utf-8")
    (path := Path(f"我的 {name}")).write_bytes(encode(text))
    read = l2sim.read_kernel(path, **WIDE)
    apply(read.patch(choice(read, "n-group:width=2")).diff, tool)
    assert path.read_bytes() == encode(text.replace(old, new))


@pytest.mark.parametrize(
    ("name", "order", "changes", "lines"),
    [
        (
            "branches.cpp",
            None,
            {"tile": "256x128x256"},
            ["constexpr uint32_t kRows = 256;", "<kRows, 128, 256>;"],
        ),
        ("tla_950.cpp", "n-group:width=1", {"tile_k": 64}, ["#define DEPTH 64", "Swizzle<1, 1>>;"]),
        (
            "tla_950.cpp",
            None,
            {"tile_m": 96, "b_buffers": 3},
            ["<Arch, true, 0, 1, 0, 2, 3>", "Shape<tla::Int<96>, _256"],
        ),
        ("rows.py", None, {"tile_n": 256, "buffers": 3}, ["num_stages=3", "512, SIDE, 256, depth=64)"]),
        (
            "builder.py",
            "n-group:width=4",
            {"tile_k": 128, "l0_depth": 32},
            ["baseK=32, baseN=256, stepKa=4, stepKb=4, swizzleCountN=4"],
        ),
        (
            "scheduled_950.py",
            "tilelang:group_m=8,xor_n=false",
            {"tile_m": 128},
            ["rows=128", "snake=True, group_m=8, xor_n=False,"],
        ),
    ],
)
def test_a_patched_source_is_the_chosen_kernel(name, order, changes, lines):
    read = l2sim.read_kernel(path := source(name), **WIDE)
    wanted = choice(read, order, **changes)
    patch = read.patch(wanted)
    assert len(patch.lines) == len(lines)
    assert all(part in line for part, line in zip(lines, patch.lines, strict=True))
    apply(patch.diff)
    again = l2sim.read_kernel(path, **WIDE)
    assert (again.kernel.tile, again.kernel.l1_stages) == (wanted.kernel.tile, wanted.kernel.l1_stages)
    assert not again.patch(wanted).diff


def test_a_tile_need_only_divide_the_given_sizes():
    read = l2sim.read_kernel(path := source("rows.py"), m=384)
    patch = read.patch(choice(read, tile_m=96))
    assert "may not divide" in patch.notes[-1]
    apply(patch.diff)
    assert l2sim.read_kernel(path, m=384).kernel.tile_m == 96
    with pytest.raises(l2sim.InputError, match="multiples of its tile"):
        l2sim.read_kernel(path)


def test_a_shared_constant_keeps_its_value():
    read = l2sim.read_kernel(source("branches.cpp", ROWS, f"{ROWS} constexpr int kSlots = kRows;"), **WIDE)
    patch = read.patch(choice(read, tile_m=64))
    assert [change.partition(": ")[2] for change in patch.changes] == ["kRows becomes 64"] * 2
    assert "kRows is also used on line 6" in patch.notes[0]


def test_a_tile_that_a_kernel_for_another_type_shares_is_refused():
    second = """Gemm::Kernel::BasicMatmul<
        Gemm::Block::BlockMmad<Policy, Panel, Step, Bytes, Bytes, Sums>, void, Order> second;
    matmul(stream"""
    types = "using Bytes = GemmType<int8_t, RowMajor>; using Sums = GemmType<int32_t, RowMajor>;\n" + ROWS
    read = l2sim.read_kernel(source("branches.cpp", "matmul(stream", second, ROWS, types), **WIDE)
    with pytest.raises(l2sim.InputError, match="also sets a kernel for another type"):
        read.patch(choice(read, tile_n=128))


def test_one_constant_for_two_sides_of_a_hand_written_kernel_is_refused():
    read = l2sim.read_kernel(source("rows.py", "columns, depth, kind", "_, depth, kind", "columns", "rows"))
    with pytest.raises(l2sim.InputError, match="sets both tile_n and tile_m"):
        read.patch(choice(read, tile_n=256))


def test_a_header_is_patched_from_outside_the_present_folder(tmp_path):
    Path("sides.h").write_text(ROWS)
    path = source("branches.cpp", ROWS, '#include "sides.h"').resolve()
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    read = l2sim.read_kernel(path, **WIDE)
    patch = read.patch(choice(read, tile_m=64))
    apply(patch.diff, folder=patch.folder)
    assert (tmp_path / "sides.h").read_text() == ROWS.replace("128", "64")
    with pytest.raises(l2sim.InputError, match="is an input"):
        patch.save(path)


@pytest.mark.parametrize(
    ("order", "changes", "example"),
    [
        ("stream-k", {}, "37_streamk"),
        (None, {"split_k": "auto"}, "09_splitk"),
        (None, {"a_buffers": 1}, "13_basic"),
    ],
)
def test_advice_for_another_kernel_names_its_example(order, changes, example):
    read = l2sim.read_kernel(source("branches.cpp"), **WIDE)
    with pytest.raises(
        l2sim.InputError, match=f"needs another kernel.*start from CATLASS's example {example}"
    ):
        read.patch(choice(read, order, **changes))


@pytest.mark.parametrize("name", ["branches.cpp", "rows.py"])
def test_the_screens_lead_from_a_source_to_an_applied_patch(cli, name):
    before = source(
        name, *(("Pipelined(K // depth, num_stages=2", "serial(K // depth") if name == "rows.py" else ())
    ).read_bytes()
    screen = cli.text(TUNE, "--from", name)
    assert "would not build" not in screen
    assert len(screen.splitlines()) <= 25
    command = next(line for line in screen.splitlines() if "--patch" in line)
    assert "git apply tuned.diff" in cli.text("", *shlex.split(command)[1:], "--workers", 1)
    assert Path(name).read_bytes() == before
    advised = cli.json(TUNE, "--from", name)["recommended"]["schedule"]
    apply(Path("tuned.diff").read_bytes())
    assert cli.json(TUNE, "--from", name)["source"]["read"]["schedule"] == advised
    assert "nothing to change" in cli.text(TUNE, "--from", name, "--patch", "again.diff")
    assert not Path("again.diff").exists()


@pytest.mark.parametrize("command", ["simulate", "advise --workers 1 --engine analytic"])
def test_the_other_commands_read_a_source(cli, command):
    command += f" --from {source('static_pto.cpp')} --tile 128x128x128"
    found = cli.json(command)["source"]
    assert (found["read"]["tile"], list(found["ignored"])) == ("128x256x128", ["tile"])
    screen = cli.text(command)
    assert "128x128x128" in screen.partition("Read ")[0]
    assert all(
        "--from static_pto.cpp" in line for line in screen.splitlines() if line.strip().startswith("l2sim ")
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--patch out.diff", "name that file with --from"),
        ("--from branches.cpp --patch branches.cpp", "is an input"),
        ("--from branches.cpp --kernel catlass", "leave --kernel out"),
        ("--from branches.cpp --dtype bf16 --patch out.diff", "its dtype is fp16"),
        ("--from missing.cpp", "cannot read missing.cpp"),
    ],
)
def test_flags_that_cannot_work_are_refused(cli, flags, cause):
    source("branches.cpp")
    assert cause in cli.error(f"{TUNE} {flags}")
    assert os.listdir() == ["branches.cpp"]
