"""The quality table of an alignment, as a CSV file."""

import csv
import os
from pathlib import Path

import numpy as np

from ..core.result import Alignment, quality_columns


def write_quality(path: Path, result: Alignment) -> None:
    """Write what `result.quality.to_csv` would."""
    columns = quality_columns(result)
    cells = [
        np.where(column == column, column.astype(str), "") for column in map(np.asarray, columns.values())
    ]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator=os.linesep)
        writer.writerow(["image", *columns])
        writer.writerows(zip(range(len(result.flagged)), *(each.tolist() for each in cells), strict=True))
