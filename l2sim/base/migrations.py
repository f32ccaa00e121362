"""Upgrading what an earlier release stored, as it is read. No stored file is ever rewritten.

There are two kinds of record: a chip file, which `upgrade_chip` takes, and the inputs of a study, which
`upgrade_inputs` takes. Each has a list of steps, of which the first takes format 1 to format 2. To change a
format, raise `FORMAT_VERSION` and add a step to each list. Kernel files have not changed, so they need none.

Most of this module converts the *empirical factors* of format 1. For example, `contention_factor = 1.28`
slowed every load by that factor, and becomes a `load_bytes_per_cycle` that is 1.28 times lower. CHANGELOG.md
lists all the conversions.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple, TypeVar

from l2sim.base.errors import InputError
from l2sim.base.files.text import check_format
from l2sim.base.settings.fields import spelling_of
from l2sim.base.settings.presets import FORMAT_VERSION as FORMAT_VERSION
from l2sim.base.settings.presets import Origin, SourcedSettings, SourcedValue, values_of
from l2sim.base.settings.values import Kind, number, several

_Step = TypeVar("_Step")
Record = dict[str, Any]


class _Factor(NamedTuple):
    """An empirical factor that a chip of format 1 could state.

    Attributes:
        kind: The values that it accepted.
        neutral: The value at which it had no effect.
        replacement: The setting that has taken its place.
        switched_off: The inherited setting that stating the factor turned off, and its value when off.
    """

    kind: Kind
    neutral: object
    replacement: str
    switched_off: tuple[str, object] | None = None


_RATIO, _CYCLES = number(0.1, 100), number(0, 1e6)
_FACTORS = {
    "contention_factor": _Factor(_RATIO, 1, "load_bytes_per_cycle", ("l2_contention", 0)),
    "mte1_contention_factor": _Factor(_RATIO, 1, "l0a_bytes_per_cycle and l0b_bytes_per_cycle"),
    "request_cycles": _Factor(_CYCLES, 0, "requests_in_flight"),
    "shared_request_cycles": _Factor(_CYCLES, 0, "l2_bandwidth"),
    "least_load_cycles": _Factor(_CYCLES, 0, "l2_latency_cycles"),
    "fractal_miss_cycles": _Factor(_CYCLES, 0, "plain_copy_gain"),
    "merge_lead": _Factor(number(0, 1), 0, "miss_cycles or l2_merging"),
    "misalignment_cycles": _Factor(
        several(_CYCLES), (0, 0, 0, 0), "smallest_request", ("smallest_request", None)
    ),
    "conflict_factor": _Factor(_RATIO, 1, "slice_bytes_per_cycle", ("slice_bytes_per_cycle", None)),
    "conflict_miss_factor": _Factor(_RATIO, 1, "memory_channels", ("memory_channels", None)),
}
REMOVED_SETTINGS = {key: factor.kind for key, factor in _FACTORS.items()}
# The conversions read these optional settings, and assume these values if a chip does not state them.
_UNSTATED = {
    **{key: factor.neutral for key, factor in _FACTORS.items()},
    **dict.fromkeys(("l2_latency_cycles", "memory_latency", "miss_cycles"), 0),
    **dict.fromkeys(("requests_in_flight", "l2_bandwidth", "slice_bytes_per_cycle", "memory_channels")),
}
# This key is no setting. It marks a chip whose partial_write_cost was converted, until its note is written.
_COST_IN_SECTORS = "partial_write_cost in sectors"
_CONVERTED = "converted from release 0.1.0's "
_WHOLE_LAUNCH = Origin("assumed", _CONVERTED + "launch_us, which was the whole cost of a launch")
_SWITCHED_OFF = Origin("assumed", _CONVERTED + "factors, one of which switched this off")
_BURST_BYTES = 128
_SMALLEST_REQUEST_BYTES = 32
# An unaligned row of 512 B makes this many requests on average, if it is cut into powers of two down to 32 B.
_REQUESTS_OF_UNALIGNED_ROW = 5
_OVERLAPPING_LOADS = 8
# A kernel that was stored before it had these settings left them all unset.
_LATER_KERNEL_SETTINGS = dict.fromkeys(("a_buffers", "b_buffers", "l0a_buffers", "l0b_buffers"))


def _steps_from(stored_format: object, steps: Sequence[_Step]) -> Sequence[_Step]:
    """Return the steps that take a record of `stored_format` to today's format."""
    check_format(stored_format, FORMAT_VERSION)
    return steps[int(str(stored_format)) - 1 :]


