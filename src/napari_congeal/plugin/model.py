"""Fits a shape-intensity model to a layer. Scripts and the widget both come through here."""

from __future__ import annotations

import os
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any

from napari.layers import Layer

from napari_congeal.core.parallel import drain
from napari_congeal.plugin.align import require_alignment
from napari_congeal.plugin.browser import ModelBrowser
from napari_congeal.plugin.layers import origin_of
from napari_congeal.plugin.source import Source

if TYPE_CHECKING:
    from napari.components import ViewerModel

    from napari_congeal import Alignment, ShapeIntensityModel


def model_layer(
    viewer: ViewerModel,
    layer: Layer | Sequence[Layer],
    alignment: Alignment | Layer | None = None,
    *,
    axes: str | None = None,
    **options: Any,
) -> ModelBrowser:
    """Fit a shape-intensity model to a layer, and add "NAME model", which shows the mean specimen.

    Args:
        viewer: A `napari.Viewer`, or a `ViewerModel` with no window.
        layer: A stack, as for `align_layer`. An "aligned" layer stands for its source and its alignment.
        alignment: An earlier alignment of the stack, or one of its layers. By default it is aligned here.
        axes: As for `align_layer`.
        **options: As for `napari_congeal.fit_model`: `variance`, `balance`, `refine` and so on.

    Examples:
        >>> from napari.components import ViewerModel
        >>> from napari_congeal import datasets
        >>> viewer = ViewerModel()
        >>> browser = model_layer(viewer, viewer.add_image(datasets.digits().data[:30], name="threes"))
        >>> browser.show([2, -1], grid=True)
        >>> [layer.name for layer in viewer.layers]
        ['threes', 'threes model', 'threes shape grid']
    """
    return ModelBrowser(viewer, *drain(model_steps(Source.of(layer, axes), alignment, **options)))


def model_steps(
    source: Source, alignment: Alignment | Layer | None = None, **options: Any
) -> Generator[Any, None, tuple[ShapeIntensityModel, Source]]:
    """The work of `model_layer`, as a generator of progress that leaves the viewer alone."""
    from napari_congeal.model.fit import fit_steps

    if isinstance(alignment, Layer):
        alignment = require_alignment(alignment)
    source, own = _as_recorded(source)
    alignment = alignment or own
    if alignment is None:
        options = {"axes": source.layout.axes, "calibration": source.calibration} | options
    return (yield from fit_steps(source.data, alignment, **options)), source


def load_steps(
    path: str | os.PathLike[str], source: Source | None
) -> Generator[float, None, tuple[ShapeIntensityModel, Source | None]]:
    """Read a saved model, and take `source` for its stack if the axes and sizes agree."""
    from napari_congeal import load_model

    yield 0.0
    model, source = load_model(path), source and _as_recorded(source)[0]
    saved = model.alignment.layout
    if source and source.axes == saved.axes and source.layout.shape == saved.shape:
        return model.with_stack(source.data), source
    return model, None


def _as_recorded(source: Source) -> tuple[Source, Alignment | None]:
    """An aligned stack has already lost its shapes, so go back to the one that it was made from."""
    origin = origin_of(source.layers[0])
    return (origin.source, origin.result) if origin and origin.source and origin.result else (source, None)
