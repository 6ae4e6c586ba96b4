import os
import sys

import pytest

if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
    os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
# The least forgiving threading layer: it aborts if two threads ever enter a parallel kernel.
os.environ.setdefault("NUMBA_THREADING_LAYER", "workqueue")


@pytest.fixture
def viewer():
    """A viewer with no window, which needs neither Qt nor a display."""
    from napari.components import ViewerModel

    return ViewerModel()


@pytest.fixture
def real_viewer(request):
    """A viewer with a window and OpenGL. Without a display, run the tests under xvfb-run to include it."""
    if os.environ.get("QT_QPA_PLATFORM") == "offscreen":
        pytest.skip("needs a display")
    request.getfixturevalue("qtbot")
    import napari

    viewer = napari.Viewer()
    yield viewer
    viewer.close()


@pytest.fixture
def finish(qtbot):
    """finish(widget) waits for the widget's job, which may have to compile, and returns its message."""

    def wait(widget):
        qtbot.waitUntil(lambda: not widget.task.running, timeout=300_000)
        return widget.task.message.value

    return wait
