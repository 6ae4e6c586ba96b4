import numpy as np
import pandas as pd
import pytest

import napari_congeal as nc
from napari_congeal import datasets, io
from napari_congeal.plugin import align_layer, samples, set_lam
from napari_congeal.widgets import AlignWidget, ApplyWidget

STACK = datasets.drifting_micrograph(count=8, size=64).data


@pytest.fixture
def widget(qtbot, viewer):
    widget = AlignWidget(viewer)
    viewer.add_image(STACK, name="x", scale=(30, 0.5, 0.5), units=("s", "um", "um"))
    yield widget
    widget.close()


def test_run_gives_what_the_function_gives(widget, viewer, finish):
    widget.transform.value = "translation"
    widget.settings["pin"].value = " 2"
    widget.run_button.native.click()
    assert finish(widget) == "" and len(viewer.layers) == 7
    np.testing.assert_array_equal(
        viewer.layers["x aligned"].data, nc.align(STACK, "translation", pin=2).aligned
    )
    assert widget.verdict.line.value == widget.result.verdict and widget.stack.box.current_choice == "x"
    widget.run()
    assert finish(widget) == "" and len(viewer.layers) == 7


def test_every_control_has_a_tooltip(widget):
    others = [
        widget.stack.box,
        widget.stack.axes,
        widget.mask,
        widget.reference,
        widget.keep,
        widget.run_button,
    ]
    assert all(control.tooltip for control in [*widget.settings.values(), *others])


def test_a_sample_presets_its_family(widget, viewer):
    ((data, attributes, _),) = samples.digits()
    viewer.add_image(data, **attributes)
    viewer.add_shapes()
    assert widget.mask.value is None  # a mask is never taken unasked
    assert widget.transform.value == "affine" and widget.stack.meaning.value.startswith("200 images")


def test_lam_updates_the_layers_and_the_last_move_wins(widget, viewer, finish):
    widget.run()
    finish(widget)
    first = widget.result
    for position in (-60, -40, -20):
        widget.lam.slider.value = position
    assert finish(widget) == "" and not widget.lam.auto.value
    assert widget.result.lam == pytest.approx(0.1) and widget.result.solution is first.solution
    np.testing.assert_array_equal(viewer.layers["x entropy"].data, first.with_lam(widget.result.lam).entropy)
    assert viewer.layers["x templates"].visible
    widget.lam.auto.value = True
    finish(widget)
    assert widget.result.lam == first.lam
    set_lam(viewer, viewer.layers["x mean"], 0.02)
    assert widget.lam.value == 0.02 and not widget.task.running


def test_cancel_leaves_the_viewer_as_it_was(widget, viewer, qtbot):
    widget.run()
    widget.task.cancel_button.native.click()
    assert not widget.task.running
    widget.task._thread.submit(int).result()
    qtbot.wait(20)
    assert [(layer.name, layer.visible) for layer in viewer.layers] == [("x", True)]


def test_deleting_the_layer_in_mid_run_does_no_harm(widget, viewer, finish):
    widget.run()
    viewer.layers.remove("x")
    assert finish(widget) == "" and viewer.layers["x aligned"].data.shape == STACK.shape
    viewer.layers.clear()
    widget.run()
    assert "Open a stack" in finish(widget) and widget.result is None


def test_errors_say_what_to_do_and_the_widget_works_afterwards(widget, viewer, finish):
    for control, text, message in [
        (widget.stack.axes, "TCYX", "names 4 axes"),
        (widget.settings["pin"], "first", "takes a whole number"),
        (widget.settings["sigma"], "-0,5", "above 0, not -0.5"),
    ]:
        before, control.value = control.value, text
        widget.run()
        assert message in finish(widget) and len(viewer.layers) == 1
        control.value = before
    widget.run()
    assert finish(widget) == "" and len(viewer.layers) == 7


