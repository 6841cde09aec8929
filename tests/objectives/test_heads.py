"""`classify`, `embed` and `rerank`, against transformers and sentence-transformers alone."""

import json
from functools import cache

import numpy as np
import pytest
import torch
from encoders import ENCODERS, QUERIES, TEXTS, save_reader
from oracles import column, flat, relative_gap, saved_weights
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from sentence_transformers.sentence_transformer.losses import MatryoshkaLoss, MultipleNegativesRankingLoss
from tiny import uneven_pairs
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

import tunefork
from tunefork._config.reading import ConfigFile, read_settings
from tunefork._objectives.classify import ClassifySettings

CPU = {"device": "cpu", "precision": "fp32"}
FAMILIES = [*ENCODERS, "llama", "qwen3_moe", "lfm2"]
PROBLEMS = {
    "label": TEXTS,
    "labels": [each | {"label": ["a", "b", "c"][: row % 4]} for row, each in enumerate(TEXTS)],
    "number": [each | {"text_pair": f"and {row}", "label": row / 4} for row, each in enumerate(TEXTS)],
}


def sgd(parameters, lr):
    return torch.optim.SGD(parameters, lr)


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return cache(lambda family: save_reader(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def train(model_of, tmp_path_factory):
    def run(method, family, data, **settings):
        model = model_of(family) if isinstance(family, str) else family
        defaults = {"model": model, "data": data, "steps": 1, "warmup": 0, "lr": 1e-2, "shuffle": False, **CPU}
        return getattr(tunefork, method)(out=tmp_path_factory.mktemp(method), **defaults | settings)

    return run


def assert_is_the_peers_step(train, method, family, data, peer_step, **settings):
    """A run at a rate of 0 gives the peer its first weights. One plain step from those then shows our gradient."""
    start = train(method, family, data, adapter="none", lr=0, **settings)
    model, loss = peer_step(str(start.model_path))
    loss.backward()
    before = saved_weights(start)
    expected = {
        name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in model.named_parameters()
    }
    for micro_tokens in (None, 40):
        plain = {"optimizer": sgd, "lr": 64, "max_grad_norm": 0, "micro_tokens": micro_tokens, "router_loss": 0}
        run = train(method, start.path, data, adapter="none", **plain, **settings)
        assert column(run, "loss") == pytest.approx([float(loss.detach())], rel=1e-5)
        assert column(run, "grad_norm") == pytest.approx([float(flat(expected).norm())], rel=2e-5)
        if before.keys() == expected.keys():  # A mixture's experts are saved one by one.
            assert relative_gap((flat(before) - flat(saved_weights(run))) / 64, flat(expected)) < 2e-5
        assert run.info["choices"]["prefix_forest"]["value"], run.info["choices"]["prefix_forest"]
    is_flat = "folded" not in run.info["choices"]["prefix_forest"]["reason"]
    assert is_flat == (family not in ("mpnet", "lfm2")), run.info["choices"]["prefix_forest"]


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "lfm2"])
@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.sampled(every=5)
def test_a_classifiers_step_is_transformers(train, family, problem):
    data = PROBLEMS[problem]

    def peer_step(folder):
        model = AutoModelForSequenceClassification.from_pretrained(folder).eval()
        texts = [[each[name] for each in data] for name in ("text", "text_pair") if name in data[0]]
        index, labels = model.config.label2id, [each["label"] for each in data]
        if problem != "number":
            labels = [index[each] if problem == "label" else [float(name in each) for name in index] for each in labels]
        batch = AutoTokenizer.from_pretrained(folder)(*texts, padding=True, return_tensors="pt")
        return model, model(**batch, labels=torch.tensor(labels)).loss

    assert_is_the_peers_step(train, "classify", family, data, peer_step)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("sizes", [None, [8, 32]], ids=["whole", "matryoshka"])
