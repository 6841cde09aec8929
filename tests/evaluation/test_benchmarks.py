"""`eval --benchmark`, against lm-evaluation-harness's own `hf` model."""

import json
import os
from contextlib import contextmanager

import pytest
import torch
from families import save_family
from spies import FOREST
from tiny import save_tiny_model, write_jsonl

from tunefork._config import ModelSettings
from tunefork._config.inference import InferenceSettings
from tunefork._core.errors import RefusedError
from tunefork._core.kept import KeptAnswers
from tunefork._evaluation.benchmarks.running import Benchmarks
from tunefork._evaluation.benchmarks.settings import BenchmarkSettings
from tunefork._generation.sampling import Sampler
from tunefork._job.hardware import take_hardware
from tunefork._models.policy import Policy
from tunefork._models.source import open_model_source
from tunefork._runs.intervals import interval, is_beyond_noise, versus

pytestmark = pytest.mark.slow

CHOICES = ["red", "blue", "red or blue", "Yes"]
DOCUMENTS = [
    {"text": f"What is {row}?" + " Yes" * (row % 3), "gold": row % 4, "long": f"{row} red or blue. " * (1 + 3 * row)}
    for row in range(7)
]


def listed(*metrics):
    return [{"metric": name} for name in metrics]


TASKS = {
    "choosing": {
        "output_type": "multiple_choice",
        "doc_to_choice": CHOICES,
        "doc_to_target": "gold",
        "num_fewshot": 2,
        "metric_list": listed("acc", "acc_norm", "mcc"),
    },
    "completing": {"output_type": "loglikelihood", "doc_to_target": " red", "test_split": "train"},
    "reading": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "long"},
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": "red",
        "num_fewshot": 1,
        "generation_kwargs": {"until": ["\n\n", "s", "<|im_start|>"], "max_gen_toks": 12},
        "metric_list": listed("exact_match", "chrf"),
        "filter_list": [
            {"name": "whole", "filter": [{"function": "take_first"}]},
            {"name": "lower", "filter": [{"function": "lowercase"}, {"function": "take_first"}]},
        ],
    },
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """With tied embeddings, a random model would only repeat its last token."""
    return save_tiny_model(tmp_path_factory.mktemp("untied"), tie_word_embeddings=False)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    splits = {"test": DOCUMENTS, "train": DOCUMENTS[:3:-1]}
    files = {name: str(write_jsonl(folder / f"{name}.jsonl", own)) for name, own in splits.items()}
    return {"data_files": files, "cache_dir": str(folder / "cache")}


@pytest.fixture
def task(tmp_path, data):
    def write(name, lines="", **changes):
        common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "fewshot_split": "train"}
        config = {"task": name, **common, "doc_to_text": "Q: {{text}}\nA:", **TASKS.get(name, {}), **changes}
        path = tmp_path / f"{name}.yaml"
        path.write_text("".join(f"{key}: {json.dumps(value)}\n" for key, value in config.items()) + lines)
        return str(path)

    return write


@contextmanager
def measuring(model, identity, plain=False):
    source = open_model_source(ModelSettings(model=model))
    with take_hardware(InferenceSettings(device="cpu", precision="fp32", plain=plain), source, alone=True) as hardware:
        yield lambda benchmarks: benchmarks.measure(source, hardware, KeptAnswers("tests", identity))


def load(*names, **settings):
    return Benchmarks(BenchmarkSettings(benchmark=names, **{f"benchmark_{key}": settings[key] for key in settings}))


def answers(tasks):
    return {name: [each.resps for each in task.instances] for name, task in tasks.items()}


