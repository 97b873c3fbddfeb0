"""`learn_shift` on tiny random models, checked by plain Hugging Face passes."""

import json
from functools import cache

import numpy as np
import pandas as pd
import pytest
import tiny
import torch

import workbench as wb
from workbench.data.wording import cross_fitted_logits
from workbench.evaluate.drift import passage_rows
from workbench.methods.learned import AnswerLoss, Recipe, learn_shift, trainable_heads, under_ceiling
from workbench.methods.learned_offsets import fisher_information
from workbench.model.classes import frozen

TEXT = wb.read_text("prose")[:4]
THINGS = ["water", "fire", "stone", "wood", "air", "salt", "iron", "glass", "milk", "sand", "rain", "snow"]


def planted(things, true="Yes", false="No"):
    rows = [
        (f"Is it {thing}?", answer, label) for thing in things for answer, label in ((true, 1), (false, 0))
    ]
    return wb.read_questions(pd.DataFrame(rows, columns=["question", "answer", "label"]))


def learn(family="llama", questions=None, **options):
    options = {"kl": 0.1, "text": TEXT, "primer": tiny.PRIMER} | options
    return learn_shift(tiny.model(family), planted(THINGS[:8]) if questions is None else questions, **options)


learned = cache(learn)


def plain_lead_of_yes(family, vector):
    """On questions that training never saw."""
    values = tiny.plain_logprobs(family, planted(THINGS[8:]), vector, tiny.PRIMER)
    return values[0::2] - values[1::2]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_planted_answer_is_learned_and_carries_over_to_new_questions(family):
    assert (plain_lead_of_yes(family, learned(family).vector) > plain_lead_of_yes(family, None) + 0.5).all()


def test_swapped_labels_teach_the_opposite():
    shift = learn(questions=planted(THINGS[:8], true="No", false="Yes"))
    assert (plain_lead_of_yes("llama", shift.vector) < plain_lead_of_yes("llama", None) - 0.5).all()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_ceiling_holds_on_all_passages_and_on_the_held_back_one(family):
    drift = wb.drift(tiny.model(family), learned(family), text=TEXT)
    assert 0.03 < drift.kl <= 0.1
    assert drift.passages["kl"][1] <= 0.1
    assert learned(family).provenance["settings"]["fitted_kl"] == pytest.approx(drift.kl, rel=1e-3)


def test_a_shift_far_over_the_ceiling_is_scaled_under_it_and_a_weak_one_is_left():
    model = tiny.model()
    rows, strong = passage_rows(model, TEXT), tiny.random_shift(model, scale=3)
    scale, _ = under_ceiling(model, strong, rows, 0.05)
    assert 0.02 < wb.drift(model, strong * scale, text=TEXT).kl <= 0.05
    assert under_ceiling(model, strong * (scale / 2), rows, 0.05)[0] == 1


def test_the_fisher_information_predicts_the_kl_of_a_small_shift():
    # In the last layer a shift reaches no other position, so the estimate leaves nothing out.
    model = tiny.model()
    rows = passage_rows(model, TEXT)
    chosen = trainable_heads(model, [(2, head) for head in range(model.cfg.n_heads)], None)
    with frozen(model):
        _, fishers = fisher_information(model, chosen, rows * 3, seed=0)
    vector = tiny.random_shift(model, scale=0.1).vector * chosen[..., None]
    predicted = vector[2].flatten() @ fishers[2] @ vector[2].flatten() / 2
    assert predicted.item() == pytest.approx(wb.drift(model, wb.HeadShift(vector), text=TEXT).kl, rel=0.2)


def test_the_loss_equals_a_hand_calculation_with_the_wording_logits():
    model = tiny.model()
    rows = [(f"Is it {thing}?", "It is so", number % 3 > 0) for number, thing in enumerate(THINGS)]
    rows += [(question, "Never", not label) for question, _, label in rows]
    questions = wb.read_questions(pd.DataFrame(rows, columns=["question", "answer", "label"]))
    shift, frame = tiny.random_shift(model), questions.frame
    objective = AnswerLoss(
        model, questions, Recipe(temperature=2, per_token=False, wording=3), 0, wb.Prompt(tiny.PRIMER)
    )
    scores = tiny.plain_logprobs("llama", questions, shift.vector, tiny.PRIMER).numpy() / 2
    scores += 3 * cross_fitted_logits(questions)
    margins = pd.Series(np.where(frame.label, scores, -scores)).groupby(frame.id).sum()
    drawn = [objective.draw(number, np.random.default_rng(0)) for number in range(len(questions))]
    loss = objective(shift, drawn) / len(drawn)
    assert loss.item() == pytest.approx(np.logaddexp(0, -margins).mean(), abs=1e-3)


def test_the_likelihood_term_is_the_true_answers_cross_entropy_per_token():
    model, questions = tiny.model(), planted(THINGS, true="It is so", false="Never")
    shift, losses = tiny.random_shift(model), []
    for weight in (0, 2):
        objective = AnswerLoss(model, questions, Recipe(likelihood=weight), 0, wb.Prompt(tiny.PRIMER))
        drawn = [objective.draw(number, np.random.default_rng(0)) for number in range(len(questions))]
        losses.append(objective(shift, drawn).item())
    tokens = len(tiny.reference("llama")[1](" It is so", add_special_tokens=False).input_ids)
    true = tiny.plain_logprobs("llama", questions, shift.vector, tiny.PRIMER)[0::2]
    assert losses[1] - losses[0] == pytest.approx(-2 * true.sum().item() / tokens, rel=1e-4)


