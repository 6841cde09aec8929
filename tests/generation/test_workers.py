"""Tools and rewards in worker processes: what overlaps, what can be ended, and what a reward sees of an environment."""

import os
import signal
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from calling import CALLS
from launch_entries import wait_for
from sampling import TEXT
from tiny import tiny_tokenizer

from tunefork._config.settings import ToolSettings
from tunefork._core.cleanup import cleaning_up
from tunefork._core.errors import PreparationError, RefusedError
from tunefork._core.sequences import Completion, Question, Transcript
from tunefork._core.stopping import listening_for_stop
from tunefork._data.templates.responses import parse_response
from tunefork._data.templates.tool_turns import ToolTurns
from tunefork._distributed.ranks import ALONE
from tunefork._generation.episodes import EpisodeRunner, at_once
from tunefork._generation.hosts import Hosts
from tunefork._generation.rewards import open_rewards
from tunefork._generation.rewards.base import Sample
from tunefork._generation.rewards.functions import FunctionOpener
from tunefork._generation.sampling import SamplingRequest
from tunefork._generation.toolbox import open_toolbox
from tunefork._generation.workers import pool
from tunefork._objectives.grpo import GrpoSettings

QUESTION = Question("Add.", [{"role": "user", "content": "Add."}], None, {}, "line 1")
ACTING = """
import os, pathlib, sqlite3, subprocess, time

connection = sqlite3.connect(":memory:")

def _act(how):
    if how == "sleep":
        time.sleep(600)
    elif how == "child":
        pathlib.Path("child").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        sum(range(10**15))
    elif how == "exit":
        os.fork() or time.sleep(600)
        os._exit(1)
    elif how == "raise":
        raise KeyError("no")
    return connection.execute("select 1").fetchone() if how == "ask" else os.getpid()

def act(how: str) -> int:
    '''Act.

    Args:
        how: Any.
    '''
    return _act(how)

def score(completions):
    return [_act(each) for each in completions]
"""
GAME = """
import dataclasses, enum, sqlite3, time

class State(enum.Enum):
    OPEN, WON = 1, 2

@dataclasses.dataclass(frozen=True)
class Place:
    name: str

class Game:
    def reset(self):
        self.database, self.state, self.seen = sqlite3.connect(":memory:"), State.OPEN, set()
        self.database.execute("create table moves (name)")

    async def act(self, how: str) -> int:
        '''Act.

        Args:
            how: Any.
        '''
        time.sleep(600 * (how == "sleep"))
        sum(range(10**15 * (how == "native")))
        self.database.execute("insert into moves values (?)", [how])
        self.state = State.WON
        self.seen.add(Place(how))
        return len(self.seen)

async def score(completions, environments):
    for game in environments:
        assert isinstance(game, Game) and game.state is State.WON and not hasattr(game, "absent")
        assert Place("left") in game.seen and await game.act("last") == len(game.seen)
    return [len([name for (name,) in game.database.execute("select * from moves")]) for game in environments]

def hang(completions, environments):
    environments[0].database.execute("with recursive t as (select 1 union all select 1 from t) select count(*) from t")
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pool, "_SECONDS_TO_RETURN", 0.3)
    Path("acting.py").write_text(ACTING)
    Path("game.py").write_text(GAME)
    with cleaning_up():
        yield


@pytest.fixture
def tools():
    def open_(name, **settings):
        toolbox = open_toolbox(ToolSettings(tools=[name], **settings))
        toolbox.caller.start()
        return toolbox

    return open_


def results_of(toolbox, *turns, environments=None):
    calls = [[{"name": "act", "arguments": {"how": how}} for how in turn] for turn in turns]
    answers = toolbox.submit(list(zip(environments or [None] * len(calls), calls, strict=True)))
    return [[each.text for each in own.result(60)] for own in answers]


def rewards_of(name, **settings):
    settings = GrpoSettings(model="m", data=["d"], reward=[name], **settings)
    return open_rewards(settings.reward, None, FunctionOpener(settings))


def scores(rewards, *texts):
    return [
        each.reward
        for each in rewards.score([QUESTION] * len(texts), list(map(parse_response, texts)), [[]] * len(texts), ALONE)
    ]


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


LATE = "Error: TimeoutError: there was no answer within 0.5 s"


def test_a_call_that_hangs_or_dies_is_ended_with_its_children_and_spoils_no_other(tools):
    toolbox = tools("acting.py", tool_timeout=0.5)
    found = results_of(toolbox, ["child", "ask"], ["sleep", "ask"], ["exit", "ask"], ["raise", "ask"])
    ended = "Error: ProcessEndedError: its worker process has ended with the status 1"
    assert found == [[first, "[1]"] for first in (LATE, LATE, ended, "Error: KeyError: 'no'")]
    wait_for(lambda: is_gone(int(Path("child").read_text())), 10)


@pytest.mark.parametrize("workers", [None, 0])
def test_tools_and_rewards_run_in_this_process_only_when_asked(tools, workers):
    ((tool,),) = results_of(tools("acting.py", workers=workers), ["pid"])
    (reward,) = scores(rewards_of("acting.py:score", workers=workers), "pid")
    assert [int(each) == os.getpid() for each in (tool, reward)] == [workers == 0] * 2


@pytest.mark.parametrize(
    ("code", "variable"),
    [
        ("seen.append(1)", "seen"),
        ("table['a']['b'] += 1", "table"),
        ("global count; count = 1", "count"),
        ("del seen[0]", "seen"),
        ("seen = []; seen.append(table.get('a')); os.environ['A'] = 'a'", None),
    ],
)
def test_tools_that_change_a_global_stay_in_one_process_unless_workers_are_asked_for(code, variable):
    Path("stateful.py").write_text(f"{ACTING}\nseen, table = [], {{}}\ndef _helper():\n    {code}")
    by_default, asked = (open_toolbox(ToolSettings(tools=["stateful.py"], workers=each)) for each in (None, 2))
    assert f"variable {variable}," in by_default.why_in_this_process if variable else not by_default.why_in_this_process
    assert asked.why_in_this_process is None


def test_a_reward_of_the_environments_alone_is_no_tool():
    Path("game.py").write_text(GAME.replace("completions, environments", "environments"))
    assert [each["function"]["name"] for each in open_toolbox(ToolSettings(tools=["game.py"])).schemas] == ["act"]


def test_later_workers_run_the_file_as_it_was(tools):
    toolbox = tools("acting.py")
    Path("acting.py").write_text("1 / 0")
    assert results_of(toolbox, ["exit", "ask"])[0][1] == "[1]"


def test_a_file_that_cannot_be_imported_twice_names_the_way_out(tools):
    Path("once.py").write_text(ACTING + "os.mkdir('lock')")
    with pytest.raises(RefusedError, match=r"FileExistsError.*--workers 0"):
        tools("once.py")


def episodes_in(environments):
    response = parse_response("done")
    return [Sample(QUESTION, response, [], Transcript((), [], [], response, "", {}, each)) for each in environments]


def test_a_reward_reads_environments_in_their_workers_and_has_no_opinion_of_a_lost_one(tools):
    toolbox = tools("game.py:Game", tool_timeout=0.5)
    environments, _ = toolbox.begin([QUESTION] * 3)
    found = results_of(
        toolbox, ["left", "right"], ["left", "native", "up"], ["sleep", "left"], environments=environments
    )
    assert (found[0], found[1][:2], found[2]) == (["1", "2"], ["1", LATE], [LATE, "1"])
    assert rewards_of("game.py:score").on_host(episodes_in(environments)) == {"score": [3, None, 2]}
    with pytest.raises(PreparationError, match=r"hang gave no answer within --reward-timeout 0\.5"):
        rewards_of("game.py:hang", reward_timeout=0.5).on_host(episodes_in(environments))


def test_a_stop_ends_a_reward_that_hangs_in_native_code():
    rewards = rewards_of("acting.py:score")
    (pid,) = scores(rewards, "pid")

    def stop():
        wait_for(Path("child").exists)
        os.kill(os.getpid(), signal.SIGTERM)

    with listening_for_stop():
        threading.Thread(target=stop).start()
        with pytest.raises(PreparationError, match="score had not answered"):
            scores(rewards, "child")
    wait_for(lambda: is_gone(int(pid)), 10)


def test_a_reward_that_dies_is_named_with_its_record():
    with pytest.raises(PreparationError, match="score failed on line 1: ProcessEndedError"):
        scores(rewards_of("acting.py:score"), "exit")


def test_a_commands_workers_end_with_it_and_do_not_start_again():
    Path("acting.py").write_text(ACTING + "log = open('log', 'w'); log.write('kept')")
    with cleaning_up():
        rewards = rewards_of("acting.py:score")
        (pid,) = scores(rewards, "pid")
    assert (is_gone(int(pid)), Path("log").read_text()) == (True, "kept")
    with pytest.raises(PreparationError, match="has ended"):
        scores(rewards, "pid")


def test_a_worker_does_not_wait_for_tunefork_to_be_imported():
    Path("reward.py").write_text("import sys\nscore = lambda completions: ['tunefork' in sys.modules]")
    assert scores(rewards_of("reward.py:score"), "a") == [0]


def test_a_worker_finds_the_modules_that_the_program_finds(monkeypatch, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "yaml.py").write_text("WORTH = 3")
    Path("reward.py").write_text("import yaml\nscore = lambda: [yaml.WORTH]")
    monkeypatch.syspath_prepend(tmp_path / "own")
    assert scores(rewards_of("reward.py:score"), "a") == [3]


def test_a_time_limit_is_refused_where_it_could_not_be_kept():
    with pytest.raises(RefusedError, match="--reward-timeout cannot end"):
        rewards_of("acting.py:score", reward_timeout=1, workers=0)


def test_a_slow_call_holds_up_only_its_own_episode(tools):
    """The first call answers only once the other episodes have had all their turns."""
    Path("adding.py").write_text("""
import os, time

def add(a: int, b: int) -> int:
    '''Add.

    Args:
        a: One.
        b: Other.
    '''
    try:
        os.mkdir("first")
    except FileExistsError:
        return 3
    while not os.path.exists("others"):
        time.sleep(0.01)
    return 3
""")
    tokenizer, toolbox, batches = tiny_tokenizer(), tools("adding.py", max_turns=3), []
    ids = np.array([*tokenizer.encode(CALLS["good"]), 2], np.int32)

    def sample(requests):
        batches.append(sum(each.count for each in requests))
        if sum(batches) == 4 + 3 + 3:
            Path("others").touch()
        return [[Completion(ids, np.zeros(len(ids)), has_stopped=True)] * each.count for each in requests]

    runner = EpisodeRunner(toolbox, ToolTurns(tokenizer, []), Hosts(ALONE))
    episodes = runner.begin([SamplingRequest(TEXT[:5], (0,), 4)], [replace(QUESTION, tools=toolbox.schemas)], 2000)
    (group,) = episodes.advance(at_once(sample))
    assert [dict(each.transcript.counts) for each in group] == [{"turns": 3, "tool_calls": 2, "failed_calls": 0}] * 4
    assert batches[-2:] == [1, 1]
