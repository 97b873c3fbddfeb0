import numpy as np
import pandas as pd
import plotly.express as px
import plotly.graph_objects as go
import plotly.io as pio
import pytest
from plotly.subplots import make_subplots
from plots import examples, printed

from workbench import plots
from workbench.plots.vector import with_vector_cells
from workbench.plots.venues import for_print, keep_room

# Column and page width in inches, and text size in points. The widths are the style files'.
VENUES = {
    "icml": (3.25, 6.75, 8),
    "neurips": (5.5, 5.5, 8),
    "iclr": (5.5, 5.5, 8),
    "acl": (3.031, 6.299, 8),
    "aaai": (3.3125, 7, 9),
    "tmlr": (6.5, 6.5, 8),
}


def three():
    heads = plots.head_map(examples.accuracy(), chosen=[(3, 3)], luck=0.66, title="Working title")
    return [heads, examples.patching(), plots.dose_curves(examples.dose())]


def users():
    """Subplots, a colour bar, a legend, small text, and notes on the data and on the paper."""
    figure = make_subplots(1, 2, subplot_titles=["Left", "Right"], horizontal_spacing=0.2)
    figure.add_heatmap(z=np.eye(3), colorbar_title="Mine", row=1, col=1)
    for name in ("one", "two"):
        figure.add_bar(x=["a", "b"], y=[1, 2], name=name, row=1, col=2)
    figure.add_hline(1.5, row=1, col=2)
    figure.add_shape(type="rect", xref="paper", yref="paper", x0=0, x1=0.4, y0=0, y1=1)
    figure.add_annotation(x="a", y=1.8, xref="x2", yref="y2", text="Note", font_size=6, showarrow=False)
    return figure.update_layout(title="Heading")


@pytest.fixture(scope="module")
def folder(chrome, tmp_path_factory):
    folder = tmp_path_factory.mktemp("panels")
    frame = pd.DataFrame({"a": 1000 * np.arange(1, 10), "b": np.arange(9) ** 2, "shade": np.arange(9)})
    mixed = [
        users(),
        px.scatter(frame, "a", "b", color="shade", log_x=True),
        plots.kl_against_size(examples.cones()),
    ]
    files = {
        "three": plots.panels(three()),
        "mixed": plots.panels([*mixed, plots.transfer(examples.transfer())]),
    }
    plots.export_all({folder / f"{name}.pdf": each for name, each in files.items()}, venue="neurips")
    files = {"two": plots.panels(three()[::2]), "tokens": pio.from_json(examples.patching(24).to_json())}
    files["faulty"] = go.Figure(go.Bar(x=[1], y=["Outside"], orientation="h"))
    files["faulty"].update_layout(margin_l=20, yaxis_automargin=False)
    for text, x in [("Upper", 0.5), ("Lower", 0.52)]:
        note = {"xref": "paper", "yref": "paper", "xanchor": "center", "showarrow": False}
        files["faulty"].add_annotation(note, text=text, x=x, y=0.5)
    plots.export_all(
        {folder / f"{name}.pdf": each for name, each in files.items()}, venue="aaai", width="column"
    )
    return folder


@pytest.mark.parametrize(
    ("name", "venue", "shown"),
    [
        ("three", "neurips", "(a) (b) (c) Luck 79% Chosen restored Token Steering Random Strength KL"),
        ("mixed", "neurips", "(d) Heading Left Mine one two Note shade Limit, Rejected inventors ASR"),
        ("two", "aaai", "(b) Luck Random"),
        ("tokens", "aaai", "Answer restored"),
    ],
)
def test_in_print_no_text_is_lost_clipped_overlapped_or_small(folder, name, venue, shown):
    path, (width, _, points) = folder / f"{name}.pdf", VENUES[venue]
    words = {word for word, _ in printed.words(path)}
    assert set(shown.split()) <= words and not {"Working", "Patching"} & words
    assert not printed.faults(path)
    assert min(printed.sizes(path)) == pytest.approx(points, abs=0.2)
    assert width - 0.03 < printed.inches(path)[0] <= width


@pytest.mark.parametrize("venue", VENUES)
def test_a_venue_sets_both_widths(venue, tmp_path, monkeypatch):
    async def sizes(pictures):
        return {
            path: str(each["width"] * each["scale"] / 96).encode() for path, (_, each) in pictures.items()
        }

    monkeypatch.setattr("workbench.plots.files._render", sizes)
    for width, inches in zip(["column", "page"], VENUES[venue], strict=False):
        path = plots.export(go.Figure(), tmp_path / "a.pdf", venue=venue.upper(), width=width)
        assert inches - 0.02 < float(path.read_text()) < inches


def test_overlapping_and_clipped_text_would_be_seen(folder):
    assert {type(each) for each in printed.faults(folder / "faulty.pdf")} == {str, tuple}


