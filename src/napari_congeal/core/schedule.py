"""Which family is fitted at which level, in what order."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .bending import Bending, knot_grids
from .families import Family, Linear
from .grid import Grid
from .settings import Settings


class Stage(NamedTuple):
    level: int
    family: Family
    tile: int | None = None


def coarsest_with_detail(levels: list[Grid], detail: np.ndarray) -> int:
    """The level to locate images on: a small one that still shows the scene, which a fine lattice may not."""
    small = 96**2 if levels[0].shape[0] == 1 else 32**3
    level = next((n for n, grid in enumerate(levels) if math.prod(grid.shape) < small), len(levels) - 1)
    level = max(level, int(len(levels) > 1 and math.prod(levels[0].shape) >= 64**2))
    while level and detail[level] < 0.1 * detail[:level].max():
        level -= 1
    return level


@dataclass(frozen=True, eq=False)
class Schedule:
    settings: Settings
    levels: list[Grid]
    spacing: np.ndarray
    located: int  # the level of the search over all shifts, and Gauss-Newton's first

    @property
    def searches(self) -> bool:
        return self.settings.stages != "gauss-newton"

    @property
    def searched(self) -> int:
        """The level of the coordinate search."""
        return min(self.located + 1, len(self.levels) - 1)

    @cached_property
    def family(self) -> Linear:
        name = self.settings.transform.replace("bspline", "similarity")
        return Linear.named(name, self.levels[0].shape, self.spacing)

    @property
    def linear(self) -> list[Stage]:
        family = self.family
        return [Stage(level, family) for level in range(self.located, -1, -1)]

    def stages(self, lattice: Grid, stiffness: float | None) -> list[Stage]:
        """All of Gauss-Newton's stages, for images that cover a lattice."""
        bending = self._bending(lattice, stiffness)
        return [stage for stage in self.linear if not bending or stage.level >= bending[0].level] + bending

    def _bending(self, lattice: Grid, stiffness: float | None) -> list[Stage]:
        """Ever finer knots, each on the level where a cell spans 8 to 16 samples, then the finer levels."""
        if self.settings.transform != "bspline":
            return []
        # Few pixels cannot argue a stiff start down in the sweeps that they get.
        first, stages = min(100.0, math.prod(self.levels[0].shape) / 400), []
        for knots in knot_grids(self.levels[0].shape, self.spacing, lattice):
            level = max(sum(knots.step[2] >= 8 * grid.step[2] for grid in self.levels) - 1, 0)
            family = Bending(knots, self.spacing, stiffness or first, stiffness is not None)
            stages.append((min(level, self.located), family))
        stages += [(level, family) for level in range(stages[-1][0] - 1, -1, -1)]
        # Four tiles to a cell follow the spline closely enough.
        return [
            Stage(level, family, int(np.clip(family.knots.step[2] / self.levels[level].step[2] / 4, 2, 16)))
            for level, family in stages
        ]
