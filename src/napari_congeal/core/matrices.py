"""Many small matrices at once. LAPACK and scipy take them one at a time, at a microsecond or more each."""

import numpy as np

from .jit import inlined, jit


@inlined
def invert(matrix: np.ndarray) -> None:
    """In place. It must be positive definite, and so needs no pivoting."""
    for p in range(len(matrix)):
        scale, matrix[p, p] = 1 / matrix[p, p], 1
        for b in range(len(matrix)):
            matrix[p, b] *= scale
        for a in range(len(matrix)):
            if a != p:
                factor, matrix[a, p] = matrix[a, p], 0
                for b in range(len(matrix)):
                    matrix[a, b] -= factor * matrix[p, b]


@jit
def _undo(matrices: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(matrices)):
        m, inverse = matrices[i], out[i]
        for a in range(3):
            p, q = (a + 1) % 3, (a + 2) % 3
            for b in range(3):
                inverse[b, a] = m[p, (b + 1) % 3] * m[q, (b + 2) % 3] - m[p, (b + 2) % 3] * m[q, (b + 1) % 3]
        determinant = m[0, 0] * inverse[0, 0] + m[0, 1] * inverse[1, 0] + m[0, 2] * inverse[2, 0]
        for a in range(3):
            for b in range(3):
                inverse[a, b] /= determinant
                inverse[a, 3] -= inverse[a, b] * m[b, 3]
        inverse[3, 3] = 1


def undone(matrices: np.ndarray) -> np.ndarray:
    """The inverses of affine maps (K, 4, 4), by Cramer's rule."""
    out = np.zeros(matrices.shape)
    _undo(np.array(matrices, float, order="C"), out)
    return out


@jit
def _advance(matrices: np.ndarray, motions: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(matrices)):
        m, new, size = motions[i % len(motions)], out[i], 0.0
        for a in range(3):
            z = y = x = w = 0.0
            for order in range(12, 0, -1):
                z, y, x, w = (
                    matrices[i, a, 0] + (z * m[0, 0] + y * m[1, 0] + x * m[2, 0]) * (1 / order),
                    matrices[i, a, 1] + (z * m[0, 1] + y * m[1, 1] + x * m[2, 1]) * (1 / order),
                    matrices[i, a, 2] + (z * m[0, 2] + y * m[1, 2] + x * m[2, 2]) * (1 / order),
                    matrices[i, a, 3] + (z * m[0, 3] + y * m[1, 3] + x * m[2, 3]) * (1 / order),
                )
            new[a, 0], new[a, 1], new[a, 2], new[a, 3], size = z, y, x, w, size + z * z + y * y + x * x
        volume = 0.0
        for b in range(3):
            volume += new[0, b] * (
                new[1, (b + 1) % 3] * new[2, (b + 2) % 3] - new[1, (b + 2) % 3] * new[2, (b + 1) % 3]
            )
        for k in range(12 * (size < 100 and volume > 0.01), 16):
            new.flat[k] = matrices[i].flat[k]


def advanced(matrices: np.ndarray, motions: np.ndarray) -> np.ndarray:
    """Affine maps (K, 4, 4) times the exponential of one small motion, or of one each.

    An image that matches nothing is pushed about at random. To keep its numbers finite, a map stays as it is
    if it would stretch tenfold or shrink a volume a hundredfold.
    """
    out = np.empty(matrices.shape)
    _advance(np.ascontiguousarray(matrices), np.ascontiguousarray(motions).reshape(-1, 4, 4), out)
    return out


def expm(motions: np.ndarray) -> np.ndarray:
    """The exponentials of small motions (..., 4, 4), within the limits of `advanced`."""
    return advanced(np.tile(np.eye(4), (motions.size // 16, 1, 1)), motions).reshape(motions.shape)


def logm(matrices: np.ndarray) -> np.ndarray:
    """sinh(log M), which stands in for log M: it stays in a family's algebra, and has no branch cut."""
    return (matrices - undone(matrices)) / 2
