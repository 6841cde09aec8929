"""Other trainers' configs as tunefork's."""

import dataclasses
import json
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from data_helpers import records_in
from oracles import column
from tiny import tiny_tokenizer, uneven_pairs, uneven_records, write_jsonl
from transformers import AutoConfig

import tunefork
from tunefork._cli import main
from tunefork._config.peers import keywords
from tunefork._config.reading import read_settings
from tunefork._objectives.methods import METHODS, training_options
from tunefork._peers.differences import is_idle_when_off
from tunefork._runs.folder import open_config

TRL = {"model_name_or_path": "owner/model", "dataset_name": "owner/chats"}
AXOLOTL = {"base_model": "owner/model", "datasets": [{"path": "chats.jsonl", "type": "chat_template"}]}
FACTORY = {"model_name_or_path": "owner/model", "stage": "sft", "dataset": "faq"}
DATASET_INFO = {
    "faq": {"file_name": "faq.json", "columns": {"prompt": "title", "response": "body"}},
    "talks": {"hf_hub_url": "owner/talks", "subset": "en", "tags": {"user_tag": "customer", "role_tag": "from"}},
}


@pytest.fixture
def migrate(tmp_path, monkeypatch):
    """Migrates a dict, and checks what must hold of every migration."""
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("data/dataset_info.json").write_text(json.dumps(DATASET_INFO))

    def run(config, **options):
        Path("theirs.yaml").write_text(yaml.safe_dump(config))
        result = tunefork.migrate("theirs.yaml", **options)
        listed = [*result["translated"], *result["needless"], *result["unsupported"]]
        assert len(listed) == len(set(listed))
        assert {key.partition(".")[0] for key in listed} >= config.keys()
        assert yaml.safe_load(result["yaml"]) == result["settings"]
        Path("ours.yaml").write_text(result["yaml"])
        read_settings(METHODS[result["method"]].settings, {}, open_config("ours.yaml"))
        return result

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "own"),
    [
        ("sft", {"warmup_steps": 2, "weight_decay": 0.1}),
        ("dpo", {"beta": 0.3, "loss_type": ["sigmoid", "hinge"], "loss_weights": [1.0, 0.5]}),
    ],
)
def test_a_migrated_config_gives_trls_own_loss_curve(migrate, llama, tmp_path, method, own):
    import trl
    from datasets import Dataset

    rows = (uneven_records if method == "sft" else uneven_pairs)(8)
    role = {"prompt": "user"}
    rows = [{key: [{"role": role.get(key, "assistant"), "content": text}] for key, text in r.items()} for r in rows]
    # TRL also trains what a template writes after a turn's end, so this one writes nothing there.
    template = tmp_path / "template.jinja"
    template.write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    # The epochs, the schedule and full fine-tuning are TRL's defaults.
    arguments = own | {
        "output_dir": str(tmp_path / "out"),
        "learning_rate": 1e-3,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "train_sampling_strategy": "sequential",
        "bf16": False,
        "use_cpu": True,
        "logging_steps": 1,
        "save_strategy": "no",
    }
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    result = migrate({"model_name_or_path": str(llama), "dataset_name": str(data), **arguments}, method=method)
    assert result["unsupported"] == {}
    run = getattr(tunefork, method)(config="ours.yaml", chat_template=template)

    tokenizer = tiny_tokenizer(template.read_text())
    config, trainer = (getattr(trl, method.upper() + part) for part in ("Config", "Trainer"))
    theirs = trainer(
        str(llama), args=config(**arguments), train_dataset=Dataset.from_list(rows), processing_class=tokenizer
    )
    theirs.train()
    expected = [line["loss"] for line in theirs.state.log_history if "loss" in line]
    assert len(expected) == 6
    assert column(run, "loss") == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("method", ["sft", "dpo", "kto", "reward", "grpo"])
