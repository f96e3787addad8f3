"""The disassembler's text to an `Instruction`."""

import re
from dataclasses import replace
from typing import Any

from cdnasim.instruction import EXEC, M0, VCC, Instruction, Kind, Operand

_NAMED_REGISTERS = {
    "vcc": (VCC, 2),
    "vcc_lo": (VCC, 1),
    "vcc_hi": (VCC + 1, 1),
    "m0": (M0, 1),
    "exec": (EXEC, 2),
    "exec_lo": (EXEC, 1),
    "exec_hi": (EXEC + 1, 1),
}
_LDS_APERTURE = 1 << 48  # the flat address of LDS; with no flat accesses, any but null will do
_OPCODE = re.compile(r"(.+?)(?:_(e32|e64|dpp|sdwa))?")
_REGISTER = re.compile(r"([vas])(?:(\d+)|\[(\d+):(\d+)\])")
_NUMBER = re.compile(r"-?(0x[0-9a-f]+|\d+(\.\d+)?)")
_OPERAND_MODIFIERS = (
    (re.compile(r"-(.+)|neg\((.+)\)"), "negate"),
    (re.compile(r"\|(.+)\|"), "absolute"),
    (re.compile(r"sext\((.+)\)"), "sign_extend"),
)
_WORD = re.compile(r"(?:\([^)]*\)|\S)+")  # spaces inside parentheses do not split


def parse(text: str, address: int, size: int, first_accumulator: int) -> Instruction:
    """`first_accumulator` is the vector register that a0 names in this kernel."""
    mnemonic, *words = _WORD.findall(text)
    match = _OPCODE.fullmatch(mnemonic)
    assert match
    if mnemonic == "s_waitcnt":
        operand_words, words = [], [word.replace("(", ":").rstrip(")") for word in words]
    else:
        count = 1 + sum(word.endswith(",") for word in words)
        operand_words, words = words[:count], words[count:]
    operands = tuple(_operand(word.rstrip(","), first_accumulator) for word in operand_words)
    modifiers = dict(_modifier(word) for word in words)
    return Instruction(address, size, text, match[1], match[2] or "", operands, modifiers)


def _operand(text: str, first_accumulator: int) -> Operand:
    if _NUMBER.fullmatch(text):
        return Operand(Kind.CONSTANT, text, value=float(text) if "." in text else int(text, 0))
    for pattern, flag in _OPERAND_MODIFIERS:
        if match := pattern.fullmatch(text):
            inner = _operand(match[match.lastindex or 1], first_accumulator)
            change: dict[str, Any] = {flag: True}
            return replace(inner, **change)
    if text == "src_shared_base":
        return Operand(Kind.CONSTANT, text, value=_LDS_APERTURE)
    if text in _NAMED_REGISTERS:
        return Operand(Kind.SCALAR, text, *_NAMED_REGISTERS[text])
    if match := _REGISTER.fullmatch(text):
        file, first, last = match[1], int(match[2] or match[3]), int(match[2] or match[4])
        kind = Kind.SCALAR if file == "s" else Kind.VECTOR
        return Operand(
            kind, text, first + (first_accumulator if file == "a" else 0), last - first + 1
        )
    return Operand(Kind.WORD, text)


def _modifier(text: str) -> tuple[str, Any]:
    name, _, value = text.partition(":")
    if not value:
        return name, True
    if value.startswith("["):
        return name, tuple(int(item) for item in value[1:-1].split(","))
    return name, int(value, 0) if _NUMBER.fullmatch(value) else value
