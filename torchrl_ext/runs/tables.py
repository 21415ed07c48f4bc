"""`metrics.csv` and `evaluations.csv`: a row for each count of frames."""

from __future__ import annotations

import csv
import io
import math
import os
import warnings
from pathlib import Path
from typing import Any

from torchrl_ext.runs.files import keep_aside, write_atomically, writing

Row = dict[str, str]
COUNTS = ("frames", "iteration", "episodes", "updates")  # pandas may save them as 16.0.


class Table:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._columns: list[str] = []

    def rewind(self, frames: int) -> list[Row]:
        """Drop the rows that will be run again. Returns the others."""
        rows, whole = _parse(self.path, frames)
        if not whole:
            keep_aside(self.path, "was changed and cannot be read in full")
        kept = [row for row in rows if int(row["frames"]) <= frames]
        self._columns = list(kept[0]) if kept else []
        if self.path.exists():
            write_atomically(self.path, _as_csv(kept, self._columns, header=True))
        return kept

    def append(self, row: dict[str, Any]) -> None:
        """Add a row. A metric that is new gets a column, which is empty in the earlier rows."""
        if new := [name for name in row if name not in self._columns]:
            self._columns += new
            write_atomically(self.path, _as_csv([*self.rows(), row], self._columns, header=True))
            return
        with writing(self.path), self.path.open("ab") as file:
            file.write(_as_csv([row], self._columns, header=not file.tell()))

    def rows(self) -> list[Row]:
        return _parse(self.path, 0)[0]

    def sync(self) -> None:
        """Put it on the disk, so that it has every row of the checkpoint that follows."""
        if self._columns:
            with writing(self.path), self.path.open("ab") as file:
                os.fsync(file.fileno())


def read_rows(path: Path, saved_frames: int = 0) -> list[Row]:
    """The rows that hold only numbers, in order. A last line that was cut short is left out."""
    rows, whole = _parse(path, saved_frames)
    if not whole:
        warnings.warn(
            f"torchrl_ext: only {len(rows)} rows of {path} can be read. Save it with commas, one "
            "line of the original column names, and plain numbers.",
            stacklevel=2,
        )
    return rows


def _parse(path: Path, saved_frames: int) -> tuple[list[Row], bool]:
    """The rows, and whether they are all that the file holds.

    A last line without its end was cut short, unless a checkpoint at `saved_frames` vouches for
    it: an editor may save a file so.
    """
    with writing(path):
        text = path.read_text("utf-8-sig", "replace") if path.exists() else ""
    try:
        header, *lines = [line for line in csv.reader(io.StringIO(text)) if any(line)] or [[]]
    except csv.Error:
        return [], False
    rows = [_row(header, line) for line in lines]
    if rows and text[-1] != "\n" and (not rows[-1] or int(rows[-1]["frames"]) > saved_frames):
        rows.pop()
    by_frames = {int(row["frames"]): row for row in rows if row}
    whole = len(by_frames) == len(rows) and ("frames" in header or not text.strip())
    return [by_frames[frames] for frames in sorted(by_frames)], whole


def _row(header: list[str], line: list[str]) -> Row | None:
    """A column without a name is the index that pandas adds."""
    pairs = zip(header, line, strict=False)
    row = {name.strip(): cell.strip() for name, cell in pairs if name.strip()}
    try:
        numbers = {name: float(cell) for name, cell in row.items() if cell}
    except ValueError:
        return None
    counts = {name: numbers[name] for name in COUNTS if name in numbers}
    has_counts = "frames" in counts and math.isfinite(sum(counts.values()))
    if len(line) != len(header) or not has_counts:
        return None
    return row | {name: str(int(count)) for name, count in counts.items()}


def _as_csv(rows: list[dict[str, Any]], columns: list[str], header: bool) -> bytes:
    if not rows:
        return b""
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    if header:
        writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()
