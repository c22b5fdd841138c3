"""A hash of all that decides a tokenizer's ids, and of nothing else."""

from dataclasses import replace

from mmbpe.pretokenize.normalizer_table import TABLE_VERSION
from mmbpe.pretokenize.rules import SplitRules
from mmbpe.pretokenize.unicode import UNICODE_VERSION
from mmbpe.runtime.integrity import Hasher, Json, checksum, json_checksum
from mmbpe.tokenizer.model import Model, short_slices
from mmbpe.tokenizer.segmenters import Bpe, Segmenter


def fingerprint_of(model: Model) -> str:
    names = Hasher()
    lengths = model.name_lengths
    for part in short_slices(lengths):
        names.update("".join(filter(None, model.names[part])).encode())
    can_be_unknown = model.unknown is not None and -1 in model.byte_ids
    return json_checksum(
        {
            "unit": model.unit,
            "tables": [UNICODE_VERSION, TABLE_VERSION],
            "rules": _canonical(model.rules).to_json(),
            "names": names.hexdigest(),
            "name_lengths": checksum(lengths.astype("<u4").tobytes()),
            "byte_ids": model.byte_ids,
            "unknown": [model.unknown_id, model.fuse_unknown] if can_be_unknown else None,
            **_segmenter_fields(model.segmenter),
        }
    )


def _segmenter_fields(segmenter: Segmenter) -> Json:
    if isinstance(segmenter, Bpe):
        merges = checksum(segmenter.merges.astype("<i4").tobytes())
        return {"merges": merges, "ignore_merges": segmenter.ignore_merges}
    scores = checksum(segmenter.scores.astype("<f8").tobytes())
    return {"scores": scores, "single_precision": segmenter.single_precision}


def _canonical(rules: SplitRules) -> SplitRules:
    """`rules` less the differences that change no id."""
    tokens = sorted(rules.added_tokens, key=lambda token: token.content)
    if not rules.normalizers and all(token.normalized for token in tokens):
        tokens = [replace(token, normalized=False) for token in tokens]
    return rules.with_tokens(tokens)
