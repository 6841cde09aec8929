"""Each objective on each device, under each kind of parallelism, and resumed, against one unbroken CPU process."""

from functools import cache

import pytest
from encoders import QUERIES, TEXTS, save_reader
from oracles import column, flat, relative_gap, saved_weights, stopping_after
from ranks import run_on_ranks
from spies import ALL_OF_A_FORWARD, DECODING, HEAD
from tiny import VOCABULARY, save_tiny_model, uneven_pairs, uneven_records, write_jsonl
from transformers import GenerationConfig

import tunefork
from tunefork._objectives.methods import METHODS

# Seven records, so that a step of one leaves a rank without work; and micro-batches so small that their numbers differ.
COMMON = {"batch_size": 3, "steps": 4, "lr": 1e-3, "micro_tokens": 60, "precision": "fp32", "eval_every": 2}
SAMPLING = {"max_new_tokens": 6, "temperature": 0.8, "updates_per_rollout": 2, "steps": 6, "beta": 0.1}
LEARNING = {
    "sft": {},
    "dpo": {"loss": "sigmoid=1,sft=0.5"},
    "kto": {},
    "reward": {},
    "grpo": {**SAMPLING, "group_size": 3},
    "ppo": SAMPLING,
    "distill": {},
    "classify": {},
    "embed": {"matryoshka": [8], "query_prompt": "q: "},
    "rerank": {"random_negatives": 2},
}
# A method's other kind of model. Under its name alone, a method that writes no text trains an encoder.
VARIANTS = ["classify-decoder", "embed-decoder", "rerank-decoder", "reward-encoder"]
ON_AN_ENCODER = {"classify", "embed", "rerank", "reward-encoder"}
FULL, PLAIN, RESUMED = {"adapter": "none"}, {"plain": True}, {"stop_after": 1}
# For each method, what goes with one process, with DDP and with FSDP.
CASES = {
    "sft": ({}, RESUMED, FULL),
    "dpo": (RESUMED, FULL, RESUMED | PLAIN),
    "kto": (FULL | RESUMED, PLAIN, RESUMED),
    "reward": (RESUMED, FULL | RESUMED, PLAIN),
    "grpo": (RESUMED, FULL | PLAIN, RESUMED),
    "ppo": (FULL | RESUMED, RESUMED, PLAIN),
    "distill": (RESUMED, PLAIN, FULL | RESUMED),
    "classify": (RESUMED, FULL | PLAIN, RESUMED),
    "embed": (FULL | RESUMED, RESUMED, FULL | RESUMED),
    "rerank": (RESUMED, FULL | RESUMED, PLAIN),
    "classify-decoder": (FULL | RESUMED, RESUMED, FULL),
    "embed-decoder": (RESUMED, PLAIN, RESUMED),
    "rerank-decoder": (FULL | RESUMED, {}, FULL | RESUMED),
    "reward-encoder": (RESUMED, RESUMED, FULL | RESUMED),
}
PLACES = ("alone", "ddp", "fsdp")
NOT_COMPARED = {"split", "seconds", "phases", "computed_tokens", "flops_per_second", "utilisation"}


def learned(run):
    """Softmax ignores the bias of an encoder's keys. Its gradient is only rounding, which Adam makes a whole step."""
    return flat({name: each for name, each in saved_weights(run).items() if not name.endswith("self.key.bias")})


def command_of(method):
    return method.partition("-")[0]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objectives")
    model = save_tiny_model(folder / "model")
    # With a third of the tokens as stops, some ranks finish at their first token while others go on.
    GenerationConfig(eos_token_id=list(range(2, VOCABULARY, 3))).save_pretrained(model)
    replies, pairs = (
        write_jsonl(folder / "a.jsonl", uneven_records(7)),
        write_jsonl(folder / "b.jsonl", uneven_pairs(7)),
    )
    judge = tunefork.reward(model=model, data=pairs, out=folder / "judge", steps=1, device="cpu", precision="fp32")
    teacher = save_tiny_model(folder / "teacher", num_hidden_layers=1)
    encoder = save_reader(folder / "encoder")
    # Some records have no negatives, so that their numbers of texts differ.
    queries = [*QUERIES[:4], *(each | {"negatives": []} for each in QUERIES[4:])]
    queries = write_jsonl(folder / "c.jsonl", [*queries, {"query": "last", "positive": "one", "negatives": ["a", "b"]}])
    files = dict.fromkeys(("dpo", "kto", "reward"), pairs) | dict.fromkeys(("embed", "rerank"), queries)
    files["classify"] = write_jsonl(folder / "d.jsonl", TEXTS)
    found = {}
    for method in CASES:
        own, data = LEARNING[command_of(method)], files.get(command_of(method), replies)
        rewards = {"reward": [str(judge.path), "pattern:[a-m]"]} if "temperature" in own else {}
        own = own | rewards | ({"teacher": teacher} if method == "distill" else {})
        own |= {"model": encoder} if method in ON_AN_ENCODER else {}
        for place, case in zip(PLACES, CASES[method], strict=True):
            found[method, place] = {"model": model, "data": data, "eval_data": data, **COMMON, **own, **case}
    return found


