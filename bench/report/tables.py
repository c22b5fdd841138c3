"""The results as Markdown."""

from collections.abc import Iterable, Sequence

from bench.environments import OURS
from bench.results import Outcome, Row, Target, fastest_peer, our_row
from mmbpe.runtime.sizes import MIB

_HEADLINE_PREFIXES = ("encode-", "train-")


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
    limit = f"≤ {target.limit:g}"
    return [target.name, ratio, limit, "met" if target.is_met else "**missed**"]


def headline_cases(outcomes: dict[str, Outcome]) -> list[Outcome]:
    return [
        outcome
        for name, outcome in outcomes.items()
        if name.startswith(_HEADLINE_PREFIXES) and not outcome.error
    ]


def headline(outcomes: dict[str, Outcome]) -> str:
    """For the README: the main jobs, and what people run today."""
    lines = [_comparison(outcome) for outcome in headline_cases(outcomes)]
    if today := outcomes.get("pipelines"):
        lines += [_comparison(today, row) for row in today.rows if row.is_peer and not row.error]
    return _table(["Job", OURS, "Peer", "Time ÷ peer's"], lines)


def full_report(outcomes: dict[str, Outcome]) -> str:
    main = headline_cases(outcomes)
    lines = [[*_comparison(outcome), _verdict(outcome.targets[0])] for outcome in main]
    parts = [_table(["Job", OURS, "Fastest peer", "Time ÷ peer's", "Target"], lines)]
    others = [outcome for outcome in outcomes.values() if outcome not in main]
    targets = [
        [outcome.title * (not place), *target_cells(target)[:2], _verdict(target)]
        for outcome in others
        for place, target in enumerate(outcome.targets)
    ]
    for outcome in outcomes.values():
        failed = [OURS] if outcome.error else [row.name for row in outcome.rows if row.error]
        targets += [[outcome.title, f"**{name} failed**", "", ""] for name in failed]
    runs = [
        [outcome.title * (not place), row.name, _costs(row)]
        for outcome in others
        for place, row in enumerate(outcome.rows)
    ]
    if targets:
        parts += [
            "### Other jobs",
            _table(["Job", "Measure", "Ratio", "Target"], targets),
            "<details><summary>The time and memory behind these ratios</summary>",
            _table(["Job", "Run", "Time and memory"], runs),
            "</details>",
        ]
    return "\n\n".join(parts)


def losses(outcomes: dict[str, Outcome]) -> str:
    """Each job on which some peer is faster, or needs less memory."""
    lines = []
    for outcome in outcomes.values():
        if peers := [row for row in outcome.rows if row.is_peer and not row.error]:
            ours = our_row(outcome.rows)
            fastest = min(ours, *peers, key=lambda row: row.seconds)
            least = min(ours, *peers, key=lambda row: row.peak_bytes)
            time = f"{fastest.name}: {duration(fastest.seconds)} to our {duration(ours.seconds)}"
            peak = f"{least.name}: {memory(least.peak_bytes)} to our {memory(ours.peak_bytes)}"
            if fastest.is_peer or least.is_peer:
                lines.append([outcome.title, time * fastest.is_peer, peak * least.is_peer])
    return _table(["Job", "Faster", "Less memory"], lines) if lines else "No peer won a job."


def _comparison(outcome: Outcome, peer: Row | None = None) -> list[str]:
    ours, peer = our_row(outcome.rows), peer or fastest_peer(outcome.rows)
    assert peer, "a case fails if no peer finishes"
    ratio = ours.seconds / peer.seconds
    shown = f"{ratio:.2f}" + " (we are slower)" * (ratio > 1)
    return [outcome.title, _costs(ours), f"{peer.name}: {_costs(peer)}", shown]


def _costs(row: Row) -> str:
    if row.error:
        return "failed"
    return ", ".join(filter(None, (duration(row.seconds), memory(row.peak_bytes), row.figures)))


def _verdict(target: Target) -> str:
    return ", ".join(target_cells(target)[2:])


def machine(outcomes: dict[str, Outcome]) -> str:
    settings = {name: outcome.setting for name, outcome in outcomes.items() if outcome.setting}
    cases_by_place: dict[str, list[str]] = {}
    for name, setting in settings.items():
        hardware = setting["hardware"]
        place = (
            f"commit {setting['commit']} on {setting['date']}; {hardware['processor']}, "
            f"{hardware['cores']} cores, {hardware['memory_bytes'] / 2**30:.0f} GiB, "
            f"{hardware['system']}"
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
    return "\n".join([*places, f"- Versions: {', '.join(versions)}."])


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
        for cells in (headings, ["---"] * len(headings), *rows)
    )