def test_trls_defaults_are_those_of_the_installed_trl(migrate, method):
    import trl

    theirs = getattr(trl, "RewardConfig" if method == "reward" else f"{method.upper()}Config")(bf16=False, use_cpu=True)
    migrate(TRL | {"use_peft": True, "use_cpu": True, "reward_funcs": ["accuracy_reward"]}, method=method)
    ours, lora = read_settings(METHODS[method].settings, {}, open_config("ours.yaml")), trl.ModelConfig()
    for row in keywords():
        name = row.names.split()[0]
        if row.setting and not row.by_code and (not row.methods or method in row.methods.split()):
            value = getattr(theirs, name, None)
            if value is not None and value not in row.off and row.setting not in ("out", "recompute", "save_every"):
                value = getattr(value, "value", value)
                assert getattr(ours, row.setting) == row.values.get(str(value).lower(), value), name
    assert ours.batch_size * getattr(ours, "group_size", 1) == theirs.per_device_train_batch_size
    dropout = (
        0 if getattr(theirs, "disable_dropout", False) or hasattr(theirs, "num_generations") else lora.lora_dropout
    )
    assert (ours.rank, ours.alpha, ours.lora_dropout, ours.targets) == (lora.lora_r, lora.lora_alpha, dropout, ["peft"])


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (TRL | {"lora_r": 4, "lora_dropout": 0.1}, {"adapter": "none", "rank": None, "lora_dropout": None}),
        (TRL | {"use_peft": True, "lora_target_modules": ".*(q|v)_proj"}, {"targets": ["re:.*(q|v)_proj"]}),
        (TRL | {"learning_rate": "3e-5", "warmup_steps": 0, "warmup_ratio": 0.1}, {"lr": 3e-5, "warmup": 0.1}),
        (TRL | {"lr_scheduler_type": "constant", "warmup_steps": 5}, {"schedule": "constant", "warmup": 0}),
        (TRL | {"learning_rate": 1e-4, "lr_scheduler_kwargs": {"min_lr": 1e-5}}, {"lr_floor": 0.1}),
        (TRL | {"max_steps": 7, "max_length": None}, {"steps": 7, "epochs": None, "max_length": None}),
        (
            TRL | {"dataset_config": "en", "eval_strategy": "steps", "eval_steps": 5},
            {"data": "owner/chats:en:train", "eval_data": "owner/chats:en:test", "eval_every": 5},
        ),
        (TRL | {"loss_type": "simpo", "cpo_alpha": 0, "simpo_gamma": 1}, {"loss": "simpo", "simpo_margin": 1}),
        (
            TRL | {"reward_funcs": ["my.rules.brief", "think_format_reward"], "reward_weights": [2, 3], "epsilon": 0.1},
            {"reward": ["my/rules.py:brief"], "reward_weights": [2], "clip": None, "max_new_tokens": 512},
        ),
        (AXOLOTL, {"adapter": "none", "batch_size": 1, "max_length": 512, "data": "chats.jsonl"}),
        (
            AXOLOTL | {"adapter": "qlora", "lora_target_linear": True, "optimizer": "adamw_bnb_8bit"},
            {"quantize": "nf4", "targets": None, "optimizer": "adamw8bit"},
        ),
        (AXOLOTL | {"rl": "orpo", "orpo_alpha": 0.2, "val_set_size": 0.1}, {"loss": "orpo", "beta": 0.2}),
        (
            AXOLOTL | {"rl": "grpo", "micro_batch_size": 8, "trl": {"num_generations": 4, "reward_funcs": ["r.f"]}},
            {"batch_size": 2, "group_size": 4, "reward": ["r.py:f"]},
        ),
        (
            FACTORY | {"lora_rank": 4},
            {"data": "data/faq.json", "columns": {"prompt": "title", "completion": "body"}, "alpha": 8, "lr": 5e-5},
        ),
        (FACTORY | {"enable_thinking": False}, {"template_args": {"enable_thinking": False}}),
        (FACTORY | {"stage": "dpo", "pref_ftx": 0.5}, {"loss": "sigmoid,sft=0.5"}),
        (
            FACTORY | {"image_max_pixels": 512**2, "freeze_vision_tower": True, "freeze_multi_modal_projector": False},
            {"image_size": 512, "targets": ["text", "projector"]},
        ),
        (AXOLOTL | {"image_size": 384}, {"image_size": 384}),
        (FACTORY | {"stage": "pt"}, {"columns": {"text": "title"}}),
    ],
)
def test_keys_and_defaults_become_settings(migrate, config, expected):
    settings = migrate(config)["settings"]
    assert {name: settings.get(name) for name in expected} == expected


def test_the_effective_batch_size_carries_over(migrate):
    config = TRL | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    assert migrate(config | {"num_processes": 2})["settings"]["batch_size"] == 12
    result = migrate(config | {"reward_funcs": "accuracy_reward", "num_generations": 4}, world_size=4)
    assert result["settings"]["batch_size"] == 6
    assert "tunefork grpo --config THIS_FILE --nproc 4" in result["yaml"]


def test_no_key_is_dropped_silently(migrate):
    result = migrate(
        AXOLOTL
        | {
            "datasets": [{"path": "owner/chats", "split": "train[:5%]", "shards": 4, "field_messages": "turns"}],
            "special_tokens": {"pad_token": "<p>", "bos_token": "<s>"},
            "unheard_of": {"deep": {"on": 1, "off": False}},
            "load_in_8bit": False,
            "deepspeed": None,
            "lr_scheduler": "one_cycle",
            "weight_decay": "much",
            "fsdp": ["full_shard"],
            "optimizer": "adamw_8bit",
            "sample_packing": True,
        }
    )
    nested = {"datasets.0.shards", "special_tokens.bos_token", "unheard_of.deep.on", "unheard_of.deep.off"}
    assert result["unsupported"].keys() == nested | {"lr_scheduler", "weight_decay", "optimizer", "sample_packing"}
    assert result["needless"].keys() >= {"special_tokens.pad_token", "load_in_8bit", "deepspeed"}
    assert result["settings"]["data"] == "owner/chats:train[:5%]"
    assert "counts packed rows" in result["yaml"]
    assert "user's turns" in migrate(TRL)["yaml"]


