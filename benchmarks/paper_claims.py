"""The experiments behind each claim of Vedaldi and Soatto (2006), as numbers. The tests run them too."""

from dataclasses import replace

import numpy as np
from scipy.cluster.hierarchy import fclusterdata
from scipy.ndimage import gaussian_filter

import napari_congeal as nc
from napari_congeal.core.grid import Grid
from napari_congeal.core.stack import Stack
from napari_congeal.core.templates import Templates
from napari_congeal.core.tradeoff import with_warps
from napari_congeal.core.warps import Warps

LAM, SIGMA = 1e-3, 0.03  # read off the paper's plots


def toy(seed, radius=5.0, sets=60, points=12):
    """Sets of unit Gaussian points, shifted uniformly within two discs that touch: (sets, points, 2)."""
    rng = np.random.default_rng(seed)
    within = radius * np.sqrt(rng.random(sets)) * np.exp(2j * np.pi * rng.random(sets))
    shifts = within + radius * rng.choice([-1, 1], sets)
    return rng.normal(size=(sets, points, 2)) + np.c_[shifts.real, shifts.imag][:, None]


def toy_run(sets, stages):
    """The points at each sweep, with a kernel as wide as a set, and the number of modes at the end."""
    path = sets + nc.align_points(sets, sigma=1.0, stages=stages).path[:, :, None, :2, 2]
    return path, int(fclusterdata(path[-1].mean(1), 1.5, "distance").max())


def softened(digits):
    """MNIST's strokes are so sharp that any resampling loses more than alignment gains. These are not."""
    return gaussian_filter(digits.astype(np.float32), (0, 1, 1))


def align(digits, stages="both"):
    return nc.align(digits, "affine", LAM, sigma=SIGMA, stages=stages, progress=False)


def paper_cost(result, warps):
    """R and D of the paper's equation (3) for some warps, with their best templates.

    Unlike the maps, this pads with zeros and measures D on each image's own pixels, so that a warp pays for
    whatever it shrinks or pushes out of the frame.
    """
    stack, grid = result.stack, Grid(result.stack.shape)
    images = stack.block(0, stack.count).read() / np.float32(stack.data.max())
    pulled = Stack(np.nan_to_num(warps.pull(images, grid)), "TCZYX")
    plain = replace(
        result.solution, low=np.zeros(1), span=np.ones(1), used=np.ones(stack.count, bool), pattern=None
    )
    templates = Templates(pulled, with_warps(plain, Warps.identity(stack.count)), grid, LAM, SIGMA)
    back = np.nan_to_num(warps.push(templates.block(pulled.block(0, stack.count)), grid, stack.shape))
    return templates.entropy.mean(dtype=float), np.square(images - back).mean(dtype=float)


def descent(result):
    """R, D and the cost, per pixel, at the start and after each sweep: (sweeps + 1, 3)."""
    trail = [Warps.identity(result.stack.count), *(warps for _, warps in result.solution.trail)]
    points = np.array([paper_cost(result, warps) for warps in trail])
    return np.c_[points, points @ (LAM, 1)]


def collapsed(matrices):
    """How many images were mirrored, or changed in area by a factor of four or more."""
    area = np.linalg.det(matrices)
    return int(np.sum((area <= 1 / 4) | (area >= 4)))
