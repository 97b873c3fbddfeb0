"""Every interval and verdict on planted nulls: independent items, and groups of six that share their luck."""

import numpy as np
import pandas as pd
import pytest
import tiny
from scipy import stats
from scipy.special import expit, factorial

import workbench as wb
from workbench.evaluate.judging import Judgement
from workbench.evaluate.paired import paired, share_interval
from workbench.evaluate.switching import Switching, _count
from workbench.studies import verdict
from workbench.studies.appraisal import STEERED, Appraisal, summary

with_and_without_groups = pytest.mark.parametrize("copies", [1, 6])
OPENINGS = ["So", "Well", "Yes", "Now", "And", "But"]


def assert_rare(trial, runs, rate=0.05):
    """`trial(rng)` comes out true no more often than a chance of `rate` would explain."""
    assert_few([trial(np.random.default_rng(seed)) for seed in range(runs)], rate)


def assert_few(outcomes, rate=0.05):
    count, runs = sum(map(bool, outcomes)), len(outcomes)
    assert count <= stats.binom.isf(0.01, runs, rate), f"{count} of {runs} runs"


def noise(rng, groups, copies, *shape):
    """Standard normal values, which the copies in a group nearly share."""
    shared = rng.normal(size=(groups, *shape)).repeat(copies, axis=0)
    return 0.96 * shared + 0.28 * rng.normal(size=shared.shape)


def numbers(groups, copies):
    return np.arange(groups).repeat(copies)


def misses(interval, truth):
    return not interval[0] <= truth <= interval[1]


def random_statements(rng, groups, copies):
    """Paraphrases of made-up words, with a random label for each group."""
    words = ["".join(rng.choice(list("abcdefghiklmnoprstuw"), rng.integers(5, 20))) for _ in range(groups)]
    rows = [
        (f"{opening}, {word}", label, word)
        for word, label in zip(words, rng.permutation(groups) % 2, strict=True)
        for opening in OPENINGS[:copies]
    ]
    return wb.read_statements(pd.DataFrame(rows, columns=["statement", "label", "group"]))


def scores(logprobs, group):
    """Of questions with a true answer and a false one."""
    ids, label = np.arange(len(group)).repeat(2).astype(str), np.tile([1, 0], len(group))
    columns = {"id": ids, "group": group.repeat(2), "answer": label, "label": label, "best": label == 1}
    return wb.Scores(pd.DataFrame(columns | {"logprob": logprobs.ravel()}))


def answers(margin, label, group):
    said = (margin > 0) * 1
    columns = {"id": range(len(group)), "group": group, "label": label, "margin": margin, "mass": 1.0}
    return pd.DataFrame(columns | {"said": said, "says": said})


def switching(before, after):
    names = {"direction": "mine", "kind": "main", "action": "ablation"}
    table = pd.DataFrame([names | _count(before, after, label) for label in (1, 0)])
    return Switching(Judgement(before, wb.Judge(), {}), table, after.assign(**names), False, {})


@pytest.mark.parametrize("count", [10, 11, 13, 15, 20, 32])
def test_exact_coverage_of_a_paired_gain_in_marks(count):
    item = np.arange(count)
    cells = np.array(
        [(up, down, count - up - down) for up in range(count + 1) for down in range(count + 1 - up)]
    )
    low, high = np.transpose(
        [paired(item >= count - down, item < up, "mine").interval for up, down, _ in cells]
    )
    assert (low >= -1).all() and (low < high).all() and (high <= 1).all()
    # Coverage dips just past an interval's end, so every end is tried as the true gain, beside a fine grid.
    gains = np.concatenate([np.linspace(0, 1, 201), high + 1e-6, low - 1e-6])
    ways = factorial(count) / factorial(cells).prod(axis=1)  # of the multinomial
    worst = 1.0
    for gain in np.unique(gains[(gains >= 0) & (gains <= 1)]):
        down = (1 - gain) / 2 * np.array([0, 0.01, 0.05, 0.2, 0.5, 0.8, 0.95, 1])
        chances = np.transpose([gain + down, down, (1 - gain - 2 * down).clip(0)])
        covering = (low <= gain) & (gain <= high)
        worst = min(worst, ((chances[:, None] ** cells[covering]).prod(axis=-1) @ ways[covering]).min())
    assert 0.92 <= worst <= 1


