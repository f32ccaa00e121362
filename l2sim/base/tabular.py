"""What all results have in common: each is a table, in pandas and in a notebook."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from html import escape
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import pandas as pd

Frame: TypeAlias = "pd.DataFrame"  # pandas is imported only when a table is asked for, as that is slow
_SHOWN_ROWS = 30
# These keep MathJax from reading dollar signs in users' names.
_CLASSES = "tex2jax_ignore mathjax_ignore"


class Tabular(ABC):
    @abstractmethod
    def to_frame(self) -> Frame:
        """The result as a table."""

    def _shown_frame(self) -> Frame:
        """What a notebook shows."""
        return self.to_frame()

    def _headline(self) -> dict[str, Any]:
        """One row to show above the table: the answer, where the table only backs it."""
        return {}

    def _repr_html_(self) -> str:
        frames = [frame_of([headline])] if (headline := self._headline()) else []
        tables = (
            frame.to_html(index=False, escape=True, max_rows=_SHOWN_ROWS, na_rep="", float_format=_number)
            for frame in (*frames, self._shown_frame())
        )
        notes = (f"<p>Note: {escape(note)}</p>" for note in getattr(self, "notes", ()))
        return f'<div class="{_CLASSES}">{"".join((*tables, *notes))}</div>'


def frame_of(rows_or_columns: Iterable[Any]) -> Frame:
    import pandas as pd

    return pd.DataFrame(rows_or_columns)


def flattened_frame_of(rows: Iterable[dict[str, Any]]) -> Frame:
    """A nested key becomes a column such as `times_us.default`."""
    import pandas as pd

    return pd.json_normalize(list(rows))


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 10_000 else f"{value:.5g}"
