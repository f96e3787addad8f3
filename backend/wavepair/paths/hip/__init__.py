from wavepair.call import Call


def why_not(call: Call) -> str | None:
    return "not written yet"
