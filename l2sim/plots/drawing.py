"""`plot`: the pictures of each kind of result, on an Axes or in a file.

Matplotlib is slow to load, so it and the modules that draw are imported only once a picture is wanted.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from l2sim.base.errors import InputError, unknown
from l2sim.base.files.outputs import check_writable, replacing
from l2sim.base.files.text import PathLike, suffix_of
from l2sim.running.results import Result
from l2sim.running.traces.rerun import whole_chain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Without dates, the same result always gives the same file.
_METADATA: dict[str, dict[str, None]] = {".png": {}, ".svg": {"Date": None}, ".pdf": {"CreationDate": None}}
_FIGURE_INCHES, _DOTS_PER_INCH = (8.0, 4.8), 110


def plot(result: object, picture: str | None = None, *, ax: "Axes | None" = None, **options: Any) -> "Axes":
    """Draw a result with Matplotlib.

    Args:
        result: What a call such as `simulate`, `tune` or `sweep` returned. The list that `simulate_chain`
            returns is drawn as one run.
        picture: The name of one of this result's pictures (docs/guides/traces.md). The default is the first.
        ax: The Axes to draw on. The default is a new figure.
        options: Any options of that picture.

    Returns:
        The Axes.

    Raises:
        InputError: If the result has no such picture, or the picture no such option.
    """
    from l2sim.plots.launches import choose_picture

    if isinstance(result, list):
        result = whole_chain(result)
    if isinstance(result, Result):
        picture = choose_picture(result, picture)
    draw = _drawer(type(result), picture, options)
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(figsize=_FIGURE_INCHES, layout="constrained").add_subplot()
    draw(result, ax, **options)
    return ax


def save_plot(result: object, path: PathLike, picture: str | None = None, **options: Any) -> None:
    """Write a result's picture to a .png, .svg or .pdf file, whole or not at all. It needs no display."""
    from matplotlib.figure import Figure

    suffix = suffix_of("plot", path, _METADATA)
    figure = Figure(_FIGURE_INCHES, layout="constrained")
    plot(result, picture, ax=figure.add_subplot(), **options)
    with replacing(path) as scratch:
        figure.savefig(scratch, format=suffix[1:], dpi=_DOTS_PER_INCH, metadata=_METADATA[suffix])


def check_plot_file(path: PathLike | None) -> None:
    """Refuse, before the work that makes the result, a file that `save_plot` could not write."""
    if path is not None:
        suffix_of("plot", path, _METADATA)
        check_writable(path)


def check_picture(kind: type, picture: str | None) -> None:
    """Refuse, before the work that makes it, a picture that this kind of result does not have."""
    _drawer(kind, picture, {})


def _drawer(kind: type, picture: str | None, options: dict[str, Any]) -> Callable[..., None]:
    from l2sim.plots import launches, measurements, reuse, studies, tuning

    by_kind: dict[type, Mapping[str, Callable[..., None]]] = {
        drawn: pictures
        for module in (tuning, launches, reuse, studies, measurements)
        for drawn, pictures in module.PICTURES.items()
    }
    pictures = next((by_kind[base] for base in kind.__mro__ if base in by_kind), None)
    if pictures is None:
        kinds = ", ".join(known.__name__ for known in by_kind)
        raise InputError(f"result is a {kind.__name__}, which has no picture; these have: {kinds}")
    name = next(iter(pictures)) if picture is None else str(picture)
    if name not in pictures:
        raise unknown("picture", name, pictures)
    allowed = list(inspect.signature(pictures[name]).parameters)[2:]
    for option in options:
        if option not in allowed:
            raise unknown(f"option of the {name} picture", option, allowed)
    return pictures[name]
