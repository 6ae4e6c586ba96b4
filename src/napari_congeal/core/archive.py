"""The container of a .congeal file: a zip of one JSON header and some .npy arrays, with no pickle."""

import io
import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from .atomic import atomic

FORMAT, VERSION = "napari-congeal alignment", 1
HEADER = "header.json"


def write_archive(
    path: str | os.PathLike[str],
    header: dict[str, Any],
    arrays: dict[str, np.ndarray],
    overwrite: bool | None,
) -> None:
    """Write the file whole or not at all. If `overwrite` is None, only a .congeal file may be replaced."""
    overwrite = Path(path).suffix.lower() == ".congeal" if overwrite is None else overwrite
    header = {"format": FORMAT, "version": VERSION, **header, "arrays": list(arrays)}
    with atomic(path, overwrite) as draft, zipfile.ZipFile(draft, "w") as archive:
        # ZipInfo has a fixed date, so the same alignment always gives the same bytes.
        archive.writestr(zipfile.ZipInfo(HEADER), json.dumps(header, indent=1, default=lambda x: x.tolist()))
        for name, array in arrays.items():
            array, entry = np.asarray(array), zipfile.ZipInfo(f"{name}.npy")
            if array.dtype.kind != "f":  # masks and text shrink a lot; floats would only cost time
                entry.compress_type = zipfile.ZIP_DEFLATED
            with archive.open(entry, "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype.kind in "OT" else array, allow_pickle=False)


def read_archive(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and the arrays. Every member is checked against its checksum."""
    with open(path, "rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            header = json.loads(archive.read(HEADER))
            if header["format"] != FORMAT:
                raise ValueError(f"it holds a {header['format']}")
            if header["version"] <= VERSION:
                members = ((name, io.BytesIO(archive.read(f"{name}.npy"))) for name in header["arrays"])
                return header, {name: np.load(member, allow_pickle=False) for name, member in members}
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, *MALFORMED) as error:
            raise damaged(path, error) from error
    raise ValueError(
        f"{Path(path).name} has format version {header['version']}, and this napari-congeal reads up to "
        f"version {VERSION}. Update it: pip install --upgrade napari-congeal."
    )


MALFORMED = (LookupError, TypeError, ValueError, AttributeError)


def damaged(path: str | os.PathLike[str], error: Exception) -> ValueError:
    return ValueError(
        f"{Path(path).name} is damaged, or is not a saved alignment ({error}). Copy or save the file again."
    )
