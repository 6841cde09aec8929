"""Chat messages and tools, checked and put in the form that chat templates expect."""

import re
from typing import Any

from tunefork._data.json_values import parse_embedded_json
from tunefork._data.problems import BadRecordError, kind_of
from tunefork._data.schema.columns import IMAGE_NAMES, MEDIA, plain_name
from tunefork._data.schema.images import IMAGE_PARTS, SOURCE_KEYS, Placed, sources_in

Message = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
# Whether a message is trained. The last three are other trainers' names, which hold true or false.
_WEIGHT_KEYS = ("weight", "loss", "train", "training")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

# ShareGPT's words, and those of OpenAI's older format.
_KEY_ALIASES = {"from": "role", "value": "content"}
_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool", "function": "tool"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_PART_KEYS = ("type", "index", "detail", "cache_control", "annotations")
_ONLY_TEXT_AND_IMAGES = "Only text and images can be used, and no video, audio or file."

_SPEAKER = re.compile(r"\n\n(Human|Assistant):")
_OPENS_TRANSCRIPT = re.compile(r"\s*Human:.*?\n[ \t]*Assistant:", re.DOTALL)
_ATTACHMENTS = (MEDIA - IMAGE_NAMES) | {"attachments", "file", "files", "media", "input_audio", "inline_data"}
_ROLE_IN_CELL = re.compile(r"""["'](role|from)["']\s*:\s*["'](user|human|assistant|gpt|function_call)["']""")
_OPENS_MESSAGE = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']""")


def reads_as_text(value: object) -> bool:
    return isinstance(value, str | int | float) and not isinstance(value, bool)


def as_text(value: object, what: str) -> str:
    if not reads_as_text(value):
        raise BadRecordError(f"{what} is {kind_of(value)}, but must be text.")
    return str(value)


def is_transcript(value: object) -> bool:
    """Whether this is a dialogue in one text, as Anthropic's preference data has it."""
    return isinstance(value, str) and value.startswith("\n\nHuman:")


def as_usual_transcript(value: object, is_prompt: bool) -> object:
    """A dialogue that lost its blank lines, as to `strip()` or a spreadsheet, gets them back. All else stays."""
    if not isinstance(value, str) or not _OPENS_TRANSCRIPT.match(value):
        return value
    if is_prompt and not value.rstrip().endswith("Assistant:"):
        return value
    text = value.lstrip().replace("\r\n", "\n")
    if "\n\nAssistant:" not in text:
        text = re.sub(r"\n+[ \t]*(Human|Assistant):", r"\n\n\1:", text)
    return "\n\n" + text


def refuse_media(messages: list[Message]) -> None:
    for number, message in enumerate(messages, 1):
        if keys := [key for key in message if key in _ATTACHMENTS and message[key]]:
            raise BadRecordError(f"message {number} has {keys[0]!r}. {_ONLY_TEXT_AND_IMAGES}")


def read_transcript(text: str) -> list[Message]:
    _, *parts = _SPEAKER.split(text)
    return [
        {"role": "user" if speaker == "Human" else "assistant", "content": words.strip()}
        for speaker, words in zip(parts[::2], parts[1::2], strict=True)
    ]


def parse_table_cell(text: str, column: str) -> object:
    """A table has only text, so messages are told from a reply that happens to be JSON by their keys and roles."""
    if _OPENS_MESSAGE.match(text) and _ROLE_IN_CELL.search(text):
        return parse_embedded_json(text, repr(column))
    return text


def spells_messages(text: str, role: str) -> bool:
    """Whether a JSON string in this role is a list of messages, and not a reply that is about a conversation."""
    match = _OPENS_MESSAGE.match(text) and text.lstrip().startswith("[") and _ROLE_IN_CELL.search(text)
    return bool(match and (role != "completion" or match[2] not in ("user", "human")))


def read_messages(value: object, column: str) -> list[Message]:
    if is_transcript(value):
        return read_transcript(str(value))
    value = parsed_if_json(value, repr(column))
    if not isinstance(value, list):
        raise BadRecordError(f"{column!r} is {kind_of(value)}, but must be a list of messages.")
    return [_message(item, f"message {number} of {column!r}") for number, item in enumerate(value, 1)]


