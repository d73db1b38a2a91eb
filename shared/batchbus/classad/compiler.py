"""Turns text into an Expression, noting on the way what it reads and what it costs."""

from batchbus.classad import calls, closures, references
from batchbus.classad.closures import Compiled, constant, over
from batchbus.classad.evaluation import Expression
from batchbus.classad.limits import CHARACTERS_PER_STEP, MAX_NESTING
from batchbus.classad.parser import parse, too_deep
from batchbus.classad.syntax import (
    AdLiteral,
    Call,
    Chain,
    Conditional,
    ExpressionError,
    ListLiteral,
    Literal,
    Name,
    Node,
    Root,
    Select,
    Subscript,
    Unary,
)
from batchbus.classad.values import Value, decode, encode

_CALL_STEPS = 8
_NO_STACK = "too little stack is left for this nesting"


def compile_expression(text: str) -> Expression:
    """Compile one expression, or raise ExpressionError."""
    try:
        compiler = _Compiler()
        return compiler.finish(text, compiler.compile(parse(text), 0))
    except RecursionError:
        raise ExpressionError(_NO_STACK) from None


def parse_ad(text: str) -> dict[str, Value | Expression]:
    """Read `[a = 1; b = a + 1]`, or raise ExpressionError. Constants become values, the rest expressions."""
    try:
        node = parse(text)
        if not isinstance(node, AdLiteral):
            raise ExpressionError("expected an ad", node.position, "write it as [name = value; name = value]")
        return _Compiler().attributes(node, 0)
    except RecursionError:
        raise ExpressionError(_NO_STACK) from None


class _Compiler:
    def __init__(self) -> None:
        self.names: set[str] = set()
        # Names read through TARGET or a leading dot, which no nested ad's attribute can shadow.
        self.outer_names: set[str] = set()
        self.unknown_functions: set[str] = set()
        self.steps = 0

    def finish(self, text: str, compiled: Compiled) -> Expression:
        names = frozenset(self.names | self.outer_names)
        return Expression(text, compiled.code, names, frozenset(self.unknown_functions), self.steps, compiled.depth)

    def compile(self, node: Node, level: int) -> Compiled:
        if level > MAX_NESTING:
            raise too_deep(node.position)
        level += 1
        self.steps += 1
        match node:
            case Literal(value=value):
                self.steps += len(value) // CHARACTERS_PER_STEP if isinstance(value, str) else 0
                return constant(value)
            case Name(name=name):
                self.names.add(name)
                self.steps += len(name) // CHARACTERS_PER_STEP
                return Compiled(references.bare(name))
            case Chain():
                return closures.chain([self.compile(operand, level) for operand in node.operands], node.operators)
            case Unary():
                return closures.unary(node.operator, self.compile(node.operand, level))
            case Conditional():
                branches = [(self.compile(test, level), self.compile(then, level)) for test, then in node.branches]
                return closures.conditional(branches, self.compile(node.otherwise, level))
            case Select():
                return self.select(node, level)
            case Subscript():
                return self.subscript(node, level)
            case Call():
                return self.call(node, level)
            case ListLiteral():
                return closures.list_of([self.compile(item, level) for item in node.items])
            case AdLiteral():
                ad = self.attributes(node, level)
                return Compiled(lambda scope: scope.nest(ad).as_value())
        raise AssertionError(node)

    def select(self, node: Select, level: int) -> Compiled:
        self.steps += len(node.name) // CHARACTERS_PER_STEP
        # `TARGET.MY` may be a scope rather than an attribute, which only the general path tells apart.
        word = None if node.name in references.SCOPE_WORDS else _scope_word(node.base)
        base = self.container(node.base, node.name, level)
        if word in references.MINE:
            return Compiled(references.mine(node.name))
        if word in references.THEIRS:
            return Compiled(references.theirs(node.name))
        return over(references.select(base.code, node.name), base)

    def subscript(self, node: Subscript, level: int) -> Compiled:
        index = self.compile(node.index, level)
        name = decode(encode(index.constant).lower()) if isinstance(index.constant, str) else None
        base = self.container(node.base, name, level)
        return over(references.subscript(base.code, index.code), base, index)

    def container(self, node: Node, name: str | None, level: int) -> Compiled:
        """Compile what `name` is read from. If that is a scope, such as MY, the name is a top-level one."""
        self.steps += 2
        word = _scope_word(node)
        if word is None:
            return self.compile(node, level)
        if name is not None:
            (self.names if word in references.MINE else self.outer_names).add(name)
        return Compiled(references.whole_ad(word))

    def call(self, node: Call, level: int) -> Compiled:
        self.steps += _CALL_STEPS
        before = self.steps
        arguments = [self.compile(argument, level) for argument in node.arguments]
        if node.name not in calls.FUNCTION_NAMES:
            self.unknown_functions.add(node.name)
        if node.name in calls.OVER_CHUNKS:
            self.names.add("chunks")
        return calls.call(node, arguments, self.steps - before)

    def attributes(self, node: AdLiteral, level: int) -> dict[str, Value | Expression]:
        ad: dict[str, Value | Expression] = {}
        for name, (tree, text) in node.attributes.items():
            inner = _Compiler()
            compiled = inner.compile(tree, level)
            ad[name] = inner.finish(text, compiled) if compiled.constant is None else compiled.constant
            self.names |= {read for read in inner.names if read not in node.attributes}
            self.outer_names |= inner.outer_names
            self.unknown_functions |= inner.unknown_functions
        return ad


def _scope_word(node: Node) -> str | None:
    if isinstance(node, Root):
        return "root"
    return node.name if isinstance(node, Name) and node.name in references.SCOPE_WORDS else None
