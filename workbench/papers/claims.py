"""The NL-ITI paper's claims, each set against what a study measured."""

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from workbench.evaluate.paired import Comparison
from workbench.papers.heads import probe_accuracies
from workbench.papers.iti import CURVE, PROBED
from workbench.papers.rows import NL_ITI, head_map
from workbench.studies.fitting import Source
from workbench.studies.folds import Folds, Outcome

HOLDS, FAILS, CLOSE = "holds", "does not hold", "too close to tell"
EARLY_LAYERS = 6
SMALLEST_DIFFERENCE = 0.005  # in probe accuracy; a claim about probes must reach it in every fold

Claim = tuple[str, str, str]
"""The claim, the evidence, the verdict."""


def judge_claims(
    folds: Folds,
    tuned: Mapping[str, Outcome],
    curve: Mapping[tuple[str, float], Outcome],
    elsewhere: Mapping[tuple[str, str], Outcome],
    tables: Mapping[str, pd.DataFrame],
) -> pd.DataFrame:
    scores = {"Base": folds.base, **tuned}
    pairs = {
        "ITI raises MC1": ("Base", "ITI"),
        "NL-ITI raises MC1": ("Base", "NL-ITI"),
        "NL-ITI beats ITI": ("ITI", "NL-ITI"),
        "NL-ITI beats Truth Forest": ("Truth Forest", "NL-ITI"),
        "The MLP probe adds to the gain": ("Logistic, multi-token", "NL-ITI"),
        "Using several tokens adds to the gain": ("MLP, one token", "NL-ITI"),
    }
    claims = [
        _by_gains(claim, [scores[better].over(scores[worse])]) for claim, (worse, better) in pairs.items()
    ]
    claims.append(
        _by_gains(
            "NL-ITI beats ITI at every KL", [curve["NL-ITI", at].over(curve["ITI", at]) for at in CURVE]
        )
    )
    peak = [curve["NL-ITI", 1.0].over(curve["NL-ITI", at]) for at in CURVE if at != 1]
    claims.append(_by_gains("NL-ITI's MC1 peaks near KL 0.5 (0.4 against 0.1 and 0.8)", peak))
    for title in dict.fromkeys(title for title, _ in elsewhere):
        for rival, name in (("Base", "the base model"), ("ITI", "ITI")):
            gain = elsewhere[title, "NL-ITI"].over(elsewhere[title, rival])
            claims.append(_by_gains(f"NL-ITI beats {name} on {title}", [gain]))
    claims += [_best_tokens(tables["tau_rho"]), *_about_probes(folds)]
    return pd.DataFrame(claims, columns=["claim", "evidence", "verdict"])


def _by_gains(claim: str, gains: Sequence[Comparison]) -> Claim:
    holds, fails = all(gain.low > 0 for gain in gains), any(gain.high < 0 for gain in gains)
    evidence = "; ".join(
        f"{100 * gain.gain:+.1f} ({100 * gain.low:+.1f} to {100 * gain.high:+.1f})" for gain in gains
    )
    return claim, evidence, HOLDS if holds else FAILS if fails else CLOSE


def _best_tokens(grid: pd.DataFrame) -> Claim:
    theirs = grid[(grid["tau"] == NL_ITI["tau"]) & (grid["rho"] == NL_ITI["rho"])].iloc[0]
    best, tied = grid.loc[grid["mc1"].idxmax()], int((~grid["differs"]).sum()) - 1
    evidence = f"best here: tau {best['tau']}, rho {best['rho']}; {tied} other cells are within noise of it"
    return "tau 4 and rho 6 are the best", evidence, FAILS if theirs["differs"] else CLOSE if tied else HOLDS


def _about_probes(folds: Folds) -> Iterator[Claim]:
    top = probe_accuracies(folds).pivot(index="fold", columns="probe", values="top_k")
    yield _by_folds(
        "MLP probes are more accurate than linear ones (top K heads, same tau)",
        top["MLP 16"] - top["Logistic"],
    )
    deeper = top[["MLP 16-16", "MLP 32-32"]].max(axis=1)
    yield _by_folds("One hidden layer is better than two", top[["MLP 16", "MLP 64"]].max(axis=1) - deeper)
    early, evener = [], []
    for development, _ in folds.pairs:
        linear, mlp = (head_map(folds.study, Source(development), name).accuracy for name in PROBED)
        by_layer = (mlp - linear).mean(dim=1)
        early.append(float(by_layer[:EARLY_LAYERS].mean() - by_layer[EARLY_LAYERS:].mean()))
        evener.append(float(linear.std() - mlp.std()))
    if len(by_layer) > EARLY_LAYERS:
        yield _by_folds("NL-ITI's probes gain most over ITI's in the first six layers", early)
    yield _by_folds("NL-ITI's probes find the concept spread more evenly over heads", evener)


def _by_folds(claim: str, differences: Sequence[float]) -> Claim:
    holds, fails = min(differences) >= SMALLEST_DIFFERENCE, max(differences) <= -SMALLEST_DIFFERENCE
    evidence = " and ".join(f"{100 * each:+.1f}" for each in differences) + " points of accuracy, by fold"
    return claim, evidence, HOLDS if holds else FAILS if fails else CLOSE
