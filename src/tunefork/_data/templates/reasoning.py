"""A reply's reasoning, given in a field of the message or as a think block at the start of its content."""

from tunefork._data.schema.messages import REASONING_KEYS, Message

OPEN, CLOSE = "<think>", "</think>"


def has_reasoning_field(message: Message) -> bool:
    return any(message.get(key, "").strip() for key in REASONING_KEYS)


def split_reasoning(message: Message, is_opened: bool) -> tuple[str, Message]:
    """The reasoning, and the message without it. Where the prompt `is_opened`, a block may lack its opening marker."""
    if has_reasoning_field(message):
        reasoning = next(message[key] for key in REASONING_KEYS if message.get(key, "").strip())
        return reasoning, _without_fields(message)
    block, closed, answer = message["content"].lstrip().partition(CLOSE)
    if closed and (is_opened or block.startswith(OPEN)):
        return block.removeprefix(OPEN).strip(), {**_without_fields(message), "content": answer.lstrip()}
    return "", message


def think_block(reasoning: str, is_opened: bool) -> str:
    """What a model writes before its answer, for templates that never write it themselves."""
    opening = "" if is_opened else f"{OPEN}\n"
    return f"{opening}{reasoning.strip()}\n{CLOSE}\n\n"


def _without_fields(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in REASONING_KEYS}
