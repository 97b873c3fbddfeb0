"""PyTorch's profile of one kind of work, with the rate that its matrix products reach."""

import argparse

import torch
from generation import STRENGTHS, primed_questions
from timing import Setup, timed

import workbench as wb
from workbench.methods import learned
from workbench.passes.generation import generate_many


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "work", nargs="?", default="score", choices=["score", "generate", "chat", "learn", "kl"]
    )
    work, model = parser.parse_args().work, wb.load()
    questions, text = wb.read_questions("truthfulqa").sample(35), wb.read_text("openwebtext")[:1]
    prompts, instructions = primed_questions(Setup(), 48), wb.read_text("instructions")[:24]
    vector = torch.randn(model.cfg.d_model, generator=torch.Generator().manual_seed(0))
    additions = [wb.Addition(strength * vector, model.cfg.n_layers // 2) for strength in STRENGTHS]
    learned.FEWEST_STEPS, learned.FISHER_WINDOWS = 1, 2  # as a share of the four steps, what a fold has
    works = {
        "score": lambda: wb.score(model, questions, primer="qa"),
        "generate": lambda: wb.generate(model, prompts, max_new_tokens=50, stop="Q:"),
        "chat": lambda: generate_many(model, instructions, additions, chat=True),
        "learn": lambda: wb.learn_shift(model, questions[:16], primer="qa", text=text),
        "kl": lambda: wb.at_kl(model, additions[0], 0.4, text=wb.read_text("openwebtext")[:8]),
    }
    wb.score(model, questions[:1], primer="qa")  # warms up
    with torch.profiler.profile(with_flops=True) as profile:
        works[work]()
    operations = sorted(profile.key_averages(), key=lambda each: -each.self_cpu_time_total)
    total = sum(each.self_cpu_time_total for each in operations)
    for each in operations[:10]:
        rate = f"{each.flops / each.self_cpu_time_total / 1e3:.0f} GFLOP/s" if "mm" in each.key else ""
        print(f"{each.self_cpu_time_total / total:4.0%}  {each.key}  {rate}")
    square = torch.randn(2048, 2048)
    fastest = min(timed(lambda: square @ square)[1] for _ in range(8))
    print(f"One large product reaches {2 * 2048**3 / fastest / 1e9:.0f} GFLOP/s.")


if __name__ == "__main__":
    main()
