"""QLoRA: frozen linear layers that are held in NF4."""
