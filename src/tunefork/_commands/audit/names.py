"""What a name in the code stands for, through imports and simple assignments."""

import ast
from collections import ChainMap

_IMPORTERS = ("importlib.import_module", "pytest.importorskip", "__import__")
# These mean the same when no import is in sight, as after `from helpers import *`.
_TAKEN_AT_THEIR_WORD = ("torch", "__import__")


class Scope:
    def __init__(self, outer: "Scope | None" = None) -> None:
        self.meanings: ChainMap[str, str | None] = outer.meanings.new_child() if outer else ChainMap()

    def bind(self, name: str, meaning: str | None) -> None:
        """None stands for something that cannot be followed, and hides any outer meaning."""
        self.meanings[name] = meaning

    def resolve(self, node: ast.expr) -> str | None:
        """The full dotted name of an expression that only names something."""
        match node:
            case ast.Name(id=name):
                return self.meanings.get(name) or (name if name in _TAKEN_AT_THEIR_WORD else None)
            case ast.Attribute(value=owner, attr=name):
                return self._member(owner, name)
            case ast.Call(func=ast.Name(id="getattr"), args=[owner, ast.Constant(value=str(name)), *_]):
                return self._member(owner, name)
            case ast.Call(func=callee, args=[ast.Constant(value=str(name)), *_]):
                return name if self.resolve(callee) in _IMPORTERS else None
        return None

    def _member(self, owner: ast.expr, name: str) -> str | None:
        return f"{resolved}.{name}" if (resolved := self.resolve(owner)) else None