@pytest.mark.parametrize(
    ("base", "key", "needless", "changing"),
    [
        (TRL, "dataset_streaming", False, True),
        (TRL, "packing", False, True),
        (TRL, "assistant_only_loss", True, False),
        (TRL, "average_tokens_across_devices", True, False),
        (TRL, "eos_token", None, "<|im_end|>"),
        (TRL, "data_seed", None, 0),
        (TRL | {"reward_funcs": "r.f", "use_peft": True}, "lora_dropout", 0, 0.1),
        (TRL | {"reward_funcs": "r.f"}, "use_bias_correction_kl", None, False),
        (AXOLOTL, "chat_template", "tokenizer_default", "alpaca"),
        (FACTORY, "ignore_pad_token_for_loss", None, False),
    ],
)
def test_a_key_is_needless_only_if_its_value_cannot_change_the_result(migrate, base, key, needless, changing):
    assert key in migrate(base | {key: needless})["needless"]
    assert key in migrate(base | {key: changing})["unsupported"]


def test_a_router_coefficient_is_translated(migrate):
    assert migrate(TRL | {"router_aux_loss_coef": 0})["settings"]["router_loss"] == 0


def test_no_switch_that_is_on_by_default_in_trl_is_taken_for_idle():
    import trl

    configs = (trl.SFTConfig, trl.DPOConfig, trl.KTOConfig, trl.RewardConfig, trl.GRPOConfig, trl.ModelConfig)
    on = {field.name for config in configs for field in dataclasses.fields(config) if field.default is True}
    of_logging = {"log_multimodal", "log_on_each_node", "eval_do_concat_batches", "skip_memory_metrics"}
    assert {name for name in on if is_idle_when_off(name, is_in_table=False)} <= of_logging


@pytest.mark.parametrize("targets", [{"lora_target": "all"}, {"lora_target": "q_proj,up_proj"}])
def test_the_targets_of_a_mixture_of_experts_are_not_called_equal(migrate, llama, tmp_path, targets):
    AutoConfig.for_model("qwen3_moe").save_pretrained(tmp_path / "model")
    for model in (str(tmp_path / "model"), "Qwen/Qwen3-30B-A3B"):
        config = FACTORY | {"model_name_or_path": model}
        assert "mixture of experts" in migrate(config | targets)["unsupported"]["lora_target"]
        assert "mixture of experts" not in migrate(config | {"lora_target": "q_proj,v_proj"})["yaml"]
    assert "mixture of experts" not in migrate(FACTORY | targets | {"model_name_or_path": str(llama)})["yaml"]
    assert "If the model is a mixture of experts" in migrate(FACTORY | targets)["yaml"]


def test_a_value_stays_one_word_in_the_printed_command(migrate):
    command = migrate(TRL | {"num_processes": "2; echo it's"})["yaml"].splitlines()[1]
    assert shlex.split(command)[-2:] == ["--nproc", "2; echo it's"]


def test_a_local_split_is_the_files_that_are_named_for_it(migrate):
    for split in ("train", "test"):
        Path("set", split).mkdir(parents=True)
        write_jsonl(Path("set", split, "0.jsonl"), [{"text": split}])
    result = migrate(TRL | {"dataset_name": "set", "dataset_train_split": "test[:5]"})
    assert [record.text for record in records_in(result["settings"]["data"])] == ["test"]
    assert list(result["unsupported"]) == ["dataset_train_split"]


def test_dataset_info_is_accounted_for_too(migrate):
    result = migrate(FACTORY | {"dataset": "faq, talks"})
    assert result["settings"]["data"] == ["data/faq.json", "owner/talks:en:train"]
    assert result["settings"]["columns"] == [{"prompt": "title", "completion": "body"}, None]
    assert list(result["unsupported"]) == ["dataset_info.talks.tags.user_tag"]


@pytest.mark.parametrize("value", [None, True, -1, 0.5, "odd", [], ["a", 2], {"a": [{"b": 1}]}])
@pytest.mark.parametrize("base", [TRL, AXOLOTL | {"adapter": "lora", "rl": "dpo"}, FACTORY])
def test_any_value_of_any_key_is_accounted_for(migrate, base, value):
    names = {name for row in keywords() for name in row.names.split() if name.isidentifier()}
    fixed = {"base_model", "micro_batch_size", "sequence_len", "num_epochs", "dataset", "eval_dataset", "template"}
    fixed |= {"finetuning_type", "cutoff_len", "lora_target", "model_name_or_path", "reward_model"}
    migrate(dict.fromkeys(sorted(names - fixed), value) | base, method=None if base is not TRL else "sft")


