"""Time the Align widget against the function call, and how soon a λ or a lazy frame shows.

    python benchmarks/widget.py [--window]

By default the viewer has no window, which leaves out the drawing. With `--window` it is real napari; under
Xvfb that draws on the CPU, and so competes with the alignment.
"""

import argparse
import os
import time

import dask.array as da
import numpy as np

import napari_congeal as nc
from napari_congeal.core.parallel import drain


def best(action, prepare=lambda: None, repeats=3):
    """The shortest wall time in seconds."""
    times = []
    for _ in range(repeats):
        prepare()
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--window", action="store_true")
    window = parser.parse_args().window
    if not window:
        os.environ["QT_QPA_PLATFORM"] = "offscreen"
    import napari
    from magicgui import use_app
    from napari.components import ViewerModel
    from qtpy.QtCore import QEventLoop

    from napari_congeal.plugin.outputs import IMAGES
    from napari_congeal.widgets import AlignWidget

    viewer = napari.Viewer() if window else ViewerModel()
    app, widget = use_app().native, AlignWidget(viewer)
    if window:
        viewer.window.add_dock_widget(widget)

    def finish(start):
        start()
        while widget.task.running:
            app.processEvents(QEventLoop.ProcessEventsFlag.WaitForMoreEvents)
        assert not widget.task.message.value, widget.task.message.value

    def fresh(stack):
        viewer.layers.clear()
        viewer.add_image(stack, name="stack")
        app.processEvents()

    def row(count, size):
        stack = nc.datasets.drifting_micrograph(count, size).data
        call = best(lambda: drain(nc.align(stack, progress=False).compute(*IMAGES)))
        first = best(lambda: finish(widget.run), lambda: fresh(stack))
        again = best(lambda: finish(widget.run))
        lam = best(lambda: finish(lambda: setattr(widget.lam, "value", 2 * widget.result.lam)))
        fresh(da.from_array(stack, chunks=(1, -1, -1)))
        finish(widget.run)
        frame = np.median([best(lambda i=i: viewer.dims.set_point(0, i), repeats=1) for i in range(9)])
        print(
            f"| {count} × {size}² | {call:.2f} s | {first / call:.2f} | {again / call:.2f} | {lam:.2f} s "
            f"| {1000 * frame:.0f} ms |"
        )

    print("| stack | call, six outputs | widget ÷ call | second run ÷ call | new λ | lazy frame |")
    print("|---|---|---|---|---|---|")
    row(30, 256)
    row(100, 512)
    if window:
        viewer.close()


if __name__ == "__main__":
    main()
