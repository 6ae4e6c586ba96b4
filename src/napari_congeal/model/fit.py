"""The entry point: check what the user gave, bend the images into register, and learn the modes."""

import math
import warnings
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

from napari_congeal.core.align import AlignmentWarning, align_steps
from napari_congeal.core.progress import follow
from napari_congeal.core.result import Alignment
from napari_congeal.core.solution import Progress
from napari_congeal.core.solver import solve
from napari_congeal.core.stack import Stack
from napari_congeal.model.combined import ShapeIntensityModel
from napari_congeal.model.frame import Frame
from napari_congeal.model.modes import learn

FEWEST = 3  # two images give one mode, with scores of ±0.7 whatever they show
VARIANCE = 0.98


def fit_model(
    stack: Any,
    alignment: Alignment | None = None,
    *,
    variance: float = VARIANCE,
    balance: float = 1.0,
    refine: bool = True,
    progress: bool | Callable[[Progress], object] | None = None,
    **options: Any,
) -> ShapeIntensityModel:
    """Learn how shape and intensity vary together across a stack of specimens, with no landmarks.

    Position, rotation and size are taken out first. The rest of each warp is the shape, and the aligned
    image is the texture. Each gets a PCA, and a second PCA joins them.

    Args:
        stack: Three or more images, in any form that `align` takes. A lazy stack is streamed.
        alignment: The result of `align` for this stack. By default it is aligned here, with B-splines.
        variance: The part of the variance that the modes hold, above 0 and up to 1, which keeps them all.
        balance: The weight of shape against intensity. At 1, a change of shape counts as much as the change
            that it makes to the pixels. At 10 the first modes are those of shape, and at 0.1 of intensity.
        refine: Whether to refine a linear alignment to B-splines. Without that, an affine alignment leaves
            two dimensions of shape, and the other families none.
        progress: Whether to show a bar, by default only on a terminal; or a function to call instead.
        **options: With no `alignment`, arguments for `align`, such as `axes`, `mask` or `stiffness`.

    Raises:
        ValueError: If there are too few images, or they do not vary.

    Warns:
        AlignmentWarning: If images are left out because they could not be aligned.

    Examples:
        >>> import napari_congeal as nc
        >>> model = nc.fit_model(nc.datasets.digits().data[:30])
        >>> model.synthesize([2, -1]).shape
        (28, 28)
    """
    steps = fit_steps(stack, alignment, variance=variance, balance=balance, refine=refine, **options)
    model = follow(steps, progress)
    if not model.used.all():
        warnings.warn(f"{model.summary} See model.alignment.quality.", AlignmentWarning, stacklevel=2)
    return model


def fit_steps(
    stack: Any,
    alignment: Alignment | None = None,
    *,
    variance: float = VARIANCE,
    balance: float = 1.0,
    refine: bool = True,
    **options: Any,
) -> Generator[Progress, None, ShapeIntensityModel]:
    """The work of `fit_model`, as a generator of progress."""
    if not 0 < variance <= 1:
        raise ValueError(f"variance is the part to keep, above 0 and up to 1, such as 0.95, not {variance}.")
    if not 0 < balance < math.inf:
        raise ValueError(f"balance must be above 0, not {balance}. At 1, shape and intensity count alike.")
    if isinstance(stack, Alignment) or not isinstance(alignment, Alignment | None):
        raise TypeError("Give the images first, and then the result of align: fit_model(stack, result).")
    if alignment is None:
        _require_enough(Stack(stack, options.get("axes")).count, "The stack has")
        alignment = yield from align_steps(stack, **{"transform": "bspline", **options})
    elif options:
        raise TypeError(f"{', '.join(options)} cannot be set here: the alignment has its own settings.")
    else:
        alignment = alignment.with_stack(stack)
        _require_enough(len(alignment.flagged), "The stack has")
    images = alignment.stack
    assert images is not None
    if refine and alignment.solution.warps.spline is None:
        settings = replace(alignment.settings, transform="bspline", whole_pixels=False, stages="both")
        solution = yield from solve(images, settings, start=alignment.solution.warps)
        alignment = replace(alignment, solution=solution, settings=settings, notice="")
    solution, frame = alignment.solution, Frame.of(alignment)
    _require_enough(solution.used.sum(), "The images that could be aligned are")
    fitted = yield from learn(
        images, frame, frame.adopt(solution.warps), solution.used, solution.span, variance, balance
    )
    return ShapeIntensityModel(alignment, *fitted)


def _require_enough(count: int, subject: str) -> None:
    if count < FEWEST:
        raise ValueError(
            f"{subject} only {count}, and a model needs at least {FEWEST} images. Add more specimens."
        )
