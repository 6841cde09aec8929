# Write replies that the run of reward.yaml scores highly.
#   tunefork ppo --config examples/ppo.yaml --data politeness_preferences.json --reward runs/reward --out runs/ppo
model: HuggingFaceTB/SmolLM2-135M-Instruct
eval_share: 0.05
batch_size: 16
max_new_tokens: 24
updates_per_rollout: 2
steps: 20
lr: 3.0e-4
