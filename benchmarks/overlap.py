"""What waiting costs a GRPO run on the CPU: for a slow reward with --rollout-lag, and for a few slow tool calls.

python -m benchmarks.overlap [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--steps 12]

Each time is from the first rollout to the end of the last step. The episodes' replies are scripted, so that all of them
call a tool three times.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median
from time import monotonic
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

import tunefork
from benchmarks.records import generated_records
from tunefork._config.settings import ToolSettings
from tunefork._core.cleanup import cleaning_up
from tunefork._core.sequences import Completion, Question
from tunefork._data.templates.tool_turns import ToolTurns
from tunefork._distributed.ranks import ALONE
from tunefork._generation.episodes import EpisodeRunner, at_once
from tunefork._generation.hosts import Hosts
from tunefork._generation.sampling import SamplingRequest
from tunefork._generation.toolbox import open_toolbox

_REWARD = """
import time

def score(completion_ids):
    time.sleep({seconds})
    return [sum(ids) % 7 for ids in completion_ids]
"""
_TOOL = '''
import time

def look_up(episode: int, turn: int) -> str:
    """Look it up.

    Args:
        episode: Its number.
        turn: Its number.
    """
    time.sleep(2 * (episode % 10 == turn))
    return "found"
'''
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_EPISODES, _TURNS = 32, 3


def _train(options: argparse.Namespace, folder: Path, lag: int, sleep: float) -> tuple[tunefork.Run, float]:
    (reward := folder / "reward.py").write_text(_REWARD.format(seconds=sleep))
    run = tunefork.grpo(
        model=options.model,
        data=[{"prompt": each["prompt"]} for each in generated_records({"prompt": 32, "completion": 1}, 64)],
        reward=f"{reward}:score",
        rollout_lag=lag,
        steps=options.steps,
        batch_size=4,
        group_size=4,
        max_new_tokens=16,
        device="cpu",
        out=tempfile.mkdtemp(dir=folder),
    )
    return run, sum(line["seconds"] for line in run.metrics)


def _slow_reward(options: argparse.Namespace, folder: Path) -> None:
    instant, seconds = _train(options, folder, lag=1, sleep=0)
    update = median(
        sum(line["phases"][name] for name in ("forward", "backward", "optimizer")) for line in instant.metrics
    )
    lagged, with_lag = _train(options, folder, lag=1, sleep=update)
    _, without_lag = _train(options, folder, lag=0, sleep=update)
    weights = [load_file(run.model_path / "adapter_model.safetensors") for run in (instant, lagged)]
    is_same = all(torch.equal(each, weights[1][name]) for name, each in weights[0].items())
    print(f"With an instant reward, {options.steps} steps take {seconds:.1f} s. An update takes {update:.2f} s.")
    ratios = f"{with_lag / seconds:.2f} times that, and {without_lag / seconds:.2f} without lag"
    print(f"With a reward that sleeps as long: {ratios}.")
    print(f"The lagged runs' weights are {'the same' if is_same else 'DIFFERENT'}.")


@cleaning_up()
def _slow_tools(options: argparse.Namespace, folder: Path) -> None:
    (file := folder / "tools.py").write_text(_TOOL)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.chat_template = _TEMPLATE

    def reply(request: SamplingRequest) -> list[Completion]:
        arguments = {"episode": request.key[0], "turn": request.key[-1] if len(request.key) > 1 else 1}
        call = f"<tool_call>{json.dumps({'name': 'look_up', 'arguments': arguments})}</tool_call>"
        ids = np.array([*tokenizer.encode(call), tokenizer.eos_token_id], np.int32)
        return [Completion(ids, np.zeros(len(ids), np.float32), has_stopped=True)]

    with_workers, without = (
        open_toolbox(ToolSettings(tools=[str(file)], max_turns=_TURNS + 1, workers=each)) for each in (None, 0)
    )
    cases = {"as workers start": with_workers, "in running workers": with_workers, "in this process": without}
    for name, toolbox in cases.items():
        assert toolbox
        toolbox.caller.start()
        runner = EpisodeRunner(toolbox, ToolTurns(tokenizer, []), Hosts(ALONE))
        question = Question("", [{"role": "user", "content": "Look."}], None, {}, "", toolbox.schemas)
        requests = [SamplingRequest(np.ones(4, np.int32), (number,), 1) for number in range(_EPISODES)]
        began = monotonic()
        episodes = runner.begin(requests, [question] * _EPISODES, 2000)
        groups: Any = episodes.advance(at_once(lambda requests: list(map(reply, requests))))
        calls = sum(each.transcript.counts["tool_calls"] - each.transcript.counts["failed_calls"] for (each,) in groups)
        print(f"{calls} calls {name}: {monotonic() - began:.1f} s")
    print(f"The slowest episode sleeps 2 s, and the turns' slowest calls {2 * _TURNS} s in all.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        _slow_tools(options, Path(folder))
        _slow_reward(options, Path(folder))


if __name__ == "__main__":
    main()
