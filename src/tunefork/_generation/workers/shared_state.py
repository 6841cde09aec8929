"""Finding a global variable that a file's functions change. Each worker would have its own copy of it."""

import ast
from collections.abc import Iterator, MutableMapping, MutableSequence, MutableSet
from pathlib import Path
from types import ModuleType

_CHANGING = {
    "add",
    "append",
    "clear",
    "discard",
    "extend",
    "insert",
    "pop",
    "popleft",
    "remove",
    "setdefault",
    "update",
}


def changed_global(module: ModuleType) -> str | None:
    """It sees assignments and the methods of containers, and not what another object's methods do."""
    tree = ast.parse(Path(module.__file__ or "").read_bytes())
    functions = (each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef))
    return next((name for each in functions for name in _changed_by(each, vars(module))), None)


def _changed_by(function: ast.AST, variables: dict[str, object]) -> Iterator[str]:
    nodes = list(ast.walk(function))
    own = {each.arg for each in nodes if isinstance(each, ast.arg)}
    own |= {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    for node in nodes:
        if isinstance(node, ast.Global):
            yield node.names[0]
        elif isinstance(node, ast.Attribute | ast.Subscript) and (name := _root(node)) in variables.keys() - own:
            is_container = isinstance(variables[name], MutableMapping | MutableSequence | MutableSet)
            is_changed = is_container and isinstance(node, ast.Attribute) and node.attr in _CHANGING
            if (is_changed or not isinstance(node.ctx, ast.Load)) and not isinstance(variables[name], ModuleType):
                yield name


def _root(node: ast.expr) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""
