"""Infer which chip a profile came from. No profile names its chip, but its clock and blocks are clues.

A preset with the profile's clock and number of blocks is taken, and the note lists any others that fit. Those
may differ in memory and in L2. A profile that shows no clock is taken as the default chip's, unless its
blocks need more cores.
"""

from collections.abc import Sequence
from statistics import median

from l2sim.hardware import Soc, load_soc
from l2sim.hardware.presets import ascend_presets
from l2sim.readers.profiler import ProfiledKernel

_CLOCK_TOLERANCE = 0.01


class ChipEvidence:
    """What a profile's launches show of their chip."""

    def __init__(self, launches: Sequence[ProfiledKernel]) -> None:
        self._clocked = [launch for launch in launches if launch.clock_hz]
        self._clocks_hz: dict[int, float] = {}
        self._blocks = max(launch.block_dim or 0 for launch in launches)
        # CANN never launches more blocks than there are cores. A user's kernels may.
        self._least_cores = max((launch.block_dim or 0 for launch in launches if launch.vendor), default=0)

    def likely_chip(self) -> tuple[Soc, str]:
        """Return the preset to assume when the user names none, and a sentence that says so and why."""
        default, fitting = load_soc(), self._fitting_presets()
        if not fitting:
            return default, (
                f"The profile does not show which chip it is from, so {default.name} is assumed. "
                "Give yours with --soc."
            )
        chip = default if default in fitting else fitting[0]
        others = ", ".join(other.name for other in fitting if other != chip)
        return chip, (
            f"The profile does not name its chip. {chip.name} is assumed, because the profile shows "
            f"{self._seen(chip.cores)}. "
            + (f"These chips fit too: {others}. " if others else "")
            + "Give yours with --soc."
        )

    def objections_to(self, soc: Soc) -> list[str]:
        """Return a note if the profile cannot have come from this chip."""
        if self._allows(soc):
            return []
        fitting = self._fitting_presets()
        advice = "Check --soc, or describe your chip with --set cores=N and --set clock=F."
        if fitting:
            advice = f"These chips fit the profile: {', '.join(chip.name for chip in fitting)}."
        seen = self._seen(fitting[0].cores if fitting else max(self._least_cores, soc.cores))
        return [
            f"The profile shows {seen}, but {soc.name} has {soc.cores} cores at "
            f"{soc.clock_hz / 1e6:.0f} MHz. {advice}"
        ]

    def _fitting_presets(self) -> list[Soc]:
        """Return the presets that the profile allows. If its blocks exactly fill some, return only those."""
        if not self._clocked and self._allows(load_soc()):
            return []  # Small launches leave cores idle, so their blocks alone point to no smaller chip.
        allowed = [chip for chip in ascend_presets() if self._allows(chip) and not chip.caution]
        return [chip for chip in allowed if chip.cores == (self._least_cores or self._blocks)] or allowed

    def _allows(self, soc: Soc) -> bool:
        clock_hz = self._clock_hz(soc.cores) or soc.clock_hz
        return self._least_cores <= soc.cores and abs(clock_hz / soc.clock_hz - 1) <= _CLOCK_TOLERANCE

    def _clock_hz(self, cores: int) -> float | None:
        """Return the clock that the counters imply if the chip has this many cores."""
        if self._clocked and cores not in self._clocks_hz:
            self._clocks_hz[cores] = median(launch.clock_on(cores) or 0 for launch in self._clocked)
        return self._clocks_hz.get(cores)

    def _seen(self, cores: int) -> str:
        """Describe the evidence, as in "up to 24 blocks at 1800 MHz"."""
        seen = [f"up to {self._blocks} blocks"] if self._blocks else []
        if clock_hz := self._clock_hz(cores):
            seen.append(f"{clock_hz / 1e6:.0f} MHz")
        return " at ".join(seen)
