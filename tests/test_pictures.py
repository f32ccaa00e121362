import re

import matplotlib
import numpy as np
import pytest
from internals import save_plot, write_text
from matplotlib.figure import Figure
from support import ROUND_CHIP

import l2sim

GEMM = l2sim.Gemm(m=512, n=2048, k=1024)
# Matplotlib would fail on this name, were it read as mathematics.
CHIP = ROUND_CHIP.replace(name=r"_$\nothing{$", cores=3, l2_size="3MiB", memory_bandwidth="100GB/s")
FAST = {"engine": "analytic"}
CHAIN = [GEMM, l2sim.Gemm(m=512, n=512, k=2048)]
STREAMS = [[l2sim.Read(0, 2**20, operand="$_{$"), l2sim.Write(2**20, 2**20)] * 2] * 2
PASSES = l2sim.load_kernel(separate="partial-sums", offsets=(32, 0, 0))
RESULTS = {
    "streams": lambda: l2sim.replay(STREAMS, CHIP),
    "link": lambda: l2sim.simulate_chain(CHAIN, CHIP)[1],
    "chain": lambda: l2sim.simulate_chain(CHAIN, CHIP),
    "passes": lambda: l2sim.simulate(GEMM, CHIP, kernel=PASSES),
    "stream sweep": lambda: l2sim.sweep(STREAMS, {"l2_size": "1MiB,3MiB"}, CHIP),
    "chain sweep": lambda: l2sim.sweep(l2sim.Chain(CHAIN), {"l2_size": "1MiB,3MiB", "cores": [2, 3]}, CHIP),
    "stream sizing": lambda: l2sim.size(STREAMS, CHIP, retune=False),
    "chain sizing": lambda: l2sim.size(l2sim.Chain(CHAIN), CHIP, retune=False),
    "launch": lambda: l2sim.simulate(GEMM, CHIP),
    "groups": lambda: l2sim.simulate(l2sim.Gemm(group_rows=(300, 0, 5), n=300, k=512), CHIP, start="warm"),
    "order": lambda: l2sim.order(GEMM.replace(batch=2), CHIP, "aswt"),
    "ranking": lambda: l2sim.tune(GEMM, CHIP, **FAST),
    "families": lambda: l2sim.tune(GEMM, CHIP, "all", **FAST),
    "sweep": lambda: l2sim.sweep(
        GEMM, {"l2_size": "4MiB,1MiB,2MiB", "cores": [2, 3]}, CHIP, spread=True, **FAST
    ),
    "shapes": lambda: l2sim.tune_shapes({"$_{$": GEMM, "small": GEMM.replace(m=16)}, CHIP, **FAST),
    "sizing": lambda: l2sim.size(GEMM, CHIP, find="all", retune=False, **FAST),
}
PICTURES = {
    "streams": [None],
    "link": [None, "occupancy", "roofline"],
    "chain": [None, "roofline"],
    "passes": [None, "occupancy", "roofline"],
    "stream sweep": [None],
    "chain sweep": [None],
    "stream sizing": [None],
    "chain sizing": [None],
    "launch": ["waves", "cores", "occupancy", "miss-curve", "roofline"],
    "groups": ["waves", "roofline"],
    "order": ["cores"],
    "ranking": ["widths"],
    "families": ["auto"],
    "shapes": ["gains"],
    "sweep": ["lines", "heat-map"],
    "sizing": ["l2", "bandwidth", "frontier", "upgrade"],
}


def drawn(kind, picture=None, **options):
    ax = Figure().add_subplot()
    assert l2sim.plot(RESULTS[kind](), picture, ax=ax, **options) is ax
    return ax


def lines_of(ax):
    return {line.get_label(): line for line in ax.lines}


@pytest.mark.parametrize(("kind", "picture"), [(kind, name) for kind in PICTURES for name in PICTURES[kind]])
def test_every_picture_renders_with_units_and_changes_no_global_setting(kind, picture):
    before = dict(matplotlib.rcParams.copy())
    ax = drawn(kind, picture)
    ax.figure.draw_without_rendering()
    assert "(simulated)" in ax.get_title("left")
    assert re.search(r"\(.+\)$", ax.get_xlabel())
    assert re.search(r"\(.+\)$", ax.get_ylabel()) or picture in ("upgrade", "auto", "gains")
    assert dict(matplotlib.rcParams.copy()) == before


def test_widths_has_each_time_the_recipe_and_the_cliff():
    ranking, lines = RESULTS["ranking"](), lines_of(drawn("ranking"))
    assert dict(lines["time"].get_xydata()) == {each.width: each.time_us for each in ranking.candidates}
    assert lines[f"baseline: {ranking.recipe.width}"].get_xdata() == [ranking.recipe.width]
    assert f"overflows L2 from width {ranking.cliffs['default']}" in lines


@pytest.mark.parametrize(
    ("options", "lines"),
    [({"kernel": "catlass"}, 2), ({"kernel": "triton"}, 1), ({"schedule": "row-major"}, 1)],
)
def test_every_width_is_drawn_whatever_the_framework(options, lines):
    ranking = l2sim.tune(l2sim.Gemm(m=1024, n=2048, k=512), engine="analytic", **options)
    times = [line for label, line in lines_of(l2sim.plot(ranking)).items() if label.startswith("time")]
    assert len(times) == lines
    assert all(list(line.get_xdata()[:4]) == [1, 2, 3, 4] for line in times)


