"""What every class of settings is built on. A field's docstring is its help text, and a class's is its heading."""

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
