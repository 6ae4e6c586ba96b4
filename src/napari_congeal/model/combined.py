"""The fitted model, in the user's axes and units."""

import os
import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from napari_congeal.core.align import align_steps
from napari_congeal.core.archive import MALFORMED, damaged, read_archive, write_archive
from napari_congeal.core.atomic import atomic
from napari_congeal.core.parallel import SERIAL_BLAS, each, run
from napari_congeal.core.progress import follow, staged
from napari_congeal.core.result import Alignment, unpack
from napari_congeal.core.solution import Progress
from napari_congeal.core.source import as_array
from napari_congeal.core.stack import Stack
from napari_congeal.core.warps import Warps
from napari_congeal.model.frame import Frame
from napari_congeal.model.matching import Matcher
from napari_congeal.model.modes import Modes

if TYPE_CHECKING:
    import pandas as pd

Part = Literal["both", "shape", "intensity"]
PARTS = ("both", "shape", "intensity")


@dataclass(frozen=True, eq=False, repr=False)
class ShapeIntensityModel:
    """How shape x and texture g vary together: x = x̄ + Q_s c and g = ḡ + Q_g c. See `fit_model`.

    The weights c are in standard deviations. Wherever they are asked for, fewer than `n_modes` may be given,
    and the rest are 0. Images have the input's axes without T, and its intensity units.

    Attributes:
        alignment: The alignment that the model was fitted to, after any refinement.
        scores: (K, n), the weights of each image of the stack.
    """

    alignment: Alignment
    modes: Modes
    scores: np.ndarray
    poses: np.ndarray

    def __repr__(self) -> str:
        return f"<ShapeIntensityModel: {self.summary}>"

    @property
    def n_modes(self) -> int:
        """The number of modes kept, n."""
        return len(self.modes.variances)

    @property
    def explained_variance_ratio(self) -> np.ndarray:
        """(n,) each mode's part of all the variance, including that of the modes that were not kept."""
        return self.modes.variances / self.modes.total_variance

    @property
    def shape_share(self) -> np.ndarray:
        """(n,) how much of each mode is shape, from 0 to 1. The rest is intensity."""
        return self.modes.shape_share

    @property
    def used(self) -> np.ndarray:
        """(K,) the images that the modes were learnt from: all but those that could not be aligned."""
        return self.alignment.solution.used

    @property
    def summary(self) -> str:
        """One line on what was modelled."""
        left_out = f" Left out {n} that could not be aligned." if (n := (~self.used).sum()) else ""
        modes = "1 mode holds" if self.n_modes == 1 else f"{self.n_modes} modes hold"
        held = self.explained_variance_ratio.sum()
        return f"{modes} {held:.0%} of the variance of {self.used.sum()} images.{left_out}"

    @property
    def Q_s(self) -> np.ndarray:
        """(points × d, n): the change of `shape(c).ravel()` with each weight."""
        return self._points(self.modes.shape_modes).reshape(self.n_modes, -1).T

    @property
    def Q_g(self) -> np.ndarray:
        """(values, n): the change of `texture(c).ravel()` with each weight."""
        return np.array([self._image(mode, power=1).ravel() for mode in self.modes.texture_modes]).T

    @property
    def W_s(self) -> np.ndarray:
        """The square matrix that puts the weights of the shape PCA into intensity units."""
        return self.modes.shape_weighting

    @cached_property
    def frame(self) -> Frame:
        """The lattices of the texture and of the control points."""
        return Frame.of(self.alignment)

    @property
    def table(self) -> "pd.DataFrame":
        """One row an image: its size against the mean's, which the modes leave out, and its scores."""
        import pandas as pd

        size = np.abs(np.linalg.det(self.poses)) ** (1 / len(self.frame.axes))
        columns = {"used": self.used, "flagged": self.alignment.flagged, "size": size}
        scores = {f"mode_{n + 1}": column for n, column in enumerate(self.scores.T)}
        return pd.DataFrame(columns | scores).rename_axis("image")

    def shape(self, c: ArrayLike = ()) -> np.ndarray:
        """The control points, ([nz,] ny, nx, d), as ([z,] y, x) in pixels. With no weights, x̄."""
        return self._points(self.frame.points.ravel() + self.modes.shapes(self._weights(c)))[0]

    def grid_lines(self, c: ArrayLike = ()) -> np.ndarray:
        """A regular grid over the image, bent by the shape, as (segments, 2 ends, d) in pixels."""
        return self.frame.lines(self.modes.shapes(self._weights(c)))

    def texture(self, c: ArrayLike = ()) -> np.ndarray:
        """The intensities in the mean shape, with a margin of an eighth all round. With no weights, ḡ."""
        return self._image(self.modes.textures(self._weights(c))[0])

    def measured(self, image: int) -> tuple[np.ndarray, np.ndarray]:
        """The shape and the texture of an image of the stack, as the model was given them."""
        pixels, index = self._read(image)
        warps = self.frame.adopt(self.alignment.solution.warps[index])
        shapes = self.frame.points.ravel() + self.frame.split(warps, self.modes.knot_weights)[1]
        return self._points(shapes)[0], self._image(self.frame.textures(pixels, warps)[0])

    def synthesize(self, c: ArrayLike = (), part: Part = "both") -> np.ndarray:
        """Draw the specimen with weights `c`, in the mean pose.

        Args:
            c: Up to n weights, in standard deviations.
            part: Vary "both", or only the "shape" or the "intensity", leaving the other at its mean.
        """
        return self._image(self._draw(self._weights(c), part=part)[0])

    def montage(self, modes: int = 5, part: Part = "both", step: float = 1.0) -> np.ndarray:
        """One picture with a row for each of the first modes, and columns from -2 to 2 times `step` sd."""
        units = step * np.eye(self._count(modes))
        weights = [np.zeros((1, 1)), *(sd * unit[None] for unit in units for sd in (-2, -1, 1, 2))]
        with SERIAL_BLAS:
            mean, *others = each(lambda c: self._draw(c, part=part)[0], weights)
        rows = [[*others[n : n + 2], mean, *others[n + 2 : n + 4]] for n in range(0, len(others), 4)]
        return self._image(np.block(rows))

    def compare(self, image: int, modes: int | None = None) -> np.ndarray:
        """One picture of an image of the stack and, on its right, what its first `modes` scores draw."""
        pixels, index = self._read(image)
        drawn = self._draw(self.scores[index, : self._count(modes)], self.poses[index])
        return self._image(np.concatenate([pixels, drawn], -1)[0])

    def encode(
        self, images: Any, modes: int | None = None, *, mask: Any = None, progress: Any = None
    ) -> np.ndarray:
        """The weights of new images.

        Each is placed on the consensus, then its weights and pose are fitted to its pixels.
        So an image of the stack gets weights near its `scores`, but not the same.

        Args:
            images: One image, or a stack with the axes of the modelled one.
            modes: How many modes to fit, at most `n_modes`. By default all of them.
            mask: True where pixels count, as in `align`.
            progress: As in `align`.

        Returns:
            (B, modes), or (modes,) for one image.
        """
        return follow(self._match(images, modes, mask, draw=False), progress)

    def reconstruct(
        self, images: Any, modes: int | None = None, *, mask: Any = None, progress: Any = None
    ) -> np.ndarray:
        """The model's drawing of each image, in that image's frame and units. Arguments as for `encode`."""
        return self._image(follow(self._match(images, modes, mask, draw=True), progress))

    def to_csv(
        self, path: str | os.PathLike[str], overwrite: bool = False, names: Sequence[str] | None = None
    ) -> None:
        """Write `table`, with a column for the images' `names` if they are given."""
        table = self.table
        if names is not None:  # an apostrophe stops a spreadsheet from running a name as a formula
            table.insert(0, "name", [re.sub(r"^(?=[=+\-@\t\r])", "'", str(name)) for name in names])
        with atomic(path, overwrite) as draft:
            table.to_csv(draft)

    def with_stack(self, stack: Any) -> "ShapeIntensityModel":
        """A loaded model with its images again, for `measured` and `compare`."""
        return replace(self, alignment=self.alignment.with_stack(stack))

    def save(self, path: str | os.PathLike[str], overwrite: bool | None = None) -> None:
        """Write the model and its alignment, but not the stack, for `load_model` to read.

        Args:
            path: The file, by convention NAME.congeal. It appears whole or not at all.
            overwrite: Whether to replace an existing file. By default only a .congeal file is replaced.
        """
        header, arrays = self.alignment.pack()
        own = vars(self.modes) | {"scores": self.scores, "poses": self.poses}
        arrays |= {f"model/{name}": array for name, array in own.items()}
        write_archive(path, header, arrays, overwrite)

    def _match(
        self, images: Any, modes: int | None, mask: Any, draw: bool
    ) -> Generator[Progress, None, np.ndarray]:
        count, axes, images = self._count(modes), self.alignment.axes, as_array(images)
        if single := len(images.shape) == len(axes) - 1:
            images = np.expand_dims(images, axes.index("T"))
        placed = yield from align_steps(images, "similarity", axes=axes, mask=mask, reference=self.alignment)
        stack = placed.stack
        assert stack is not None
        with SERIAL_BLAS:
            matcher = Matcher(self.frame, self.modes, count, self.alignment.solution.span)
        size = min(len(stack.blocks()[0].index), 2**21 // count**2 + 1)  # each image keeps a Hessian
        blocks = [stack.block(i, min(i + size, stack.count)) for i in range(0, stack.count, size)]
        warps = [placed.solution.warps[block.index] for block in blocks]
        parts = yield from staged("Matching", run(stack, matcher.match, blocks, warps))
        if draw:
            found = yield from staged(
                "Drawing", run(None, partial(self._draw, shape=stack.shape), *zip(*parts, strict=True))
            )
        else:
            found = [weights for weights, _ in parts]
        return found[0][0] if single else np.concatenate(found)

    def _count(self, modes: int | None) -> int:
        if modes is not None and not (isinstance(modes, int | np.integer) and modes > 0):
            raise ValueError(f"modes must be a whole number from 1 up, not {modes!r}.")
        return min(modes or self.n_modes, self.n_modes)

    def _weights(self, c: ArrayLike) -> np.ndarray:
        weights = np.atleast_1d(np.asarray(c, float))
        if weights.ndim > 1 or len(weights) > self.n_modes or not np.isfinite(weights).all():
            raise ValueError(
                f"Give one row of up to {self.n_modes} finite weights, not shape {weights.shape}."
            )
        return np.pad(weights, (0, self.n_modes - len(weights)))[None]

    def _draw(
        self,
        weights: np.ndarray,
        poses: np.ndarray | None = None,
        part: Part = "both",
        shape: tuple[int, ...] | None = None,
    ) -> np.ndarray:
        if part not in PARTS:
            raise ValueError(f"part must be one of {', '.join(PARTS)}, not {part!r}.")
        poses = Warps.identity(len(weights)).matrices if poses is None else poses
        warps = self.frame.warps(poses, self.modes.shapes(weights * (part != "intensity")))
        return self.frame.draw(
            self.modes.textures(weights * (part != "shape")), warps, shape or self.frame.shape
        )

    def _read(self, image: int) -> tuple[np.ndarray, np.ndarray]:
        stack: Stack | None = self.alignment.stack
        if stack is None:
            raise ValueError(
                "A saved model does not hold the images. Give them again: load_model(path, stack)."
            )
        image = range(stack.count)[image]
        return stack.block(image, image + 1).read(), np.array([image])

    def _image(self, values: np.ndarray, power: int = 0) -> np.ndarray:
        units = self.alignment.units
        return self.alignment.layout.outward(units.restore(values, power) if units else values)

    def _points(self, shapes: np.ndarray) -> np.ndarray:
        axes = self.frame.axes
        points = shapes.reshape(len(shapes), 3, *self.frame.knots.shape[axes[0] :])
        return np.moveaxis(points[:, axes], 1, -1)


def load_model(path: str | os.PathLike[str], stack: Any = None) -> ShapeIntensityModel:
    """Read a model that `ShapeIntensityModel.save` wrote.

    Args:
        path: The .congeal file.
        stack: The images that were modelled. Only `measured` and `compare` need them.
    """
    header, arrays = read_archive(path)
    if "model/scores" not in arrays:
        raise ValueError(
            f"{Path(path).name} holds an alignment but no model. Give it and its stack to fit_model."
        )
    try:
        alignment = unpack(header, arrays)
        modes = Modes(**{field.name: arrays[f"model/{field.name}"] for field in fields(Modes)})
        frame, scores, count = Frame.of(alignment), arrays["model/scores"], len(modes.variances)
        found = modes.shape_modes.shape, modes.texture_modes.shape[2:], scores.shape
        if found != ((count, frame.points.size), frame.grid.shape, (alignment.layout.size("T"), count)):
            raise ValueError("the modes do not match the alignment")
        model = ShapeIntensityModel(alignment, modes, scores, arrays["model/poses"])
    except MALFORMED as error:
        raise damaged(path, error) from error
    return model if stack is None else model.with_stack(stack)