def test_the_command_prints_yaml_and_warns_and_a_key_cannot_leave_its_comment(migrate, capsys):
    migrate(TRL)
    Path("theirs.yaml").write_text(yaml.safe_dump(TRL | {"x\nsteps: 1\u2028steps: 2\x85": 1, "optim": "a\nlr: 9"}))
    assert main(["migrate", "theirs.yaml"]) == 0
    out, err = capsys.readouterr()
    assert out.count("\nlr:") == 1
    assert yaml.safe_load(out) == migrate(TRL)["settings"]
    assert "optim is unsupported" in err


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        (AXOLOTL | {"rl": "gdpo"}, [], "no method 'gdpo'"),
        (TRL, ["--method", "rloo"], "no method 'rloo'"),
        (FACTORY, ["--method", "dpo"], "a config for sft"),
        (FACTORY | {"dataset": "absent"}, [], "does not describe"),
        (FACTORY | {"dataset_dir": "elsewhere"}, [], "dataset_info.json"),
        (TRL, ["--world-size", "0"], "--world-size"),
        (["a list"], [], "name: value"),
        ({"model": "m", "data": "d"}, [], "already"),
    ],
)
def test_what_cannot_be_migrated_is_refused(migrate, capsys, config, flags, message):
    Path("theirs.yaml").write_text(yaml.safe_dump(config))
    assert main(["migrate", "theirs.yaml", *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_migrating_loads_no_torch():
    example = Path(__file__).parents[2] / "examples/trl/sft.yaml"
    code = f"import sys, tunefork; tunefork.migrate({str(example)!r}); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


ANSWERS = {
    "sft": {
        "per_device_train_batch_size": "mean batch_size? It counts a whole step",
        "gradient_accumulation_steps": "mean batch_size?",
        "peft_config": "mean adapter=LoraConfig(...)?",
        "train_dataset": "mean data?",
        "eval_dataset": "mean eval_data?",
        "processing_class": "mean tokenizer?",
        "args": "a keyword of its own",
        "bf16": "mean precision?",
        "logging_steps": "Leave it out: every step is logged",
        "report_to": "mean track?",
        "optim": "mean optimizer?",
        "warmup_ratio": "mean warmup?",
        "packing": "Leave it out",
        "dataset_text_field": "mean columns?",
        "num_train_epochs": "mean epochs?",
        "compute_loss_func": "mean loss=f(logprobs)?",
        "learning_rate": "mean lr?",
        "output_dir": "mean out?",
        "save_steps": "mean save_every?",
        "max_seq_length": "mean max_length?",
        "lora_alpha": "mean alpha?",
        "push_to_hub": "export --push",
        "gradient_checkpointing": "mean recompute?",
        "num_generations": "belongs to grpo and ppo",
    },
    "dpo": {"loss_weights": "mean loss?", "ref_model": "not supported", "compute_loss_func": "belongs to sft"},
    "kto": {"desirable_weight": "mean good_weight?", "loss_type": "has one loss"},
    "grpo": {"num_generations": "mean group_size?", "reward_funcs": "mean reward?", "epsilon": "mean clip?"},
}


@pytest.mark.parametrize(("method", "keyword"), [(method, word) for method in ANSWERS for word in ANSWERS[method]])
def test_a_trl_keyword_gets_the_answer_that_fits_the_method(method, keyword):
    with pytest.raises(tunefork.RefusedError) as refusal:
        getattr(tunefork, method)(model="m", data="d", **{keyword: 1})
    assert ANSWERS[method][keyword] in str(refusal.value)


@pytest.mark.parametrize(
    ("arguments", "ending"),
    [
        ("sft --peft_config x", "Did you mean --adapter?"),
        ("sft --dtype x", "--precision decides the formats."),
        ("sft --zebra", "Unknown option --zebra."),
        ("chat m --learning-rate 1", "Unknown option --learning-rate."),
        ("chat m --max_completion_length 1", "Did you mean --max-new-tokens?"),
    ],
)
def test_a_flag_gets_the_answer_that_fits_the_command(arguments, ending, capsys):
    assert main(arguments.split()) == 2
    assert capsys.readouterr().err.strip().endswith(ending)


def test_the_table_names_only_settings_that_exist_and_the_guide_is_current():
    assert {row.setting for row in keywords()} - {""} <= set(training_options())
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs/keywords.py"))
    assert script["GUIDE"].read_text() == script["page"](), "run `make docs`"
