"""Reaching into a row: dotted paths, a record for each of its instances, and a prompt that is made from columns."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tunefork._config.types import template_parts
from tunefork._core.errors import did_you_mean
from tunefork._data.problems import BadRecordError, kind_of
from tunefork._data.schema.columns import ROLE_OF_NAME, listed, plain_name
from tunefork._data.schema.messages import as_text, parsed_if_json, reads_as_text

Values = dict[str, Any]
# The keys and positions that lead into a row.
_Trail = tuple[str | int, ...]

_INSTANCES = "instances"
_ANSWERING_ROLES = ("completion", "messages", "text", "chosen")


def column_named(name: str, values: Mapping[str, Any]) -> str | None:
    """As the row spells it."""
    return name if name in values else next((key for key in values if plain_name(key) == plain_name(name)), None)


def root_of(path: str, values: Mapping[str, Any]) -> str | None:
    """The column that a name is, or that a dotted path begins in."""
    return column_named(path, values) or column_named(path.partition(".")[0], values)


def value_at(path: str, values: Mapping[str, Any]) -> Any:
    if column := column_named(path, values):
        return values[column]
    value: Any = values
    steps = path.split(".")
    for depth, step in enumerate(steps):
        where = repr(".".join(steps[:depth])) if depth else "the record"
        value = parsed_if_json(value, where)
        if isinstance(value, dict) and (key := column_named(step, value)):
            value = value[key]
        elif isinstance(value, dict):
            raise BadRecordError(f"{where} has no {step!r}, but {listed(list(value))}.{did_you_mean(step, value)}")
        elif isinstance(value, list) and _is_position(step) and -len(value) <= int(step) < len(value):
            value = value[int(step)]
        else:
            kind = f"a list of {len(value)}, counted from 0" if isinstance(value, list) else kind_of(value)
            raise BadRecordError(f"{path!r} leads nowhere: {where} is {kind}.")
    return value


def path_to_text(column: str, value: Any) -> str:
    """For a hint: the way to a text inside the column, by a name that is known for replies if there is one."""
    while isinstance(value, dict | list) and value:
        steps: list[Any] = list(value) if isinstance(value, dict) else [0]
        likely = (step for step in steps if ROLE_OF_NAME.get(plain_name(str(step))) in _ANSWERING_ROLES)
        step = next(likely, next((step for step in steps if reads_as_text(value[step])), steps[0]))
        column, value = f"{column}.{step}", value[step]
    return column


def instances_of(values: Values, asked: Sequence[str], columns: Mapping[str, str]) -> Iterator[Values | BadRecordError]:
    """The row, or one for each object in its `instances` and in the lists that the paths enter without a position."""
    paths = [path.split(".") for path in asked if "." in path and not column_named(path, values)]
    column = column_named(_INSTANCES, values)
    is_entered = any(plain_name(root) == _INSTANCES and not _is_position(step) for root, step, *_ in paths)
    if all(plain_name(path).partition(".")[0] != _INSTANCES for path in asked):
        is_entered = not _enters_list(values, paths) and bool(_answering_instances(values, columns))
    if not (column and is_entered and _is_listing(values[column])):
        yield from _each_item(values, paths, ())
        return
    for instance in _objects_in(values[column], column):
        # Its fields become columns, and a path to one names that column.
        named = {".".join(path): path[1] for path in paths if plain_name(path[0]) == _INSTANCES and len(path) == 2}
        own = {next((path for path in named if named[path] == key), key): item for key, item in instance.items()}
        is_kept = any(plain_name(path[0]) == _INSTANCES and ".".join(path) not in own for path in paths)
        rest = {name: value for name, value in values.items() if name != column}
        if both := [name for name in rest if name in own and ROLE_OF_NAME.get(plain_name(name))]:
            raise BadRecordError(f"both the record and one of its {column!r} have {both[0]!r}. Keep one.")
        yield from _each_item(rest | own | ({column: instance} if is_kept else {}), paths, (column,))


def _each_item(values: Values, paths: Sequence[list[str]], within: _Trail) -> Iterator[Values | BadRecordError]:
    """Only lists that lie `within` each other are entered: the items of two lists side by side do not pair up."""
    trails = (_first_list(values, path) for path in paths)
    trail, listing = next((each for each in trails if each and each[0][: len(within)] == within), ((), None))
    if not trail:
        yield values
        return
    try:
        items = _objects_in(listing, ".".join(map(str, trail)))
    except BadRecordError as error:
        yield error
        return
    for item in items:
        yield from _each_item(_with_item(values, trail, item), paths, trail)


def _enters_list(values: Values, paths: Sequence[list[str]]) -> bool:
    return any(_first_list(values, path) for path in paths)


def _first_list(values: Values, path: list[str]) -> tuple[_Trail, Any] | None:
    """The first list of objects that the path enters without a position, after the keys that lead to it."""
    value: Any = values
    trail: _Trail = ()
    for step in path:
        if _is_listing(value) and not _is_position(step):
            return trail, value
        value = parsed_if_json(value, repr(".".join(map(str, trail))))
        key: Any = column_named(step, value) if isinstance(value, dict) else None
        if isinstance(value, list) and _is_position(step) and -len(value) <= int(step) < len(value):
            key = int(step) % len(value)
        if key is None:
            return None  # `value_at` says what is wrong.
        value, trail = value[key], (*trail, key)
    return None


def _with_item(value: Any, trail: _Trail, item: Values) -> Any:
    """A copy that has the item in the place of its list."""
    if not trail:
        return item
    changed = parsed_if_json(value, "the record").copy()
    changed[trail[0]] = _with_item(changed[trail[0]], trail[1:], item)
    return changed


def _objects_in(listing: object, path: str) -> list[Values]:
    if not (items := parsed_if_json(listing, repr(path))):
        raise BadRecordError(f"{path!r} is an empty list.")
    for item in items:
        if not isinstance(item, dict):
            raise BadRecordError(f"{path!r} holds {kind_of(item)}, but must hold objects.")
    return items


def _is_position(step: str) -> bool:
    return step.removeprefix("-").isdecimal()


def _answering_instances(values: Values, columns: Mapping[str, str]) -> str | None:
    """The column `instances`, if the reply is in it and not beside it."""
    named = [path for role, path in columns.items() if ROLE_OF_NAME.get(plain_name(role)) in _ANSWERING_ROLES]

    def has_reply(fields: Mapping[str, Any]) -> bool:
        if named:
            return any(root_of(path, fields) for path in named)
        return any(ROLE_OF_NAME.get(plain_name(name)) in _ANSWERING_ROLES for name in fields)

    column = column_named(_INSTANCES, values)
    if not column or has_reply(values) or not _is_listing(values[column]):
        return None
    return column if any(map(has_reply, parsed_if_json(values[column], repr(column))[:1])) else None


def fields_beside(paths: Sequence[str], values: Values) -> Iterator[str]:
    """The paths to the fields that these pass by, in the objects that they enter."""
    nested = [plain_name(path) for path in paths if "." in path]
    entered = dict.fromkeys(path.rsplit(".", depth)[0] for path in nested for depth in range(1, path.count(".") + 1))
    for outer in entered:
        with suppress(BadRecordError):  # A column whose own name has a dot.
            if isinstance(inside := parsed_if_json(value_at(outer, values), outer), dict):
                beside = (f"{outer}.{key}" for key in inside)
                yield from (each for each in beside if plain_name(each) not in (*nested, *entered))


def _is_listing(value: object) -> bool:
    if isinstance(value, str):
        return value.replace(" ", "").startswith("[{")
    return isinstance(value, list) and all(isinstance(item, dict) for item in value[:1])


def fill_template(template: str, values: Mapping[str, Any]) -> str:
    """Only names are looked up, and a column's own braces stay text."""
    try:
        return "".join(
            text + (_field(name, value_at(name, values)) if name else "") for text, name in template_parts(template)
        )
    except BadRecordError as error:
        raise BadRecordError(f"--prompt-template cannot be filled in: {error}") from None


def _field(name: str, value: object) -> str:
    if isinstance(value, list) and all(map(reads_as_text, value)):
        return "\n".join(map(str, value))
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    # An empty cell is null in JSON and Parquet, and "" in a table.
    return "" if value is None else str(value) if isinstance(value, bool) else as_text(value, repr(name))
