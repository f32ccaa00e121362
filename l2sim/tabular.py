"""What all results have in common: each is a table, in pandas and in a notebook."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

_SHOWN_ROWS = 30


class Tabular:
    def to_frame(self) -> "pd.DataFrame":
        raise NotImplementedError

    def _shown_frame(self) -> "pd.DataFrame":
        """What a notebook shows."""
        return self.to_frame()

    def _repr_html_(self) -> str:
        # The classes keep MathJax from reading dollar signs in users' names.
        return self._shown_frame().to_html(
            index=False, escape=True, max_rows=_SHOWN_ROWS, classes=["tex2jax_ignore", "mathjax_ignore"]
        )
