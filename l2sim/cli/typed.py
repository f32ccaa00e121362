"""The options that the user typed, from which a screen builds the command to suggest as the next step."""

import shlex
from dataclasses import dataclass, fields
from typing import Any

# Every other flag is named after its field.
_NAMES = {
    "m": "-m",
    "n": "-n",
    "k": "-k",
    "soc_name": "--soc",
    "kernel_name": "--kernel",
    "settings": "--set",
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
        kept = self.without("--kernel", "--tile", "--split-k", "--bypass", "--schedule").options
        return Typed(tuple(option for option in kept if not option[-1].startswith("kernel.")))

    def command(self, name: str, flags: str = "") -> str:
        """Return the command `name` with these options and `flags`, which replace any that they repeat."""
        repeated = set(shlex.split(flags)) - {"--set"}
        words = [word for option in self.without(*repeated).options for word in option]
        return f"{shlex.join(['l2sim', name, *words])} {flags}".rstrip()
