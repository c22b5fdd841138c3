"""`mmbpe encode` against each peer's fastest ways to do the same job."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

from bench.cases.case import against_fastest_peer, against_peer_too, encode, ingest
from bench.cases.checks import SAMPLE_DOCUMENTS, require_equal, same_cache
from bench.contest import PRINTED, Contender, compete
from bench.environments import ORACLE, OURS, peer_version
from bench.lab import Lab, cli
from bench.results import Outcome, Row
from mmbpe.runtime.integrity import Json

PEERS = ("gigatoken", "snaptokens", "tokenizers 1.0")
_WAYS = {
    "gigatoken": "gigatoken",
    "gigatoken, whole file": "gigatoken_file",
    "snaptokens": "snaptokens",
    "tokenizers 1.0": "tokenizers",
}
_LARGE_VOCAB_SIZE = 150_000


def against_peers(lab: Lab, corpus: Path, *, limit: float, is_large: bool = False) -> Outcome:
    """With GPT-2's tokenizer, or with a large one."""
    tokenizer, sample, whole = prepare(lab, corpus, is_large=is_large)

    def check(row: Row, folder: Path) -> None:
        same_cache(lab, sample, SAMPLE_DOCUMENTS)(row, folder)
        job = lab.job(OURS, "library.cache_ids", path=(folder / PRINTED).read_text(), limit=None)
        row.output = lab.ask(job, folder)
        require_equal(row.output, whole, "gigatoken")
        row.note += ", and gigatoken's on all"

    contenders = [Contender(OURS, {"encode": encode(corpus, tokenizer)}, check=check)]
    for name, way in (_WAYS if is_large else _WAYS | {"tiktoken": "tiktoken"}).items():
        job = lab.job(name.partition(",")[0], f"encode.{way}", corpus=corpus, folder=tokenizer)
        contenders.append(Contender(name, {"encode": job}, is_peer=True))
    rows = compete(lab, contenders, [corpus])
    for row in rows[1:]:
        agrees = row.output.get("tokens") == whole["tokens"]
        row.note = "as many tokens" if agrees else "only timed: its count differs"
    return Outcome(rows, [against_fastest_peer(rows, limit), *against_peer_too(rows, "tiktoken")])


def prepare(lab: Lab, corpus: Path, *, is_large: bool = False) -> tuple[Path, Json, Json]:
    """The tokenizer's folder, and the hashes of the ids of the first documents and of all."""
    tokenizer = _large_tokenizer(lab) if is_large else lab.gpt2()
    text = lab.data.file(f"{corpus.name.partition('.')[0]}.txt")
    checker = replace(lab, left_out=frozenset())
    job = checker.job("gigatoken", "encode.gigatoken_ids", corpus=text, folder=tokenizer)
    key = [*map(lab.data.identity, (text, tokenizer / "tokenizer.json")), peer_version("gigatoken")]
    whole = lab.data.remembered(key, lambda: lab.ask(job))
    return tokenizer, lab.expected_ids(text, tokenizer, limit=SAMPLE_DOCUMENTS), whole


def peers_of(*, is_large: bool) -> tuple[str, ...]:
    return (*PEERS, *["tiktoken"] * (not is_large), ORACLE)


def _large_tokenizer(lab: Lab) -> Path:
    """Built as Qwen's are, and trained on prose."""
    folder, draft = lab.data.folder / "qwen2-150000", lab.scratch / "large"
    if not folder.exists():
        lab.run(ingest(lab.data.file("prose.txt"), pattern="qwen2"))
        lab.run(cli("train", "store", "-o", "trained", "--vocab-size", _LARGE_VOCAB_SIZE))
        fields = json.loads((lab.scratch / "trained" / "tokenizer.json").read_bytes())
        draft.mkdir()
        text = json.dumps(fields | {"normalizer": {"type": "NFC"}}, ensure_ascii=False)
        (draft / "tokenizer.json").write_text(text, "utf-8")
        shutil.move(draft, folder)
    return folder
