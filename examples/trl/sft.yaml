# A config in TRL's words, to try `tunefork migrate` on.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: examples/lighthouse.jsonl
output_dir: runs/migrated
use_peft: true
lora_r: 8
lora_target_modules: all-linear
assistant_only_loss: true
learning_rate: 5e-4
per_device_train_batch_size: 2
gradient_accumulation_steps: 4
logging_steps: 1