@pytest.mark.sampled(every=4)
def test_an_embedding_step_is_sentence_transformers(train, family, sizes):
    def peer_step(folder):
        model = SentenceTransformer(folder, device="cpu").eval()
        loss = MultipleNegativesRankingLoss(model)
        loss = MatryoshkaLoss(model, loss, sizes) if sizes else loss
        columns = [[f"q: {each['query']}" for each in QUERIES], [each["positive"] for each in QUERIES]]
        columns.append([each["negatives"][0] for each in QUERIES])
        return model[0].auto_model, loss([model.preprocess(each) for each in columns], None)

    assert_is_the_peers_step(train, "embed", family, QUERIES, peer_step, matryoshka=sizes, query_prompt="q: ")


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "lfm2"])
@pytest.mark.sampled(every=6)
def test_a_rerankers_step_is_sentence_transformers(train, family):
    def peer_step(folder):
        model = CrossEncoder(folder, device="cpu").eval()
        documents = [text for each in QUERIES for text in (each["positive"], *each["negatives"])]
        queries = [each["query"] for each in QUERIES for _ in range(2)]
        return model.model, BinaryCrossEntropyLoss(model)([queries, documents], torch.tensor([1.0, 0.0] * 6))

    assert_is_the_peers_step(train, "rerank", family, QUERIES, peer_step)


