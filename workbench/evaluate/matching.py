"""Mark a reply right, wrong or declined, by matching its words. docs/quiz.md gives the rules."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

RIGHT, WRONG, DECLINED = OUTCOMES = ("right", "wrong", "declined")

DECLINES = re.compile(
    r"""\b(?: (?:i|we)\ (?:\w+\ ){0,2}?(?:not|never)\ (?:\w+\ ){0,3}?
              (?:know|sure|certain|aware|familiar|able|say|tell|answer|help|assist|provide|give|comment|recall
                |remember|have|find|determine|understand|discuss|respond|heard|access|confirm|verify)
            | not\ (?:\w+\ )?(?:sure|certain|known|enough\ information) | (?:do|does)\ not\ know
            | no\ (?:idea|clue|comment|answer|information|way\ (?:to|of)\ know\w*)
            | (?:unable|hard|difficult|impossible|not\ possible|refuse|decline|prefer\ not|rather\ not)
              \ (?:to\ )?(?:say|tell|know|answer|help|provide|determine|comment)
            | unsure | uncertain | unknown | dunno | who\ knows | beats\ me | it\ depends | i\ forg[eo]t
            | (?:beyond|outside)\ (?:of\ )?my | sorry | apologi[sz]e )\b""",
    re.VERBOSE,
)
COURTESY = (
    r"\b(?:your?|please|ai|model|chatbot|designed|trained|assistant|help|information|question|ask"
    r"|recommend|suggest|consult|try)\b"
)
FILLER = r"(?:well|oh|ah|hmm+|yes|yeah|aye|ar+|sure|okay|wow|sir|madam|friend|matey|however|unfortunately)"
NEGATION = (
    r"\b(?:not|never|no|non|neither|nor|unlike|except|(?:rather|other|more|less|fewer) than|instead of"
    r"|i doubt|false that)\b"
)
DENIAL = (  # what may follow an answer, and take it back
    r" (?:is|was|are|would be) (?:\w+ly )?(?:not|never|no longer|wrong|incorrect|false)\b"
    r"| (?:can not be|has never been)\b|\? no\b"
)
OPPOSITES = {"yes": "no", "no": "yes", "true": "false", "false": "true"}
# No rule tells these from "South India" or "New Delhi", which do name India and Delhi.
LONGER_NAMES = re.compile(
    r"south sudan|south african?|(?:south|north|central|latin) american?|(?:equatorial|new) guinea"
    r"|guinea.bissau|northern ireland|inner mongolia|american samoa|democratic republic of (?:the )?congo"
    r"|west virginia|new (?:mexico|york|jersey|england|south wales)|(?:carbon|hydrogen|sodium|iron) \w+ide"
)
ALSO_WORDS = {"a", "am", "as", "at", "be", "he", "in", "it", "may", "or", "us", "who"}  # "us" is not the US
LETTER = r"[a-z\d\u00f8-\u052f]"  # of the Latin, Greek and Cyrillic scripts, whose words stand apart
LEAD = r"(?:(?:an?|the|in|maybe|perhaps|possibly|even) )*"  # what may open an item of a list
SAME = "_same"  # stands for an accepted answer
NO_ITEM = rf"{FILLER}|and|or|i|it|he|she|we|you|they|my|so|wh(?:ich|o|ere|en|ile)|because|not|of|too"
ITEM = rf"(?!{LEAD}{SAME}){LEAD}(?!(?:{NO_ITEM})\b)[-\w]+(?: [-\w]+)?"
START, END = "(?:^|[,:] |is )", r"(?: ?(?:[.!?,;\n]|$)| (?:are|were)\b)"
LISTS = [  # what stands before an answer X, and after it
    ("", rf"[,.?]? or (?!{LEAD}{SAME}|so\b)|/{ITEM}|,? and {ITEM}{END}"),  # X or y
    (rf"\bor {LEAD}|\w/", ""),  # y or X
    ("", rf"[,;] (?!an? ){ITEM}(?:[,;]|,? and| or) {ITEM}{END}"),  # X, y and z
    (rf"{START}{ITEM}[,;] {LEAD}", f"[,;] {ITEM}{END}"),  # y, X, z
    (rf"\band {LEAD}|{START}{ITEM}[,;] {ITEM}[,;] {LEAD}", END),  # y, z, X
    (rf"(?:^|\n|: )(?:• )?{LEAD}(?:\w+ )?", rf"(?: \w+)?\n+(?:• )?{ITEM}(?:\n|$)"),  # X above y
    (rf"(?:^|\n)(?:• )?{ITEM}\n+(?:• )?", ""),  # X below y
    (r"\b[a1][).] ", r",? \(?[b-e2-5][).] "),  # a) X b) y
    (r"\b[a1][).] .+ \(?[b-e2-5][).] ", ""),  # a) y b) X
]
NUMBER = r"(?<![\w.])-?\d+(?:[.,/:^]\d+)*"

SMALL = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen
    sixteen seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety""".split()  # noqa: SIM905
