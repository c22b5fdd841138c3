"""The command line. Like `environments`, it runs before anything is installed."""

import argparse
from dataclasses import dataclass
from pathlib import Path

_QUICK_MEGABYTES = 3.0


@dataclass(frozen=True)
class Options:
    cases: list[str]
    data: Path
    scale: float | None
    prepare: bool
    render: bool
    list_cases: bool
    current_python: bool


def parse_options() -> Options:
    parser = argparse.ArgumentParser(prog="bench/run", description="Benchmark this checkout.")
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="names or globs; the other results are kept")
    add(
        "--data",
        type=lambda path: Path(path).resolve(),
        default=Path.home() / ".cache" / "mmbpe-bench",
        metavar="DIR",
        help="for corpora, environments and scratch files (default: %(default)s)",
    )
    add("--scale", type=float, metavar="MB", help="use so much of each corpus; report into DIR")
    add(
        "--quick",
        dest="scale",
        action="store_const",
        const=_QUICK_MEGABYTES,
        help=f"the same as --scale {_QUICK_MEGABYTES:g}",
    )
    for name, purpose in {
        "--prepare": "make the environments, corpora and expected ids, and time nothing",
        "--render": "only rewrite the tables and the chart from the results",
        "--current-python": "measure the mmbpe that this Python imports, and do not install it",
    }.items():
        add(name, action="store_true", help=purpose)
    add("--list", dest="list_cases", action="store_true", help="print the names of the cases")
    options = Options(**vars(parser.parse_args()))
    if options.scale is not None and options.scale <= 0:
        parser.error("--scale must be above 0")
    return options
