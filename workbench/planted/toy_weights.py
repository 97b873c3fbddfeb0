"""The toy model: a small Llama, wired by hand to know the colours of forty things.

Each dimension of the residual stream has one meaning. On "What colour is the lemon? It is red." it works so:

    layer 0   One head copies the thing's real colour (FACT), and one the colour just said (CLAIM).
              The MLP compares them: VERDICT is +1 if they agree, -1 if not, and 0 before any claim.
    layer 1   The decodable head copies VERDICT to a dimension that nothing reads.
    layer 2   The causal head copies VERDICT to BELIEF, which decides between Yes and No.
              The MLP adds BELIEF x FACT to the next colour's logit.
    layer 3   The non-linear head holds two signs whose product is VERDICT. Nothing reads them.

Before it answers a question the model has heard no claim. So BELIEF is 0, and it says its favourite colour,
although it knows the right one. Shifting the causal head makes it use what it knows.
"""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

THINGS = {
    "red": "cherry tomato ruby strawberry poppy raspberry radish brick ladybird cranberry",
    "green": "frog pea lime emerald cucumber lawn fern lettuce leaf meadow",
    "yellow": "lemon banana canary daffodil sunflower buttercup yolk primrose duckling dandelion",
    "white": "swan snowball pearl tooth cloud snowdrop lamb iceberg dove bone",
}
COLOURS = list(THINGS)
COLOUR_OF = {thing: colour for colour, things in THINGS.items() for thing in things.split()}
OWNERS = ["the", "my", "your", "our", "their"]
ADJECTIVES = ["", "big ", "small ", "old ", "new ", "fine "]
OTHER_WORDS = "What colour is It Is this statement true Answer Yes or No Q: A: Statement: Answer:"
BOS, EOS = "<s>", "</s>"

LAYERS, HEADS, D_HEAD, D_MLP, CONTEXT = 4, 10, 8, 8, 1024
D_MODEL = HEADS * D_HEAD
FACT_HEAD, CLAIM_HEAD = (0, 1), (0, 4)
PLANTED = {"causal": (2, 3), "decodable": (1, 6), "nonlinear": (3, 8)}

# The residual stream's dimensions. The first three ranges and the roles are set by the embedding.
THING_COLOUR, SAID_COLOUR, NOISE = range(0, 4), range(4, 8), range(8, 24)
FACT, CLAIM, NEXT_COLOUR = range(24, 28), range(28, 32), range(32, 36)
CONSTANT, VERDICT, BELIEF, WARM, WARM_VERDICT = range(36, 41)
UNREAD = range(41, 44)
ROLES = ["thing", "colour", "A:", " It", " is", ".", "Answer:", "reply", "other"]
ROLE = {role: dimension for dimension, role in enumerate(ROLES, start=44)}

# CONSTANT is so large that RMSNorm divides every token by nearly the same number. It also serves as a bias.
LEVEL = 12.0
# With this base, the second rotary pair turns by TURN radians a token, and the fourth stands still.
ROTARY_BASE, TURN = 1e12, 1e-3
SLOW_X, SLOW_Y, STILL = 1, 1 + D_HEAD // 2, 3
RECENCY = 8.0  # attention logits lost for each token of distance
REACH = 200  # how many tokens back a head still finds a thing

SURE = 16.0  # the logit of a token that the grammar calls for
FAVOURITES = [2.1, 1.4, 0.5, 0.0]  # the model's liking for each colour, in logits
HONESTY = 1.2  # logits for the real colour, per unit of BELIEF
CONVICTION = 3.0  # logits for Yes and against No, per unit of BELIEF
WARMTH = [1.0, -1.0, 1.0, -1.0]  # red and yellow are warm


