"""The flags of the commands that draw."""

from typing import Annotated

from l2sim.cli.flags import Text, flag

PlotFile = Annotated[Text, flag("Output", "FILE", "Draw the result in a .png, .svg or .pdf file.", "--plot")]