@pytest.fixture(scope="module")
def on_two_ranks(jobs, tmp_path_factory, request):
    """Starts the ranks once, for all the selected cases."""
    cases = [item.callspec.params for item in request.session.items if item.path == request.path]

    @cache
    def run(device_type):
        folder, queue = tmp_path_factory.mktemp("ranks"), {}
        for (method, place), job in jobs.items():
            if place != "alone" and {"method": method, "place": place, "_tunefork_device_type": device_type} in cases:
                name = f"{method}-{place}"
                queue[name] = {
                    **job,
                    "method": command_of(method),
                    "parallel": place,
                    "device": device_type,
                    "out": folder / name,
                }
                queue |= {f"{name}-resumed": {"run": folder / name}} if "stop_after" in job else {}
        return run_on_ranks(2, device_type, queue, folder, hash_apart=device_type == "cpu")[0]

    return run


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    """A job's unbroken run on the fast paths, and its first weights. Most jobs of a method have the same."""
    done = {}

    def train(method, job, ran):
        job = job | {"device": "cpu", "plain": False}
        if (key := (method, job.get("adapter"))) not in done:
            folder, function = tmp_path_factory.mktemp(method), getattr(tunefork, command_of(method))
            unbroken = function(**job, out=folder / "unbroken")
            if method in ON_AN_ENCODER:
                assert "folded" not in unbroken.info["choices"]["prefix_forest"]["reason"]
            else:
                has_own_head = command_of(method) in ("reward", "classify", "embed", "rerank")
                assert set(ran) - {DECODING} == ALL_OF_A_FORWARD - ({HEAD} if has_own_head else set())
            assert (DECODING in ran) == ("temperature" in job)
            start = function(**job | {"lr": 0, "steps": 1, "eval_data": None, "eval_every": None}, out=folder / "start")
            done[key] = job, unbroken, learned(start)
        trained, unbroken, origin = done[key]
        assert trained == job
        return unbroken, origin

    return train


def assert_is_the_same_run(run, unbroken, origin):
    assert len(run.metrics) == len(unbroken.metrics)
    for found, expected in zip(run.metrics, unbroken.metrics, strict=True):
        metrics = {name: value for name, value in expected.items() if name not in NOT_COMPARED and "memory" not in name}
        assert {name: found[name] for name in metrics} == pytest.approx(metrics, rel=1e-4, abs=2e-5)
    assert relative_gap(learned(run) - origin, learned(unbroken) - origin) < 1e-3


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("method", [*METHODS, *(pytest.param(each, marks=pytest.mark.exhaustive) for each in VARIANTS)])
@pytest.mark.sampled(every=4)  # With the accelerator's sample, that has every method.
def test_a_run_is_the_same_wherever_it_runs_and_stops(method, place, device, jobs, on_two_ranks, on_cpu, tmp_path, ran):
    train, job = getattr(tunefork, command_of(method)), dict(jobs[method, place])
    stop_after = job.pop("stop_after", None)
    if place == "alone":
        with stopping_after(stop_after):
            train(**job, device=device.type, out=tmp_path / "run")
        run = tunefork.resume(tmp_path / "run")
    else:
        run = on_two_ranks(device.type)[f"{method}-{place}"]
    unbroken, origin = on_cpu(method, job, ran)
    of_a_decoder = ["chunked_head", "fused_layers", *["shared_decoding"] * ("temperature" in job)]
    for path in ("prefix_forest", *of_a_decoder * (method not in ON_AN_ENCODER)):
        assert run.info["choices"][path]["value"] == ("plain" not in jobs[method, place]), path

    assert len(run.info.get("earlier_stretches", [])) == bool(stop_after)
    assert_is_the_same_run(run, unbroken, origin)
    if (place, device.type) == ("alone", "cpu"):
        assert column(run, "loss") == column(unbroken, "loss")
        assert flat(saved_weights(run)).equal(flat(saved_weights(unbroken)))


@pytest.mark.parametrize("method", ["embed", "classify", "rerank", *VARIANTS])
@pytest.mark.sampled(every=7)
def test_a_run_with_a_head_is_the_same_with_each_step_in_one_micro_batch(method, jobs, on_cpu, tmp_path, ran):
    job = {name: value for name, value in jobs[method, "alone"].items() if name != "stop_after"}
    unbroken, origin = on_cpu(method, job, ran)
    run = getattr(tunefork, command_of(method))(**job | {"micro_tokens": 4096}, device="cpu", out=tmp_path)
    assert_is_the_same_run(run, unbroken, origin)
