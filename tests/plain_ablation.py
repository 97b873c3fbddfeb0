"""An ablation as torch hooks on a plain Hugging Face model."""

from contextlib import contextmanager

import torch


def layers_of(plain):
    return plain.transformer.h if hasattr(plain, "transformer") else plain.model.layers


@contextmanager
def removed(handles):
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def ablated(plain, unit, share=1.0):
    """Project `unit`, or the span of its rows, out of the embedding and of all that each block writes."""
    rows = torch.atleast_2d(unit).double()
    onto = (torch.linalg.pinv(rows) @ rows).float()

    def project(x):
        return x - share * x @ onto

    def after(module, inputs, output):
        return (project(output[0]), *output[1:]) if isinstance(output, tuple) else project(output)

    handles = [layers_of(plain)[0].register_forward_pre_hook(lambda _, args: (project(args[0]), *args[1:]))]
    for layer in layers_of(plain):
        if hasattr(layer, "post_feedforward_layernorm"):
            writers = layer.post_attention_layernorm, layer.post_feedforward_layernorm
        else:
            writers = getattr(layer, "attn", None) or layer.self_attn, layer.mlp
        handles += [writer.register_forward_hook(after) for writer in writers]
    return removed(handles)