def refuse_removed(key: str) -> None:
    """Raise InputError, naming the replacement, if `key` is a setting that chips no longer have."""
    if factor := _FACTORS.get(name := spelling_of(key).removeprefix("soc.")):
        raise InputError(
            f"{name} was removed in l2sim 0.2.0; set {factor.replacement} instead, "
            f"or state {name} in a chip file with `format = 1` to have it converted"
        )


def upgrade_chip(stated: SourcedSettings, inherited: SourcedSettings, stored_format: int) -> SourcedSettings:
    """Upgrade the settings that one chip file states. `inherited` are those of the chip that it extends.

    Empirical factors are passed on as they are, because a file that extends this one may change them, or the
    rates that they scale. Call `convert_factors` once the whole chip has been read.
    """
    for step in _steps_from(stored_format, [_chip_to_format_2]):
        stated = step(stated, inherited)
    return stated


def _chip_to_format_2(stated: SourcedSettings, inherited: SourcedSettings) -> SourcedSettings:
    implied = _switched_off_by(stated)
    # A file that states core_launch_us was written for today's model, though it may not give its format.
    if "core_launch_us" in stated:
        return implied | stated
    if "launch_us" in stated:
        implied["core_launch_us"] = SourcedValue(0, _WHOLE_LAUNCH)
    if "partial_write_cost" in stated and "burst_size" not in stated:
        stated = stated | _partial_writes_in_bursts(inherited | stated)
    return implied | stated


def _switched_off_by(stated: SourcedSettings) -> SourcedSettings:
    """Return the settings that the factors in `stated` turned off, each with its value when off."""
    settings = (factor.switched_off for key, factor in _FACTORS.items() if key in stated)
    return {key: SourcedValue(off, _SWITCHED_OFF) for key, off in filter(None, settings)}


def _partial_writes_in_bursts(chip: SourcedSettings) -> SourcedSettings:
    """Restate the cost of a partial write in bursts, for as many bytes as format 1 counted in sectors."""
    settings = values_of(chip)
    if not settings["partial_write_cost"]:
        return {}
    sector_bytes = settings.get("sector_size") or settings.get("line_size") or _BURST_BYTES
    burst_bytes = min(settings.get("burst_size") or _BURST_BYTES, sector_bytes)
    origin = Origin("assumed", _CONVERTED + "partial_write_cost")
    cost = min(settings["partial_write_cost"] * sector_bytes / burst_bytes, 1000)
    changes = {"partial_write_cost": SourcedValue(cost, origin), _COST_IN_SECTORS: chip["partial_write_cost"]}
    return (
        changes if settings.get("burst_size") else changes | {"burst_size": SourcedValue(burst_bytes, origin)}
    )


def convert_factors(figures: SourcedSettings) -> SourcedSettings:
    """Replace a whole chip's empirical factors by the mechanisms that they stood for.

    If anything was converted, here or by `upgrade_chip`, the chip's `caution` says so.
    """
    chip = _UNSTATED | values_of(figures)
    converted = {key: figure for key, figure in figures.items() if key not in _FACTORS}
    factors = [key for key in _CONVERSIONS if chip[key] != _FACTORS[key].neutral]
    causes: dict[str, list[str]] = {}
    for factor in factors:
        try:
            changes = _CONVERSIONS[factor](chip)
        except KeyError:
            break  # The chip lacks a required setting, which Soc will report.
        chip |= changes
        for key, value in changes.items():
            causes.setdefault(key, []).append(factor)
            converted[key] = SourcedValue(value, Origin("assumed", _CONVERTED + " and ".join(causes[key])))
    if converted.pop(_COST_IN_SECTORS, None):
        factors.append("partial_write_cost")
    if factors:
        note = (
            f"These settings of l2sim 0.1.0 were converted to today's model: {', '.join(factors)}. "
            "Times may differ from that release's; CHANGELOG.md says by how much, and how to upgrade a chip."
        )
        origin = Origin("assumed", "the conversion of a chip of format 1")
        converted["caution"] = SourcedValue(f"{chip.get('caution', '')} {note}".strip(), origin)
    return converted


