"""What the solver found, with no pixels of the stack in it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .fit import Fit
from .grid import Grid
from .resample import Sampler
from .spline import Spline
from .warps import Warps


class Progress(NamedTuple):
    stage: str
    fraction: float


@dataclass(frozen=True, eq=False)
class Reference:
    """A frozen consensus, which further images can be aligned to."""

    mean: np.ndarray  # (C, *lattice.shape), scaled; NaN where too few images saw it
    lattice: Grid
    variance: np.ndarray  # (C,): of an image about that mean
    frame: Warps  # from the frame of the lattice to the aligned frame
    stiffness: float | None


@dataclass(frozen=True, eq=False)
class Solution:
    fit: Fit
    used: np.ndarray  # (K,): the images that count in the maps
    quality: dict[str, np.ndarray]
    history: dict[str, np.ndarray]
    low: np.ndarray  # (C,): scaled = (value − low) / span, about [0, 1]
    span: np.ndarray
    noise: float  # the standard deviation, in scaled units
    lam: float  # the automatic choice
    pattern: np.ndarray | None  # the camera's, (C, Z, Y, X); NaN at a hot or dead pixel
    reference: Reference
    # Not saved: the stage of each sweep with the warps after it, and which images those are of.
    trail: tuple[tuple[str, Warps], ...] = ()
    keys: np.ndarray | None = None

    @property
    def warps(self) -> Warps:
        return self.fit.warps

    @property
    def flagged(self) -> np.ndarray:
        return self.quality["flagged"]

    @property
    def stiffness(self) -> float | None:
        return self.reference.stiffness

    def pull(self, block: np.ndarray, index: np.ndarray, grid: Grid) -> np.ndarray:
        """The images `index` aligned and scaled, less their gain, background and the camera's pattern."""
        return self.fit[index].patterns(
            Sampler.of(block if self.pattern is None else block - self.pattern), grid
        )

    def push(self, patterns: np.ndarray, index: np.ndarray, grid: Grid, shape: tuple[int, ...]) -> np.ndarray:
        """The reverse of `pull`: what the camera would have recorded of scaled patterns on a grid."""
        fit = self.fit[index]
        images = fit.warps.push(fit.expose(patterns, grid), grid, shape)
        return images if self.pattern is None else images + self.pattern

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Everything as named plain arrays; what is None is left out."""
        fit, reference = self.fit, self.reference
        named = {
            **_pack_warps("warps", fit.warps),
            **{name: getattr(fit, name) for name in ("gain", "background", "weight")},
            **{name: getattr(self, name) for name in ("used", "low", "span", "noise", "lam", "pattern")},
            **{f"quality.{name}": column for name, column in self.quality.items()},
            **{f"history.{name}": column for name, column in self.history.items()},
            **{f"consensus.{name}": getattr(reference, name) for name in ("mean", "variance", "stiffness")},
            "consensus.origin": reference.lattice.origin,
            **_pack_warps("consensus.frame", reference.frame),
        }
        return {name: np.asarray(value) for name, value in named.items() if value is not None}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "Solution":
        def table(prefix: str) -> dict[str, np.ndarray]:
            return {
                name.removeprefix(prefix): column
                for name, column in arrays.items()
                if name.startswith(prefix)
            }

        saved = table("consensus.")
        reference = Reference(
            saved["mean"], Grid(saved["mean"].shape[1:], tuple(saved["origin"])), saved["variance"],
            _unpack_warps("frame", saved), float(saved["stiffness"]) if "stiffness" in saved else None,
        )  # fmt: skip
        fit = Fit(_unpack_warps("warps", arrays), arrays["gain"], arrays["background"], arrays["weight"])
        return cls(
            fit, arrays["used"], table("quality."), table("history."), arrays["low"], arrays["span"],
            float(arrays["noise"]), float(arrays["lam"]), arrays.get("pattern"), reference,
        )  # fmt: skip


def _pack_warps(name: str, warps: Warps) -> dict[str, np.ndarray]:
    packed = {f"{name}.matrices": warps.matrices}
    if spline := warps.spline:
        packed[f"{name}.coefficients"] = spline.coefficients
        packed[f"{name}.knots"] = np.array([spline.knots.origin, spline.knots.step])
    return packed


def _unpack_warps(name: str, arrays: dict[str, np.ndarray]) -> Warps:
    spline = None
    if (coefficients := arrays.get(f"{name}.coefficients")) is not None:
        spline = Spline(coefficients, Grid(coefficients.shape[2:], *map(tuple, arrays[f"{name}.knots"])))
    return Warps(arrays[f"{name}.matrices"], spline)
