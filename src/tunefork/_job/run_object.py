"""A run as Python users get it."""

from html import escape
from typing import Any, Literal

from tunefork._config import ModelSettings
from tunefork._config.settings import PrecisionName
from tunefork._runs import folder


class Run(folder.Run):
    """A run's folder. Every property reads the files as they are now. A notebook shows it as its report."""

    def load_model(
        self, device: str = "auto", precision: Literal["auto", PrecisionName] = "auto", trust_remote_code: bool = False
    ) -> Any:
        """The trained model on that device, in evaluation mode: a `PeftModel`, or without an adapter transformers'."""
        from transformers import GenerationConfig

        from tunefork._devices import choose_device, choose_precision
        from tunefork._models.adapters.building import load_frozen_model
        from tunefork._models.loading import quiet_transformers
        from tunefork._models.moving import move_to
        from tunefork._models.source import open_model_source
        from tunefork._models.structure import language_model_of

        source = open_model_source(ModelSettings(model=str(self.path), trust_remote_code=trust_remote_code))
        if source.processor:
            source.processor.is_in_use = True  # The caller may have images.
        chosen = choose_device(device).value
        with quiet_transformers():
            model = load_frozen_model(source, chosen, choose_precision(precision, chosen).value)
        move_to(model, chosen)
        # peft would take the base's, which may not stop where this model's replies end.
        language_model_of(model).generation_config = GenerationConfig(**source.generation_config)
        return model

    def load_tokenizer(self, trust_remote_code: bool = False) -> Any:
        """Its chat template gives the trained prompt, with the run's system message and tools as defaults."""
        from tunefork._job.prompt_format import PromptFormat
        from tunefork._models.source import open_model_source

        source = open_model_source(ModelSettings(model=str(self.path), trust_remote_code=trust_remote_code))
        source.tokenizer.chat_template = PromptFormat.saved_with(source).served_template(source.tokenizer)
        return source.tokenizer

    def _repr_html_(self) -> str:
        from tunefork._runs.report.page import render_page
        from tunefork._runs.report.reading import read_runs

        page = escape(render_page(read_runs([self.path]), None))
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 40em; border: 0"></iframe>'
