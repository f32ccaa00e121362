"""The version of the package and the revision of its timing model."""

__version__ = "0.2.0"
# Raise this in each release that can give another time or count for the same chip, kernel and problem.
# The runs in a checkpoint of another revision are then made again.
MODEL_REVISION = 4
