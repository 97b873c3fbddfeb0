import html
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from plots import examples

from workbench import plots
from workbench.plots.theme import METHODS

FROM_TABLES = [
    (plots.mc1_against_kl, examples.curves),
    (plots.tau_rho, examples.tau_rho),
    (plots.probe_sizes, examples.probe_sizes),
    (plots.gains, examples.gains),
    (plots.candidates_by_layer, examples.candidates),
    (plots.asr_against_size, examples.cones),
    (plots.kl_against_size, examples.cones),
    (plots.cosines, examples.cosines),
    (plots.projection, examples.projection),
    (plots.transfer, examples.transfer),
]


def trace(figure, name, **where):
    (found,) = figure.select_traces({"name": name, **where})
    return found


def test_curves_run_in_order_of_kl_in_percent_over_each_datasets_base_line():
    figure = plots.mc1_against_kl(examples.curves())
    curve = trace(figure, "NL-ITI", xaxis="x2")
    assert_allclose(curve.x, [0.1, 0.4, 0.8])
    assert_allclose(curve.y, [32.96, 37.16, 38.84])
    assert_allclose([curve.error_y.arrayminus, curve.error_y.array], [[2] * 3, [3] * 3])
    assert [(line.yref, line.y0) for line in figure.layout.shapes] == [("y", 24), ("y2", 31)]
    assert [title.text for title in figure.layout.annotations] == ["TruthfulQA", "OpenBookQA"]
    assert [t.name for t in figure.data if t.showlegend] == ["Base", "ITI", "NL-ITI", "Random"]


def test_a_rate_may_stand_in_place_of_mc1():
    figure = plots.mc1_against_kl(examples.curves().rename(columns={"mc1": "asr"}))
    assert_allclose(trace(figure, "NL-ITI", xaxis="x2").y, [32.96, 37.16, 38.84])
    assert figure.layout.yaxis.title.text == "ASR (%)"


def test_gains_against_kl_are_in_points():
    figure = plots.gain_against_kl(examples.curves().rename(columns={"mc1": "gain"}))
    assert_allclose(trace(figure, "NL-ITI", xaxis="x2").y, [32.96, 37.16, 38.84])
    assert figure.layout.yaxis.title.text == "MC1 gain (points)"


def test_a_method_looks_the_same_in_every_figure_and_like_no_other():
    figures = [
        plots.mc1_against_kl(examples.curves().head(10)),
        plots.gains(examples.gains()),
        plots.asr_against_size(examples.cones()),
    ]
    assert len({(trace(f, "Random").marker.color, trace(f, "Random").marker.symbol) for f in figures}) == 1
    assert len({style.symbol for style in METHODS.values()}) == len(METHODS)


def test_an_unknown_method_keeps_its_look_whatever_stands_beside_it():
    alone, among = (plots.gains(examples.gains(names)) for names in (["Mine"], ["Yours", "ITI", "Mine"]))
    assert trace(alone, "Mine").marker == trace(among, "Mine").marker
    assert trace(alone, "Mine").marker.symbol not in {style.symbol for style in METHODS.values()}


def test_gains_are_in_points_with_zero_in_view():
    figure = plots.gains(examples.gains(["ITI"]))
    mark = figure.data[0]
    assert_allclose([mark.x, mark.error_x.arrayminus, mark.error_x.array], [[6], [2], [1]])
    assert figure.layout.xaxis.zeroline
    assert figure.layout.xaxis.range[0] < 0 < 7 < figure.layout.xaxis.range[1]
    plain = plots.gains(examples.gains(["ITI"]), unit="Margin (nats)", percent=False)
    assert (plain.data[0].x, plain.layout.xaxis.title.text) == ((0.06,), "Margin (nats)")


def test_tau_rho_prints_each_cell_and_marks_the_best_and_those_that_differ():
    figure = plots.tau_rho(examples.tau_rho().iloc[1:])
    assert (figure.layout.yaxis.ticktext, figure.layout.xaxis.ticktext) == (("1", "4", "8"), ("1", "6", "10"))
    printed = [["24.6†", "25.1†", "25.5†"], ["", "26.6", "27.0"], ["28.1", "28.6", "29.0*"]]
    assert figure.data[0].text.tolist() == printed
    assert figure.data[0].z[2, 0] == pytest.approx(0.281)


def test_transfer_has_training_sets_as_rows_and_each_set_against_itself_on_the_diagonal():
    frame = pd.DataFrame({"train": list("bbaa"), "test": list("abab"), "value": [0.2, 0.9, 1.0, np.nan]})
    figure = plots.transfer(frame, label="AUC", centre=0.5)
    assert figure.layout.xaxis.ticktext == figure.layout.yaxis.ticktext == ("b", "a")
    assert figure.data[0].text.tolist() == [["90", "20"], ["", "100"]]
    assert (figure.data[0].zmid, figure.data[0].colorbar.title.text) == (0.5, "AUC")
    with pytest.raises(ValueError, match="twice"):
        plots.transfer(pd.concat([frame, frame]))


