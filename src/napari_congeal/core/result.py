"""The result of an alignment. Its outputs are computed when they are first read."""

import os
from collections.abc import Generator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from .archive import MALFORMED, damaged, read_archive, write_archive
from .assemble import assemble, one_block
from .grid import Grid
from .layout import Layout
from .moving import Mover, check_fill
from .parallel import drain
from .progress import staged
from .render import MAPS, MODELLED, STACKS, Renderer
from .settings import Settings
from .solution import Progress, Solution
from .source import as_array, is_lazy
from .stack import Calibration, Stack
from .templates import Templates
from .transforms import Transforms
from .units import Units

if TYPE_CHECKING:
    import pandas as pd


@dataclass(eq=False, repr=False)
class Alignment:
    """What `align` found, and the outputs that follow from it.

    Outputs are computed from the input when first read, so leave the input unchanged until then. Stack
    outputs keep the input's axis order, and are lazy dask arrays if it was lazy. Maps have no T axis.

    Attributes:
        settings: The choices that it was made with.
        calibration: The pixel size and units, which layers and files take over.
        grid: The shape of the outputs, and their origin in the aligned frame, as (z, y, x).

    Examples:
        >>> import napari_congeal as nc
        >>> result = nc.align(nc.datasets.drifting_micrograph(count=4, size=64).data)
        >>> result.aligned.shape, result.mean.shape
        ((4, 64, 64), (64, 64))
    """

    solution: Solution
    settings: Settings
    layout: Layout
    grid: Grid
    stack: Stack | None = None
    units: Units | None = None
    calibration: Calibration = field(default_factory=Calibration)
    notice: str = ""  # what could not be done as asked
    _outputs: dict[str, Any] = field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return f"<Alignment of {self.axes} {self.layout.shape}, {self.settings.transform}. {self.verdict}>"

    @property
    def aligned(self) -> Any:
        """The input resampled once, in its dtype: rounded and clipped, but never denoised or rescaled."""
        return self._output("aligned")

    @property
    def valid(self) -> Any:
        """True where a pixel of `aligned` was seen, and False where it is fill or not finite."""
        return self._output("valid")

    @property
    def templates(self) -> Any:
        """The denoised aligned images, without each one's gain and background, in the input's units."""
        return self._output("templates")

    @property
    def residuals(self) -> Any:
        """Each image minus its whole fitted model, in its own frame; 0 if masked or off the canvas."""
        return self._output("residuals")

    @property
    def area_change(self) -> Any:
        """The area, or volume, in each image of one aligned pixel. It has no channel axis."""
        return self._output("area_change")

    @property
    def mean(self) -> np.ndarray:
        """The mean of the templates, in the input's units. With no stack, the saved consensus."""
        if self.stack is None:
            return self.layout.outward(Renderer(self._mover, self.units, self.solution).consensus())
        return self._output("mean")

    @property
    def entropy(self) -> np.ndarray:
        """The entropy of the templates at each pixel, in nats, for intensities scaled to [0, 1]."""
        return self._output("entropy")

    @property
    def distortion(self) -> np.ndarray:
        """The mean squared distance from the images to their templates, in the input's units squared."""
        return self._output("distortion")

    @property
    def axes(self) -> str:
        """The axes of the input and of the stack outputs, such as "TCYX"."""
        return self.layout.axes

    @property
    def lam(self) -> float:
        """λ, as given or as chosen from the noise."""
        return float(self.solution.lam if self.settings.lam is None else self.settings.lam)

    @property
    def flagged(self) -> np.ndarray:
        """(K,) True for the images whose alignment should not be trusted."""
        return self.solution.flagged.copy()

    @cached_property
    def transforms(self) -> Transforms:
        """The warps, to apply to other arrays and to points."""
        return Transforms(self.solution.warps, self.layout, self.grid, self.settings.fill)

    @cached_property
    def quality(self) -> "pd.DataFrame":
        """One row an image: its motion, its match to the others, its standard error and why it is flagged."""
        import pandas as pd

        return pd.DataFrame(quality_columns(self)).rename_axis("image")

    @cached_property
    def history(self) -> "pd.DataFrame":
        """One row a sweep: its stage, level, distortion, rate and cost."""
        import pandas as pd

        return pd.DataFrame(self.solution.history).rename_axis("sweep")

    @cached_property
    def verdict(self) -> str:
        """One line on whether it worked."""
        count, middle = len(self.flagged), (np.array(self.layout.inner[2:]) - 1) / 2
        centres = (
            self.solution.warps.to_aligned(np.arange(count), np.tile(middle, (count, 1))) - self.grid.origin
        )
        lost = ((centres < -0.5) | (centres > np.array(self.grid.shape) - 0.5)).any(axis=1).sum()
        hint = f'{lost} of them lie mostly off the canvas: "full" keeps everything.'
        hinted = lost and (self.notice or self.settings.canvas == "same")
        return " ".join(filter(None, [self._outcome(), self.notice, hint if hinted else ""]))

    def _outcome(self) -> str:
        count, flagged = len(self.flagged), np.flatnonzero(self.flagged)
        reasons = "; ".join(dict.fromkeys(np.asarray(self.solution.quality["reason"])[flagged]))
        if len(flagged) == count:
            return f"No image could be aligned: {reasons}. Check the axes, the channels and the mask."
        motion = self.transforms.motion()["motion"][~self.flagged].max()
        if not len(flagged):
            images = "the image" if count == 1 else f"all {count} images"
            return f"Aligned {images}, moving up to {motion:.1f} px."
        listed = ", ".join(map(str, flagged[:6])) + (", ..." if len(flagged) > 6 else "")
        return f"Aligned {count - len(flagged)} of {count} images. Do not trust {listed}: {reasons}."

    @cached_property
    def patterns(self) -> Templates:
        """The templates and maps in the solver's scaled units and axis order."""
        settings = self.settings
        return Templates(self._input(), self.solution, self.grid, self.lam, settings.sigma, settings.density)

    def with_lam(self, lam: float | None) -> "Alignment":
        """The same warps, σ and scaling, with templates and maps for another λ. None is the automatic λ."""
        other = replace(self, settings=replace(self.settings, lam=lam))
        other._mask = self._mask
        other._outputs = {name: value for name, value in self._outputs.items() if name not in MODELLED + MAPS}
        if self.stack is not None:
            other.patterns = self.patterns.with_lam(other.lam)
        return other

    def compute(self, *names: str) -> Generator[Progress, None, None]:
        """Make the named outputs now, in one pass. Iterate to run it, and close it to cancel."""
        if unknown := set(names) - {*STACKS, *MAPS}:
            raise ValueError(f"There is no output {unknown.pop()!r}. Choose from {', '.join(STACKS + MAPS)}.")
        wanted = [name for name in names if name not in self._outputs]
        modelled = bool(set(wanted) & {*MODELLED, *MAPS})
        stack, render = self._input(), self._renderer(modelled)
        if modelled:
            yield from staged("Making templates", self.patterns.prepare())
        self._outputs |= {name: self.layout.outward(render.map(name)) for name in wanted if name in MAPS}
        if forms := {name: render.form(stack, name) for name in wanted if name in STACKS}:
            self._outputs |= yield from staged("Resampling", assemble(stack, render, forms))

    def templates_at(self, image: int) -> np.ndarray:
        """The template of one image, without making the others. It has no T axis."""
        stack, render = self._input(), self._renderer(True)
        image = range(stack.count)[image]
        block = one_block(render, stack.block(image, image + 1), "templates", render.form(stack, "templates"))
        return block.squeeze(self.axes.index("T"))

    def save(self, path: str | os.PathLike[str], overwrite: bool | None = None) -> None:
        """Write the warps, settings, quality and consensus, but not the stack, for `load` to read.

        Args:
            path: The file, by convention NAME.congeal. It appears whole or not at all.
            overwrite: Whether to replace an existing file. By default only a .congeal file is replaced.
        """
        write_archive(path, *self.pack(), overwrite)

    def pack(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The header and the arrays of the saved file."""
        parts = "settings", "layout", "grid", "calibration"
        header: dict[str, Any] = {name: asdict(getattr(self, name)) for name in parts}
        header |= {"units": asdict(self.units) if self.units else {}, "notice": self.notice}
        arrays = {f"solution/{name}": array for name, array in self.solution.to_arrays().items()}
        arrays["matrices"] = self.transforms.matrices
        if (mask := self._mask) is not None and isinstance(mask, np.ndarray) and not is_lazy(mask):
            arrays["mask"] = mask.astype(bool, copy=False)
        return header, arrays

    def with_stack(self, stack: Any, mask: Any = None) -> "Alignment":
        """This alignment with its stack again, and so with all its outputs. A saved mask is used again."""
        stack = as_array(stack)
        shape = tuple(stack.shape)
        if shape != self.layout.shape:
            raise ValueError(
                f"This alignment is of a {self.axes} stack of shape {self.layout.shape}, not {shape}. "
                "Give that stack, or move another one with transforms.apply."
            )
        check_fill(self.settings.fill, stack.dtype)
        stack = Stack(stack, self.axes, planar=self.layout.planar, mask=self._mask if mask is None else mask)
        return replace(self, stack=stack.in_units(self.units))

    @cached_property
    def _mask(self) -> Any:
        return self.stack and self.stack.mask

    def _input(self) -> Stack:
        if self.stack is None:
            raise ValueError(
                "A saved alignment does not hold the images, and this output needs them. "
                "Give them again: napari_congeal.load(path, stack)."
            )
        return self.stack

    @property
    def _mover(self) -> Mover:
        return Mover(self.solution.warps, self.grid, self.layout.inner[2:], fill=self.settings.fill)

    def _renderer(self, modelled: bool) -> Renderer:
        return Renderer(self._mover, self.units, *((self.solution, self.patterns) if modelled else ()))

    def _output(self, name: str) -> Any:
        if name not in self._outputs:
            drain(self.compute(name))
        return self._outputs[name]


def quality_columns(result: Alignment) -> dict[str, np.ndarray]:
    """`result.quality` without pandas, which takes longer to import than most runs take."""
    return result.transforms.motion(result.settings.spacing) | result.solution.quality


def load(path: str | os.PathLike[str], stack: Any = None, mask: Any = None) -> Alignment:
    """Read an alignment that `Alignment.save` wrote.

    Args:
        path: The .congeal file.
        stack: The images that were aligned. Without them the result has its transforms, tables
            and `mean`, and serves as a reference.
        mask: The mask, if it was a lazy array or a list, which are not saved.

    Examples:
        >>> import napari_congeal as nc
        >>> stack = nc.datasets.drifting_micrograph(count=4, size=64).data
        >>> nc.align(stack).save("run.congeal")
        >>> nc.load("run.congeal", stack).aligned.shape
        (4, 64, 64)
    """
    header, arrays = read_archive(path)
    try:
        result = unpack(header, arrays)
    except MALFORMED as error:
        raise damaged(path, error) from error
    return result if stack is None else result.with_stack(stack, mask)


def unpack(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Alignment:
    """The reverse of `Alignment.pack`."""
    settings, layout, grid = (_with_tuples(header[name]) for name in ("settings", "layout", "grid"))
    own = {name.removeprefix("solution/"): a for name, a in arrays.items() if name.startswith("solution/")}
    result = Alignment(Solution.from_arrays(own), Settings(**settings), Layout(**layout), Grid(**grid))
    result.calibration, result._mask = Calibration(**header["calibration"]), arrays.get("mask")
    result.notice = header["notice"]
    if header["units"]:
        result.units = Units(**{name: np.array(values) for name, values in header["units"].items()})
    if result.solution.warps.matrices.shape != (result.layout.size("T"), 4, 4):
        raise ValueError("the warps do not match the stack")
    return result


def _with_tuples(entries: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in entries.items()}
