"""`trace`: one launch as a timeline, in the Trace Event JSON that Perfetto opens."""

import gzip
import heapq
import json
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from l2sim.files.text import PathLike, check_writable, replacing
from l2sim.results import Result
from l2sim.settings.units import BYTES, MIB
from l2sim.settings.values import integer
from l2sim.studies.spans import Span, spans_of
from l2sim.studies.timeline import Timeline
from l2sim.version import __version__

DEFAULT_SLICES = 200_000
MAX_SLICES = 5_000_000
SLICES = integer(1, MAX_SLICES)
_TRACKS = {"tiles": "tiles", "mte2": "MTE2", "mte1": "MTE1", "cube": "cube", "fixpipe": "Fixpipe"}
_TILE_SHARE = 4  # tiles take at most one slice in this many
_CHIP = 1  # process numbers; each core's follows

Event = dict[str, Any]


def trace(result: Result, path: PathLike, *, max_slices: int = DEFAULT_SLICES) -> None:
    """Write the timeline of a result of `simulate`. A name that ends in .gz is compressed.

    The counters cover the whole launch. The tracks of the cores stop after `max_slices` slices.
    """
    max_slices = SLICES.parse("max_slices", max_slices)
    check_writable(path)
    timeline = Timeline(result, logged=max_slices)
    about = {
        "l2sim": __version__,
        "gemm": str(timeline.plan.gemm),
        "soc": result.soc,
        "schedule": result.schedule,
    }
    events = chain(_names(timeline), _counters(timeline), _slices(timeline, max_slices))
    opener = gzip.open if Path(path).suffix.lower() == ".gz" else open
    with replacing(path) as scratch, opener(scratch, "wt", encoding="ascii") as file:
        file.write(f'{{"displayTimeUnit":"ns","otherData":{json.dumps(about)},"traceEvents":[')
        for index, event in enumerate(events):
            file.write(f"{',' * bool(index)}\n{json.dumps(event, separators=(',', ':'))}")
        file.write("\n]}\n")


def _place(core: int, pipe: str) -> Event:
    process = _CHIP + 1 + core
    return {"pid": process, "tid": process * 10_000 + list(_TRACKS).index(pipe)}


def _names(timeline: Timeline) -> Iterator[Event]:
    def metadata(kind: str, place: Event, name: str, rank: int) -> Iterator[Event]:
        yield {"ph": "M", "name": f"{kind}_name", **place, "args": {"name": name}}
        yield {"ph": "M", "name": f"{kind}_sort_index", **place, "args": {"sort_index": rank}}

    yield from metadata("process", {"pid": _CHIP}, f"{timeline.soc.name} (simulated)", 0)
    for core in np.unique(np.concatenate([run.items["core"] for run in timeline.phases])).tolist():
        yield from metadata("process", {"pid": _place(core, "tiles")["pid"]}, f"core {core}", core + 1)
        for rank, (pipe, name) in enumerate(_TRACKS.items()):
            yield from metadata("thread", _place(core, pipe), name, rank)


def _counters(timeline: Timeline) -> Iterator[Event]:
    edges_us, line_bytes = timeline.edges_us, timeline.soc.line_size_bytes
    per_gb_per_s = np.diff(edges_us) * 1e-6 * BYTES["GB"]
    hits, misses = timeline.flow("read_hits"), timeline.flow("read_misses")
    rates = {
        ("L2 to cores", "GB/s"): timeline.flow("load_bytes") / per_gb_per_s,
        ("cores to L2", "GB/s"): timeline.flow("store_bytes") / per_gb_per_s,
        ("memory read", "GB/s"): timeline.flow("fetched_lines") * line_bytes / per_gb_per_s,
        ("memory write", "GB/s"): timeline.flow("written_lines") * line_bytes / per_gb_per_s,
        ("L2 read hits", "%"): 100 * hits / np.where(hits > 0, hits + misses, 1),
    }
    counters = {label: (edges_us, np.append(values, 0)) for label, values in rates.items()}
    times_us, held = timeline.occupancy()
    counters |= {(f"L2 holds {name}", "MiB"): (times_us, size / MIB) for name, size in held.items()}
    for (name, unit), (times_us, values) in counters.items():
        for time_us, value in zip(times_us.round(3).tolist(), values.round(3).tolist(), strict=True):
            yield {"ph": "C", "name": name, "pid": _CHIP, "ts": time_us, "args": {unit: value}}


def _slices(timeline: Timeline, max_slices: int) -> Iterator[Event]:
    tiles = list(islice(_tiles(timeline), max_slices // _TILE_SHARE))
    yield from tiles
    spans = (
        span
        for run in timeline.phases
        for span in heapq.merge(*spans_of(run, timeline.soc), key=lambda span: span.start_tick)
    )
    for span in islice(spans, max_slices - len(tiles)):
        yield _slice(timeline, span, _describe(timeline, span))
    if (cut := next(spans, None)) or timeline.transfer_count > max_slices:
        time_us = _ns(timeline, (cut or span).start_tick) / 1000
        yield {
            "ph": "i",
            "s": "g",
            "name": f"slices stop here, at {max_slices:,}",
            "pid": _CHIP,
            "ts": time_us,
        }


def _tiles(timeline: Timeline) -> Iterator[Event]:
    """A tile's loads begin before the previous one is stored, so its slice begins when that one's ends."""
    runs, items = timeline.phases[0].items, timeline.plan.items
    free = [0] * timeline.soc.cores
    for item in np.argsort(runs["end_tick"], kind="stable").tolist():
        core, _, end_tick, hits, misses = runs[item].tolist()
        span = Span(core, "tiles", f"tile ({items.m[item]}, {items.n[item]})", free[core], end_tick, item)
        free[core] = end_tick
        yield _slice(
            timeline, span, {"item": item, "group": int(items.group[item]), "hits": hits, "misses": misses}
        )


def _describe(timeline: Timeline, span: Span) -> Event:
    if span.entry is None:
        return {}
    entry = {name: int(span.entry[name]) for name in ("operand", "rows", "row_bytes", "hits", "misses")}
    operand, size_bytes = timeline.operands[entry.pop("operand")], entry["rows"] * entry.pop("row_bytes")
    return {"item": span.item, "operand": operand, "bytes": size_bytes, **entry}


def _slice(timeline: Timeline, span: Span, arguments: Event) -> Event:
    # Perfetto counts whole nanoseconds. Rounding the ends, not the length, keeps neighbours from overlapping.
    start, end = _ns(timeline, span.start_tick), _ns(timeline, span.end_tick)
    event = {"ph": "X", "name": span.name, **_place(span.core, span.pipe)}
    return (
        event | {"ts": start / 1000, "dur": (end - start) / 1000} | ({"args": arguments} if arguments else {})
    )


def _ns(timeline: Timeline, tick: int) -> int:
    return round(tick * timeline.us_per_tick * 1000)
