"""Sample stacks that need no download. `CREDITS.txt`, beside this file, says where each comes from."""

from dataclasses import dataclass
from importlib.resources import files

import numpy as np

from napari_congeal.core.settings import Transform

__all__ = ["Sample", "digits", "drifting_micrograph", "faces"]


@dataclass(frozen=True)
class Sample:
    """A stack to try the method on.

    Attributes:
        data: The images, (K, Y, X).
        name: A name for a layer.
        transform: The warp family that suits the stack.
        matrices: For simulated motion, the true (K, 3, 3) maps from each image to the scene, in pixels.
    """

    data: np.ndarray
    name: str
    transform: Transform
    matrices: np.ndarray | None = None

    def error(self, matrices: np.ndarray | None = None) -> float:
        """The RMS distance, in pixels, at which the images' copies of a scene point lie from their mean.

        Args:
            matrices: (K, 3, 3) maps from each image to any common frame. None scores the unaligned stack.

        Examples:
            >>> sample = drifting_micrograph(count=4, size=32)
            >>> round(sample.error(sample.matrices), 6)
            0.0
        """
        if self.matrices is None:
            raise ValueError(f"The true motion of {self.name} is not known, so no error can be measured.")
        y, x = np.meshgrid(*(np.linspace(0, n - 1, 7) for n in self.data.shape[1:]))
        points = np.linalg.inv(self.matrices) @ np.stack([y.ravel(), x.ravel(), np.ones(y.size)])
        if matrices is not None:
            points = matrices @ points
        return float(np.sqrt(points.var(axis=0).sum(axis=0).mean()))


def drifting_micrograph(count: int = 30, size: int = 256, seed: int = 0) -> Sample:
    """A time-lapse simulated from one micrograph, with drift, jitter, a slow turn, fading and photon noise.

    Args:
        count: The number of images, K.
        size: Their side in pixels. Beyond about 450 the scene is mirrored to fill them.
        seed: Chooses the motion and the noise.

    Returns:
        uint16 images (K, size, size), with their true motion.

    Examples:
        >>> drifting_micrograph(count=5, size=64).data.shape
        (5, 64, 64)
    """
    from scipy import ndimage
    from skimage.data import immunohistochemistry

    rng = np.random.default_rng(seed)
    time = np.linspace(-0.5, 0.5, count)
    shifts = size * (np.outer(time, [0.06, -0.09]) + rng.normal(0, 0.004, (count, 2)))
    angles = np.deg2rad(3 * time + rng.normal(0, 0.2, count))
    centre = np.full(2, (size - 1) / 2)
    matrices = np.tile(np.eye(3), (count, 1, 1))
    matrices[:, 0, 0] = matrices[:, 1, 1] = np.cos(angles)
    matrices[:, 0, 1], matrices[:, 1, 0] = -np.sin(angles), np.sin(angles)
    matrices[:, :2, 2] = centre + shifts - matrices[:, :2, :2] @ centre

    # Inverted, the stained tissue is bright on dark, as in fluorescence.
    photons = 255 - immunohistochemistry().mean(axis=-1)
    spline = ndimage.spline_filter(photons, mode="mirror")
    corner = (np.array(photons.shape) - size) // 2
    data = np.empty((count, size, size), np.uint16)
    for image, matrix, fading in zip(data, matrices, np.linspace(1, 0.8, count), strict=True):
        view = ndimage.affine_transform(
            spline, matrix[:2, :2], matrix[:2, 2] + corner, image.shape, mode="mirror", prefilter=False
        )
        image[:] = 100 + rng.poisson(fading * view.clip(0))
    return Sample(data, "simulated drift", "rigid", matrices)


def digits(digit: int = 3) -> Sample:
    """200 handwritten copies of one digit, from MNIST.

    Args:
        digit: 0, 1, 2, 3, 4 or 7.

    Returns:
        uint8 images (200, 28, 28).

    Examples:
        >>> digits(7).data.shape
        (200, 28, 28)
    """
    with (files(__name__) / "digits.npz").open("rb") as file, np.load(file) as classes:
        if str(digit) not in classes:
            raise ValueError(f"digit must be one of {', '.join(classes)}, not {digit!r}.")
        return Sample(classes[str(digit)], f"handwritten {digit}s", "affine")


def faces() -> Sample:
    """100 small portraits from Labeled Faces in the Wild.

    Returns:
        float32 images (100, 25, 25) with values in [0, 1].

    Examples:
        >>> faces().data.shape
        (100, 25, 25)
    """
    from skimage.data import lfw_subset

    return Sample(lfw_subset()[:100].astype(np.float32), "faces", "similarity")  # the rest are backgrounds
