import numpy as np
import pytest
from matplotlib.backend_bases import MouseEvent

import napari_congeal as nc
from napari_congeal.plugin import align_layer, explore, set_lam
from napari_congeal.widgets import ExploreWidget
from napari_congeal.widgets.explore import VIEWS


@pytest.fixture
def settle(qtbot):
    return lambda widget: qtbot.waitUntil(lambda: not widget.busy, timeout=120_000)


@pytest.fixture
def widget(viewer, settle, qtbot):
    widget = ExploreWidget(viewer)
    qtbot.addWidget(widget.native)
    assert "first" in widget.hint.value
    align_layer(viewer, viewer.add_image(nc.datasets.drifting_micrograph(count=8, size=64).data, name="s"))
    settle(widget)
    return widget


def drag(widget, start, end=None):
    canvas = widget.canvas
    places = canvas.figure.axes[0].transData.transform([start, start if end is None else end])
    for name, place in zip(("button_press_event", "button_release_event"), places, strict=True):
        canvas.callbacks.process(name, MouseEvent(name, canvas, *place, button=1))


def test_a_click_on_the_curve_sets_lambda_and_the_layers(viewer, widget, settle):
    curve = widget.data
    drag(widget, curve.points[12])
    settle(widget)
    assert widget.result.lam == widget.data.lam == pytest.approx(curve.lams[12], rel=0.1)
    assert viewer.layers["s templates"].visible
    np.testing.assert_array_equal(viewer.layers["s templates"].data, widget.result.templates)


def test_the_last_of_many_quick_changes_holds(widget, settle):
    for lam in (0.1, 0.01, 0.02):
        widget.lam.value = lam
    settle(widget)
    assert widget.result.lam == widget.data.lam == 0.02


def test_a_large_stack_is_shown_before_it_is_all_made(viewer, widget, settle, monkeypatch):
    monkeypatch.setattr(explore, "QUICK", 0)
    layer, shown = viewer.layers["s templates"], []
    layer.events.data.connect(lambda: shown.append(layer.data))
    widget.lam.value = 0.05
    settle(widget)
    assert [isinstance(data, np.ndarray) for data in shown] == [False, True]
    np.testing.assert_array_equal(*shown)


def test_every_view_shows_and_saves(viewer, widget, settle, tmp_path):
    for number, name in enumerate(VIEWS):
        widget.view.value = name
        settle(widget)
        assert widget.task.message.value == "" and widget.canvas.figure.axes[0].has_data()
        widget.save(tmp_path / f"{number}.svg")
    assert len(list(tmp_path.iterdir())) == len(VIEWS)
    widget.save(tmp_path / "0.svg")
    assert "exists already" in widget.task.message.value


def test_the_user_picks_the_scan_line(widget, settle):
    widget.view.value = "Scan line"
    settle(widget)
    drag(widget, (10, 20), (40, 50))
    settle(widget)
    np.testing.assert_allclose(widget.data.ends, [[20, 10], [50, 40]], atol=1)
    drag(widget, (30, 12))
    settle(widget)
    np.testing.assert_allclose(widget.data.ends, [[12, 0], [12, 63]], atol=1)


def test_it_follows_scripts_and_survives_losing_its_layers(viewer, widget, settle):
    set_lam(viewer, viewer.layers["s aligned"], 0.03)
    settle(widget)
    assert widget.lam.value == widget.data.lam == 0.03
    widget.lam.value = 0.01
    viewer.layers.clear()
    settle(widget)
    assert widget.data is None and not viewer.layers
