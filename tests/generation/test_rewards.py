"""Built-in rewards, users' functions, and what is said when they cannot serve."""

import asyncio
import re
import runpy
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tunefork._config import functions
from tunefork._config.functions import name_functions
from tunefork._config.reading import read_settings
from tunefork._core.errors import PreparationError, RefusedError
from tunefork._core.sequences import Question
from tunefork._data.templates.responses import parse_response
from tunefork._distributed.ranks import ALONE
from tunefork._generation.rewards import open_rewards
from tunefork._objectives.grpo import GrpoSettings


@pytest.fixture(autouse=True)
def _fresh_process(monkeypatch, tmp_path):
    monkeypatch.setattr(functions, "_given", {})
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)


def question(line=1, prompt="Why?", answer=None, **columns):
    return Question(prompt, [{"role": "user", "content": "Why?"}], answer, columns, f"data.jsonl, line {line}")


def rewards_of(reward, weights=None):
    settings = read_settings(GrpoSettings, {"model": "m", "data": "d", "reward": name_functions(reward)})
    return open_rewards(settings.reward, weights)


def judge(rewards, texts, questions=None, ranks=ALONE):
    questions = questions or [question(line) for line in range(1, len(texts) + 1)]
    rewards.check(questions)
    return rewards.score(questions, list(map(parse_response, texts)), [[7, len(text)] for text in texts], ranks)


def scores(reward, texts, questions=None):
    return [each.reward for each in judge(rewards_of(reward), texts, questions)]


def test_built_in_rewards():
    texts, questions = ["So 1234.0", " #### 1,234\n", "1234 or 5", ""], [question(answer="#### 1,234")] * 4
    assert scores("number", texts, questions) == [1, 1, 0, 0]
    assert scores("exact", texts, questions) == [0, 1, 0, 0]
    assert scores(r"pattern:\d{1,4} or|^So", texts, questions) == [1, 0, 1, 0]


@pytest.mark.parametrize(("name", "answer"), [("number", None), ("number", "many"), ("exact", None), ("exact", " ")])
def test_data_without_answers_is_refused(name, answer):
    with pytest.raises(RefusedError, match=r"1 of 2 have none; the first is data\.jsonl, line 9"):
        rewards_of(name).check(iter([question(answer="4"), question(9, answer=answer)]))


def test_opinions_are_weighed_and_none_is_no_opinion():
    rewards = rewards_of([lambda completions: [1, None, None], lambda completions: [4, 2, None]], [1, 0.5])
    scores = judge(rewards, ["a", "b", "c"])
    assert [each.reward for each in scores] == [3, 1, None]
    assert scores[1].by_reward == {"lambda": None, "lambda_2": 2}
    assert list(judge(rewards_of(["pattern:a", "pattern:b"]), ["a"])[0].by_reward) == ["pattern.1", "pattern.2"]


def test_a_function_is_called_as_trl_calls_it():
    calls, chat = [], [{"role": "user", "content": "Hi"}]

    def everything(**given):
        calls.append(given)
        return [0, 0]

    def careless(prompts, level, scale=2):
        prompts[1].clear()
        return [scale * (each or 0) for each in level]

    assert scores([careless, everything], ["a", "bc"], [question(level=3), question(2, chat)]) == [6, 0]
    assert calls == [
        {
            "prompts": ["Why?", [{"role": "user", "content": "Hi"}]],
            "completions": ["a", [{"role": "assistant", "content": "bc"}]],
            "completion_ids": [[7, 1], [7, 2]],
            "level": [3, None],
        }
    ]


async def awaited(completions):
    return [1, 0]