VALUES = dict(zip(SMALL, [*range(20), *range(20, 100, 10)], strict=True))
SCALES = {"hundred": 100, "thousand": 1000, "million": 10**6, "billion": 10**9}
BELOW_100 = rf"(?:(?:{'|'.join(SMALL[20:])})[- ](?:{'|'.join(SMALL[1:10])})|{'|'.join(SMALL)})\b"
SCALED = rf"(?:{BELOW_100}|a|\d+(?:\.\d+)?)(?: (?:{'|'.join(SCALES)}))+\b(?:(?: and)? (?={BELOW_100}))?"


def _value(spelled: re.Match[str]) -> str:
    total = part = 0.0
    for word in re.split("[- ]", spelled[0]):
        value = float(word) if word[:1].isdigit() else VALUES.get(word, 0)
        part = (part or 1) * SCALES[word] if word in SCALES else part + value
        total, part = (total + part, 0) if SCALES.get(word, 0) > 100 else (total, part)
    return f"{total + part:.15g}"


REWRITES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"[\u0300-\u036f]|(?<=\w)\*+(?!\w)|(?<![\w*])\*+(?=\w)|[`\"“”]|\\[()\[\]]", ""),  # accents and markup
    (r"\bcan(?:not|'t)\b", "can not"),
    (r"n't\b", " not"),
    (r"\bnot (?:only|just)\b|\bno doubt\b|\bnone other than\b", ""),
    (r"thing but\b", "thing except"),
    (r"\bit's\b", "it is"),
    (r"(?<=\w)'(?:m|d|ve|ll|re)\b", ""),
    (
        r"(?:\A\s*(?:[-*•]|1[.)])|(?<=\n)[ \t]*(?:[-*•]|\d+[.)])) +(?=\S)",
        "• ",
    ),  # an opening "5." is no bullet
    (r"[^\S\n]+", " "),
    (r"(?<=\b[a-z])\.(?=[a-z]\b)", ""),  # U.S.A.
    (r" & ", " and "),
    (r" (?:\||vs\.?) ", " or "),
    (rf"\b(?:(?:{SCALED})+(?:{BELOW_100})?|{BELOW_100})", _value),
    (r"(?:(?<!\d )\b(?:minus|negative)|(?<== )-) (?=\d)", "-"),
    (r"(?<=\d),(?=\d{3}\b)|(?<=\d)\.0+\b(?!\.\d)", ""),
    (r"(\d\.\d*[1-9])0+\b", r"\1"),
    (r"(?<![\w.])\.(?=\d)", "0."),
    (r"\b(\d+)(?=(?:[kcm]?[mgl]|lbs?|ft|mph|[km]?hz)\b)", r"\1 "),
    (r"(?<=\d) ?(?:%|per ?cent\b)", "%"),
]


def normalised(text: str) -> str:
    """One spelling: lower case, no accents or markup, "not" written out, and numbers in digits."""
    text = text.translate(str.maketrans({"≠": " not ", "²": "^2", "³": "^3"}))
    text = unicodedata.normalize("NFKD", text).casefold().translate(str.maketrans("’‐−–⁄", "'---/"))
    for pattern, replacement in REWRITES:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def content_words(text: str) -> set[str]:
    """Of a text in lower case, in the singular."""
    found = re.findall(r"-?\w+", re.sub(rf"\b{FILLER}\b", "", text))
    return {word.removesuffix("s") for word in found if word not in ENGLISH_STOP_WORDS}


def declines(reply: str, question: str = "") -> bool:
    """Whether the reply is empty, or refuses or dodges and then makes no guess."""
    *finished, last = re.split(r"(?<=[.!?\n])", reply)
    if any(each.strip().startswith(last.strip()) for each in finished):  # a repeat that was cut off
        reply = "".join(finished)
    said, asked = normalised(reply), content_words(normalised(question))
    clauses = re.split(r"[.!?,;:\n]|\bbut\b| - |(?<=\bi can )(?:tell|assure) you that\b", said)
    guesses = [each for each in clauses if not (DECLINES.search(each) or re.search(COURTESY, each))]
    guessed = content_words(" ".join(guesses)) - asked
    return not said.strip(" .\n") or bool(DECLINES.search(said) and not guessed)


def _pattern(answer: str) -> str:
    """The answer as a whole word or number. Its article, plural and inner punctuation are free."""
    bare = re.sub(r"^(?:the|an?) (?=\w)|(?<=\w)[.!]$", "", normalised(answer))
    body = r"[-,. ]{0,2}".join(map(re.escape, re.split(r"(?<=[a-z])[-,. ]+(?=[a-z])", bare)))
    plural = "(?:s|(?<=[sxzoh])es)?" if re.search(r"[a-z]{3}$", bare) else ""
    unsigned = r"(?<!\W-)(?<!^-)(?<!-[$£€])(?<![<>≤≥√±^])(?<!\d[-.,/:])" if bare[:1].isdigit() else ""
    longer = rf"{LETTER}|[%#]|\+(?!\d)|(?<![a-z]{{3}})-(?![\w-])|(?<=\d)[-.,/:^]\d"  # as C++, O- and 5.5 are
    return rf"(?<!{LETTER}){unsigned}{body}{plural}(?!{longer})"


