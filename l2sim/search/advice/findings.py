"""The records that `advise` returns, and its Markdown report."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from l2sim.base.settings.units import format_bytes
from l2sim.base.tabular import Frame, Tabular, frame_of
from l2sim.running.results import Result


@dataclass(frozen=True)
class Finding:
    """One fault, with its best fix.

    Attributes:
        check: The name of the check that found it.
        message: What is wrong, and how to fix it.
        gain: The share of the baseline's time that this fix alone saves, so the gains of several findings do
            not add up. It is None if the model cannot estimate the fault's cost, or if no fix was found.
        flags: What to append to the command to apply the fix.
        result: The Result with the fix.
    """

    check: str
    message: str
    gain: float | None
    flags: str = ""
    result: Result | None = field(default=None, repr=False)

    @property
    def time_us(self) -> float | None:
        """The time with this fix alone."""
        return self.result.time_us if self.result else None

    def to_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("check", "message", "gain", "flags", "time_us")}


@dataclass(frozen=True)
class Advice(Tabular):
    """The outcome of every check. Each check is in one of `findings`, `harmless` and `sound`.

    Attributes:
        problem: The GEMM in words.
        baseline: The Result of the kernel as it is.
        findings: The faults whose fix saves at least 1%, with the largest gain first. Faults whose cost the
            model cannot estimate come last.
        harmless: The faults that are present, but whose best fix saves under 1% here.
        sound: The checks that found no fault, each with the reason.
        applied: The checks whose fixes were made one after another. Each fix was chosen again for the kernel
            as the earlier fixes left it.
        flags: What to append to the command to apply the fixes in `applied`.
        changed: The Result with the fixes in `applied`.
        notes: What you should know before trusting the advice.
        origin: The name of the baseline's kernel.
    """

    problem: str
    baseline: Result = field(repr=False)
    findings: tuple[Finding, ...]
    harmless: tuple[Finding, ...] = field(repr=False)
    sound: Mapping[str, str] = field(repr=False)
    applied: tuple[str, ...]
    flags: str
    changed: Result = field(repr=False)
    notes: tuple[str, ...]
    origin: str = ""

    @property
    def gain(self) -> float:
        """The share of the baseline's time that all the fixes save together."""
        return 1 - self.changed.time_us / self.baseline.time_us

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return {
            "baseline": self.baseline.summary(),
            "findings": [finding.to_dict() for finding in self.findings],
            "harmless": [finding.to_dict() for finding in self.harmless],
            "sound": [{"check": check, "message": message} for check, message in self.sound.items()],
            "applied": self.applied,
            "flags": self.flags,
            "gain": self.gain,
            "changed": self.changed.summary(),
            "notes": self.notes,
        }

    def to_frame(self) -> Frame:
        """Return one row for each check, with its `status`: finding, harmless or sound."""
        rows = [{"status": "finding", **finding.to_dict()} for finding in self.findings]
        rows += [{"status": "harmless", **finding.to_dict()} for finding in self.harmless]
        rows += [{"status": "sound", "check": check, "message": why} for check, why in self.sound.items()]
        return frame_of(rows).reindex(columns=["check", "status", "gain", "time_us", "flags", "message"])

    def to_markdown(self) -> str:
        """Return a report that shows the baseline beside the changed kernel, and then every check."""
        parts = [
            f"# Advice for {_text(self.problem)} on {_text(self.baseline.soc)}",
            "Every figure is simulated, not measured.",
            "## Baseline and changed",
            f"Changes ({', '.join(self.applied)}): {_code(self.flags)}"
            if self.flags
            else "Nothing to change.",
            _table(("", "Baseline", "Changed", "Difference"), _comparison(self.baseline, self.changed)),
        ]
        for title, findings in (("Findings", self.findings), ("Present, but harmless here", self.harmless)):
            rows = [
                (finding.check, shown_gain(finding.gain), _text(finding.message), _code(finding.flags))
                for finding in findings
            ]
            if rows:
                parts += [f"## {title}", _table(("Check", "Gain alone", "Fault and fix", "Flags"), rows)]
        if sound := [(check, _text(why)) for check, why in self.sound.items()]:
            parts += ["## Checked and sound", _table(("Check", "Why"), sound)]
        if self.notes:
            parts += ["## Notes", "\n".join(f"- {_text(note)}" for note in self.notes)]
        return "\n\n".join(parts) + "\n"


def shown_gain(gain: float | None) -> str:
    return "unknown" if gain is None else f"{gain:.1%}".replace("-0.0%", "0.0%")


def _comparison(before: Result, after: Result) -> list[tuple[str, ...]]:
    def amounts(label: str, key: str, show: Callable[[float], str]) -> tuple[str, ...]:
        old, new = getattr(before, key), getattr(after, key)
        return label, show(old), show(new), f"{new / old - 1:+.1%}" if old else ""

    def shares(label: str, old: float, new: float) -> tuple[str, ...]:
        return label, f"{old:.1%}", f"{new:.1%}", f"{100 * (new - old):+.1f} points"

    def words(label: str, key: str) -> tuple[str, ...]:
        old, new = getattr(before, key), getattr(after, key)
        return label, _text(old), _text(new), "same" if old == new else "changed"

    return [
        amounts("Time, us", "time_us", "{:,.1f}".format),
        amounts("TFLOPS", "tflops", "{:.1f}".format),
        shares("L2 read hits", before.l2_read_hit_rate, after.l2_read_hit_rate),
        amounts("Read from memory", "memory_read_bytes", format_bytes),
        amounts("Written to memory", "memory_write_bytes", format_bytes),
        *(
            shares(f"{pipe} ratio", old, after.pipe_ratios.get(pipe, 0))
            for pipe, old in before.pipe_ratios.items()
        ),
        words("Limit", "bottleneck"),
        words("Tile", "tile"),
        words("Schedule", "schedule"),
        words("blockDim", "block_dim"),
    ]


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headers, ["---"] * len(headers), *rows))


def _text(text: object) -> str:
    """Escape Markdown, so that users' names for chips and schedules stay plain text."""
    printable = "".join(c if c.isprintable() else " " for c in str(text))
    return re.sub(r"([\\`*_\[\]<>|&$~#!])", r"\\\1", printable)


def _code(flags: str) -> str:
    """Format flags as code. They need no escaping, since they hold only l2sim's own words and numbers."""
    return f"`{flags}`" if flags else ""
