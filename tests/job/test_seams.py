"""Every method against every command that takes a run: the trained prompt, changed inputs, and the output guard.

The methods come from `METHODS`, and the commands from `COMMANDS`. A new method joins by itself. A new command fails
`test_every_command_is_in_the_tables` until it has its rows.
"""

import json
import shutil
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import pytest
from encoders import QUERIES, TEXTS
from oracles import stopping_after
from safetensors.torch import load_file, save_file
from tiny import CHATML, save_tiny_model, tiny_tokenizer, uneven_pairs, uneven_records, write_jsonl
from transformers import AutoTokenizer

import tunefork
from tunefork import RefusedError
from tunefork._cli.commands import COMMANDS
from tunefork._commands.train import trainer
from tunefork._core.sequences import TEXT_TAKES, OutputKind
from tunefork._generation.sampling import Sampler
from tunefork._models.policy import Policy
from tunefork._objectives.methods import METHODS

CPU = {"device": "cpu", "precision": "fp32"}
TEMPLATE = "{% if tools %}{{ tools | tojson }}{% endif %}{% if mood %}Be {{ mood }}.{% endif %}" + CHATML
SYSTEM, ARGUMENTS = 'Say "red"\nor {{ blue }}.', {"mood": "kind"}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "É", "parameters": {"type": "object"}}}]
SCORER = "def length(completions):\n    return [len(each) for each in completions]\n"
QUESTION = "Why?"
# These read texts as they are, and the others read conversations through a chat template.
READS_TEXTS = [name for name, method in METHODS.items() if method.takes in TEXT_TAKES]
READS_CHATS = [name for name in METHODS if name not in READS_TEXTS]
WRITES_TEXT = [name for name in READS_CHATS if METHODS[name].head is not OutputKind.SCORE]
# For the slowest seams, where by default `embed` stands for all that read texts.
MOST_METHODS = [
    pytest.param(name, marks=[pytest.mark.exhaustive] * (name in ("classify", "rerank"))) for name in METHODS
]


