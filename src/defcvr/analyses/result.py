"""What the result of every analysis can do: give its verdict, and write its page and tables."""

from abc import ABC, abstractmethod
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from defcvr.reports.page import Page
from defcvr.reports.tables import ReportTable
from defcvr.system.files import write_json, write_text
from defcvr.system.folders import replacing
from defcvr.terminal import one_line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PAGE = "report.html"


class AnalysisResult(ABC):
    """The base of results, which are frozen dataclasses with `repr=False`.

    A result lays out its own page. Its figures are drawn by a module beside it that takes plain
    tables and arrays, and that `page` imports, since matplotlib is slow to load.

    Attributes:
        command: The command that makes the result, and owns its files in an output folder.
        files: What is written beside the page: from a file's name to the attribute that it holds,
            an Arrow table for `.csv` or a dict or list for `.json`.
        inputs: The files that were analysed, which `write` never replaces.
    """

    command: ClassVar[str]
    files: ClassVar[dict[str, str]]
    inputs: tuple[Path, ...]

    def __init_subclass__(cls) -> None:
        """People print a verdict, and most quote the log's own values."""
        own = cls.verdict
        cls.verdict = wraps(own)(lambda self: one_line(own(self)))  # type: ignore[method-assign]

    @abstractmethod
    def verdict(self) -> str:
        """The answer, in a sentence or two."""

    @abstractmethod
    def summary(self) -> str:
        """A short account for a terminal."""

    @abstractmethod
    def page(self) -> Page:
        """The full account, with figures."""

    @abstractmethod
    def plot(self) -> "Figure":
        """The page's main figure."""

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return self.page().fragment()

    def write_more(self, folder: Path) -> None:  # noqa: B027 - most results have nothing more.
        """Writes any files of other kinds than those in `files`."""

    def write(self, folder: str | Path) -> Path:
        """Writes `report.html` and the result's `files` together, and returns the page's path."""
        with replacing(folder, self.command, self.inputs) as staged:
            self.page().write(staged / PAGE)
            for name, attribute in self.files.items():
                content = getattr(self, attribute)
                if name.endswith(".json"):
                    write_json(staged / name, content)
                else:
                    table = ReportTable.from_dicts(content.to_pylist(), content.column_names)
                    write_text(staged / name, table.csv())
            self.write_more(staged)
        return Path(folder).expanduser() / PAGE
