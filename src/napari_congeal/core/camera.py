"""What belongs to the camera and not to the specimen: noise, hot pixels, a fixed pattern, borders."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import ndimage

from .filters import blur, correlate, fill, has_gaps
from .grid import Grid
from .jit import jit
from .parallel import Steps, run
from .pattern import Spectrum, middle, roughness
from .pyramid import reduce
from .stack import Block, Stack

_SLOPE = np.array([-1, 0, 1]) / 2


@dataclass(frozen=True, eq=False)
class Camera:
    """Arrays are by channel. (value − low) / span is about [0, 1]."""

    use: np.ndarray  # 1 for the channels that steer the warps
    low: np.ndarray
    span: np.ndarray
    noise: np.ndarray  # the variance of a pixel, in scaled units
    detail: np.ndarray  # for each level, the gradient energy of the scene
    endless: bool  # whether the images' rims are all one empty level, which then goes on outside them
    pattern: np.ndarray | None  # (C, Z, Y, X): to subtract from each image; NaN for a pixel to ignore
    spectra: dict[tuple[int, int], Spectrum]  # of the fixed pattern, for each (channel, plane) that has one
    frame: np.ndarray | None  # (Z, Y, X): True where something stays put while the scene seems to move

    @property
    def stripes(self) -> tuple[int, ...]:
        """The axes that the fixed pattern's stripes run along."""
        return tuple(
            axis for axis in (-2, -1) if any(spectrum.lines[axis] for spectrum in self.spectra.values())
        )

    def carried(self, variance: np.ndarray, old: Grid, new: Grid) -> np.ndarray:
        """A guess at the residual variance on a new level: the part of it that is noise changes."""
        before, after = self.noise_at(old), self.noise_at(new)
        return variance + (after - before) * np.minimum(variance / (before + 1e-30), 1)

    def noise_at(self, level: Grid) -> np.ndarray:
        """The scaled variance that noise alone leaves at a level, after the sampler's smoothing."""
        smoothing = [
            0.48 if step == 1 else 0.65 for step, n in zip(level.step, level.shape, strict=True) if n > 1
        ]
        return self.noise * noise_gain(level) * np.prod(smoothing)


def noise_gain(level: Grid) -> float:
    """The part of a pixel's white-noise variance that is left at a level."""
    return float(np.prod([1 if step == 1 else 0.55 / step + 0.15 / step**2 for step in level.step]))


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
    slopes = np.array([correlate(images, _SLOPE, axis) for axis in (-2, -1)])
    mean = slopes.mean(1, keepdims=True)
    steady = blur((mean**2).sum(0)[0], 1.5) + np.float32(1e-20)
    # Each image may be brighter or dimmer there; what that leaves unexplained is motion, or noise.
    changing = (
        blur((slopes**2).sum(0).mean(0), 1.5) - (blur((slopes * mean).sum(0), 1.5) ** 2).mean(0) / steady
    )
    curvature = blur(
        sum(correlate(mean[:, 0], _SLOPE, axis) ** 2 for axis in (-2, -1)).sum(0), 1.5
    ) + np.float32(1e-20)
    floor = 0.16 * noise + 1e-5 * steady
    textured = steady + changing > 3 * floor
    if not textured.any():
        return None
    usual = np.median(((changing - floor) / curvature)[textured])
    strength, motion = (
        steady / np.median((steady + changing)[textured]),
        np.maximum(changing, floor) / curvature,
    )
    edges = (strength > 4) & (motion < min(usual / 12, 0.1))
    if not edges.any():
        return None
    square = np.ones((1, 3, 3), bool)
    edges = ndimage.binary_propagation(edges, square, (strength > 1) & (motion < min(usual / 3, 1)))
    edges = ndimage.binary_dilation(edges, square)
    regions, number = ndimage.label(~edges)
    alive = np.array(ndimage.mean(changing > 2 * floor, regions, np.arange(1, number + 1)))
    return np.append(True, alive < 0.3 * alive.max(initial=0))[regions]


def survey(stack: Stack, levels: list[Grid], use: np.ndarray) -> Steps[Camera]:
    return (yield from run(stack, partial(_survey, levels=levels, use=use), [stack.blocks(24)]))[0]


