"""A first look at a new λ, before a large stack's templates have all been made."""

import copy
import math
from collections.abc import Generator
from dataclasses import replace
from typing import Any

from napari.components import ViewerModel
from napari.layers import Layer

from napari_congeal.core.result import Alignment
from napari_congeal.plugin.align import lam_steps, require_alignment, show_lam
from napari_congeal.plugin.layers import find, origin_of, set_visible
from napari_congeal.plugin.outputs import SET_BY_LAM, Output, output_steps

QUICK = 2**22  # values in a stack whose templates are all made in about a tenth of a second


def is_large(result: Alignment) -> bool:
    """Whether the stack is in memory, and too large for all its templates to be waited for."""
    return result.stack is not None and not result.stack.lazy and math.prod(result.layout.shape) > QUICK


def preview_steps(layer: Layer, lam: float | None) -> Generator[Any, None, list[Output]]:
    """As `lam_steps`, but of a large stack each image is made only when it comes into view."""
    result, origin = require_alignment(layer), origin_of(layer)
    if not (is_large(result) and result.stack and origin and origin.source):
        return (yield from lam_steps(layer, lam))
    stack, result = copy.copy(result.stack), result.with_lam(lam)
    stack.lazy = True
    yield from result.compute("entropy")
    preview = replace(result, stack=stack)
    preview.patterns = result.patterns
    outputs = yield from output_steps(preview, origin.source, SET_BY_LAM)
    return [replace(output, result=result) for output in outputs]


def reveal_lam(viewer: ViewerModel, outputs: list[Output]) -> None:
    """As `show_lam`. If none of its layers is in view, show the templates, or λ would seem idle."""
    show_lam(viewer, outputs)
    found = [(output.role, find(viewer, output.name, output.source)) for output in outputs]
    layers = [(role, layer) for role, layer in found if layer is not None]
    if not any(layer.visible for _, layer in layers):
        for role, layer in layers:
            set_visible(layer, role == "templates")
