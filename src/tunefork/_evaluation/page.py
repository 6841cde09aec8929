"""`eval --report`: one offline page. The records are JSON that a script draws as text, a screenful at a time."""

import base64
import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from tunefork._core.errors import RefusedError, RunFailedError
from tunefork._core.files import atomic_write
from tunefork._core.forest import shared_lengths
from tunefork._core.sequences import Example, without_images
from tunefork._core.terminal import printable
from tunefork._evaluation import verdict
from tunefork._evaluation.task import Records
from tunefork._runs.intervals import gaps_between
from tunefork._runs.outputs import refuse_unfit_file
from tunefork._runs.report.page import page_templates

_SIGNATURE = Markup('<meta name="generator" content="tunefork eval">')
_HEAD_BYTES = 512
# In characters. Longer texts lose their middle, which keeps a page of many long records small.
_LONGEST_TEXT = 6000
_LIKELIEST_SHOWN = 3


def refuse_unfit_page(path: Path, inputs: Collection[Path]) -> None:
    try:
        refuse_unfit_file(path, inputs, _is_page, "a page that eval wrote")
        path.parent.mkdir(parents=True, exist_ok=True)
    except RefusedError as error:
        raise RefusedError(str(error).replace("--out", "--report")) from None
    except OSError as error:
        raise RefusedError(f"Cannot write the page to {path}: {error.strerror}. Choose another --report.") from None


def _is_page(path: Path) -> bool:
    with path.open("rb") as file:
        return _SIGNATURE.encode() in file.read(_HEAD_BYTES)


def write_page(
    path: Path,
    result: Mapping[str, Any],
    records: Records | None,
    model: verdict.Evaluated,
    others: Sequence[verdict.Evaluated],
) -> None:
    templates, kind = page_templates(), result["kind"]
    assert templates.loader
    script = templates.loader.get_source(templates, "eval.js.jinja")[0]
    called = [name for name, _ in verdict.other_models(result)]
    names = [name for name in verdict.headline_names(kind, result["model"]) if not name.startswith("benchmark/")]
    data = records and {
        "models": [printable(name) for name in ("the model", *called)],
        "metrics": [printable(verdict.label_of(kind, name)) for name in names],
        "records": _records(records, names, model, others),
    }
    page = templates.get_template("eval.html.jinja").render(
        signature=_SIGNATURE,
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # No text can end the script element, or open a comment in it, without this character.
        data=data and Markup(json.dumps(data, separators=(",", ":"), ensure_ascii=False).replace("<", "\\u003c")),
        result=result,
        columns=[("the model", result["model"]), *verdict.other_models(result)],
        labels={name: verdict.label_of(kind, name) for name in verdict.figure_names(result["model"])},
        described=verdict.describe_records(result["data"]) if records else "benchmarks",
    )
    try:
        with atomic_write(path) as partial:
            partial.write_bytes(page.encode())
    except OSError as error:
        raise RunFailedError(f"Cannot write the page to {path}: {error.strerror}. The same command goes on.") from None


def _records(
    records: Records, names: Sequence[str], model: verdict.Evaluated, others: Sequence[verdict.Evaluated]
) -> list[dict[str, Any]]:
    """Each has, for every model, its `replies` and its `scores`; and for every other model its `outcomes`: for each
    metric, 1 where the model does better than that one, and -1 where it does worse.
    """
    by_row = groupby(records.data, key=lambda example: example.row)
    shown = {row: _joined([_texts(each, records) for each in examples]) for row, examples in by_row}
    for each in (model, *others):
        replies, measures = defaultdict(list), each.findings.measures
        for reply in each.findings.replies:
            replies[reply["row"]].append(
                [_fitted(reply["text"] + _likeliest(reply, records.choices)), reply["cut_off"]]
            )
        scores = [_by_row(measures[name].rows, measures[name].scores) if name in measures else {} for name in names]
        outcomes = [_outcomes(name, records, model, each) for name in names]
        for row, record in shown.items():
            record.setdefault("replies", []).append(replies[row])
            record.setdefault("scores", []).append([own.get(row) for own in scores])
            record.setdefault("outcomes", []).append([own.get(row, 0) for own in outcomes])
    return list(shown.values())


def _outcomes(name: str, records: Records, model: verdict.Evaluated, other: verdict.Evaluated) -> dict[int, float]:
    own, theirs = model.findings.measures[name], other.findings.measures.get(name)
    if not theirs or not verdict.are_comparable(records.kind, name, own, theirs):
        return {}
    rows = np.intersect1d(own.rows, theirs.rows)
    signs = np.sign(gaps_between(own.on(rows), theirs.on(rows)))
    return _by_row(rows, -signs if verdict.is_lower_better(name) else signs)


def _by_row(rows: np.ndarray, values: np.ndarray) -> dict[int, float]:
    return {
        row: round(value, 4) for row, value in zip(rows.tolist(), values.tolist(), strict=True) if math.isfinite(value)
    }


def _joined(parts: Sequence[Mapping[str, str]]) -> dict[str, Any]:
    """Of a record's windows or turns. The last turn's prompt holds the earlier ones."""
    answer = "\n\n".join(each["answer"] for each in parts)
    return {"place": printable(parts[-1]["place"]), "prompt": _fitted(parts[-1]["prompt"]), "answer": _fitted(answer)}


def _texts(example: Example, records: Records) -> dict[str, Any]:
    if question := example.question:
        prompt = question.prompt
        if not isinstance(prompt, str):
            prompt = "\n\n".join(f"{each['role']}: {each.get('content') or each.get('tool_calls')}" for each in prompt)
        answer = (question.answer or "") + (json.dumps(question.tool_calls) if question.tool_calls else "")
        # A metric may read its answer from another column.
        answer = answer or "\n".join(f"{name}: {value}" for name, value in question.columns.items())
        return {"place": question.place, "prompt": prompt, "answer": answer}
    decode, first = records.job.source.tokenizer.decode, example.sequences[0]
    start = min(int(each.trained.argmax()) for each in example.sequences)
    if len(example.sequences) > 1:  # A reward model's only target is the last token.
        start = min(start, *shared_lengths(example.sequences))
    verdicts = [f"{'good' if each else 'bad'}: " for each in example.labels] or [""] * len(example.sequences)
    answers = (
        word + decode(without_images(each.ids[start:])) for word, each in zip(verdicts, example.sequences, strict=True)
    )
    prompt = decode(without_images(first.ids[:start]))
    return {"place": f"record {example.row + 1}", "prompt": prompt, "answer": "\n\n".join(answers)}


def _likeliest(reply: Mapping[str, Any], choices: Sequence[str] | None) -> str:
    if not choices:
        return ""
    ranked = sorted(zip(reply["log_shares"], choices, strict=True), reverse=True)[:_LIKELIEST_SHOWN]
    return "\n\n" + ", ".join(f"{choice} {math.exp(share):.0%}" for share, choice in ranked)


def _fitted(text: str) -> str:
    if (spare := len(text) - _LONGEST_TEXT) > 0:
        text = f"{text[: _LONGEST_TEXT // 2]}\n[{spare:,} characters are not shown]\n{text[-_LONGEST_TEXT // 2 :]}"
    return printable(text)
