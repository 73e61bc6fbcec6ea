"""Turns a kernel's source into Python that means what Triton's compiler takes it to mean.

Triton's interpreter runs the source almost as it stands. There, `a and b` is just `b` for two blocks, `min` compares
them as a whole, and a loop's variable is a Python number.
"""

import ast
import copy
import functools
import os
import sys
from types import CodeType

# The global name under which rewritten code finds its `Program`.
PROGRAM = "_harness_program"


@functools.cache
def rewritten(source: str, file: str, line: int) -> CodeType:
    """The code of the function that `source` defines. Tracebacks show its lines in `file`."""
    definition = ast.parse(source).body[0]
    assert isinstance(definition, ast.FunctionDef)
    definition.body = [_Rewriter().visit(statement) for statement in definition.body]
    ast.increment_lineno(ast.fix_missing_locations(definition), line - 1)
    module = compile(ast.Module([definition], []), file, "exec")
    return next(code for code in module.co_consts if isinstance(code, CodeType) and code.co_name == definition.name)


def place_in_kernel() -> str:
    """The file and the line that are being interpreted."""
    frame = sys._getframe()
    while PROGRAM not in frame.f_globals and frame.f_back is not None:
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def _through(method: str, node: ast.AST, *args: ast.expr) -> ast.Call:
    """A call of that method of the `Program`, in the place of `node`."""
    function = ast.Attribute(ast.Name(PROGRAM, ast.Load()), method, ast.Load())
    return ast.copy_location(ast.Call(function, list(args), []), node)


def _delayed(value: ast.expr) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), value)


class _Rewriter(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = _through("callee", node, node.func)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        node.value = _through("assigned", node, self.visit(node.value))
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        loop = node.iter
        is_static = not isinstance(loop, ast.Call) or ast.unparse(loop.func).endswith("static_range")
        self.generic_visit(node)
        if isinstance(loop, ast.Call) and not is_static:
            loop.func = ast.Attribute(ast.Name(PROGRAM, ast.Load()), "counting", ast.Load())
        return node

    def visit_If(self, node: ast.If | ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        node.test = _through("condition", node, node.test)
        return node

    visit_IfExp = visit_If

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        operands = [_delayed(self.visit(value)) for value in node.values]
        return _through("joined", node, ast.Constant(isinstance(node.op, ast.And)), *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _through("negated", node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        """`a < b < c` is `a < b and b < c`."""
        self.generic_visit(node)
        if len(node.ops) == 1:
            return node
        links = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
        operands = [_delayed(ast.Compare(left, [op], [copy.deepcopy(right)])) for left, op, right in links]
        return _through("joined", node, ast.Constant(True), *operands)