def by_hf(model, names, folder, length=None, **options):
    """The harness alone, from loading the tasks on. Gives its results and each request's answers."""
    import datasets
    from lm_eval import evaluator
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    if not isinstance(model, HFLM):
        model = HFLM(str(model), dtype="float32", device="cpu", max_length=length, attn_implementation="eager")
    manager = TaskManager(include_path=folder, include_defaults=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        patch.setattr(evaluator, "add_env_info", lambda _: None)  # It starts pip.
        patch.setattr(model, "get_model_info", dict)  # It asks the hub.
        results = evaluator.simple_evaluate(model, tasks=names, task_manager=manager, bootstrap_iters=0, **options)
    first = {
        name: [each for each in own if each["filter"] == own[0]["filter"]] for name, own in results["samples"].items()
    }
    return results["results"], {name: [one for each in own for one in each["resps"]] for name, own in first.items()}


def assert_equal(benchmarks, measures, theirs):
    results, their_answers = theirs
    for name, own in answers(benchmarks._harness.tasks).items():
        close = [each if isinstance(each, str) else pytest.approx(each, rel=1e-5) for (each,) in their_answers[name]]
        assert [each for (each,) in own] == close
    expected = {
        f"benchmark/{name}/{key.removesuffix(',none').replace(',', '/')}": value
        for name, own in results.items()
        for key, value in own.items()
        if "," in key and "_stderr" not in key
    }
    assert {name: each.value for name, each in measures.items()} == pytest.approx(expected, rel=1e-4)


def test_every_kind_of_task_and_a_group_equal_the_hf_model(llama, task, tmp_path, ran, capfd):
    files = [task(name) for name in TASKS]
    rules = [{"metric": "acc", "weight_by_size": False}, {"metric": "perplexity"}, {"metric": "bits_per_byte"}]
    group = tmp_path / "all.yaml"
    group.write_text(json.dumps({"group": "all", "task": list(TASKS), "aggregate_metric_list": rules}))
    benchmarks = load(group, length=44)
    with measuring(llama, tmp_path) as measure:
        measures = measure(benchmarks)
    assert ran[FOREST]
    out, err = capfd.readouterr()
    assert (out, "it/s" in err) == ("", False)
    assert "prompts lost their start, to fit in 44 tokens" in err
    assert_equal(benchmarks, measures, by_hf(llama, ["all"], tmp_path, length=44))
    assert {str(each) for each in benchmarks.paths if each.suffix == ".yaml"} == {*files, str(group)}
    assert {"test.jsonl", "train.jsonl"} < {each.name for each in benchmarks.paths}
    lower = {name.removeprefix("benchmark/") for name in measures if benchmarks.lower_is_better(name)}
    assert lower == {
        *("all/perplexity", "all/bits_per_byte", "completing/perplexity"),
        *("reading/word_perplexity", "reading/byte_perplexity", "reading/bits_per_byte"),
    }
    for name in ("all/acc", "all/perplexity", "choosing/acc", "reading/byte_perplexity"):
        own = measures[f"benchmark/{name}"]
        low, high = interval(own)
        assert low <= own.value <= high
        assert not is_beyond_noise(versus(own, own))


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["gpt2", "lfm2", "qwen3_moe", "gemma3", "plain"])
def test_other_families_equal_the_hf_model_up_to_their_last_position(family, task, tmp_path):
    if family == "gpt2":
        model = save_tiny_model(tmp_path / "model", family, n_positions=48)
    else:
        model = save_family(tmp_path / "model", family.replace("plain", "llama"), max_position_embeddings=48)
    files = [task(name) for name in TASKS]
    benchmarks = load(*files)
    with measuring(model, tmp_path, plain=family == "plain") as measure:
        assert_equal(benchmarks, measure(benchmarks), by_hf(model, files, tmp_path))


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{}, {"adapter": "cpt", "shots": 2}, {"quantize": "nf4"}], ids=str)
def test_an_adapter_equals_the_hf_model_on_peft(options, sft, llama, task, tmp_path):
    from lm_eval.models.huggingface import HFLM
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    sft(model=llama, out=tmp_path / "run", steps=2, lr=0.03, **options)
    # peft's own `generate` does not work with CPT.
    files = [task(name) for name in ("choosing", "writing")[: 1 if "adapter" in options else 2]]
    benchmarks, base = load(*files), AutoModelForCausalLM.from_pretrained(llama)
    if "quantize" in options:
        from nf4_oracle import bitsandbytes_rounding

        for layer in base.model.layers.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.weight.data = bitsandbytes_rounding(layer.weight.data)
    model = HFLM(PeftModel.from_pretrained(base, tmp_path / "run/model").eval(), tokenizer=str(llama))
    with measuring(tmp_path / "run/model", tmp_path) as measure:
        assert_equal(benchmarks, measure(benchmarks), by_hf(model, files, tmp_path))


