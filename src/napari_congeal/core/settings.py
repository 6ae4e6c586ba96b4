"""The choices that a user can make. The function, the form, the command line and the file share them."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args, get_origin

Transform = Literal["translation", "rigid", "similarity", "affine", "bspline"]
Stages = Literal["both", "search", "gauss-newton"]
DensityKind = Literal["parzen", "histogram"]
Canvas = Literal["same", "crop", "full"]


def _setting(default: Any, title: str, description: str) -> Any:
    return field(default=default, metadata={"title": title, "description": description})


@dataclass(frozen=True)
class Settings:
    """How to align. Each field's metadata holds a title and a description for forms and help texts."""

    transform: Transform = _setting(
        "rigid", "Warp", "The motion to undo. Translation and rigid keep lengths and areas."
    )
    lam: float | None = _setting(
        None, "λ", "Larger values give simpler templates, further from the data. By default, from the noise."
    )
    channels: tuple[int, ...] | None = _setting(
        None, "Channels", "The channels, counted from 0, that the motion is estimated from. All are moved."
    )
    planar: bool = _setting(False, "In-plane only", "Move all planes of a volume together, in Y and X only.")
    spacing: tuple[float, ...] | None = _setting(
        None, "Pixel size", "The size of a pixel along ([Z,] Y, X). Only the ratios matter."
    )
    pin: int | None = _setting(
        None,
        "Pin to image",
        "The image, counted from 0, that stays in place. By default, the mean pose does.",
    )
    canvas: Canvas = _setting(
        "same", "Canvas", "Keep the size, crop to what all images cover, or grow to hold everything."
    )
    fill: float = _setting(0.0, "Fill", "The value of aligned pixels that an image does not cover.")
    whole_pixels: bool = _setting(
        False, "Whole pixels", "Round the shifts, so that no value is interpolated. For translation only."
    )
    stiffness: float | None = _setting(
        None, "Stiffness", "How much a B-spline resists bending. By default, from the data."
    )
    stages: Stages = _setting("both", "Stages", "Run the coordinate search, Gauss-Newton, or both in turn.")
    density: DensityKind = _setting(
        "parzen", "Density", "Parzen for continuous values, histogram for discrete ones such as masks."
    )
    sigma: float | None = _setting(
        None, "σ", "The width of the Parzen kernel, with intensities in [0, 1]. By default, from the noise."
    )

    def __post_init__(self) -> None:
        for each in fields(self):
            value, choices = getattr(self, each.name), get_args(each.type)
            if get_origin(each.type) is Literal and value not in choices:
                raise ValueError(f"{each.name} must be one of {', '.join(choices)}, not {value!r}.")
        if self.lam is not None and not 0 <= self.lam < math.inf:
            raise ValueError(f"lam (λ) must be 0 or more, not {self.lam}. Leave it out to have it chosen.")
        for name in ("stiffness", "sigma"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be above 0, not {value}. Leave it out to have it chosen.")
        if self.spacing is not None and not all(0 < size < math.inf for size in self.spacing):
            raise ValueError(f"spacing must hold pixel sizes above 0, not {self.spacing}.")
        if self.whole_pixels and self.transform != "translation":
            raise ValueError('Only shifts can be whole pixels: set transform="translation".')
