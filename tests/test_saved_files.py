"""Every reader takes a file as people save it, and gives the clean file's result or says why it cannot."""

import json
import re
from pathlib import Path

import pytest
from internals import MAX_FILE_BYTES, MAX_SETTINGS_BYTES, read_measurements, read_profile, read_text
from test_socs import INI

from l2sim import InputError, load_kernel, load_shapes, load_soc

_CASE = {
    "name": "投影层",
    "inputs": [{"name": n, "type": "tensor", "dtype": "float16", "shape": [8, 8]} for n in "ab"],
}
_CONFIG = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}
# Each file has its clean text, and the function that reads it.
FILES = {
    "chip.ini": ("# 实验室的板卡\n" + INI.format(family="Ascend910B").replace("=40", "=40.5"), load_soc),
    "board.toml": (
        'format = 1\nname = "实验室的板卡"\nextends = "910B4"\nlaunch_us = { value = 4.5 }\n',
        load_soc,
    ),
    "kernel.toml": ('name = "投影层"\nextends = "pto"\ntile_k = 128\n', load_kernel),
    "shapes.csv": ("name,m,n,k\n投影层,4096,1280,8192\n", lambda path: list(load_shapes(path))),
    "times.csv": ("m,n,k,time_us,remark\n4096,1280,8192,312.5,第一次测量\n", read_measurements),
    "kernel_details.csv": (
        "Name,Type,Duration(us),aic_mac_ratio\n矩阵乘法,MatMulV3,170.4,0.785\n",
        lambda path: read_profile(path).launches,
    ),
    "config.json": (json.dumps(_CONFIG, indent=1), lambda path: list(load_shapes(path, tokens=8))),
    "cases.jsonl": (json.dumps(_CASE, ensure_ascii=False) + "\n", lambda path: list(load_shapes(path))),
}
TABLES = [name for name in FILES if name.endswith(".csv")]


def read(tmp_path, name, change=str, encoding="utf-8"):
    """Save one of FILES with `change` applied to its text, and return what its reader makes of it."""
    text, reader = FILES[name]
    (tmp_path / name).write_bytes(change(text).encode(encoding))
    return reader(tmp_path / name)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "gbk"])
def test_any_encoding_with_windows_line_ends(tmp_path, name, encoding):
    assert read(tmp_path, name, lambda text: text.replace("\n", "\r\n"), encoding) == read(tmp_path, name)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_few_accents_are_not_taken_for_chinese(tmp_path, encoding):
    name = "Noë Môrä-Façtämé"
    assert read(tmp_path, "kernel.toml", lambda text: text.replace("投影层", name), encoding).name == name


def test_names_in_windows_1252_keep_their_accents():
    shapes = load_shapes(Path(__file__).parent / "cases" / "tables" / "accents.csv")
    assert [shape.name for shape in shapes] == ["Köpfe", "Réseau"]


@pytest.mark.parametrize("title", ["Time (µs)", "time_µs", "Time [µs]"])
def test_microseconds_in_a_windows_1252_header(tmp_path, title):
    (tmp_path / "t.csv").write_bytes(f"m,n,k,{title}\r\n128,256,512,9.5\r\n".encode("cp1252"))
    assert [row.time_us for row in read_measurements(tmp_path / "t.csv")] == [9.5]


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("注意力{}", "gbk"),
        ("第{}层", "gbk"),
        ("昇腾_{}", "gbk"),
        ("測試矩陣{}", "gbk"),
        ("Tête {}", "cp1252"),
    ],
)
def test_a_name_that_recurs_in_every_row_is_kept(tmp_path, name, encoding):
    text = "name,m,n,k\n" + "".join(f"{name.format(layer)},128,7168,8192\n" for layer in range(80))
    (tmp_path / "s.csv").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "s.csv") == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "gbk"])
def test_chinese_after_the_first_megabyte_is_kept(tmp_path, encoding):
    text = "name,m,n,k\n" + "up,128,7168,8192\n" * 70_000 + "投影层,1,2,3\n"
    (tmp_path / "s.csv").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "s.csv") == text


@pytest.mark.parametrize("name", ["矩阵乘法", "昇腾", "測試", "层", "耗时(μs)", "预热—丢弃"])
@pytest.mark.parametrize("encoding", ["utf-8", "gbk"])
@pytest.mark.parametrize("rows_above", [0, 20_000])
def test_a_lone_chinese_name_is_kept(tmp_path, name, encoding, rows_above):
    text = "name,m,n,k\n" + "up,128,7168,8192\n" * rows_above + f"{name},1,2,3\n"
    (tmp_path / "s.csv").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "s.csv") == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "gb18030"])
def test_a_byte_order_mark_is_heeded_and_dropped(tmp_path, encoding):
    (tmp_path / "s.csv").write_bytes("\ufeffname\n昇腾\n".encode(encoding))
    assert read_text(tmp_path / "s.csv") == "name\n昇腾\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_empty_file_is_empty_text(tmp_path, caplog, encoding):
    (tmp_path / "s.csv").write_bytes("".encode(encoding))
    assert (read_text(tmp_path / "s.csv"), caplog.text) == ("", "")


