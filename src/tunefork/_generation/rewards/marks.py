"""The part of a text that is marked as its answer, which wins over any numbers that follow it."""

import re
from collections.abc import Iterator

# GSM8K's mark. A Markdown heading has words after it, or a number that counts the sections.
_HASHES = re.compile(r"#### *+(?!\d+[.)] \S|\W*[A-Za-z]{2})(?=\S)")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
_ANSWER = (
    r"(?:\b(?:answer|antwort|réponse|respuesta|resposta|risposta|ответ|đáp án)|答案|答え|答|정답|답)"
    r"[*_]{0,2}"
)
_COLON = r" ?[:\uff1a]"
_LABEL = re.compile(rf"{_ANSWER}(?:{_COLON}| ?=)|(?m:^)[#* ]*+(?:final )?answer\**+(?= *\n)", re.IGNORECASE)
_STATEMENT = re.compile(rf"{_ANSWER}(?: is\b| ist\b| est\b| es\b|是|为|為|は)(?:{_COLON})?", re.IGNORECASE)
_SUPPOSING = re.compile(r"\b(?:if|whether|suppose|assume|assuming)(?: that)? \w+ \Z", re.IGNORECASE)
_LEAD = re.compile(r"(?:[\s*_`]|\\\[|\$\$)*+")
# The marked answer ends with its line, its sentence, its bold type or its display.
_END = re.compile(r"\n|(?<!\d)!|[.?](?=\s|\Z|\*)|[。`]|\*\*(?![\d(]| \d)|\\\]|\$\$")
_OPENS_WITH_VALUE = re.compile(
    r"(?:(?:about|approximately|exactly|negative|minus) |[A-Za-z] ?= ?|[^\w\\]|\\[($]|[负負])*+(?:\d|\\[a-z])",
    re.IGNORECASE,
)
_COMPARES = re.compile(r"\S+ (?:\w+ )?(?:more|less|fewer|greater|larger|smaller|higher|lower) than")
_FIRST_STEP = re.compile(r"\s*\n\s*\**1[.)]\** \S")


def marked_answer(text: str) -> str | None:
    """What the last mark points to. None if there is no mark, or if that is a `\\boxed{}`.

    "The answer is" counts only where nothing else marks an answer, since reasoning says it in passing too.
    """
    box = max(text.rfind("\\boxed"), text.rfind("\\fbox"))
    marks = [(mark.start(), mark[1].strip()) for mark in _TAGGED.finditer(text)]
    hashes = list(_HASHES.finditer(text.replace("\\", "0")))[-1:]
    marks += [(mark.start(), text[mark.end() :].partition("\n")[0]) for mark in hashes]
    marks += _worded(_LABEL, text)
    if not marks and box < 0:
        marks += _worded(_STATEMENT, text)
    position, answer = max(marks, default=(-1, None))
    return answer if position > box else None


def _worded(mark: re.Pattern[str], text: str) -> Iterator[tuple[int, str]]:
    for found in mark.finditer(text):
        before, lead = text[max(found.start() - 40, 0) : found.start()], _LEAD.match(text, found.end())
        assert lead
        end = _END.search(text, lead.end())
        answer = text[lead.end() : end.start() if end else None]
        if _SUPPOSING.search(before) or _COMPARES.match(answer) or _FIRST_STEP.match(text, found.end()):
            continue
        # A label at the very start heads the whole reply, unless the value itself follows.
        is_conclusion = mark is _LABEL and before.strip("#*_ \n") and re.search(r"\d", answer)
        if is_conclusion or _OPENS_WITH_VALUE.match(answer):
            yield found.start(), answer