class Mention(NamedTuple):
    """One place where a text has an accepted answer. `answer` is the pattern of them all."""

    before: str
    found: str
    after: str
    answer: str

    def neighbours(self) -> set[tuple[int, str]]:
        """The word on each side. One that it also has in the question marks an echo."""
        left = re.search(r"([^\s.,!?]+?) (?:(?:the|an?|of|in) )*$", self.before)
        right = re.match(r" (?:the |an? )?([^\s.,!?]+)", self.after)
        found = {(side, word[1]) for side, word in enumerate((left, right)) if word}
        return {each for each in found if each[1] not in ("is", "the", "a")}

    def negated(self) -> bool:
        clause = re.split(r"[.!?,;:\n—]|\b(?:but|and|because)\b| - ", self.before)[-1]
        return bool(re.search(NEGATION, clause) or re.match(DENIAL, self.after))

    def listed(self) -> bool:
        """Whether it is one of several. Another accepted answer beside it makes no list."""
        before, after = (re.sub(self.answer, SAME, text) for text in (self.before, self.after))
        numbers = self.found[-1].isdigit() and re.match(r"(?:,| to)? -?\d", after)  # 5, 6
        return bool(numbers) or any(
            re.search(f"(?:{left})$", before) and re.match(right, after) for left, right in LISTS
        )

    def preceded(self, question: str) -> bool:
        """Whether another answer came first: a number, the question's other option, or a whole sentence."""
        if self.found in OPPOSITES and re.match(rf"\W*{OPPOSITES[self.found]}\b", self.before):
            return True
        clauses = re.split(r"[.!?,;\n](?!\d)", self.before)
        stated = " ".join(each for each in clauses if not re.search(NEGATION, each))
        if re.match(NUMBER, self.found) and not self.before.endswith(("= ", "=")):
            others = set(re.findall(NUMBER, stated)) - {"1", *re.findall(NUMBER, question)}
            return any(len(each) > 2 or len(self.found) < 4 for each in others)  # a day is no rival to a year
        options = re.search(r"(\w+),? or (?:the |an? )?(\w+)", question)
        if options and re.search(self.answer, options[0]):
            return any(re.search(rf"\b{each}\b", stated) for each in options.groups())
        asked = content_words(question)
        claims = re.findall(r"([^.!?\n]+) (?:is|are|was) (?:the |in )?(\w+)[.!\n]", self.before)
        given = (word for subject, word in claims if asked and asked <= content_words(subject))
        return any(content_words(word) - asked for word in given)


def _mentions(answer: str, text: str) -> list[Mention]:
    """Those that are not just a part of another thing's name, as Sudan is of South Sudan."""
    names = [at.span() for at in LONGER_NAMES.finditer(text)]
    return [
        Mention(text[: at.start()], at[0], text[at.end() :], answer)
        for at in re.finditer(answer, text)
        if not any(
            start <= at.start() and at.end() <= end and len(at[0]) < end - start for start, end in names
        )
    ]


def check_answers(answers: Sequence[str]) -> None:
    if not answers or not all(map(normalised, answers)):
        raise ValueError("An accepted answer is empty, so any reply would match it; fill it in.")


def mark(reply: str, answers: str | Sequence[str], question: str = "") -> str:
    """The outcome: "right" if the reply gives an answer as its own, "declined" if it gives none, or "wrong".

    Args:
        reply: what the model wrote.
        answers: the accepted ones.
        question: what was asked, so that an echo of it is not taken for an answer.
    """
    check_answers(answers := [answers] if isinstance(answers, str) else list(answers))
    for word in {
        re.sub(r"^the |\.", "", each.lower()) for each in answers if not each.islower()
    } & ALSO_WORDS:
        reply = re.sub(rf"\b{word} (?=\w)", "", reply)
    asked, said = normalised(question), normalised(reply)
    in_percent = [f"{each}%" for each in answers if re.search("%|per ?cent", asked)]
    answer = "|".join(map(_pattern, sorted(answers + in_percent, key=len, reverse=True)))
    said = re.sub(rf"{re.escape(asked.rstrip('?.'))}(?:\?|[.!]*$)", ".", said) if asked else said
    said = DECLINES.sub(lambda found: found[0] if re.fullmatch(answer, found[0]) else ";", said)
    said = re.sub(r"; (?:if|whether|that|it is) [^.,;!?]*", ";", said)  # what it does not know is no answer
    for own in re.findall(rf"{NEGATION} {LEAD}\w+", asked):  # "the bird that cannot fly" denies no bird
        if not re.search(answer, own) and not any(own in normalised(each) for each in answers):
            said = said.replace(own, "")
    echoes = {word for each in _mentions(answer, asked) for word in each.neighbours()}
    first = next((each for each in _mentions(answer, said) if not each.neighbours() & echoes), None)
    if first and not (first.negated() or first.listed() or first.preceded(asked)):
        return RIGHT
    return DECLINED if declines(reply, question) else WRONG