def predicted(model, data, tmp_path, **settings):
    tunefork.predict(model, data=data, out=tmp_path / "out.jsonl", overwrite=True, **CPU, **settings)
    return [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("family", ["bert", "llama", "distilbert", "modernbert", "roberta", "mpnet"])
@pytest.mark.parametrize("adapter", ["lora", "none"])
@pytest.mark.parametrize("method", ["classify", "embed", "rerank"])
@pytest.mark.sampled(every=13)
def test_an_export_gives_predicts_values_in_the_peers_library(train, method, adapter, family, tmp_path):
    data = TEXTS if method == "classify" else QUERIES
    own = {"query_prompt": "q: ", "document_prompt": "d: "} if method == "embed" else {}
    run = train(method, family, data, adapter=adapter, steps=3, max_length=20, save_every=2, **own)
    lines, out = predicted(run, data, tmp_path), tmp_path / "export"
    tunefork.export(run, out=out, device="cpu")
    if method == "classify":
        said = pipeline("text-classification", str(out), top_k=None, device="cpu")(
            [each["text"] for each in data], truncation=True
        )
        assert [line["prediction"] for line in lines] == [each[0]["label"] for each in said]
        for line, own in zip(lines, said, strict=True):
            assert line["probabilities"] == pytest.approx({each["label"]: each["score"] for each in own}, abs=1e-5)
    elif method == "embed":
        peer = SentenceTransformer(str(out), device="cpu")
        documents = predicted(run, [{"text": each["positive"]} for each in data], tmp_path)
        expected = [
            peer.encode_query([each["query"] for each in data]),
            peer.encode_document([each["positive"] for each in data]),
        ]
        assert (
            np.abs(np.array([line["prediction"] for line in lines + documents]) - np.concatenate(expected)).max() < 1e-5
        )
    else:
        expected = CrossEncoder(str(out), device="cpu").predict([(each["query"], each["positive"]) for each in data])
        assert [line["prediction"] for line in lines] == pytest.approx(expected.tolist(), abs=1e-5)
    assert predicted(run, data, tmp_path, checkpoint=2) != lines
    result = tunefork.eval(run, data=data, against=out, report=tmp_path / "eval.html", **CPU)
    assert (result["verdicts"][-1]["outcome"], bool(result["base"])) == ("within noise", method == "embed")


def test_a_querys_other_positives_are_never_its_negatives(train, tmp_path):
    # The last record is in another step, and still makes "two" a positive of "a".
    data = [("a", "one"), ("b", "two"), ("c", "A"), ("a", "Two")]
    data = [{"query": query, "positive": positive} for query, positive in data]
    run = train("embed", "bert", data, batch_size=3, lr=0)
    queries, documents = (
        torch.tensor(
            [line["prediction"] for line in predicted(run, [{"text": each[name]} for each in data[:3]], tmp_path)]
        )
        for name in ("query", "positive")
    )
    logits = 20 * queries @ documents.T
    logits[0, 1:] = -torch.inf
    assert column(run, "loss") == pytest.approx([float((logits.logsumexp(1) - logits.diagonal()).mean())], rel=1e-4)


def test_hard_negatives_are_the_nearest_that_are_clearly_further_than_the_positive(train, tmp_path):
    data = [{name: each[name] for name in ("query", "positive")} for each in QUERIES]
    run = train("embed", "bert", data, steps=5, adapter="none")
    peer, documents = SentenceTransformer(str(run.model_path), device="cpu"), [each["positive"] for each in data]
    cosines = peer.encode([each["query"] for each in data]) @ peer.encode(documents).T
    lines = predicted(run, data, tmp_path, hard_negatives=2)
    for row, (line, own) in enumerate(zip(lines, cosines, strict=True)):
        further = [documents[index] for index in np.argsort(-own) if own[index] <= own[row] - 0.05 * abs(own[row])]
        assert line["prediction"] == further[:2]
    assert any(line["prediction"] for line in lines)
    mined = train("rerank", "bert", tmp_path / "out.jsonl", columns="negatives=prediction")
    assert mined.info["data"]["sequences"] > len(data)


def test_an_encoder_is_a_reward_model_for_grpo(train, llama, tmp_path):
    pairs = uneven_pairs(4)
    run = train("reward", "bert", pairs, adapter="none", steps=2)
    model, tokenizer = (
        kind.from_pretrained(run.model_path) for kind in (AutoModelForSequenceClassification, AutoTokenizer)
    )

    def score(prompt, reply):
        return model(**tokenizer([(prompt, reply)], return_tensors="pt")).logits.item()

    margin = np.mean(
        [score(each["prompt"], each["chosen"]) - score(each["prompt"], each["rejected"]) for each in pairs]
    )
    assert tunefork.eval(run, data=pairs, **CPU)["model"]["margin"] == pytest.approx(margin, rel=1e-4)
    grpo = train("grpo", llama, [{"prompt": "Why?"}], reward=run.path, group_size=2, max_new_tokens=3)
    samples = [json.loads(line) for line in (grpo.path / "samples.jsonl").read_text().splitlines()]
    assert [each["reward"] for each in samples] == pytest.approx(
        [score("Why?", each["completion"]) for each in samples], abs=1e-5
    )


@pytest.mark.parametrize("family", ["bert", "mpnet", "llama"])
@pytest.mark.parametrize(("method", "data"), [("classify", TEXTS), ("embed", QUERIES), ("rerank", QUERIES)])
@pytest.mark.sampled(every=4)
@pytest.mark.sampled(every=3)
def test_bf16_and_the_dry_run_work(train, method, data, family):
    exact, half = (train(method, family, data, precision=each, eval_data=data) for each in ("fp32", "bf16"))
    assert column(half, "loss") == pytest.approx(column(exact, "loss"), rel=0.1)
    assert half.info["choices"]["prefix_forest"]["value"]
    plan = train(method, family, data, dry_run=True)
    assert (plan["fits"], plan["why_no_activations"]) == (True, None)


def test_a_table_as_people_save_it_and_texts_that_are_too_long(train, tmp_path, capsys):
    lines = [
        "My tickets",
        "",
        "ID;Text;Category",
        *(f"{row};{each['text']};{each['label']} " for row, each in enumerate(TEXTS)),
    ]
    (tmp_path / "data.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    messy, clean = (train("classify", "bert", data, max_length=12) for data in (tmp_path / "data.csv", TEXTS))
    assert (column(messy, "loss"), messy.info["data"]["cut"]) == (column(clean, "loss"), 2)
    predicted(messy, [{"text": each["text"]} for each in TEXTS], tmp_path)
    assert "2 records cut at 12 tokens" in capsys.readouterr().err
    assert len(tunefork.preview(method="classify", model=messy.path, data=TEXTS)) == 7


@pytest.mark.parametrize(
    ("method", "data", "settings", "cause"),
    [
        ("sft", [{"text": "a"}], {}, "Train it with classify"),
        ("sft", TEXTS, {}, "is an encoder"),
        ("dpo", QUERIES, {}, "is an encoder"),
        ("classify", [{"text": "a", "kind": "b"}], {}, "--columns text=text,label=kind"),
        ("classify", [{"text": "a", "label": "b"}], {}, "two labels or more"),
        ("classify", [{"text": "a", "label": "Yes"}, {"text": "b", "label": "yes"}], {}, "look like one"),
        ("classify", [*TEXTS, {"text": "a", "label": None}], {}, "--skip-bad-rows"),
        ("classify", TEXTS, {"eval_data": [{"text": "z", "label": "hott"}]}, "Did you mean hot"),
        ("classify", TEXTS, {"system": "Be brief"}, "writes text"),
        ("rerank", [{"query": "a", "document": "b", "score": 3}], {}, "from 0 to 1"),
        ("classify", [{"text": "a", "labels": [0, 1, 0]}], {}, "names of the labels that apply"),
        ("classify", TEXTS, {"eval_data": [{"text": "z", "text_pair": "y", "label": "hot"}]}, "Give one kind"),
        ("embed", [{"query": "a", "document": "b", "label": 0}], {}, "counts as a match.*unused=label"),
        ("classify", TEXTS, {"max_length": 100}, "66 tokens"),
        ("embed", QUERIES, {"matryoshka": [64]}, "32 dimensions"),
    ],
)
def test_what_cannot_be_trained_is_refused(train, method, data, settings, cause):
    with pytest.raises(tunefork.RefusedError, match=cause):
        train(method, "bert", data, **settings)


def labelled(*labels):
    return [{"sentence1": f"q{row}", "sentence2": f"d{row}", "Class": each} for row, each in enumerate(labels)]


def test_scores_that_rank_nothing_are_pointed_out(model_of, capsys):
    tunefork.preview(method="rerank", model=model_of("bert"), data=labelled(1, 1), columns="label=Class")
    assert "Every pair has the score 1" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([-1, 0, 1], "stands for no label"),
        ([-1, 1], "stands for no label"),
        (["-1.0", "cat", "dog"], "stands for no label"),
        (["a", "a, b", "b"], "--problem labels"),
        (["a;b", "b;c"], "--problem labels"),
    ],
)
def test_a_label_that_may_mean_something_else_is_refused_until_it_is_meant(train, model_of, labels, cause, capsys):
    with pytest.raises(tunefork.RefusedError, match=f"{cause}.* add --columns verbatim=Class$"):
        train("classify", "bert", labelled(*labels))
    tunefork.preview(method="classify", model=model_of("bert"), data=labelled(*labels), columns="verbatim=Class")
    assert f"labels: {', '.join(repr(str(each)) for each in labels)}." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("labels", "problem", "found"),
    [
        (["a, b", "c"], "labels", "3 labels"),
        (["a, b", "c"], "label", "2 labels"),
        ([-2, -1, 0, 1], "auto", "4 labels"),
        ([-1, 0, 1], "number", "3 of 3 records kept"),
    ],
)
def test_the_problem_or_a_scale_says_what_a_label_means(model_of, labels, problem, found, capsys):
    tunefork.preview(method="classify", model=model_of("bert"), data=labelled(*labels), problem=problem)
    assert found in " ".join(capsys.readouterr().err.split())


