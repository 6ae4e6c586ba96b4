"""The outputs of an alignment, a block at a time and in the input's units."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from .assemble import Form
from .moving import Mover, filled
from .solution import Solution
from .stack import Block, Stack
from .templates import Templates
from .units import Units

MOVED = ("aligned", "valid")
MODELLED = ("templates", "residuals")
MAPS = ("mean", "entropy", "distortion")
STACKS = (*MOVED, *MODELLED, "area_change")


@dataclass(frozen=True)
class Renderer:
    """It travels to a cluster's workers, so it holds the model only if an output needs that."""

    mover: Mover
    units: Units | None
    solution: Solution | None = None
    templates: Templates | None = None

    def form(self, stack: Stack, name: str) -> Form:
        """The axes and dtype of a stack output."""
        layout = stack.layout if name == "residuals" else stack.layout.on(self.mover.grid.shape)
        if name == "area_change":
            return layout.without("CSZ" if layout.planar else "CS"), np.dtype(np.float32)
        real = np.float64 if self.units else np.float32
        return layout, np.dtype({"aligned": stack.dtype, "valid": bool}.get(name, real))

    def __call__(self, block: Block, names: Sequence[str]) -> dict[str, np.ndarray]:
        grid = self.mover.grid
        outputs = self.mover(block, names) if set(names) & set(MOVED) else {}
        if "area_change" in names:
            outputs["area_change"] = self.mover.warps[block.index].area_change(grid)[:, None]
        if set(names) & set(MODELLED):
            assert self.solution and self.templates
            templates = self.templates.block(block)
            if "residuals" in names:
                model = self.solution.push(templates, block.index, grid, self.mover.shape)
                outputs["residuals"] = self._finished(np.subtract(block.read(), model, out=model), 1)
            if "templates" in names:
                outputs["templates"] = self._intensities(templates)
        return outputs

    def map(self, name: str) -> np.ndarray:
        """One of the maps, (C, Z, Y, X)."""
        assert self.solution and self.templates
        values = getattr(self.templates, name)
        if name == "mean":
            return self._intensities(values.copy())
        if name == "entropy":
            return filled(values.copy(), self._nothing)
        return self._finished(values * _by_channel(self.solution.span) ** 2, 2)

    def consensus(self) -> np.ndarray:
        """The mean that the solver aligned to, on the output grid."""
        assert self.solution
        saved, grid = self.solution.reference, self.mover.grid
        onto = replace(saved.frame, matrices=grid.inverse @ saved.frame.matrices)
        return self._intensities(onto.push(saved.mean[None], saved.lattice, grid.shape)[0])

    @property
    def _nothing(self) -> float:
        """The fill of outputs that are not intensities."""
        return np.nan if np.isnan(self.mover.fill) else 0.0

    def _intensities(self, scaled: np.ndarray) -> np.ndarray:
        """It overwrites `scaled`."""
        assert self.solution
        scaled *= _by_channel(self.solution.span)
        scaled += _by_channel(self.solution.low)
        return self._finished(scaled, 0)

    def _finished(self, values: np.ndarray, power: int) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            values = self.units.restore(values, power) if self.units else values
        return filled(values, self._nothing if power else self.mover.fill)


def _by_channel(values: np.ndarray) -> np.ndarray:
    return np.asarray(values, np.float32)[:, None, None, None]
