"""Quantiles over the images. A sweep takes dozens, and numpy's own spend their time on checks."""

from typing import Any

import numpy as np


def quantile(values: np.ndarray, share: float) -> Any:
    """`np.quantile(values, share, axis=0)`."""
    ordered, (index, part) = np.sort(values, 0), divmod(share * (len(values) - 1), 1)
    below = ordered[int(index)]
    return below + part * (ordered[int(index) + 1] - below) if part else below


def median(values: np.ndarray) -> Any:
    """`np.median(values, axis=0)`."""
    return quantile(values, 0.5)
