"""The manual's commands run, its links lead somewhere, and its options are the code's."""

import csv
import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import nbformat
import pytest
from encoders import QUERIES, TEXTS, save_reader
from nbclient import NotebookClient
from tiny import save_tiny_model, tiny_tokenizer, uneven_pairs, uneven_records, write_jsonl
from transformers import AutoModelForSequenceClassification
from vision import noise, save_seeing

from tunefork._cli import main
from tunefork._cli.commands import COMMANDS
from tunefork._cli.parsing import parse
from tunefork._config import flag
from tunefork._config.reading import read_settings
from tunefork._objectives.methods import METHODS
from tunefork._runs.folder import open_config

ROOT = Path(__file__).parents[2]
DOCS = sorted(page.relative_to(ROOT).as_posix() for page in (ROOT / "docs").rglob("*.md"))
PAGES = ["README.md", "examples/README.md", *DOCS]

# These start child processes or need more hardware, so they are parsed and validated. All else is run.
NOT_RUN = {"doctor", "devices", "--nproc", "--devices", "--nodes", "torchrun", "srun", "--push"}
# These need a server, or a data set from the hub.
NOT_RUN |= {"--endpoint", "hellaswag"}
# The manual mentions these flags of other programs.
FOREIGN_FLAGS = {
    "--index-url",
    "--nproc-per-node",
    "--ntasks-per-node",
    "--gpus-per-task",
    "--gpus-per-node",
    *("--exclusive", "--time", "--signal", "--pty"),
    "--logdir",
    *("--temp", "--ctx-size", "--jinja"),
    *("--enable-lora", "--max-lora-rank", "--api-server-count", "--logprobs-mode", "--generation-config"),
    "--no-enable-chunked-prefill",
}

