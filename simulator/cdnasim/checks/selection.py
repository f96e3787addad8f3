"""Which checks a launch runs. Unknown instructions and bad addresses always stop it."""

from enum import Flag, auto


class Check(Flag):
    NONE = 0
    WAIT_COUNTS = auto()
    WAIT_STATES = auto()
    LDS_RACES = auto()
    BARRIERS = auto()
    ALL = WAIT_COUNTS | WAIT_STATES | LDS_RACES | BARRIERS

    # Wait states to the letter of the manuals, without the slack that AITER's kernels take.
    NO_SLACK = auto()
    STRICT = ALL | NO_SLACK

    # Waves may write equal bytes to one place in LDS, as Triton's do for a replicated tensor.
    # Bytes can also be equal by chance, so no preset includes this.
    ALLOW_EQUAL_WRITES = auto()
