"""Time the workbench beside its peers, with the same threads and dtype, and compare their answers.

Each part runs in a process of its own, our side first, so that the peak memory is ours alone.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch
from timing import MODEL, ROOT, Setup, apart

PARTS = {
    "generation": "generation.truthfulqa",
    "chat": "generation.chat",
    "scoring": "scoring.scoring",
    "gpt2": "scoring.gpt2",
    "gemma2": "scoring.gemma2",
    "sweep": "scoring.sweep",
    "probes": "probes.probes",
    "patching": "circuits.patching",
    "circuit": "circuits.circuit",
}
FOR_ANY_MODEL = ["generation", "chat", "scoring", "sweep", "probes"]
TABLE = ROOT / "figures" / "tables" / "speed" / "results.csv"
COLUMNS = ["work", "size", "against", "ours", "theirs", "ratio", "answers", "peak_gb"]


def random_llama_7b(folder: str) -> str:
    """Llama-2-7B's shape with random weights, and SmolLM2's tokenizer."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=4096)  # its defaults are the 7B's
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    tokenizer.save_pretrained(folder)
    return folder


def processor() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{named[1] if named else platform.processor()} ({torch.backends.cpu.get_cpu_capability()})"


def measure(part: str, setup: Setup) -> pd.DataFrame:
    start = time.perf_counter()
    try:
        lines = apart(PARTS[part], setup)
    except subprocess.CalledProcessError:  # its traceback is on the screen, and the other parts still count
        lines = [{"work": part, "answers": "failed"}]
    table = pd.DataFrame(lines, columns=COLUMNS)
    print(f"{part} took {time.perf_counter() - start:.0f} s\n{markdown(table)}", file=sys.stderr, flush=True)
    return table.assign(part=part)


def markdown(table: pd.DataFrame) -> str:
    headers = [name.capitalize() for name in COLUMNS]
    headers[3:5], headers[-1] = ["Ours (s)", "Theirs (s)"], "Peak (GB)"
    shown = table[COLUMNS].astype(object)
    return shown.where(shown.notna(), None).to_markdown(index=False, headers=headers, floatfmt=".3g")


def write(table: pd.DataFrame, path: Path) -> None:
    """Parts that were not run again keep their lines, each with the processor that it ran on."""
    if path.exists():
        earlier = pd.read_csv(path)
        table = pd.concat([earlier[~earlier["part"].isin(table["part"])], table])
    path.parent.mkdir(parents=True, exist_ok=True)
    table = table.sort_values("part", key=lambda parts: parts.map(list(PARTS).index), kind="stable")
    table.to_csv(path, index=False, float_format="%.4g")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; the default is all")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, whose ratios mean little")
    parser.add_argument("--model", default=MODEL, help="a chat model of the Llama kind")
    parser.add_argument("--data", default="truthfulqa")
    parser.add_argument("--llama-7b-shape", action="store_true", help="random weights in bfloat16, on a GPU")
    parser.add_argument("--csv", type=Path, help="by default, only a standard run writes the published table")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"there is no benchmark {unknown.pop()!r}; use any of {', '.join(PARTS)}")
    if given.llama_7b_shape and not torch.cuda.is_available():
        parser.error("--llama-7b-shape needs a CUDA GPU")
    threads = os.environ.setdefault("OMP_NUM_THREADS", str(min(2, os.cpu_count() or 1)))
    setup, start = Setup(given.model, data=given.data, quick=given.quick), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        if given.llama_7b_shape:
            setup = replace(setup, model=random_llama_7b(folder), dtype="bfloat16")
        parts = given.parts or (list(PARTS) if setup.model == MODEL else FOR_ANY_MODEL)
        table = pd.concat([measure(part, setup) for part in dict.fromkeys(parts)])
    minutes = (time.perf_counter() - start) / 60
    print(f"\n{processor()}, {threads} threads, {setup.dtype}, {minutes:.0f} minutes\n\n{markdown(table)}")
    if path := given.csv or (TABLE if setup == Setup() and not torch.cuda.is_available() else None):
        write(table.assign(processor=processor(), threads=threads, torch=torch.__version__), path)
    sys.exit(int(table["answers"].str.startswith("failed").any()))


if __name__ == "__main__":
    main()
