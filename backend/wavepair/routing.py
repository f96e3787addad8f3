"""The routing table: which paths are tried for a call, and in what order."""

from wavepair import config


def order() -> list[str]:
    return config.table("routing")["order"]
