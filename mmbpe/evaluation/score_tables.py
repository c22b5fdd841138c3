"""The tables of `mmbpe eval`, for the terminal and the page alike."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mmbpe.errors import printable
from mmbpe.evaluation.display import columns_taken
from mmbpe.evaluation.scores import ALL_INPUTS, Evaluation, Score

_LONGEST_PLAIN_NAME = 24


class ScoreTable(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[str]]
    text_columns: int  # the others hold numbers

    def lines(self) -> Iterator[str]:
        rows = [self.headings, *self.rows]
        table = [[printable(cell).replace("\n", r"\n") for cell in row] for row in rows]
        widths = [max(map(columns_taken, column)) for column in zip(*table, strict=True)]
        for row in table:
            cells = []
            for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
                gap = " " * (width - columns_taken(cell))
                cells.append(cell + gap if index < self.text_columns else gap + cell)
            yield "  ".join(cells)


class ShortNames:
    """Long paths without the folders that they all begin with."""

    def __init__(self, names: Sequence[str]) -> None:
        common = os.path.commonprefix([name.rstrip("/\\") for name in names])  # noqa: RUF071
        is_worth_it = len(names) > 1 and max(map(len, names)) > _LONGEST_PLAIN_NAME
        self.folder = common[: max(common.rfind("/"), common.rfind(os.sep)) + 1] * is_worth_it

    def __call__(self, name: str) -> str:
        return name if name == ALL_INPUTS else name.removeprefix(self.folder)


class ScoreTables:
    def __init__(self, evaluation: Evaluation) -> None:
        self._evaluation = evaluation
        self.input_name = ShortNames([scores[0].input for scores in evaluation.by_input])
        self.tokenizer_name = ShortNames([score.candidate.name for score in evaluation.totals])

    def folders(self) -> list[str]:
        """What the names leave out."""
        kinds = {"inputs": self.input_name.folder, "tokenizers": self.tokenizer_name.folder}
        return [f"The {kind} are in {folder}" for kind, folder in kinds.items() if folder]

    def grid(self) -> ScoreTable | None:
        """None where there is nothing to compare with."""
        evaluation = self._evaluation
        if len(evaluation.totals) == 1:
            return None
        names = [self.tokenizer_name(score.candidate.name) for score in evaluation.totals]
        rows = [
            [
                self.input_name(scores[0].input),
                *(_number(score.figures["percent_of_baseline"], ".1f", "%") for score in scores),
            ]
            for scores in evaluation.groups()
        ]
        title = f"Tokens as a percentage of those of {self.tokenizer_name(evaluation.baseline)}"
        return ScoreTable(title, ["input", *names], rows, 1)

    def summary(self) -> ScoreTable:
        headings = ["tokenizer", "vocabulary", "unreachable", "byte coverage", "Rényi efficiency"]
        headings += ["Gini of tokens/byte", "Gini of tokens"]
        rows = [
            [
                self.tokenizer_name(score.candidate.name),
                f"{score.figures['vocab_size']:,}",
                f"{summary['unreachable_tokens']:,}",
                f"{score.figures['byte_coverage']}/256",
                _number(score.figures["renyi_efficiency"]),
                _number(summary["gini"]),
                _number(summary["gini_of_tokens"]),
            ]
            for score, summary in zip(
                self._evaluation.totals, self._evaluation.summaries(), strict=True
            )
        ]
        return ScoreTable("Each tokenizer", headings, rows, 1)

    def details(self) -> ScoreTable:
        headings = ["input", "tokenizer", "tokens", "bytes/token", "characters/token"]
        headings += ["tokens/word", "vocabulary used", "round trip"]
        rows = [self._details(score) for scores in self._evaluation.groups() for score in scores]
        return ScoreTable("Each input", headings, rows, 2)

    def _details(self, score: Score) -> list[str]:
        figures = score.figures
        ratios = ("bytes_per_token", "characters_per_token", "tokens_per_word")
        changed = f"no: {figures['changed_documents']:,} of {figures['documents']:,}"
        return [
            self.input_name(score.input),
            self.tokenizer_name(score.candidate.name),
            f"{figures['tokens']:,}",
            *(_number(figures[name]) for name in ratios),
            f"{figures['vocab_used']:.1%}",
            "yes" if figures["round_trip"] else changed,
        ]


def _number(value: float | None, form: str = ".3f", suffix: str = "") -> str:
    return "-" if value is None else f"{value:{form}}{suffix}"