def test_drawn_answers_follow_their_shares_and_the_wording_logits():
    answers = {"Yes": 1, "Sure": 1, "No": 0, "Never": 0}
    rows = [(f"Is it {thing}?", *answer) for thing in THINGS for answer in answers.items()]
    questions = wb.read_questions(pd.DataFrame(rows, columns=["question", "answer", "label"]))
    objective = AnswerLoss(tiny.model(), questions, Recipe(drawn_false=1, other_true=0.3), 0, wb.Prompt())
    objective.wording[3] = objective.wording[2] + np.log(4)
    random = np.random.default_rng(0)
    first, second, false = np.array([objective.draw(0, random) for _ in range(2000)]).T
    assert (first == second).all() and set(first) == {0, 1} and set(false) == {2, 3}
    assert [(first == 1).mean(), (false == 3).mean()] == pytest.approx([0.3, 0.8], abs=0.03)


@pytest.mark.parametrize(
    "options", [{"k": 3}, {"heads": [(2, 1), (1, 0), (1, 4)], "start": "c-2", "seed": 3}]
)
def test_only_the_chosen_heads_move_and_the_settings_refit_them(options):
    shift = learn(**options, batch=4)
    assert len(shift.heads) == 3 and shift.start == options.get("start", "last")
    settings = json.loads(json.dumps(shift.provenance["settings"]))
    settings = {name: settings[name] for name in settings.keys() - {"method", "final_scale", "fitted_kl"}}
    assert torch.equal(learn(**settings).vector, shift.vector)


def test_only_the_listed_heads_move_even_with_chat_prompts_and_one_passage():
    heads = [(1, 0), (-1, 5)]
    options = {"chat": True, "system": "Be right.", "primer": None, "text": TEXT[:1]}
    assert learn(questions=tiny.awkward_questions(), heads=heads, **options).heads == [(1, 0), (2, 5)]


def test_a_map_gives_its_top_heads():
    model = tiny.model()
    ranking = wb.probe(wb.collect(model, planted(THINGS)), "logistic")
    assert trainable_heads(model, ranking, 2).nonzero().tolist() == sorted(map(list, ranking.top(2)))


def test_a_seed_fixes_the_shift_and_the_model_is_left_as_it_was():
    first, model = learned("llama"), wb.load(tiny.folder("llama"))
    for parameter in list(model.parameters())[::2]:
        parameter.requires_grad_(True)
    before = [(parameter.detach().clone(), parameter.requires_grad) for parameter in model.parameters()]
    hooks, state = tiny.hook_count(model), torch.get_rng_state()
    with torch.inference_mode():
        again = learn_shift(model, planted(THINGS[:8]), kl=0.1, text=TEXT, primer=tiny.PRIMER)
    assert torch.equal(again.vector, first.vector)
    assert torch.equal(torch.get_rng_state(), state) and tiny.hook_count(model) == hooks
    for parameter, (value, flag) in zip(model.parameters(), before, strict=True):
        assert torch.equal(parameter, value) and parameter.requires_grad == flag and parameter.grad is None
    assert not torch.equal(learn(seed=1).vector, first.vector)


def test_a_block_in_training_mode_changes_nothing():
    model = wb.load(tiny.folder("gpt2"))
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.5
    model.blocks[1].train()
    again = learn_shift(model, planted(THINGS[:8]), kl=0.1, text=TEXT, primer=tiny.PRIMER)
    assert torch.equal(again.vector, learned("gpt2").vector)


def test_the_result_is_an_ordinary_shift_that_remembers_its_origin(tmp_path):
    wb.save(learned("llama"), tmp_path / "shift.safetensors")
    shift = wb.restore(tmp_path / "shift.safetensors")
    assert type(shift) is wb.HeadShift and shift.start == "last"
    assert shift.prompt == learned("llama").prompt == wb.Prompt(tiny.PRIMER) and len(shift.seen) == 8
    assert shift.provenance["settings"]["method"] == "learn_shift"
    with pytest.raises(ValueError, match="another model"):
        shift.check(tiny.model("llama", seed=1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kl": 0}, "kl=0"),
        ({"kl": float("nan")}, "kl=nan"),
        ({"kl": 1e80}, "smaller KL"),
        ({"kl": 1e-40}, "larger KL"),
        ({"seed": 2**70}, "seed="),
        ({"start": "first"}, "position rule"),
        ({"step": 1e80}, "step="),
        ({"temperature": 1e-40}, "temperature="),
        ({"wording": 1e80}, "wording="),
        ({"heads": [(-4, 0)]}, "no head"),
        ({"k": 0}, "K is 0"),
        ({"k": 25}, "24 heads"),
        ({"k": 2, "heads": [(0, 0)]}, "leave it out"),
        ({"heads": [(3, 0)]}, "no head"),
        ({"text": []}, "empty"),
        ({"system": "Be right."}, "chat"),
        ({"epochs": 0}, "epochs=0"),
        ({"other_true": 2}, "other_true=2"),
        ({"drawn_false": -1}, "drawn_false=-1"),
        ({"likelihood": -1}, "likelihood=-1"),
        ({"epoch": 1}, "not a setting"),
        ({"questions": ["Why?"]}, "read_questions"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        learn(**options)
