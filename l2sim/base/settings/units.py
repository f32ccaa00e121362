"""Reading and printing quantities with units. MB is always 10^6 bytes, and MiB is always 2^20."""

import re
from collections.abc import Mapping
from decimal import Decimal

KIB = 2**10
MIB = 2**20

BYTES = {
    "B": 1,
    **{f"{prefix}B": 1000**power for power, prefix in enumerate("kMGT", 1)},
    **{f"{prefix}iB": 1024**power for power, prefix in enumerate("KMGT", 1)},
}
BYTES_PER_S = {f"{unit}/s": scale for unit, scale in BYTES.items()}
NANOSECONDS = {"ns": 1, "us": 1000}
HERTZ = {"Hz": 1, "kHz": 10**3, "MHz": 10**6, "GHz": 10**9}

_QUANTITY = re.compile(r"([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?)\s*([A-Za-z/]*)", re.ASCII)


def parse_quantity(text: str, units: Mapping[str, int]) -> Decimal | None:
    """Return the value of text such as "96MiB" or "1.2e12" in base units, or None if it is no quantity."""
    match = _QUANTITY.fullmatch(text.strip())
    scales = {"": 1, **{unit.lower(): scale for unit, scale in units.items()}}
    if match is None or match[2].lower() not in scales:
        return None
    return Decimal(match[1].replace("_", "")) * scales[match[2].lower()]


def format_bytes(size_bytes: float) -> str:
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        if abs(size_bytes) >= BYTES[unit]:
            return f"{size_bytes / BYTES[unit]:.4g} {unit}"
    return f"{size_bytes:.0f} B"


def format_bandwidth(bytes_per_s: float) -> str:
    unit = "TB/s" if bytes_per_s >= BYTES_PER_S["TB/s"] else "GB/s"
    return f"{bytes_per_s / BYTES_PER_S[unit]:.4g} {unit}"


def format_clock(clock_hz: float) -> str:
    return f"{clock_hz / HERTZ['MHz']:.5g} MHz"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 row" or "2,048 rows"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
