"""What belongs to the camera and not to the specimen: noise, hot pixels, a fixed pattern, borders."""

from dataclasses import dataclass

import numpy as np
from scipy import fft, ndimage

from .filters import blur, correlate, fill, has_gaps
from .grid import Grid
from .jit import jit
from .pyramid import reduce
from .stack import Block

_CURVATURE = np.array([1, -2, 1]) / np.sqrt(6)  # leaves white noise as it is, and little of a scene
_SLOPE = np.array([-1, 0, 1]) / 2


@dataclass(frozen=True, eq=False)
class Camera:
    """Arrays are by channel. (value − low) / span is about [0, 1]."""

    low: np.ndarray
    span: np.ndarray
    noise: np.ndarray  # the variance of a pixel, in scaled units
    detail: np.ndarray  # for each level, the gradient energy of the scene
    pattern: np.ndarray | None  # (C, Z, Y, X): to subtract from each image; NaN for a pixel to ignore
    frame: np.ndarray | None  # (Z, Y, X): True where something stays put while the scene seems to move


def noise_gain(level: Grid) -> float:
    """The part of a pixel's white-noise variance that is left at a level."""
    return float(np.prod([1 if step == 1 else 0.55 / step + 0.15 / step**2 for step in level.step]))


def _roughness(images: np.ndarray) -> np.ndarray:
    """The variance that white noise would need to be as rough as (B, C, Z, Y, X) images, by channel."""
    rough = correlate(correlate(images, _CURVATURE, -1), _CURVATURE, -2) ** 2
    rough = np.moveaxis(rough, 1, 0).reshape(images.shape[1], -1)
    runs = rough[:, : max(rough.shape[1] // 64 * 64, 1)].reshape(len(rough), -1, min(64, rough.shape[1] // 64 * 63 + 1)).mean(-1)
    return np.array([1.05 * np.median(run[run > 0]) if (run > 0).any() else 0.0 for run in runs])


def _middle(images: np.ndarray) -> np.ndarray:
    z, y, x = (slice(max(0, n - most) // 2, (n + most) // 2) for n, most in zip(images.shape[-3:], (3, 192, 192), strict=True))
    return images[..., z, y, x]


@jit
def _spikes(image: np.ndarray, noise: float, out: np.ndarray) -> None:
    """Mark pixels that stand far outside the range of their eight neighbours, the extreme two aside."""
    for y in range(image.shape[0] - 2):
        above, row, below, marks = image[y], image[y + 1], image[y + 2], out[y]
        for x in range(len(marks)):
            top, high, low, bottom = np.float32(-np.inf), np.float32(-np.inf), np.float32(np.inf), np.float32(np.inf)
            for v in (above[x], above[x + 1], above[x + 2], row[x], row[x + 2], below[x], below[x + 1], below[x + 2]):
                top, high = max(top, v), max(high, min(top, v))
                bottom, low = min(bottom, v), min(low, max(bottom, v))
            marks[x] = max(row[x + 1] - high, low - row[x + 1]) > np.float32(4) * (high - low) + noise


def _fixed_pattern(mean: np.ndarray, noise: float, count: int) -> np.ndarray | None:
    """The part of a time mean (Y, X) that is white, or lies in rows or columns, and is in every image.

    Optics blur a scene, so what is still there at the highest frequencies is the camera's. Its power is
    carried flat to all frequencies, and a Wiener filter takes that share of the mean.
    """
    rough = _roughness(_middle(mean[None, None, None]))[0]
    white = (count * rough - noise) / (count - 1)
    lines = [1.1 * np.median(np.diff(mean.mean(a), 2) ** 2) / 3 * mean.shape[a] for a in (0, 1)]
    if white < max(0.05, 1 / count) * noise and max(lines) < 8 * rough + 1e-30:
        return None
    spectrum = fft.dctn(mean - mean.mean(), norm="ortho")
    power = spectrum**2
    smooth = blur(np.pad(power[None, 1:, 1:], ((0, 0), (1, 0), (1, 0)), "edge"), 4)[0]
    height, width = mean.shape
    # A floor that still falls is a sharp scene, and one that nothing rises above is a grainy one.
    flat = power[height // 3 : 2 * height // 3, width // 3 : 2 * width // 3].mean() < 2 * rough
    share = max(white, 0) / (smooth + 1e-30) * (flat and smooth[:4, :4].mean() > 8 * rough)
    for line, floor, shares in zip((power[0], power[:, 0]), lines, (share[0], share[:, 0]), strict=True):
        beside = np.median(line[len(line) // 2 :]) / 0.45
        if floor > 8 * rough and beside > 8 * rough:
            shares[:] = beside / np.maximum(ndimage.gaussian_filter1d(line, 6), 1e-30)
    return fft.idctn(np.minimum(share, 1) * spectrum, norm="ortho") if share.any() else None


def _frame(images: np.ndarray, noise: float) -> np.ndarray | None:
    """Where (B, Z, Y, X) images hold an edge that moves far less than the rest, and what it shuts out."""
    images = blur(fill(images) if has_gaps(images) else images, 0.7)
    slopes = np.array([correlate(images, _SLOPE, axis) for axis in (-2, -1)])
    mean = slopes.mean(1, keepdims=True)
    steady = blur((mean**2).sum(0)[0], 1.5) + np.float32(1e-20)
    # Each image may be brighter or dimmer there; what that leaves unexplained is motion, or noise.
    changing = blur((slopes**2).sum(0).mean(0), 1.5) - (blur((slopes * mean).sum(0), 1.5) ** 2).mean(0) / steady
    curvature = blur(sum(correlate(mean[:, 0], _SLOPE, axis) ** 2 for axis in (-2, -1)).sum(0), 1.5) + np.float32(1e-20)
    floor = 0.16 * noise + 1e-5 * steady
    textured = steady + changing > 3 * floor
    if not textured.any():
        return None
    usual = np.median(((changing - floor) / curvature)[textured])
    edges = np.maximum(changing, floor) / curvature < min(usual / 16, 0.1)
    edges &= steady > 4 * np.median((steady + changing)[textured])
    if not edges.any():
        return None
    square = np.ones((1, 3, 3), bool)
    edges = ndimage.binary_dilation(edges, square)
    regions, number = ndimage.label(~edges)
    motion = np.array(ndimage.mean(changing > 2 * floor, regions, np.arange(1, number + 1)))
    return np.append(True, motion < 0.3 * motion.max(initial=0))[regions]


def survey(blocks: list[Block], levels: list[Grid], use: np.ndarray) -> Camera:
    """Look at a sample of the images, before anything moves."""
    small = next((n for n, level in enumerate(levels) if n and np.prod(level.shape) <= 150**2), len(levels) - 1)
    total = seen = 0
    crops, samples, thumbnails = [], [], []
    for block in blocks:
        pixels = block.read()
        crops.append(_middle(pixels))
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
        noise = _roughness(np.concatenate(crops)[:: -(-count // 4)])

    pattern = np.zeros_like(mean)
    for c, z in np.ndindex(mean.shape[:2]):
        hot = np.empty(mean.shape[2:], bool)
        _spikes(np.pad(mean[c, z], 1, "reflect"), np.float32(8 * np.sqrt(noise[c] / count)), hot)
        pattern[c, z][hot] = np.nan
        if count > 2 and min(hot.shape) >= 32:
            fixed = _fixed_pattern(fill(mean[c, z, None] + pattern[c, z])[0] if hot.any() else mean[c, z], noise[c], count)
            pattern[c, z] += 0 if fixed is None else fixed
    if faulty := pattern.any():
        images = np.concatenate([reduce(block.read() - pattern, levels[: small + 1])[-1] for block in blocks])
        values = values - pattern.reshape(len(mean), 1, -1)[..., :: 1 + 2 * (mean[0].size // 8192)]

    low, span = np.zeros((2, len(mean)))
    for c, channel in enumerate(values):
        ordered = np.sort(channel[np.isfinite(channel)]).astype(float)
        ends = ordered[[0, len(ordered) // 1000, -1 - len(ordered) // 1000, -1]] if len(ordered) else np.zeros(4)
        # A sparse scene may lie wholly past the quantiles.
        low[c], span[c] = ends[1], max(ends[2] - ends[1], (ends[3] - ends[0]) / 20, np.ptp(mean[c] + np.nan_to_num(pattern[c] * 0)) / 100) or 1
    noise = noise / span**2

    frame = None
    weights = (use / span).astype(np.float32)
    if count > 3 and min(images.shape[-2:]) >= 24:
        found = _frame(np.tensordot(weights, images[:: -(-count // 12)], (0, 1)), use @ noise * noise_gain(levels[small]))
        if found is not None:
            frame = found[np.ix_(*(np.arange(n) // int(s) for n, s in zip(mean.shape[1:], levels[small].step, strict=True)))]

    detail = np.zeros(len(levels))
    probe = blocks[len(blocks) // 2].read()[:1]
    for n, image in enumerate(reduce(probe - pattern if faulty else probe, levels)):
        image = blur(np.tensordot(weights, _middle(image), (0, 1)), 0.8)
        energy = sum(correlate(image, _SLOPE, axis) ** 2 for axis in (-2, -1))
        detail[n] = np.nansum(energy) / max(np.isfinite(energy).sum(), 1) - 0.1 * (use @ noise) * noise_gain(levels[n])
    return Camera(low, span, noise, detail, pattern if faulty else None, frame)
