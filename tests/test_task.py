import gc
import threading

import numba
import pytest
from numba.extending import overload
from qtpy.QtWidgets import QWidget

from napari_congeal.widgets.panel import Panel


@pytest.fixture
def panel(qtbot, viewer):
    panel = Panel(viewer)
    panel.lay_out(panel.task)
    yield panel
    panel.close()


def counting(value):
    yield "counting", 0.5
    yield 1.0
    return value, threading.current_thread()


def test_work_is_off_the_gui_thread_and_the_result_is_on_it(panel, finish):
    seen = []
    panel.task.start(counting(7), lambda result: seen.extend([*result, threading.current_thread()]))
    assert finish(panel) == ""
    value, worked, delivered = seen
    assert value == 7 and worked is not threading.main_thread() and delivered is threading.main_thread()


@pytest.mark.parametrize("kind", [ValueError, RuntimeError])
def test_an_error_becomes_a_message_and_the_next_job_runs(panel, finish, kind):
    def failing():
        yield 0.0
        raise kind("<b>Do this</b>")

    seen = []
    panel.task.start(failing(), seen.append)
    assert "<b>Do this</b>" in finish(panel)
    panel.task.start(counting(1), seen.append)
    assert finish(panel) == "" and len(seen) == 1


@pytest.mark.parametrize("how", ["cancel", "close", "undock"])
def test_stopping_frees_the_widget_in_mid_step_and_closes_the_job(panel, qtbot, how):
    started, release, closed, seen = threading.Event(), threading.Event(), threading.Event(), []

    def stuck():
        try:
            started.set()
            release.wait(30)
            yield 0.5
        finally:
            closed.set()

    dock = QWidget()
    panel.native.setParent(dock)
    panel.task.start(stuck(), seen.append)
    assert started.wait(30)
    {"cancel": panel.task.cancel, "close": panel.close, "undock": lambda: panel.native.setParent(None)}[how]()
    assert not panel.task.running
    release.set()
    assert closed.wait(30)
    qtbot.wait(20)
    assert not seen
    panel.native.setParent(None)


def test_a_dropped_widget_is_collected_without_harm(qtbot, viewer):
    for _ in range(10):
        Panel(viewer)
    gc.collect()
    qtbot.wait(10)
    assert viewer.add_points() in viewer.layers


def test_layer_boxes_follow_the_layer_list(panel, viewer):
    box = panel.layer_box(lambda layer: layer.ndim == 3)
    points = viewer.add_points(ndim=3)
    viewer.add_points(ndim=2)
    points.name = "spots"
    assert box.choices == (points,) and box.current_choice == "spots"
    viewer.layers.remove(points)
    assert box.value is None


def test_the_bar_says_when_a_kernel_is_being_compiled(panel, qtbot, finish):
    release, compiled, leave = threading.Event(), threading.Event(), threading.Event()

    def slow():
        pass

    @overload(slow)
    def _():
        release.wait(30)
        return lambda: None

    def job():
        yield "Adding", 0.5
        numba.njit(lambda: slow())()
        compiled.set()
        leave.wait(30)

    panel.task.start(job(), lambda _: None)
    qtbot.waitUntil(lambda: panel.task.bar.native.text().startswith("Compiling"), timeout=30_000)
    release.set()
    assert compiled.wait(60)
    qtbot.waitUntil(lambda: panel.task.bar.native.text() == "Adding 50%")
    leave.set()
    assert finish(panel) == ""
