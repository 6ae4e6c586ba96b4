"""TIFF: ImageJ, OME and plain files in, OME-TIFF out."""

import math
import re
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from .stored import BATCH_BYTES, Pages, Refused, Scales, Stored
from .units import unit_of

SUFFIXES = (".tif", ".tiff", ".btf")
_OME_KEYS = {"T": "TimeIncrement", "Z": "PhysicalSizeZ", "Y": "PhysicalSizeY", "X": "PhysicalSizeX"}
_CUT_SHORT = "some of its images are missing"


def open_tiff(path: Path, number: int | None = None) -> Stored:
    """Describe series `number` of a file, and check that all of it is there. No pixels are read."""
    with tifffile.TiffFile(path) as file:
        _check_directories(file)
        if number is not None and number not in range(len(file.series)):
            raise Refused(f"there is no series {number}, only 0 to {len(file.series) - 1}")
        series = file.series[number or 0]
        if series.kind == "generic" and (file.is_imagej or file.is_ome or file.is_shaped):
            warnings.warn(
                f"The metadata of {path.name} does not fit its pages, and is ignored.", stacklevel=2
            )
        described = _description(file, series, number or 0)
        stored = partial(Stored, scales=_scales(file, series, described), channels=_channels(described))
        if number is None and (series.kind == "generic" or series.size == series.keyframe.size):
            # Pages that were appended one by one, or differ in size, are separate series to tifffile.
            pages = [page.aspage() for page in file.pages if not page.aspage().is_reduced]
            if len(pages) > 1 and len({page.axes for page in pages}) == 1:
                if len({(page.shape, page.dtype) for page in pages}) > 1:
                    return stored([_pages([page], page.shape) for page in pages], "Q" + pages[0].axes)
                return stored(_pages(pages, (len(pages), *pages[0].shape)), "Q" + pages[0].axes)
        if number is None and len(file.series) > 1:
            message = (
                f"{path.name} holds {len(file.series)} series. Reading the first: series chooses another."
            )
            warnings.warn(message, stacklevel=2)
        return stored(
            _pages(list(series) if series.dataoffset is None else [series.keyframe], series.shape),
            series.axes,
        )


def _check_directories(file: tifffile.TiffFile) -> None:
    """tifffile stops quietly where the chain of pages breaks, which would shorten the stack."""
    assert file.pages.next_page_offset is not None
    file.filehandle.seek(file.pages.next_page_offset)
    if not file.pages or file.filehandle.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize):
        raise EOFError(_CUT_SHORT)
    if (file.imagej_metadata or {}).get("images", 1) > len(file.pages) and file.series[0].kind != "imagej":
        raise EOFError(_CUT_SHORT)


def _pages(pages: Sequence[Any], shape: tuple[int, ...]) -> Pages:
    """The array that `pages` make up. If there is one for many, the others' pixels follow its own."""
    if any(page is None for page in pages):
        raise EOFError(_CUT_SHORT)
    first = pages[0].keyframe
    split = next(i for i in range(len(shape) + 1) if math.prod(shape[i:]) == first.size)
    count = math.prod(shape[:split])
    # Plain pixels are read straight from their place; others through their page's directory.
    plain = all(page.keyframe.is_final for page in pages)
    offsets: Any = np.array([page.dataoffsets[0] if plain else page.offset for page in pages])
    ends = [max(np.add(page.dataoffsets, page.databytecounts)) for page in pages]
    if len(pages) < count:
        offsets = range(offsets[0], offsets[0] + count * first.nbytes, first.nbytes)
        ends = [offsets.stop]
    if any(end > page.parent.filehandle.size for end, page in zip(ends, pages, strict=True)):
        raise EOFError(_CUT_SHORT)
    paths = [page.parent.filehandle.path for page in pages]  # an OME series can span files
    dtype = first.dtype.newbyteorder(first.parent.byteorder) if plain else None
    read = partial(_read_page, paths if len(set(paths)) > 1 else paths[:1], offsets, dtype, shape[split:])
    return Pages(read, shape[:split], shape[split:], first.dtype)


def _read_page(
    paths: list[str], offsets: Sequence[int], plain: np.dtype | None, shape: tuple[int, ...], number: int
) -> np.ndarray:
    path, offset = paths[number % len(paths)], int(offsets[number])
    if plain is not None:
        return np.fromfile(path, plain, math.prod(shape), offset=offset).reshape(shape)
    with tifffile.TiffFile(path) as file:
        file.filehandle.seek(offset)
        return tifffile.TiffPage(file, number).asarray().reshape(shape)


