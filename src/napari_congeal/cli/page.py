"""A page of text, pictures and plots. Importing matplotlib alone would take longer than most alignments."""

import math
import struct
import zlib
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image, ImageDraw, ImageFont

Box = tuple[int, int, int, int]  # left, top, width and height, in pixels
UNSEEN = (221, 230, 240)
_FINE = 3  # Pillow's lines are jagged, so they are drawn this many times as large, and reduced
_TICK = 5


@cache
def _font(size: int) -> Any:
    """matplotlib's typeface, which has the letters of most file names. Some distributions move it."""
    package: Any = find_spec("matplotlib")
    path = Path(package.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    return ImageFont.truetype(str(path), size) if path.exists() else ImageFont.load_default(size)


def ticks(low: float, high: float, most: int, least_step: float = 0) -> dict[float, str]:
    """Round numbers from `low` to `high`, at most `most` steps apart, with their labels."""
    rough = max((high - low) / most, least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    decimals = max(0, -math.floor(math.log10(step)))
    values = (step * n for n in range(math.ceil(low / step), math.floor(high / step) + 1))
    return {value: f"{value:.{decimals}f}".replace("-", "−") for value in values}


class Page:
    """A white sheet, drawn on in pixels from the top left."""

    def __init__(self, width: int, height: int) -> None:
        self.image = Image.new("RGB", (width, height), "white")
        self.draw = ImageDraw.Draw(self.image)

    def text(self, x: float, y: float, text: str, anchor: str = "mm", size: int = 14) -> None:
        self.draw.text((x, y), text, "black", _font(size), anchor, align="center")

    def frame(self, box: Box) -> None:
        left, top, width, height = box
        self.draw.rectangle((left - 1, top - 1, left + width, top + height), outline="black")

    def picture(self, box: Box, values: np.ndarray, title: str) -> None:
        """Fit grey values, from 0 to 1 or NaN, into the middle of a box."""
        zoom = min(box[2] / values.shape[1], box[3] / values.shape[0])
        height, width = (max(1, round(zoom * side)) for side in values.shape)
        left, top = box[0] + (box[2] - width) // 2, box[1] + (box[3] - height) // 2
        seen = np.isfinite(values)
        grey = (255 * np.where(seen, values, 0.5).clip(0, 1) + 0.5).astype(np.uint8)
        how = Image.Resampling.NEAREST if zoom > 3 else Image.Resampling.BICUBIC
        self.image.paste(UNSEEN, (left, top, left + width, top + height))
        mask = Image.fromarray(seen).resize((width, height))
        self.image.paste(Image.fromarray(grey).resize((width, height), how), (left, top), mask)
        self.frame((left, top, width, height))
        self.text(left + width / 2, top - 9, title, "ms", 17)

    def line(self, box: Box, points: np.ndarray, colour: str, width: float, dot: float = 0) -> None:
        """A smooth line through (x, y) rows, counted from the box's corner. It breaks at NaN."""
        mask = Image.new("L", (_FINE * box[2], _FINE * box[3]))
        draw, points = ImageDraw.Draw(mask), _FINE * points
        for run in np.split(points, np.flatnonzero(~np.isfinite(points[:, 1]))):
            run = run[np.isfinite(run[:, 1])]
            draw.line(run.ravel().tolist(), 255, round(_FINE * width))
            for bounds in np.hstack([run - _FINE * dot, run + _FINE * dot]).tolist() if dot else ():
                draw.ellipse(bounds, 255)
        if drawn := mask.getbbox():  # most curves keep to a narrow band
            top, bottom = drawn[1] // _FINE, -(-drawn[3] // _FINE)
            band = mask.reduce(_FINE, (0, _FINE * top, mask.width, _FINE * bottom))
            self.image.paste(colour, (box[0], box[1] + top), band)

    def plot(
        self, box: Box, label: str, curves: dict[str, np.ndarray], marked: np.ndarray, mark: str
    ) -> None:
        """A curve in each colour, over the numbers of the images, and a bar behind those that are marked."""
        left, top, width, height = box
        values = np.array(list(curves.values()), float)
        count, seen = values.shape[1], values[np.isfinite(values)]
        low, high = (seen.min(), seen.max()) if seen.size else (0, 1)
        margin = max(0.06 * (high - low), 0.001)
        across, up = (-0.05 * count, 1.05 * count - 1), (low - margin, high + margin)
        x = np.interp(np.arange(count), across, (0, width))
        for at in np.unique(left + x[marked].astype(int)).tolist():
            self.draw.rectangle((at - 1, top, at + 2, top + height), mark)
        for colour, y in zip(curves, np.interp(values, up, (height, 0)), strict=True):
            self.line(box, np.column_stack([x, y]), colour, *((1.4, 2.6) if count <= 200 else (1, 0)))
        self.frame(box)
        for value, text in ticks(0, max(1, count - 1), 10, 1).items():
            at = left + np.interp(value, across, (0, width))
            self.draw.line((at, top + height, at, top + height + _TICK), "black")
            self.text(at, top + height + 2 * _TICK, text, "mt")
        for value, text in ticks(*up, 5).items():
            at = top + np.interp(value, up, (height, 0))
            self.draw.line((left - 1 - _TICK, at, left - 1, at), "black")
            self.text(left - 2 * _TICK, at, text, "rm")
        upright = Page(height, 20)
        upright.text(height / 2, 10, label)
        self.image.paste(upright.image.transpose(Image.Transpose.ROTATE_90), (8, top))

    def png(self) -> bytes:
        """The file's bytes. Pillow's encoder takes five times as long, longer than all the drawing."""
        rows = np.pad(np.asarray(self.image).reshape(self.image.height, -1), ((0, 0), (1, 0)))  # 0: no filter
        header = struct.pack(">2I5B", *self.image.size, 8, 2, 0, 0, 0)  # 8 bits for each of R, G and B
        chunks = b"IHDR" + header, b"IDAT" + imagecodecs.zlibng_encode(rows.tobytes(), level=1), b"IEND"
        framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
        return b"".join([b"\x89PNG\r\n\x1a\n", *framed])
