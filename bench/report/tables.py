"""The results as Markdown."""

from collections.abc import Iterable, Sequence
from statistics import median

from bench.results import Outcome, Row, Target, fastest_peer, our_row
from mmbpe.runtime.integrity import Json
from mmbpe.runtime.sizes import MIB

HEADLINE_CASES = (
    "train-prose",
    "train-large",
    "train-code",
    "tail",
    "encode-prose",
    "encode-code",
    "encode-parquet",
    "encode-gzip",
)


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 0.1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    amount = seconds * scale
    return f"{amount:,.{0 if amount >= 100 else 1 if amount >= 10 else 2}f} {unit}"


def memory(size: int) -> str:
    return f"{size / MIB:,.0f} MiB"


def target_cells(target: Target) -> list[str]:
    # As many digits as it takes for a near miss not to look like its limit.
    shown = (f"{target.ratio:.{digits}g}" for digits in range(3, 18))
    ratio = next(text for text in shown if target.is_met or float(text) != target.limit)
    limit = f"{'≥' if target.at_least else '≤'} {target.limit:g}"
    return [target.name, ratio, limit, "met" if target.is_met else "**missed**"]


def headline_cases(outcomes: dict[str, Outcome]) -> list[tuple[Outcome, Row, Row]]:
    """Each with our row and that of the fastest peer."""
    return [
        (outcome, our_row(outcome.rows), peer)
        for outcome in (outcomes[name] for name in HEADLINE_CASES if name in outcomes)
        if (peer := fastest_peer(outcome.rows))
    ]


def headline(outcomes: dict[str, Outcome]) -> str:
    lines = []
    for outcome, ours, peer in headline_cases(outcomes):
        size = next(iter(outcome.setting["inputs"].values()))["bytes"]
        ratio = ours.seconds / peer.seconds
        lines.append(
            [
                f"{outcome.title} ({size / 1e6:,.0f} MB)",
                _costs(ours),
                f"{peer.name}{', in an earlier run' * peer.reused}: {_costs(peer)}",
                f"{ratio:.2f}" + (" (we are slower)" if ratio > 1 else ""),
            ]
        )
    return _table(["Job", "mmbpe", "Fastest peer", "Time ÷ peer's"], lines)


def _costs(row: Row) -> str:
    cpu = f" ({_cpu_time(row)} of CPU)" if row.cpu_times else ""
    return f"{duration(row.seconds)}{cpu}, {memory(row.peak_bytes)}"


def _cpu_time(row: Row) -> str:
    if not row.cpu_times:
        return ""
    times_itself = row.times[0] != sum(row.steps[0].values())
    return duration(row.cpu_seconds) + " in the whole process" * times_itself


def full_report(outcomes: dict[str, Outcome]) -> str:
    targets = []
    for outcome in outcomes.values():
        if outcome.error:
            targets.append([outcome.title, "", "", "", "**failed**"])
        targets += [[outcome.title, *target_cells(target)] for target in outcome.targets]
    parts = ["## Targets", _table(["Case", "Measure", "Measured", "Target", "Result"], targets)]
    parts.append("## Beside the peers")
    for name, outcome in outcomes.items():
        if outcome.error or any(row.is_peer for row in outcome.rows):
            parts += [f"### {outcome.title}", *_case(name, outcome)]
    settings = {name: outcome.setting for name, outcome in outcomes.items() if outcome.setting}
    return "\n\n".join([*parts, "## Machine, versions and inputs", *_settings(settings)])


def _case(name: str, outcome: Outcome) -> list[str]:
    command = f"`bench/run {name}`"
    if outcome.error:
        return [f"{command} failed: `{outcome.error.replace('`', '')}`"]
    headings = ["", "Time", "Range", "CPU time", "Runs", "Peak memory", "Output"]
    parts = [command, _table(headings, map(_row_cells, outcome.rows))]
    parts += _losses(outcome.rows)
    if outcome.profile:
        total = sum(phase["seconds"] for phase in outcome.profile["phases"])
        shares = ", ".join(
            f"{phase['name']} {phase['seconds'] / total:.0%}" for phase in outcome.profile["phases"]
        )
        parts.append(f"The time of `train` goes to: {shares}.")
    return parts


def _row_cells(row: Row) -> list[str]:
    if row.error:
        return [row.name, "failed", "", "", "", "", row.error]
    time = duration(row.seconds)
    if len(row.steps[0]) > 1:
        steps = (f"{s} {duration(median(run[s] for run in row.steps))}" for s in row.steps[0])
        time += f" ({', '.join(steps)})"
    spread = f"{duration(min(row.times))} to {duration(max(row.times))}" if row.times[1:] else ""
    runs = f"{len(row.times)}{', earlier' * row.reused}"
    return [row.name, time, spread, _cpu_time(row), runs, memory(row.peak_bytes), row.note]


def _losses(rows: list[Row]) -> list[str]:
    peers = [row for row in rows if row.is_peer and not row.error]
    if not peers:
        return []
    ours = our_row(rows)
    winners = {
        "is slower than": [row.name for row in peers if row.seconds < ours.seconds],
        "takes more memory than": [row.name for row in peers if row.peak_bytes < ours.peak_bytes],
    }
    losses = [f"{how} {', '.join(names)}" for how, names in winners.items() if names]
    return [f"Here mmbpe {', and '.join(losses)}."] if losses else []


def _settings(settings: dict[str, Json]) -> list[str]:
    cases_by_place: dict[str, list[str]] = {}
    for name, setting in settings.items():
        machine = setting["hardware"]
        place = (
            f"commit {setting['commit']} on {setting['date']}; {machine['processor']}, "
            f"{machine['cores']} cores, {machine['memory_bytes'] / 2**30:.0f} GiB, "
            f"{machine['system']}"
        )
        cases_by_place.setdefault(place, []).append(name)
    places = [
        f"- {'Every case' if len(cases_by_place) == 1 else ', '.join(names)}: {place}."
        for place, names in cases_by_place.items()
    ]
    versions = dict.fromkeys(
        f"{tool.split()[0]} {version}"
        for setting in settings.values()
        for tool, version in setting["versions"].items()
    )
    inputs = dict.fromkeys(
        (name, f"{file['bytes']:,}", f"`{file['sha256'][:16]}`")
        for setting in settings.values()
        for name, file in setting["inputs"].items()
    )
    return [
        "\n".join([*places, f"- Versions: {', '.join(versions)}."]),
        _table(["Input", "Bytes", "SHA-256 begins"], inputs),
    ]


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
        for cells in (headings, ["---"] * len(headings), *rows)
    )