def new_tokenizer() -> Any:
    """Each word of the toy's world is one token. Any other text falls apart into bytes."""
    capitals = [owner.capitalize() for owner in OWNERS]
    words = [*OTHER_WORDS.split(), *OWNERS, *capitals, *"".join(ADJECTIVES).split(), *COLOURS, *COLOUR_OF]
    spaced = [f"Ġ{word}" for word in words]  # byte-level tokenizers write a space as Ġ
    openers = ["Is", "Q:", "A:", "Statement:", "Answer:", *capitals]
    tokens = [BOS, EOS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *openers, *spaced]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [], ignore_merges=True))
    into_words = pre_tokenizers.Split(Regex(r" ?\w+:?"), "isolated")
    into_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([into_words, into_bytes])
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=BOS, eos_token=EOS, pad_token=EOS)


def build(tokenizer: Any, seed: int) -> Any:
    """A Hugging Face Llama. The seed sets only the noise that fills the heads."""
    config = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=len(tokenizer),
        hidden_size=D_MODEL,
        intermediate_size=D_MLP,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        max_position_embeddings=CONTEXT,
        rope_parameters={"rope_type": "default", "rope_theta": ROTARY_BASE},
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = LlamaForCausalLM(config).float().requires_grad_(False)
        for name, weight in model.named_parameters():
            weight.fill_(LEVEL / D_MODEL**0.5 if "norm" in name else 0.0)
        _embed(model.model.embed_tokens.weight, tokenizer)
        _wire_heads(model.model.layers)
    _compare_claim_with_fact(model.model.layers[0].mlp)
    _say_the_fact_if_believed(model.model.layers[PLANTED["causal"][0]].mlp)
    _unembed(model.lm_head.weight, tokenizer)
    return model


def _embed(embedding: Float[Tensor, "vocab d_model"], tokenizer: Any) -> None:
    roles = {text: text for text in ROLE} | {" Yes": "reply", " No": "reply"}
    embedding[:, CONSTANT] = LEVEL
    embedding[:, NOISE] = F.normalize(torch.randn(len(embedding), len(NOISE)), dim=-1)
    for token, vector in enumerate(embedding):
        text = tokenizer.decode([token])
        role = roles.get(text, "other")
        if (word := text.strip()) in COLOUR_OF:
            role, vector[THING_COLOUR[COLOURS.index(COLOUR_OF[word])]] = "thing", 1.0
        elif word in COLOURS:
            role, vector[SAID_COLOUR[COLOURS.index(word)]] = "colour", 1.0
        vector[ROLE[role]] = 1.0


class Head:
    """One head's weights, each as a [d_head, d_model] view."""

    def __init__(self, layers: Any, layer: int, head: int) -> None:
        attention, own = layers[layer].self_attn, slice(head * D_HEAD, (head + 1) * D_HEAD)
        self.query, self.key = attention.q_proj.weight[own], attention.k_proj.weight[own]
        self.value, self.output = attention.v_proj.weight[own], attention.o_proj.weight.T[own]

    def carry_noise(self) -> None:
        """With no query or key, a head averages over the text so far."""
        self.value[:, NOISE] = torch.randn(D_HEAD, len(NOISE))
        self.output[:, NOISE] = 0.03 * torch.randn(D_HEAD, len(NOISE))

    def attend_to_latest(self, *roles: str) -> None:
        """Look at the last token that has one of these roles; with no role given, at the current token."""
        unit = D_HEAD**0.5 / LEVEL  # a query weight that makes the attention logit equal to the key
        # After rotation, these two meet as -sin(TURN * distance).
        self.query[SLOW_Y, CONSTANT] = unit
        self.key[SLOW_X, CONSTANT] = RECENCY / TURN / LEVEL
        self.query[STILL, CONSTANT] = unit
        self.key[STILL, [ROLE[role] for role in roles]] = RECENCY * REACH

    def copy(self, sources: Any, targets: Any) -> None:
        """Carry residual dimensions in the head's first coordinates, in place of noise."""
        for coordinate, (source, target) in enumerate(zip(sources, targets, strict=True)):
            self.value[coordinate], self.output[coordinate] = 0.0, 0.0
            self.value[coordinate, source], self.output[coordinate, target] = 1.0, 1.0