def test_tokens_take_under_a_quarter_of_even_a_shallow_map():
    figure = plots.patching_map(np.zeros((2, 2)), ["<|im_start|>assistant", "Johannesburg → Constantinople"])
    assert figure.layout.xaxis.ticktext == ("&lt;|im_st…", "Johan…→Const…")
    assert 7.5 * len("Johan…→Const…") < figure.layout.height / 4
    assert figure.data[0].customdata[0][1] == "Johannesburg → Constantinople (-1)"


def test_each_part_follows_its_figure_and_the_inputs_are_unchanged():
    given = [plots.dose_curves(examples.dose()), users()]
    before = [each.to_json() for each in given]
    figure = plots.panels(given, columns=2)
    assert type(figure) is go.Figure and [each.to_json() for each in given] == before
    layout, (cells, one, two) = figure.layout, figure.data[-3:]
    assert (layout.xaxis.matches, layout.xaxis4.anchor, cells.xaxis, one.yaxis) == ("x2", "y4", "x3", "y4")
    assert layout.xaxis2.domain[1] < layout.xaxis3.domain[0] < layout.xaxis4.domain[0]
    line, frame = layout.shapes
    assert (line.xref, line.yref, line.y0) == ("x4 domain", "y4", 1.5)
    assert (frame.x0, frame.x1) == pytest.approx(layout.xaxis3.domain)
    assert (frame.y0, frame.y1) == pytest.approx(layout.yaxis3.domain)
    notes = {each.text: each for each in layout.annotations}
    assert list(notes) == ["<b>(a)</b>", "Left", "Right", "Note", "<b>(b)</b> Heading"]
    assert (notes["Note"].xref, notes["Right"].x) == ("x4", pytest.approx(np.mean(layout.xaxis4.domain)))
    assert cells.colorbar.x == pytest.approx(np.mean(layout.xaxis3.domain))
    assert [each.legend for each in figure.data if each.showlegend] == ["legend"] * 2 + ["legend2"] * 2
    assert [one.marker.color, two.marker.color] == list(given[1].layout.template.layout.colorway[1:3])


def test_plots_without_axes_get_a_place_of_their_own():
    polar = go.Figure(go.Scatterpolar(r=[1], theta=[0]))
    figure = plots.panels([polar, go.Figure(go.Pie(values=[1, 2])), polar], letters=False)
    layout, pie = figure.layout, figure.data[1]
    assert layout.polar.domain.x[1] < pie.domain.x[0] < pie.domain.x[1] < layout.polar2.domain.x[0]
    assert figure.data[2].subplot == "polar2" and not layout.annotations


def test_bars_keep_their_own_way_of_stacking_beside_a_heat_map():
    bars = [go.Bar(y=[1]), go.Bar(y=[2])]
    given = [go.Figure(bars, {"barmode": mode}) for mode in ("stack", "group", "overlay")]
    figure = with_vector_cells(plots.panels([*given, plots.head_map([[0.6]])]))
    stacked, grouped, overlaid = (figure.data[at : at + 2] for at in (0, 2, 4))
    assert figure.layout.barmode == "stack"
    assert [len({each.offsetgroup for each in own}) for own in (stacked, grouped, overlaid)] == [1, 2, 1]
    assert [own[1].base for own in (stacked, overlaid)] == [None, 0]


def test_scales_of_one_title_are_shared_on_request():
    small, large = (plots.patching_map([[-0.1, top]] * layers) for top, layers in [(0.2, 2), (0.9, 4)])
    given = [small, large, plots.head_map([[0.6, 0.7]])]
    assert [each.zmax for each in plots.panels(given).select_traces({"type": "heatmap"})] == [0.2, 0.9, 0.7]
    figure = plots.panels(given, share=["colour", "y"])
    first, second, other = figure.select_traces({"type": "heatmap"})
    assert (first.zmin, first.zmax, first.colorscale) == (-0.1, 0.9, large.data[0].colorscale)
    assert (second.zmax, other.zmax) == (0.9, 0.7)
    assert (figure.layout.yaxis.range, figure.layout.yaxis2.matches) == ((-0.5, 3.5), "y")
    theirs = plots.panels([px.imshow([[0, 1]]), px.imshow([[2, 5]])], share="colour").layout
    assert [(each.cmin, each.cmax) for each in (theirs.coloraxis, theirs.coloraxis2)] == [(0, 5)] * 2


def test_maps_that_share_a_scale_keep_their_own_luck():
    given = [plots.head_map([[0.5, top]], luck=luck) for top, luck in [(0.7, 0.6), (1, 0.8)]]
    for cells, luck in zip(plots.panels(given, share="colour").data, [0.6, 0.8], strict=True):
        assert (cells.zmin, cells.zmax) == (
            0.5,
            1,
        ) and f"&nbsp;<br>Luck {luck:.0%}" in cells.colorbar.ticktext
        assert cells.colorscale[1][0] == pytest.approx((luck - 0.5) / 0.5, abs=1e-4)


