"""An offset and a scale that bring any real values within reach of float32."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Units:
    """The solver sees (value - offset) / scale, by channel. Ordinary data needs none of this."""

    offset: np.ndarray
    scale: np.ndarray

    @classmethod
    def needed_for(cls, sample: np.ndarray) -> "Units | None":
        """Choose from (C, n) float64 values, or give None if float32 holds them well as they are."""
        offset, scale = np.zeros(len(sample)), np.ones(len(sample))
        for c, values in enumerate(sample):
            values = np.sort(values[np.isfinite(values)])
            if not len(values):
                continue
            low, middle, high = values[[len(values) // 100, len(values) // 2, -1 - len(values) // 100]] / 2
            spread = high - low or values[-1] / 2 - values[0] / 2
            if spread and abs(middle) / 1024 > spread:
                offset[c] = 2 * middle
            if spread and not 2.0**-30 < spread < 2.0**30:
                scale[c] = 2.0 ** np.floor(np.log2(spread))
        return cls(offset, scale) if offset.any() or (scale != 1).any() else None

    def reduce(self, values: np.ndarray) -> np.ndarray:
        """(..., C, Z, Y, X) in the input's units, as the solver sees them."""
        return (values - self.offset[:, None, None, None]) / self.scale[:, None, None, None]

    def restore(self, values: np.ndarray, power: int = 0) -> np.ndarray:
        """The reverse, in float64. A `power` of 1 is for differences, and 2 for their squares."""
        scale, offset = self.scale[:, None, None, None], self.offset[:, None, None, None]
        return values * scale**power if power else values * scale + offset