def takes_pairs(name):
    return METHODS[name].takes in ("pairs", "labels", "whole_pairs")


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A chain of models, each made from the one before, and a file of every other kind that a job can read."""
    root = tmp_path_factory.mktemp("world")
    found = SimpleNamespace(root=root, **{name: root / name for name in ("base", "full", "model", "judge", "teacher")})
    save_tiny_model(found.base)
    tiny_tokenizer(TEMPLATE).save_pretrained(found.base)
    found.first_data = write_jsonl(root / "first.jsonl", uneven_records(3))
    found.replies = write_jsonl(root / "replies.jsonl", uneven_records(4))
    found.pairs = write_jsonl(root / "pairs.jsonl", uneven_pairs(4))
    found.held_out = {False: write_jsonl(root / "held.jsonl", uneven_records(6)[4:])}
    found.held_out[True] = write_jsonl(root / "held-pairs.jsonl", uneven_pairs(6)[4:])
    found.texts = {}
    for name in READS_TEXTS:
        records, column = (TEXTS, "text") if METHODS[name].takes == "classes" else (QUERIES, "query")
        records = [each | {column: f"What {each[column]}"} for each in records]
        found.texts[name] = {
            "data": write_jsonl(root / f"{name}.jsonl", records[:4]),
            "eval_data": write_jsonl(root / f"held-{name}.jsonl", records[4:]),
        }
    found.template, found.tools, found.scorer = root / "chat.jinja", root / "tools.json", root / "scorer.py"
    found.template.write_text(TEMPLATE)
    found.tools.write_text(json.dumps(TOOLS))
    found.scorer.write_text(SCORER)
    first = {"model": found.base, "steps": 1, "adapter": "none", **CPU}
    tunefork.export(tunefork.sft(**first, data=found.first_data, out=found.full), out=found.model, device="cpu")
    tunefork.sft(**first, data=found.first_data, out=found.teacher)
    tunefork.reward(**first, data=found.pairs, out=found.judge)
    return found


def settings_of(name, world):
    """Every kind of input that the method can have."""
    if name in READS_TEXTS:
        own = {"query_prompt": SYSTEM} if name == "embed" else {}
        return {"model": world.model, **world.texts[name], "steps": 2, "batch_size": 2, **own, **CPU}
    optional = {"reward": [world.judge, f"{world.scorer}:length"], "teacher": world.teacher}
    optional |= (
        {"max_new_tokens": 2, "group_size": 2, "updates_per_rollout": 1} if METHODS[name].takes == "prompts" else {}
    )
    return {
        "model": world.model,
        "data": world.pairs if takes_pairs(name) else world.replies,
        "eval_data": world.held_out[takes_pairs(name)],
        "chat_template": world.template,
        "tools": world.tools,
        "system": SYSTEM,
        "template_args": ARGUMENTS,
        "steps": 2,
        "batch_size": 2,
        **{setting: value for setting, value in optional.items() if setting in METHODS[name].settings.model_fields},
        **CPU,
    }


@pytest.fixture(scope="module")
def trained(world):
    @cache
    def train(name, kind="finished"):
        settings, out = settings_of(name, world), world.root / f"{name}-{kind}"
        if kind == "from-records":  # The records have the prompt's parts, and are gone before the run is used.
            own = {"system": SYSTEM, "tools": TOOLS, "chat_template_kwargs": ARGUMENTS}
            records = [json.loads(line) | own for line in settings["data"].read_text().splitlines()]
            settings |= dict.fromkeys(("system", "tools", "template_args", "eval_data"))
            settings["data"] = write_jsonl(world.root / "brief.jsonl", records)
        with stopping_after(None if kind == "finished" else 2 if kind == "from-records" else 1):
            trainer(name)(**settings | {"steps": 3}, save_every=1, out=out)
        (world.root / "brief.jsonl").unlink(missing_ok=True)
        return out

    return train


# The trained prompt.


@contextmanager
def watching_ids():
    """Every row of ids that a model reads or continues."""
    seen, forward, sample = [], Policy.forward, Sampler._sample
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Policy,
            "forward",
            lambda self, rows, *a, **k: (seen.extend(r.ids.tolist() for r in rows), forward(self, rows, *a, **k))[1],
        )
        patch.setattr(
            Sampler,
            "_sample",
            lambda self, groups, *a: (seen.extend(g.prompt.tolist() for g in groups), sample(self, groups, *a))[1],
        )
        yield seen


def while_watching(work):
    def rows(*arguments, **options):
        with watching_ids() as seen:
            work(*arguments, **options)
        return seen

    return rows


def served(format):
    def rows(run, folder, record, **options):
        tunefork.export(run, out=folder / "export", format=format, device="cpu", **options)
        tokenizer = AutoTokenizer.from_pretrained(folder / "export")
        return [
            tokenizer.apply_chat_template([{"role": "user", "content": QUESTION}], add_generation_prompt=True)[
                "input_ids"
            ]
        ]

    return rows


SHORT = {"max_new_tokens": 1, **CPU}
# Each gives the rows of ids that it would show the model, for a record that has only the question.
ON_ANY_MODEL = {
    "eval": while_watching(lambda run, _, record, **options: tunefork.eval(run, data=[record], **CPU, **options)),
    "export": served("transformers"),
    "export --format adapter": served("adapter"),
}
ON_A_WRITER = {
    "eval --metric": while_watching(
        lambda run, _, record, **options: tunefork.eval(run, data=[record], metric="pattern:a", **SHORT, **options)
    ),
    "predict": while_watching(
        lambda run, folder, record, **options: tunefork.predict(
            run, data=[record], out=folder / "out.jsonl", **SHORT, **options
        )
    ),
    "chat": while_watching(lambda run, _, __, **options: tunefork.chat(run, QUESTION, **SHORT, **options)),
}
AS_A_LATER_STAGE = {
    "preview": lambda run, _, record: [row["ids"] for row in tunefork.preview(model=run, data=[record])],
    "sweep": while_watching(
        lambda run, folder, record: tunefork.sweep(
            "reward", grid={"lr": [0]}, model=run, data=[record], out=folder / "sweep", **CPU
        )
    ),
    "Run.load_tokenizer": lambda run, _, __: [
        tunefork.Run(run)
        .load_tokenizer()
        .apply_chat_template([{"role": "user", "content": QUESTION}], add_generation_prompt=True)["input_ids"]
    ],
}
PAIR = {"prompt": QUESTION, "chosen": "Yes", "rejected": "No"}


def assert_has_the_trained_prompt(rows):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    expected = tiny_tokenizer(TEMPLATE).apply_chat_template(messages, TOOLS, add_generation_prompt=True, **ARGUMENTS)[
        "input_ids"
    ]
    assert expected in [row[: len(expected)] for row in rows]


def uses_of(name):
    return ON_ANY_MODEL | (ON_A_WRITER if name in WRITES_TEXT else {})


@pytest.mark.parametrize(
    ("name", "use"), [(name, use) for name in READS_CHATS for use in uses_of(name) | AS_A_LATER_STAGE]
)
@pytest.mark.sampled(every=2)
def test_a_command_sees_the_trained_prompt(name, use, trained, tmp_path):
    assert_has_the_trained_prompt((uses_of(name) | AS_A_LATER_STAGE)[use](trained(name), tmp_path, PAIR))


@pytest.mark.parametrize(("name", "use"), [(name, use) for name in READS_CHATS for use in uses_of(name)])
@pytest.mark.sampled(every=3)
def test_a_checkpoint_has_the_prompt_that_all_records_shared_and_needs_no_data(name, use, trained, tmp_path):
    assert_has_the_trained_prompt(uses_of(name)[use](trained(name, "from-records"), tmp_path, PAIR, checkpoint=1))


@pytest.mark.parametrize("name", READS_CHATS)
def test_a_later_stage_sees_the_trained_prompt(name, trained, world, tmp_path):
    inherited = ("system", "tools", "template_args", "chat_template", "eval_data")
    record = PAIR if takes_pairs(name) else {"prompt": QUESTION, "completion": "Yes"}
    settings = settings_of(name, world) | dict.fromkeys(inherited) | {"model": trained("sft"), "data": [record]}
    with watching_ids() as seen:
        trainer(name)(**settings, out=tmp_path)
    assert_has_the_trained_prompt(seen)


ON_A_READER = {
    "eval": lambda run, _, data: tunefork.eval(run, data=data, **CPU),
    "predict": lambda run, folder, data: tunefork.predict(run, data=data, out=folder / "out.jsonl", **CPU),
}


@pytest.mark.parametrize("use", [*ON_A_READER, "preview", "embed"])
@pytest.mark.parametrize("is_exported", [False, True], ids=["run", "export"])
@pytest.mark.sampled(every=3)
def test_a_command_sees_an_embedding_models_query_prompt(use, is_exported, trained, tmp_path):
    model, data = trained("embed"), [each | {"query": QUESTION} for each in QUERIES[:2]]
    if is_exported:
        tunefork.export(model, out=(model := tmp_path / "export"), device="cpu")
    with watching_ids() as seen:
        if use == "preview":
            seen += [row["ids"] for row in tunefork.preview(method="embed", model=model, data=data)]
        elif use == "embed":
            tunefork.embed(model=model, data=data, steps=1, out=tmp_path / "later", **CPU)
        else:
            ON_A_READER[use](model, tmp_path, data)
    assert any(tiny_tokenizer().decode(row).startswith(SYSTEM + QUESTION) for row in seen)


def test_a_reward_model_scores_under_its_own_prompt(trained, llama):
    with watching_ids() as seen:
        tunefork.eval(llama, data=[{"prompt": QUESTION}], metric=trained("reward"), **SHORT)
    assert_has_the_trained_prompt(seen)


# Changed inputs.


@contextmanager
def changed(path):
    original = path.read_bytes()
    if path.suffix == ".safetensors":
        save_file(
            {name: each + 0.01 for name, each in load_file(path).items()}, path.with_suffix(".new"), {"format": "pt"}
        )
        path.with_suffix(".new").replace(path)
    else:
        old, new = {".jsonl": (b"What", b"Which"), ".jinja": (b"Be ", b"Seem "), ".py": (b"len(", b"-len(")}.get(
            path.suffix, (b"{", b'{"x": 1, ')
        )
        path.write_bytes(original.replace(old, new, 1))
    assert path.read_bytes() != original
    try:
        yield
    finally:
        path.write_bytes(original)


def inputs_of(settings, world):
    """By kind, a file to change, and a word that the refusal must have."""
    found = {
        "weights": (world.model / "model.safetensors", "base model"),
        "config": (world.model / "config.json", "base model"),
        "stop tokens": (world.model / "generation_config.json", "generation config"),
        "data": (settings["data"], "data"),
    }
    if "chat_template" in settings:
        found |= {"template": (world.template, "chat template"), "schemas": (world.tools, "tools")}
    found |= {"held-out data": (settings["eval_data"], "held-out")} if settings.get("eval_data") else {}
    found |= {"teacher": (world.teacher / "model" / "model.safetensors", "teacher")} if "teacher" in settings else {}
    if {"reward", "metric"} & settings.keys():
        found["reward model"] = world.judge / "model" / "model.safetensors", "reward model"
        found["code"] = world.scorer, "code"
    return found


@pytest.mark.parametrize("name", METHODS)
def test_resume_notices_each_changed_input(name, trained, world, capsys):
    run, inputs = trained(name, "stopped"), inputs_of(settings_of(name, world), world)
    code = inputs.pop("code", None)
    for file, word in inputs.values():
        with changed(file), pytest.raises(RefusedError, match=word):
            tunefork.resume(run)
    if code:  # A function may be fixed, since its failure is the usual reason to resume.
        with changed(code[0]):
            tunefork.resume(run)
        assert "scorer.py:length has changed" in capsys.readouterr().err
    assert tunefork.resume(run).info["status"] == "finished"


@pytest.mark.parametrize("name", MOST_METHODS)
@pytest.mark.sampled(every=2)
def test_a_continued_sweep_notices_each_changed_input(name, world, tmp_path):
    settings = settings_of(name, world) | {"out": tmp_path / "sweep"}
    best = tunefork.sweep(name, grid={"lr": [1e-4]}, **settings)["best"]
    for file, word in inputs_of(settings, world).values():
        with changed(file), pytest.raises(RefusedError, match=word):
            tunefork.sweep(name, grid={"lr": [1e-3]}, **settings)
    assert tunefork.sweep(name, grid={"lr": [1e-4]}, **settings)["best"] == best


def test_a_continued_predict_notices_each_changed_input(world, tmp_path):
    settings = {"data": world.replies, "chat_template": world.template, "tools": world.tools, "out": tmp_path / "out"}
    settings |= {"metric": [world.judge, f"{world.scorer}:length"], **SHORT}
    first = tunefork.predict(world.model, **settings)
    for file, word in inputs_of(settings, world).values():
        with changed(file), pytest.raises(RefusedError, match=word):
            tunefork.predict(world.model, **settings)
    assert tunefork.predict(world.model, **settings) == first


@pytest.mark.parametrize("name", READS_TEXTS)
@pytest.mark.sampled(every=3)
def test_a_continued_predict_by_a_head_notices_each_changed_input(name, trained, world, tmp_path):
    run, data = trained(name), world.texts[name]["data"]
    first = ON_A_READER["predict"](run, tmp_path, data)
    for file, word in ((data, "data"), (run / "model" / "adapter_model.safetensors", "model|adapter")):
        with changed(file), pytest.raises(RefusedError, match=word):
            ON_A_READER["predict"](run, tmp_path, data)
    assert ON_A_READER["predict"](run, tmp_path, data) == first


@pytest.mark.parametrize("name", READS_TEXTS)
def test_every_command_refuses_a_head_whose_base_has_changed(name, trained, world, tmp_path):
    run, data = trained(name), world.texts[name]["data"]
    later = settings_of(name, world) | {"model": run, "out": tmp_path / "out"}
    works = [lambda use=use: use(run, tmp_path, data) for use in ON_A_READER.values()]
    works += [lambda use=use: ON_ANY_MODEL[use](run, tmp_path, None) for use in ON_ANY_MODEL if "export" in use]
    works += [
        lambda: tunefork.eval(run, data=data, checkpoint=2, **CPU),
        lambda: tunefork.preview(method=name, model=run, data=data),
        lambda: trainer(name)(**later),
        lambda: tunefork.sweep(name, grid={"lr": [0]}, **later),
        tunefork.Run(run).load_model,
    ]
    with changed(world.model / "model.safetensors"):
        for work in works:
            with pytest.raises(RefusedError, match="base model"):
                work()


@pytest.mark.parametrize("name", READS_CHATS)
def test_every_command_refuses_an_adapter_whose_base_has_changed(name, trained, world, tmp_path):
    run, later = trained(name), settings_of("sft", world) | {"out": tmp_path / "later"}
    other_roles = (
        {"teacher": lambda: tunefork.distill(**later, teacher=run)}
        if name in WRITES_TEXT
        else {"reward": lambda: tunefork.grpo(**later, reward=run)}
    )
    with changed(world.model / "model.safetensors"):
        later["model"] = world.base
        works = [lambda use=use: use(run, tmp_path, PAIR) for use in (uses_of(name) | AS_A_LATER_STAGE).values()]
        works += [lambda use=use: use(run, tmp_path, PAIR, checkpoint=2) for use in uses_of(name).values()]
        for work in (*works, *other_roles.values(), tunefork.Run(run).load_model):
            with pytest.raises(RefusedError, match="base model"):
                work()


# The output guard.


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock" and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def writers_of(name, world, run):
    """Each command that writes, as a function of --out. All but training read the method's run."""
    settings = settings_of(name, world) | {"overwrite": True}
    data = settings["data"] if name in READS_TEXTS else world.replies if name in WRITES_TEXT else [PAIR]
    found = {
        name: lambda out: trainer(name)(**settings, out=out),
        "sweep": lambda out: tunefork.sweep(name, grid={"lr": [0]}, **settings, out=out),
        "export": lambda out: tunefork.export(run, out=out, overwrite=True, device="cpu"),
        "report": lambda out: tunefork.report(run, out=out),
        "split": lambda out: tunefork.split(data=world.replies, out=out, overwrite=True),
        "eval": lambda out: tunefork.eval(run, data=data, report=out, device="cpu"),
        "compare": lambda out: tunefork.compare(run, run, report=out),
    }
    if name in WRITES_TEXT:
        found["predict"] = lambda out: tunefork.predict(run, data=world.replies, out=out, overwrite=True, **SHORT)
    elif name in READS_TEXTS:
        found["predict"] = lambda out: tunefork.predict(run, data=data, out=out, overwrite=True, **CPU)
    return found


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.sampled(every=2)
def test_no_output_harms_an_input_or_what_that_was_made_from(name, trained, world):
    run, settings = trained(name), settings_of(name, world)
    targets = [world.model, world.full, world.full / "model", world.base, world.base / "config.json", world.first_data]
    targets += [
        settings[each] for each in ("data", "eval_data", "chat_template", "tools", "teacher") if each in settings
    ]
    targets += [world.judge, world.scorer] if "reward" in settings else []
    before = contents(world.root)
    for command, write in writers_of(name, world, run).items():
        for out in targets if command in (name, "sweep") else [*targets, run, run / "model", run / "metrics.jsonl"]:
            with pytest.raises(RefusedError):
                write(out)
    assert contents(world.root) == before


