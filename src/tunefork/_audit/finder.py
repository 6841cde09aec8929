"""Walking a module's syntax tree for the names, strings and calls that the rules describe."""

import ast
from collections import ChainMap, deque
from dataclasses import dataclass

from tunefork._audit.rules import Binding, Rules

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


Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

# A string given straight to one of these is for a person to read.
_SPEAKING_CALLS = ("print", "debug", "info", "warn", "warning", "error")


@dataclass(frozen=True)
class Use:
    binding: Binding
    code: str
    line: int
    offset: int
    """In bytes of UTF-8, as the parser counts."""
    expression_lines: range


def find_uses(tree: ast.Module, rules: Rules, scope: Scope) -> list[Use]:
    """`scope` gains the names that `tree` binds, so that it can serve a notebook's next cell."""
    return _Finder(tree, rules, scope).find()


class _Finder(ast.NodeVisitor):
    def __init__(self, tree: ast.Module, rules: Rules, scope: Scope) -> None:
        self._tree, self._rules, self._scope = tree, rules, scope
        self._parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        self._waiting: deque[tuple[Function, Scope]] = deque()
        self._uses: list[Use] = []

    def find(self) -> list[Use]:
        self.visit(self._tree)
        # A function's body comes last, since it sees names that are bound below it.
        while self._waiting:
            function, outer = self._waiting.popleft()
            self._scope = Scope(outer)
            for parameter in ast.iter_child_nodes(function.args):
                if isinstance(parameter, ast.arg):
                    self._scope.bind(parameter.arg, None)
            for node in function.body if isinstance(function.body, list) else [function.body]:
                self.visit(node)
        return self._uses

    def visit_FunctionDef(self, node: Function) -> None:
        body = set(node.body) if isinstance(node.body, list) else {node.body}
        for part in ast.iter_child_nodes(node):
            if part not in body:
                self.visit(part)
        self._waiting.append((node, self._scope))

    visit_AsyncFunctionDef = visit_Lambda = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        outer, waiting = self._scope, self._waiting
        self._scope, self._waiting = Scope(outer), deque()
        self.generic_visit(node)
        # Methods do not see the names of their class's body.
        waiting.extend((method, outer) for method, _ in self._waiting)
        self._scope, self._waiting = outer, waiting

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            package = alias.name.partition(".")[0]
            self._scope.bind(alias.asname or package, alias.name if alias.asname else package)
            self._report(alias, self._rules.dotted_name(alias.name), f"import {alias.name}")

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        for alias in node.names:
            meaning = None if node.level else f"{node.module}.{alias.name}"
            self._scope.bind(alias.asname or alias.name, meaning)
            self._report(alias, self._rules.dotted_name(meaning or ""), f"from {node.module} import {alias.name}")

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign | ast.NamedExpr) -> None:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        names = [target for target in targets if isinstance(target, ast.Name)]
        for part in ast.iter_child_nodes(node):
            if part not in names:
                self.visit(part)
        # `module = None` is how an optional import fails, and the other branch keeps the meaning.
        if node.value and not (isinstance(node.value, ast.Constant) and node.value.value is None):
            meaning = self._scope.resolve(node.value)
            for name in names:
                self._scope.bind(name.id, meaning)

    visit_AnnAssign = visit_NamedExpr = visit_Assign

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Load):
            self._report_name(node)
        else:
            self._scope.bind(node.id, None)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        if self._report_name(node):
            return
        parent = self._parents[node]
        if isinstance(parent, ast.Call) and parent.func is node:
            self._report(node, self._rules.method(node.attr), f".{node.attr}()", last_word=node.attr)
        elif isinstance(node.ctx, ast.Load):
            self._report(node, self._rules.attribute(node.attr), f".{node.attr}", last_word=node.attr)
        self.visit(node.value)

    def visit_Call(self, node: ast.Call) -> None:
        if self._report_name(node):
            return
        # A keyword with no name is `**options`, which may hold the device.
        if not node.args and not {"device", None} & {keyword.arg for keyword in node.keywords}:
            self._report(node, self._rules.default_device(self._scope.resolve(node.func) or ""))
        self.generic_visit(node)

    def visit_keyword(self, node: ast.keyword) -> None:
        self._report(node, self._rules.mask(node.arg or ""))
        self.visit(node.value)

    def visit_Constant(self, node: ast.Constant) -> None:
        if isinstance(node.value, str):
            self._report_string(node, node.value)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> None:
        parts = (str(part.value) if isinstance(part, ast.Constant) else "{}" for part in node.values)
        self._report_string(node, "".join(parts))
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                self.visit(part.value)

    def _report_name(self, node: ast.expr) -> bool:
        binding = self._rules.dotted_name(self._scope.resolve(node) or "")
        self._report(node, binding)
        return binding is not None

    def _report_string(self, node: ast.expr, text: str) -> None:
        parent = self._parents[node]
        if isinstance(parent, ast.keyword | ast.Tuple | ast.List | ast.Set):
            parent = self._parents[parent]
        elif isinstance(parent, ast.Expr):
            return
        callee = self._last_name(parent.func) if isinstance(parent, ast.Call) else ""
        if callee not in _SPEAKING_CALLS:
            self._report(node, self._rules.string(text, callee, isinstance(parent, ast.Compare | ast.MatchValue)))

    def _last_name(self, node: ast.expr) -> str:
        if isinstance(node, ast.Name):
            return (self._scope.resolve(node) or node.id).rpartition(".")[2]
        return node.attr if isinstance(node, ast.Attribute) else ""

    def _report(
        self, node: ast.expr | ast.alias | ast.keyword, binding: Binding | None, code: str = "", last_word: str = ""
    ) -> None:
        if binding is None:
            return
        line, offset = node.lineno, node.col_offset
        if last_word:  # The end of a chain of calls may be lines below its start.
            line, offset = node.end_lineno or line, (node.end_col_offset or 0) - len(last_word)
        self._uses.append(Use(binding, code or ast.unparse(node), line, offset, self._expression_lines(node)))

    def _expression_lines(self, node: ast.expr | ast.alias | ast.keyword) -> range:
        whole: ast.expr | ast.alias | ast.keyword | ast.stmt = node
        inner: ast.AST = node
        while not isinstance(inner := self._parents[inner], ast.stmt):
            if isinstance(inner, ast.expr):
                whole = inner
        # A statement with no block is taken whole, for the brackets that a formatter puts around its expression.
        if not hasattr(inner, "body") and not isinstance(inner, ast.Match):
            whole = inner
        return range(whole.lineno, (whole.end_lineno or whole.lineno) + 1)
