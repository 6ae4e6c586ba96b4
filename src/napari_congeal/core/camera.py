"""What belongs to the camera and not to the specimen: noise, hot pixels, a fixed pattern, borders."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from .filters import blur, gradient
from .gaps import fill, has_gaps
from .grid import Grid
from .jit import jit
from .locate import features
from .parallel import Steps, run
from .pattern import Spectrum, middle, roughness
from .pyramid import Reader, reduce
from .ripple import Ripple
from .shading import flattened
from .stack import Block, Stack


@dataclass(frozen=True, eq=False)
class Camera:
    """Arrays are by channel. (value − low) / span is about [0, 1]."""

    use: np.ndarray  # 1 for the channels that steer the warps
    low: np.ndarray
    span: np.ndarray
    noise: np.ndarray  # the variance of a pixel, in scaled units
    detail: np.ndarray  # for each level, the gradient energy of the scene
    endless: bool  # whether the images' rims are all one empty level, which then goes on outside them
    shaded: bool  # whether uneven light outweighs the scene
    reader: Reader
    outline: bool  # whether the padding that it leaves out may be the edge of the specimens themselves
    spectra: dict[tuple[int, int], Spectrum]  # of the fixed pattern, for each (channel, plane) that has one
    frame: np.ndarray | None  # (Z, Y, X): True where something stays put while the scene seems to move
    ripple: Ripple | None  # waves or stripes that may be the instrument's, or the specimen's

    @property
    def pattern(self) -> np.ndarray | None:
        return self.reader.pattern

    @property
    def stripes(self) -> tuple[int, ...]:
        """The axes that the fixed pattern's stripes run along."""
        return tuple(
            axis for axis in (-2, -1) if any(spectrum.lines[axis] for spectrum in self.spectra.values())
        )

    def features(self, images: np.ndarray, even: bool = True) -> np.ndarray:
        """What the search over all shifts compares."""
        return features(flattened(images) if self.shaded else images, self.use, self.stripes, even)

    def reader_for(self, match: np.ndarray) -> Reader:
        """For images with this match. Those that are unlike each other need their common outline."""
        return replace(self.reader, padding=None) if self.outline and np.median(match) < 0.7 else self.reader

    def explains(self, variance: np.ndarray, level: Grid) -> bool:
        """Whether a residual `variance` on a level is little more than noise."""
        return bool(variance @ self.use < 4 * self.noise_at(level) @ self.use)

    def carried(self, variance: np.ndarray, old: Grid, new: Grid) -> np.ndarray:
        """A guess at the residual variance on a new level: the part of it that is noise changes."""
        before, after = self.noise_at(old), self.noise_at(new)
        return variance + (after - before) * np.minimum(variance / (before + 1e-30), 1)

    def noise_at(self, level: Grid) -> np.ndarray:
        """The scaled variance that noise alone leaves at a level, after the sampler's smoothing."""
        smoothing = [
            0.48 if step == 1 else 0.65 for step, n in zip(level.step, level.shape, strict=True) if n > 1
        ]
        return self.noise * noise_gain(level) * math.prod(smoothing)


def noise_gain(level: Grid) -> float:
    """The part of a pixel's white-noise variance that is left at a level."""
    return math.prod(1 if step == 1 else 0.55 / step + 0.15 / step**2 for step in level.step)


@jit
def _spikes(image: np.ndarray, noise: float, out: np.ndarray) -> None:
    """Mark pixels that stand far outside the range of their eight neighbours, the extreme two aside."""
    for y in range(image.shape[0] - 2):
        above, row, below, marks = image[y], image[y + 1], image[y + 2], out[y]
        for x in range(len(marks)):
            top, high, low, bottom = (
                np.float32(-np.inf),
                np.float32(-np.inf),
                np.float32(np.inf),
                np.float32(np.inf),
            )
            for v in (
                above[x],
                above[x + 1],
                above[x + 2],
                row[x],
                row[x + 2],
                below[x],
                below[x + 1],
                below[x + 2],
            ):
                top, high = max(top, v), max(high, min(top, v))
                bottom, low = min(bottom, v), min(low, max(bottom, v))
            marks[x] = max(row[x + 1] - high, low - row[x + 1]) > np.float32(4) * (high - low) + noise


