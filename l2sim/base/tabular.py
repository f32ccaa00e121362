"""The base class of results, which gives each one a pandas table and a display in notebooks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from html import escape
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import pandas as pd

Frame: TypeAlias = "pd.DataFrame"  # Importing pandas is slow, so it waits until a table is asked for.
_SHOWN_ROWS = 30
# These CSS classes keep MathJax from reading dollar signs in users' names.
_NO_MATHJAX = "tex2jax_ignore mathjax_ignore"


class Tabular(ABC):
    """A result that can be shown as a table. A subclass needs to define only `to_frame`."""

    @abstractmethod
    def to_frame(self) -> Frame:
        """Return the result as a pandas DataFrame."""

    def _shown_frame(self) -> Frame:
        """Return the table that a notebook shows."""
        return self.to_frame()

    def _headline(self) -> dict[str, Any]:
        """Return one row to show above the table, for a result whose table only supports its answer."""
        return {}

    def _repr_html_(self) -> str:
        frames = [frame_of([headline])] if (headline := self._headline()) else []
        tables = (
            frame.to_html(
                index=False, escape=True, max_rows=_SHOWN_ROWS, na_rep="", float_format=_format_number
            )
            for frame in (*frames, self._shown_frame())
        )
        notes = (f"<p>Note: {escape(note)}</p>" for note in getattr(self, "notes", ()))
        return f'<div class="{_NO_MATHJAX}">{"".join((*tables, *notes))}</div>'


def frame_of(rows_or_columns: Iterable[Any]) -> Frame:
    import pandas as pd

    return pd.DataFrame(rows_or_columns)


def flattened_frame_of(rows: Iterable[dict[str, Any]]) -> Frame:
    """Return a DataFrame in which each nested key is a column, such as `times_us.default`."""
    import pandas as pd

    return pd.json_normalize(list(rows))


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 10_000 else f"{value:.5g}"
