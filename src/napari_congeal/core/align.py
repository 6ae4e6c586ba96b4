"""The entry point: check what the user gave, solve, and wrap the answer."""

import math
import warnings
from collections.abc import Callable, Generator
from dataclasses import fields, replace
from typing import Any

import numpy as np

from . import memory
from .assemble import STREAM
from .canvas import canvas_of
from .grid import Grid
from .moving import check_fill
from .parallel import THREADS, client_for
from .progress import follow
from .result import Alignment
from .settings import Settings, Transform
from .solution import Progress
from .solver import solve
from .source import as_array
from .stack import Calibration, Stack

INHERITED = ("transform", "channels", "planar", "spacing", "stiffness", "density")  # from a reference
SHRINK = "Crop or bin them, align one channel, or use fewer threads by setting NUMBA_NUM_THREADS."
SMALLEST = 4  # pixels along Y and X


class AlignmentWarning(UserWarning):
    """Some images could not be aligned, or the canvas could not be cropped."""


def align(
    stack: Any,
    transform: Transform | None = None,
    lam: float | None = None,
    axes: str | None = None,
    mask: Any = None,
    *,
    reference: Alignment | None = None,
    calibration: Calibration | None = None,
    progress: bool | Callable[[Progress], object] | None = None,
    **settings: Any,
) -> Alignment:
    """Align all the images of a stack jointly, with no reference image.

    Args:
        stack: A numpy, dask, zarr or memory-mapped array of any real dtype, or a list of images, which may
            differ in size. It is never changed.
        transform: "translation", "rigid", "similarity", "affine" or "bspline". By default rigid, which
            keeps lengths and areas, or the family of `reference`.
        lam: λ, for intensities scaled to [0, 1]. Larger values give simpler templates. By default it is
            chosen from the noise.
        axes: A letter for each axis, in any order, such as "TCYX" or "TZYX". T is the images to align and
            C the channels. It may be left out for (T, Y, X), and for (T, Y, X, 3 or 4) colour.
        mask: True where pixels count, in one image's shape or the stack's. All pixels are moved.
        reference: An earlier result, which may be a loaded one. The images are aligned into its frame.
        calibration: The pixel size, so that rotations are true in voxels that are not cubes.
        progress: Whether to show a bar, by default only on a terminal; or a function to call instead.
        **settings: Any other field of `Settings`, such as `channels`, `planar`, `pin`, `canvas` or `fill`.

    Returns:
        The alignment, with the aligned stack, the templates, the maps and the transforms.

    Raises:
        ValueError: If the input cannot be aligned as given. The message says what to do.
        MemoryError: If the job cannot fit in memory.

    Warns:
        AlignmentWarning: If any image is flagged.

    Examples:
        >>> import napari_congeal as nc
        >>> stack = nc.datasets.drifting_micrograph(count=4, size=64).data
        >>> nc.align(stack, "translation", pin=0).aligned.shape
        (4, 64, 64)
    """
    steps = align_steps(
        stack, transform, lam, axes, mask, reference=reference, calibration=calibration, **settings
    )
    return warn_of(follow(steps, progress))


def warn_of(result: Alignment) -> Alignment:
    """Warn the caller's caller if anything went wrong, and hand the result on."""
    if result.flagged.any() or result.notice:
        warnings.warn(result.verdict, AlignmentWarning, stacklevel=3)
    return result


def align_steps(
    stack: Any,
    transform: Transform | None = None,
    lam: float | None = None,
    axes: str | None = None,
    mask: Any = None,
    *,
    reference: Alignment | None = None,
    calibration: Calibration | None = None,
    **settings: Any,
) -> Generator[Progress, None, Alignment]:
    """Check the arguments of `align` at once, and return a generator that yields progress as it works."""
    known = [each.name for each in fields(Settings)]
    if unknown := set(settings) - set(known):
        raise TypeError(f"There is no setting {unknown.pop()!r}. Choose from {', '.join(known)}.")
    if isinstance(lam, str):
        raise TypeError(f"lam (λ) must be a number, not {lam!r}. Leave it out to have it chosen.")
    settings |= {"lam": lam} | ({} if transform is None else {"transform": transform})
    stack = as_array(stack)
    if reference is not None:
        if not isinstance(reference, Alignment):
            raise TypeError("reference must be an earlier result. To keep one image in place, use pin=.")
        settings = {name: getattr(reference.settings, name) for name in INHERITED} | settings
        if axes is None and len(stack.shape) == len(reference.axes):
            axes = reference.axes
    if calibration is not None and not isinstance(calibration, Calibration):
        raise TypeError(
            'calibration must be like Calibration({"Z": 2.0, "Y": 0.5, "X": 0.5}). Or use spacing=.'
        )
    images = Stack(stack, axes, planar=bool(settings.get("planar")), mask=mask)
    calibration = calibration or (reference.calibration if reference else Calibration())
    chosen = _fitted(settings, images, calibration)
    _check(images, chosen, reference)
    return _solve(images, chosen, reference, calibration)


