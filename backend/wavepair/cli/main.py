"""Parses the arguments, runs a command, and prints its report."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import wavepair
from wavepair.cli import bench, doctor, report, tune, workloads
from wavepair.cli.worker import ChildError
from wavepair.core import settings
from wavepair.core.call import LAYOUTS, ROUNDINGS
from wavepair.plugins import precision_policy

_MOST_SECONDS = 1_000_000  # a pipe cannot wait much longer


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0, 1 if the report lists problems, 2 if it could not run, or 130 after Ctrl-C."""
    options = _parser().parse_args(arguments)
    try:
        settings.check()
        precision_policy.keep_16bit()
        precision_policy.keep_dense()
        found = options.command.run(options)
    except (ChildError, OSError, ValueError) as error:
        print(f"wavepair: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    if options.json:
        _print(json.dumps(found, indent=2, allow_nan=False))
    else:
        problems = (f"PROBLEM: {problem}" for problem in found["problems"])
        _print("\n".join([options.command.render(found), *problems]))
    return 1 if found["problems"] else 0


def _print(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:  # as under `| head`. Python would otherwise try again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="wavepair", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=wavepair.__version__)
    commands = parser.add_subparsers(required=True, metavar="{doctor,bench,tune,report}")
    parsers = {}
    # A first call into AITER compiles for minutes.
    for command, time_limit in ((doctor, 300), (bench, 1200), (tune, 1200), (report, 600)):
        name, summary = command.__name__.rpartition(".")[2], command.__doc__
        each = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        each.set_defaults(command=command)
        each.add_argument("--json", action="store_true", help="print JSON in place of tables")
        each.add_argument(
            "--time-limit",
            type=_seconds,
            default=time_limit,
            metavar="SECONDS",
            help="for each check or shape (default: %(default)s)",
        )
        parsers[name] = each

    for name, seconds in (("bench", "3, or 1 for a recording"), ("tune", "1")):
        parsers[name].add_argument(
            "shapes",
            nargs="*",
            metavar="SHAPE",
            help=f"{workloads.SYNTAX}; or the folder of a recording; or one of: "
            f"{', '.join(workloads.models())}",
        )
        parsers[name].add_argument(
            "--seconds",
            type=_seconds,
            help=f"of timing for each contender on each shape (default: {seconds})",
        )
        parsers[name].add_argument(
            "--rounding",
            type=str.lower,
            choices=ROUNDINGS,
            default="rtne",
            help="from fp32 to bf16, on gfx942 (default: %(default)s)",
        )
    add = parsers["bench"].add_argument
    add("--tensors", type=_path, metavar="FILE", help="captured q, k and v, in .pt or .safetensors")
    add("--layout", type=str.lower, choices=LAYOUTS, default="bshd", help="of the captured tensors")
    add("--plot", type=_path, metavar="FILE", help="draw speed and error; .png, .svg or .pdf")
    add(
        "--max-error",
        type=_share,
        metavar="ERROR",
        help="as 0.05 or 5%%: print the fastest settings that keep each recorded layer within it",
    )
    parsers["tune"].add_argument(
        "--output", type=_path, metavar="FILE", help="default: the tuning file that calls read"
    )
    add = parsers["report"].add_argument
    add("shapes", nargs="*", metavar="SHAPE", help="as for bench, in place of the usual ones")
    add("--seconds", type=_seconds, help="of timing for each contender on each shape (default: 1)")
    add("--minutes", type=_minutes, default=19, help="for all of it (default: %(default)s)")
    add("--output", type=_path, metavar="FILE", help="a new one (default: wavepair-report.md)")
    return parser


def _path(text: str) -> Path:
    """A shell leaves the ~ in `--output=~/file` as it is."""
    return Path(os.path.expanduser(text))


def _share(text: str) -> float:
    number = text.strip().removesuffix("%")
    with suppress(ValueError):
        if 0 < (value := float(number) / (100 if "%" in text else 1)) < 1:
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not an error between 0 and 1, as in 0.05 or 5%")


def _minutes(text: str) -> float:
    return _seconds(text, "minutes")


def _seconds(text: str, unit: str = "seconds") -> float:
    try:
        if 0 < float(text) <= _MOST_SECONDS:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a number of {unit} above 0, up to {_MOST_SECONDS}"
    )
