"""Debris and the like, outlined in each image so that it can be left out altogether.

Robust weights set aside its bright middle, but its faint rim stays in the consensus and the camera's pattern.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import ndimage

from .consensus import Consensus
from .filters import halve
from .fit import Fit
from .parallel import Steps
from .pattern import Model
from .pyramid import Pyramid


@dataclass(frozen=True, eq=False)
class _Masks:
    masks: dict[int, np.ndarray]  # by image: (Z, Y / 4, X / 4), True to ignore

    def __call__(self, pixels: np.ndarray, index: np.ndarray) -> np.ndarray:
        pixels = pixels.copy()
        for image, number in zip(pixels, index.tolist(), strict=True):
            if number in self.masks:
                mask = self.masks[number].repeat(4, 1).repeat(4, 2)
                image[:, mask[:, : image.shape[2], : image.shape[3]]] = np.nan
        return pixels


def _outline(images: np.ndarray, fit: Fit, *, model: Model, reach: float, use: np.ndarray) -> np.ndarray:
    """Residuals beyond `reach`, grown for as long as they keep their sign and stand above the usual."""
    residual = (model.residual(images, fit) / fit.gain[..., None, None, None].astype(np.float32))[:, use > 0]
    for _ in range(2):
        residual = halve(residual, (False, True, True))
    residual = np.nan_to_num(residual)
    usual, square = np.median(np.abs(residual), (2, 3, 4), keepdims=True), np.ones((1, 1, 1, 3, 3), bool)
    bright, dark = (
        ndimage.binary_propagation(signed > np.maximum(reach, 10 * usual), square, signed > 2.5 * usual)
        for signed in (residual, -residual)
    )
    return ndimage.binary_dilation(bright | dark, square, 2).any(1)


def without_strays(pyramid: Pyramid, fit: Fit, consensus: Consensus, use: np.ndarray) -> Steps[Pyramid]:
    """The pyramid, with its finest level blind to what lies outside the consensus' kernel."""
    others = tuple(clean for clean in pyramid.read.cleaners if not isinstance(clean, _Masks))
    read = replace(pyramid.read, cleaners=others)
    call = partial(_outline, model=Model.of(consensus), reach=2 * consensus.density.width, use=use)
    found = np.concatenate((yield from replace(pyramid, read=read).map(0, call, fit)))
    # An image that is largely stray is more likely misplaced, and must be judged on all of it.
    masks = {int(i): mask for i, mask in zip(pyramid.index, found, strict=True) if 0 < mask.mean() < 0.3}
    return replace(pyramid, read=replace(read, cleaners=(*others, _Masks(masks)))) if masks else pyramid