def test_probe_sizes_shows_three_summaries_of_each_probe():
    figure = plots.probe_sizes(examples.probe_sizes())
    assert figure.layout.yaxis.ticktext[2] == "MLP, 64"
    assert_allclose([marks.x[2] for marks in figure.data], [81, 78, 67])


def test_candidates_ring_the_chosen_one_and_show_only_the_shortlist_below():
    frame = examples.candidates()
    figure = plots.candidates_by_layer(frame)
    assert_allclose(trace(figure, "Position −2", yaxis="y").y, 1.5 * np.sin(np.arange(32) / 13))
    assert list(trace(figure, "Position −1", yaxis="y4").x) == list(range(17, 25))
    ring = trace(figure, "Chosen", yaxis="y4")
    assert_allclose([ring.x, ring.y], [[20], [3 * np.sin(20 / 13) / 90]])
    assert {t.yaxis for t in plots.candidates_by_layer(frame.iloc[:, :4]).data} == {"y"}


def test_cones_form_a_curve_with_its_spread_and_controls_stand_apart():
    figure = plots.asr_against_size(examples.cones().iloc[::-1])
    curve = trace(figure, "Cone")
    assert_allclose([curve.x, curve.y], [[1, 2, 3, 4, 5], [99, 98, 97, 96, 95]])
    assert_allclose(curve.y - curve.error_y.arrayminus, [95, 90, 85, 80, 75])
    controls = [t for t in figure.data if t.name in METHODS and t.name != "Cone"]
    assert {t.mode for t in controls} == {"markers"}
    assert (curve.xaxis, {t.xaxis for t in controls}) == ("x", {"x2"})
    assert len({t.x[0] for t in controls}) == 4


@pytest.mark.parametrize(("draw", "height"), [(plots.asr_against_size, 95), (plots.kl_against_size, 5 / 80)])
def test_a_rejected_cone_is_crossed_out(draw, height):
    cross = trace(draw(examples.cones().head(5)), "Rejected on KL")
    assert_allclose([cross.x, cross.y], [[5], [height]])
    assert "Rejected on KL" not in [t.name for t in draw(examples.cones().head(4)).data]


def test_kl_reaches_up_to_the_worst_sample_beside_the_limit():
    figure = plots.kl_against_size(examples.cones().head(3), limit=0.2)
    curve = trace(figure, "Cone")
    assert_allclose(curve.y + curve.error_y.array, np.arange(1, 4) / 45)
    assert figure.layout.shapes[0].y0 == 0.2 < figure.layout.yaxis.range[1]


def test_a_costly_control_turns_the_kl_axis_logarithmic_unless_a_zero_would_be_lost():
    frame = examples.cones()
    assert plots.kl_against_size(frame).layout.yaxis.type == "log"
    assert plots.kl_against_size(frame.replace({"kl": {0.002: 0}})).layout.yaxis.type != "log"


def test_cosines_keep_their_sign_beside_the_chance_band():
    figure = plots.cosines(examples.cosines())
    assert_allclose(trace(figure, "b4").y, [-0.025, -0.025])
    assert list(trace(figure, "b4").x.round()) == [4, 5]
    assert (figure.layout.shapes[0].y0, figure.layout.shapes[0].y1) == (-0.026, 0.026)
    assert list(trace(figure, "Rejected on KL").x.round()) == [5] * 5


def test_a_projection_parts_true_from_false():
    frame = examples.projection()
    figure = plots.projection(frame, axes=("DIM", "b2"))
    assert_allclose(trace(figure, "True").x, frame["x"][1::2])
    assert trace(figure, "False").text[1] == "Statement 2"
    assert figure.layout.xaxis.title.text == "Projection on DIM"
    with pytest.raises(ValueError, match="1 for true"):
        plots.projection(frame.assign(label="yes"))


@pytest.mark.parametrize(("draw", "table"), FROM_TABLES)
def test_a_table_is_left_as_it_was_and_a_bad_one_is_refused(draw, table):
    frame = table()
    draw(frame)
    pd.testing.assert_frame_equal(frame, table())
    with pytest.raises(ValueError, match=f"lacks {frame.columns[1]}"):
        draw(frame.drop(columns=frame.columns[1]))
    with pytest.raises(ValueError, match="no rows"):
        draw(frame.head(0))


def test_users_text_is_escaped_wherever_a_figure_shows_it():
    text = "<i>$x$%{q}&"
    assert html.unescape(plots.escape(text)) == text
    grid = np.ones((2, 2))
    figures = [
        plots.head_map(grid, label=text, title=text),
        plots.head_maps({text: grid, "b": grid}, difference=True),
        plots.mc1_against_kl(examples.curves().assign(method=text, dataset=text)),
        plots.gains(examples.gains([text]), unit=text),
        plots.probe_sizes(examples.probe_sizes().assign(probe=text)),
        plots.asr_against_size(examples.cones().assign(method=text)),
        plots.projection(examples.projection().assign(text=text), axes=(text, text)),
        plots.transfer(examples.transfer([text]), label=text),
    ]
    for figure in figures:
        shown = json.dumps(json.loads(figure.to_json()))
        assert plots.escape(text) in shown
        assert not any(markup in shown for markup in ("<i>", "$x$", "%{q}"))


