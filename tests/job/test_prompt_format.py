"""A run's defaults, where a prompt format meets copied templates, model objects and held-out data."""

import pytest
from data_helpers import chat
from oracles import column
from tiny import CHATML, tiny_tokenizer, uneven_records
from transformers import AutoModelForCausalLM, AutoTokenizer

import tunefork

CPU = {"device": "cpu", "precision": "fp32"}
ASKED = [{"prompt": "Why?", "completion": "So."}]


@pytest.fixture(scope="module")
def templated(llama, tmp_path_factory):
    reading = {"prompt_template": "Review: {review} {{Good}}?", "columns": "completion=stars"}
    data = [{"review": "Fine.", "stars": "1"}]
    return tunefork.sft(model=llama, data=data, **reading, out=tmp_path_factory.mktemp("run"), **CPU)


def ids_of(model, **settings):
    return tunefork.preview(model=model, data=ASKED, **settings)[0]["ids"]


@pytest.mark.slow
def test_an_export_that_transformers_has_saved_again_keeps_its_defaults(sft, tmp_path):
    run = sft(system="Be red.", steps=1)
    tunefork.export(run, out=tmp_path / "export", device="cpu")
    for kind in (AutoModelForCausalLM, AutoTokenizer):
        kind.from_pretrained(tmp_path / "export").save_pretrained(tmp_path / "again")
    assert ids_of(tmp_path / "again") == ids_of(run)
    assert ids_of(sft(model=tmp_path / "again", steps=1)) == ids_of(run)


def test_a_runs_loaded_model_and_tokenizer_are_prompted_as_the_run(sft):
    run = sft(system="Be red.", steps=1)
    assert ids_of(run.load_model("cpu", "fp32"), tokenizer=run.load_tokenizer()) == ids_of(run)


def test_a_runs_saved_template_serves_another_run_with_its_defaults(sft):
    first = sft(system="Be red.", steps=1)
    assert ids_of(sft(chat_template=first.model_path / "chat_template.jinja", steps=1)) == ids_of(first)


def test_an_empty_system_message_that_all_records_have_is_a_default(sft, llama, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text("{% if messages[0].role != 'system' %}You are Q.{% endif %}" + CHATML)
    messages = [
        {"role": role, "content": text} for role, text in [("system", ""), ("user", "Why?"), ("assistant", "So.")]
    ]
    run = sft(data=[{"messages": messages}], chat_template=template, steps=1)
    trained = tunefork.preview(model=llama, data=[{"messages": messages}], chat_template=template)[0]["ids"]
    assert ids_of(run) == trained
    assert run.load_tokenizer().apply_chat_template(messages[1:])["input_ids"][: len(trained)] == trained


@pytest.mark.slow
def test_held_out_records_get_the_defaults_in_training_as_in_eval_and_after_a_resume(sft):
    run = sft(data=[each | {"system": "Be red."} for each in uneven_records(3)], eval_data=ASKED, lr=0)
    tunefork.resume(run, epochs=2)
    loss = tunefork.eval(run, data=ASKED, **CPU)["model"]["loss"]
    assert column(run, "loss", "eval") == pytest.approx([loss] * 3, rel=1e-5)


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"review": "Cold."}, {}),
        ({"review": "Cold."}, {"columns": "prompt=review"}),
        ({"question": "Cold.", "answer": "0"}, {}),
        ({"prompt": "Review: Cold. {Good}?", "completion": "0"}, {}),
        ({"review": "Cold.", "chosen": "0", "rejected": "1"}, {"method": "dpo"}),
        ({"prompt": "Cold.", "chosen": "0", "rejected": "1"}, {"method": "dpo"}),
    ],
)
def test_new_records_get_the_runs_prompt_template_once(templated, record, options):
    ids = tunefork.preview(model=templated, data=[record], **{"method": "grpo"} | options)[0]["ids"]
    served = templated.load_tokenizer().apply_chat_template([{"role": "user", "content": "Cold."}])["input_ids"]
    assert ids[: len(served)] == served
    assert "user\nReview: Cold. {Good}?<|im_end|>" in tiny_tokenizer().decode(ids)


def test_a_later_stage_keeps_the_prompt_template_for_every_turn(templated, tmp_path):
    pairs = [{"prompt": "Cold.", "chosen": "0", "rejected": "1"}]
    later = tunefork.dpo(model=templated, data=pairs, out=tmp_path, **CPU)
    text = later.load_tokenizer().apply_chat_template(chat("One.", "1", "Two."), tokenize=False)
    assert text == tiny_tokenizer().apply_chat_template(
        chat("Review: One. {Good}?", "1", "Review: Two. {Good}?"), tokenize=False
    )


def test_a_table_without_its_column_of_answers_is_read_by_position(sft, tmp_path):
    (tmp_path / "old.tsv").write_text("Cold soup\t0\nWarm bread\t1\n")
    (tmp_path / "new.tsv").write_text("Cold soup\nWarm tea\n")
    run = sft(data=tmp_path / "old.tsv", columns="prompt=0,completion=1", steps=1)
    assert (
        tunefork.predict(run, data=tmp_path / "new.tsv", out=tmp_path / "out", max_new_tokens=1, **CPU)["records"] == 2
    )
