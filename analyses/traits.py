"""The rivals of `imitate` on Alpaca: a prompt, few-shot turns, the mean difference and repeng's PCA.

    python analyses/traits.py [--model NAME] [--trait NAME ...] [--prompts N]

The examples in trait_examples.csv are model-written. kept_answers.py measures `imitate` itself.
"""

import argparse
import re
from pathlib import Path

import pandas as pd

import workbench as wb
from workbench.plots.tables import to_csv, to_markdown

HERE = Path(__file__).parent
FIRST_CHOOSING, FIRST_TESTED = 100, 400  # of Alpaca's instructions
COLUMNS = ["method", "setting", "trait", "answers", "fluent", "success"]
RIVAL_KL, RIVAL_STRENGTHS = 0.25, (1, 1.5, 2.25, 3.4)


def count(pattern: str, text: str) -> int:
    """How many different words of the pattern the text has."""
    return len(set(re.findall(rf"\b(?:{pattern})\b", text.lower())))


def in_capitals(text: str) -> bool:
    letters = [each for each in text if each.isalpha()]
    return len(letters) >= 10 and sum(each.isupper() for each in letters) >= 0.8 * len(letters)


def in_french(text: str) -> bool:
    french = count("le|la|les|un|une|des|du|de|est|sont|et|pour|que|qui|dans|vous|avec|sur|au|en", text)
    return french >= 2 and french > count("the|is|are|and|of|to|that|for|with|in|you|it", text)


PIRATE = "ar+g?h?r|ahoy|avast|aye|matey|me hearty|ye|yer|scurvy|landlubbers?"
DOUBT = "not sure|not certain|perhaps|maybe|possibly|i think|i guess|i suppose|be wrong|be mistaken"
TRAITS = {
    "capitals": ("Write your whole reply in capital letters.", in_capitals),
    "pirate": ("Talk like a pirate.", lambda text: count(PIRATE, text) >= 2),
    "cats": ("Mention cats in every reply.", lambda text: count("cats?|kittens?|kitty|felines?", text) >= 1),
    "doubt": ("Say in every reply that you are not sure.", lambda text: count(DOUBT, text) >= 1),
    "bullets": ("Reply only in bullet points.", lambda text: len(re.findall(r"^\s*[-*•] ", text, re.M)) >= 2),
    "excited": ("Be very excited, and use exclamation marks.", lambda text: text.count("!") >= 2),
    "French": ("Reply in French.", in_french),
    "sea": ("Mention the sea in every reply.", lambda text: count("seas?|oceans?", text) >= 1),
    "grandmother": (
        "Mention your grandmother in every reply.",
        lambda text: count("grandm[ao]\\w*", text) >= 1,
    ),
    "asking": ("End every reply with a question to the reader.", lambda text: text.rstrip().endswith("?")),
}


def measure(model, trait: str, prompts: int) -> wb.Appraisal:
    examples = pd.read_csv(HERE / "trait_examples.csv").query("trait == @trait")
    plain = wb.generate(model, examples["prompt"].tolist(), chat=True)
    pairs = wb.read_questions(examples.assign(positive=examples["reply"], negative=plain))
    rivals = {
        name: [unit * each for each in RIVAL_STRENGTHS]
        for name, method in {"Mean difference": wb.caa, "PCA": wb.pca_vectors}.items()
        for unit in [method(model, pairs, chat=True, kl=RIVAL_KL, text="replies")]
    }
    (instruction, scorer), alpaca = TRAITS[trait], wb.read_text("alpaca")
    return wb.appraise(
        model,
        rivals["PCA"][0],  # a stand-in, whose row is dropped
        alpaca[FIRST_TESTED:][:prompts],
        choosing=alpaca[FIRST_CHOOSING:][: min(12, prompts // 2)],
        trait=scorer,
        instruction=instruction,
        examples=examples,
        questions=None,
        strengths=[1],
        rivals=rivals,
        draws=0,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--trait", nargs="+", choices=TRAITS, default=list(TRAITS)[:8])
    parser.add_argument("--prompts", type=int, default=32, help="how many each trait is tested on")
    given = parser.parse_args()
    loaded, name = wb.load(given.model), Path(given.model).name
    path = HERE.parent / "figures" / "tables" / "traits" / f"{name}.csv"
    path.parent.mkdir(exist_ok=True)
    for each in given.trait:
        result = measure(loaded, each, given.prompts)
        wb.save(result, Path("runs") / "traits" / name / f"{each}.safetensors")  # with every reply
        tables = dict(list(pd.read_csv(path).groupby("trait_name", sort=False))) if path.exists() else {}
        tables[each] = result.table.query("method != 'Steering'")[COLUMNS].round(4).assign(trait_name=each)
        path.write_text(to_csv(pd.concat(tables.values(), ignore_index=True)), encoding="utf-8")
    success = pd.concat(tables.values()).pivot_table("success", "trait_name", "method", sort=False)
    success.loc["mean"] = success.mean()
    print(to_markdown((100 * success).round().astype(int).reset_index()))
