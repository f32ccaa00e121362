"""How long work reports on itself."""

from collections.abc import Callable

Progress = Callable[[int, int], None]
"""Hears how much work is done, and how much there is. An exception from it stops the work.

One simulation counts transfers. A command that makes many runs counts runs. A search learns only as it goes
which runs it needs, so its total grows.
"""
