"""Principal components. One class serves shape, texture and their combination."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh

from napari_congeal.core.parallel import Steps

_CHUNK = 2**21  # values turned to float64 at a time
_NEGLIGIBLE = 1e-13  # of the largest variance: rounding error, not a mode


@dataclass(frozen=True)
class Pca:
    """The principal axes of deviations from a mean, largest first.

    Attributes:
        axes: (n, features), orthonormal rows.
        energy: (n,), the sum of squares of the samples along each axis.
        total: The sum of squares of all samples, with what `rank` left out.
    """

    axes: np.ndarray
    energy: np.ndarray
    total: float

    @classmethod
    def fit(cls, deviations: np.ndarray, rank: int | None = None) -> Steps["Pca"]:
        """Decompose (samples, features) through the Gram matrix of its shorter side."""
        wide = len(deviations) <= deviations.shape[1]
        matrix = deviations if wide else deviations.T
        width = max(1, _CHUNK // max(1, len(matrix)))
        chunks = [np.s_[:, start : start + width] for start in range(0, matrix.shape[1], width)]
        gram = np.zeros((len(matrix), len(matrix)))
        for done, chunk in enumerate(chunks):
            yield done / len(chunks) / 2
            part = matrix[chunk].astype(float)
            gram += part @ part.T
        energy, vectors = eigh(gram, driver="evd")
        kept = np.flatnonzero(energy > _NEGLIGIBLE * energy.max(initial=0))[::-1][:rank]
        energy, vectors = energy[kept], vectors[:, kept].T
        axes = np.empty((len(kept), deviations.shape[1]), deviations.dtype)
        if wide:
            vectors = vectors / np.sqrt(energy)[:, None]
            for done, chunk in enumerate(chunks):
                yield (1 + done / len(chunks)) / 2
                axes[chunk] = vectors @ matrix[chunk]
        else:
            axes[:] = vectors
        return cls(axes, energy, float(gram.trace()))

    def extended(self, deviations: list[np.ndarray], rank: int) -> Steps["Pca"]:
        """One step of a streaming SVD: the scaled axes stand in for all the samples seen so far."""
        rows = np.concatenate([self.axes, *deviations])
        rows[: len(self.axes)] *= np.sqrt(self.energy)[:, None]
        merged = yield from Pca.fit(rows, rank)
        return Pca(merged.axes, merged.energy, merged.total + self.total - self.energy.sum())

    def above(self, energy: float) -> "Pca":
        """Without the axes that hold no more than `energy`."""
        count = int((self.energy > energy).sum())
        return Pca(self.axes[:count], self.energy[:count], self.total)

    def project(self, deviations: np.ndarray) -> np.ndarray:
        """(samples, features) to weights (samples, n)."""
        return deviations @ self.axes.T
