"""What published data do not settle about a chip, as named variations of it."""

from l2sim.errors import InputError
from l2sim.hardware.soc import UNSETTLED, Soc
from l2sim.settings.values import choice

DEFAULT = "default"
_NAME = choice(DEFAULT, *UNSETTLED)
_CHANGES = {
    DEFAULT: {},
    "safe-capacity": {"l2_capacity": "safe"},
    "hashed-index": {"l2_index": "hashed"},
    "no-wait": {"l2_merging": "no-wait"},
}


def assume(soc: Soc, name: str) -> Soc:
    """The chip as it would be under the named assumption."""
    name = _NAME.parse("assume", name)
    if name in _CHANGES:
        return soc.replace(**_CHANGES[name]) if _CHANGES[name] else soc
    if soc.other_memory_bandwidth_bytes_per_s is None:
        raise InputError(f"assume is {name}, but {soc.name} has only one memory bandwidth")
    return soc.replace(memory_bandwidth=soc.other_memory_bandwidth_bytes_per_s)


def open_assumptions(soc: Soc) -> dict[str, Soc]:
    """The default, and each unsettled assumption that makes a difference to this chip."""
    two_vendors = soc.other_memory_bandwidth_bytes_per_s is not None
    varied = {name: assume(soc, name) for name in soc.unsettled if name in _CHANGES or two_vendors}
    return {DEFAULT: soc} | {name: chip for name, chip in varied.items() if chip != soc}
