"""Look up what a published source's rows leave unsaid, which validation/sources.toml records."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.resources import files
from typing import Any

from l2sim.base.files.text import parse_toml
from l2sim.base.settings.presets import FORMAT_VERSION
from l2sim.hardware import load_soc
from l2sim.problems import DEFAULT_KERNEL
from l2sim.readers.measurements import Measurement


@dataclass(frozen=True)
class Source:
    """One source's entry in validation/sources.toml. That file explains the fields."""

    origin: str = ""
    file: str = ""
    kernel: str = DEFAULT_KERNEL
    kernels: Mapping[str, str] = field(default_factory=dict)
    board: str = ""
    cores: int | None = None
    cores_are_known: bool = False
    caveat: str = ""
    empty_launch_us: float | None = None
    timed_by_host: bool = False
    slow: bool = False


@cache
def _sources_file() -> dict[str, Any]:
    text = (files("l2sim_validation") / "sources.toml").read_text(encoding="utf-8")
    return parse_toml(text, "sources", FORMAT_VERSION)


def source_named(name: str) -> Source:
    """Return the entry with this name. A source that has no entry, such as a user's, gets the defaults."""
    return Source(**_sources_file()["sources"].get(name.lower(), {}))


def credited(measured: Measurement, name: str) -> Measurement:
    """Return the row with the origin of the source called `name`, and the name that it is scored under."""
    source = source_named(name)
    return replace(measured, source=source.file or name, origin=source.origin)


def on_board(measured: Measurement, name: str, chip: str, cores: int | None = None) -> Measurement:
    """Return the row with a preset for its chip, and with the name of its source's calibration of that chip.

    `chip` is in the source's words, and the number of cores may decide between presets. For example, "A2" is
    a 910B2, but "A2" with 20 cores is a 910B3.
    """
    chips = {wording.lower(): preset for wording, preset in _sources_file()["chips"].items()}
    soc = chips.get(f"{chip.lower()}/{cores}") or chips.get(chip.lower()) or _preset_name(chip)
    return replace(measured, soc=soc, board=f"{source_named(name).board or measured.source.lower()}-{soc}")


@cache
def _preset_name(chip: str) -> str:
    return load_soc(chip).name