def read_history(value: object, column: str) -> list[Message]:
    """Earlier exchanges, given as [prompt, reply] pairs."""
    value = parsed_if_json(value, repr(column))
    if not isinstance(value, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        raise BadRecordError(f"{column!r} must be a list of [prompt, reply] pairs.")
    return [
        {"role": role, "content": as_text(text, f"an entry of {column!r}")}
        for pair in value
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def read_tools(value: object, column: str) -> list[dict[str, Any]]:
    tools = parsed_if_json(value, repr(column))
    if isinstance(tools, list):
        tools = [parsed_if_json(tool, f"a tool in {column!r}") for tool in tools]
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRecordError(f"{column!r} must be a list of objects, one for each tool.")
    return [_tool(tool) for tool in tools]


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """ShareGPT and OpenAI's older format list bare functions; templates expect them wrapped."""
    if "name" not in tool or tool.get("type", "function") != "function":
        return tool
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def parsed_if_json(value: object, what: str) -> Any:
    """Lists and objects come as JSON text from tables, and from writers that cannot store mixed types."""
    return parse_embedded_json(value, what) if isinstance(value, str) and value.lstrip()[:1] in ("[", "{") else value


def _message(value: object, what: str) -> Message:
    value = parsed_if_json(value, what)
    if not isinstance(value, dict):
        raise BadRecordError(f'{what} is {kind_of(value)}, but must be an object with "role" and "content".')
    fields = {plain_name(key): item for key, item in value.items()}
    if fields.get("role") is None:
        fields = {_KEY_ALIASES.get(key, key): item for key, item in fields.items()}
    message = {key: item for key, item in fields.items() if item is not None}
    if "role" not in message:
        raise BadRecordError(f'{what} has no "role". Give each message a "role" and a "content".')
    role = plain_name(as_text(message["role"], f"the role of {what}"))
    if role == "function_call":
        role, message["function_call"] = "assistant", message.pop("content", "")
    role = message["role"] = _ROLE_ALIASES.get(role, role)
    if role not in ROLES:
        raise BadRecordError(f"{what} has the unknown role {role!r:.60}. The roles are {', '.join(ROLES)}.")
    if "function_call" in message:
        if message.get("tool_calls"):
            raise BadRecordError(f'{what} has both "function_call" and "tool_calls". Keep one.')
        called = parsed_if_json(message.pop("function_call"), f"the function call in {what}")
        message["tool_calls"] = called if isinstance(called, list) else [called]
    weights = [message.pop(key) for key in _WEIGHT_KEYS if key in message]
    if odd := [weight for weight in weights if weight not in (0, 1, "0", "1")]:
        raise BadRecordError(f"the weight of {what} is {odd[0]!r:.60}, but must be 0 (not trained) or 1.")
    message["weight"] = min(map(int, weights), default=1)
    # Some templates take the mere presence of the key for a call.
    if calls := message.pop("tool_calls", None):
        if role != "assistant" or not isinstance(calls, list):
            raise BadRecordError(f'"tool_calls" in {what} must be a list, in a message of the assistant.')
        message["tool_calls"] = [_tool_call(call, what) for call in calls]
    elif "content" not in message and not (role == "assistant" and "content" in fields):
        raise BadRecordError(f'{what} has no "content".')
    content = message.get("content", "")
    listed = [each for key in sorted(message.keys() & IMAGE_NAMES) for each in sources_in(message.pop(key), what)]
    message["content"], images = _content(content, what)
    if images := [Placed(None, source) for source in listed] + images:
        message["images"] = images
    # Whatever else a part holds, such as media, is judged as a key of the message.
    for part in content if isinstance(content, list) else ():
        read = (*_PART_KEYS, *(SOURCE_KEYS if part.get("type") in IMAGE_PARTS else ("text", *IMAGE_NAMES)))
        others = {key: item for key, item in part.items() if key not in read and item not in (None, "", [], {})}
        message |= {key if key in _ATTACHMENTS else f"content.{key}": item for key, item in others.items()}
    for key in REASONING_KEYS:
        if key in message:
            message[key] = as_text(message[key], f"{key!r} in {what}")
    return message


def _content(value: object, what: str) -> tuple[str, list[Placed]]:
    if not isinstance(value, list):
        return as_text(value, f"the content of {what}"), []
    text, images = "", []
    for part in value:
        kind = part.get("type", "text") if isinstance(part, dict) else None
        if kind in IMAGE_PARTS:
            own = [Placed(len(text), each) for each in sources_in(part, f"an image of {what}")]
            index = part.get("index")
            images += own or [Placed(len(text), None, index if isinstance(index, int) else None)]
        elif kind in _TEXT_PARTS:
            beside = sources_in([part[key] for key in sorted(part.keys() & IMAGE_NAMES)], f"an image of {what}")
            images += [Placed(len(text), each) for each in beside]
            has_other = "type" not in part and (beside or part.keys() & _ATTACHMENTS)
            text += as_text(part.get("text", "" if has_other else None), f"the text of a part of {what}")
        else:
            found = f"of the type {kind!r:.60}" if kind else 'that is not {"type": "text", ...}'
            raise BadRecordError(f"{what} has a part {found}. {_ONLY_TEXT_AND_IMAGES}")
    return text, images


def plain_calls(calls: list[Any]) -> list[dict[str, Any]]:
    """Each as only its name and its arguments."""
    functions = (_tool_call(call, "the reply")["function"] for call in calls)
    return [{"name": function["name"], "arguments": function["arguments"]} for function in functions]


def _tool_call(call: object, what: str) -> dict[str, Any]:
    if isinstance(call, dict) and "function" not in call:
        own = ("name", "arguments" if "arguments" in call else "parameters")
        if own[1] not in call and (unread := call.keys() - {"id", "type", "name"}):
            raise BadRecordError(f'a tool call in {what} has {min(unread)!r:.60}, but no "arguments".')
        call = dict(call)
        call["function"] = {key: call.pop(key) for key in own if key in call}
    function = call["function"] if isinstance(call, dict) else None
    if not (isinstance(call, dict) and isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadRecordError(f'a tool call in {what} has no "function" with a "name".')
    # Llama and others call the arguments `parameters`, which is also the name of a tool's schema.
    parameters = function.get("parameters")
    if not function.get("arguments") and not (isinstance(parameters, dict) and "properties" in parameters):
        function = {key: item for key, item in function.items() if key != "parameters"} | {"arguments": parameters}
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):  # Left as a string, it would be quoted a second time by the template.
        arguments = parse_embedded_json(arguments, f'"arguments" in {what}')
    if not isinstance(arguments, dict):
        raise BadRecordError(f'"arguments" in {what} is {kind_of(arguments)}, but must be an object.')
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}
