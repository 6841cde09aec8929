# Prefer the chosen reply of each pair.
#   tunefork dpo --config examples/dpo.yaml --data politeness_preferences.json --out runs/dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
eval_share: 0.05
steps: 20
lr: 2.0e-4