def _line_cycles(chip: Record) -> float:
    """Return how long one line takes to pass a core's port."""
    return float(chip["line_size"] / chip["load_bytes_per_cycle"])


def _slower_port(chip: Record) -> Record:
    """Divide the port's rate by the factor, as format 1 did in every kernel with more than one buffer."""
    return {"load_bytes_per_cycle": chip["load_bytes_per_cycle"] / chip["contention_factor"]}


def _slower_mte1(chip: Record) -> Record:
    """Slow both of MTE1's rates, and lengthen its overhead, by the factor."""
    factor = chip["mte1_contention_factor"]
    rates = {key: chip[key] / factor for key in ("l0a_bytes_per_cycle", "l0b_bytes_per_cycle")}
    return rates | {"mte1_overhead_cycles": chip["mte1_overhead_cycles"] * factor}


def _shorter_misses(chip: Record) -> Record:
    """Shorten each miss, because cores that shared a fetched line got it early by a share of a hit."""
    return {"miss_cycles": max(chip["miss_cycles"] - chip["merge_lead"] * _line_cycles(chip), 0)}


def _l2_latency(chip: Record) -> Record:
    """Turn the least time of a load into L2's latency, which a long load hides by overlapping the next."""
    latency, least = chip["l2_latency_cycles"], chip["least_load_cycles"]
    if least <= latency:
        return {}
    changes = {"l2_latency_cycles": least, "loads_in_flight": _OVERLAPPING_LOADS}
    if latency and chip["requests_in_flight"]:
        changes["requests_in_flight"] = chip["requests_in_flight"] * least / latency
    return changes


def _request_window(chip: Record, request_cycles: float) -> Record:
    """Limit the requests in flight so that, by Little's law, one completes every `request_cycles`."""
    latency = chip["l2_latency_cycles"] or request_cycles
    in_flight = min(latency / request_cycles, chip["requests_in_flight"] or float("inf"))
    changes = {"l2_latency_cycles": latency, "requests_in_flight": in_flight}
    if chip["miss_cycles"] and not chip["memory_latency"]:
        # A request that missed held its place for miss_cycles longer.
        changes["memory_latency"] = chip["miss_cycles"] * in_flight / chip["clock"] * 1e9
    return {key: value for key, value in changes.items() if value != chip[key]}


def _smaller_requests(chip: Record) -> Record:
    """Charge for an unaligned row by cutting it into several requests, in place of a fixed cost."""
    if not (worst_cycles := max(chip["misalignment_cycles"], default=0)):
        return {}
    changes = {"smallest_request": _SMALLEST_REQUEST_BYTES}
    if chip["requests_in_flight"]:
        return changes
    request_cycles = (_line_cycles(chip) + worst_cycles) / _REQUESTS_OF_UNALIGNED_ROW
    return changes | _request_window(chip, min(request_cycles, _line_cycles(chip)))


def _plain_copy_gain(chip: Record) -> Record:
    """Turn the separate cost of a miss on NZ data into a ratio to the cost of other misses."""
    gain = chip["miss_cycles"] / chip["fractal_miss_cycles"]
    return {"plain_copy_gain": min(max(gain, 0.1), 100)} if gain else {}


def _l2_bandwidth(chip: Record) -> Record:
    """Limit L2 to one line every `shared_request_cycles`, the rate at which it served shared requests."""
    bytes_per_s = chip["line_size"] * chip["clock"] / chip["shared_request_cycles"]
    return {"l2_bandwidth": min(bytes_per_s, chip["l2_bandwidth"] or 1e16)}


def _slice_rate(chip: Record) -> Record:
    """Set the rate of a slice so that two deliver the slower rate, as rows at `conflict_pitch` reach two."""
    rate = chip["load_bytes_per_cycle"] / chip["conflict_factor"] / 2
    return {"slice_bytes_per_cycle": min(rate, chip["slice_bytes_per_cycle"] or rate)}


def _memory_channels(chip: Record) -> Record:
    """Set the channels to twice the factor, because rows at `conflict_pitch` reach only two of them."""
    return {"memory_channels": max(2 * chip["conflict_miss_factor"], chip["memory_channels"] or 1)}


