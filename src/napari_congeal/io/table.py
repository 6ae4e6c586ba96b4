"""The quality table of an alignment, without pandas, which takes longer to import than most runs take."""

import csv
import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from ..core.result import Alignment


def quality_columns(result: "Alignment") -> dict[str, np.ndarray]:
    """The columns of `result.quality`."""
    return result.transforms.motion(result.settings.spacing) | result.solution.quality


def write_quality(path: Path, result: "Alignment") -> None:
    """Write what `result.quality.to_csv` would."""
    columns = quality_columns(result)
    cells = [
        np.where(column == column, column.astype(str), "") for column in map(np.asarray, columns.values())
    ]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator=os.linesep)
        writer.writerow(["image", *columns])
        writer.writerows(zip(range(len(result.flagged)), *(each.tolist() for each in cells), strict=True))