@pytest.mark.parametrize("name", MOST_METHODS)
@pytest.mark.sampled(every=2)
def test_no_output_harms_a_file_that_tunefork_did_not_write(name, trained, world, tmp_path):
    for file in ("run.json", "sweep.json", "model/net.py", "tokenizer.py", "README.md"):
        (tmp_path / "other" / file).parent.mkdir(exist_ok=True)
        (tmp_path / "other" / file).write_text('{"format": 1, "prediction": 1}\n')
    before = contents(tmp_path)
    for write in writers_of(name, world, trained(name)).values():
        for out in (tmp_path / "other", tmp_path / "other" / "run.json"):
            with pytest.raises(RefusedError):
                write(out)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("command", "beside", "inside"),
    [
        ("sft", "notes.txt", "model/net.py"),
        ("sweep", "lr-0.0/notes.txt", "lr-0.0/model/net.py"),
        ("export", None, "tokenizer.py"),
    ],
)
def test_a_users_file_in_an_output_outlives_overwrite(command, beside, inside, trained, world, tmp_path):
    write, out = writers_of("sft", world, trained("sft"))[command], tmp_path / "out"
    write(out)
    (out / inside).write_text("mine")
    with pytest.raises(RefusedError, match=inside.rpartition("/")[2]):
        write(out)
    shutil.move(out / inside, kept := out / beside if beside else tmp_path / "elsewhere")
    files = set(contents(out))
    write(out)
    assert (kept.read_text(), set(contents(out))) == ("mine", files)


def test_every_command_is_in_the_tables(world):
    prompted = {use.split()[0] for use in ON_ANY_MODEL | ON_A_WRITER | AS_A_LATER_STAGE}
    writing = writers_of("sft", world, None).keys()
    for name, command in COMMANDS.items():
        options = {*(command.settings.model_fields if command.settings else ()), *command.arguments}
        # `resume` uses a run's own format, and `doctor` reads only a config.
        if name not in (*METHODS, "resume", "doctor"):
            assert name in prompted or not options & {"model", "run"}, name
            assert name in writing or not options & {"out", "--out", "--report"}, name
