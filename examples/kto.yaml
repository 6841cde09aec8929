# Make good replies likelier and bad ones rarer. A pair counts as one of each.
#   tunefork kto --config examples/kto.yaml --data politeness_preferences.json --out runs/kto
model: HuggingFaceTB/SmolLM2-135M-Instruct
eval_share: 0.05
steps: 20
lr: 2.0e-4
