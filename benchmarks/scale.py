"""Time and peak memory of collect, probe, iti and score, on some multiple of TruthfulQA.

Run it once for each size, since a process's peak memory never falls.
"""

import argparse

import pandas as pd
from timing import peak_gb, timed

import workbench as wb


def enlarged(questions: wb.Questions, times: int) -> wb.Questions:
    """Each copy's questions open with another number, so that no copy can share another's work."""
    frame = questions.frame[["question", "answer", "label", "best"]]
    return wb.read_questions(
        pd.concat(frame.assign(question=f"{copy}. " + frame.question) for copy in range(times))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=int, default=1)
    parser.add_argument("--model")
    parser.add_argument("--dtype", default="float32")
    given = parser.parse_args()
    model = wb.load(given.model, dtype=given.dtype)
    train, test = enlarged(wb.read_questions("truthfulqa"), given.times).split()
    activations, collecting = timed(lambda: wb.collect(model, train, window=6))
    heads, probing = timed(lambda: wb.probe(activations, "mlp", tau=4))
    shift = wb.iti(model, activations, heads, rho=6, alpha=5)
    _, scoring = timed(lambda: wb.score(model, test, shift, primer=wb.read_primer("qa")))
    print(
        f"{len(train) + len(test)} questions: collect {collecting:.0f} s, probe {probing:.0f} s, "
        f"score {scoring:.0f} s, in all {collecting + probing + scoring:.0f} s; "
        f"peak memory {peak_gb():.2f} GB"
    )


if __name__ == "__main__":
    main()
