"""Principal components. One class serves shape, texture and their combination."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh

from napari_congeal.core.parallel import Steps, add_up, part, run

_CHUNK = 2**18  # values that a thread works on at a time
_NEGLIGIBLE: dict[type, float] = {
    np.float64: 1e-13,
    np.float32: 1e-6,
}  # of the largest variance: rounding error, not a mode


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
    def fit(
        cls, parts: list[np.ndarray], rank: int | None = None, precision: type = np.float64
    ) -> Steps["Pca"]:
        """Decompose (samples, features), given in runs of samples, by the Gram matrix of its shorter side."""
        count, features = sum(map(len, parts)), parts[0].shape[1]
        wide = count <= features
        parts = parts if wide else [np.concatenate(parts).T]
        width = max(2048, _CHUNK // max(1, min(count, features)))
        chunks = [slice(start, start + width) for start in range(0, max(count, features), width)]

        def columns(chunk: slice) -> np.ndarray:
            return np.concatenate([each[:, chunk] for each in parts], dtype=precision)

        gram = yield from part(0, 0.5, add_up(None, lambda chunk: (rows := columns(chunk)) @ rows.T, chunks))
        energy, vectors = eigh(gram, driver="evd")
        kept = np.flatnonzero(energy > _NEGLIGIBLE[precision] * energy.max(initial=0))[::-1][:rank]
        energy, vectors = energy[kept], np.ascontiguousarray(vectors[:, kept].T)
        axes = np.empty((len(kept), features), parts[0].dtype)
        if wide:
            vectors /= np.sqrt(energy)[:, None]
            yield from part(
                0.5, 1, run(None, lambda at: np.matmul(vectors, columns(at), out=axes[:, at]), chunks)
            )
        else:
            axes[:] = vectors
        return cls(axes, energy.astype(float), float(gram.trace(dtype=float)))

    def extended(self, deviations: list[np.ndarray], rank: int, precision: type) -> Steps["Pca"]:
        """One step of a streaming SVD: the axes, scaled in place, stand in for all the samples so far."""
        np.multiply(self.axes, np.sqrt(self.energy, dtype=self.axes.dtype)[:, None], out=self.axes)
        merged = yield from Pca.fit([self.axes, *deviations], rank, precision)
        return Pca(merged.axes, merged.energy, merged.total + self.total - self.energy.sum())

    def above(self, energy: float) -> "Pca":
        """Without the axes that hold no more than `energy`."""
        count = int((self.energy > energy).sum())
        return Pca(self.axes[:count], self.energy[:count], self.total)

    def project(self, deviations: np.ndarray) -> np.ndarray:
        """(samples, features) to weights (samples, n)."""
        return deviations @ self.axes.T
