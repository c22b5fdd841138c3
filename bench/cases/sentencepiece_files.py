"""Encoding with the tokenizers that SentencePiece made, beside SentencePiece on every core."""

import sys
import zipfile
from pathlib import Path

from bench.cases.case import against_fastest_peer, encode
from bench.cases.checks import require_equal
from bench.contest import PRINTED, Contender, compete
from bench.environments import ORACLE, OURS
from bench.lab import Lab
from bench.results import Outcome, Row

PEER = "sentencepiece"


def xlm_r(lab: Lab, corpus: Path) -> Outcome:
    """Its tokenizer.json, as people use it. That numbers the pieces otherwise than its .model."""
    folder = lab.data.root / "xlm-r"
    lab.run(lab.job(ORACLE, "oracle.fetch_xlm_r", folder=folder))
    oracle = {"tokenizer": folder / "tokenizer.json", "limit": None, "pattern": None}
    expected = lab.job(ORACLE, "oracle.ids", corpus=corpus, **oracle)
    model = folder / "sentencepiece.bpe.model"
    # The prose holds `<s>` and `<mask>`, which the oracle turns into their ids.
    return _contest(
        lab, corpus, folder / "tokenizer.json", model, ORACLE, expected, "--allow-special"
    )


def mistral(lab: Lab, corpus: Path) -> Outcome:
    folder, member = lab.data.root / "mistral", "mistral_common/data/tokenizer.model.v1"
    if not (model := folder / member).exists():
        download = ["download", "-q", "--no-deps", "-d", str(folder), "mistral-common==1.13.1"]
        lab.run([sys.executable, "-m", "pip", *download])
        with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
            wheel.extract(member, folder)
    expected = lab.job(PEER, "encode.sentencepiece_ids", corpus=corpus, model=model)
    return _contest(lab, corpus, model, model, PEER, expected)


def _contest(
    lab: Lab,
    corpus: Path,
    tokenizer: Path,
    model: Path,
    oracle: str,
    oracle_job: list[str],
    *options: str,
) -> Outcome:
    key = [lab.data.identity(corpus), lab.data.identity(tokenizer), oracle]
    expected = lab.data.remembered(key, lambda: lab.ask(oracle_job))

    def check(row: Row, folder: Path) -> None:
        cache = (folder / PRINTED).read_text()
        row.output = lab.ask(lab.job(OURS, "library.cache_ids", path=cache, limit=None), folder)
        require_equal(row.output, expected, oracle)
        row.note = f"ids of {oracle}"

    job = lab.job(PEER, "encode.sentencepiece", corpus=corpus, model=model)
    contenders = [
        Contender(OURS, {"encode": encode(corpus, tokenizer, *options)}, check=check),
        Contender(PEER, {"encode": job}, is_peer=True),
    ]
    rows = compete(lab, contenders, [corpus])
    return Outcome(rows, [against_fastest_peer(rows, 0.2)])