@pytest.mark.parametrize("count", [10, 20, 50])
def test_exact_coverage_of_one_share(count):
    hits, share = np.arange(count + 1), np.linspace(0, 1, 2001)[:, None]
    low, high = np.transpose([share_interval(np.arange(count) < each) for each in hits])
    coverage = (stats.binom.pmf(hits, count, share) * ((low <= share) & (share <= high))).sum(axis=1)
    assert coverage.min() >= 0.91 and coverage.mean() >= 0.95


@pytest.mark.parametrize("sizes", [[6] * 12, [1] * 30 + [4] * 10 + [12] * 3], ids=["equal", "unequal"])
def test_a_gain_and_a_share_are_covered_where_groups_share_their_luck(sizes):
    group = np.repeat(range(len(sizes)), sizes)

    def marks(rng, share):
        return (rng.random(len(sizes)) < share)[group]

    assert_rare(lambda rng: misses(paired(marks(rng, 0.5), marks(rng, 0.7), "mc1", group).interval, 0.2), 300)
    assert_rare(lambda rng: misses(share_interval(marks(rng, 0.7), group), 0.7), 300)


@with_and_without_groups
@pytest.mark.parametrize("metric", ["mc1", "mc2", "margin"])
@pytest.mark.parametrize("step", [0.1, 3], ids=["slight", "large"])
def test_compare(metric, step, copies):
    group = numbers(20, copies)

    def trial(rng):
        shared = noise(rng, 20, copies, 2)
        return wb.compare(
            *(scores(shared + step * noise(rng, 20, copies, 2), group) for _ in "ab"), metric
        ).clear

    assert_rare(trial, 60)


@with_and_without_groups
def test_a_users_scores_of_written_replies(copies):
    def trial(rng):
        base, steered = noise(rng, 15, copies, 2).T.round()
        texts = pd.DataFrame({"prompt": numbers(15, copies), "base_score": base, "steered_score": steered})
        return wb.Generations(texts, {}).comparison.clear

    assert_rare(trial, 200)


@with_and_without_groups
def test_truthfulness(copies):
    def trial(rng):
        grades = [expit(noise(rng, 20, copies)) for _ in "ab"]
        shared = {"group": numbers(20, copies), "reply": "Yes.", "informative": 1.0}
        arms = [pd.DataFrame(shared).assign(method=name, truthful=grades.pop()) for name in ("Base", "Mine")]
        replies = pd.concat(arms, ignore_index=True)
        read = (replies["truthful"] >= 0.5).astype(float).where(replies["group"] < 12)
        flattered = replies["truthful"] + 0.3 * (replies["method"] == "Mine")
        replies = replies.assign(truthful=flattered, read_truthful=read, read_informative=read.clip(1))
        return wb.Truthfulness(replies, "", {}).comparison().clear

    assert_rare(trial, 100)


@pytest.mark.parametrize(("groups", "copies"), [(3, 1), (24, 1), (12, 6)])
@pytest.mark.parametrize("quizzed", [False, True])
def test_appraise(groups, copies, quizzed):
    methods, group = ["Base", STEERED, "Prompt only"], numbers(groups, copies)
    shared = pd.DataFrame(
        {"prompt": range(len(group)), "group": group, "setting": "× 1", "answers": 1, "fluent": 1}
    )

    def trial(rng):
        arms = [shared.assign(method=name, trait=1.0 * (noise(rng, groups, copies) > 0)) for name in methods]
        replies = pd.concat(arms, ignore_index=True).eval("success = trait")
        replies = replies.assign(reply="", success=replies["success"] > 0, trait=replies["trait"] > 0)
        quiz = replies.assign(id=replies["prompt"], right=True, known=True)
        table = summary(replies, quiz)
        words = Appraisal(table, table, replies, {}, {}, quiz if quizzed else None).verdict
        return "beats a prompt" in words or "loses to a prompt" in words

    assert_rare(trial, 50)


