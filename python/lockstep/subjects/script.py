"""Turns a case into a script that stands alone: the subject's own code, less what the case skips."""

import ast
import base64
import inspect
import pprint
from typing import Any

import safetensors.torch

from lockstep.subjects import comparison, loop
from lockstep.subjects.case import Case
from lockstep.subjects.frameworks import Framework

_OWN_SECTIONS = ("lockstep", "trainer", "fsdp2", "ddp")
_CASE = """
case = types.SimpleNamespace(
{fields})
case.weights = safetensors.torch.load(base64.b64decode("{weights}"))

if __name__ == "__main__":
    main(case)
"""
_IMPORTS = "import base64\nimport types\nimport safetensors.torch\n"


def _value(node: ast.expr) -> list[Any]:
    """The value of an expression without names, in a list that is otherwise empty."""
    if any(isinstance(part, ast.Name) for part in ast.walk(node)):
        return []
    return [eval(ast.unparse(node), {})]


class _Specialiser(ast.NodeTransformer):
    """Puts in the case's settings, and drops the branches that they rule out."""

    def __init__(self, case: Case, constants: dict[str, Any]) -> None:
        self._case = case
        self._constants = constants

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_known = node.id in self._constants and isinstance(node.ctx, ast.Load)
        return ast.Constant(self._constants[node.id]) if is_known else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if ast.unparse(node.func) in ("case.setting", "case.asked"):
            return ast.parse(repr(eval(ast.unparse(node), {"case": self._case})), mode="eval").body
        return self.generic_visit(node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        self.generic_visit(node)
        while len(node.values) > 1 and (first := _value(node.values[0])):
            if bool(first[0]) == isinstance(node.op, ast.Or):
                return node.values[0]
            node.values.pop(0)
        return node if len(node.values) > 1 else node.values[0]

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        test = _value(node.test)
        return node if not test else node.body if test[0] else node.orelse

    def visit_If(self, node: ast.If) -> Any:
        self.generic_visit(node)
        test = _value(node.test)
        return node if not test else node.body if test[0] else node.orelse

    def visit_For(self, node: ast.For) -> ast.AST | None:
        self.generic_visit(node)
        return node if node.body else None

    def visit_arg(self, node: ast.arg) -> ast.arg:
        return ast.arg(node.arg)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        assert node.value
        return self.generic_visit(ast.copy_location(ast.Assign([node.target], node.value), node))

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        self.generic_visit(node)
        returns = [index for index, statement in enumerate(node.body) if isinstance(statement, ast.Return)]
        node.body = node.body[: returns[0] + 1] if returns else node.body
        return node


def _defined(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).split(".")[0] for alias in statement.names}
    if isinstance(statement, ast.Assign):
        return {ast.unparse(target) for target in statement.targets}
    return {statement.name} if isinstance(statement, ast.FunctionDef | ast.ClassDef) else set()


def _needed(statements: list[ast.stmt], names: set[str]) -> list[ast.stmt]:
    while True:
        kept = [statement for statement in statements if _defined(statement) & names]
        used = {node.id for statement in kept for node in ast.walk(statement) if isinstance(node, ast.Name)}
        if used <= names:
            return kept
        names = names | used


def _fields(case: Case, code: str) -> str:
    config = {key: value for key, value in case.config.items() if key not in _OWN_SECTIONS}
    groups = [group | {"parameters": list(group["parameters"])} for group in case.groups]
    values = {"model": case.model, "config": config, "groups": groups}
    texts = {k: pprint.pformat(v, width=100, compact=True, sort_dicts=False) for k, v in values.items()}
    texts |= {key: f"torch.tensor({getattr(case, key).tolist()})" for key in ("input_ids", "labels")}
    lines = [f"    {key}={text}," for key, text in texts.items() if f"case.{key}" in code]
    return "".join(line.replace("\n", "\n" + " " * line.index("=") + " ") + "\n" for line in lines)


def text_of(case: Case, framework: Framework) -> str:
    constants = {"DEVICE": loop.DEVICE, "IS_DEEPSPEED": framework.loop.IS_DEEPSPEED}
    source = _IMPORTS + "".join(inspect.getsource(module) for module in (loop, framework.loop, comparison))
    statements = _Specialiser(case, constants).visit(ast.parse(source)).body
    statements = [s for s in statements if not getattr(s, "module", "").startswith("lockstep")]
    kept = _needed(statements, {"main", "base64", "types", "safetensors"})
    imports = sorted(
        {ast.unparse(s) for s in kept if isinstance(s, ast.Import | ast.ImportFrom)}, reverse=True
    )
    code = "\n\n\n".join(ast.unparse(s) for s in kept if not isinstance(s, ast.Import | ast.ImportFrom))
    weights = base64.b64encode(safetensors.torch.save(case.weights)).decode()
    return (
        f'"""Trains a tiny model with {framework.title}, and compares each update with plain PyTorch.\n\n'
        'Run it with python. It starts its own ranks, and fails if they disagree, crash or hang.\n"""\n\n'
        + "\n".join(imports)
        + f"\n\n{code}\n\n"
        + _CASE.format(fields=_fields(case, code), weights=weights)
    )
