"""Aligns layers and shows the outputs. Scripts and the Align widget both come through here."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from napari.layers import Labels, Layer, Shapes

from napari_congeal.core import memory
from napari_congeal.core.align import align_steps, warn_of
from napari_congeal.core.parallel import drain
from napari_congeal.core.progress import follow
from napari_congeal.plugin.layers import KEY, alignment_of, find, origin_of, set_visible
from napari_congeal.plugin.masks import mask_from
from napari_congeal.plugin.outputs import (
    IMAGES,
    NON_RIGID,
    SET_BY_LAM,
    Output,
    layer_name,
    output_steps,
    show_outputs,
)
from napari_congeal.plugin.source import Source

if TYPE_CHECKING:
    from napari.components import ViewerModel

    from napari_congeal import Alignment


def align_layer(
    viewer: ViewerModel,
    layer: Layer | Sequence[Layer],
    transform: str | None = None,
    lam: float | None = None,
    axes: str | None = None,
    mask: Any = None,
    *,
    keep: bool = False,
    progress: Any = None,
    **options: Any,
) -> Alignment:
    """Align a layer, and add "NAME aligned", "templates", "mean", "entropy", "distortion" and "residuals".

    A second call updates those layers, except any that were renamed. A B-spline adds "NAME area change".

    Args:
        viewer: A `napari.Viewer`, or a `ViewerModel` with no window.
        layer: An Image layer, or several: single images make a stack, and stacks are its channels.
        transform: The warp family, as in `napari_congeal.align`. By default rigid.
        lam: λ, or None to have it chosen from the noise.
        axes: A letter for each axis, such as "TCYX". With several layers, the first letter is theirs.
            By default they come from the layer's `axis_labels`, or are TYX.
        mask: A Labels or Shapes layer, or an array, that covers the pixels to align on.
        keep: Keep the layers of the run before, under names that end with its warp family.
        progress: Whether to show a bar, by default only on a terminal; or a function to call instead.
        **options: `reference`, an alignment or one of its layers; `vectors=True`, to draw a B-spline's
            displacement; and any field of `napari_congeal.Settings`.

    Returns:
        The alignment. `alignment_of` also gets it from any of the new layers.

    Examples:
        >>> from napari.components import ViewerModel
        >>> from napari_congeal import datasets
        >>> viewer = ViewerModel()
        >>> layer = viewer.add_image(datasets.drifting_micrograph(count=6, size=64).data, name="cells")
        >>> result = align_layer(viewer, layer)
        >>> viewer.layers["cells aligned"].data.shape
        (6, 64, 64)
    """
    steps = layer_steps(Source.of(layer, axes), transform=transform, lam=lam, mask=mask, **options)
    return warn_of(show_run(viewer, follow(steps, progress), keep=keep))


def layer_steps(
    source: Source, *, mask: Any = None, reference: Any = None, vectors: bool = False, **settings: Any
) -> Generator[Any, None, list[Output]]:
    """The work of `align_layer`, as a generator of progress that leaves the viewer alone."""
    axes = source.layout.axes
    if isinstance(mask, Labels | Shapes):
        mask = mask_from(mask, source)
    if isinstance(reference, Layer):
        reference = require_alignment(reference)
    settings.setdefault("calibration", source.calibration)
    result = yield from align_steps(source.data, axes=axes, mask=mask, reference=reference, **settings)
    # The templates and residuals take several times the input's memory. Short of that, make them as they
    # are viewed: refusing now would lose the alignment.
    stack = result.stack
    if stack and stack.nbytes * (1 + 12 / stack.dtype.itemsize) > memory.available() / 2:
        stack.lazy = True
    extra = NON_RIGID[: 1 + vectors] if result.settings.transform == "bspline" else ()
    return (yield from output_steps(result, source, IMAGES + extra))


def show_run(viewer: ViewerModel, outputs: list[Output], *, keep: bool = False) -> Alignment:
    """Show what `layer_steps` returned, with the aligned stack in view and selected."""
    source, made = outputs[0].source, {(output.role, output.part) for output in outputs}
    for role in IMAGES + NON_RIGID:
        for part in range(len(source.layers) if source.split else 1):
            if (old := find(viewer, layer_name(source, role, part), source)) is None:
                continue
            set_visible(old, role in ("aligned", "displacement") and not keep)
            if keep:
                old.name = f"{old.name} ({require_alignment(old).settings.transform})"
            elif (role, part) not in made:
                viewer.layers.remove(old)
    for layer in source.layers:
        set_visible(layer, False)
    viewer.layers.selection.active = show_outputs(viewer, outputs)[0]
    return outputs[0].result


def set_lam(viewer: ViewerModel, layer: Layer, lam: float | None) -> Alignment:
    """Give the run that `layer` is an output of a new λ, and update its layers without aligning again.

    Args:
        viewer: The viewer that holds the layers.
        layer: Any layer that `align_layer` added.
        lam: λ, or None for the automatic one.

    Returns:
        The alignment with the new λ.
    """
    return show_lam(viewer, drain(lam_steps(layer, lam)))


def lam_steps(layer: Layer, lam: float | None) -> Generator[Any, None, list[Output]]:
    """The work of `set_lam`, as a generator of progress that leaves the viewer alone."""
    result, origin = require_alignment(layer), origin_of(layer)
    if origin is None or origin.source is None:
        raise ValueError(f"The stack behind {layer.name!r} is not open. Align it again to change λ.")
    return (yield from output_steps(result.with_lam(lam), origin.source, SET_BY_LAM))


def show_lam(viewer: ViewerModel, outputs: list[Output]) -> Alignment:
    """Show what `lam_steps` returned, in those layers of the run that are still there under their names."""
    result, by_name = outputs[0].result, {output.name: output for output in outputs}
    for layer in list(viewer.layers):
        origin = origin_of(layer)
        if (
            origin
            and origin.result
            and origin.result.solution is result.solution
            and origin.name == layer.name
        ):
            layer.metadata[KEY] = replace(origin, result=result)
            if origin.wanted in by_name:
                show_outputs(viewer, [by_name[origin.wanted]])
    return result


def require_alignment(layer: Layer) -> Alignment:
    """The alignment behind a layer, or an error that says which layers have one."""
    if (result := alignment_of(layer)) is None:
        raise ValueError(f'{layer.name!r} holds no alignment. Choose an "aligned" layer, or a .congeal file.')
    return result
