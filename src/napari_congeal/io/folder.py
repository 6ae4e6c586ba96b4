"""A folder of image files as one stack."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np

from . import tiff
from .stored import Pages, Stored

PICTURES = (".png", ".jpg", ".jpeg", ".bmp")


def image_files(folder: Path) -> list[Path]:
    """The images in natural order, t2 before t10, without hidden files such as macOS's ._ copies."""
    from natsort import natsorted, ns  # like imageio below, not needed to read a TIFF, and slow to import

    found = sorted(
        path
        for path in folder.iterdir()
        if path.suffix.lower() in PICTURES + tiff.SUFFIXES
        and not path.name.startswith(".")
        and path.is_file()
    )
    if not found:
        raise ValueError(f"{folder} holds no PNG, JPEG, BMP or TIFF images. Give the folder that has them.")
    return natsorted(found, key=lambda path: path.stem, alg=ns.IGNORECASE)


def open_picture(path: Path) -> Stored:
    """Describe a PNG, JPEG or BMP file from its header."""
    if path.suffix.lower() == ".png":
        # Pillow's account of a PNG is not to be trusted: it cuts 16-bit colour to 8 bits.
        pixels = _read_picture(path)
        shape, dtype = pixels.shape, pixels.dtype
    else:
        import imageio.v3 as iio

        header = iio.improps(path, plugin="pillow", index=0)
        shape, dtype = header.shape, header.dtype
    return Stored(Pages(partial(_read_picture, path), (), shape, dtype), "YXS"[: len(shape)])


def _read_picture(path: Path, number: int = 0) -> np.ndarray:
    if path.suffix.lower() == ".png":
        return imagecodecs.png_decode(path.read_bytes())
    import imageio.v3 as iio

    return iio.imread(path, plugin="pillow", index=0)


def join(paths: list[Path], images: list[Stored]) -> Stored:
    """Stack the files along T. Images of unequal size stay a list."""
    kinds = [
        (image.axes, *(n for a, n in zip(image.axes, image.shape, strict=True) if a in "CS"))
        for image in images
    ]
    for path, image, kind in zip(paths, images, kinds, strict=True):
        if kind != kinds[0] or isinstance(image.data, list):
            raise ValueError(
                f"{path.name} is {image.axes} {image.shape}, but {paths[0].name} is {images[0].axes} "
                f"{images[0].shape}. Keep only one kind of image, grey or colour, in {path.parent}."
            )
    first, arrays = images[0], [image.data for image in images]
    axes = "T" + first.axes
    if len({array.shape for array in arrays}) > 1:
        return replace(first, data=arrays, axes=axes)
    dtype = np.result_type(*{array.dtype for array in arrays})
    return replace(
        first, data=Pages(partial(_read_file, arrays), (len(arrays),), first.shape, dtype), axes=axes
    )


def _read_file(arrays: list[Pages], number: int) -> np.ndarray:
    return arrays[number][...]
