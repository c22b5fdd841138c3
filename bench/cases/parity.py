"""Parity-aware BPE on prose, with a store for each language."""

import shutil
from pathlib import Path

import numpy as np

import mmbpe
from bench.cases.case import VOCAB_SIZE, time_ratio, within_budget
from bench.cases.checks import hash_merges, merges_in
from bench.contest import Contender, compete
from bench.environments import ORACLE, OURS
from bench.lab import Lab
from bench.measure import Failure
from bench.results import Outcome, Row
from mmbpe.store.contents import Contents
from mmbpe.tokenizer.tokenizer import model_of
from mmbpe.training.bpe.word_files import Speller
from mmbpe.training.start import base_for_extension

_MEBIBYTES = 512
_MERGES = VOCAB_SIZE - 257


def prepare(lab: Lab, _prose: Path) -> None:
    lab.data.languages()


def against_peer(lab: Lab, _prose: Path) -> Outcome:
    corpora, kept = lab.data.languages(), lab.scratch / "ours"

    def keep(row: Row, folder: Path) -> None:
        row.output = hash_merges(merges_in(folder / "tokenizer"))
        row.note = f"{len(corpora)} languages, labelled by rule from the files' paths"
        shutil.copytree(folder, kept)

    def compare(row: Row, folder: Path) -> None:
        ours, theirs = merges_in(kept / "tokenizer"), merges_in(folder)
        row.output = hash_merges(theirs)
        row.note = "the same merges"
        if ours != theirs:
            same = next(n for n, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
            if not _is_tie(kept, same, (ours[same], theirs[same])):
                raise Failure(f"merge {same + 1} is {ours[same]}, not {theirs[same]}, with no tie")
            tokens = [{merge.replace(" ", "") for merge in merges} for merges in (ours, theirs)]
            shared = len(tokens[0] & tokens[1]) / len(theirs)
            row.note = f"the same {same:,} merges up to a tie, and {shared:.1%} of the tokens"

    options = {"vocab_size": VOCAB_SIZE, "memory": f"{_MEBIBYTES}M"}
    job = lab.job(OURS, "library.train_for_parity", corpora=corpora, **options)
    peer_job = lab.job(ORACLE, "train.parity", corpora=corpora, merges=_MERGES)
    contenders = [
        Contender(OURS, {"ingest and train": job}, check=keep),
        Contender(ORACLE, {"train": peer_job}, is_peer=True, once=True, check=compare),
    ]
    ours, peer = rows = compete(lab, contenders, corpora)
    return Outcome(rows, [time_ratio(ours, peer, 0.25), within_budget(ours, _MEBIBYTES)])


def _is_tie(folder: Path, merges: int, rivals: tuple[str, str]) -> bool:
    """Whether, after so many merges, both pairs stand equally often in some language."""
    model = model_of(mmbpe.Tokenizer.load(folder / "tokenizer"))
    spell = Speller(base_for_extension(model, model.rules, merges))
    pairs = [[model.ids.get(name, -2) for name in rival.split(" ")] for rival in rivals]
    for store in folder.glob("*.store"):
        counts = [0, 0]
        for symbols, weights in map(spell, Contents.of(store).pages()):
            words = np.cumsum(symbols < 0)[:-1]
            for number, (left, right) in enumerate(pairs):
                found = (symbols[:-1] == left) & (symbols[1:] == right)
                counts[number] += int(weights[words[found]].sum())
        if counts[0] == counts[1] > 0:
            return True
    return False