@pytest.mark.exhaustive
def test_chat_prompts_with_other_shots_and_a_limit_equal_the_hf_model(llama, task, tmp_path):
    files = [task("choosing", description="Be brief."), task("writing")]
    benchmarks = load(*files, chat=True, shots=3, limit=3)
    theirs = by_hf(llama, files, tmp_path, apply_chat_template=True, num_fewshot=3, limit=3)
    with measuring(llama, tmp_path) as measure:
        assert_equal(benchmarks, measure(benchmarks), theirs)


def test_a_continuation_is_greedy_where_it_is_what_hf_generates(llama, task, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(llama), AutoModelForCausalLM.from_pretrained(llama)
    prompts = [tokenizer.encode(each["text"]) for each in DOCUMENTS]
    likeliest = [tokenizer.decode(model(torch.tensor([ids])).logits[0, -1].argmax()) for ids in prompts]
    target = next(each for each in likeliest if each.isascii() and each.isprintable())
    file = task("completing", doc_to_text="text", doc_to_target=target, test_split="test")
    with measuring(llama, tmp_path) as measure:
        scores = measure(load(file))["benchmark/completing/acc"].scores
    assert scores.tolist() == [each == target for each in likeliest]


def test_a_reply_pauses_where_a_stop_string_may_end_and_goes_on_if_it_does_not(llama, task, tmp_path, monkeypatch):
    def generation(until):
        return task("writing", generation_kwargs={"until": until, "max_gen_toks": 40})

    _, free = by_hf(llama, [generation([])], tmp_path)
    parts = [text[at : at + 3] for (text,) in free["writing"] for at in range(len(text) - 3)]
    first, *_, stop = (each for each in parts if each.isascii() and each.isprintable())
    # The second never comes, but its last token does.
    file, rounds, call = generation([stop, "\x00\x00" + first]), [], Sampler.__call__
    monkeypatch.setattr(Sampler, "__call__", lambda *arguments: rounds.append(call(*arguments)) or rounds[-1])
    benchmarks = load(file)
    with measuring(llama, tmp_path) as measure:
        assert_equal(benchmarks, measure(benchmarks), by_hf(llama, [file], tmp_path))
    assert answers(benchmarks._harness.tasks) != free
    assert len(rounds) > 1
    assert sum(len(each.ids) for own in rounds for (each,) in own) < 40 * len(DOCUMENTS)


def test_repeated_samples_differ_from_each_other_and_not_between_runs(llama, task, tmp_path):
    benchmarks = load(task("writing", repeats=3, generation_kwargs={"temperature": 1, "max_gen_toks": 6}), limit=2)
    runs = []
    for run in range(2):
        with measuring(llama, [tmp_path, run]) as measure:
            measure(benchmarks)
        runs.append(answers(benchmarks._harness.tasks)["writing"])
    assert runs[0] == runs[1]
    assert [len(set(each)) for each in runs[0]] == [3, 3]


def test_it_shrinks_when_memory_runs_out_and_continues_after_a_stop(llama, task, tmp_path, monkeypatch):
    from tunefork._evaluation.benchmarks import model

    class Settings(BenchmarkSettings):
        micro_tokens: int = 150

    files, forward, read = [task("choosing"), task("writing")], Policy.forward, []
    benchmarks, stop_after = Benchmarks(Settings(benchmark=files)), [10]

    def watched(policy, sequences, **options):
        if options.get("read"):
            if len(sequences) > 4:
                raise torch.OutOfMemoryError("out of memory")
            if stop_after and len(read) >= stop_after[0]:
                raise KeyboardInterrupt
            read.extend(sequences)
        return forward(policy, sequences, **options)

    monkeypatch.setattr(Policy, "forward", lambda *arguments, **options: watched(*arguments, **options))
    with measuring(llama, tmp_path) as measure:
        with pytest.raises(KeyboardInterrupt):
            measure(benchmarks)
        stop_after.clear()
        read.clear()
        measures = measure(benchmarks)
        assert 0 < len(read) < len(CHOICES) * len(DOCUMENTS)
        assert_equal(benchmarks, measures, theirs := by_hf(llama, files, tmp_path))
        monkeypatch.delattr(model, "load_frozen_policy")
        assert_equal(benchmarks, measure(benchmarks), theirs)


@pytest.mark.parametrize("way", ["flag", "included", "group", "module"])
def test_a_task_that_runs_code_is_refused_before_its_module_is_imported(way, task, tmp_path):
    mark = tmp_path / "imported"
    variable = "'HF_ALLOW_CODE_EVAL'" if way == "module" else "'HF_ALLOW_' + 'CODE_EVAL'"
    module = f"import os\nopen({str(mark)!r}, 'w').write(os.environ[{variable}])\ndef same(docs): return docs\n"
    (tmp_path / "code.py").write_text(module)
    (tmp_path / "common").write_text("unsafe_code: true")
    changes = {"flag": {"unsafe_code": True}, "included": {"include": "common"}}.get(way, {})
    file = task("writing", "process_docs: !function code.same", **changes)
    if way == "group":
        file = tmp_path / "group.yaml"
        file.write_text(json.dumps({"group": "all", "task": [{"task": "writing", "unsafe_code": True}]}))
    with pytest.raises(RefusedError, match=r"writing runs code that the model writes.*--benchmark-runs-code"):
        load(file)
    assert not mark.exists()
    assert tmp_path / "code.py" in load(file, runs_code=True).paths
    assert mark.read_text() == "1"
    assert "HF_ALLOW_CODE_EVAL" not in os.environ


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metric_list": listed("code_eval")}, "downloads and runs the code of the metric code_eval"),
        ({"dataset_kwargs": {"data_files": "absent.jsonl"}}, "absent.jsonl.*starts at the working directory"),
        ({"doc_to_text": "{{absent}}"}, "'absent' is undefined"),
        ({"num_fewshot": 9}, "Cannot load the benchmark writing.*--benchmark-shots"),
        ({"generation_kwargs": {"num_beams": 4}}, "num_beams: 4"),
        ({"doc_to_image": "text"}, "text only"),
        ({"include": "writing.yaml"}, "includes itself"),
        ({"include": "absent.yaml"}, "Cannot read.*absent.yaml"),
        ({"task": None}, "needs a name"),
    ],
)
def test_a_task_that_cannot_run_is_refused_with_no_model(changes, message, task):
    with pytest.raises(RefusedError, match=message):
        load(task("writing", **changes))


