# Word problems. So small a model seldom finds the answer, so it is also paid for working with the numbers it is given.
#   tunefork grpo --config examples/grpo.yaml --data gsm8k_train.jsonl --out runs/grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
reward: [examples/rewards.py:uses_the_numbers, number]
eval_share: 0.01
batch_size: 3
group_size: 8
max_new_tokens: 40
steps: 12
lr: 5.0e-4
