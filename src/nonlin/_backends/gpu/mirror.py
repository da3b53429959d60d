"""A kernel's text with the axes of its tiles in reverse.

Triton gives each thread its lanes, and then spreads a warp's threads along the other axes. From 3.7 on it starts with
the last, which is the nearest in memory. Before that it starts with the first, so that a warp would read a few bytes
from each of 32 rows.
"""

import ast


class _Mirror(ast.NodeTransformer):
    """Every tuple in a kernel is a shape or a subscript."""

    def visit_Tuple(self, node: ast.Tuple) -> ast.AST:
        return ast.Tuple(node.elts[::-1], node.ctx)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Attribute) and node.func.attr == "reduce":
            node.args[1] = ast.Constant(-1 - ast.literal_eval(node.args[1]))
        return self.generic_visit(node)


def for_version(text: str, rank: int, triton: tuple[int, ...]) -> str:
    return ast.unparse(_Mirror().visit(ast.parse(text))) + "\n" if rank > 2 and triton < (3, 7) else text