def test_a_failed_download_is_explained(task, monkeypatch):
    import datasets

    def offline(path, **_):
        raise ConnectionError(f"Couldn't reach '{path}' on the Hub")

    monkeypatch.setattr(datasets, "load_dataset", offline)
    with pytest.raises(RefusedError, match=r"Couldn't reach 'some/one'.*needs a connection"):
        load(task("writing", dataset_path="some/one"))


def test_a_missing_extra_and_an_option_without_a_benchmark_are_refused(monkeypatch):
    monkeypatch.setattr("tunefork._evaluation.benchmarks.running.find_spec", lambda _: None)
    with pytest.raises(RefusedError, match=r"tunefork\[benchmarks\]"):
        load("mmlu")
    with pytest.raises(ValueError, match="--benchmark-shots needs a --benchmark"):
        BenchmarkSettings(benchmark_shots=0)


@pytest.mark.exhaustive
def test_the_harnesss_own_tasks_are_found_by_name_and_checked_for_code(monkeypatch):
    from tunefork._evaluation.benchmarks import task_files

    manager = task_files.TaskManager()
    monkeypatch.setattr(task_files, "TaskManager", lambda **_: manager)
    usual = task_files.TaskFiles(["mmlu", "gsm8k", "hellaswag", "ai2_arc", "wikitext", "ifeval", "leaderboard"])
    assert usual.risks == {}
    assert "mmlu_anatomy.yaml" in {each.name for each in usual.paths}
    assert {*task_files.TaskFiles(["humaneval", "mbpp"]).risks} == {"humaneval", "mbpp"}
    with pytest.raises(RefusedError, match=r"no task or group helaswag\. Did you mean hellaswag\?"):
        load("helaswag")
