"""What all results have in common: each is a table, in pandas and in a notebook."""

from abc import ABC, abstractmethod
from html import escape
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

_SHOWN_ROWS = 30
# These keep MathJax from reading dollar signs in users' names.
_CLASSES = "tex2jax_ignore mathjax_ignore"


class Tabular(ABC):
    @abstractmethod
    def to_frame(self) -> "pd.DataFrame":
        """The result as a table."""

    def _shown_frame(self) -> "pd.DataFrame":
        """What a notebook shows."""
        return self.to_frame()

    def _headline(self) -> dict[str, Any]:
        """One row to show above the table: the answer, where the table only backs it."""
        return {}

    def _repr_html_(self) -> str:
        import pandas as pd

        frames = [pd.DataFrame([headline])] if (headline := self._headline()) else []
        tables = (
            frame.to_html(index=False, escape=True, max_rows=_SHOWN_ROWS, na_rep="", float_format=_number)
            for frame in (*frames, self._shown_frame())
        )
        notes = (f"<p>Note: {escape(note)}</p>" for note in getattr(self, "notes", ()))
        return f'<div class="{_CLASSES}">{"".join((*tables, *notes))}</div>'


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 10_000 else f"{value:.5g}"