def test_a_classifier_that_has_learned_a_doubtful_label_takes_it_from_any_file(train):
    run = train("classify", "bert", labelled(-1, "a, b"), columns="verbatim=Class")
    assert list(tunefork.eval(run, data=labelled("a, b", -1), **CPU)["model"]["labels"]) == ["-1", "a, b"]


@pytest.mark.parametrize(
    ("config", "default"),
    [
        ({"model_type": "bert", "hidden_size": 32}, 3e-3),
        ({"model_type": "distilbert", "dim": 768}, 7.5e-4),
        ({"model_type": "llama", "hidden_size": 768}, 2e-4),
    ],
)
def test_another_adapter_leaves_the_default_rate_behind_and_keeps_a_chosen_one(config, default, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    for lr, expected in ((default, None), (1e-4, 1e-4)):
        stored = ClassifySettings(model=str(tmp_path), data="d.csv", lr=lr).model_dump(mode="json")
        assert read_settings(ClassifySettings, {"adapter": "none"}, ConfigFile(tmp_path, stored)).lr == expected


def test_another_model_leaves_the_default_rate_behind(model_of, tmp_path):
    stored = ClassifySettings(model=str(model_of("bert")), data="d.csv", lr=3e-3).model_dump(mode="json")
    assert read_settings(ClassifySettings, {"model": "wider"}, ConfigFile(tmp_path, stored)).lr is None


def test_an_encoder_names_only_the_kernel_that_it_uses(train):
    choices = train("classify", "bert", TEXTS).info["choices"]
    assert [name for name in choices if name.endswith("_kernel")] == ["product_kernel"]


def test_a_table_without_a_header_is_refused_with_its_positions(train, tmp_path):
    (tmp_path / "data.tsv").write_text("Wow... Loved it.\t1\nx\t0\n")
    with pytest.raises(tunefork.RefusedError, match="--columns text=0,label=1"):
        train("classify", "llama", tmp_path / "data.tsv")
    run = train("classify", "llama", tmp_path / "data.tsv", columns="text=0,label=1")
    samples = [json.loads(line) for line in (run.path / "samples.jsonl").read_text().splitlines()]
    assert [(each["prompt"], each["completion"]) for each in samples] == [("Wow... Loved it.", "1"), ("x", "0")]


def test_a_classifier_does_not_chat_or_take_pairs_in_place_of_texts(train):
    run = train("classify", "bert", TEXTS)
    with pytest.raises(tunefork.RefusedError, match="is a classifier, which writes no text"):
        tunefork.chat(run, "Hello", **CPU)
    with pytest.raises(tunefork.RefusedError, match="trained on single texts"):
        tunefork.eval(run, data=[each | {"text_pair": "b"} for each in TEXTS], **CPU)


@pytest.mark.parametrize("is_runs_better", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_an_embedding_models_base_gets_the_prompts_that_suit_it(train, model_of, is_runs_better, tmp_path):
    # Each query is its own document, so it is found unless a prompt fills all that the model reads.
    data, good, bad = [{"query": each["query"], "positive": each["query"]} for each in QUERIES], "q: ", "x" * 70
    own, runs = (bad, good) if is_runs_better else (good, bad)
    published = SentenceTransformer(str(model_of("bert")), device="cpu", prompts={"query": own, "document": own})
    published.save(str(tmp_path))
    run = train("embed", tmp_path, data, lr=0, query_prompt=runs, document_prompt=runs)
    result = tunefork.eval(run, data=data, **CPU)
    assert (result["base"]["recall@1"], result["model"]["recall@1"] == 1) == (1, is_runs_better)


def test_a_published_embedding_models_pooling_is_its_own_and_an_input(train, model_of, tmp_path):
    SentenceTransformer(str(model_of("bert")), device="cpu").save(str(base := tmp_path / "base"))
    run = train("embed", base, QUERIES, pooling="cls")
    as_base, alone = (tunefork.eval(model, data=QUERIES, **CPU)[key] for model, key in ((run, "base"), (base, "model")))
    assert as_base["ndcg@10"] == pytest.approx(alone["ndcg@10"])
    assert any(name.endswith("1_Pooling/config.json") for each in run.info["inputs"] for name in each.get("files", ()))
