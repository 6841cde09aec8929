"""The format of an export: a transformers model in safetensors. Another format needs these three functions too."""

from pathlib import Path
from typing import Any

from transformers import AutoModelForSequenceClassification

from tunefork._commands.export.trained import Trained
from tunefork._devices import Cpu
from tunefork._models.loading import own_attention
from tunefork._models.saving import save_model
from tunefork._models.source import ModelSource, published_auto_class


def write_model(model: Any, trained: Trained, folder: Path) -> None:
    """`model` is the merged one."""
    save_model(model, trained.source, trained.stop_ids, folder)
    for path in folder.glob("*.safetensors"):
        # safetensors lets only the owner read its files, and a server may run as another user.
        path.chmod(folder.stat().st_mode & 0o666)


def reload_model(folder: Path, source: ModelSource, is_reward_model: bool) -> Any:
    """With transformers alone, as a user would."""
    kind: Any = AutoModelForSequenceClassification if is_reward_model else published_auto_class(source.config)
    attention = own_attention(source.config, Cpu())
    return kind.from_pretrained(folder, attn_implementation=attention, trust_remote_code=source.trust_remote_code)


def size_of_weights(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))
