"""Fixtures that the commands' tests share."""

import io

import pytest
from inference_oracles import CPU, RECORDS

import tunefork
from tunefork._cli import main


@pytest.fixture(scope="module")
def train(llama, tmp_path_factory):
    def run(method, data, **settings):
        defaults = {"model": llama, "steps": 2, "lr": 1e-2, "eval_data": data, **CPU}
        return getattr(tunefork, method)(data=data, out=tmp_path_factory.mktemp(method), **defaults | settings)

    return run


@pytest.fixture(scope="module")
def tuned(train):
    return train("sft", RECORDS)


@pytest.fixture
def command(capsys, monkeypatch):
    def run(*words, stdin="", is_terminal=False):
        monkeypatch.setattr("sys.stdin", typed := io.StringIO(stdin))
        typed.isatty = lambda: is_terminal
        capsys.readouterr()
        precision = [] if words[0] == "export" else ["--precision", "fp32"]
        return main([*map(str, words), "--device", "cpu", *precision]), *capsys.readouterr()

    return run
