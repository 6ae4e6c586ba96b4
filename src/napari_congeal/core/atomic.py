"""Files and folders that appear whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def atomic(path: str | os.PathLike[str], overwrite: bool = False) -> Iterator[Path]:
    """Give a draft path to write a file or a folder to, and move it to `path` if all goes well."""
    path = Path(path)
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists already. Choose another name, or ask to overwrite it.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path.name}: there is no folder {path.parent}.")
    # Beside the target, so that the move is a rename within one file system.
    with TemporaryDirectory(prefix=".congeal-", dir=path.parent, ignore_cleanup_errors=True) as scratch:
        draft = Path(scratch, path.name)
        try:
            yield draft
        except OSError as error:
            if (
                error.errno and Path(error.filename or draft).absolute() == draft.absolute()
            ):  # a full disk, say
                error.filename = str(path)
            raise
        if draft.is_dir() and path.is_dir():  # a rename cannot replace a folder that has content
            path.rename(Path(scratch, f"old-{path.name}"))
        draft.replace(path)
