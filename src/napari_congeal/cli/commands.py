"""`align` and `apply`: files in, files out."""

import os
import warnings
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import napari_congeal as nc

from .. import io
from ..core.atomic import atomic
from ..core.progress import follow, staged
from ..io.read import is_zarr
from ..io.table import write_quality
from ..io.write import check_target
from .messages import FAILED, FLAGGED, explain
from .options import chosen_settings
from .report import means_of, report_png


def align(options: Namespace) -> int:
    """Align each input. One that fails does not stop the others."""
    arguments = chosen_settings(options)
    folders = _folders(options.inputs, options.output)
    if options.mask:
        arguments["mask"] = io.read_mask(options.mask)
    if options.reference:
        arguments["reference"] = nc.load(options.reference)
    failed = flagged = False
    with _cluster(options.scheduler):
        for path, folder in zip(options.inputs, folders, strict=True):
            try:
                result = _align_one(path, folder, options, arguments)
            except Exception as error:
                explain(error, options.traceback, path.name)
                failed = True
            else:
                print(f"{path.name}: {result.verdict}\nWritten to {folder}")
                flagged |= bool(result.flagged.any())
    return FAILED if failed else FLAGGED if flagged and options.strict else 0


def _align_one(path: Path, folder: Path, options: Namespace, arguments: dict[str, Any]) -> nc.Alignment:
    source = _read(path, options)
    suffix = ".zarr" if is_zarr(path) else ".ome.tif"
    names = {
        "aligned": f"aligned{suffix}",
        "run": "alignment.congeal",
        "quality": "quality.csv",
        "report": "report.png",
    }
    names |= {name: name + (".csv" if name == "matrices" else suffix) for name in options.also}
    for name in names.values():
        _check_output(folder / name, [*options.inputs, options.mask, options.reference], options.overwrite)
    # All files appear together at the end, so a run that stops leaves the old ones as they were.
    with _made(folder), ExitStack() as drafts, warnings.catch_warnings():
        warnings.simplefilter("ignore", nc.AlignmentWarning)  # the verdict says the same
        check_target(folder / names["aligned"], source.nbytes)
        draft = {key: drafts.enter_context(atomic(folder / name, True)) for key, name in names.items()}
        result = nc.align(source.data, axes=source.axes, calibration=source.calibration, **arguments)
        images = [name for name, file in names.items() if file.endswith(suffix)]
        follow(result.compute(*images))
        # Drawing and writing each keep only one core busy, so they go side by side.
        with ThreadPoolExecutor(1) as aside:
            report = aside.submit(report_png, result, path.name, means_of(result))
            for name in images:
                data = getattr(result, name)
                axes = source.axes if data.ndim == len(source.axes) else source.axes.replace("T", "")
                _write(draft[name], replace(source, data=data, axes=axes))
            result.save(draft["run"])
            write_quality(draft["quality"], result)
            if "matrices" in draft:
                result.transforms.to_csv(draft["matrices"])
            draft["report"].write_bytes(report.result())
    return result


def apply(options: Namespace) -> int:
    """Move one input by a saved alignment."""
    _check_output(options.output, [options.input, options.alignment], options.overwrite)
    result, source = nc.load(options.alignment), _read(options.input, options)
    with _made(options.output.parent), _cluster(options.scheduler):
        check_target(options.output, source.nbytes)
        moved = result.transforms.apply(source.data, options.order, source.axes, inverse=options.inverse)
        # Labels often come without the pixel size of the images that they were drawn on.
        calibration = source.calibration if source.calibration.spacing else result.calibration
        _write(options.output, replace(source, data=moved, calibration=calibration))
    print(f"Written to {options.output}")
    return 0


def _read(path: Path, options: Namespace) -> io.StackFile:
    return io.read_stack(path, options.axes, series=options.series, lazy=True if options.scheduler else None)


def _write(path: Path, stack: io.StackFile) -> None:
    steps = io.write_steps(
        path,
        stack.data,
        stack.axes,
        stack.calibration,
        True,
        sections=stack.sections,
        channels=stack.channels,
    )
    follow(staged(f"Writing {path.name}", steps))


def _folders(inputs: list[Path], output: Path) -> list[Path]:
    """A folder for each input, named by as much of its path as tells it from the others."""
    if len(inputs) == 1:
        return [output]
    paths = [Path(os.path.abspath(path)) for path in inputs]
    root = os.path.commonpath([path.parent for path in paths])
    names = [path.relative_to(root) for path in paths]
    short = [name.with_name(name.stem.removesuffix(".ome")) for name in names]
    if len(set(names)) < len(names):
        raise ValueError("The same input is given twice. Name each once.")
    return [output / name for name in (short if len(set(short)) == len(short) else names)]


def _check_output(path: Path, inputs: list[Path | None], overwrite: bool) -> None:
    target = path.resolve()
    for source in (each.resolve() for each in inputs if each):
        # A file added to a folder of images would become one of them. A subfolder is not read.
        inside = target.is_relative_to(source) if is_zarr(source) else target.parent == source
        if inside or source.is_relative_to(target):
            raise ValueError(f"Writing {path} would change the input {source.name}. Choose another output.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists already. Choose another output, or pass --overwrite.")


@contextmanager
def _made(folder: Path) -> Iterator[None]:
    """Make a folder, and take it away again if nothing comes of it."""
    new = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        with suppress(OSError):
            for each in new:
                each.rmdir()


def _cluster(address: str | None) -> AbstractContextManager[Any]:
    if address is None:
        return nullcontext()
    if find_spec("distributed") is None:
        raise ValueError('--scheduler needs dask.distributed: pip install "dask[distributed]".')
    from distributed import Client

    return Client(address)
