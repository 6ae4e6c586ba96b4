"""The paper's claims that hold, on small seeded inputs. benchmarks/paper.py measures them in full."""

import numpy as np
import pytest
from congealing import congeal
from paper_claims import align, collapsed, descent, softened, toy, toy_run

import napari_congeal as nc
from napari_congeal.core.parallel import drain
from napari_congeal.core.tradeoff import Tradeoff

pytestmark = pytest.mark.filterwarnings("ignore::napari_congeal.AlignmentWarning")


@pytest.fixture(scope="module")
def threes():
    return nc.datasets.digits(3).data[:80]


def test_gradient_steps_end_in_two_modes_and_the_search_in_one():
    assert [toy_run(toy(0), stages)[1] for stages in ("gauss-newton", "search")] == [2, 1]


def test_two_gauss_newton_sweeps_cost_less_than_the_search_on_soft_digits(threes):
    search, newton = (
        descent(align(softened(threes), stages))[:11, 2] for stages in ("search", "gauss-newton")
    )
    assert newton[2] < search[-1] < search[0]


def test_only_classic_congealing_collapses_without_a_penalty(threes):
    assert collapsed(align(threes).transforms.matrices) == 0
    assert collapsed(congeal(threes)) > len(threes) / 2
    assert collapsed(congeal(threes, penalty=1)) == 0


@pytest.mark.parametrize("lam", [1e-3, 1e-2])
def test_the_curve_falls_with_a_slope_of_about_minus_lambda(threes, lam):
    curve = drain(Tradeoff(align(threes).with_lam(lam)).curve())
    assert (np.diff(curve.points, axis=0) * (-1, 1) > 0).all()
    assert curve.slope == pytest.approx(-lam, rel=0.25)
