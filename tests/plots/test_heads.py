import subprocess
import sys

import numpy as np
import pytest
from plots import examples
from scipy.stats import spearmanr

from workbench import plots


def marked(figure, name):
    """For each panel with marks of that name, their (layer, head) pairs."""
    return {t.xaxis: list(zip(t.y, t.x, strict=True)) for t in figure.select_traces({"name": name})}


@pytest.mark.parametrize("shape", [(30, 9), (12, 12), (32, 32), (2, 4)])
def test_a_head_map_holds_its_values_with_layers_upwards(shape):
    values = examples.accuracy(*shape)
    figure = plots.head_map(values, chosen=[(1, 3), (0, 2)])
    assert figure.data[0].type == "heatmap"
    np.testing.assert_array_equal(figure.data[0].z, values)
    assert marked(figure, "Chosen head") == {"x": [(1, 3), (0, 2)]}
    assert (figure.layout.yaxis.title.text, figure.layout.yaxis.range) == ("Layer", (-0.5, shape[0] - 0.5))
    assert (figure.layout.xaxis.title.text, figure.layout.xaxis.range) == ("Head", (-0.5, shape[1] - 0.5))


def test_the_scale_spans_the_data_and_is_white_at_chance():
    cells = plots.head_map([[0.3, 0.65], [np.nan, 0.2]], centre=0.25).data[0]
    assert (cells.zmin, cells.zmid, cells.zmax) == pytest.approx((0.2, 0.25, 0.65))
    assert cells.colorscale[1] == (pytest.approx(0.05 / 0.45), "rgb(247, 247, 247)")
    assert cells.colorbar.tick0 == 0.25


def test_a_map_all_at_chance_still_has_a_scale():
    cells = plots.head_map(np.full((2, 2), 0.5)).data[0]
    assert cells.zmin < 0.5 < cells.zmax


def test_panels_share_a_scale_and_the_difference_has_its_own():
    first, second = np.array([[0.5, 0.7]]), np.array([[0.9, 0.5]])
    figure = plots.head_maps({"ITI": first, "NL-ITI": second}, chosen={"NL-ITI": [(0, 0)]}, difference=True)
    left, middle, change = figure.data[:3]
    assert (left.zmin, left.zmax) == (middle.zmin, middle.zmax) == pytest.approx((0.5, 0.9))
    np.testing.assert_allclose(change.z, [[40, -20]])
    assert (change.zmin, change.zmax) == pytest.approx((-40, 40))
    assert [cells.showscale for cells in (left, middle, change)] == [True, False, True]
    assert marked(figure, "Chosen head") == {"x2": [(0, 0)]}
    assert marked(figure, "Well below 0") == {"x3": [(0, 1)]}


def test_a_table_of_heads_may_come_in_any_order():
    figure = plots.head_maps_from_frame(examples.heads().sample(frac=1, random_state=0).sort_values("method"))
    for seed, axis in enumerate(["x", "x2"]):
        values = examples.accuracy(seed=seed)
        np.testing.assert_array_equal(figure.data[seed].z, values)
        assert set(marked(figure, "Chosen head")[axis]) == set(examples.best_heads(values, 12))


def colour_of(cells, value):
    """The last colour of the scale that begins at or under `value`."""
    at = (value - cells.zmin) / (cells.zmax - cells.zmin)
    return [colour for stop, colour in cells.colorscale if stop <= at][-1]


def is_grey(colour):
    return colour[1:3] == colour[3:5] == colour[5:7]


def test_the_luck_level_is_marked_and_what_does_not_exceed_it_is_grey():
    values = np.float32([[0.45, 0.6], [0.61, 0.9]])
    cells = plots.head_map(values, luck=0.6).data[0]
    assert (cells.zmin, cells.zmax) == pytest.approx((0.45, 0.9))
    assert [is_grey(colour_of(cells, float(value))) for value in values.flat] == [True, True, False, False]
    assert dict(zip(cells.colorbar.tickvals, cells.colorbar.ticktext, strict=True))[0.6] == "Luck<br>60%"
    noise = plots.head_map(values, luck=0.95).data[0]
    assert noise.zmax == 0.95 and all(is_grey(colour) for _, colour in noise.colorscale)


def test_a_table_greys_each_method_by_its_own_luck():
    frame = examples.heads()
    frame["luck"] = frame["method"].map({"ITI": 0.6, "NL-ITI": 0.7})
    frame["above_luck"] = frame["accuracy"] > frame["luck"]
    second = examples.accuracy(seed=1)
    left, right = plots.head_maps_from_frame(frame).select_traces({"type": "heatmap"})
    assert (left.zmin, left.zmax, left.colorscale[-1]) == (right.zmin, right.zmax, right.colorscale[-1])
    for cells, luck in [(left, 0.6), (right, 0.7)]:
        assert cells.showscale and cells.colorbar.ticktext[1].endswith(f"Luck {luck:.0%}")
        assert cells.colorbar.tickvals == (cells.zmin, luck, cells.zmax)
        assert all(is_grey(colour_of(cells, value)) == (value <= luck) for value in cells.z.flat)
    _, cover = plots.head_maps_from_frame(frame.drop(columns="luck")).select_traces({"name": "Luck"})
    np.testing.assert_array_equal(np.isfinite(cover.z), second <= 0.7)
    unknown = plots.head_maps_from_frame(frame.assign(luck=np.nan, above_luck=None))
    assert unknown.to_json() == plots.head_maps_from_frame(examples.heads()).to_json()


def test_the_causal_map_is_signed_and_gives_the_rank_correlation():
    accuracy = examples.accuracy().round(2)
    effect = accuracy - 0.6 + np.random.default_rng(3).normal(0, 0.1, accuracy.shape)
    figure = plots.probe_against_causal(accuracy, effect)
    np.testing.assert_array_equal(figure.data[1].z, effect)
    assert figure.data[1].zmin == -figure.data[1].zmax
    expected = spearmanr(accuracy.ravel(), effect.ravel()).statistic
    assert figure.layout.annotations[-1].text.endswith(f": {expected:.2f}")
    assert plots.probe_against_causal(accuracy, 0 * effect).layout.annotations[-1].text.endswith("undefined")


@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (lambda: plots.head_map([0.5, 0.6]), "shape"),
        (lambda: plots.head_map(np.ones((2, 4)), chosen=[(3, 1)]), "outside 2 layers of 4 heads"),
        (lambda: plots.head_maps({}), "shape"),
        (lambda: plots.head_maps({"a": np.ones((2, 4)), "b": np.ones((4, 2))}), "shape"),
        (lambda: plots.head_maps({"a": np.ones((2, 4))}, difference=True), "two maps"),
        (lambda: plots.head_maps({"a": np.ones((2, 4))}, chosen={"b": []}), "no map"),
        (lambda: plots.head_grid(examples.heads(), "accuracy"), "twice"),
    ],
)
def test_bad_maps_are_refused_with_the_cause(draw, cause):
    with pytest.raises(ValueError, match=cause):
        draw()


def test_drawing_imports_no_torch_and_leaves_plotlys_default_alone():
    script = (
        "import sys, plotly.io as pio; before = pio.templates.default\n"
        "from workbench import plots; plots.head_map([[0.6]])\n"
        "print('torch' in sys.modules, pio.templates.default == before)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False", "True"]
