import numpy as np
import pandas as pd
import pytest
from qtpy.QtWidgets import QFileDialog

import napari_congeal as nc
from napari_congeal.plugin import ModelBrowser, align_layer, model_layer
from napari_congeal.widgets import ModelWidget

DIGITS = nc.datasets.digits().data[:24]


def names(viewer):
    return [layer.name for layer in viewer.layers if layer.visible]


@pytest.fixture
def widget(viewer, qtbot):
    viewer.add_image(DIGITS, name="d", scale=(1, 2, 2), colormap="magma")
    widget = ModelWidget(viewer)
    qtbot.addWidget(widget.native)
    return widget


@pytest.fixture
def fitted(widget, finish):
    widget.fit_button.native.click()
    assert "of the variance" in finish(widget)
    return widget


def test_browsing_from_a_script(viewer):
    browser = model_layer(viewer, viewer.add_image(DIGITS, name="d", scale=(1, 2, 2), colormap="magma"))
    model, layer = browser.model, viewer.layers["d model"]
    assert (names(viewer), list(layer.scale), layer.colormap.name) == (["d model"], [2, 2], "magma")
    browser.show([2], part="shape", grid=True)
    np.testing.assert_array_equal(layer.data, model.synthesize([2], "shape"))
    np.testing.assert_allclose(
        viewer.layers["d shape grid"].data.sum(1), model.grid_lines([2])[:, 1], atol=1e-4
    )
    browser.montage(3)
    assert names(viewer) == ["d modes"]
    np.testing.assert_array_equal(
        viewer.layers["d modes"].data[28:56, :28], model.synthesize([0, -2], "shape")
    )
    browser.compare(5)
    assert names(viewer) == ["d model", "d shape grid", "d reconstruction"]
    np.testing.assert_array_equal(viewer.layers["d reconstruction"].data[:, :28], DIGITS[5])
    np.testing.assert_array_equal(browser.weights, model.scores[5])
    assert list(browser.play(1, frames=4)) == pytest.approx([2, 0, -2, 0])


def test_an_aligned_layer_stands_for_its_source(viewer):
    result = align_layer(viewer, viewer.add_image(DIGITS, name="d"), "bspline")
    model = model_layer(viewer, viewer.layers["d aligned"]).model
    assert model.alignment.solution is result.solution
    np.testing.assert_array_equal(model.compare(0)[:, :28], DIGITS[0])
    assert names(viewer) == ["d model"]


def test_colour_and_channel_layers(viewer):
    colour = np.stack([DIGITS, 255 - DIGITS, DIGITS // 2], -1)
    browser = model_layer(viewer, viewer.add_image(colour, name="c", rgb=True))
    assert viewer.layers["c model"].rgb
    ModelBrowser(viewer, browser.model).montage()
    assert viewer.layers["saved modes"].rgb
    pair = [viewer.add_image(colour[..., c], name=name) for c, name in enumerate("ab")]
    model_layer(viewer, pair).show([1], grid=True)
    np.testing.assert_allclose(viewer.layers["a model"].data + viewer.layers["b model"].data, 255, atol=0.1)


def test_sliders_and_buttons(fitted, viewer, qtbot):
    model, layer = fitted.browser.model, viewer.layers["d model"]
    assert len(fitted.sliders.sliders) == model.n_modes
    assert f"{model.explained_variance_ratio[1]:.1%}" in fitted.sliders.labels[1].text()
    fitted.sliders.sliders[1].setValue(150)
    np.testing.assert_array_equal(layer.data, model.synthesize([0, 1.5]))
    fitted.part.value, fitted.grid.value = "intensity", True
    np.testing.assert_array_equal(layer.data, model.synthesize([0, 1.5], "intensity"))
    fitted.part.value, fitted.magnify.value = "shape", 2
    np.testing.assert_array_equal(layer.data, model.synthesize([0, 3], "shape"))
    np.testing.assert_allclose(
        viewer.layers["d shape grid"].data[:, 0], model.grid_lines([0, 3])[:, 0], atol=1e-4
    )
    fitted.magnify.value = 1
    fitted.play_button.native.click()
    qtbot.waitUntil(lambda: 0 < fitted.sliders.sliders[1].value() != 150)
    fitted.random_button.native.click()
    assert fitted.browser.weights.all() and fitted.play_button.text == "Play 2"
    fitted.montage_button.native.click()
    assert names(viewer) == ["d modes"]
    fitted.reset_button.native.click()
    np.testing.assert_array_equal(layer.data, model.synthesize())


def test_a_click_on_the_scores_shows_that_image(fitted, viewer):
    scores = fitted.browser.model.scores[7]
    fitted.plots.up.value = 3
    fitted.plots.scatter.clicked.emit(scores[0] + 1e-3, scores[2])
    np.testing.assert_array_equal(viewer.layers["d reconstruction"].data[:, :28], DIGITS[7])
    assert fitted.sliders.sliders[0].value() == round(100 * scores[0])


def test_a_second_fit_keeps_the_alignment_and_adds_no_layers(fitted, viewer, finish):
    first, fitted.variance.value = fitted.browser.model, 60
    fitted.fit()
    finish(fitted)
    assert fitted.browser.model.alignment.solution is first.alignment.solution
    assert fitted.browser.model.n_modes < first.n_modes and len(viewer.layers) == 2


def test_an_earlier_alignment_is_offered(widget, viewer, finish):
    result = align_layer(viewer, viewer.layers["d"], "affine")
    assert widget.alignment.value is viewer.layers["d aligned"]
    widget.refine.value = False
    widget.fit()
    finish(widget)
    assert widget.browser.model.alignment.solution is result.solution


def test_export_save_and_open(fitted, viewer, finish, tmp_path, monkeypatch):
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / "out"), ""))
    fitted.export_button.native.click()
    fitted.save_button.native.click()
    scores = fitted.browser.model.scores
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv").filter(like="mode_"), scores)
    for expected in ("d reconstruction", "out model"):
        fitted.load(tmp_path / "out.congeal")
        finish(fitted)
        fitted.compare(2)
        assert expected in viewer.layers
        np.testing.assert_array_equal(fitted.browser.weights, scores[2])
        viewer.layers.clear()


def test_cancel_and_errors_leave_the_viewer_alone(widget, viewer, finish):
    widget.fit()
    widget.task.cancel_button.native.click()
    assert finish(widget) == "Cancelled."
    viewer.layers["d"].data = DIGITS[:2]
    widget.fit()
    assert "at least 3" in finish(widget)
    assert names(viewer) == ["d"] and widget.browser is None
