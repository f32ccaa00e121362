"""A family's file makes plausible boards of a chip, and what the user set or calibrated narrows them."""

import pytest
from internals import assume, plausible, plausible_boards, preset_names, write_soc

from l2sim import InputError, load_soc
from l2sim.devices import with_figures

ROWS = """\
assume,clock,memory_bandwidth,store_bytes_per_cycle
default,1,1,1
default,0.5,,2
safe-capacity,1,1,0.5
other-memory,1,0.5,1
"""


@pytest.fixture
def family_file(tmp_path, monkeypatch):
    """Put ROWS in place of the a2 family's file, and return the path of that file."""
    monkeypatch.setattr(plausible, "FOLDER", tmp_path)
    (path := tmp_path / "a2.csv").write_text(ROWS)
    return path


def test_each_row_scales_the_chips_own_values_under_its_assumption(family_file):
    chip = load_soc("910B4")
    store = chip.store_bytes_per_cycle
    assert plausible_boards(chip) == [
        chip,
        chip.replace(clock="825MHz", store_bytes_per_cycle=2 * store),
        chip.replace(l2_capacity="safe", store_bytes_per_cycle=store / 2),
        chip.replace(memory_bandwidth=chip.other_memory_bandwidth_bytes_per_s / 2),
    ]


def test_whole_counts_stay_whole_and_absent_values_stay_absent(family_file):
    family_file.write_text("assume,cores,partition_bandwidth\ndefault,1.09,2\n")
    chip, board = plausible_boards(load_soc("910B4"))
    assert board == chip.replace(cores=22)


@pytest.mark.parametrize(
    ("key", "value"), [("clock", "1500MHz"), ("memory_bandwidth", "1TB/s"), ("l2_capacity", "full")]
)
def test_a_value_that_the_user_set_is_not_varied(key, value, family_file, tmp_path):
    (path := tmp_path / "mine.toml").write_text(f'extends = "910B4"\n{key} = "{value}"\n')
    for chip in (load_soc("910B4", **{key: value}), load_soc(path)):
        boards = plausible_boards(chip)
        assert {board.to_dict()[key] for board in boards} == {chip.to_dict()[key]}
        assert len({board.store_bytes_per_cycle for board in boards}) == 3


def test_calibrating_narrows_the_set(family_file, tmp_path):
    found = with_figures(load_soc("910B4"), "fitted", "my rows", memory_bandwidth="800GB/s", unsettled=())
    write_soc(tmp_path / "board.toml", found, "910B4")
    boards = plausible_boards(load_soc(tmp_path / "board.toml"))
    assert len(boards) == 3
    assert {(board.memory_bandwidth_bytes_per_s, board.l2_capacity) for board in boards} == {(8e11, "full")}


def test_a_chip_from_an_ini_is_varied_like_a_preset(family_file, tmp_path):
    (path := tmp_path / "chip.ini").write_text(
        "[version]\nSoC_version=Ascend999X\nShort_SoC_version=Ascend910B\n[SoCInfo]\nai_core_cnt=10\n"
        "l2_size=50331648\n[AICoreSpec]\ncube_freq=1000\n[AICoreMemoryRates]\nddr_rate=40\n"
    )
    assert {board.clock_hz for board in plausible_boards(load_soc(path))} == {1e9, 5e8}


@pytest.mark.parametrize("family", ["", "a5", "./a2"])
def test_a_chip_with_no_file_has_its_open_assumptions(family, family_file):
    chip = load_soc("910B4", family=family)
    assert plausible_boards(chip) == [
        chip,
        *(assume(chip, name) for name in ("safe-capacity", "run-ahead", "no-wait", "other-memory")),
    ]
    settled = chip.replace(unsettled="none")
    assert plausible_boards(settled) == [settled]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("assume,clock\nsafe,1", "assume is"),
        ("assume,clock\ndefault,-1", "clock is"),
        ("assume,clok\ndefault,1", "unknown soc setting"),
    ],
)
def test_a_bad_row_is_named(text, message, family_file):
    family_file.write_text(text)
    with pytest.raises(InputError, match=f"a2.csv, line 2: {message}"):
        plausible_boards(load_soc("910B4"))


def test_the_bundled_files_suit_every_preset():
    for chip in map(load_soc, preset_names()):
        assert plausible_boards(chip)[0] == chip


def test_socs_lists_what_differs_between_the_boards(family_file, cli):
    text = cli.text("socs 910B4 --plausible")
    assert "825 MHz" in text
    assert "safe" in text
    assert "l2_size" not in text
    boards = cli.json("socs 910B4 --plausible")["plausible"]
    assert [board["clock"] for board in boards] == [1.65e9, 8.25e8, 1.65e9, 1.65e9]
    assert "only" in cli.text("socs H100 --plausible --set unsettled=none")
    assert "needs a chip" in cli.error("socs --plausible")
