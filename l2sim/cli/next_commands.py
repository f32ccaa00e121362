"""Write the command that a screen suggests as the next step, with the flags that the user already gave."""

import shlex
from collections.abc import Mapping
from typing import Any

from l2sim.cli.typed import Typed
from l2sim.problems import Gemm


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
