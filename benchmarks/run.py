"""Time the workbench beside its peers, in one process, with the same threads and dtype.

python benchmarks/run.py [scoring harness limit collect sweep generation probes]
"""

import argparse
import tempfile

import pandas as pd
import probes
import torch
from passes import Bench
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import workbench as wb
from workbench.model.classes import device_of
from workbench.storage.cache import Cache, default_folder
from workbench.studies.lab import Lab

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARTS = ("scoring", "harness", "limit", "collect", "sweep", "generation", "probes")
SAMPLES, SAMPLE_SIZE = 3, 35


def random_llama_7b(folder: str) -> str:
    """Llama-2-7B's shape with random weights, and SmolLM2's tokenizer."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=4096)  # its defaults are the 7B's
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@torch.no_grad()
def measure(name: str, dtype: torch.dtype, data: str, parts: list[str]) -> pd.DataFrame:
    model, questions = wb.load(name, dtype=dtype), wb.read_questions(data)
    plain = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device_of(model))
    # Two correct bfloat16 passes differ by tenths of a nat in an answer's sum.
    tolerance = 2e-3 if dtype == torch.float32 else 2.0
    bench = Bench(model, plain, AutoTokenizer.from_pretrained(name), wb.read_primer("qa"), tolerance)
    if {"sweep", "generation", "probes"} & set(parts):
        bench.activations = Lab(model, [], [], cache=Cache(default_folder())).activations(
            questions.split()[0]
        )
    bench.scoring(questions[:1])  # warms up both sides
    rows = probes.measure(bench.activations) if "probes" in parts else []
    for part in [part for part in parts if part != "probes"]:
        for seed in range(SAMPLES):
            rows += getattr(bench, part)(questions.sample(SAMPLE_SIZE, seed))
    table = pd.DataFrame(rows)
    table["speed_up"] = table["theirs_seconds"] / table["ours_seconds"]
    summary = {column: "max" if column == "difference" else "median" for column in table.columns[2:]}
    return table.groupby(["work", "against"], sort=False, as_index=False).agg(summary)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; the default is all")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--data", default="truthfulqa")
    parser.add_argument("--llama-7b-shape", action="store_true", help="random weights in bfloat16, on a GPU")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"there is no benchmark {unknown.pop()!r}")
    with tempfile.TemporaryDirectory() as folder:
        name, dtype = (
            (random_llama_7b(folder), torch.bfloat16)
            if given.llama_7b_shape
            else (given.model, torch.float32)
        )
        table = measure(name, dtype, given.data, given.parts or list(PARTS))
    print(
        f"{torch.get_num_threads()} threads, {dtype}; medians of {SAMPLES} samples of {SAMPLE_SIZE} questions"
    )
    print(table.to_markdown(index=False, floatfmt=".3g"))


if __name__ == "__main__":
    main()
