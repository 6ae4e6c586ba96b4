"""The numbers behind the figures of the trade-off. Each method is a generator of the fraction done.

Rates are in nats and distortions in squared intensities scaled to [0, 1], both as means over the pixels.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .fit import Fit
from .grid import Grid
from .parallel import Steps, part, run
from .result import Alignment
from .solution import Solution
from .stack import Stack
from .templates import Templates
from .warps import Warps

NUDGE = 1.25  # the tangent is measured from λ / NUDGE to λ · NUDGE
SAMPLES = 2**16  # pixels enough for a mean
THUMBNAIL = 64  # of images over twice this size the middle is shown, since shrinking would hide the noise
_RIM = 12  # pixels about a thumbnail that its interpolation can feel


class Curve(NamedTuple):
    lams: np.ndarray
    points: np.ndarray  # (n, 2): rate, distortion
    lam: float
    point: np.ndarray
    slope: float  # dD/dR at `point`; NaN where λ no longer changes the rate

    def lam_near(self, rate: float, distortion: float) -> float:
        """The λ of the place on the curve that looks nearest to a point of its plot."""
        logs = np.linspace(np.log(self.lams[0]), np.log(self.lams[-1]), 400)
        line = np.transpose([np.interp(logs, np.log(self.lams), each) for each in self.points.T])
        gaps = (line - (rate, distortion)) / (np.ptp(self.points, axis=0) + 1e-30)
        return float(np.exp(logs[np.square(gaps).sum(1).argmin()]))


class Path(NamedTuple):
    stages: list[str]  # "start", then the stage of each sweep
    points: np.ndarray  # (n, 2): rate, distortion
    lam: float


class Scan(NamedTuple):
    mean: np.ndarray
    ends: np.ndarray  # (2, 2): the line's first and last (y, x)
    values: np.ndarray
    before: np.ndarray  # (values, samples along the line)
    after: np.ndarray


class Sheet(NamedTuple):
    images: np.ndarray
    lams: np.ndarray  # 0 first: the data itself
    aligned: np.ndarray  # (images, lams, y, x), scaled
    own: np.ndarray


class Entropy(NamedTuple):
    before: np.ndarray
    after: np.ndarray


def rate_and_distortion(templates: Templates) -> np.ndarray:
    """R and D, as means over the pixels that were seen."""
    seen = np.isfinite(templates.entropy)
    return np.array(
        [each.mean(where=seen, dtype=float) for each in (templates.entropy, templates.distortion)]
    )


def _middle(shape: tuple[int, ...]) -> Grid:
    """The pixels of a thumbnail."""
    y, x = ((size - THUMBNAIL) // 2 * (size > 2 * THUMBNAIL) for size in shape[1:])
    return Grid((1, shape[1] - 2 * y, shape[2] - 2 * x), (shape[0] // 2, y, x))


def _window(start: ArrayLike, shape: ArrayLike) -> tuple[slice, ...]:
    return tuple(map(slice, np.asarray(start), np.add(start, shape)))


def with_warps(solution: Solution, warps: Warps) -> Solution:
    """Other warps, and no gains or backgrounds, which hold only for the warps that they were fitted with."""
    return replace(solution, fit=Fit.plain(warps, solution.low, solution.span))


class Tradeoff:
    """Looks at an alignment at any λ, and remembers what does not depend on λ.

    Attributes:
        result: The alignment. Replace it with any of its `with_lam`.
    """

    def __init__(self, result: Alignment) -> None:
        self.result = result
        self._sweep: dict[float, np.ndarray] = {}
        self._unaligned: Templates | None = None

    def curve(self) -> Steps[Curve]:
        """D(R) from nearly the data to nearly its mean, and the tangent at the present λ.

        Large images are judged on a sample of their pixels.
        """
        now = self.result.patterns
        lams = yield from self._range(21)
        wanted = [now.lam, now.lam / NUDGE, now.lam * NUDGE, *lams]
        if missing := [lam for lam in wanted if lam not in self._sweep]:
            stride = math.ceil((now.entropy.size / SAMPLES) ** (1 / now.grid.ndim))
            sample = now.within(tuple(slice(min(stride, n) // 2, None, stride) for n in now.grid.shape))
        for done, lam in enumerate(missing):
            other = sample.with_lam(lam)
            yield from part(done / len(missing), (done + 1) / len(missing), other.prepare())
            self._sweep[lam] = rate_and_distortion(other)
        point, below, above, *points = (self._sweep[lam] for lam in wanted)
        rate, distortion = above - below
        return Curve(lams, np.array(points), now.lam, point, distortion / rate if rate < -1e-6 else math.nan)

    def path(self) -> Steps[Path]:
        """R and D at the start and after each sweep, all at the present λ and σ and at full resolution.

        `history` cannot serve, since its rows are on different levels, each with its own σ. A large stack
        is judged on a sample of its images and pixels. A loaded result knows only its last warps.
        """
        now = self.result.patterns
        yield from part(0, 0, now.prepare())
        solution, stack = now.solution, now.stack
        keys, trail = solution.keys, solution.trail
        if keys is None or not trail:
            keys, trail = np.arange(stack.count), (("end", solution.warps),)
        rows = np.flatnonzero(solution.used[keys])
        number = min(len(rows), max(4, 2**22 // (stack.channels * math.prod(stack.shape))))
        rows = rows[np.linspace(0, len(rows) - 1, number).astype(int)]
        sample = Stack(np.concatenate([stack.block(i, i + 1).read() for i in keys[rows]]), "TCZYX")
        steps = tuple(float(size // 128 + 1) for size in stack.shape)
        grid = Grid(tuple(int(n // step) for n, step in zip(stack.shape, steps, strict=True)), step=steps)
        trail, points = (("start", Warps.identity(len(keys))), *trail), []
        for done, (_, warps) in enumerate(trail):
            moved = replace(with_warps(solution, warps[rows]), used=np.ones(number, bool))
            templates = Templates(sample, moved, grid, now.lam, now.sigma, now.density)
            yield from part(done / len(trail), (done + 1) / len(trail), templates.prepare())
            points.append(rate_and_distortion(templates))
        return Path([stage for stage, _ in trail], np.array(points), now.lam)

    def scan(self, start: tuple | None = None, end: tuple | None = None, channel: int = 0) -> Steps[Scan]:
        """The density of the templates along a line between two (y, x), before and after alignment."""
        now, (c, z) = self.result.patterns, self._plane(channel)
        height, width = now.grid.shape[1:]
        start = (height // 2, 0) if start is None else start
        ends = np.clip([start, (start[0], width) if end is None else end], 0, (height - 1, width - 1)).round()
        y, x = (
            np.linspace(ends[0], ends[1], min(int(np.ptp(ends, axis=0).max()) + 1, 600)).round().astype(int).T
        )
        before, values = (yield from self._before()), np.linspace(-0.15, 1.25, 280)
        densities = (each.density_at((c, z, y, x), values) for each in (before, now))
        return Scan(now.mean[c, z], ends, values, *densities)

    def sheet(self, images: int = 8, channel: int = 0) -> Steps[Sheet]:
        """The templates of a few images as λ grows, in the aligned frame and in each image's own."""
        now, (c, _) = self.result.patterns, self._plane(channel)
        solution, stack, used = now.solution, now.stack, np.flatnonzero(now.solution.used)
        chosen = used[np.linspace(0, len(used) - 1, min(images, len(used))).astype(int)]
        lams = np.array([0, *(yield from self._range(7))[1:]])
        # Only the part of the aligned frame that some thumbnail shows is worked on.
        middle, own = _middle(now.grid.shape), _middle(stack.shape)
        points = own.binned((1, 8, 8)).points()[:, :3]
        shown = solution.warps.to_aligned(chosen.repeat(len(points)), np.tile(points, (len(chosen), 1)))
        shown = np.vstack([(shown - now.grid.origin) / now.grid.step, middle.corners()[:, :3]])
        low, high = np.maximum(shown.min(0) - _RIM, 0).astype(int), (shown.max(0) + _RIM).astype(int)
        near = now.within(_window(low, high - low))
        sweep = [near.with_lam(lam) for lam in lams]
        for done, other in enumerate(sweep):
            yield from part(done / len(lams) / 2, (done + 1) / len(lams) / 2, other.prepare())

        def draw(i: int) -> tuple[np.ndarray, np.ndarray]:
            block = stack.block(i, i + 1)
            near.keep(block)
            templates = np.concatenate([each.block(block) for each in sweep])
            fit = solution.fit[block.index]
            exposed = fit[np.zeros(len(lams), int)].expose(templates, near.grid)
            warps = replace(fit.warps, matrices=own.inverse @ fit.warps.matrices)
            model = warps.push(exposed[None, :, c], near.grid, own.shape)[0, :, 0]
            if solution.pattern is not None:
                model += solution.pattern[c][_window(own.origin, own.shape)]
            aligned = np.concatenate(
                [each[c][_window(middle.origin - low, middle.shape)] for each in templates]
            )
            return aligned, (model - solution.low[c]) / solution.span[c]

        rows = yield from part(0.5, 1, run(None, draw, chosen.tolist()))
        return Sheet(chosen, lams, *map(np.array, zip(*rows, strict=True)))

    def entropy(self, channel: int = 0) -> Steps[Entropy]:
        """The entropy map before and after alignment, at the same λ and σ."""
        plane, now = self._plane(channel), self.result.patterns
        return Entropy((yield from self._before()).entropy[plane], now.entropy[plane])

    def _plane(self, channel: int) -> tuple[int, int]:
        """The middle plane of a channel, as the solver indexes it."""
        now = self.result.patterns
        planes = now.stack.select([channel])
        return planes[len(planes) // 2], now.grid.shape[0] // 2

    def _range(self, number: int) -> Steps[np.ndarray]:
        """From a λ that hardly acts to one that merges what typically differs at a pixel."""
        now = self.result.patterns
        yield from part(0, 0, now.prepare())
        if now.density == "histogram":
            return np.geomspace(0.01, 10, number)
        return np.geomspace(now.sigma**2 / 5, max(40 * now.sigma**2, min(4 * now.deviation**2, 0.5)), number)

    def _before(self) -> Steps[Templates]:
        now = self.result.patterns
        yield from now.prepare()
        if self._unaligned is None:
            still = with_warps(now.solution, Warps.identity(now.stack.count))
            self._unaligned = Templates(now.stack, still, now.grid, now.lam, now.sigma, now.density)
        before = self._unaligned = self._unaligned.with_lam(now.lam)
        yield from before.prepare()
        return before
