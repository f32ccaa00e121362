"""The flags of the commands that draw."""

from typing import Annotated, Any

from l2sim.cli.flags import Text, flag
from l2sim.errors import InputError
from l2sim.plots.drawing import check_picture, check_plot_file

PlotFile = Annotated[Text, flag("Output", "FILE", "Draw the result in a .png, .svg or .pdf file.", "--plot")]


def check_plot_flags(kind: type, plot: str | None, picture: str | None) -> None:
    """`kind` is the class of the result to come."""
    check_plot_file(plot)
    if picture is not None:
        if plot is None:
            raise InputError(f"picture is {picture!r}, but there is no file for it; give --plot FILE too")
        check_picture(kind, picture)


def picture_flag(names: str) -> Any:
    return flag("Output", "NAME", f"What --plot draws: {names}.", "--picture")
