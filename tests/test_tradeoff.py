import numpy as np
import pytest

import napari_congeal as nc
from napari_congeal.core.parallel import drain
from napari_congeal.core.tradeoff import Tradeoff, rate_and_distortion


@pytest.fixture(scope="module")
def result():
    return nc.align(nc.datasets.drifting_micrograph(count=10, size=64).data)


def test_the_curve_falls_and_a_point_on_it_gives_its_lambda(result):
    curve = drain(Tradeoff(result).curve())
    assert (np.diff(curve.points, axis=0) * (-1, 1) > 0).all()
    assert curve.point[0] == pytest.approx(result.entropy[result.valid.any(0)].mean(), abs=1e-3)
    assert curve.slope == pytest.approx(-result.lam, rel=0.2)
    assert curve.lam_near(*curve.points[5]) == pytest.approx(curve.lams[5], rel=0.02)
    assert np.isnan(drain(Tradeoff(result.with_lam(0)).curve()).slope)


def test_the_path_descends_through_both_stages(result, tmp_path):
    stages, points, lam = drain(Tradeoff(result).path())
    assert list(dict.fromkeys(stages)) == ["start", "search", "gauss-newton"]
    costs = points @ (lam, 1)
    assert costs[0] > costs[1] > costs[-1]
    result.save(tmp_path / "run.congeal")
    loaded = drain(Tradeoff(nc.load(tmp_path / "run.congeal", result.stack.data)).path())
    np.testing.assert_allclose(loaded.points, points[[0, -1]], rtol=0.1)


def test_the_scan_is_the_parzen_density_of_the_templates(result):
    scan, templates = drain(Tradeoff(result).scan((20, 30), (40, 30))), result.patterns
    values = templates.block(result.stack.block(0, 10))[:, 0, 0, 20:41, 30]
    kernels = np.exp(-0.5 * ((scan.values[:, None, None] - values) / templates.sigma) ** 2)
    np.testing.assert_allclose(
        scan.after, np.nanmean(kernels, 1) / templates.sigma / np.sqrt(2 * np.pi), atol=0.02
    )
    assert scan.before.max(0).mean() < scan.after.max(0).mean()


def test_alignment_lowers_the_entropy(result):
    before, after = drain(Tradeoff(result).entropy())
    assert np.nanmean(after) < np.nanmean(before) - 0.1


def test_the_sheet_runs_from_the_images_to_their_mean(result):
    sheet, solution = drain(Tradeoff(result).sheet(4)), result.solution
    images = (result.stack.data[sheet.images] - solution.low[0]) / solution.span[0]
    errors = np.nanmean((sheet.own - images[:, None]) ** 2, (0, 2, 3))
    assert errors[0] < errors[3] < errors[-1]
    spread = sheet.aligned[..., 24:40, 24:40].std(0).mean((1, 2))
    assert spread[-1] < spread[0] / 4


def test_parts_of_large_images_stand_for_the_whole():
    large = nc.align(nc.datasets.drifting_micrograph(count=5, size=300).data, canvas="full")
    curve, sheet, solution = drain(Tradeoff(large).curve()), drain(Tradeoff(large).sheet(2)), large.solution
    np.testing.assert_allclose(curve.point, rate_and_distortion(large.patterns), rtol=0.02)
    templates = large.patterns.with_lam(sheet.lams[3]).block(large.stack.block(4, 5))
    own = solution.push(templates, np.array([4]), large.grid, (1, 300, 300))
    for found, whole in ((sheet.aligned, templates), (sheet.own, (own - solution.low) / solution.span)):
        y, x = (np.array(whole.shape[3:]) - 64) // 2
        assert abs(found[1, 3] - whole[0, 0, 0, y:-y, x:-x]).mean() < 1e-3


@pytest.mark.filterwarnings("ignore::napari_congeal.AlignmentWarning")
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((4, 30, 40, 3), {"canvas": "full"}),
        ((4, 3, 2, 30, 40), {"axes": "TZCYX", "planar": True, "density": "histogram"}),
    ],
)
@pytest.mark.parametrize("name", nc.figures.__all__)
def test_every_figure_draws(name, shape, options, tmp_path):
    stack = np.random.default_rng(0).random(shape[1:]) + np.random.default_rng(1).normal(0, 0.05, shape)
    figure = getattr(nc.figures, name)(nc.align(stack, "translation", **options))
    figure.savefig(tmp_path / "figure.png", dpi=30)
    assert figure.axes[0].has_data()
