"""Writing the command that a screen suggests as the next step, with the options that the user typed."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from l2sim.problems import Gemm

# Every other flag is named after its field.
_NAMES = {
    "m": "-m",
    "n": "-n",
    "k": "-k",
    "soc_name": "--soc",
    "kernel_name": "--kernel",
    "settings": "--set",
    "source": "--from",
}


@dataclass(frozen=True)
class Typed:
    """Options, each as its words, such as ("-m", "1024") or ("--bias",)."""

    options: tuple[tuple[str, ...], ...]

    @classmethod
    def of(cls, *groups: Any, **others: object) -> "Typed":
        """Return the flags of these groups that differ from their defaults, and then the `others`."""
        values = {
            field.name: getattr(group, field.name)
            for group in groups
            for field in fields(group)
            if getattr(group, field.name) != field.default
        }
        options: list[tuple[str, ...]] = []
        for key, value in (values | others).items():
            name = _NAMES.get(key, f"--{key.replace('_', '-')}")
            for each in value if isinstance(value, list | tuple) else [value]:
                if each is not None:
                    options.append((name,) if each is True else (name, str(each)))
        return cls(tuple(options))

    def value(self, name: str) -> str | None:
        """Return the value of the option `name`, or None if it was not given."""
        return next((option[-1] for option in self.options if option[0] == name), None)

    def without(self, *names: str) -> "Typed":
        return Typed(tuple(option for option in self.options if option[0] not in names))

    def without_kernel(self) -> "Typed":
        """Return the options without those that describe the kernel and its order."""
        kept = self.without("--kernel", "--from", "--tile", "--split-k", "--bypass", "--schedule").options
        return Typed(tuple(option for option in kept if not option[-1].startswith("kernel.")))

    def command(self, name: str, flags: str = "") -> str:
        """Return the command `name` with these options and `flags`, which replace any that they repeat."""
        repeated = set(shlex.split(flags)) - {"--set"}
        words = [word for option in self.without(*repeated).options for word in option]
        return f"{shlex.join(['l2sim', name, *words])} {flags}".rstrip()


def command_line(command: str, *parts: Any) -> str:
    """Return a command that can be pasted into a shell.

    For example, `command_line("tune", problem, {"soc": "my board.toml"})` might return
    `l2sim tune -m 64 -n 64 -k 64 --soc 'my board.toml'`. Each part is a path, a mapping from the names of
    flags to their values, or a group of flags. A group gives only the flags that differ from their defaults.
    """
    words = ["l2sim", *command.split()]
    for part in parts:
        if isinstance(part, str):
            words.append(f"./{part}" if part.startswith("-") else part)
        else:
            typed = Typed.of(**part) if isinstance(part, Mapping) else Typed.of(part)
            words += (word for option in typed.options for word in option)
    return shlex.join(words)


def gemm_flags(gemm: Gemm) -> dict[str, Any]:
    """Return the flags for a GEMM that has no groups. The layouts are named, since their defaults vary."""
    always = ("m", "n", "k", "a_layout", "b_layout")
    return {
        key: value for key, value in gemm.to_dict().items() if key in always or value != getattr(Gemm, key)
    }
