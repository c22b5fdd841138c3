"""What a step of `select` is: it narrows which documents are kept, and gives facts that add up."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from mmbpe.cache.select.passes import Bools, DocumentStretch, Facts, Kept, Parts, Passes
from mmbpe.runtime.budget import RunOptions
from mmbpe.runtime.integrity import Json


class SelectionStep(ABC):
    """Making one is quick, since the view may exist. It is pickled for the workers."""

    title: str  # as the user would write it, for the summary and for errors
    label: str  # of its progress
    identity: object  # as JSON, all that decides which documents it keeps
    memory = 0  # what a worker holds for it, beyond the arrays of a stretch
    driver_memory = 0  # what `prepare` leaves in the driver

    def prepare(self, running: RunOptions, folder: Path) -> None:  # noqa: B027
        """Long work, before the workers start. Files in `folder` outlive a kill."""

    @abstractmethod
    def seconds(self, documents: int, tokens: int) -> float:
        """Roughly how long one core takes. It decides how many workers are worth starting."""

    @abstractmethod
    def apply(self, passes: Passes, name: str, before: Kept) -> tuple[Kept, Json]:
        """What is left, and what to add to its entry in the summary: `notes` are printed.

        The names of its passes begin with `name`.
        """


class StretchStep(SelectionStep):
    """One that judges each document by itself."""

    @abstractmethod
    def keeps(self, stretch: DocumentStretch, facts: Facts) -> Bools:
        """For each document. It may add to `facts`, under keys but `documents` and `tokens`.

        What it says of one that is no longer kept is ignored. A stretch has few documents, but
        they may have any number of tokens.
        """

    def report(self, facts: Facts) -> Json:
        return {}

    def apply(self, passes: Passes, name: str, before: Kept) -> tuple[Kept, Json]:
        facts = passes.run(name, self.label, partial(self._narrow, before))
        return Kept(name, facts.pop("documents"), facts.pop("tokens")), self.report(facts)

    def _narrow(self, before: Kept, parts: Parts, name: str, part: int) -> Facts:
        facts: Facts = Counter()

        def masks() -> Iterator[tuple[DocumentStretch, Bools]]:
            for stretch in parts.stretches(part, before):
                kept = stretch.kept
                yield stretch, kept & self.keeps(stretch, facts) if kept.any() else kept

        facts.update(parts.write_kept(name, part, masks()))
        return facts
