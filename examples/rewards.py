"""A reward function for grpo.yaml."""

import re

_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")


def uses_the_numbers(prompts: list[str], completions: list[str]) -> list[float | None]:
    """The share of a question's numbers that its completion uses. No opinion where the question has none."""
    given = [set(_NUMBER.findall(prompt)) for prompt in prompts]
    used = [set(_NUMBER.findall(completion)) for completion in completions]
    return [len(wanted & found) / len(wanted) if wanted else None for wanted, found in zip(given, used, strict=True)]