def _frame(images: np.ndarray, noise: float) -> np.ndarray | None:
    """Where (B, Z, Y, X) images hold an edge that moves far less than the rest, and what it shuts out."""
    images = blur(fill(images) if has_gaps(images) else images, 0.7)
    slopes = gradient(images)
    mean = slopes.mean(1, keepdims=True)
    steady = blur((mean**2).sum(0)[0], 1.5) + np.float32(1e-20)
    # Each image may be brighter or dimmer there; what that leaves unexplained is motion, or noise.
    changing = (
        blur((slopes**2).sum(0).mean(0), 1.5) - (blur((slopes * mean).sum(0), 1.5) ** 2).mean(0) / steady
    )
    curvature = blur((gradient(mean[:, 0]) ** 2).sum((0, 1)), 1.5) + np.float32(1e-20)
    floor = 0.16 * noise + 1e-5 * steady
    textured = steady + changing > 3 * floor
    if not textured.any():
        return None
    usual = np.median(((changing - floor) / curvature)[textured])
    strength, motion = (
        steady / np.median((steady + changing)[textured]),
        np.maximum(changing - floor, floor / 4) / curvature,
    )
    edges = (strength > 1) & (motion < min(usual / 12, 0.1))
    if not edges.any():
        return None
    square, faint = np.ones((1, 3, 3), bool), strength[edges].max() < 4
    edges = ndimage.binary_propagation(edges, square, (strength > 1) & (motion < min(usual / 3, 1)))
    # The digits of a counter change, but adjoin the rest of their caption and are nearly as strong.
    edges = ndimage.binary_dilation(edges, square, 12, strength > max(4, np.median(strength[edges]) / 4))
    edges = ndimage.binary_dilation(edges, square)
    regions = ndimage.label(~edges)[0]
    lively = np.bincount(regions.ravel(), (~edges & (changing > 2 * floor)).ravel())
    share = lively / np.maximum(np.bincount(regions.ravel()), 1)
    # Each region is held against the one where most goes on: a sliver may be busy all over.
    frame = edges | (share < 0.3 * share[lively.argmax()])[regions]
    return None if faint and frame.mean() < 0.1 else frame  # a little of the scene may hold still by chance


class _Glimpse(NamedTuple):
    """What the survey keeps of some images."""

    total: np.ndarray  # (C, Z, Y, X): the sum of the finite values
    seen: np.ndarray | int
    crops: np.ndarray
    values: np.ndarray  # (B, C, n): a sample of all pixels
    rims: np.ndarray  # (B, C, n)
    thumbnails: np.ndarray
    detail: list[np.ndarray]  # the middle of the first image, at each level


def _joined(parts: list[_Glimpse], *names: str) -> list[np.ndarray]:
    return [np.concatenate([getattr(part, name) for part in parts]) for name in names]