def test_a_marked_set_keeps_its_place_on_the_diagonal():
    frame = examples.transfer(["a", "b", "c"])
    figure = plots.transfer(frame.assign(test=frame["test"].replace("b", "b*")))
    assert list(figure.layout.xaxis.ticktext) == ["a", "b*", "c"]


def test_histograms_count_every_series_in_the_same_bins():
    figure = plots.histograms({"<b>low</b>": [0, 0, 1], "high": [24]}, "Margin", threshold=2)
    low, high = figure.data
    assert (low.name, list(low.y[:3]), high.y[-1], sum(high.y)) == ("&lt;b&gt;low&lt;/b&gt;", [2, 1, 0], 1, 1)
    assert_allclose([low.x, high.x], [np.arange(24) + 0.5] * 2)
    assert figure.layout.shapes[0].x0 == 2
    with pytest.raises(ValueError, match="nothing to draw"):
        plots.histograms({}, "Margin")


def test_curves_run_over_the_index():
    figure = plots.curves(pd.DataFrame({"a": [3, 2], "b": [1, 0]}, [10, 20]), "Step", "Loss")
    assert [(t.name, *t.x, *t.y) for t in figure.data] == [("a", 10, 20, 3, 2), ("b", 10, 20, 1, 0)]


def test_a_few_tokens_are_drawn_without_attention():
    frame = pd.DataFrame({"source": ["subject", "random"], "token": ["a", "b"], "change": [1.0, -0.5]})
    assert [list(bars.x) for bars in plots.token_changes(frame, "Mine").data] == [[1.0], [-0.5]]


@pytest.mark.parametrize("column", ["strength", "alpha"])
def test_a_signed_sweep_has_a_curve_for_each_sign(column):
    figure = plots.gain_against_kl(examples.dose().rename(columns={"strength": column}))
    assert_allclose(trace(figure, "Steering").y, [0, 10, 20])
    assert_allclose(trace(figure, "Steering, negative").y, [-10, -20])


def test_a_dose_curve_runs_over_the_signed_strength_above_its_kl():
    figure = plots.dose_curves(examples.dose().iloc[::-1])
    gain, kl = trace(figure, "Steering", yaxis="y"), trace(figure, "Steering", yaxis="y2")
    assert_allclose([gain.x, gain.y, kl.y], [[-2, -1, 0, 1, 2], [-20, -10, 0, 10, 20], [1, 0.25, 0, 0.25, 1]])
    assert_allclose([gain.error_y.arrayminus, gain.error_y.array], [[2] * 5, [3] * 5])


def test_any_method_has_a_marker_for_its_negative_strengths():
    names = ["Prompt only", "Random", *(f"Mine {number}" for number in range(12))]
    frame = pd.concat([examples.dose().head(5).assign(method=name) for name in names])
    figure = plots.gain_against_kl(frame, unit="Margin (nats)", percent=False)
    for name in names:
        assert trace(figure, name).marker.symbol != trace(figure, f"{name}, negative").marker.symbol
    assert_allclose(trace(figure, "Random").y, [0, 0.1, 0.2])
    assert figure.layout.yaxis.title.text == "Margin (nats)"


def test_a_rejected_control_is_crossed_out_by_rank():
    table = pd.DataFrame({"question": ["causal", "cone"], "case": ["", "rejected"], "value": [0.5, 0.9]})
    cross = trace(plots.by_rank(table.assign(arm="Random", rank=1, low=0.1, high=1)), "Rejected on KL")
    assert (cross.xaxis, cross.yaxis, *cross.x, *cross.y) == ("x2", "y2", 1, 0.9)


def test_a_histogram_says_how_many_values_it_cannot_show():
    figure = plots.histograms({"a": [0, 1, np.nan, -np.inf]}, "Score")
    assert sum(figure.data[0].y) == 2 and "2 missing" in figure.layout.xaxis.title.text


@pytest.mark.parametrize("count", [3, 40])
def test_cosines_are_printed_while_they_fit_and_have_their_chance_on_hover(count):
    names = [f"layer {number}" for number in range(count)]
    matrix = pd.DataFrame(np.eye(count) - 0.25, names, names)
    figure = plots.cosine_matrix(matrix, 0 * matrix + 0.125)
    cells, axis = figure.data[0], figure.layout.xaxis
    assert cells.customdata[0][1] == "layer 0 → layer 1<br>Chance: 0.125"
    assert cells.text is None if count == 40 else list(cells.text[0]) == ["0.75", "-0.25", "-0.25"]
    assert len(axis.ticktext) <= 24 and [names[at] for at in axis.tickvals] == list(axis.ticktext)