@pytest.mark.parametrize("kind", ["launch", "passes"])
def test_tiles_are_coloured_by_their_core_or_wave(kind):
    cores = l2sim.order(GEMM, CHIP).cores
    places = {(m, n): (core, wave) for core, own in enumerate(cores) for wave, (_, m, n) in enumerate(own)}
    for index, picture in enumerate(("cores", "waves")):
        tiles = drawn(kind, picture).collections[0]
        corners = [tuple(path.vertices[0][::-1]) for path in tiles.get_paths()]
        assert list(tiles.get_array()) == [places[corner][index] for corner in corners]


@pytest.mark.parametrize(
    ("kind", "picture", "usable"),
    [
        ("streams", "waves", "occupancy"),
        ("streams", "roofline", "occupancy"),
        ("chain", "cores", "occupancy, roofline"),
        ("link", "miss-curve", "waves, cores, occupancy, roofline"),
        ("passes", "miss-curve", "waves, cores, occupancy, roofline"),
    ],
)
def test_a_picture_that_a_result_lacks_is_refused_with_those_that_it_has(kind, picture, usable):
    with pytest.raises(
        l2sim.InputError,
        match=f"picture is {picture}, which needs .*; this result has {usable}, reuse, optimum$",
    ):
        drawn(kind, picture)


def test_titles_name_the_work():
    titles = {
        kind: " ".join(drawn(kind).get_title("left").split()) for kind in ("link", "chain", "chain sweep")
    }
    assert titles["link"].startswith(f"{CHAIN[1]},")
    assert all(titles[kind].startswith(f"{CHAIN[0]} then {CHAIN[1]},") for kind in ("chain", "chain sweep"))


def test_the_miss_curve_marks_both_budgets():
    lines = lines_of(drawn("launch", "miss-curve"))
    assert lines["70% of L2: 2.1 MiB"].get_xdata()[0] == pytest.approx(2.1)
    assert "90% of L2: 2.7 MiB" in lines


def test_a_launch_lies_under_its_roofs():
    lines, result = lines_of(drawn("launch", "roofline")), RESULTS["launch"]()
    ((intensity, tflops),) = lines["this launch, per byte of memory"].get_xydata()
    assert tflops == result.tflops < lines["cube roof: 24.58 TFLOPS"].get_ydata()[0]
    assert intensity == result.flops / (result.memory_read_bytes + result.memory_write_bytes)


def test_the_heat_map_puts_each_point_in_its_cell():
    table = RESULTS["sweep"]().to_frame().pivot(index="cores", columns="l2_size", values="tflops")
    assert np.array_equal(drawn("sweep", value="tflops").images[0].get_array(), table)
    assert np.array_equal(
        drawn("sweep", "heat-map", x="cores", value="tflops").images[0].get_array(), table.T
    )


def test_a_heat_map_of_words_and_gaps_shows_the_fastest_of_a_third_key():
    vary = {"soc": [CHIP, ROUND_CHIP], "tile": "128x128x128,512x512x512", "width": [1, 4]}
    sweep = l2sim.sweep(GEMM, vary, **FAST)
    ax = l2sim.plot(sweep, ax=Figure().add_subplot())
    ax.figure.draw_without_rendering()
    assert ax.images[0].get_array()[0, 0] == min(row["time_us"] for row in sweep.rows[:2])
    assert [text.get_text() for text in ax.texts].count("cannot run") == 2


@pytest.mark.parametrize(("suffix", "magic"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("PDF", b"%PDF")])
def test_commands_draw_to_files(cli, tmp_path, suffix, magic):
    path = tmp_path / f"picture.{suffix}"
    cli.text("simulate -m 256 -n 512 -k 256 --picture roofline --plot", path)
    assert path.read_bytes().startswith(magic)


def test_a_failed_picture_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(self, path, **options):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    path = tmp_path / "picture.png"
    write_text(path, "old")
    monkeypatch.setattr(Figure, "savefig", fail)
    with pytest.raises(l2sim.InputError, match="No space"):
        save_plot(RESULTS["order"](), path)
    assert [file.read_text() for file in tmp_path.iterdir() if file.suffix != ".l2sim"] == ["old"]


def test_bad_requests_are_named(cli, tmp_path):
    command = "simulate -m 1 -n 1 -k 1"
    assert ".png" in cli.error(command, "--plot", tmp_path / "picture.doc")
    assert "cannot write" in cli.error(command, "--plot", tmp_path / "no" / "picture.png")
    assert "roofline" in cli.error(command, "--plot", tmp_path / "picture.png", "--picture", "roof")
    assert "--plot" in cli.error(command, "--picture", "roofline")
    with pytest.raises(l2sim.InputError, match="no picture"):
        l2sim.plot(GEMM)
    with pytest.raises(l2sim.InputError, match="option of the lines picture"):
        drawn("sweep", "lines", colour="red")


def test_occupancy_is_empty_if_everything_bypasses_l2():
    result = l2sim.replay([[l2sim.Read(0, 2**20, bypass=True)]], CHIP.replace(l2_bypass=True))
    ax = l2sim.plot(result, ax=Figure().add_subplot())
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["usable L2: 3 MiB"]