@pytest.mark.parametrize(
    "function",
    [
        lambda: np.array([1.0, 0.0]),
        lambda: torch.tensor([1, 0]),
        lambda: (torch.tensor(1.0), np.False_),
        partial(lambda first: [first, False], first=True),
        awaited,
    ],
    ids=["numpy", "tensor", "scalars", "partial", "async"],
)
def test_results_of_any_numeric_kind(function):
    assert scores(function, ["a", "b"]) == [1, 0]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("[1, float('nan')]", r"mine \(.*own\.py, line 1\) returned nan for data\.jsonl, line 2"),
        ("[float('inf'), 1]", r"returned inf for data\.jsonl, line 1"),
        ("[1, '1']", r"returned '1' for data\.jsonl, line 2"),
        ("[1]", "returned a list of 1 for 2 completions"),
        ("None", "returned None for 2 completions"),
        ("[1 / len(c) for c in completions]", r"mine failed on data\.jsonl, line 2: ZeroDiv.*own\.py, line 2\)"),
        ("[1 / (len(completions) - 2)]", "on none of them alone: ZeroDivisionError"),
    ],
)
def test_a_failing_function_is_named_with_its_record(result, message):
    Path("own.py").write_text(f"def mine(completions):\n    return {result}\n")
    with pytest.raises(PreparationError, match=message):
        scores("own.py:mine", ["a", ""])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("numbr", "Did you mean number"),
        ("number:3", "not understood"),
        ("pattern", "pattern:REGEX"),
        ("pattern:(a", "no regular expression"),
        ("absent.py:mine", r"absent\.py does not exist"),
        ("own.py", r"own\.py:FUNCTION"),
        ("own.py:mien", "no function mien. Did you mean mine"),
        ("own.py:mine", "takes `levels`, which is no column.*Did you mean level"),
        ("broken.py:mine", r"ModuleNotFoundError.*broken\.py, line 2"),
        ("garbled.py:mine", r"SyntaxError.*garbled\.py, line 1"),
        ("starts.py:mine", "starts a run when it is imported"),
        ("./runs/absent", "Unknown reward"),
        ("python:lambda", "another Python process"),
    ],
)
def test_rewards_that_cannot_serve_are_refused(name, message):
    Path("own.py").write_text("def mine(completions, levels): ...")
    Path("broken.py").write_text("import os\nimport no_such_module")
    Path("garbled.py").write_text("def mine(")
    Path("starts.py").write_text("import tunefork\ntunefork.grpo(model='m', data='d', reward='number')")
    with pytest.raises(RefusedError, match=message):
        rewards_of(name).check([question(level=1)])


def test_a_file_runs_once_and_finds_its_neighbours(capfd):
    Path("tunefork_test_neighbour.py").write_text("WORTH = 3")
    Path("own.py").write_text("from tunefork_test_neighbour import WORTH\nprint('ran')\na = b = lambda: [WORTH]")
    assert scores(["own.py:a", "own.py:b"], ["a"]) == [6]
    assert capfd.readouterr().out == "ran\n"


@pytest.mark.parametrize("has_guard", [True, False])
def test_only_a_guarded_script_is_offered_to_other_processes(has_guard, tmp_path):
    start = 'if __name__ == "__main__": ' if has_guard else ""
    script = tmp_path / "script.py"
    script.write_text(f"def mine(): return [5]\n{start}name = name_functions(mine)\n")
    name = runpy.run_path(str(script), {"name_functions": name_functions}, "__main__")["name"]
    assert re.fullmatch(f"{re.escape(str(script))}:mine" if has_guard else r"python:\w{8}:mine", name)
    script.unlink()
    assert scores(name, ["a"]) == [5]


def test_other_ranks_run_models_but_take_a_functions_opinion_from_the_first(tmp_path):
    (tmp_path / "judge").mkdir()
    sent, calls = [], []

    def function(completions):
        calls.append("function")
        return [2 / len(completions[0])]

    rewards = rewards_of([function, "judge"])
    assert rewards.models == [str(tmp_path / "judge")]
    rewards.load_models(lambda name: lambda questions, texts: calls.append("model") or [0.5])
    first = SimpleNamespace(is_first=True, broadcast_object=lambda value: sent.append(value) or value)
    second = SimpleNamespace(is_first=False, broadcast_object=lambda value: sent.pop(0))
    assert [judge(rewards, ["a"], ranks=ranks)[0].reward for ranks in (first, second)] == [2.5, 2.5]
    assert calls == ["function", "model", "model"]
    for ranks in (first, second):
        with pytest.raises(PreparationError, match="ZeroDivisionError"):
            judge(rewards, [""], ranks=ranks)


def test_an_async_function_works_inside_a_running_loop():
    async def notebook_cell():
        return scores(awaited, ["a", "b"])

    assert asyncio.run(notebook_cell()) == [1, 0]


def test_a_file_in_a_package_can_import_relatively():
    Path("tunefork_test_package/inner").mkdir(parents=True)
    Path("tunefork_test_package/__init__.py").write_text("WORTH = 3")
    Path("tunefork_test_package/inner/__init__.py").touch()
    Path("tunefork_test_package/inner/own.py").write_text("from .. import WORTH\nmine = lambda: [WORTH]")
    assert scores("tunefork_test_package/inner/own.py:mine", ["a"]) == [3]
