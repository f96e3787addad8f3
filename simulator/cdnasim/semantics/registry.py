"""The table of opcodes. Whatever it does not list, opcode or modifier, is refused."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from cdnasim.code_object import Kernel
from cdnasim.cohort import Cohort
from cdnasim.faults import OutOfBounds, UnknownInstruction
from cdnasim.instruction import Instruction, Kind
from cdnasim.memory import Access

Handler = Callable[[Cohort, Instruction], Sequence[Access] | None]

_TABLE: dict[str, tuple[Handler, frozenset[str]]] = {}


def opcode(*names: str, modifiers: Iterable[str] = ()) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        for name in names:
            assert name not in _TABLE, name
            _TABLE[name] = handler, frozenset(modifiers)
        return handler

    return register


@lru_cache(maxsize=1 << 16)
def of(kernel: Kernel, instruction: Instruction) -> Handler:
    if instruction.opcode not in _TABLE:
        raise UnknownInstruction("the opcode is not simulated")
    handler, modifiers = _TABLE[instruction.opcode]
    if unknown := instruction.modifiers.keys() - modifiers:
        raise UnknownInstruction(f"the modifier {min(unknown)} is not simulated")
    if instruction.encoding == "dpp" and re.search("(?<!bf)rev_(?!f32)", instruction.opcode):
        # LLVM PR 216835. The compiler can emit these, and the manuals do not warn of them.
        # AITER's backward kernels show that v_subrev_f32 follows the manuals.
        raise UnknownInstruction("on hardware, DPP may move a reversed opcode's other source")
    for operand in instruction.operands:
        if operand.kind is Kind.VECTOR and operand.index + operand.count > kernel.vector_registers:
            raise OutOfBounds(f"{operand.text} lies outside the registers that the kernel asks for")
    return handler
