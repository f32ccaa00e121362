"""The default and the verbose screens of every command but `tune` and `simulate`."""

import csv
import shlex
from pathlib import Path

import pytest
from internals import MIB, Study, Totals

import l2sim

SIZES = "-m 512 -n 1024 -k 1024"
SIZE = f"size {SIZES} --set l2_size=6MiB --set cores=4 --engine analytic --workers 1"
SWEEP = f"sweep {SIZES} --set cores=4 --vary l2_size=1MiB,8MiB --workers 1"
PROFILE = (
    "Op Name,OP Type,Task Type,Task Duration(us),Block Dim,Input Shapes,Input Data Types,Output Shapes,"
    "Output Data Types,aic_mac_ratio,aic_mte2_ratio\n"
)
OWN_KERNEL = "my_gemm,my_gemm,AI_CORE,30,8,N/A,N/A,N/A,N/A,0.85,0.93\n"
CANNS_KERNEL = 'aclnnMatmul,MatMulV3,AI_CORE,20,2,"16,256;512,256",DT_BF16;DT_BF16,"16,512",DT_BF16,0.1,0.9\n'


@pytest.fixture(autouse=True)
def _in_a_folder_with_times(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    slow = l2sim.load_soc("910B4", launch_us=12)
    rows = (
        f"256,512,{k},cold,{l2sim.simulate(l2sim.Gemm(m=256, n=512, k=k), slow).time_us}\n"
        for k in (512, 1024, 2048)
    )
    Path("my times.csv").write_text("m,n,k,start,time_us\n" + "".join(rows))
    Path("ranked.csv").write_text("m,n,k,width,time_us\n512,1024,1024,1,20\n512,1024,1024,2,21\n")
    Path("op_summary_1.csv").write_text(PROFILE + OWN_KERNEL)
    Path("op_summary_2.csv").write_text(PROFILE + CANNS_KERNEL)


def screen(cli, command):
    return cli.text("", *shlex.split(command))


def words(text):
    return " ".join(text.split())


def suggested(text):
    """Return the lines under "Next step" that are commands of l2sim, or flags to add."""
    lines = text.partition("\nNext step")[2].partition("\nNote")[0].splitlines()[1:]
    return [line.strip() for line in lines if line.strip().startswith(("l2sim ", "--"))]


def follow(cli, command):
    return screen(cli, command.removeprefix("l2sim "))


@pytest.mark.parametrize(
    ("command", "detail"),
    [
        (f"advise {SIZES} --set kernel.buffers=1", "These checks found nothing wrong"),
        (f"recipe {SIZES}", "strips of B that fit"),
        (SIZE, "256 KiB"),
        (f"confirm {SIZES} --write-candidates mine.csv", "predicted (us)"),
        ("confirm --times ranked.csv", "Spearman"),
        (f"profile op_summary_1.csv {SIZES}", "fixpipe"),
        ("validate 'my times.csv' --soc 910B4", "roofline"),
        ("calibrate 'my times.csv' --soc 910B4", "undecided"),
    ],
)
def test_a_screen_is_short_and_ends_alike_and_verbose_adds_the_details(cli, command, detail):
    short, long = screen(cli, command), screen(cli, f"{command} --verbose")
    assert len(short.splitlines()) <= 28
    assert 0 < short.index("\nCause ") < short.index("\nHow sure ") < short.index("\nNext step ")
    assert detail not in short
    assert detail in long


@pytest.mark.parametrize(
    ("command", "detail"),
    [("socs", "L2 ways"), ("socs 910B2", "[1]"), ("order -m 256 -n 512 --set cores=3", "busiest core has 2")],
)
def test_a_listing_has_no_cause(cli, command, detail):
    assert "Cause" not in screen(cli, command)
    assert detail not in screen(cli, command)
    assert detail in screen(cli, f"{command} -v")


@pytest.mark.parametrize(
    ("command", "kept"),
    [
        (
            f"recipe {SIZES} --soc 910B4 --set l2_size=48MiB --width 2",
            "l2_size=48MiB --schedule n-group:width=2",
        ),
        (f"profile op_summary_1.csv {SIZES} --kernel catlass --start warm", "--kernel catlass --start warm"),
        ("profile op_summary_2.csv --soc 910B4", "--soc 910B4 --kernel catlass"),
        ("validate 'my times.csv' --soc 910B4", "calibrate 'my times.csv' --soc 910B4"),
        ("calibrate 'my times.csv' --soc 910B4 -o 'my board.toml'", "-k 2048 --soc 'my board.toml'"),
        ("confirm --times ranked.csv --soc 910B4 --start cold", "ranked.csv --soc 910B4 --start cold"),
    ],
)
def test_the_suggested_command_keeps_the_users_flags_and_runs(cli, command, kept):
    (step,) = suggested(screen(cli, command))
    assert kept in step
    follow(cli, step)


def test_advice_leads_to_a_kernel_without_findings_and_then_to_a_search_of_tiles(cli):
    command = "advise -m 128 -n 256 -k 1024 --set cores=1 --soc 910B4"
    (flags,) = suggested(screen(cli, f"{command} --set kernel.buffers=1"))
    mended = screen(cli, f"{command} --set kernel.buffers=1 {flags}")
    assert "No findings" in mended
    (step,) = suggested(mended)
    assert step.startswith("l2sim tune --tiles")
    follow(cli, step)


def test_the_commands_after_writing_candidates_run_once_the_times_are_in(cli):
    text = screen(
        cli, f"confirm {SIZES} --soc 910B4 --schedule row-major --write-candidates a.csv --script a.py"
    )
    assert "python a.py" in text
    with open("a.csv", newline="") as file:
        rows = [row | {"time_us": 22} for row in csv.DictReader(file)]
    with open("a.csv", "w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    check, calibrate = suggested(text)
    assert "Verdict" in follow(cli, check)
    assert "Ascend910B4, fitted to" in follow(cli, calibrate)


def test_several_shapes_get_a_row_each(cli, stand_in_devices):
    Path("shapes.csv").write_text("m,n,k\n256,1024,512\n512,1024,512\n")
    command = "confirm --device stand-in --shapes shapes.csv --schedule row-major --rounds 5"
    assert "measured (us)" not in screen(cli, command)
    assert screen(cli, f"{command} -v").count("measured (us)") == 2
    assert "calibrate" not in screen(cli, command)  # These are not the times of an Ascend board.


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [
        ("-n 4096 -k 1024", "never gives more than 5"),
        ("-n 512 -k 1024", "N has only 2 tiles"),
        ("-n 4096 -k 1024 --set l2_size=768KiB", "cannot be less than 1"),
        ("-n 4096 -k 1024 --set l2_size=3MiB", "room for 3 strips of B (512 KiB each). How sure"),
    ],
)
def test_the_recipe_names_what_bounds_its_width(cli, sizes, reason):
    assert reason in words(screen(cli, f"recipe -m 1024 {sizes}"))


def test_a_sweep_compares_its_ends_and_suggests_retuning_only_where_it_can(cli):
    text = words(screen(cli, SWEEP))
    assert "The fastest point is l2_size = 8 MiB" in text
    assert "and the fastest reads 3 MiB" in text
    assert "add --retune" in text
    for flags in ("--retune --engine analytic", "--vary width=1,2", "--kernel cann"):
        assert "add --retune" not in words(screen(cli, f"{SWEEP} {flags}"))


def test_points_with_different_work_are_compared_by_their_rate(cli):
    text = screen(cli, "sweep -n 1024 -k 1024 --vary m=128,1024 --engine analytic")
    assert "The fastest point is m = 1024" in text
    assert "longer" not in text


@pytest.mark.parametrize(
    ("times_us", "is_flat"), [((103.5, 102.9, 102.5, 100), True), ((150, 101, 100, 100), False)]
)
def test_size_explains_its_answer_and_warns_of_a_flat_curve(cli, monkeypatch, times_us, is_flat):
    def evaluate(self, point, *rest):
        size_mib = point.get("l2_size", 4 * MIB) // MIB
        return Totals({"default": times_us[size_mib - 1]}, memory_read_bytes=12 * MIB // size_mib)

    monkeypatch.setattr(Study, "evaluate", evaluate)
    text = words(screen(cli, f"{SIZE} --l2-sizes 1MiB:4MiB:1MiB"))
    assert "Smallest L2: 2 MiB" in text
    assert "from 4 MiB to 1 MiB, the traffic with memory grows from 3 MiB to 12 MiB" in text
    assert ("The curve is flat here" in text) == ("anywhere from 1 MiB to 4 MiB" in text) == is_flat


@pytest.mark.parametrize(
    "values", ["--l2-sizes 5MiB,6MiB", "--l2-sizes 256KiB", "--find bandwidth --bandwidths 10GB/s"]
)
def test_size_suggests_more_values_when_its_answer_is_at_an_end(cli, values):
    (flags,) = suggested(screen(cli, f"{SIZE} {values}"))
    screen(cli, f"{SIZE} {values} {flags}")
