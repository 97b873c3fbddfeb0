"""Made-up tables in the shapes that the figures take."""

import numpy as np
import pandas as pd

from workbench import plots


def accuracy(layers=30, heads=9, seed=0):
    depth = np.sin(np.linspace(0.2, 2.6, layers))[:, None]
    return 0.5 + 0.3 * depth * np.random.default_rng(seed).uniform(-0.1, 1, (layers, heads))


def best_heads(values, count):
    return [divmod(int(index), values.shape[1]) for index in np.argsort(-values, axis=None)[:count]]


def heads(layers=30, per_layer=9):
    rows = []
    for seed, method in enumerate(["ITI", "NL-ITI"]):
        values = accuracy(layers, per_layer, seed)
        best = best_heads(values, max(1, values.size // 22))
        rows += [(method, *place, value, place in best) for place, value in np.ndenumerate(values)]
    return pd.DataFrame(rows, columns=["method", "layer", "head", "accuracy", "chosen"])


def causal():
    frame = heads().query("method == 'ITI'")[["layer", "head", "accuracy"]]
    return frame.assign(effect=np.random.default_rng(0).laplace(0, 0.01, len(frame)))


def curves():
    rows = []
    for dataset, base in [("TruthfulQA", 0.24), ("OpenBookQA", 0.31)]:
        rows.append((dataset, "Base", 0, base))
        for method, slope in [("ITI", 0.08), ("NL-ITI", 0.14), ("Random", 0.01)]:
            rows += [(dataset, method, kl, base + slope * kl * (1.5 - kl)) for kl in (0.8, 0.1, 0.4)]
    frame = pd.DataFrame(rows, columns=["dataset", "method", "kl", "mc1"])
    return frame.assign(low=frame["mc1"] - 0.02, high=frame["mc1"] + 0.03)


def tau_rho():
    rows = [(tau, rho, 0.24 + tau / 200 + rho / 1000, tau == 1) for tau in (4, 1, 8) for rho in (1, 6, 10)]
    return pd.DataFrame(rows, columns=["tau", "rho", "mc1", "differs"])


def probe_sizes():
    probes = ["Logistic", "MLP, 16", "MLP, 64", "MLP, 64 × 64"]
    best = np.array([0.77, 0.79, 0.81, 0.8])
    return pd.DataFrame({"probe": probes, "best": best, "top_k": best - 0.03, "mean": best - 0.14})


def gains(methods=("ITI", "NL-ITI", "Truth Forest, mean difference", "Random")):
    gain = np.linspace(0.06, 0, len(methods))
    return pd.DataFrame({"method": methods, "gain": gain, "low": gain - 0.02, "high": gain + 0.01})


def candidates():
    rows = [(layer, -back, 3 * np.sin(layer / 13) / back) for layer in range(32) for back in (1, 2, 3)]
    frame = pd.DataFrame(rows, columns=["layer", "position", "separation"])
    short = frame["separation"].where(frame["separation"] > 2.85)
    return frame.assign(
        chosen=short == short.max(), ablation_margin=3.5 - short, addition_margin=short - 1, kl=short / 90
    )


def cones():
    rows = [
        ("Cone", size, 1 - size / 100, 1 - size / 20, 1.0, size / 80, size / 45, size == 5)
        for size in range(1, 6)
    ]
    rows += [
        ("DIM", 1, 0.04, 0.04, 0.04, 0.02, 0.02, False),
        ("Random", 1, 0.01, 0.0, 0.03, 0.002, 0.004, False),
        ("Yes-No direction", 1, 1.0, 1.0, 1.0, 0.8, 0.8, True),
        ("Inverting direction", 1, 0.93, 0.93, 0.93, 0.04, 0.04, False),
    ]
    columns = ["method", "size", "asr", "asr_min", "asr_max", "kl", "kl_worst", "rejected"]
    return pd.DataFrame(rows, columns=columns)


def cosines():
    rows = [(size, i, 0.3 / i - 0.1, 0.026, size == 5) for size in range(1, 6) for i in range(1, size + 1)]
    return pd.DataFrame(rows, columns=["size", "vector", "cosine", "chance", "rejected"])


def projection():
    label, noise = np.arange(80) % 2, np.random.default_rng(0).normal(size=(2, 80))
    text = [f"Statement {number}" for number in range(80)]
    return pd.DataFrame({"x": noise[0] + 3 * label, "y": noise[1], "label": label, "text": text})


def transfer(topics=("cities", "negated cities", "animals", "elements", "inventors")):
    rows = [
        (a, b, 1 - abs(i - j) / 5 + i / 100 - 0.05)
        for i, a in enumerate(topics)
        for j, b in enumerate(topics)
    ]
    return pd.DataFrame(rows, columns=["train", "test", "value"])


def patching(count=12):
    tokens = 2 * [
        "<|im_start|>",
        "The",
        "city",
        "of",
        "Paris → Rome",
        "is",
        "in",
        "France",
        ".",
        "True",
        "?",
        "Answer",
    ]
    effect = np.random.default_rng(0).laplace(0, 0.15, (30, count))
    return plots.patching_map(effect, tokens[:count], title="Patching resid, exact")


def dose():
    rows = [
        (name, at, slope * at, at**2 / 4)
        for name, slope in [("Steering", 0.1), ("Random", 0)]
        for at in (-2, -1, 0, 1, 2)
    ]
    frame = pd.DataFrame(rows, columns=["method", "strength", "gain", "kl"])
    return frame.assign(low=frame["gain"] - 0.02, high=frame["gain"] + 0.03)