@pytest.mark.parametrize("data", [bytes(range(256)), b"m,n,k\n\x81 \x8d \n"])
def test_bytes_that_are_no_text_are_refused(tmp_path, caplog, data):
    (tmp_path / "s.csv").write_bytes(data)
    with pytest.raises(InputError, match=r"s\.csv is not text in UTF-8"):
        load_shapes(tmp_path / "s.csv")
    assert caplog.text == ""


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", "\uff0c"),
        lambda text: text.replace("4", "\uff14"),
        lambda text: text.replace("\n", ",\n\n"),
        lambda text: "Exported on Monday\n\n" + text,
        lambda text: f"```csv\n{text}```\n",
        lambda text: text + "Total,,1,1\n",
        lambda text: text.split("\n")[0].upper() + text[text.index("\n") :],
    ],
)
def test_a_table_in_another_form_reads_the_same(tmp_path, name, change):
    assert read(tmp_path, name, change) == read(tmp_path, name)


@pytest.mark.parametrize(
    ("name", "pattern", "becomes"),
    [
        ("chip.ini", r"(?m)(=.+)$", r"\1  # checked"),
        ("chip.ini", r"(?m)(=.+)$", r"\1;checked"),
        ("chip.ini", r"(?m)(=.+)$", r"\1,"),
        ("chip.ini", r"(?m)^(\w+)=", r"  \1: "),
        ("chip.ini", r"(?m)^(\w+=|\[.*)", lambda match: match[0].upper()),
        ("chip.ini", r"\A", "Board 3, from the lab\n"),
        ("chip.ini", r"40\.5", "40,5"),
        ("chip.ini", "50331648", "50,331,648"),
        ("board.toml", r"\w+ =", lambda match: match[0].upper()),
        ("board.toml", " = ", "\u00a0=\u00a0"),
        ("board.toml", r"= ([\d.]+)", r'= "\1"'),
        ("config.json", r"\n}", ", // the end\n}"),
        ("config.json", r'"\w+"', lambda match: match[0].upper()),
        ("cases.jsonl", r"(?m)]}$", ",],},"),
        ("cases.jsonl", r"\A", "// cases\n\n"),
    ],
)
def test_a_file_edited_by_hand_reads_the_same(tmp_path, name, pattern, becomes):
    assert re.search(pattern, FILES[name][0])
    assert read(tmp_path, name, lambda text: re.sub(pattern, becomes, text)) == read(tmp_path, name)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("chip.ini", "l1_size", "l1_szie", "line 13: unknown key .* 'l1_szie'; did you mean l1_size"),
        ("chip.ini", "=1000", "=1,000", "line 12: .*cube_freq is '1,000'; it must be a plain number"),
        ("chip.ini", "50331648", "48MB", "line 9: .*l2_size is '48MB'"),
        ("chip.ini", "memory_type=", "l2_size=1", r"line 9\]: option 'l2_size' .* already exists"),
        ("board.toml", "extends", "extnds", "line 3: unknown key 'extnds'; did you mean extends"),
        ("board.toml", "910B4", "910B9", "line 3: unknown soc"),
        ("board.toml", "format = 1", "Launch_us = 1", "launch_us is given twice"),
        ("kernel.toml", "128", "12,8", "line 3.*a decimal point"),
        ("kernel.toml", "tile_k", "tilek", "line 3: unknown kernel setting 'tilek'; did you mean tile_k"),
        ("times.csv", "312.5", '"312,500"', "line 2: time_us is '312,500', which can be read in two ways"),
        ("config.json", "{", '{"num_key_value_head": 1,', "did you mean num_key_value_heads"),
        ("config.json", "{", '{"hidden_act": "sliu",', "does not show if the MLP has a gate"),
        ("shapes.csv", "name", "PK\3\4", "is a workbook"),
        ("shapes.csv", "name,m,n,k\n投影层", "format,m,n,k\n2", "reads formats up to 1"),
    ],
)
def test_what_is_ambiguous_or_misspelt_is_named(tmp_path, name, old, new, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path, name, lambda text: text.replace(old, new))


def test_a_column_of_the_users_own_is_mentioned(tmp_path):
    (tmp_path / "s.csv").write_text("m,n,k,owner\n1,1,1,x")
    assert load_shapes(tmp_path / "s.csv").notes[0].endswith("not used: owner.")


@pytest.mark.parametrize("name", FILES)
def test_a_file_over_the_limit_is_refused_unread(tmp_path, name):
    limit = MAX_FILE_BYTES if name.endswith((".csv", ".jsonl")) else MAX_SETTINGS_BYTES
    with (tmp_path / name).open("wb") as file:
        file.truncate(limit + 1)
    with pytest.raises(InputError, match=f"larger than the limit of {limit >> 20} MiB"):
        FILES[name][1](tmp_path / name)
