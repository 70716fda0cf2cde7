"""What `scan_audio` returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import UserError, some
from ..formats.tables import read_results

if TYPE_CHECKING:
    from pandas import DataFrame

NUMBERS = (
    "start_s", "end_s", "score", "seconds", "detected", "detections", "hours_recorded", "days", "best_score",
    "confirmed", "best_start_s",
)  # fmt: skip


@dataclass(frozen=True)
class ScanResult:
    """The tables in a scan's `folder`. Each is read when it is asked for."""

    folder: Path

    @property
    def detections(self) -> "DataFrame":
        return self.table("detections")

    @property
    def files(self) -> "DataFrame":
        return self.table("files")

    @property
    def species(self) -> "DataFrame":
        return self.table("species")

    def table(self, name: str) -> "DataFrame":
        """Read one of the scan's tables.

        Args:
            name: Its file's name without `.csv`, such as `occupancy`.

        Returns:
            Its rows. Seconds, scores and counts are numbers, and the rest is text.
        """
        path = self.folder / f"{name}.csv"
        if not path.is_file():
            tables = sorted(file.stem for file in self.folder.glob("*.csv"))
            raise UserError(f"{self.folder} has no table '{name}'. It has: {some(tables)}.")
        return read_results(path, numbers=NUMBERS)
