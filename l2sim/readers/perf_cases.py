"""Read the test cases of an Ascend operator, perf_cases.jsonl, as a list of shapes.

The format itself does not say which inputs are a matmul's operands, so l2sim has this convention:

- The first two tensors are A and B, as they are stored. Any leading dimensions are the batch.
- A tensor named `bias` is a bias.
- `transpose_a` says that A is stored K x M, and is false by default. `transpose_b` says that B is stored N x
  K. Without it, B is read in whichever way fits, and as K x N if it is square. Both have the other names that
  the columns of a table have, such as `trans_a` and `adj_x1`.
- `out_dtype` is the type of C.
- `group_rows` has the rows of each expert. B is then a stack, or a `tensor_list`.
- `group_list` has the same as running totals, or as sizes if `group_list_type` is 1. A tensor of that name
  has no values, so the groups are then taken as equal.

Any other attribute is an error. A case may have a `name` and a `count` beside its `inputs`.
"""

from collections.abc import Iterator
from typing import Any

from l2sim.base.errors import InputError, unknown
from l2sim.base.files.documents import json_lines, parse_json
from l2sim.base.files.tables import column_key
from l2sim.base.files.text import PathLike, located
from l2sim.base.settings.values import SWITCH, TEXT, choice, several
from l2sim.problems.gemm import EXTENT, GROUP_SIZES, Gemm
from l2sim.problems.named_shapes import COUNT, Shape, Skipped, skipping
from l2sim.readers.columns import TRANSPOSES
from l2sim.readers.operands import GROUPS_NOTE, StoredTensor, infer_gemm

_SETTINGS = ("out_dtype", "group_rows", "group_list", "group_list_type")
_TYPE = choice("tensor", "tensor_list", "attr")
_SHAPE = several(EXTENT)
_ASSUMED_KN = "A square B with no transpose_b is taken as stored K x N, as in torch.matmul."

_Entry = dict[str, Any]


def read_perf_cases(path: PathLike, skipped: list[Skipped], notes: list[str]) -> Iterator[Shape]:
    """Yield a Shape for each line. Bad lines are added to `skipped`, and assumptions to `notes`."""
    for line, text in json_lines(path):
        with skipping("", skipped):
            case = _by_key(parse_json(text, str(path), line))
            with located(f"{path}, line {line}"):
                for key in case.keys() - {"inputs", "name", "count"}:
                    raise unknown("key", key, ["inputs", "name", "count"])
                name = TEXT.parse("name", case.get("name", f"line {line}"))
                gemm = _gemm(case.get("inputs"), notes)
                yield Shape(name, gemm, COUNT.parse("count", case.get("count", 1)))


def _by_key(item: _Entry) -> _Entry:
    """Return the object with its keys spelt as column names are, so that letter case does not matter."""
    return {column_key(key): value for key, value in item.items()}


def _gemm(inputs: object, notes: list[str]) -> Gemm:
    if not isinstance(inputs, list) or not all(isinstance(item, dict) for item in inputs):
        raise InputError("inputs must be a list of objects")
    tensors: list[_Entry] = []
    attributes: _Entry = {}
    for item in map(_by_key, inputs):
        name = column_key(TEXT.parse("an input's name", item.get("name")))
        if _TYPE.parse(f"the type of {name}", item.get("type")) == "attr":
            attributes[name] = item.get("value")
        else:
            tensors.append(item | {"name": name})
    operands = [item for item in tensors if item["name"] not in ("bias", "group_list")]
    if len(operands) < 2:
        raise InputError(f"a matmul has two tensors, A and then B, and this case has {len(operands)}")
    for name in attributes.keys() - {*TRANSPOSES, *_SETTINGS}:
        allowed = f"Allowed: transpose_a, transpose_b, {', '.join(_SETTINGS)}"
        raise unknown("attr", name, [*TRANSPOSES, *_SETTINGS], allowed)

    a, b = map(_tensor, operands[:2])
    # The key is 0 for A and 1 for B.
    stated_transposes = {
        TRANSPOSES[name]: SWITCH.parse(name, value)
        for name, value in attributes.items()
        if name in TRANSPOSES
    }
    group_sizes = _group_rows(attributes)
    grouped = (
        bool(group_sizes) or any(item["name"] == "group_list" for item in tensors) or "shapes" in operands[1]
    )
    is_square = len(b.shape) > 1 and b.sides[0] == b.sides[1]
    if is_square and 1 not in stated_transposes:
        notes.append(_ASSUMED_KN)
    transposed = (stated_transposes.get(0, False), stated_transposes.get(1, False if is_square else None))
    gemm, assumed = infer_gemm(a, b, transposed=transposed, grouped=grouped)
    notes += (note for note in assumed if not (group_sizes and note == GROUPS_NOTE))
    if group_sizes and (len(group_sizes) != b.batch or sum(group_sizes) > gemm.m):
        raise InputError(
            f"{len(group_sizes)} groups of {sum(group_sizes)} rows in all do not fit {a} and {b}"
        )
    has_bias = any(item["name"] == "bias" for item in tensors)
    return gemm.replace(
        bias=has_bias, out_dtype=attributes.get("out_dtype"), group_rows=group_sizes or gemm.group_rows
    )


def _tensor(item: _Entry) -> StoredTensor:
    """Return the tensor that an input describes. A list of matrices counts as one stack of them."""
    dtype = TEXT.parse(f"the dtype of {item['name']}", item.get("dtype"))
    if "shapes" not in item:
        return StoredTensor(_SHAPE.parse(f"the shape of {item['name']}", item.get("shape")), dtype)
    shapes = several(_SHAPE).parse(f"the shapes of {item['name']}", item["shapes"])
    if len(shapes) == 1:
        return StoredTensor(shapes[0], dtype)
    if len(set(shapes)) != 1:
        raise InputError(f"the tensors of {item['name']} must have one shape")
    return StoredTensor((len(shapes), *shapes[0]), dtype)


def _group_rows(attributes: _Entry) -> tuple[int, ...]:
    """Return the rows of each group. CANN's group_list holds running totals, unless group_list_type is 1."""
    if "group_list" not in attributes:
        return tuple(GROUP_SIZES.parse("group_rows", attributes.get("group_rows", ())))
    listed: tuple[int, ...] = GROUP_SIZES.parse("group_list", attributes["group_list"])
    if SWITCH.parse("group_list_type", attributes.get("group_list_type", 0)):
        return listed
    if sorted(listed) != list(listed):
        raise InputError(
            "group_list holds running totals, so it cannot fall; for sizes set group_list_type 1"
        )
    return tuple(end - start for start, end in zip((0, *listed), listed, strict=False))
