"""Finding and reading the output of Ascend's profilers."""

import os
import re
from collections import defaultdict
from itertools import islice
from pathlib import Path

from l2sim.errors import InputError
from l2sim.files.tables import has_header
from l2sim.files.text import PathLike, as_path
from l2sim.readers import op_summary
from l2sim.readers.launches import Launch, Profile
from l2sim.readers.msprof_op import BASIC_INFO, CORE_HEADER, read_msprof_op
from l2sim.workload.named_shapes import Skipped

MAX_FOLDERS = 20_000
_KINDS = (BASIC_INFO, "kernel_details", "op_summary")
_EXPECTED = "op_summary*.csv, kernel_details.csv or OpBasicInfo*.csv"


def is_profile(path: PathLike) -> bool:
    """Whether this is a profiler's CSV, or a folder that holds one."""
    found = as_path(path)
    if os.path.isdir(found):
        return bool(_files_under(found))
    return os.path.isfile(found) and has_header(
        found, op_summary.HEADER, CORE_HEADER, aliases=op_summary.ALIASES
    )


def read_profile(path: PathLike, name: str | None = None) -> Profile:
    """The matmuls in a profiler's file or folder; or, with `name`, the kernels whose names contain it."""
    found: list[Launch | Skipped | None] = []
    for file in _files(as_path(path)):
        read = read_msprof_op if _kind(file) == BASIC_INFO else op_summary.read_op_summary
        found += read(file, name or "")
    launches = tuple(one for one in found if isinstance(one, Launch))
    skipped = _folded([one for one in found if isinstance(one, Skipped)])
    if launches:
        return Profile(launches, skipped, found.count(None))
    if skipped:
        raise InputError(f"no launch can be used. {skipped[0]}")
    if name:
        raise InputError(f"{path} has no kernel with {name!r} in its name")
    raise InputError(f"{path} has no matmul among its {len(found):,} launches; pick a kernel with --name")


def _folded(skipped: list[Skipped]) -> tuple[Skipped, ...]:
    """One entry for the launches of a kernel whose reasons differ only in their numbers."""
    alike = defaultdict(list)
    for one in skipped:
        alike[one.name, re.sub(r"[\d.]+", "", one.reason)].append(one)
    return tuple(
        Skipped(first.name, first.reason + f" (and {len(rest):,} more like it)" * bool(rest))
        for first, *rest in alike.values()
    )


def _kind(path: Path) -> str | None:
    name = path.name.lower()
    return next((kind for kind in _KINDS if name.startswith(kind) and name.endswith(".csv")), None)


def _files(path: Path) -> list[Path]:
    if os.path.isdir(path):
        if found := _files_under(path):
            return found
        raise InputError(f"{path} holds no {_EXPECTED}")
    if os.path.isfile(path) and not _kind(path):
        if has_header(path, CORE_HEADER):
            # One of `msprof op`'s files of metrics stands for its launch.
            beside = sorted(file for file in path.parent.iterdir() if _kind(file) == BASIC_INFO)
            if beside:
                return beside
            raise InputError(f"{path} has no duration; it needs the OpBasicInfo.csv that came with it")
        if has_header(path, ("hit_rate", "victim_rate")):
            raise InputError(f"{path} has no times or shapes; give the {_EXPECTED} that came with it")
    return [path]


def _files_under(folder: Path) -> list[Path]:
    """Of one kind only: torch_npu keeps msprof's op_summary of the same launches beside its own file."""
    walked = list(islice(os.walk(folder), MAX_FOLDERS + 1))
    if len(walked) > MAX_FOLDERS:
        raise InputError(f"{folder} has over {MAX_FOLDERS:,} folders; give the profiler's own")
    files = sorted(
        Path(root, name) for root, _, names in walked for name in names if name[-4:].lower() == ".csv"
    )
    return next((found for kind in _KINDS if (found := [one for one in files if _kind(one) == kind])), [])
