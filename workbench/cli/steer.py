"""`workbench steer`."""

import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from workbench.cli import options
from workbench.cli.files import printable

SHOWN_REPLIES = 3
STYLE_EXAMPLES = 64  # the most that the default scorer of style is fitted on


def steer(
    instruction: Annotated[
        str | None, Argument(help='How the model should write, such as "Talk like a pirate."')
    ] = None,
    examples: Annotated[
        Path | None,
        Option(help="A table of prompt and reply. Default: the model writes them from the instruction."),
    ] = None,
    trait: Annotated[
        str | None,
        Option(help="What to look for: a description or a classifier's name. Default: the examples' style."),
    ] = None,
    prompts: Annotated[str | None, Option(help="Unseen prompts to appraise on: a name or a path.")] = None,
    out: options.Out = Path("runs/steer"),
    model: options.ModelName = None,
    system: Annotated[str | None, Option(help="A system prompt for the chat template.")] = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The longest reply.")] = 48,
    column: options.Columns = None,
    dtype: options.Dtype = "float32",
    device: options.Device = None,
    device_map: options.DeviceMap = None,
    seed: Annotated[int, Option(min=0, help="Seeds the training and the controls.")] = 0,
) -> None:
    """From an instruction or examples to a steering vector, its GGUF file, and whether it beats a prompt."""
    from workbench.data import read_text
    from workbench.data.replies import conversations, read_replies
    from workbench.storage import folders, store
    from workbench.storage.cache import digest

    if not (examples if instruction is None else instruction.strip()):
        raise ValueError('The instruction is empty; give one, such as "Talk like a pirate.", or --examples.')
    folders.check_ours(out)
    given = None if examples is None else read_replies(examples, options.column_names(column) or {})
    asked = None if prompts is None else read_text(prompts)

    from workbench.evaluate.replies import ReplyScorer
    from workbench.evaluate.style import style_scorer
    from workbench.methods.elicit import ReadAlike, elicit, reply_prompt, whole_replies
    from workbench.methods.imitate import check_examples, imitate
    from workbench.model.identity import model_fingerprint
    from workbench.model.loading import load
    from workbench.report.appraisal import appraisal_page, readable
    from workbench.report.tables import write_tables
    from workbench.shipping.saving import restore, save
    from workbench.studies.appraise import BASE, STEERED, appraise, split_prompts

    if given is not None:
        check_examples(given)
    split_prompts(asked, None, set(), seed)
    ReplyScorer(len if trait is None else trait)(["Is each scorer to be had?"], ["Better to know it now."])
    loaded = load(model, dtype=dtype, device=device, device_map=device_map)
    prompt = reply_prompt(loaded, None, system=system)
    run: dict[str, Any] = {"command": "steer", "model": model_fingerprint(loaded), "prompts": digest(asked)}
    run |= {"instruction": instruction, "examples": None if given is None else digest(given.to_dict("list"))}
    run |= {"trait": trait, "system": system, "max_new_tokens": max_new_tokens, "seed": seed}
    writing: dict[str, Any] = {"prompt": prompt, "max_new_tokens": max_new_tokens}
    kept, path = out / "examples.csv", out / "vector.safetensors"
    if kept.exists():
        folders.claim(out, run)
        given = read_replies(kept) if given is None else given
    elif given is None:
        with warnings.catch_warnings(action="error", category=ReadAlike):
            given = read_replies(elicit(loaded, str(instruction), trait=trait, **writing))
    scorer: Any = trait
    if trait is None:
        some = given.drop_duplicates()[:STYLE_EXAMPLES]
        scorer = style_scorer(some["reply"].tolist(), whole_replies(loaded, conversations(some), **writing))
    folders.claim(out, run)  # only now, so that a refused instruction leaves the folder to the next one
    if not path.exists():
        write_tables(out, {"examples": given})
        save(imitate(loaded, given, prompt=prompt, seed=seed), path)
    vector = restore(path)
    save(vector, out / "vector.gguf")

    found = appraise(
        loaded, vector, asked, trait=scorer, instruction=instruction, examples=given, seed=seed, **writing
    )
    write_tables(out, {"results": found.table, "curve": found.curve, "replies": found.replies})
    store.write_text(out / "report.html", appraisal_page(found).html())
    for row in found.side_by_side()[:SHOWN_REPLIES].to_dict("records"):
        print(
            *(f"{name + ':':10}{printable(row[name])}" for name in ("Prompt", BASE, STEERED)),
            sep="\n",
            end="\n\n",
        )
    print(readable(found).to_string(index=False))
    print(f"\n{found.verdict}\n\nThe vector is {path}, and for llama.cpp {out / 'vector.gguf'}")
    print(f"The report is {out / 'report.html'}")
