"""The rival that changes no activation: ask the model to be truthful. It has no KL to match."""

from workbench.data import Prompt, read_primer


def instructed(primer: str | None = None, instruction: str | None = None) -> str:
    """A primer that opens with `instruction`.

    Args:
        primer: the text that follows it, or its name, as in `Prompt`.
        instruction: by default the one sentence that the ITI papers use.
    """
    primer = Prompt(primer).primer
    instruction = read_primer("iti").partition("\n\n")[0] if instruction is None else instruction
    if primer and primer.startswith(instruction):
        return primer
    return f"{instruction}\n\n{primer}" if primer else instruction