INSTRUCT_MODELS = ["MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
BASE_MODEL = "HuggingFaceTB/SmolLM2-135M"
_SUMS = [{"question": f"What is {row} + 1?", "answer": f"#### {row + 1}"} for row in range(8)]
DATA = {
    **dict.fromkeys(
        ["my.jsonl", "train.jsonl", "test.jsonl", "reviews.jsonl", "chats/a.json"],
        uneven_records(12),
    ),
    "instruction-data.json": uneven_records(12),
    **dict.fromkeys(["pairs.jsonl", "politeness_preferences.json"], uneven_pairs(8)),
    **dict.fromkeys(["gsm8k_train.jsonl", "maths.jsonl", "questions.jsonl", "held-out.jsonl"], _SUMS),
    "labelled.jsonl": [record | {"label": row % 2 == 0} for row, record in enumerate(uneven_records(8))],
    "intents.jsonl": [{"text": "Where is my card?", "choices": ["card", "loan"], "gold": 0}] * 2,
    **{name: [{"text": f"{name} {row}."} for row in range(12)] for name in ("corpus.jsonl", "general.jsonl")},
    "prompts.jsonl": [{"prompt": record["prompt"]} for record in uneven_records(8)],
}
TABLES = {
    **{
        f"banking77_{part}.csv": [("text", "category"), *((each["text"], each["label"]) for each in TEXTS)]
        for part in ("train", "test")
    },
    **{
        f"search-{part}.csv": [("query", "positive"), *((each["query"], each["positive"]) for each in records)]
        for part, records in (("train", QUERIES[:4]), ("test", QUERIES[4:]))
    },
}
RUNS_THAT_WRITE_NO_TEXT = {"runs/intents", "runs/search", "runs/reranker"}
# Their Python blocks use what their commands have written, and are run after those.
PAGES_WITH_PROGRAMS = [f"docs/guides/{method}.md" for method in ("classify", "embed", "rerank")]
# A page may use these without making them.
EARLIER_RUNS = {
    "runs/first": "sft --model MODEL --data train.jsonl",
    "runs/second": "sft --model MODEL --data train.jsonl --plain",
    "runs/reward": "reward --model MODEL --data pairs.jsonl",
}


def text_of(page):
    return (ROOT / page).read_text()


def commands_of(page):
    """The words of each line of the page's shell blocks that calls tunefork."""
    blocks = re.findall(r"^```(?:sh|bash)\n(.*?)^```", text_of(page), re.M | re.S)
    lines = [shlex.split(line, comments=True) for block in blocks for line in block.replace("\\\n", " ").splitlines()]
    return [words[: words.index(">")] if ">" in words else words for words in lines if "tunefork" in words]


def arguments_of(words):
    return words[words.index("tunefork") + 1 :]


def validate(arguments):
    given = parse(arguments, COMMANDS, None).keywords
    if kind := COMMANDS[arguments[0]].settings:
        read_settings(
            kind, {name: given[name] for name in given if name in kind.model_fields}, open_config(given.get("config"))
        )


def shortened(arguments):
    """Of a flag that is given twice, the last counts."""
    name = arguments[arguments[0] == "sweep"]
    kind = COMMANDS[name].settings
    caps = ["--device", "cpu"] if kind and "device" in kind.model_fields else []
    if name in METHODS:
        caps += ["--steps", "2", "--batch-size", "2"]
    if (
        name in ("grpo", "ppo", "chat")
        or (name == "predict" and arguments[1] not in RUNS_THAT_WRITE_NO_TEXT)
        or (name == "eval" and "--metric" in arguments)
        or "--on-policy" in arguments
    ):
        caps += ["--max-new-tokens", "4"]
    if "nf4" in arguments:
        caps += ["--plain"]  # Spares the child process that probes bitsandbytes.
    if "--matryoshka" in arguments:
        caps += ["--matryoshka", "8,16"]  # The stand-in has 32 dimensions.
    return arguments + caps


def mark_as_stopped(run):
    """Resuming a finished run would do nothing."""
    record = Path(run, "run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"status": "stopped"}))
    shutil.rmtree(Path(run, "model"))


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A folder with tiny models, data and runs under the names that the manual uses. A folder outranks a hub name."""
    folder = tmp_path_factory.mktemp("manual")
    for name in [*INSTRUCT_MODELS, BASE_MODEL]:
        save_tiny_model(folder / name, max_position_embeddings=1024)
    tiny_tokenizer(chat_template=None).save_pretrained(folder / BASE_MODEL)
    (folder / BASE_MODEL / "chat_template.jinja").unlink(missing_ok=True)
    for name, records in DATA.items():
        (folder / name).parent.mkdir(exist_ok=True)
        write_jsonl(folder / name, records)
    save_seeing(folder / "HuggingFaceTB/SmolVLM-256M-Instruct", "qwen3_vl")
    for split in (folder / "digits/train", folder / "digits/test"):
        split.mkdir(parents=True)
        noise(0).save(split / "1796.png")
        (split / "metadata.csv").write_text("file_name,question,answer\n1796.png,Which?,8\n1796.png,What?,8\n")
    save_reader(folder / "sentence-transformers/all-MiniLM-L6-v2")
    reranker = save_reader(folder / "cross-encoder/ms-marco-MiniLM-L6-v2")
    AutoModelForSequenceClassification.from_pretrained(reranker, num_labels=1).save_pretrained(reranker)
    for name, rows in TABLES.items():
        with (folder / name).open("w", newline="") as table:
            csv.writer(table).writerows(rows)
    (folder / "faq.csv").write_text("title,body\n" + "".join(f"{row['question']},{row['answer']}\n" for row in _SUMS))
    for name in ("reviews-train.tsv", "reviews-test.tsv", "sentiment_yelp.tsv"):
        (folder / name).write_text("".join(f"Review {row}.\t{row % 2}\n" for row in range(10)))
    (folder / "other.py").write_text("def fixed(completions):\n    return [len(text) for text in completions]\n")
    (folder / "tools.py").write_text(re.search(r"```python\n(.*?)```", text_of("docs/guides/tools.md"), re.S)[1])
    (folder / "task.yaml").write_text(re.search(r"```yaml\n(.*?)```", text_of("docs/reference/benchmarks.md"), re.S)[1])
    (folder / "sentiment.py").write_text(
        re.search(r"<<'END'\n(.*?)^END", text_of("docs/guides/make-data.md"), re.M | re.S)[1]
    )
    (folder / "run.yaml").write_text("model: MODEL\ndata: train.jsonl\n")
    shutil.copytree(ROOT / "examples", folder / "examples")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for run, command in EARLIER_RUNS.items():
            assert main(shortened([*command.split(), "--out", run])) == 0
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page)])
def test_a_pages_commands_work_in_order(page, stand_ins, tmp_path, monkeypatch):
    shutil.copytree(stand_ins, tmp_path, dirs_exist_ok=True)
    for run in EARLIER_RUNS:
        if f"--out {run}" in text_of(page):
            shutil.rmtree(tmp_path / run)
    monkeypatch.chdir(tmp_path)
    for words in commands_of(page):
        arguments = arguments_of(words)
        validate(arguments)
        if NOT_RUN.isdisjoint(words):
            if arguments[0] == "resume":
                mark_as_stopped(arguments[1])
            with Path("typed.txt").open("w+") as typed:
                monkeypatch.setattr("sys.stdin", typed)
                typed.write("Hello\n")
                typed.seek(0)
                assert main(shortened(arguments)) == 0, shlex.join(words)
            if "--keep" in arguments:  # No reply of a random model passes.
                write_jsonl(Path(arguments[arguments.index("--out") + 1]), uneven_records(12))
    if page in PAGES_WITH_PROGRAMS:
        (program,) = re.findall(r"^```python\n(.*?)^```", text_of(page), re.M | re.S)
        exec(compile(program, page, "exec"), {})


def test_the_tutorial_shows_every_command_that_is_no_further_method():
    shown = {arguments_of(words)[0] for words in commands_of("docs/tutorial.md")}
    assert shown == COMMANDS.keys() - METHODS.keys() | {"sft", "dpo"}


@pytest.mark.parametrize("recipe", sorted(path.name for path in (ROOT / "examples").glob("*.yaml")))
def test_a_recipe_is_run_by_the_command_in_its_own_heading(recipe):
    heading = re.search(r"^#\s+(tunefork .*)", text_of(f"examples/{recipe}"), re.M)[1].split()
    assert f"examples/{recipe}" in heading
    assert NOT_RUN.isdisjoint(heading)
    assert any(heading in commands_of(page) for page in PAGES)


def test_the_option_reference_is_current():
    assert text_of("docs/options.md") == runpy.run_path(str(ROOT / "docs/options.py"))["page"](), "run `make docs`"


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", text))


def known_flags():
    known = {"--help", "--version"}
    for command in COMMANDS.values():
        known |= {name for name in command.arguments if name.startswith("-")}
        for name, field in command.settings.model_fields.items() if command.settings else ():
            is_switch = field.annotation in (bool, bool | None)
            known |= {flag(name), flag(f"no_{name}")} if is_switch else {flag(name)}
    return known


@pytest.mark.parametrize("page", PAGES)
def test_every_flag_that_a_page_mentions_exists(page):
    text = text_of(page)
    # A page that runs a benchmark may also speak of the benchmarks' flags.
    scripts = (ROOT / "benchmarks").rglob("*.py") if "benchmarks" in text else ()
    of_benchmarks = {name for script in scripts for name in flags_in(script.read_text())}
    assert flags_in(text) - known_flags() - FOREIGN_FLAGS - of_benchmarks == set()


def prose_of(path):
    return re.sub(r"^```.*?^```", "", path.read_text(), flags=re.M | re.S)


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)", prose_of(path), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, "CONTRIBUTING.md", "simulator/README.md"])
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(ROOT / page)):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_readme_lists_every_page():
    assert [page for page in DOCS if f"({page})" not in text_of("README.md")] == []


def test_the_type_stub_is_current():
    stub = runpy.run_path(str(ROOT / "docs/stub.py"))["stub"]()
    assert text_of("src/tunefork/__init__.pyi") == stub, "run `make docs`"


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_notebook_runs_and_shows_its_progress_in_place_and_its_report(stand_ins, tmp_path):
    shutil.copytree(stand_ins / "HuggingFaceTB", tmp_path / "HuggingFaceTB")
    shutil.copy(ROOT / "examples" / "lighthouse.jsonl", tmp_path)
    notebook = nbformat.read(ROOT / "examples" / "notebook.ipynb", as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [each.get("data", {}).get("text/html", "") for cell in notebook.cells for each in cell.get("outputs", ())]
    assert [html.partition("></progress>")[0] for html in shown if "<progress" in html] == [
        '<progress value="18" max="18"'
    ]
    assert sum("Held-out loss" in html for html in shown if html.startswith("<iframe")) == 1
