# Tune a prompt of four examples on a few dozen records with short answers. The model stays frozen.
#   tunefork sft --config examples/cpt.yaml --data reviews.jsonl --out runs/cpt
model: HuggingFaceTB/SmolLM2-135M-Instruct
adapter: cpt
shots: 4
epochs: 3
