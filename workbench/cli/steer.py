"""`workbench steer`."""

import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import workbench as wb
from workbench.cli import options, output
from workbench.storage.cache import digest

SHOWN_REPLIES = 3
STYLE_EXAMPLES = 64  # the most that the default scorer of style is fitted on


def steer(
    instruction: Annotated[str | None, Argument(help='How to write, such as "Talk like a pirate."')] = None,
    examples: Annotated[Path | None, Option(help="Prompts and replies. Default: model-written ones.")] = None,
    trait: Annotated[
        str | None, Option(help="A description or a classifier to look for. Default: the examples' style.")
    ] = None,
    prompts: Annotated[str | None, Option(help="Unseen prompts to appraise on: a name or a path.")] = None,
    quiz: Annotated[
        Path | None, Option(help="Questions and answers to keep. Default: built-in ones.")
    ] = None,
    out: options.Out = Path("runs/steer"),
    model: options.ModelName = None,
    system: options.System = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The longest reply.")] = 48,
    column: options.Columns = None,
    dtype: options.Dtype = "float32",
    device: options.Device = None,
    device_map: options.DeviceMap = None,
    seed: options.Seed = 0,
) -> None:
    """From an instruction or examples to a steering vector, its GGUF file, and the answers that it keeps."""
    if not (examples if instruction is None else instruction.strip()):
        raise ValueError('The instruction is empty; give one, such as "Talk like a pirate.", or --examples.')

    from workbench.data.replies import conversations, distinct_examples, read_replies
    from workbench.evaluate.arms import BASE
    from workbench.evaluate.generations import reply_prompt
    from workbench.evaluate.replies import ReplyScorer, style_scorer
    from workbench.methods.elicit import ReadAlike, whole_replies
    from workbench.report.appraisal import appraisal_page, readable
    from workbench.report.tables import write_tables
    from workbench.studies.appraisal import FEWEST_FOR_A_VERDICT, STEERED
    from workbench.studies.appraise import split_prompts, split_quiz

    given = None if examples is None else read_replies(examples, options.column_names(column) or {})
    asked = None if prompts is None else wb.read_text(prompts)
    if given is not None:
        distinct_examples(given)
    split_prompts(asked, None, set(), seed)
    questions = "quiz" if quiz is None else wb.read_quiz(quiz)
    _, reported = split_quiz(questions, set(), seed)
    ReplyScorer(len if trait is None else trait)(["Is each scorer to be had?"], ["Better to know it now."])
    loaded = wb.load(model, dtype=dtype, device=device, device_map=device_map)
    prompt = reply_prompt(loaded, None, system=system)
    run: dict[str, Any] = {"instruction": instruction, "trait": trait, "system": system, "seed": seed}
    run |= {"examples": None if given is None else digest(given.to_dict("list"))}
    run |= {"prompts": digest(asked), "quiz": reported.fingerprint, "max_new_tokens": max_new_tokens}
    writing: dict[str, Any] = {"prompt": prompt, "max_new_tokens": max_new_tokens}
    if quiz is not None:
        known = wb.quiz(loaded, reported, **writing).replies.query("right")["group"].nunique()
        if known < FEWEST_FOR_A_VERDICT:
            raise ValueError(
                f"The model gets {known} of the {len(reported)} questions that would be reported on right, "
                f"and {FEWEST_FOR_A_VERDICT} are needed to see what steering costs; give more or easier ones."
            )
    kept, path = out / "examples.csv", out / "vector.safetensors"
    if kept.exists():
        output.claim(out, "steer", loaded, **run)
        given = read_replies(kept) if given is None else given
    elif given is None:
        with warnings.catch_warnings(action="error", category=ReadAlike):
            given = read_replies(wb.elicit(loaded, str(instruction), trait=trait, **writing))
    scorer: Any = trait
    if trait is None:
        some = given.drop_duplicates()[:STYLE_EXAMPLES]
        scorer = style_scorer(some["reply"].tolist(), whole_replies(loaded, conversations(some), **writing))
    output.claim(out, "steer", loaded, **run)  # only now, so that a refused instruction leaves it free
    if not path.exists():
        write_tables(out, {"examples": given})
        wb.save(wb.imitate(loaded, given, start="all", prompt=prompt, seed=seed), path)  # as GGUF acts
    vector = wb.restore(path)
    wb.save(vector, out / "vector.gguf")

    wanted = {"trait": scorer, "instruction": instruction, "examples": given}
    found = wb.appraise(loaded, vector, asked, questions=questions, seed=seed, **wanted, **writing)
    rows = found.side_by_side()[:SHOWN_REPLIES][["Prompt", BASE, STEERED]].to_dict("records")
    findings = [
        "\n".join(found.findings),
        readable(found).to_string(index=False),
        *map(output.labelled, rows),
    ]
    findings.append(f"The vector is {path}, and for llama.cpp {out / 'vector.gguf'}")
    tables = {"results": found.table, "curve": found.curve, "replies": found.replies, "quiz": found.quiz}
    output.publish(out, appraisal_page(found), tables, *findings)
