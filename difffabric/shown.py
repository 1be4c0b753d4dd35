"""How results get their pictures and words from `report`, which lies above them all."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Shown:
    """`report.FORMS` says which function shows a subclass in which form."""

    def plot(self) -> "Figure":
        """A Matplotlib figure, which shows itself in a notebook."""
        return self._as("figure")

    def _repr_html_(self) -> str | None:
        return self._as("html")

    def _as(self, form: str, *options: Any) -> Any:
        return resolve_name("difffabric.report:shown_as")(form, self, *options)
