"""Reads the text of a PTX module that has one kernel."""

import re
from collections.abc import Callable
from typing import NamedTuple

from emulator.opcodes import decode
from emulator.threads import BITS, DTYPES

_COMMENTS_AND_LINE_NUMBERS = re.compile(r"//.*|^[ \t]*\.(?:loc|file)\s.*", re.MULTILINE)
#: Braces and labels come before a statement. A double colon is part of an opcode.
_STATEMENT = re.compile(r"((?:[\s{}]|[$\w]+:(?!:))*)(.*)", re.DOTALL)
_INSTRUCTION = re.compile(r"(?:@(\S+) )?(\S+) ?(.*)")
_OPERAND = re.compile(r"\{.*?\}|[^,]+")


class Instruction(NamedTuple):
    guard: str | None  # such as "%p1" or "!%p1"
    execute: Callable
    arguments: tuple
    text: str


class Kernel:
    """A parsed kernel.

    Attributes:
        parameters: the names of its parameters, in order.
        block_size: the number of threads in a block.
        stack_size: the bytes of local memory that each thread has.
        labels: the position in `instructions` of each label.
    """

    def __init__(self, text):
        text = _COMMENTS_AND_LINE_NUMBERS.sub("", text.partition(".section")[0])
        head, body = text[text.index(".entry") :].split("{", 1)
        self.parameters = re.findall(r"\.param\s[^,)]*?(\w+)\s*[,)]", head)
        self.block_size = int(re.search(r"\.(?:req|max)ntid\s+(\d+)", head)[1])
        self.stack_size = sum(map(int, re.findall(r"__local_depot0\[(\d+)\]", body)))
        self.instructions, self.labels, self._dtypes = [], {}, {}
        for piece in body.split(";"):
            before, statement = _STATEMENT.fullmatch(piece).groups()
            if ":" in before:
                self.labels |= dict.fromkeys(re.findall(r"[$\w]+", before), len(self.instructions))
            if statement.startswith(".reg"):
                self._declare(statement)
            elif statement and not statement.startswith((".pragma", ".local")):
                self.instructions.append(_instruction(" ".join(statement.split())))

    def dtype_of(self, operand):
        """The dtype that holds a register's bits, or None for any other operand."""
        dtype = self._dtypes.get(operand)
        return self._dtypes.get(operand.rstrip("0123456789")) if dtype is None else dtype

    def _declare(self, statement):
        """In `.reg .b32 %r<9>`, `%r` stands for nine numbered registers."""
        _, kind, names = statement.split(maxsplit=2)
        for name in names.split(","):
            self._dtypes[name.partition("<")[0].strip()] = BITS[DTYPES[kind.lstrip(".")]]


def _instruction(text):
    guard, opcode, rest = _INSTRUCTION.fullmatch(text).groups()
    execute, modifiers = decode(opcode)
    operands = [
        tuple(operand[1:-1].split(",")) if operand.startswith("{") else operand
        for operand in _OPERAND.findall(rest.replace(" ", ""))
    ]
    return Instruction(guard, execute, (*modifiers, *operands), text)
