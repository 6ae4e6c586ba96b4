import numpy as np
import pytest

from napari_congeal import datasets
from napari_congeal.plugin import align_layer, alignment_of, apply_to_layer
from napari_congeal.plugin.files import get_reader

STACK = datasets.drifting_micrograph(count=6, size=64).data
PLACE = {"scale": (30, 0.5, 0.5), "translate": (0, 4, -9)}
ROWS = np.array([[0, 20.0, 30], [1, 22, 31], [5, 40, 25]])


@pytest.fixture(params=["same", "crop"])
def result(request, viewer):
    return align_layer(viewer, viewer.add_image(STACK, name="x", **PLACE), canvas=request.param)


def world(layer, rows):
    return np.array([layer.data_to_world(row) for row in rows])


def test_an_image_moves_as_the_stack_did(viewer, result):
    moved = apply_to_layer(viewer, result, viewer.add_image(STACK, name="y", colormap="red", **PLACE))
    np.testing.assert_array_equal(moved.data, result.aligned)
    np.testing.assert_allclose(moved.translate, viewer.layers["x aligned"].translate)
    back = apply_to_layer(viewer, viewer.layers["x aligned"], moved, inverse=True)
    assert back.data.shape == STACK.shape and back.colormap.name == "red"
    np.testing.assert_allclose(back.translate, PLACE["translate"])
    assert np.corrcoef(back.data[:, 15:-15, 15:-15].ravel(), STACK[:, 15:-15, 15:-15].ravel())[0, 1] > 0.95


def test_labels_keep_their_ids_and_points_stay_on_them_whatever_their_scale(viewer, result):
    ids, data = [70_001, 5, 2**31 + 1], np.zeros(STACK.shape, "uint32")
    for (t, y, x), each in zip(ROWS.astype(int), ids, strict=True):
        data[t, y - 1 : y + 2, x - 1 : x + 2] = each
    labels = viewer.add_labels(data, **PLACE)
    moved = apply_to_layer(viewer, result, labels)
    assert set(np.unique(moved.data)) == {0, *ids}
    for rows, place in ((ROWS, PLACE), (world(labels, ROWS), {})):
        points = apply_to_layer(viewer, result, viewer.add_points(rows, features={"id": ids}, **place))
        under = np.round([moved.world_to_data(point) for point in world(points, points.data)]).astype(int)
        assert moved.data[tuple(under.T)].tolist() == points.features["id"].tolist() == ids
        back = apply_to_layer(viewer, result, points, inverse=True)
        np.testing.assert_allclose(world(back, back.data), world(labels, ROWS), atol=1e-6)


def test_tracks_keep_their_ids_and_graph(viewer, result):
    tracks = viewer.add_tracks(np.column_stack([[1, 1, 2], ROWS]), graph={2: [1]}, **PLACE)
    moved = apply_to_layer(viewer, result, tracks)
    np.testing.assert_allclose(moved.data[:, 1:], result.transforms.map_points(ROWS), atol=1e-9)
    assert moved.data[:, 0].tolist() == [1, 1, 2] and moved.graph == {2: [1]}


@pytest.mark.parametrize(
    ("transform", "kinds"),
    [("rigid", ["rectangle", "ellipse", "line"]), ("bspline", ["polygon", "polygon", "path"])],
)
def test_shapes_cover_what_their_labels_would(viewer, transform, kinds):
    result = align_layer(viewer, viewer.add_image(STACK), transform)
    box = np.array([[5, 15, 12], [5, 15, 50], [5, 45, 50], [5, 45, 12]])
    shapes = viewer.add_shapes([box, box, box[::2]], shape_type=["rectangle", "ellipse", "line"])
    moved = apply_to_layer(viewer, result, shapes)
    assert moved.shape_type == kinds
    for before, after in list(zip(shapes.to_masks(STACK.shape), moved.to_masks(STACK.shape), strict=True))[
        :2
    ]:
        wanted = result.transforms.apply(before, order=0)
        assert (wanted & after).sum() / (wanted | after).sum() > 0.9


def test_a_dropped_file_carries_the_alignment(viewer, result, tmp_path):
    path = str(tmp_path / "Día 1.CONGEAL")
    result.save(path)
    assert get_reader("other.tif") is None
    ((data, attributes, _),) = get_reader(path)(path)
    layer = viewer.add_image(data, **attributes)
    assert np.median(np.abs(layer.data - result.mean)) < 0.1 * result.mean.std()
    assert tuple(layer.scale) == (0.5, 0.5)
    np.testing.assert_array_equal(apply_to_layer(viewer, layer, viewer.layers["x"]).data, result.aligned)
    again = align_layer(viewer, viewer.add_image(STACK[:3], **PLACE), reference=layer)
    np.testing.assert_allclose(
        again.transforms.matrices, alignment_of(layer).transforms.matrices[:3], atol=0.3
    )


def test_layers_that_do_not_fit_are_refused(viewer):
    result = align_layer(viewer, viewer.add_image(STACK))
    for layer in (viewer.add_image(STACK[:4]), viewer.add_points([[1, 2]]), viewer.add_points([[9, 1, 2]])):
        count = len(viewer.layers)
        with pytest.raises(ValueError):
            apply_to_layer(viewer, result, layer)
        assert len(viewer.layers) == count
    with pytest.raises(ValueError, match="holds no alignment"):
        apply_to_layer(viewer, layer, layer)
