"""Jinja to put before a stock template, so that it writes the parts of tool use that it has no form for."""

from dataclasses import dataclass

from tunefork._data.schema.messages import Message
from tunefork._data.templates.rendering import ANSWER, PROBE, QUESTION, Renderer, Tools

_NAME, _VALUE, _RESULT, _DESCRIPTION = (PROBE + part for part in ("Name", "Value", "Result", "Description"))
_CALL_ID = "probe0001"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": _DESCRIPTION, "parameters": _PARAMETERS}}]

# Each step rewrites `messages` only where they hold its part, and prints nothing.
_LIST_TOOLS = r"""{%- if tools %}
  {%- set tunefork_list = 'You can use these tools:\n' ~ (tools | map('tojson') | join('\n')) ~ HOW_TO_CALL %}
  {%- if messages[0].role == 'system' or messages[0].role == 'ROLE' %}
    {%- set messages = [dict(messages[0], content=messages[0].content ~ '\n\n' ~ tunefork_list)] + messages[1:] %}
  {%- else %}
    {%- set messages = [{'role': 'ROLE', 'content': tunefork_list}] + messages %}
  {%- endif %}
  {%- set tools = none %}
{%- endif %}
"""
_HOW_TO_CALL = r"""'\nTo use one, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>.'"""
_EACH_MESSAGE = """{%- set tunefork = namespace(messages=[], calls=[], text='') %}
{%- for message in messages %}
STEP
  {%- else %}
    {%- set tunefork.messages = tunefork.messages + [message] %}
  {%- endif %}
{%- endfor %}
{%- set messages = tunefork.messages %}
"""
_QUOTE_ARGUMENTS = """  {%- if message.tool_calls %}
    {%- set tunefork.calls = [] %}
    {%- for call in message.tool_calls %}
      {%- set given = call.function.arguments %}
      {%- set function = dict(call.function, arguments=given if given is string else given | tojson) %}
      {%- set tunefork.calls = tunefork.calls + [dict(call, function=function)] %}
    {%- endfor %}
    {%- set tunefork.messages = tunefork.messages + [dict(message, tool_calls=tunefork.calls)] %}"""
_WRITE_CALLS = r"""  {%- if message.tool_calls %}
    {%- set tunefork.text = message.content or '' %}
    {%- for call in message.tool_calls %}
      {%- set given = call.function.arguments %}
      {%- set tunefork.text = tunefork.text ~ ('\n' if tunefork.text else '')
        ~ '<tool_call>{"name": ' ~ (call.function.name | tojson)
        ~ ', "arguments": ' ~ (given if given is string else given | tojson) ~ '}</tool_call>' %}
    {%- endfor %}
    {%- set rest = dict(message.items() | rejectattr('0', 'eq', 'tool_calls') | list) %}
    {%- set tunefork.messages = tunefork.messages + [dict(rest, content=tunefork.text)] %}"""
# Results in a row share a turn, since many templates insist that user and assistant alternate.
_WRITE_RESULTS = r"""  {%- if message.role == 'tool' %}
    {%- set tunefork.text = tunefork.text ~ '<tool_response>' ~ message.content ~ '</tool_response>' %}
    {%- if not loop.last and loop.nextitem.role == 'tool' %}
      {%- set tunefork.text = tunefork.text ~ '\n' %}
    {%- else %}
      {%- set tunefork.messages = tunefork.messages + [{'role': 'user', 'content': tunefork.text}] %}
      {%- set tunefork.text = '' %}
    {%- endif %}"""