def _glimpse(blocks: list[Block], read: Reader, levels: list[Grid], small: int) -> _Glimpse:
    total = np.zeros((blocks[0].layout.inner[1], *levels[0].shape), np.float32)
    seen: np.ndarray | int = 0
    rows: list[tuple[np.ndarray, ...]] = []
    detail: list[np.ndarray] = []
    for number, block in enumerate(blocks):
        pixels = read(block)
        flat = pixels.reshape(*pixels.shape[:2], -1)
        step = 1 + max(pixels.shape[-2:]) // 256
        rims = np.concatenate(
            [pixels[..., [0, -1], ::step], pixels[..., ::step, [0, -1]].swapaxes(-1, -2)], -1
        )
        sample = flat[..., :: 1 + 2 * (flat.shape[2] // 4096)].copy()
        reduced = (
            reduce(pixels, levels if not number else levels[: small + 1])
            if number % 2 == 0 or len(blocks) < 4
            else None
        )
        thumbnails = reduced[small] if reduced else rows[0][-1][:0]
        rows.append(
            (
                middle(pixels[: int(number % 6 == 0)]).copy(),
                sample,
                rims.reshape(*flat.shape[:2], -1),
                thumbnails,
            )
        )
        detail = detail or [middle(level[:1]).copy() for level in reduced or ()]
        if has_gaps(pixels):
            seen, pixels = (
                seen + np.isfinite(pixels).sum(0, np.float32),
                np.nan_to_num(pixels, posinf=0, neginf=0),
            )
        else:
            seen += len(pixels)
        total += pixels[0] if len(pixels) == 1 else pixels.sum(0)
    crops, values, rims, thumbnails = (np.concatenate(column) for column in zip(*rows, strict=True))
    return _Glimpse(total, seen, crops, values, rims, thumbnails, detail)


def _faults(
    mean: np.ndarray, noise: np.ndarray, count: int
) -> tuple[np.ndarray | None, dict[tuple[int, int], Spectrum]]:
    """The fixed pattern in a time mean, with NaN at hot and dead pixels, and its spectra."""
    pattern, spectra, faulty = np.zeros(mean.shape, np.float32), {}, False
    for c, z in np.ndindex(mean.shape[:2]):
        plane, hot = mean[c, z], np.empty(mean.shape[2:], bool)
        _spikes(np.pad(plane, 1, "reflect"), np.float32(8 * np.sqrt(noise[c] / count)), hot)
        if hot.any():
            pattern[c, z][hot], faulty = np.nan, True
            plane = fill((plane + pattern[c, z])[None])[0]
        if count > 2 and min(plane.shape) >= 32 and (spectrum := Spectrum.of(plane, noise[c], count)):
            spectra[c, z] = spectrum
            pattern[c, z] += spectrum.share_of(plane)
    return pattern if faulty or spectra else None, spectra


def _padding(rims: np.ndarray, crops: np.ndarray, values: np.ndarray) -> tuple[np.ndarray | None, bool]:
    """The one value of much of the rims and hardly any of the middle, as an earlier alignment leaves it.

    A rim that is nearly all one value is a specimen's background instead, and its outline counts. But if that
    is the very same in every image, it may be a black border: the second result says so.
    """
    levels, counts = np.unique(rims[:, 0][np.isfinite(rims[:, 0])], return_counts=True)
    if (share := counts.max(initial=0) / rims[:, 0].size) < 0.05:
        return None, False
    image, place = np.argwhere(rims[:, 0] == levels[counts.argmax()])[0]
    value, (height, width) = rims[image, :, place], (size // 4 for size in crops.shape[-2:])
    inner, filled = crops[:, 0, :, height : -height or None, width : -width or None], values[:, 0] == value[0]
    if np.mean(inner == value[0]) >= 0.002 or (share > 0.85 and (filled != filled[0]).any()):
        return None, False
    return value, share > 0.85


def _range(values: np.ndarray, mean: np.ndarray) -> tuple[float, float]:
    """Where a channel's values begin and how far they reach, a few extremes aside."""
    ordered = np.sort(values[np.isfinite(values)])
    if not len(ordered):
        return 0, 1
    least, low, high, most = ordered[[0, len(ordered) // 1000, -1 - len(ordered) // 1000, -1]].tolist()
    # A sparse scene may lie wholly past the quantiles, or be missed by the sample.
    return low, max(high - low, (most - least) / 20, (float(mean.max()) - low) / 20) or 1


def _shaded(images: np.ndarray) -> bool:
    """Whether a quadratic holds most of the variance of (B, Z, Y, X) images."""
    some = images[:: -(-len(images) // 3), None, :, ::3, ::3]
    rest = flattened(some)
    seen = np.isfinite(rest)
    level = np.where(seen, some, 0).sum((2, 3, 4), keepdims=True) / (
        seen.sum((2, 3, 4), keepdims=True) + 1e-9
    )
    return bool(((some - level)[seen] ** 2).sum() > 2 * (rest[seen] ** 2).sum())


def _liveliness(image: np.ndarray) -> float:
    return np.nansum(np.abs(np.diff(image[::8])))


def _detail(images: np.ndarray) -> float:
    energy = (gradient(blur(images, 0.8)) ** 2).sum(0)
    return np.nansum(energy) / max(np.isfinite(energy).sum(), 1)


def survey(stack: Stack, levels: list[Grid], use: np.ndarray) -> Steps[Camera]:
    """Look at a sample of the images, before anything moves."""
    small = next(
        (n for n, level in enumerate(levels) if n and np.prod(level.shape) <= 150**2), len(levels) - 1
    )
    blocks = stack.blocks(24)
    halves = [half for half in (blocks[: len(blocks) // 2], blocks[len(blocks) // 2 :]) if half]

    def look(read: Reader) -> Steps[tuple[np.ndarray, list[_Glimpse]]]:
        parts = yield from run(stack, partial(_glimpse, read=read, levels=levels, small=small), halves)
        mean = parts[0].total
        for part in parts[1:]:
            mean += part.total
        with np.errstate(invalid="ignore"):
            mean /= sum(part.seen for part in parts)
        return fill(mean) if has_gaps(mean) else mean, parts

    mean, parts = yield from look(Reader())
    padding, outline = _padding(*_joined(parts, "rims", "crops", "values"))
    if padding is not None:
        mean, parts = yield from look(Reader(None, padding))
    noise = roughness(np.concatenate([part.crops for part in parts]))
    pattern, spectra = _faults(mean, noise, sum(len(block.index) for block in blocks))
    if pattern is not None:
        mean, parts = yield from look(Reader(pattern, padding))
    values, rims, thumbnails, crops = _joined(parts, "values", "rims", "thumbnails", "crops")
    low, span = np.array([_range(values[:, c], mean[c]) for c in range(len(use))], float).T
    noise, weights = noise / span**2, (use / span).astype(np.float32)
    rims = rims.swapaxes(0, 1).reshape(len(use), -1)
    endless = bool((np.mean(abs(rims - np.median(rims, 1, keepdims=True)), 1) < 0.01 * span)[use > 0].all())

    def mixed(images: np.ndarray) -> np.ndarray:
        return np.tensordot(weights[use > 0], images[:, use > 0], (0, 1))

    frame, floors = None, [use @ noise * noise_gain(level) for level in levels]
    if len(thumbnails) > 3 and min(thumbnails.shape[-2:]) >= 24:
        frame = _frame(mixed(thumbnails[:: -(-len(thumbnails) // 12)]), floors[small])
    if frame is not None:
        frame = frame[
            np.ix_(*(np.arange(n) // int(s) for n, s in zip(stack.shape, levels[small].step, strict=True)))
        ]
    detail = [_detail(mixed(level)) for level in parts[-1].detail]
    return Camera(
        use,
        low,
        span,
        noise,
        detail - 0.1 * np.array(floors),
        endless,
        _shaded(mixed(thumbnails)),
        Reader(pattern, padding),
        outline,
        spectra,
        frame,
        Ripple.of(max(mixed(crops)[:, 0], key=_liveliness), stripes=not spectra),
    )