def _description(file: tifffile.TiffFile, series: tifffile.TiffPageSeries, number: int) -> dict[str, Any]:
    """What the OME-XML or the JSON says of a series, in the form in which tifffile is given it."""
    if series.kind == "ome":
        pixels = ElementTree.fromstring(file.ome_metadata or "").findall(".//{*}Pixels")[number]
        names = [channel.get("Name", "") for channel in pixels.findall("{*}Channel")]
        return {**pixels.attrib, "Channel": {"Name": names}}
    return (file.shaped_metadata or ({},))[number] if series.kind == "shaped" else {}


def _channels(described: dict[str, Any]) -> tuple[str, ...]:
    match described:  # other programs' JSON may hold anything under these keys
        case {"Channel": {"Name": [*names]}}:
            return tuple(map(str, names))
    return ()


def _scales(file: tifffile.TiffFile, series: tifffile.TiffPageSeries, described: dict[str, Any]) -> Scales:
    scales = {
        letter: (float(described[key]), described.get(f"{key}Unit", "s" if letter == "T" else "µm"))
        for letter, key in _OME_KEYS.items()
        if key in described
    }
    if scales:
        return scales
    imagej, page = file.imagej_metadata or {}, series.keyframe
    unit = imagej.get("unit") or {2: "inch", 3: "cm", 4: "mm", 5: "µm"}.get(page.resolutionunit, "")
    scales = {
        letter: (1 / density, imagej.get(f"{letter.lower()}unit", unit))
        for letter, density in zip("XY", page.resolution, strict=True)
        # Programs that know no pixel size write 1, or a screen's 72 or 96 dots an inch.
        if density > 0 and (imagej.get("unit") or (unit and density > (96.5 if unit == "inch" else 38)))
    }
    if "spacing" in imagej:
        scales["Z"] = (float(imagej["spacing"]), imagej.get("zunit", unit))
    if "finterval" in imagej:
        scales["T"] = (float(imagej["finterval"]), imagej.get("tunit", "s"))
    return scales


def write_tiff(
    path: Path, data: Any, axes: str, scales: Scales, along: int, channels: Sequence[str]
) -> Iterator[float]:
    """Write uncompressed OME-TIFF, taking a few images at a time from axis `along`."""
    planes = "YXS" if "S" in axes else "YX"
    stored = "".join(letter for letter in axes if letter not in planes) + planes
    order = [axes.index(letter) for letter in stored]
    shape = tuple(data.shape[i] for i in order)
    dtype = np.dtype("u1" if data.dtype == bool else data.dtype).newbyteorder("=")
    nbytes = math.prod(shape) * dtype.itemsize

    metadata: dict[str, Any] = {"axes": stored}
    if channels:  # XML has no way to write control characters
        metadata["Channel"] = {"Name": [re.sub(r"[\x00-\x1f]", " ", name) for name in channels]}
    for letter, (size, text) in scales.items():
        unit = unit_of(text)
        if unit or (letter != "T" and size != 1):  # OME has no word for a time without a unit
            metadata |= {
                _OME_KEYS[letter]: size,
                f"{_OME_KEYS[letter]}Unit": unit.symbol if unit else "pixel",
            }
    offset, _ = tifffile.imwrite(  # type: ignore[misc]
        path,
        shape=shape,
        dtype=dtype,
        ome=dtype.str[1:] not in ("i8", "u8", "f2"),  # OME lacks these types; the metadata is then JSON
        photometric="rgb" if "S" in axes else "minisblack",
        metadata=metadata,
        bigtiff=nbytes + 500 * math.prod(shape[: -len(planes)]) > 2**32 - 2**25,
        returnoffset=True,
    )
    count, position = data.shape[along], stored.index(axes[along])
    step = max(1, BATCH_BYTES * count // nbytes)
    with path.open("r+b") as file:
        for start in range(0, count, step):
            batch = np.asarray(data[(slice(None),) * along + (slice(start, start + step),)]).transpose(order)
            for run, outer in enumerate(np.ndindex(shape[:position])):
                file.seek(offset + (run * count + start) * math.prod(shape[position + 1 :]) * dtype.itemsize)
                file.write(np.ascontiguousarray(batch[outer], dtype).data)
            yield min(1, (start + step) / count)
