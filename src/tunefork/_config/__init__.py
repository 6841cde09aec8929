"""Every setting, declared once for flags, YAML files and Python keywords."""

from tunefork._config.adapters import ADAPTERS, AdapterSettings
from tunefork._config.settings import DataSettings, HardwareSettings, LaunchSettings, ModelSettings, TrainSettings
from tunefork._config.types import Settings, flag

__all__ = [
    "ADAPTERS",
    "AdapterSettings",
    "DataSettings",
    "HardwareSettings",
    "LaunchSettings",
    "ModelSettings",
    "Settings",
    "TrainSettings",
    "flag",
]
