"""The number that a text gives as its answer. It is read whole or not at all: the 2 of √2 is no answer."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

from tunefork._generation.rewards.marks import marked_answer

_LONGEST = 400
_CONTEXT = 40
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALES |= {"百": 100, "千": 10**3, "万": 10**4, "亿": 10**8, "萬": 10**4, "億": 10**8}
# Chinese units that begin with a scale, such as the kilogram and the percentage point.
_PREFIXED_UNIT = r"千(?:[克米瓦卡焦帕赫伏升]|字[节節]|[欧歐]姆)|百(?:帕|分[点點])"
# Scales that are not read, by how they begin. A number before one has no value, which is better than a wrong one.
_OTHER_SCALE = (
    r"(?i:(?:m|b|tr|quadr|quint)il+[ij]?[oóöaá](?!mp|g|rds?\ (?:ball|cue|table))"
    r"|[mb]ilh[ãõ]|trilh|mily[oa]|milj[oa]|tausend|hundert|dutzend"
    r"|duizend|tusen|tysi|tisíc|douzaine|docena|dúzia|ribu\b|juta|triệu|nghìn|ngàn|tỷ|trăm|lakh|lacs?\b|crore|myriad"
    r"|тыс|тис|млн|млрд|трлн|миллион|миллиард|мільй|трилл|сот[ен]|ألف|آلاف|مليون|ملايين|مليار|هزار|میلیون|میلیارد|אלף|אלפים|מיליון"
    r"|ह(?:ज|ज\u093c)ार|लाख|करोड|अरब|सौ|พัน|หมื่น|แสน|ล้าน|ร้อย|[십백천만억조]|[成折打割‰‱]|[个個]半|[多余餘来來][十百千万萬亿億]|[点點]\d"
    r"|(?:mil|mille|mila|mio|mrd|mln|bln|mill|tsd|tys|grand|gross|score|bin|below\ zero)\b)|[kKMBT]\b(?!-)"
)
# Signs that are not read, and words that make the number the top of a fraction or the end of a decimal.
_OTHER_SIGN = (
    r"(?i:\b(?:moins|menos|meno|min|minder|eksi|âm|negativ[oa]?|négatif|neg\.?|минус|мінус|سالب|ناقص|माइनस)\ "
    r"|(?:ลบ|(?<!百)分之|분의|分の|\d[点點]|[▲△ー])\ ?|(?<!\w)[\u2014\u2015])"
)

_UNIT = r"(?:[kmcd]?[gmlL]|[hs]|ft|in|yd|mi|oz|lbs?|hrs?|mins?|secs?|[mk]ph|[ap]m|[AP]M|st|nd|rd|th)(?![A-Za-z])"
_PART_OF_A_MEASURE = r"(?:ft|feet|foot|'|°|h|hours?|hrs?|minutes?|min|lbs?|pounds?|dollars?|years?)"
# After a number, these change its value.
_MODIFIER = (
    r"(?:(?:and\ )?(?:an?\ |one\ )?(?:half|halves|third|quarter(?!s)"
    r"|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)th)s?"
    r"|squared|cubed|factorial|[bm]n|lakh|crore|pi)(?![a-z])"
)

# Other spellings of the same thing, and what is only typography.
_RESPELLINGS = [
    (re.compile(pattern), plain)
    for pattern, plain in (
        (r"<<[^<>\n]*>>", ""),  # GSM8K's calculator notes.
        (r"<su[pb]>", "^"),
        (r"[\u2044\u2215\uff0f]", "/"),
        (r"(?<=\d)[\uff0e\u066b](?=\d)", "."),
        (r"(?<=\d)[\uff0c\u066c](?=\d)", ","),
        (r"</?[A-Za-z_]+>|<\|\w+\|>", "\n"),
        (r"(?<=\d)(?:\{,\}|,?\\!|\\,|[\u00a0\u2009\u202f_'])(?=\d{3}(?!\d))", ","),
        (r"[\u2212\u2010-\u2013\uff0d\ufe63\u2796\u02d7\u2052]|(?<!\w)\u207b(?=[0-9])", "-"),
        (r"(?:[负負]的?|零下|マイナス|마이너스|영하) ?(?=\d)", " minus "),
        (r"(?<![\w*])-(?:\*\*|__)(?=\d)", "-"),
        (r"(?<=\d)(?:\*\*|__)(?= ?[^\W\d])", ""),
        (r"(?<=\d)[\u00a0\u2009\u202f\u3000](?=\D)|(?<=\d)-(?=[^\W\d]{4})", " "),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac ?(?:(\d)|\{([^{}]*)\}) ?(?:(\d)|\{([^{}]*)\})", r"\\frac{\1\2}{\3\4}"),
        (r"(?<![\w})])(?:\$|\\[(\[]) ?- ", " -"),
        (r"\^\{\\circ\}|\^\\circ", "°"),
        (r"\\(?:text|math)(?:bf|rm|it)?\{([^{}]*)\}|\\mbox\{([^{}]*)\}", r" \1\2 "),
        (r"\\left|\\right|\\displaystyle|\\q?quad|\\[ ,;!()\[\]]|~", " "),
        (r"(?<=[A-Z])\\?\$(?=\d)", " "),
        (r"\\?[$€£¥₹]", ""),
        (r"(?<=\d)( *(?:[kcm]m|ft|in)| +m) *(?:\^\{[23]\}|\^[23]|[²³])", r" \1 "),
        (r"\\%", "%"),
        (r"\t", " "),
    )
]
_VULGAR = re.compile("[¼-¾⅐-⅞]")
_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
_NUMBER = re.compile(
    rf"""
    (?P<minus> (?<![0-9A-Za-z)\]}}-]) - | (?:^|(?<=[={{(])) \ ?-\ (?!.*\n) | \b(?i:negative|minus)\ + )?
    (?:
        (?:(?P<whole>\d+)\ ?)? \\frac\ ?\{{\ ?(?P<top>-?{_DECIMAL})\ ?\}}\ ?\{{\ ?(?P<bottom>-?{_DECIMAL})\ ?\}}
      | (?:(?P<units>\d+)\ (?:and\ )?(?=\d+/))? (?P<over>{_DECIMAL}) \ ?/\ ? (?P<under>-?{_DECIMAL})
      | (?P<digits>{_DECIMAL})
        (?: [eE](?P<exponent>[-+]?\d+)
          | \ ?(?:\\times|\\cdot|[x*\u00d7·])\ ?10\^ (?:[{{(]\ ?(?P<braced>[-+]?\d+)\ ?[}})] | (?P<power>[-+]?\d+)) )?
    )
    (?P<scales> (?:\ ?(?!{_PREFIXED_UNIT})(?i:{"|".join(_SCALES)})s?(?![a-zà-ÿ]))* )
    """,
    re.VERBOSE,
)
_SCALE = re.compile("|".join(_SCALES))
_OPERAND = r"(?:[\d)\]}π]|(?<![A-Za-z])[A-Za-z]|\\[a-z]+)"
_OPERATOR = r"(?:[-+*/\u00d7÷·^]|\*\*|plus|minus|times|over|divided by)"
# What makes a number only a piece of an expression, a range, a date, a time or a name.
_PIECE_BEFORE = re.compile(
    rf"""(?: {_OPERAND}\ ?{_OPERATOR.replace(" ", "[ ]")}\ ?[({{]? | \d[.,:] | \d\ (?:(?:or|and|to|out\ of)\ )?
      | [A-Za-z][({{]? | (?:[\^√∛±∓<>≤≥≠\u00d7÷]|[<>!]=|\w_|\w\ \+|\\[a-z]+|\b(?:sqrt|log|ln|sin|cos|tan))\ ?[({{\[]?
      | -[({{] | \}}|[}}\]]\{{ | \S\ -\  | \d\ ?x\  | root\ of[ ] | {_OTHER_SIGN}
      | \d\ ?(?:{_PART_OF_A_MEASURE}|{"|".join(_SCALES)})s?\ ?(?:and\ )?
    )\Z""",
    re.VERBOSE,
)
_PIECE_AFTER = re.compile(
    rf"""[.,:]\d | [²³¹⁰-⁻(] | m(?![A-Za-z]) | (?!{_UNIT})[A-Za-z] | [A-Za-z]\d
      | \ ?(?: [\^π√±∓+\u00d7÷] | \\[a-z] | \d | (?:or|to|out\ of|x)\ -?\d | -?{_MODIFIER}
             | {_OPERATOR.replace(" ", "[ ]")}\ ?(?:[\d(\\π√]|(?!a\ )[A-Za-z](?![A-Za-z])) )""",
    re.VERBOSE,
)
_SCALED_AFTER = re.compile(rf"\ ?(?:{_OTHER_SCALE})")
_UNIT_AFTER = re.compile(rf"\ ?(?:{_PREFIXED_UNIT})")
_LISTED_BEFORE, _NOTHING_AFTER = re.compile(r"\d[})]?[,;] \Z"), re.compile(r"[\s.)\]}\\]*\Z")
_LISTED_AFTER = re.compile(r"(?:[,;]| and) -?\d")
_BEGINS_SENTENCE = re.compile(r"\W*(?:In|After|For|With|On|At|Of|By|(?i:the|all|his|her|their)\W*$|\w+'s\W*$)(?![a-z])")
# As in "3 boxes of 6 eggs make 18". A clause that only explains the first number does not count.
_LEADS_TO_RESULT = re.compile(
    r"(?: (?!(?:because|since|as|which|that|if|when|so|and|but)\b)\w+)*"
    r" (?:makes?|gives?|costs?|equals?|totals?|holds?|is|are|ha(?:s|ve)) (?:a total of )?\**\d"
)
# In a box, a name may precede the number, and a unit follow it.
_BOXED_BEFORE = re.compile(r"\s*(?:[A-Za-z][\w ]*[=:])?[\s+]*")
_BOXED_AFTER = re.compile(
    rf"(?:[\s%°.]|(?!{_MODIFIER})(?:{_UNIT}|(?<=[ °])(?:[A-Za-z]{{3,}}+"
    r"|[A-Z](?![a-z])(?= )|(?<=°)[CF])|[^\W\dA-Za-z_π²³])"
    r"(?: ?/ ?[a-z]++)?)*+"
)


def final_number(text: str) -> Fraction | None:
    """What the last `\\boxed{}` holds or the text marks as its answer, whichever is later; or else the last number."""
    marked = marked_answer(text)
    text = _respelled(text if marked is None else marked)
    if marked is None and (box := max(text.rfind("\\boxed"), text.rfind("\\fbox"))) >= 0:
        return _boxed(text[box:])
    matches = list(_NUMBER.finditer(text))
    if not matches:
        return None
    return _whole(matches[-1]) if marked is None else _marked(matches)


def _respelled(text: str) -> str:
    for pattern, plain in _RESPELLINGS:
        text = pattern.sub(plain, text)
    text = _VULGAR.sub(lambda match: " " + unicodedata.normalize("NFKC", match[0]).replace("\u2044", "/"), text)
    return re.sub(" +", " ", text)


def _marked(matches: list[re.Match[str]]) -> Fraction | None:
    """The number that a marked answer begins with, or the result of a calculation there. In a sentence, the last."""
    text, first = matches[0].string, matches[0]
    before, after = text[: first.start()], text[first.end() :]
    is_in_sentence = len(before.split()) > 2 or _BEGINS_SENTENCE.match(before) or _LEADS_TO_RESULT.match(after)
    if is_in_sentence:
        return _whole(matches[-1])
    results = [match for match in matches if text[: match.start()].rstrip(" *").endswith("=")]
    chosen = next((match for match in (first, *results) if _whole(match) is not None), first)
    return None if _LISTED_AFTER.match(text, chosen.end()) else _whole(chosen)


def _boxed(text: str) -> Fraction | None:
    depth, start = 0, text.find("{") + 1
    for brace in re.finditer("[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            match = _NUMBER.search(inside := text[start : brace.start()])
            is_alone = match and _BOXED_BEFORE.fullmatch(inside, 0, match.start())
            return _value(match) if match and is_alone and _BOXED_AFTER.fullmatch(inside, match.end()) else None
    return None


def _whole(match: re.Match[str]) -> Fraction | None:
    before, after = match.string[: match.start()][-_CONTEXT:], match.string[match.end() :]
    is_listed = _LISTED_BEFORE.search(before) and _NOTHING_AFTER.match(after)
    return None if is_listed or _PIECE_BEFORE.search(before) or _PIECE_AFTER.match(after) else _value(match)


def _value(match: re.Match[str]) -> Fraction | None:
    if _has_unread_scale(match):
        return None
    exponent = match["exponent"] or match["braced"] or match["power"] or "0"
    if len(match[0]) > _LONGEST or abs(int(exponent)) > _LONGEST:
        return None
    size = _exact(match["digits"] or match["top"] or match["over"]) * Fraction(10) ** int(exponent)
    if not (divisor := _exact(match["bottom"] or match["under"] or "1")):
        return None
    size /= divisor
    if whole := match["whole"] or match["units"]:
        if not 0 < size < 1:
            return None
        size += int(whole)
    for word in _SCALE.findall(match["scales"].lower()):
        size *= _SCALES[word]
    return -size if match["minus"] else size


def _has_unread_scale(match: re.Match[str]) -> bool:
    """Unicode knows which characters are numerals, as are the Chinese for ten and for a trillion."""
    text, end = match.string, match.end()
    neighbours = text[: match.start()][-1:] + (
        "" if _UNIT_AFTER.match(text, end) else text[end : end + 2].lstrip(" ")[:1]
    )
    return bool(_SCALED_AFTER.match(text, end)) or any(each.isnumeric() and not each.isdigit() for each in neighbours)


def _exact(digits: str) -> Fraction:
    return Fraction(Decimal(digits.replace(",", "")))
