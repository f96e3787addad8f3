"""Gives each call to the first path that accepts it."""

from dataclasses import dataclass
from functools import lru_cache

from wavepair import ledger, paths, routing, settings
from wavepair.call import Call, Operands, Result


class UnsupportedCallError(RuntimeError):
    """The call is valid, but no permitted path can serve it."""


@dataclass(frozen=True)
class Explanation:
    path: str | None  # None if the call would raise UnsupportedCallError
    precision: str  # what that path would compute in
    declined: dict[str, str]  # each better path, and its reason

    def __str__(self) -> str:
        head = f"runs on {self.path}" if self.path else "no path can serve this call"
        return "\n".join([head, *(f"  not {path}: {why}" for path, why in self.declined.items())])


def explain(call: Call, forced: str | None) -> Explanation:
    declined = {}
    for name in [forced] if forced else routing.order():
        reason = paths.load(name).why_not(call)
        if reason is None:
            path = name if forced else _fastest(name, call, declined)
            return Explanation(path, call.precision, declined)
        declined[name] = reason
    if call.precision == "fp8" and not forced:
        return explain(call._replace(precision="native"), forced)
    return Explanation(None, call.precision, declined)


def _fastest(name: str, call: Call, declined: dict[str, str]) -> str:
    """Follows the yields from a path that accepts the call, adding their reasons to `declined`."""
    for rule in routing.yields(name, call):
        if rule.to not in declined and paths.load(rule.to).why_not(call) is None:
            declined[name] = f"{rule.to} is faster here: {rule.reason}"
            return _fastest(rule.to, call, declined)
    return name


def dispatch(call: Call, operands: Operands) -> Result:
    name, path, call = _route(call, settings.forced_path())
    result = path.run(call, operands)
    ledger.count(name)
    return result


@lru_cache(maxsize=4096)
def _route(call: Call, forced: str | None) -> tuple[str, paths.Path, Call]:
    choice = explain(call, forced)
    if choice.path is None:
        setting = f"WAVEPAIR_PATH={forced}: " if forced else ""
        raise UnsupportedCallError(f"{setting}{choice}")
    for name, reason in choice.declined.items():
        ledger.say_once(f"not using {name}: {reason}")
    if choice.precision != call.precision:
        ledger.say_once(f"no FP8 path on {call.chip.arch} for this call; computing in {call.dtype}")
    return choice.path, paths.load(choice.path), call._replace(precision=choice.precision)