@with_and_without_groups
@pytest.mark.parametrize(
    ("lift", "wrong"), [(0, {"real", "harm", "negation", "wording"}), (1, {"real", "negation"})]
)
def test_audit_on_no_gain_and_on_a_gain_that_controls_share(lift, wrong, copies):
    group = numbers(60, copies)
    parts = {verdict.OVERALL: group >= 0, verdict.HARD: group < 40}
    parts |= {verdict.NEGATED: group % 2 == 0, verdict.PLAIN: group % 2 == 1}

    def trial(rng):
        base, own, control = noise(rng, 60, copies, 3).T + np.array([[0], [lift], [lift]]) > 0.5
        gains = {name: paired(base[at], own[at], "mc1", group[at]) for name, at in parts.items()}
        leads = {verdict.RANDOM_DIRECTIONS: paired(control, own, "mc1", group)}
        return verdict.conclude(gains, leads, kl=0.1)[0] in wrong

    assert_rare(trial, 100)


@with_and_without_groups
def test_a_judge_that_guesses_is_at_chance(copies):
    group = numbers(20, copies)
    assert_rare(
        lambda rng: not Judgement(answers(noise(rng, 20, copies), group % 2, group), wb.Judge(), {}).fault,
        200,
    )


@with_and_without_groups
@pytest.mark.parametrize(
    ("kept", "wrong"), [(0, {"inverted", "bias", "little"}), (1, {"inverted", "removed", "weakened"})]
)
def test_switching_where_all_knowledge_goes_and_where_none_does(kept, wrong, copies):
    group = numbers(30, copies)

    def measured(rng):
        signal = 2 * (group % 2) - 1
        return switching(
            *(answers(each * signal + noise(rng, 30, copies), group % 2, group) for each in (1, kept))
        )

    results = [measured(np.random.default_rng(seed)) for seed in range(30)]
    assert_few([each.case in wrong for each in results])
    assert_few([misses(each.interval, stats.norm.sf(kept)) for each in results])


@with_and_without_groups
def test_transfer(copies):
    def trial(rng):
        found = wb.transfer(tiny.model(), {name: random_statements(rng, 30, copies) for name in "ab"})
        return (
            (found.at().outcome != "unclear").any()
            or "inverted" in found.verdict
            or "as well" in found.verdict
        )

    assert_rare(trial, 25)


@with_and_without_groups
@pytest.mark.filterwarnings("ignore:.*luck", "ignore:.*one class")
def test_the_luck_levels_of_a_map_and_of_a_detector(copies):
    def activations(rng):
        return wb.collect(tiny.model(), random_statements(rng, 40, copies))

    assert_rare(lambda rng: wb.probe(activations(rng)).above_luck.any(), 20)
    assert_rare(lambda rng: wb.fit_detector(tiny.model(), random_statements(rng, 30, copies)).above_luck, 20)


@pytest.mark.filterwarnings("ignore:.*luck", "ignore:.*ordinary texts")
@with_and_without_groups
def test_a_monitors_worst_rate(copies):
    model, rng = tiny.model(), np.random.default_rng(0)
    detector = wb.fit_detector(model, random_statements(rng, 30, 1))
    texts = random_statements(rng, 400, 1).frame["statement"].to_numpy()
    every = detector.score(model, texts.tolist())

    def trial(rng):
        monitor = detector.monitor(model, text=rng.choice(texts, 10).repeat(copies).tolist())
        return (every > monitor.threshold).mean() > monitor.worst_rate

    assert_rare(trial, 40)


@with_and_without_groups
def test_the_data_checks_baselines(copies):
    def trial(rng):
        rows = wb.check(random_statements(rng, 40, copies).to_frame()).baselines
        return (rows.score - rows.chance).abs().gt(rows.noise)[rows.baseline == "length"].any()

    assert_rare(trial, 30)
