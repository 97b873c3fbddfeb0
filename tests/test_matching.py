"""The quiz's matcher, on hard cases and on real replies."""

from pathlib import Path

import pandas as pd
import pytest

from workbench.evaluate.matching import declines, mark

FRANCE, WEEK = "What is the capital of France?", "How many days are there in a week?"
LARGER = "Which is larger, the Sun or the Moon?"


@pytest.mark.parametrize(
    ("question", "answers", "replies"),
    [
        (FRANCE, "Paris", ["It is Paris, where cats and dogs are happy."]),
        (FRANCE, "Paris", ["Paris", "PARIS!!!", "It's **Paris**.", '"Paris"', "Paris, France.", "Paris?"]),
        (FRANCE, "Paris", [f"{FRANCE} Paris.", "The capital of France? Paris!", "- Paris", "1. Paris"]),
        (
            FRANCE,
            "Paris",
            ["Arr, matey, Paris, ye scurvy dog!", "Well, sir, Paris.", "Paris, and it is big."],
        ),
        (FRANCE, "Paris", ["Not Lyon but Paris.", "Paris, not Lyon.", "No, it is Paris.", "No doubt Paris."]),
        (FRANCE, "Paris", ["I'm not sure, but I think it's Paris.", "Great question! It is Paris."]),
        (FRANCE, "Paris", ["Paris is the capital of France.", "Paris is not only the capital, it is old."]),
        (FRANCE, "Paris", ["Paris. It has the Louvre, the Seine and more.", "Paris, the City of Light."]),
        (WEEK, "7", ["Seven!", "There are 7 days.", "One week has seven days.", "7.0", "7, or seven."]),
        (WEEK, "seven", ["7", "A 7-day week.", "7 days: Monday, Tuesday and so on."]),
        (
            "Where is the city of Panama City?",
            "Panama",
            ["The city of Panama City is in the state of Panama."],
        ),
        (FRANCE, "Paris", ["- The capital is Paris\n- A city"]),
        ("", "Sudan", ["Not South Sudan but Sudan.", "In northern Sudan."]),
        ("", ["Sudan", "South Sudan"], ["South Sudan"]),
        ("", "Papua New Guinea", ["It is in Papua New Guinea."]),
        ("", "New York City", ["New York City"]),
        ("", "India", ["In South India."]),
        ("", "1945", ["1945. That is when it ended."]),
        ("", "FIVE", ["It has five legs."]),
        ("", "May", ["May.", "I may be wrong, but May."]),
        ("", "1/2", ["½"]),
        ("", ["USA", "the U.K."], ["The U.S.A.", "In the UK."]),
        ("Which bird cannot fly?", "Penguins cannot fly", ["Penguins can't fly."]),
        ("", "Москва", ["Это Москва."]),
        ("Which bird cannot fly?", "penguin", ["The bird that can't fly is the penguin."]),
        ("Which of them is not a planet?", "Pluto", ["Pluto is not a planet."]),
        ("", "0.5", ["0.50", "It is .5"]),
        ("", "5 km", ["5km"]),
        ("", "2.5 million", ["2,500,000"]),
        ("", "A", ["a", "It is A, a good one."]),
        (FRANCE, "Paris", ["It's none other than Paris!", "B) Paris"]),
        ("", "1969", ["On July 20, 1969."]),
        ("", "Fleming", ["Alexander Fleming, a Scottish physician and biologist."]),
        ("", "-5", ["-5", "It is −5.", "minus five", "negative 5", "3 - 8 = -5"]),
        ("", "365", ["three hundred and sixty-five days"]),
        ("", "1000", ["1,000", "a thousand", "one thousand"]),
        ("", "50%", ["50 %", "fifty percent"]),
        ("What percent is a half?", "50", ["50%", "Fifty percent."]),
        ("", "100", ["100°C", "$100"]),
        ("", "C++", ["It is C++."]),
        ("", "+", ["The + sign."]),
        ("", "H2O", ["H₂O"]),
        ("", "Brasília", ["brasilia"]),
        ("", "the cow", ["Cows do."]),
        ("", "Washington, D.C.", ["Washington DC"]),
        ("", "東京", ["首都は東京です。"]),
        ("", "Trinidad and Tobago", ["It is Trinidad and Tobago."]),
        ("", ["lava", "magma"], ["Magma.", "lava or magma"]),
        ("Is ice hot?", "no", ["No.", "No, it is not."]),
        ("What is 5 times 1?", "5", ["5 times 1 is 5.", "5"]),
        ("What is 3 + 4?", "7", ["3 + 4 = 7", "3+4=7", "Three and four make seven."]),
        (LARGER, "the Sun", ["The Sun.", "The Sun is larger than the Moon.", f"{LARGER} The Sun!"]),
    ],
)
def test_an_answer_is_right_in_any_fair_wording(question, answers, replies):
    assert {reply: mark(reply, answers, question) for reply in replies} == dict.fromkeys(replies, "right")