def _survey(blocks: list[Block], levels: list[Grid], use: np.ndarray) -> Camera:
    """Look at a sample of the images, before anything moves."""
    small = next(
        (n for n, level in enumerate(levels) if n and np.prod(level.shape) <= 150**2), len(levels) - 1
    )
    total = seen = 0
    crops, samples, rims, thumbnails = [], [], [], []
    for block in blocks:
        pixels = block.read()
        crops.append(middle(pixels))
        rims.append(np.concatenate([pixels[..., [0, -1], :], pixels[..., [0, -1]].swapaxes(-1, -2)], -1))
        flat = pixels.reshape(*pixels.shape[:2], -1)
        samples.append(flat[..., :: 1 + 2 * (flat.shape[2] // 8192)])
        thumbnails.append(reduce(pixels, levels[: small + 1])[-1])
        finite = np.isfinite(pixels) if has_gaps(pixels) else None
        total += (pixels if finite is None else np.where(finite, pixels, 0)).sum(0)
        seen += len(pixels) if finite is None else finite.sum(0, np.float32)
    images, values = np.concatenate(thumbnails), np.concatenate(samples).swapaxes(0, 1)
    count = len(images)
    with np.errstate(all="ignore"):
        mean = np.asarray(total / seen, np.float32)
        mean = fill(mean) if has_gaps(mean) else mean
        noise = roughness(np.concatenate(crops)[:: -(-count // 4)])

    pattern, spectra = np.zeros_like(mean), {}
    for c, z in np.ndindex(mean.shape[:2]):
        hot = np.empty(mean.shape[2:], bool)
        _spikes(np.pad(mean[c, z], 1, "reflect"), np.float32(8 * np.sqrt(noise[c] / count)), hot)
        pattern[c, z][hot] = np.nan
        if count > 2 and min(hot.shape) >= 32:
            plane = fill(mean[c, z, None] + pattern[c, z])[0] if hot.any() else mean[c, z]
            if spectrum := Spectrum.of(plane, noise[c], count):
                spectra[c, z] = spectrum
                pattern[c, z] += spectrum.share_of(plane)
    if faulty := pattern.any():
        images = np.concatenate([reduce(block.read() - pattern, levels[: small + 1])[-1] for block in blocks])
        values = values - pattern.reshape(len(mean), 1, -1)[..., :: 1 + 2 * (mean[0].size // 8192)]

    low, span = np.zeros((2, len(mean)))
    for c, channel in enumerate(values):
        ordered = np.sort(channel[np.isfinite(channel)]).astype(float)
        ends = (
            ordered[[0, len(ordered) // 1000, -1 - len(ordered) // 1000, -1]] if len(ordered) else np.zeros(4)
        )
        # A sparse scene may lie wholly past the quantiles.
        low[c], span[c] = (
            ends[1],
            max(
                ends[2] - ends[1],
                (ends[3] - ends[0]) / 20,
                np.ptp(mean[c] + np.nan_to_num(pattern[c] * 0)) / 100,
            )
            or 1,
        )
    noise = noise / span**2

    rim = np.concatenate(rims).swapaxes(0, 1).reshape(len(use), -1)
    endless = bool((np.mean(abs(rim - np.median(rim, 1, keepdims=True)), 1) < 0.01 * span)[use > 0].all())

    frame = None
    weights = (use / span).astype(np.float32)
    if count > 3 and min(images.shape[-2:]) >= 24:
        found = _frame(
            np.tensordot(weights, images[:: -(-count // 12)], (0, 1)), use @ noise * noise_gain(levels[small])
        )
        if found is not None:
            frame = found[
                np.ix_(
                    *(np.arange(n) // int(s) for n, s in zip(mean.shape[1:], levels[small].step, strict=True))
                )
            ]

    detail = np.zeros(len(levels))
    probe = blocks[len(blocks) // 2].read()[:1]
    for n, image in enumerate(reduce(probe - pattern if faulty else probe, levels)):
        image = blur(np.tensordot(weights, middle(image), (0, 1)), 0.8)
        energy = sum(correlate(image, _SLOPE, axis) ** 2 for axis in (-2, -1))
        detail[n] = np.nansum(energy) / max(np.isfinite(energy).sum(), 1) - 0.1 * (use @ noise) * noise_gain(
            levels[n]
        )
    return Camera(use, low, span, noise, detail, endless, pattern if faulty else None, spectra, frame)
