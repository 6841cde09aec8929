# Score the chosen reply above the rejected one. The run then serves ppo.yaml as its reward.
#   tunefork reward --config examples/reward.yaml --data politeness_preferences.json --out runs/reward
model: HuggingFaceTB/SmolLM2-135M-Instruct
eval_share: 0.05
steps: 30
lr: 5.0e-4
centering: 0.01