@dataclass(frozen=True)
class ToolPreamble:
    """Chosen from the template alone, so that no record's text depends on the records before it."""

    list_role: str | None = None
    """The role of the message that gets the tool list; None if the template lists tools itself."""
    quotes_arguments: bool = False
    writes_calls: bool = False
    writes_results: bool = False

    def is_needed_for(self, messages: list[Message], tools: Tools) -> bool:
        return bool(
            (self.list_role and tools)
            or ((self.quotes_arguments or self.writes_calls) and any("tool_calls" in message for message in messages))
            or (self.writes_results and any(message["role"] == "tool" for message in messages))
        )

    @property
    def source(self) -> str:
        steps = (
            (self.quotes_arguments, _QUOTE_ARGUMENTS),
            (self.writes_calls, _WRITE_CALLS),
            (self.writes_results, _WRITE_RESULTS),
        )
        source = "".join(_EACH_MESSAGE.replace("STEP", step) for is_used, step in steps if is_used)
        if self.list_role:
            how_to_call = _HOW_TO_CALL if self.writes_calls else "''"
            source += _LIST_TOOLS.replace("ROLE", self.list_role).replace("HOW_TO_CALL", how_to_call)
        return source

    @property
    def note(self) -> str:
        changes = (
            (self.list_role, f"the tool list goes into the first {self.list_role} message"),
            (self.quotes_arguments, "a call's arguments are passed as a JSON string"),
            (self.writes_calls, "calls are written as JSON in the reply"),
            (self.writes_results, "results become a user turn"),
        )
        return (
            "The chat template cannot write this data's tool use, so it was extended: "
            f"{'; '.join(change for is_made, change in changes if is_made)}. "
            "Conversations without tools are written as before. Use the template that is saved with the model."
        )


def for_llama_cpp(source: str) -> str:
    """A template that may have the preamble, in the part of Jinja that llama.cpp knows."""
    for usual, plain in {
        "dict(message.items() | rejectattr('0', 'eq', 'tool_calls') | list)": "message",
        "dict(rest, content=tunefork.text)": "{'role': rest.role, 'content': tunefork.text}",
        "dict(messages[0], content=messages[0].content ~ '\\n\\n' ~ tunefork_list)": (
            "{'role': messages[0].role, 'content': messages[0].content ~ '\\n\\n' ~ tunefork_list}"
        ),
        # llama.cpp would conclude that the template takes a system message, and fail to start.
        "messages[0].role == 'system' or messages[0].role == 'user'": "messages[0].role == 'user'",
        "dict(call.function, arguments=given if given is string else given | tojson)": (
            "{'name': call.function.name, 'arguments': (given if given is string else given | tojson)}"
        ),
        "dict(call, function=function)": "{'type': call.type, 'id': call.id, 'function': function}",
        "dict(message, tool_calls=tunefork.calls)": (
            "{'role': message.role, 'content': message.content, 'tool_calls': tunefork.calls}"
        ),
        "(tools | map('tojson') | join('\\n'))": "tunefork_tools.text[1:]",
        "{%- set tunefork_list =": (
            "{%- set tunefork_tools = namespace(text='') %}{%- for tool in tools %}"
            "{%- set tunefork_tools.text = tunefork_tools.text ~ '\\n' ~ (tool | tojson) %}{%- endfor %}"
            "{%- set tunefork_list ="
        ),
    }.items():
        source = source.replace(usual, plain)
    return source


def preamble_for(render: Renderer) -> ToolPreamble:
    if render.source() != render.source(has_tools=True):
        return ToolPreamble()  # The model ships a template for tools.
    list_role = None
    if _DESCRIPTION not in render.attempt([QUESTION], _TOOLS, ask=True):
        system = {"role": "system", "content": _DESCRIPTION}
        list_role = "system" if _DESCRIPTION in render.attempt([system, QUESTION], ask=True) else "user"

    as_object = {"key": _VALUE}
    result = {"role": "tool", "name": _NAME, "tool_call_id": _CALL_ID, "content": _RESULT}
    for arguments in (as_object, f'{{"key": "{_VALUE}"}}'):
        function = {"name": _NAME, "arguments": arguments}
        call = {**ANSWER, "content": "", "tool_calls": [{"type": "function", "id": _CALL_ID, "function": function}]}
        written = render.attempt([QUESTION, call], _TOOLS)
        # Python's spelling of an object is not JSON.
        if _VALUE in written and repr(as_object) not in written:
            has_result = _RESULT in render.attempt([QUESTION, call, result], _TOOLS, ask=True)
            return ToolPreamble(list_role, quotes_arguments=arguments is not as_object, writes_results=not has_result)
    return ToolPreamble(list_role, writes_calls=True, writes_results=True)
