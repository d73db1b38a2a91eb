"""Builds the syntax tree from tokens."""

from batchbus.classad.lexer import Token, excerpt, tokenize
from batchbus.classad.limits import MAX_NESTING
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
from batchbus.classad.values import MAX_INTEGER, MIN_INTEGER

_LOOSEST_FIRST = ("||", "&&", "|", "^", "&", "== != =?= =!=", "< <= > >=", "<< >> >>>", "+ -", "* / %")
_PRECEDENCE = {operator: level for level, row in enumerate(_LOOSEST_FIRST) for operator in row.split()}
_PREFIXES = frozenset("-+!~")
_LOWEST = str(MIN_INTEGER)
_HINTS = {
    "and": "write && for and",
    "or": "write || for or",
    "not": "write ! for not",
    "in": "write member(item, list)",
    "if": "write condition ? this : that",
    "=": "write == to compare",
}


def parse(text: str) -> Node:
    """The tree of one whole expression."""
    parser = _Parser(text)
    node = parser.expression()
    while parser.accept(";"):
        pass
    parser.expect("end", "an operator or the end")
    return node


def too_deep(position: int) -> ExpressionError:
    return ExpressionError(f"nesting passes the limit of {MAX_NESTING} levels", position)


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = tokenize(text)
        self.index = 0
        self.nesting = 0

    @property
    def next(self) -> Token:
        return self.tokens[self.index]

    def accept(self, kind: str) -> bool:
        found = self.tokens[self.index].kind == kind
        self.index += found
        return found

    def expect(self, kind: str, wanted: str = "") -> Token:
        token = self.next
        if not self.accept(kind):
            raise self.unexpected(wanted or repr(kind))
        return token

    def unexpected(self, wanted: str) -> ExpressionError:
        token, before = self.next, self.tokens[self.index - 1]
        source = self.text[token.start : token.end]
        found = "the end" if token.kind == "end" else excerpt(source)
        # `not` and `if` read as names, so the trouble shows one token later.
        word = self.text[before.start : before.end].lower()
        hint = _HINTS.get(word if word in ("not", "if") else source.lower(), "")
        return ExpressionError(f"expected {wanted} but found {found}", token.start, hint)

    def descend(self) -> None:
        if self.nesting > MAX_NESTING:
            raise too_deep(self.next.start)
        self.nesting += 1

    def expression(self) -> Node:
        self.descend()
        start = self.next.start
        branches = []
        node = self.binary()
        while self.accept("?"):
            branches.append((node, self.expression()))
            self.expect(":")
            node = self.binary()
        self.nesting -= 1
        return Conditional(start, branches, node) if branches else node

    def binary(self) -> Node:
        operands = [self.unary()]
        operators = []
        while (operator := self.next.kind) in _PRECEDENCE:
            self.index += 1
            operators.append(operator)
            operands.append(self.unary())
        return _group(operands, operators)

    def unary(self) -> Node:
        """Prefix operators, and `?:`, which binds tighter than they do."""
        if self.at_prefix():
            return self.prefixed()
        operands = [self.postfix()]
        while self.next.kind == "?" and self.tokens[self.index + 1].kind == ":":
            self.index += 2
            operands.append(self.prefixed() if self.at_prefix() else self.postfix())
        if len(operands) == 1:
            return operands[0]
        return Chain(operands[0].position, operands, ["?:"] * (len(operands) - 1))

    def at_prefix(self) -> bool:
        return self.next.kind in _PREFIXES and not self.at_lowest_integer()

    def at_lowest_integer(self) -> bool:
        """It has no positive twin, so its sign is part of the literal."""
        return self.next.kind == "-" and self.text[self.next.start : self.tokens[self.index + 1].end] == _LOWEST

    def prefixed(self) -> Node:
        token = self.next
        self.index += 1
        self.descend()
        operand = self.unary()
        self.nesting -= 1
        return Unary(token.start, token.kind, operand)

    def postfix(self) -> Node:
        node = self.primary()
        while True:
            start = self.next.start
            if self.accept(".") or self.accept(".."):
                node = Select(start, node, self.name())
            elif self.accept("["):
                node = Subscript(start, node, self.expression())
                self.expect("]")
            else:
                return node

    def primary(self) -> Node:
        token = self.next
        if self.accept("literal"):
            return Literal(token.start, token.value)
        if self.accept("digits"):
            return Literal(token.start, _integer(str(token.value)))
        if self.at_lowest_integer():
            self.index += 2
            return Literal(token.start, MIN_INTEGER)
        if self.accept("name"):
            if self.accept("("):
                return Call(token.start, str(token.value), self.items(")"))
            return Name(token.start, str(token.value))
        if self.accept("."):
            return Select(token.start, Root(token.start), self.name())
        if self.accept("{"):
            return ListLiteral(token.start, self.items("}"))
        if self.accept("["):
            return AdLiteral(token.start, self.attributes())
        self.expect("(", "a value")
        node = self.expression()
        self.expect(")")
        return node

    def name(self) -> str:
        return str(self.expect("name", "an attribute's name").value)

    def items(self, closer: str) -> list[Node]:
        if self.accept(closer):
            return []
        items = [self.expression()]
        while self.accept(",") or (closer == ")" and self.accept(";")):
            items.append(self.expression())
        self.expect(closer, f"',' or {closer!r}")
        return items

    def attributes(self) -> dict[str, tuple[Node, str]]:
        attributes = {}
        while not self.accept("]"):
            if self.accept(";"):
                continue
            name = self.name()
            self.expect("=")
            start = self.next.start
            node = self.expression()
            attributes[name] = (node, self.text[start : self.tokens[self.index - 1].end])
            if self.next.kind != "]":
                self.expect(";", "';' or ']'")
        return attributes


def _group(operands: list[Node], operators: list[str]) -> Node:
    """Split a run of binary operators at its loosest ones, and group what lies between."""
    if not operators:
        return operands[0]
    loosest = min(_PRECEDENCE[operator] for operator in operators)
    cuts = [index for index, operator in enumerate(operators) if _PRECEDENCE[operator] == loosest]
    spans = zip([0, *(cut + 1 for cut in cuts)], [*cuts, len(operators)], strict=True)
    parts = [_group(operands[first : last + 1], operators[first:last]) for first, last in spans]
    return Chain(parts[0].position, parts, [operators[cut] for cut in cuts])


def _integer(digits: str) -> int:
    """HTCondor reads a literal that overflows as 0."""
    return int(digits) if len(digits) <= len(str(MAX_INTEGER)) and int(digits) <= MAX_INTEGER else 0
