"""The tree that the parser builds, and the error for text that has none."""

from dataclasses import dataclass

from batchbus.classad.values import Value


class ExpressionError(ValueError):
    """Text that cannot be compiled. `position` counts characters from 0; the message counts from 1."""

    def __init__(self, cause: str, position: int = 0, hint: str = "") -> None:
        super().__init__(cause, position, hint)
        self.cause = cause
        self.position = position
        self.hint = hint

    def __str__(self) -> str:
        message = f"{self.cause} at character {self.position + 1}"
        return f"{message}; {self.hint}" if self.hint else message


@dataclass(slots=True)
class Node:
    position: int


@dataclass(slots=True)
class Literal(Node):
    value: Value


@dataclass(slots=True)
class Name(Node):
    name: str


@dataclass(slots=True)
class Root(Node):
    """The outermost ad, which a leading dot selects from."""


@dataclass(slots=True)
class Select(Node):
    base: Node
    name: str


@dataclass(slots=True)
class Subscript(Node):
    base: Node
    index: Node


@dataclass(slots=True)
class Unary(Node):
    operator: str
    operand: Node


@dataclass(slots=True)
class Chain(Node):
    """Operands joined by operators of one precedence. It is flat, so its length costs no stack."""

    operands: list[Node]
    operators: list[str]


@dataclass(slots=True)
class Conditional(Node):
    """`a ? b : c ? d : e`, flat for the same reason."""

    branches: list[tuple[Node, Node]]
    otherwise: Node


@dataclass(slots=True)
class Call(Node):
    name: str
    arguments: list[Node]


@dataclass(slots=True)
class ListLiteral(Node):
    items: list[Node]


@dataclass(slots=True)
class AdLiteral(Node):
    """Each attribute's tree and its source text, by lower-case name."""

    attributes: dict[str, tuple[Node, str]]
