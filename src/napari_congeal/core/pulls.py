"""What each tile asks of the warp: the cost of shifting it, as a parabola."""

from typing import NamedTuple

import numpy as np

from .jit import jit
from .lanes import LANES, lanes, vectors
from .simd import spread, total
from .tiles import AXES, GG, GS, GU, G, N, S, Tiles, U


@jit
def _pull(
    sums: np.ndarray, trust: np.ndarray, levels: np.ndarray, each: np.ndarray, tensors: np.ndarray,
    forces: np.ndarray, excess: np.ndarray,
) -> None:  # fmt: skip
    (images, channels, _, tiles), last = sums.shape[:4], forces.shape[1] - 1
    m, good, level, tensor, force = lanes(sums), lanes(trust), lanes(levels), lanes(tensors), lanes(forces)
    for i in range(images):
        for c in range(channels):
            precision, offset, stretch, change = (
                each[0, i, c],
                each[1, i, c],
                1 / each[2, i, c],
                each[3, i, c],
            )
            for t in range(tiles):
                w, taken = precision * good[i, c, t], offset / max(m[i, c, N, t], 1)
                # The residual is what is left of the mean shift once the new exposure is allowed for.
                left = m[i, c, S, t] * stretch - change * m[i, c, U, t] - level[i, c, t] * m[i, c, N, t]
                for a in range(last + 1):
                    own = AXES[a]
                    g = m[i, c, own + G, t]
                    along = (
                        m[i, c, own + GS, t] * stretch - change * m[i, c, own + GU, t] - level[i, c, t] * g
                    )
                    force[i, last - a, t] += w * (taken * g * left - along) * (1 / max(1 + change, 0.7))
                    for b in range(a + 1):
                        product = m[i, c, own + GG + b, t] - taken * g * m[i, c, AXES[b] + G, t]
                        tensor[i, last - a, last - b, t] += w * product
                        tensor[i, last - b, last - a, t] = tensor[i, last - a, last - b, t]
        # Residuals that are more than noise are smooth, and so hold less evidence than their pixels suggest.
        # It shows as tiles that pull apart harder than their variance allows.
        squares = information = spread(0, LANES)
        for a in range(last + 1):
            for t in range(tiles):
                squares += force[i, a, t] * force[i, a, t]
                information += tensor[i, a, a, t]
        excess[i] = max(total(squares) / (total(information) + 1e-9), 1.0)
        for a in range(last + 1):
            for t in range(tiles):
                force[i, a, t] *= 1 / excess[i]
                for b in range(last + 1):
                    tensor[i, a, b, t] *= 1 / excess[i]


@jit
def _length(tensors: np.ndarray, moves: np.ndarray, out: np.ndarray) -> None:
    (images, axes, tiles), tensor, shift = moves.shape[:3], lanes(tensors), lanes(moves)
    for i in range(images):
        squares = weights = spread(0, LANES)
        for t in range(tiles):
            square = weight = spread(0, LANES)
            for a in range(axes):
                square, weight = square + shift[i, a, t] * shift[i, a, t], weight + tensor[i, a, a, t]
            squares, weights = squares + weight * square, weights + weight
        out[i] = np.sqrt(max(total(squares) / (total(weights) + 1e-9), 0.0))


class Pulls(NamedTuple):
    """Shifts are along the last d axes, 2 or 3."""

    tensor: np.ndarray  # (B, d, d, tiles): the Hessian
    force: np.ndarray  # (B, d, tiles): the downhill gradient
    excess: np.ndarray  # (B,): how many times harder the tiles pull apart than noise would; both are over it

    @classmethod
    def of(cls, tiles: Tiles, precision: np.ndarray, change: np.ndarray, level: np.ndarray) -> "Pulls":
        """`precision` and `change` are (B, C), and the first weighs the channels.

        The patterns are taken to exceed the mean by `change` times the mean, plus `level` (B, C, tiles).
        """
        (images, _, kinds, count), summary = tiles.sums.shape, tiles.summary
        axes = AXES.index(kinds)
        tensor, force = (np.zeros((images, *shape, count), np.float32) for shape in ((axes, axes), (axes,)))
        each, excess = np.array([precision, summary.offset, summary.slope, change]), np.empty(images)
        _pull(*map(vectors, (tiles.sums, tiles.trust, level)), each, vectors(tensor), vectors(force), excess)
        return cls(tensor, force, excess)

    def length(self, shifts: np.ndarray) -> np.ndarray:
        """The RMS of each image's (d, tiles) shifts, weighted by the information in each tile."""
        out = np.empty(len(shifts))
        _length(vectors(self.tensor), vectors(shifts), out)
        return out
