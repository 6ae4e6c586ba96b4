"""`demo`: align a sample whose motion is known, and show the result."""

import subprocess
import sys
from argparse import Namespace
from itertools import count
from pathlib import Path

import napari_congeal as nc

from .. import datasets
from ..core.atomic import atomic
from .messages import say
from .report import report_png

_PROBE = """
from qtpy.QtGui import QGuiApplication, QOpenGLContext
app = QGuiApplication([])
raise SystemExit(app.platformName() in ("offscreen", "minimal") or not QOpenGLContext().create())
"""


def demo(options: Namespace) -> int:
    sample = datasets.drifting_micrograph()
    print(f"Aligning {len(sample.data)} images with {sample.name}. The first run also compiles.", flush=True)
    if options.output is None and _can_open_window():
        _show(sample)
        return 0
    if options.output is None:
        say('napari cannot open here: it needs a display with OpenGL, and Qt (the "qt" extra).')
    names = (Path(f"napari-congeal-demo{f'-{n}' if n > 1 else ''}.png") for n in count(1))
    path = options.output or next(name for name in names if options.overwrite or not name.exists())
    with atomic(path, options.overwrite) as draft:
        result = nc.align(sample.data, sample.transform)
        _print_errors(sample, result)
        draft.write_bytes(report_png(result, sample.name))
    print(f"Picture written to {path.absolute()}")
    return 0


def _can_open_window() -> bool:
    # In another process, because Qt aborts one that has no usable display.
    return subprocess.run([sys.executable, "-c", _PROBE], capture_output=True).returncode == 0


def _show(sample: datasets.Sample) -> None:
    import napari

    from ..plugin import align_layer
    from ..plugin.samples import as_layers

    viewer = napari.Viewer(show=False)  # shown when it has something to show, and can respond
    data, details, _ = as_layers(sample)[0]
    layer = viewer.add_image(data, **details)
    viewer.window.add_plugin_dock_widget("napari-congeal", "Align stack")
    _print_errors(sample, align_layer(viewer, layer, sample.transform))
    viewer.show()
    viewer.reset_view()
    napari.run()


def _print_errors(sample: datasets.Sample, result: nc.Alignment) -> None:
    print(f"Error before: {sample.error():.3f} px")
    print(f"Error after:  {sample.error(result.transforms.matrices):.3f} px")
    print(result.verdict, flush=True)
