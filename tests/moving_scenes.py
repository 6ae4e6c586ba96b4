"""Small stacks with known motion, in any number of dimensions."""

import numpy as np
from scipy import linalg, ndimage


def moving_scene(
    count=5, shape=(48, 56), family="translation", *, reach=2.5, spacing=None, seed=0, noise=0.005
):
    """A smooth random scene in about [0, 1], and the (K, d+1, d+1) matrices from each image to it."""
    rng, d = np.random.default_rng(seed), len(shape)
    spacing = np.array(spacing or [1.0] * d)
    scene = ndimage.gaussian_filter(
        rng.normal(size=np.add(shape, 32)), np.maximum(2 / spacing, 1.2), mode="wrap"
    )
    scene = 0.5 + scene / scene.std() / 8
    matrices, centre = np.tile(np.eye(d + 1), (count, 1, 1)), (np.array(shape) - 1) / 2
    for matrix in matrices:
        free = rng.uniform(-0.03, 0.03, (d, d))
        log = {"translation": 0 * free, "affine": free}.get(family, free - free.T)
        log = log + (family == "similarity") * free[0, 0] * np.eye(d)
        matrix[:d, :d] = linalg.expm(log) * spacing / spacing[:, None]
        matrix[:d, d] = 16 + centre - matrix[:d, :d] @ centre + rng.uniform(-reach, reach, d) / spacing
    stack = np.stack(
        [ndimage.affine_transform(scene, m, output_shape=shape, mode="grid-wrap") for m in matrices]
    )
    return (stack + rng.normal(0, noise, stack.shape)).astype(np.float32), matrices


def error(transforms, truth, shape):
    """The RMS distance, in pixels, between the places where the images' copies of a scene point end up."""
    d = len(shape)
    scene = 16 + np.random.default_rng(0).uniform(0.15, 0.85, (40, d)) * shape
    own = np.linalg.inv(truth) @ np.c_[scene, np.ones(len(scene))].T
    moved = [transforms.map_points(np.c_[np.full(len(scene), i), p[:d].T])[:, 1:] for i, p in enumerate(own)]
    return np.sqrt(np.var(moved, axis=0).sum(axis=1).mean())
