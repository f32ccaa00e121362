"""CANN's platform_config/<SoC>.ini files: where they are installed, and what they say."""

import configparser
import os
import re
from collections.abc import Callable
from pathlib import Path

from l2sim.errors import InputError
from l2sim.files.presets import Figure, Figures, Origin
from l2sim.files.text import read_text
from l2sim.hardware.soc import Soc, override

_DEFAULT_ROOT = "/usr/local/Ascend"
_TOOLKITS = ("", "latest/", "cann/", "cann-*/", "ascend-toolkit/latest/", "ascend-toolkit/*/")
_FOLDERS = ("data/platform_config", "*/data/platform_config", "platform_config")
_BUFFERS = {
    "l1_size": "l1_size",
    "l0a_size": "l0_a_size",
    "l0b_size": "l0_b_size",
    "l0c_size": "l0_c_size",
    "ub_size": "ub_size",
}


def installed() -> dict[str, Path]:
    """The ini files of the CANN installations on this host, by name. The first found counts."""
    roots = [os.environ.get("ASCEND_HOME_PATH"), os.environ.get("ASCEND_TOOLKIT_HOME"), _DEFAULT_ROOT]
    found: dict[str, Path] = {}
    for root in filter(None, roots):
        for pattern in (f"{toolkit}{folder}/*.ini" for toolkit in _TOOLKITS for folder in _FOLDERS):
            for path in sorted(Path(root).glob(pattern)):
                found.setdefault(path.stem, path)
    return found


class _Ini:
    def __init__(self, path: Path) -> None:
        self.path = path
        parser = configparser.ConfigParser(
            interpolation=None, delimiters="=", inline_comment_prefixes=("#", ";"), allow_no_value=True
        )
        # An indented line would otherwise continue the value above it.
        text = "\n".join(line.strip() for line in read_text(path).split("\n"))
        try:
            parser.read_string(text, source=str(path))
        except configparser.Error as error:
            raise InputError(f"{path} is not a usable ini file: {' '.join(str(error).split())}") from None
        self._sections = {name.strip().lower(): parser[name] for name in parser.sections()}

    def text(self, section: str, key: str) -> str:
        found = self._sections.get(section.lower())
        return (found.get(key) or "").strip("\"'") if found else ""

    def number(self, section: str, key: str) -> float:
        """0 if the key is absent or empty, as in CANN's own reader."""
        text = self.text(section, key) or "0"
        match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:[#;].*)?", text, re.ASCII)
        if match is None:
            raise InputError(f"{self.path}: [{section}] {key} is {text!r}; it must be a plain number")
        return float(match[1])


def read_ini(path: Path, family_figures: Callable[[str, str], Figures]) -> Figures:
    """The chip in an ini file. What the file lacks comes from `family_figures(short name, architecture)`."""
    ini = _Ini(path)
    cores = ini.number("SoCInfo", "cube_core_cnt") or ini.number("SoCInfo", "ai_core_cnt")
    clock_hz = ini.number("AICoreSpec", "cube_freq") * 1e6
    l2_size_bytes = ini.number("SoCInfo", "l2_size")
    memory_rate = ini.number("AICoreMemoryRates", "ddr_rate")
    faults = {
        "no cores ([SoCInfo] ai_core_cnt)": not cores,
        "no L2 ([SoCInfo] l2_size is 0 or absent)": not l2_size_bytes,
        "no L2 cache (l2_type=1 is a buffer managed by software)": ini.number("SoCInfo", "l2_type") == 1,
        "no clock ([AICoreSpec] cube_freq)": not clock_hz,
        "no memory rate ([AICoreMemoryRates] ddr_rate)": not memory_rate,
    }
    if any(faults.values()):
        causes = ", ".join(cause for cause, found in faults.items() if found)
        raise InputError(f"{path} cannot be simulated: it has {causes}")

    stated: dict[str, object] = {
        "name": ini.text("version", "SoC_version") or path.stem,
        "cores": cores,
        "clock": clock_hz,
        "l2_size": l2_size_bytes,
        "memory_bandwidth": memory_rate * cores * clock_hz,
        # The L1-to-L0 rates are left out: on A2 and A3 the files give twice the documented ones.
        "load_bytes_per_cycle": ini.number("AICoreMemoryRates", "l2_read_rate"),
        **{key: ini.number("AICoreSpec", ini_key) for key, ini_key in _BUFFERS.items()},
    }
    family = family_figures(ini.text("version", "Short_SoC_version"), ini.text("version", "NpuArch"))
    if family["load_bytes_per_cycle"].origin.status == "fitted":
        del stated["load_bytes_per_cycle"]
    origin = Origin("documented", str(path))
    try:
        own = {k: Figure(Soc.lookup(k).kind.parse(k, v), origin) for k, v in stated.items() if v}
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return override(family, own)
