"""Read a file of measured times of attention.

docs/reference/files.md lists the columns. `phase` is only checked against `s_q`. `source_id` names the source
under which a row is scored, and a row whose `note` has the words "low trust" is predicted but not scored.
"""

from dataclasses import replace
from pathlib import Path

from l2sim.base.errors import InputError, unknown
from l2sim.base.files.tables import Row, has_header, read_table
from l2sim.base.files.text import PathLike
from l2sim.base.settings.values import choice
from l2sim.problems.attention import Attention, AttentionKernel, load_attention_kernel
from l2sim.readers.columns import WORK_WORDS, notes_on, refuse_unread_work
from l2sim.readers.measurements import TIME, Measurement, path_beside, rows_of
from l2sim.schedules.families import DEFAULT_SCHEDULE
from l2sim.workloads.starts import START

_SIZES = ("batch", "q_heads", "kv_heads", "s_q", "s_kv", "head_dim")
_HEADER = ("q_heads", "s_q", "time_us")
_ATTENTION_COLUMNS = (*_SIZES, "dtype", "causal", "value_dim", "latent", "page_size")
_KNOWN_COLUMNS = (
    *_ATTENTION_COLUMNS,
    "time_us",
    "phase",
    "params",
    "soc",
    "kernel",
    "schedule",
    "start",
    "source_id",
)
_LABELS = ("cores", "tflops", "note")
_PHASE = choice("prefill", "decode")
# The published files have these names for l2sim's kernels and chips.
_KERNELS = {"pto manual": "pto", "pto dsl": "pto", "torch_npu": "cann", "tilelang expert": "tilelang"}
_CHIPS = {"A2/A3": "Ascend910B2", "A3": "Ascend910_9391"}
# Each word in the column `params` changes this setting of the attention or of its kernel.
_PARAMETERS = {
    "layout": "layout",
    "block": "page_size",
    "kv_tile": "kv_step",
    "tile": "tile",
    "kv_split": "kv_splits",
}
# An unread column with one of these words in its name would change the work, so its row is refused.
_WORK_WORDS = r"window|mask|sparse|heads?|dim|len(gth)?|seq\w*|kv|blocks?|page\w*|tile|splits?|causal|start"
_USUAL_PAGE_TOKENS = 128


def is_attention_file(path: PathLike) -> bool:
    """Return whether the header has either of two columns that only a file of attention has."""
    return has_header(path, ["q_heads"], ["s_q"])


def read_attention_times(
    path: PathLike, start: str | None, kernel: object = None, schedule: str = DEFAULT_SCHEDULE
) -> tuple[list[Measurement], list[str]]:
    """Return the file's rows, and notes on it. A row that cannot be simulated has a `reason`.

    `start`, `kernel` and `schedule` serve the rows that name none. The default kernel is CANN's.
    """
    usual_kernel = load_attention_kernel("cann" if kernel is None else kernel)
    defaults = Measurement(schedule=schedule, start=start or "cold", start_is_stated=start is not None)
    table = read_table(path, _HEADER, decimals=["time_us"], integers=[*_SIZES, "value_dim", "page_size"])
    unused = table.other_columns([*_KNOWN_COLUMNS, *_LABELS])
    measurements = []
    for row in rows_of(table):
        measured = replace(defaults, source=row["source_id"] or Path(path).name, line=row.line)
        try:
            with row.located():
                measured = replace(measured, time_us=TIME.parse("time_us", row["time_us"]))
                refuse_unread_work(row, unused, f"{WORK_WORDS}|{_WORK_WORDS}")
                measured = _with_attention(measured, row, usual_kernel)
        except InputError as error:
            measured = replace(measured, reason=str(error))
        measurements.append(measured)
    return measurements, notes_on(table, unused)


def _with_attention(measured: Measurement, row: Row, usual_kernel: AttentionKernel) -> Measurement:
    """Add the attention that the row describes, or raise InputError if it cannot be simulated."""
    folder, cells = Path(row.table.path).parent, row.filled()
    kernel = _KERNELS.get(row["kernel"], path_beside(folder, row["kernel"])) or usual_kernel
    # pandas writes a column of whole numbers with a point if any cell is empty.
    given = {key: cells[key].removesuffix(".0") for key in _ATTENTION_COLUMNS if key in cells}
    parameters = _parameters(row["params"])
    work = Attention.from_keys({**given, "kernel": kernel}).replace(**parameters)
    if work.kernel.kv_splits not in (1, "auto", "balanced") and work.lengths.max() > work.kernel.tile_m:
        raise InputError("K and V are split in a prefill, which l2sim does not model")
    phase = "decode" if work.lengths.max() == 1 else "prefill"
    if phase == "decode" and _PHASE.parse("phase", cells.get("phase", phase)) != phase:
        raise InputError("phase is prefill, but s_q is 1")
    return replace(
        measured,
        work=work,
        stated_settings={key: value for key, value in parameters.items() if key not in Attention.settings()},
        start=START.parse("start", cells.get("start", measured.start)),
        start_is_stated=measured.start_is_stated or "start" in cells,
        schedule=cells.get("schedule", measured.schedule),
        source=measured.source if "source_id" in cells else f"{measured.source} ({phase})",
        soc=_CHIPS.get(row["soc"], path_beside(folder, row["soc"])) or None,
        left_out="its source has low trust in it" if "low trust" in row["note"] else None,
        labels={key: cells[key] for key in ("kernel", *_LABELS) if key in cells},
    )


def _parameters(text: str) -> dict[str, object]:
    """Turn the words of `params` into settings: "paged;block=64" gives a `page_size` of 64."""
    changes: dict[str, object] = {}
    for word in filter(None, map(str.strip, text.split(";"))):
        key, _, value = word.partition("=")
        if word == "paged":
            changes.setdefault("page_size", _USUAL_PAGE_TOKENS)
        elif key in _PARAMETERS:
            changes[_PARAMETERS[key]] = value
        else:
            raise unknown("word in params", key, ["paged", *_PARAMETERS])
    return changes