def _fitted(given: dict[str, Any], stack: Stack, calibration: Calibration) -> Settings:
    """The settings, checked against the stack and put in the one form that the solver takes."""
    spacing = given.get("spacing")
    if spacing is None and set(letters := "ZYX"[-stack.ndim :]) <= set(calibration.spacing):
        if len({calibration.units[letter] for letter in letters if letter in calibration.units}) > 1:
            raise ValueError(f"The pixel sizes are in {calibration.units}. Give Z, Y and X in one unit.")
        spacing = [calibration.spacing[letter] for letter in letters]
    if spacing is not None:
        if np.ndim(spacing) != 1 or not stack.ndim <= len(spacing) <= len(stack.layout.spatial):
            raise ValueError(
                f"spacing needs one size for each of {', '.join('ZYX'[-stack.ndim :])}, not {spacing}."
            )
        spacing = tuple(map(float, spacing[-stack.ndim :]))
    channels = None if given.get("channels") is None else tuple(np.atleast_1d(given["channels"]).tolist())
    given.update(spacing=spacing, channels=channels)
    settings = Settings(**given)
    stack.select(channels)
    check_fill(settings.fill, stack.dtype)
    if settings.pin is None:
        return settings
    if settings.pin not in range(-stack.count, stack.count):
        raise ValueError(f"pin must be an image from 0 to {stack.count - 1}, not {settings.pin}.")
    return replace(settings, pin=int(settings.pin) % stack.count)


def _check(stack: Stack, settings: Settings, reference: Alignment | None) -> None:
    if reference is None and stack.count < 2:
        raise ValueError(
            "The stack holds a single image. Give two or more, or an earlier result as reference=."
        )
    if stack.sizes[:, 1:].min() < SMALLEST:
        raise ValueError(
            f"Read as {stack.axes}, shape {stack.layout.shape} has images under {SMALLEST} pixels across, "
            "which is too small to align. Check the axes."
        )
    if reference is not None:
        if settings.pin is not None:
            raise ValueError("The reference already fixes the frame. Leave out pin.")
        channels, depth = reference.layout.inner[1:3]
        if (stack.channels, stack.ndim == 3) != (channels, depth > 1):
            raise ValueError(
                f"The reference is of a {reference.axes} stack {reference.layout.shape}, and this is "
                f"{stack.axes} {stack.layout.shape}. Give images with the same channels and spatial axes."
            )
    if client_for(stack) is None:
        # The consensus and its density, and a few float32 copies of the image that each thread works on.
        work = 4 * stack.layout.image_size * (16 + 4 * min(THREADS, stack.count))
        size = " × ".join(map(str, stack.shape[-stack.ndim :]))
        memory.require(work, f"Aligning images of {size} pixels", SHRINK)
        if not stack.lazy:
            memory.require(work + math.prod(stack.layout.shape) * stack.dtype.itemsize, "This stack", STREAM)


def _solve(
    stack: Stack, settings: Settings, reference: Alignment | None, calibration: Calibration
) -> Generator[Progress, None, Alignment]:
    solution = yield from solve(stack, settings, reference.solution if reference else None)
    same = reference.grid if reference else Grid(stack.shape)
    grid = same if settings.canvas == "same" else canvas_of(settings.canvas, solution.warps, stack.sizes)
    result = Alignment(solution, settings, stack.layout, grid or same, stack, stack.units, calibration)
    if grid is None:  # the warps are worth keeping all the same
        result.notice = "Not cropped: no pixel is common to all images."
    return result
