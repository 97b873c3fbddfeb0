from unittest.mock import patch

import pandas as pd
import pytest
from command_line import run

import workbench as wb
from workbench.methods.cone import train_basis
from workbench.papers.cones import topics_of

SMALL = ["--size", 1, "--size", 2, "--steps", 2, "--samples", 2, "--screened", 2, "--instructions", 3]


@pytest.fixture(scope="module")
def finished(toy, tmp_path_factory):
    """A run on two topics. The second has its labels reversed, so the model is at chance on it."""
    home = tmp_path_factory.mktemp("cones")
    both = pd.concat([toy.train.frame, toy.test.frame])  # `dimensions` needs four training groups
    both.assign(category="<b>plain</b>").to_csv(home / "plain.csv", index=False)
    toy.train.frame.assign(label=1 - toy.train.frame["label"]).to_csv(home / "reversed.csv", index=False)
    (home / "text.txt").write_text("\n\n".join(toy.text))
    files = ["--data", home / "plain.csv", "--topic", home / "reversed.csv", "--text", home / "text.txt"]
    command = ["cones", "--model", toy.folder, *files, *SMALL, "--audit", "--out", home / "out"]
    code, printed, error = run(*command)
    assert code == 0, error
    return command, home / "out", printed


def test_the_command_writes_a_page_with_its_tables(finished):
    _, out, printed = finished
    results = pd.read_csv(out / "results.csv")
    assert results["method"].unique().tolist() == [
        *["Cone", "Inverting direction", "DIM", "Random", "Yes-No direction", "DIM, shuffled labels"]
    ]
    assert results[["asr", "auc", "kl", "kl_worst"]].notna().all(axis=None)
    assert pd.read_csv(out / "cosines.csv")["size"].tolist() == [1, 2, 2]
    page = (out / "report.html").read_text()
    assert page.count('<div class="plot') == 10 and "Skipped" in page and "<b>plain</b>" not in page
    assert "Cone, size 2" in printed and wb.restore(out / "cone-2.safetensors").retention.instructions == 3


def test_the_command_counts_dimensions_with_its_own_cones(finished):
    _, out, printed = finished
    study, results = wb.restore(out / "study.safetensors"), pd.read_csv(out / "results.csv")
    assert (study.dimensions.decodable, study.dimensions.causal) == (1, 1)
    assert study.dimensions.verdict in printed and study.eraser.layer == study.dimensions.layer
    cones = pd.read_csv(out / "dimensions.csv").query("arm == 'Cone'")
    assert cones["value"].tolist() == results["asr"][:2].tolist()
    assert pd.read_csv(out / "rays.csv")["asr"][2:4].mean() == pytest.approx(results["asr"][1])
    angles = pd.read_csv(out / "angles.csv").set_index(["first", "second"])["cosine"]
    share = pd.read_csv(out / "cosines.csv")["span_share"].iloc[-1]
    assert angles["DIM", "Cone, size 2"] == pytest.approx(share, abs=1e-5)


def test_the_shared_passes_give_what_the_single_calls_do(toy, finished):
    study = wb.restore(finished[1] / "study.safetensors")
    train = wb.read_statements(finished[1].parent / "plain.csv").split(0.5)[0]
    direction = wb.dim(toy.model, train, calibrate=True, text=toy.text)
    assert study.direction.vector.tolist() == pytest.approx(direction.vector.tolist(), abs=1e-5)
    figure = wb.cone_picture(toy.model, study.baseline.statements, study.cone(2), direction, samples=2)
    [true] = figure.select_traces({"name": "True"})
    assert list(true.x) == pytest.approx(study.projection.query("label == 1")["x"].tolist(), abs=1e-4)


def test_a_topic_at_chance_is_tested_and_never_fitted_on(finished):
    transfer = pd.read_csv(finished[1] / "transfer.csv")
    assert transfer["train"].unique().tolist() == ["<b>plain</b>"]
    assert transfer.set_index("test").loc["reversed", "case"] in ("chance", "undefined")


def test_a_rerun_trains_and_generates_nothing(finished):
    command, out, printed = finished
    with (
        patch("workbench.methods.cone.train_basis", side_effect=AssertionError),
        patch("workbench.evaluate.retention.with_replies", side_effect=AssertionError),
    ):
        assert run(*command)[:2] == (0, printed)
    for other in (["--seed", 1], ["--no-invert"]):
        code, _, error = run(*command, *other)
        assert code == 2 and "other settings" in error and (out / "report.html").exists()


def test_a_run_that_crashes_twice_fits_each_cone_once_and_gives_the_same_tables(finished, tmp_path):
    command, fits = [*finished[0][:-1], tmp_path / "out"], []

    def crashing(*arguments):
        fits.append(len(arguments[0]))
        if len(fits) in (2, 5):
            raise RuntimeError("The power is cut.")
        return train_basis(*arguments)

    with patch("workbench.methods.cone.train_basis", crashing):
        for _ in range(2):
            with pytest.raises(RuntimeError, match="power"):
                run(*command)
        assert run(*command)[0] == 0
    assert fits == [1, 2, 2, 1, 1, 1]  # size 1, size 2 twice, the inverting direction, and the topic's twice
    assert not (tmp_path / "out" / "unfinished.safetensors").exists()
    for name in ("cosines.csv", "topics.csv", "projection.csv", "rays.csv", "erasure.csv"):
        found, expected = (pd.read_csv(folder / name) for folder in (tmp_path / "out", finished[1]))
        pd.testing.assert_frame_equal(found, expected, atol=1e-3)


def test_bad_options_exit_with_one_sentence(tmp_path):
    code, _, error = run("cones", "--prompt", "No slot", "--out", tmp_path)
    assert code == 2 and "{statement}" in error and not list(tmp_path.iterdir())


def test_no_subject_is_trained_on_in_one_topic_and_tested_in_another():
    topics = topics_of(wb.read_statements("facts"), 40, seed=0)
    trained, tested = (
        {group for pair in topics.values() for group in pair[n].frame["group"]} for n in (0, 1)
    )
    assert {"animals", "neg_animals"} <= topics.keys() and not trained & tested