# Each function returns the settings that stand for one factor. It sees the results of those before it.
_CONVERSIONS: dict[str, Callable[[Record], Record]] = {
    "contention_factor": _slower_port,
    "mte1_contention_factor": _slower_mte1,
    "fractal_miss_cycles": _plain_copy_gain,
    "merge_lead": _shorter_misses,
    "least_load_cycles": _l2_latency,
    "request_cycles": lambda chip: _request_window(chip, chip["request_cycles"]),
    "misalignment_cycles": _smaller_requests,
    "shared_request_cycles": _l2_bandwidth,
    "conflict_factor": _slice_rate,
    "conflict_miss_factor": _memory_channels,
}


def upgrade_inputs(inputs: Mapping[str, Any]) -> Record:
    """Upgrade a checkpoint's header, or the inputs that a study's result records.

    The `revision` stays that of the model which made the runs. Raises InputError if the record is damaged.
    """
    record = dict(inputs)
    for step in _steps_from(record.get("format"), [_inputs_to_format_2]):
        try:
            record = step(record)
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"these are not the inputs of a study ({type(error).__name__}: {error})"
            ) from None
    with suppress(KeyError, TypeError):  # What is absent or damaged stays as it is.
        record["kernels"] = [_LATER_KERNEL_SETTINGS | kernel for kernel in record["kernels"]]
    return record


def _inputs_to_format_2(inputs: Record) -> Record:
    """Convert the chips. An axis whose values cannot keep their meaning becomes an axis of whole chips."""
    inputs = inputs | {"format": 2, "revision": 1}
    if "socs" not in inputs:  # The header of a checkpoint of single simulations has no chips.
        return inputs
    chips = [_figures_of(soc) for soc in inputs["socs"]]
    axes = dict(inputs.get("vary", ()))
    changed = {}
    for typed_key in list(axes):
        key = spelling_of(typed_key).removeprefix("soc.")
        if _changes_meaning(key, axes[typed_key], chips):
            changed[key] = axes.pop(typed_key)
    if changed:
        points = [dict(zip(changed, values, strict=True)) for values in product(*changed.values())]
        chips = [_named_after(point, _chip_at(point, chip)) for chip in chips for point in points]
        others = [[key, values] for key, values in axes.items() if spelling_of(key) != "soc"]
        inputs["vary"] = [["soc", [chip["name"].value for chip in chips]], *others]
    return inputs | {"socs": [_record_of(_whole_chip_to_format_2(chip)) for chip in chips]}


def _whole_chip_to_format_2(chip: SourcedSettings) -> SourcedSettings:
    return convert_factors(_chip_to_format_2(chip, {}))


def _changes_meaning(key: str, values: list[Any], chips: list[SourcedSettings]) -> bool:
    """Return whether `key` was removed, or converting one of the chips would alter one of these values."""
    return key in _FACTORS or any(
        _whole_chip_to_format_2(_chip_at({key: value}, chip))[key].value != value
        for chip in chips
        if key in chip
        for value in values
    )


def _chip_at(point: Record, chip: SourcedSettings) -> SourcedSettings:
    """Return the chip with the settings of one point of a sweep, as release 0.1.0 applied them."""
    origin = Origin("assumed", "a saved sweep")
    stated = {
        key: SourcedValue(tuple(value) if isinstance(value, list) else value, origin)
        for key, value in point.items()
    }
    no_latency = {"memory_latency": SourcedValue(0, _SWITCHED_OFF)} if "miss_cycles" in point else {}
    return chip | _switched_off_by(stated) | no_latency | stated


def _named_after(point: Record, chip: SourcedSettings) -> SourcedSettings:
    """Return the chip with the point's settings added to its name, as in "small contention_factor=1.5"."""
    name = " ".join([chip["name"].value, *(f"{key}={value}" for key, value in point.items())])
    return chip | {"name": chip["name"]._replace(value=name)}


def _figures_of(soc: Record) -> SourcedSettings:
    """Return the settings of a chip as a study's inputs record it. `_record_of` is the inverse."""
    return {
        key: SourcedValue(
            REMOVED_SETTINGS[key].parse(key, value) if key in _FACTORS else value,
            Origin(soc["statuses"][key], "a saved sweep"),
        )
        for key, value in soc["settings"].items()
    }


def _record_of(chip: SourcedSettings) -> Record:
    return {
        "settings": values_of(chip),
        "statuses": {key: figure.origin.status for key, figure in chip.items()},
    }