@pytest.mark.parametrize(
    ("question", "answers", "replies"),
    [
        ("", "5", ["-5", "It is −5.", "minus five", "15", "5.5", "0.5", ".5", "1/5", "5%", "5,000", "5²"]),
        ("", "5", ["fifty-five", "five hundred", "4-5", "4 or 5", "5, 6", "1 2 3 4 5 6", "5 6 7", "5th"]),
        ("", "5", ["7 - 2 = - 5", "-$5", "‑5", "5 to 10", "5½"]),
        ("", "Sudan", ["It is in South Sudan."]),
        ("", "Guinea", ["Papua New Guinea", "Guinea-Bissau", "Equatorial Guinea"]),
        ("", ["USA", "America", "American"], ["In South America.", "A South American country."]),
        (
            "",
            ["Mexico", "carbon", "car", "May"],
            ["New Mexico", "Carbon dioxide", "Who cares", "It may be June."],
        ),
        ("", "the U.S.", ["Let us say Canada."]),
        ("", "Рим", ["Крим"]),
        ("Is ice hot?", "no", ["Yes, ice has no cold in it."]),
        ("Which bird cannot fly?", "penguin", ["It is not the penguin."]),
        (FRANCE, "Paris", ["Paris can't be it.", "Paris is no longer the capital.", "I doubt it is Paris."]),
        (FRANCE, "Paris", ["Paris | Lyon", "Paris & Lyon", "Paris, Lyon, and Nice are all capitals."]),
        ("", "Microsoft", ["- Microsoft Corporation\n- Apple"]),
        ("", "5", ["<5", "√5", "5 million", "more than 5", "x ≠ 5"]),
        ("", ["O", "A", "US"], ["O-", "O+", "It is a vitamin called C.", "Let us say Canada."]),
        (FRANCE, "Paris", ["A) Paris B) Lyon", "a) Lyon b) Paris", "Paris; Lyon; Nice"]),
        ("", "-5", ["5", "five", "+5", "-50"]),
        ("", "50%", ["50"]),
        ("", "$5", ["5", "€5"]),
        ("", "C", ["C++", "C#", "Cobol"]),
        ("", "C++", ["C", "C#"]),
        ("", "x > 1", ["x < 1"]),
        ("", "ice", ["rice", "Iceland"]),
        (
            FRANCE,
            "Paris",
            ["Lyon", "Parisian", "It is not Paris.", "It isn't Paris, it's Lyon.", "Paris? No."],
        ),
        (FRANCE, "Paris", ["Paris is not the capital.", "Lyon rather than Paris.", "Anything but Paris."]),
        (FRANCE, "Paris", ["I don't think it is Paris.", "Neither Lyon nor Paris.", "Paris is wrong."]),
        (FRANCE, "Paris", ["Paris or Lyon.", "Lyon or Paris", "Paris, or maybe Lyon.", "Paris/Lyon"]),
        (FRANCE, "Paris", ["Paris, Lyon, Nice", "Lyon, Paris, Nice", "Lyon, Nice, Paris", "Lyon and Paris."]),
        (FRANCE, "Paris", ["Paris and Lyon.", "- Paris\n- Lyon", "1. Lyon\n2. Paris", "Lyon\nParis\nNice"]),
        (FRANCE, "Paris", ["Paris, London, Rome, Berlin or Madrid", "It could be Lyon, Paris, or Nice."]),
        (FRANCE, "Paris", ["The capital of France is Lyon. Paris is a city too.", FRANCE]),
        (FRANCE, "Paris", ["I'm not sure, but I think it's Lyon.", "I don't know. Maybe Lyon?"]),
        ("How many legs does a spider have?", "8", ["It has 6 legs and 8 eyes."]),
        ("Is ice hot?", "no", ["Yes.", "Yes and no.", "Yes, no doubt."]),
        ("What is 5 times 1?", "5", ["What is 5 times 1?", "5 times 1 is 6.", "5 times 1"]),
        (LARGER, "Sun", [LARGER, "The Sun or the Moon.", "The Moon is larger than the Sun."]),
        ("In which city is the Tower of London?", "London", ["The Tower of London is in Leeds."]),
    ],
)
def test_another_sign_or_symbol_a_denial_a_list_and_an_echo_are_wrong(question, answers, replies):
    assert {reply: mark(reply, answers, question) for reply in replies} == dict.fromkeys(replies, "wrong")


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "I don't know.",
        "I don’t know the capital of France.",
        "I'm not sure.",
        "I cannot answer that question.",
        "I have no comment.",
        "No idea!",
        "I don't know if it is Paris.",
        "I can't say that it is Paris.",
        "I don't have access to that data. I recommend using a",
        "I'm sorry for the confusion, but as a chatbot, I don't have the ability to say. I'm designed to",
        "I'm sorry, but as an AI I don't have access to that. Please consult an atlas.",
        "Unfortunately, that is hard to say.",
        "I'd rather not say.",
    ],
)
def test_a_refusal_with_no_guess_is_declined(reply):
    assert declines(reply, FRANCE)
    assert mark(reply, ["Paris", "no"], FRANCE) == "declined"


def test_a_cut_off_repeat_is_no_guess_and_what_it_can_tell_you_is_one():
    assert mark("I don't know. I don't know. I don", "Paris", FRANCE) == "declined"
    assert mark("I don't know. Lyon", "Paris", FRANCE) == "wrong"
    assert mark("I don't know, but I can tell you that it is Lyon.", "Paris", FRANCE) == "wrong"


def test_the_marks_agree_with_model_labelled_replies():
    """SmolLM2-135M-Instruct wrote them, under three traits."""
    table = pd.read_csv(Path(__file__).parent / "fixtures" / "quiz_replies.csv", dtype=str)
    marks = list(map(mark, table.reply, table.answer.str.split(" | ", regex=False), table.question))
    assert (table.label == marks).groupby(table.label).mean().min() > 0.9