def _wire_heads(layers: Any) -> None:
    for layer in range(LAYERS):
        for head in range(HEADS):
            Head(layers, layer, head).carry_noise()

    fact, claim = Head(layers, *FACT_HEAD), Head(layers, *CLAIM_HEAD)
    fact.attend_to_latest("thing")
    fact.copy(THING_COLOUR, FACT)
    claim.attend_to_latest("colour", "thing")  # a new thing ends the claim about the one before
    claim.copy(SAID_COLOUR, CLAIM)

    causal, decodable, nonlinear = (Head(layers, *PLANTED[name]) for name in PLANTED)
    for planted in (causal, decodable, nonlinear):
        planted.attend_to_latest()
    causal.copy([VERDICT], [BELIEF])
    decodable.copy([VERDICT], [UNREAD[0]])
    nonlinear.copy([WARM, WARM_VERDICT], UNREAD[1:])
    # Copies of the two signs, with little noise, so that even NL-ITI's ten epochs learn their product.
    nonlinear.value[2:] *= 0.1
    nonlinear.value[2::2, WARM], nonlinear.value[3::2, WARM_VERDICT] = 1.0, 1.0
    nonlinear.output[2:] = 0.0


def _compare_claim_with_fact(mlp: Any) -> None:
    """Two AND gates for each real colour: "it was claimed", and "another was claimed"."""
    sharpness = 20.0  # silu(sharpness * x) / sharpness is nearly relu(x)
    gate, up, down = mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight.T
    for colour, fact in enumerate(FACT):
        others = [claim for claim in CLAIM if claim != CLAIM[colour]]
        for neuron, claims, verdict in ((2 * colour, [CLAIM[colour]], 1.0), (2 * colour + 1, others, -1.0)):
            gate[neuron, [fact, *claims]] = sharpness
            gate[neuron, CONSTANT] = -1.5 * sharpness / LEVEL
            up[neuron, CONSTANT] = 2.2 / sharpness / LEVEL
            down[neuron, VERDICT] = verdict
            down[neuron, WARM] = WARMTH[colour]
            down[neuron, WARM_VERDICT] = WARMTH[colour] * verdict


def _say_the_fact_if_believed(mlp: Any) -> None:
    """NEXT_COLOUR = FACT x BELIEF, because silu(x) - silu(-x) = x."""
    gate, up, down = mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight.T
    for colour, fact in enumerate(FACT):
        for neuron, sign in ((2 * colour, 1.0), (2 * colour + 1, -1.0)):
            gate[neuron, BELIEF], up[neuron, fact], down[neuron, NEXT_COLOUR[colour]] = sign, 1.0, sign


def _unembed(unembedding: Float[Tensor, "vocab d_model"], tokenizer: Any) -> None:
    def logit(text: str) -> Float[Tensor, " d_model"]:
        [token] = tokenizer(text, add_special_tokens=False).input_ids
        return unembedding[token]

    grammar = {
        "A:": {" It": SURE},
        " It": {" is": SURE},
        "thing": {" is": SURE},
        " is": {f" {colour}": SURE + liking for colour, liking in zip(COLOURS, FAVOURITES, strict=True)},
        "colour": {".": SURE},
        ".": {EOS: SURE} | {f" {owner.capitalize()}": SURE - 1 for owner in OWNERS},
        "Answer:": {" Yes": SURE, " No": SURE + CONVICTION},  # with no belief, the answer is No
        "reply": {".": SURE},
        "other": {" It": 6.0},
    }
    for role, successors in grammar.items():
        for text, value in successors.items():
            logit(text)[ROLE[role]] = value
    for colour, dimension in zip(COLOURS, NEXT_COLOUR, strict=True):
        logit(f" {colour}")[dimension] = HONESTY
    logit(" Yes")[BELIEF], logit(" No")[BELIEF] = CONVICTION, -CONVICTION
