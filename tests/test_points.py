import numpy as np
import pytest

import napari_congeal as nc
from napari_congeal.plugin import align_points_layer


def beads(seed, sets=8, ndim=2, shift=20, angle=0.0, window=np.inf):
    """Noisy, incomplete, shuffled views of the same beads, and the matrices that made them."""
    rng = np.random.default_rng(seed)
    base = rng.uniform(-100, 100, (120, ndim))
    views, matrices = [], np.tile(np.eye(ndim + 1), (sets, 1, 1))
    for matrix in matrices:
        turn = rng.uniform(-angle, angle)
        matrix[:2, :2] = [[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]]
        matrix[:-1, -1] = rng.uniform(-shift, shift, ndim)
        moved = base @ matrix[:-1, :-1].T + matrix[:-1, -1] + rng.normal(0, 0.3, base.shape)
        views.append(rng.permutation(moved[(abs(moved) < window).all(1)])[5:])
    return base, views, matrices


@pytest.mark.parametrize(
    ("transform", "options"),
    [
        ("translation", {}),
        ("translation", {"sets": 2}),
        ("translation", {"window": 70, "shift": 25}),
        ("rigid", {"angle": 0.3}),
        ("rigid", {"angle": 0.2, "ndim": 3}),
    ],
)
def test_known_motion_is_recovered(transform, options):
    base, views, matrices = beads(0, **options)
    result = nc.align_points(views, transform)
    landed = result.matrices @ matrices @ np.c_[base, np.ones(len(base))].T
    assert np.sqrt(landed.var(0).sum(0).mean()) < 0.12
    np.testing.assert_allclose(np.linalg.det(result.matrices), 1)


def test_rows_keep_their_order_and_empty_sets_stay_still():
    _, views, _ = beads(1, sets=4)
    rows = np.concatenate([np.insert(view, 0, 2 * i, 1) for i, view in enumerate(views)])
    rows = np.random.default_rng(0).permutation(rows)
    result = nc.align_points(original := rows.copy())
    np.testing.assert_array_equal(original, rows)
    np.testing.assert_allclose(
        result.aligned[:, 1:], rows[:, 1:] + result.matrices[rows[:, 0].astype(int), :2, 2]
    )
    np.testing.assert_array_equal(result.matrices[1], np.eye(3))
    np.testing.assert_allclose(result.matrices[:, :2, 2].sum(0), 0, atol=1e-9)


def test_templates_lie_closer_to_the_true_points():
    base, views, _ = beads(2, shift=0)
    result = nc.align_points(views)
    aligned, templates = (
        np.linalg.norm(rows[:, None, 1:] - base, axis=2).min(1).mean()
        for rows in (result.aligned, result.templates)
    )
    assert templates < 0.85 * aligned


def test_single_points_meet():
    result = nc.align_points([[0, 1, 1], [1, 5, 3], [2, 3, 8]], "rigid")
    np.testing.assert_allclose(result.aligned[:, 1:], [[3, 4]] * 3, atol=0.01)


@pytest.mark.parametrize(
    ("points", "options", "message"),
    [
        ([], {}, "not sets of points"),
        ([[0, 1], [1, 2]], {}, "not sets of 2-D or 3-D"),
        ([np.ones((3, 2)), np.ones((3, 3))], {}, "not sets of points"),
        ([[0, 1, 1], [0, 2, 2]], {}, "one set"),
        ([[0.5, 1, 1], [1, 2, 2]], {}, "first column"),
        ([[0, np.nan, 1], [1, 2, 2]], {}, "NaN"),
        ([[0, 1, 1], [1, 2, 2]], {"transform": "affine"}, "shrink"),
        ([[0, 1, 1], [1, 2, 2]], {"lam": -1}, "0 or more"),
    ],
)
def test_bad_input_is_explained(points, options, message):
    with pytest.raises(ValueError, match=message):
        nc.align_points(points, **options)


def test_a_layer_keeps_its_features_and_turns_rigidly_in_the_world(viewer):
    _, views, _ = beads(3, sets=3, angle=0.2)
    rows = np.concatenate([np.insert(view, 0, i, 1) for i, view in enumerate(views)])
    layer = viewer.add_points(
        rows / (1, 2, 1), name="b", scale=(1, 1, 0.5), features={"id": range(len(rows))}
    )
    for _ in range(2):
        align_points_layer(viewer, layer, "rigid")
    assert [each.name for each in viewer.layers] == ["b", "b aligned"]
    shown = viewer.layers["b aligned"]
    np.testing.assert_allclose(shown.data * (1, 2, 1), nc.align_points(rows, "rigid").aligned)
    assert shown.features.equals(layer.features) and (shown.scale == layer.scale).all()


def test_the_widget_aligns_and_explains(viewer, finish):
    from napari_congeal.widgets import PointsWidget

    widget = PointsWidget(viewer)
    widget.run()
    assert "Choose a Points layer" in finish(widget)
    viewer.add_points([[0, 2, 2], [0, 9, 4], [1, 4, 2], [1, 11, 4]], name="b")
    widget.run()
    assert "Aligned 2 sets" in finish(widget)
    np.testing.assert_allclose(viewer.layers["b aligned"].data[:, 1], [3, 10, 3, 10], atol=0.01)
