"""Write the command that a screen suggests as the next step, with the flags that the user already gave."""

import shlex
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from l2sim.problems import Gemm

# Every other flag is named after its field.
_FLAG_OF_FIELD = {"soc_name": "soc", "kernel_name": "kernel", "settings": "set"}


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
            words += _words(part if isinstance(part, Mapping) else _changed_in(part))
    return shlex.join(words)


def gemm_flags(gemm: Gemm) -> dict[str, Any]:
    """Return the flags for a GEMM that has no groups. The layouts are named, since their defaults vary."""
    always = ("m", "n", "k", "a_layout", "b_layout")
    return {
        key: value for key, value in gemm.to_dict().items() if key in always or value != getattr(Gemm, key)
    }


def _changed_in(group: Any) -> dict[str, Any]:
    return {
        _FLAG_OF_FIELD.get(field.name, field.name): value
        for field in fields(group)
        if (value := getattr(group, field.name)) != field.default
    }


def _words(values: Mapping[str, Any]) -> list[str]:
    """Return the words for these flags. A list repeats its flag, and None or False leaves the flag out."""
    words = []
    for name, value in values.items():
        option = f"-{name}" if len(name) == 1 else f"--{name.replace('_', '-')}"
        if value is True:
            words.append(option)
        elif value is not None and value is not False:
            for each in value if isinstance(value, list) else [value]:
                words += [option, str(each)]
    return words
