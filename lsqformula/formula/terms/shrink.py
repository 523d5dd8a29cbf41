"""Random effects, which are pulled toward zero by a weight that the fit chooses by REML.

`shrink(g)` is a random intercept: a column for every level, under a ridge penalty whose weight is
the ratio of the residual variance to that of the effects. lme4's `(1 | g)` is the same.

A function in a term's `typed` *binds* a call: it checks what the user typed, and returns an
expression node. Its `factor` then learns from the rows a *coding*, which is that node's columns.
"""

from collections.abc import Sequence
from dataclasses import replace

from lsqformula.errors import FormulaError
from lsqformula.formula import contrasts, expression
from lsqformula.formula.coding import Coding
from lsqformula.formula.expression import NONE, Call, Named, Node, call, describe
from lsqformula.formula.learn_factors import Factor, FactorLearner
from lsqformula.formula.preview import Preview
from lsqformula.formula.terms import FactorTerm, arithmetic, categories, register
from lsqformula.formula.terms.factors import crossed
from lsqformula.formula.terms.missing import name_of


def unmarked(node: Node) -> Node:
    """Return the g of C(g), or else the node itself. Contrasts mean nothing under a penalty."""
    if not categories.is_marked(node):
        return node
    if node.args[1:3] != (NONE, NONE):
        raise FormulaError("Every level gets a shrunken effect, so C() takes no options here.")
    return node.args[0]


def shrunk_levels(node: Node, name: str, learner: FactorLearner) -> Coding:
    """Code a category with a shrunken column for every level. An unseen level gets none."""
    # A copy, since codings that share their levels also share the treatment of unseen ones.
    return replace(contrasts.indicators(node, name, learner.levels(node).copy()), shrunk=True)


def _typed_shrink(_: Preview, g: Node) -> Node:
    """Bind shrink(g), and refuse shrink(a/b) or shrink(a^b), which look like nested effects."""
    node = unmarked(g)
    is_operator = isinstance(node, Call) and node.function in ("power", "divide", "multiply", "add")
    parts = [part for part in expression.children(node) if expression.column_names(part)]
    if is_operator and len(parts) > 1:
        raise FormulaError(
            "That is arithmetic here. For an effect of each combination, write "
            f"shrink(interaction({', '.join(map(describe, parts))})); or compute the column first."
        )
    return call("shrink", node)


def _shrink_factor(name: str, node: Call, learner: FactorLearner) -> Factor:
    """Code shrink(g), with a shrunken column for each level."""
    return Factor((shrunk_levels(node.args[0], name, learner),))


def bracket(name: str, variables: Sequence[Named], groups: Sequence[Named]) -> Named:
    """Bind lme4's `(variables | groups)` to the factor of its levels."""
    for part in (*variables, *groups):
        if expression.term_of(part.node).penalty or arithmetic.has_offset(part.node):
            raise FormulaError(f"{part.name} cannot be part of {name}. Make it a term of its own.")
    nodes = [unmarked(node) for _, node in groups]
    return Named(name, call("random", call("combinations", *nodes) if nodes[1:] else nodes[0]))


def _random_factor(_: str, node: Call, learner: FactorLearner) -> Factor:
    """Code the groups of `(x | groups)`, under a name such as a:b."""
    groups = node.args[0]
    return Factor((shrunk_levels(groups, ":".join(map(name_of, crossed(groups))), learner),))


register(
    FactorTerm(
        "shrink",
        typed={"shrink": _typed_shrink},
        factor=_shrink_factor,
        categories=(0,),
        penalty=lambda _: (),  # only the size of its effects: they have no slope or curvature
    ),
    FactorTerm("random", factor=_random_factor, categories=(0,), penalty=lambda _: ()),
)
