"""The smooth part of an image's background, as a quadratic."""

from functools import lru_cache

import numpy as np

from .grid import Grid


@lru_cache(8)
def quadratics(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """A basis of quadratic forms (n, 16), of which the last is 1, and their values (n, samples)."""
    extent = np.multiply(grid.shape, grid.step)
    unit = Grid(grid.shape, tuple(grid.origin + extent / 2), tuple(extent / 2)).inverse
    axes = [axis for axis, size in enumerate((*grid.shape, 3)) if size > 2]
    rows, columns = np.array([(a, b) for a in axes for b in axes if a <= b]).T
    forms, points = unit[rows, :, None] * unit[columns, None, :], (unit @ grid.points().T).astype(np.float32)
    return (forms + forms.swapaxes(1, 2)).reshape(-1, 16) / 2, points[rows] * points[columns]


def _weights(images: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Of the terms, by least squares over the finite samples of (B, C, ...) images."""
    flat, size = images.reshape(-1, terms.shape[1]), len(terms)
    seen = np.isfinite(flat)
    normal = (seen @ (terms[:, None] * terms).reshape(size**2, -1).T).reshape(-1, size, size)
    right = np.where(seen, flat, 0) @ terms.T
    weights = np.linalg.solve(normal + 1e-6 * terms.shape[1] * np.eye(size), right[..., None])
    return weights.reshape(*images.shape[:2], size)


def shading(images: np.ndarray, pixels: Grid) -> np.ndarray:
    """The forms (B, C, 4, 4) that fit the images best, in their own frames."""
    forms, terms = quadratics(pixels)
    return (_weights(images, terms) @ forms).reshape(*images.shape[:2], 4, 4)


def flattened(images: np.ndarray) -> np.ndarray:
    """Images without their shading."""
    terms = quadratics(Grid(images.shape[2:]))[1]
    return images - (_weights(images, terms).astype(np.float32) @ terms).reshape(images.shape)