def test_a_wide_figure_gets_a_row_and_panels_may_nest():
    heads = plots.head_map([[0.6]])
    figure = plots.panels([plots.panels([heads, heads], letters=False), users()], titles=["<i>", "B"])
    top_left, top_right, bottom = (figure.layout[f"yaxis{n}"].domain for n in ("", 2, 3))
    assert top_left == top_right and bottom[1] < top_left[0]
    assert [each.text for each in figure.layout.annotations[::4]] == ["<b>(a)</b> &lt;i&gt;", "<b>(b)</b> B"]


@pytest.mark.parametrize(
    ("count", "options", "cause"),
    [
        (0, {}, "1 to 26"),
        (27, {}, "26"),
        (2, {"columns": 0}, "number of columns"),
        (12, {"columns": 12}, "fewer columns"),
        (2, {"titles": ["a"]}, "a title for each"),
        (2, {"share": "z"}, "unknown"),
        (1, {"share": "y"}, "same title"),
    ],
)
def test_a_bad_grid_is_refused_with_the_cause(count, options, cause):
    with pytest.raises(ValueError, match=cause):
        plots.panels([go.Figure(go.Scatter(y=[1]))] * count, **options)


def test_a_table_is_no_panel_and_an_unknown_venue_is_refused(tmp_path):
    with pytest.raises(ValueError, match="DataFrame has none"):
        plots.panels([examples.gains()])
    with pytest.raises(ValueError, match=r"unknown.*neurips"):
        plots.export(go.Figure(), tmp_path / "a.pdf", venue="nature")
    with pytest.raises(ValueError, match=r"only a \.tex"):
        plots.export(go.Figure(), tmp_path / "a.pdf", caption="Mine")


def test_a_shared_colour_bar_has_ticks_for_the_shared_range():
    given = [plots.patching_map([[0, top]]) for top in (0.02, 1)]
    assert [each.colorbar.dtick for each in plots.panels(given, share="colour").data] == [0.5, 0.5]


def test_the_letters_of_a_column_line_up():
    given = [go.Figure(go.Scatter(y=[0, top])) for top in (1, 1e6)]
    first, second = plots.panels(given, columns=1).layout.annotations
    assert (first.x, first.xshift) == (second.x, second.xshift)


def test_plots_that_count_their_own_colours_are_panels_too():
    frame = pd.DataFrame({"a": [1, 2], "b": [3, 4]})
    given = [px.density_heatmap(frame, "a", "b"), px.treemap(frame, path=["a"], color="b")]
    figure = plots.panels(given)
    assert figure.layout.coloraxis.colorbar.x == pytest.approx(np.mean(figure.layout.xaxis.domain))
    assert figure.layout.coloraxis2.colorbar.x == pytest.approx(np.mean(figure.data[1].domain.x))


@pytest.mark.parametrize("layout", [{"barnorm": "percent"}, {"barmode": "overlay"}])
def test_bars_that_would_show_other_heights_are_refused(layout):
    counts = [go.Histogram(x=[1]), go.Histogram(x=[1])]
    with pytest.raises(ValueError, match="panel 2"):
        plots.panels([go.Figure(counts, {"barmode": "stack"}), go.Figure(counts, layout)])


def test_a_lower_figure_has_smaller_plots_and_the_same_room_between_them():
    def gap(figure):
        layout = figure.layout
        return (layout.yaxis.domain[0] - layout.yaxis2.domain[1]) * (
            layout.height - layout.margin.t - layout.margin.b
        )

    figure = plots.panels([plots.head_map([[0.6]])] * 2, columns=1)
    before, height = gap(figure), figure.layout.height - 80
    keep_room(figure.update_layout(height=height), "y", height)
    assert gap(figure) == pytest.approx(before, abs=1)
    with pytest.raises(ValueError, match="taller"):
        keep_room(figure, "y", 250)


def test_numbered_ticks_survive_print_and_a_file():
    ticks = {"tickvals": np.arange(60), "ticktext": [f"t{at}" for at in range(60)], "tickangle": -90}
    figure = go.Figure(go.Heatmap(z=np.eye(60)), {"xaxis": ticks})
    for each in (for_print(figure, 380), plots.panels([pio.from_json(figure.to_json())])):
        axis = each.layout.xaxis
        assert 5 < len(axis.tickvals) < 60 and [f"t{at}" for at in axis.tickvals] == list(axis.ticktext)


def test_a_grid_that_no_page_can_hold_is_called_too_tall(tmp_path, recwarn):
    figures = [plots.head_map(examples.accuracy())] * 5
    plots.export(plots.panels(figures[:2], columns=1), tmp_path / "two.html", venue="icml")
    assert not recwarn
    with pytest.warns(UserWarning, match="inches tall, and a page holds 9"):
        plots.export(plots.panels(figures, columns=1), tmp_path / "five.html", venue="icml")
