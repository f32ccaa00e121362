"""Whatever the parsers are given, they answer or raise InputError."""

import json
import re
from contextlib import suppress

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from internals import FAMILIES, Dimensions, parse_schedule, read_profile
from test_profiles import launch, op_folder, summary
from test_saved_files import FILES

import l2sim
from l2sim import Gemm, InputError, Kernel, Soc

_AWKWARD = [
    "",
    "0",
    "-1",
    "1",
    "2",
    "3",
    "16",
    "1.5",
    "1e999",
    "1e-999",
    "nan",
    "inf",
    "9" * 5000,
    str(2**63),
    "true",
]
_AWKWARD += [
    "none",
    "auto",
    "1,2",
    "0,0",
    "1x2",
    "\0",
    "\n",
    '"',
    "\u00b2",
    "\u0663",
    "N/A",
    "1_",
    "[",
    "=",
]
WORDS = st.sampled_from(_AWKWARD) | st.text(max_size=6)
QUANTITIES = st.tuples(WORDS, st.sampled_from(["", "", "MiB", " MB", "GB/s", "MHz", "e9"])).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.integers(0, 8) | st.floats() | QUANTITIES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)
GEMM = Gemm(m=600, n=900, k=64)


@st.composite
def schedule_texts(draw):
    name, family = draw(st.sampled_from(list(FAMILIES.items())))
    keys = st.sampled_from([*family.settings(), "x"])
    return f"{name}:" + ",".join(
        f"{k}={v}" for k, v in draw(st.dictionaries(keys, WORDS, max_size=3)).items()
    )


@given(schedule_texts() | WORDS)
def test_schedules(text):
    with suppress(InputError):
        schedule = parse_schedule(text)
        assert parse_schedule(str(schedule)) == schedule
        l2sim.order(GEMM, schedule=schedule)


@pytest.mark.parametrize(
    "record", [GEMM, l2sim.load_soc(), l2sim.load_kernel()], ids=lambda record: type(record).__name__
)
@given(data=st.data())
def test_settings_and_units(record, data):
    extra = {Soc: ["l2_sets"], Kernel: ["tile"], Gemm: []}[type(record)]
    changes = data.draw(st.dictionaries(st.sampled_from([*record.settings(), *extra]), VALUES, max_size=2))
    with suppress(InputError):
        json.dumps(record.replace(**changes).to_dict(), allow_nan=False)


def test_an_integer_too_long_to_print():
    with pytest.raises(InputError, match="m is"):
        Gemm(m=10**5000, n=1, k=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzed")


@st.composite
def damaged(draw, text):
    pieces = re.findall(r"(?s)[\w.]+|.", text)
    for _ in range(draw(st.integers(1, 3))):
        pieces[draw(st.integers(0, len(pieces) - 1))] = draw(WORDS)
    return "".join(pieces).encode(errors="replace")


@pytest.mark.parametrize("name", FILES)
@given(data=st.data())
def test_damaged_files(folder, name, data):
    text, reader = FILES[name]
    (folder / name).write_bytes(data.draw(damaged(text) | st.binary(max_size=20)))
    with suppress(InputError):
        reader(folder / name)


@given(data=st.data())
def test_damaged_msprof_op_folders(folder, data):
    path = data.draw(st.sampled_from(sorted(op_folder(folder / "op").iterdir())))
    path.write_bytes(data.draw(damaged(path.read_text())))
    with suppress(InputError):
        read_profile(folder / "op")


_SHAPES = st.lists(st.sampled_from([0, 1, 2, 16, 32, 2**40]), max_size=5)
_SHAPE_CELLS = st.lists(_SHAPES.map(lambda shape: ",".join(map(str, shape))), max_size=3).map(";".join)
_OPERATORS = st.sampled_from(
    ["MatMul", "GroupedMatmul", "TransposeBatchMatMul", "QuantBatchMatmulV3", "gemm"]
)


@given(_SHAPE_CELLS, _SHAPE_CELLS, _OPERATORS, st.sampled_from(["ND;ND", "ND;FRACTAL_NZ", "NZ;NZ"]))
def test_profiled_shapes(folder, inputs, output, operator, formats):
    with suppress(InputError):
        l2sim.load_shapes(summary(folder, launch(inputs, output, operator, Input__Formats=formats)))


_INPUTS = st.fixed_dictionaries(
    {
        "name": st.sampled_from(["x", "bias", "group_list"]),
        "type": st.just("tensor"),
        "dtype": st.just("half"),
    },
    optional={"shape": _SHAPES | VALUES, "shapes": st.lists(_SHAPES, max_size=2) | VALUES},
) | st.fixed_dictionaries(
    {
        "name": st.sampled_from(["trans_b", "group_list", "group_rows", "out_dtype"]),
        "type": st.just("attr"),
        "value": VALUES,
    }
)


@given(st.lists(_INPUTS, max_size=4) | VALUES)
def test_perf_cases(folder, inputs):
    (folder / "c.jsonl").write_text(json.dumps({"inputs": inputs}))
    with suppress(InputError):
        l2sim.load_shapes(folder / "c.jsonl")


_KEYS = [
    *Dimensions.settings(),
    "first_k_dense_replace",
    "moe_layer_freq",
    "mlp_only_layers",
    "n_shared_experts",
    "text_config",
]


@given(st.dictionaries(st.sampled_from(_KEYS), VALUES, max_size=3), st.just(8) | VALUES)
def test_models(folder, changes, tokens):
    config = json.loads(FILES["config.json"][0]) | {"num_experts": 4, "num_experts_per_tok": 2} | changes
    (folder / "m.json").write_text(json.dumps(config))
    with suppress(InputError):
        l2sim.load_shapes(folder / "m.json", tokens=tokens)


@pytest.mark.parametrize("load", [l2sim.load_shapes, l2sim.load_kernel, l2sim.load_soc, read_profile])
@given(WORDS)
@example("9" * 5000)
def test_names_and_paths(load, name):
    with suppress(InputError):
        # An empty or dotted name is a folder of the host's, which is not this test's to search.
        load(name if name.strip("./") and not name.startswith("~") else "x")
