"""What encoding finds in a piece that matters beyond it. The journal keeps it with the piece."""

from dataclasses import dataclass, field

from mmbpe.cache.build.doubling import Edge
from mmbpe.cache.build.special_counts import SpecialCounts
from mmbpe.runtime.integrity import Json


@dataclass
class Findings:
    special: SpecialCounts = field(default_factory=SpecialCounts)
    edges: list[Edge] = field(default_factory=list)
    is_revised: bool = False  # whether releases before 0.3.0 gave it other ids or another mask

    def add(self, later: "Findings", tokens_before: int, documents_before: int) -> None:
        self.special.add(later.special, documents_before)
        self.edges += [edge.after(tokens_before, documents_before) for edge in later.edges]
        self.is_revised |= later.is_revised

    def to_json(self) -> Json:
        """Empty for most pieces."""
        fields = {
            "special": self.special.documents and vars(self.special),
            "edges": list(map(list, self.edges)),
            "revised": self.is_revised,
        }
        return {name: value for name, value in fields.items() if value}

    @classmethod
    def from_json(cls, fields: Json) -> "Findings":
        edges = [Edge(*edge) for edge in fields.get("edges", ())]
        return cls(SpecialCounts(**fields.get("special", {})), edges, "revised" in fields)