def test_selected_layers_become_one_stack_and_typed_axes_are_remembered(widget, viewer, finish):
    first = viewer.layers["x"]
    widget.stack.axes.value = "TXY"
    second = viewer.add_image(STACK // 2, name="y", scale=first.scale, units=first.units)
    assert widget.stack.axes.value == "TYX"
    viewer.layers.selection = {first, second}
    assert (widget.stack.box.current_choice, widget.stack.axes.value) == ("2 selected layers", "CTYX")
    widget.run()
    assert finish(widget) == "" and len(viewer.layers) == 14 and widget.result.axes == "CTYX"
    viewer.layers.selection.active = first
    assert widget.stack.axes.value == "TXY"


@pytest.mark.filterwarnings("ignore::napari_congeal.AlignmentWarning")
def test_a_blank_image_is_marked_and_a_click_goes_to_it(widget, viewer, finish):
    viewer.layers["x"].data = np.where(np.arange(8)[:, None, None] == 6, 0, STACK)
    widget.run()
    finish(widget)
    assert widget.verdict.flags[0].getData()[0].tolist() == [6]
    widget.verdict.match.clicked.emit(5.8, 0.0)
    assert viewer.dims.point[0] == 6 * 30
    assert widget.verdict.detail.value == f"Image 6: flagged, {widget.result.quality.reason[6]}"


def test_open_and_save_keep_the_calibration_and_spare_the_input(widget, viewer, finish, tmp_path):
    path = tmp_path / "raw.ome.tif"
    io.write_stack(path, STACK, "TYX", nc.Calibration({"Y": 0.2, "X": 0.2}, {"Y": "µm", "X": "µm"}))
    viewer.layers.clear()
    widget.open(path)
    assert finish(widget) == "" and widget.stack.box.current_choice == "raw"
    widget.run()
    finish(widget)
    for what in widget.saved.choices:
        widget.save(tmp_path / what, what)
        assert finish(widget).startswith(f"Saved {what}.")
    saved = io.read_stack(tmp_path / "aligned.ome.tif")
    np.testing.assert_array_equal(saved.data, widget.result.aligned)
    assert (saved.calibration.spacing["X"], saved.calibration.units["X"]) == (0.2, "micrometer")
    assert len(pd.read_csv(tmp_path / "quality.csv")) == len(pd.read_csv(tmp_path / "matrices.csv")) == 8
    loaded = nc.load(tmp_path / "alignment.congeal")
    np.testing.assert_array_equal(loaded.transforms.matrices, widget.result.transforms.matrices)
    widget.save(tmp_path / "aligned")
    assert "exists already" in finish(widget)
    widget.save(path, overwrite=True)
    assert "is the stack that was aligned" in finish(widget)


def test_the_apply_widget_moves_the_selected_layer_both_ways(qtbot, viewer, finish):
    widget = ApplyWidget(viewer)
    widget.run()
    assert "Align a stack first" in finish(widget)
    result = align_layer(viewer, viewer.add_image(STACK))
    rows = np.array([[0, 20.0, 30], [7, 25, 22]])
    viewer.add_points(rows, name="p")
    for inverse, name in ((False, "p aligned"), (True, "p unaligned")):
        widget.inverse.value = inverse
        widget.run()
        assert name in finish(widget)
        np.testing.assert_allclose(
            viewer.layers[name].data, result.transforms.map_points(rows, inverse=inverse)
        )


def test_in_a_real_viewer_from_the_menu(real_viewer, finish, tmp_path):
    real_viewer.open_sample("napari-congeal", "faces")
    dock, widget = real_viewer.window.add_plugin_dock_widget("napari-congeal", "Align stack")
    widget.run()
    assert finish(widget) == "" and real_viewer.layers.selection.active.name == "faces aligned"
    assert real_viewer.screenshot(flash=False)[..., :3].std() > 10
    widget.result.save(tmp_path / "run.congeal")
    (dropped,) = real_viewer.open(str(tmp_path / "run.congeal"), plugin=None)  # as a drop does
    assert dropped in widget.reference.choices and widget.stack.box.current_choice == "faces"
    widget.run()
    real_viewer.window.remove_dock_widget(dock)
    assert not widget.task.running


def test_widgets_opened_after_a_run_start_on_its_stack(qtbot, viewer):
    layer = viewer.add_image(STACK, name="x")
    align_layer(viewer, layer)
    assert ApplyWidget(viewer).layer.value is layer
    viewer.add_image(STACK, name="other")
    viewer.layers.selection.active = viewer.layers["x aligned"]
    assert AlignWidget(viewer).stack.layers == (layer,)


def test_a_second_widget_becomes_a_tab(qtbot, real_viewer):
    first, second = (
        real_viewer.window.add_dock_widget(each(real_viewer)) for each in (AlignWidget, ApplyWidget)
    )
    qtbot.waitUntil(lambda: first.parentWidget().tabifiedDockWidgets(first) == [second])


def test_a_dock_opens_wide_enough_for_its_title(qtbot, real_viewer):
    real_viewer.window.resize(1366, 768)
    real_viewer.show()
    dock = real_viewer.window.add_dock_widget(ApplyWidget(real_viewer), name="A long title " * 4)
    label = dock.titleBarWidget().title
    text = label.fontMetrics().horizontalAdvance(label.text())
    qtbot.waitUntil(lambda: dock.width() > label.width() >= text)


def test_the_window_follows_a_run_and_a_map_gets_its_colour_bar_when_shown(real_viewer):
    layers, window = real_viewer.layers, real_viewer.window._qt_viewer
    other = real_viewer.add_points(ndim=3)
    layer = real_viewer.add_image(STACK, name="x")
    layers.selection.add(other)
    align_layer(real_viewer, layer)
    assert [index.data() for index in window.layers.selectedIndexes()] == ["x aligned"]
    assert window.controls.currentWidget().layer is layers["x aligned"]
    layers["x entropy"].visible = True
    with_bar = real_viewer.screenshot(flash=False)
    layers["x entropy"].colorbar.visible = False
    assert (real_viewer.screenshot(flash=False) != with_bar).mean() > 0.002


def test_saved_channels_are_named_as_in_the_file_or_after_their_layers(widget, viewer, finish, tmp_path):
    io.write_stack(tmp_path / "in.tif", np.stack([STACK] * 2, 1), "TCYX", channels=["DAPI", "GFP"])
    first, second = viewer.layers[0], viewer.add_image(STACK, name="y")
    widget.open(tmp_path / "in.tif")
    finish(widget)
    for names in (("DAPI", "GFP"), ("x", "y")):
        widget.run()
        finish(widget)
        widget.save(tmp_path / "out.tif", overwrite=True)
        finish(widget)
        assert io.read_stack(tmp_path / "out.tif").channels == names
        viewer.layers.selection = {first, second}
