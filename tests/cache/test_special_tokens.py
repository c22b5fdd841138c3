"""Start and end tokens, and the special tokens that stand in the text."""

import gzip
import json
import random
import shutil
import warnings
from collections import Counter
from itertools import count, product
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from cache.caches import EOT, flat, ids_of, segments_in, write_jsonl
from support import run_cli

import mmbpe
from mmbpe.cache.build import encoding_work, special_counts
from mmbpe.cache.export import chunks
from mmbpe.cache.export.token_files import export_cache
from mmbpe.cache.info import describe_cache
from mmbpe.corpus.batch import batch_of
from mmbpe.corpus.formats.json import JsonLines
from mmbpe.corpus.piece import Piece

FORMATTED = [f"<s>Line {n}.{EOT}" for n in range(11)]


def starting_with(oracle, start):
    copy = tokenizers.Tokenizer.from_str(oracle.to_str())
    named = [(token, oracle.token_to_id(token)) for token in start.split()]
    copy.post_processor = tokenizers.processors.TemplateProcessing(f"{start} $A", None, named)
    copy.encode_special_tokens = False
    return copy


def framed_once(ids, bos, eos):
    ids = ids if bos is None or ids[:1] == [bos] else [bos, *ids]
    return ids if eos is None or ids[-1:] == [eos] else [*ids, eos]


def test_the_start_token_follows_the_post_processor(encode, oracle):
    llama, end = starting_with(oracle, "<s>"), oracle.token_to_id(EOT)
    default = encode(texts=["a b"], tokenizer=llama)
    assert ids_of(default) == [[*llama.encode("a b").ids, end]]
    assert default.path == encode(texts=["a b"], add_bos=True).path
    assert encode(texts=["a b"], tokenizer=llama, add_bos=False).path == encode(texts=["a b"]).path
    with pytest.raises(mmbpe.Error, match="--no-add-bos"):
        encode(texts=["a b"], tokenizer=starting_with(oracle, f"{EOT} <s>"))


@pytest.mark.parametrize("start", ["<s>", EOT])
@pytest.mark.parametrize("add_eos", [True, False])
def test_no_token_is_doubled_in_a_cache_or_an_export(
    encode, oracle, tmp_path, monkeypatch, start, add_eos
):
    monkeypatch.setattr(chunks, "CHUNK", 3)
    theirs = starting_with(oracle, start)
    bos, eos = map(oracle.token_to_id, (start, EOT))
    texts = ["".join(each) for each in product(["", start], ["", "a", "a b c d"], ["", EOT])]
    texts.remove(start + EOT)
    own = [each.ids for each in theirs.encode_batch(texts, add_special_tokens=False)]
    cache = encode(texts=texts, tokenizer=theirs, allow_special=True, add_eos=add_eos)
    expected = [framed_once(ids, bos, eos if add_eos else None) for ids in own]
    assert ids_of(cache) == expected
    (nano,), (llmc,) = (export_cache(cache, to, tmp_path / to) for to in ("nanogpt", "llmc"))
    behind = flat([*(id_ for id_ in ids if id_ != eos), eos] for ids in expected)
    in_front = flat([bos, *(id_ for id_ in ids if id_ != bos)] for ids in expected)
    assert np.fromfile(nano, "<u2").tolist() == behind.tolist()
    assert np.fromfile(llmc, "<u2", offset=1024).tolist() == in_front.tolist()
    assert np.fromfile(llmc, "<i4", 3)[2] == len(in_front)


@pytest.mark.parametrize("start", ["<s>", EOT])
def test_documents_may_be_cut_anywhere(encode, oracle, tmp_path, monkeypatch, start):
    """Parts with no id, as a normalizer may leave them, in one piece and in several."""
    rng, theirs = random.Random(3), starting_with(oracle, start)
    documents = [rng.choices(["", "", "a", start, EOT], k=rng.randint(1, 4)) for _ in range(300)]
    parts = [
        batch_of([part.encode()], continued=at > 0, unfinished=at < len(each) - 1)
        for each in documents
        for at, part in enumerate(each)
    ]
    cuts = [0, *sorted(rng.sample(range(1, len(parts)), 199)), len(parts)]
    for number in range(200):
        write_jsonl(tmp_path / f"in/{number:03}.jsonl", [str(number)])

    def split(path):
        """The position of a file among the parts, as if it were a piece of a longer one."""
        first, stop = (cuts[int(Path(path).stem) + end] for end in (0, 1))
        return parts[first:stop]

    def pieces_of(source, recipe, _cutter):
        own = split(source.name)
        recipe = recipe.at(continued=own[0].continued, unfinished=own[-1].unfinished)
        return iter([Piece(source, 0, source.size, recipe)])

    monkeypatch.setattr("mmbpe.corpus.corpus.pieces_of", pieces_of)
    monkeypatch.setattr(JsonLines, "read", lambda _, context: iter(split(context.name)))
    monkeypatch.setattr("mmbpe.corpus.piece.safely_cut", lambda batches, *_, **__: batches)
    cache = encode(tmp_path / "in", tokenizer=theirs, allow_special=True)
    bos, eos = map(oracle.token_to_id, (start, EOT))
    own = [[oracle.token_to_id(part) for part in each if part] for each in documents]
    expected = [framed_once(ids, bos, eos) for ids in own]
    assert (ids_of(cache), cache.tokens[:].tolist()) == (expected, flat(expected).tolist())
    special = [[part for part in each if len(part) > 1] for each in documents]
    facts = describe_cache(cache.path)
    assert facts["special_tokens"] == Counter(token for each in special for token in each)
    assert facts["documents_with_special"] == sum(map(bool, special))


def test_special_tokens_are_named_also_to_whoever_finds_the_cache(encode, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [*FORMATTED, *["<s <|endoftext"] * 11])
    for _ in range(2):
        with pytest.warns(mmbpe.DataWarning, match=r"11 of 22 documents: <s> \(11\), <\|endo"):
            cache = encode(data)
    with warnings.catch_warnings(action="error"):
        assert encode(data, allow_special=False).path == cache.path
    with pytest.warns(mmbpe.DataWarning, match="10 of 10 documents"):
        encode(texts=FORMATTED[:10])


def test_formatted_text_stops_until_an_option_settles_it(tokenizer_file, root, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", FORMATTED)
    command = ("encode", data, "-t", tokenizer_file, "--cache-dir", root)
    assert "11 of 11 documents" in run_cli(*command, status=1).stderr
    assert not list(root.glob("*-*"))
    assert "Encoded 0 B" in run_cli(*command, "--no-allow-special").stderr
    with pytest.raises(mmbpe.Error, match=r"--allow-special.*--no-allow-special"):
        mmbpe.encode(data, tokenizer_file, cache_dir=root)


def test_a_long_job_stops_early(encode, tmp_path, small_tasks, monkeypatch):
    monkeypatch.setattr(special_counts, "EARLY_JOB_TOKENS", 1000)
    with pytest.raises(mmbpe.Error, match="read so far:"):
        encode(texts=(f"{n} {EOT}" for n in count()))
    monkeypatch.setattr(encoding_work, "EARLY_PIECE_TOKENS", 1000)
    lines = "".join(json.dumps({"text": text}) + "\n" for text in FORMATTED * 100)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    with pytest.raises(mmbpe.Error, match=r"read so far from .*a\.jsonl\.gz"):
        encode(tmp_path / "a.jsonl.gz")


def test_in_chats_only_what_the_messages_say_is_counted(encode):
    options = {"chat": True, "chat_template": "chatml"}
    with warnings.catch_warnings(action="ignore"):  # the tokenizer has no <|im_start|>
        chats = [{"prompt": "Hi", "completion": "Yes", "text": EOT}] * 11
        assert describe_cache(encode(texts=chats, **options).path)["special_tokens"] == {}
        with pytest.raises(mmbpe.Error, match=r"11 of 11 documents: <\|endoftext\|> \(11\)\."):
            encode(texts=[{"prompt": "Hi", "completion": f"Yes{EOT}"}] * 11, **options)


def test_caches_of_0_2_are_checked(tmp_path):
    """It encoded ending.jsonl with and without --allow-special, and inside.jsonl with it."""
    folder = Path(shutil.copytree(Path(__file__).parents[1] / "released/2/special", tmp_path / "2"))
    root, tokenizer = folder / "caches", mmbpe.Tokenizer.load(folder / "tokenizer.json")
    old, segments = set(root.glob("*-*")), segments_in(root)

    def encode(*names, root=root, **options):
        inputs = [folder / f"{name}.jsonl" for name in names]
        return mmbpe.encode(inputs, tokenizer, cache_dir=root, workers=1, **options)

    for _ in range(2):
        with pytest.raises(mmbpe.Error, match="12 of 12 documents"):
            encode("ending")
        assert encode("ending", allow_special=False).path in old
        assert encode("inside", allow_special=True).path in old
    assert segments_in(root) == segments
    for names in (["ending", "inside"], ["ending"], ["ending"]):
        cache = encode(*names, allow_special=True)
        assert cache.path not in old
        assert cache[0].tolist() == tokenizer.encode(f"Line 0.{EOT}", allow_special=True)
    assert cache.path.name == encode("ending", root=tmp_path, allow_special=True).path.name


def test_a_tokenizer_warns_once_of_text_that_it_cannot_encode():
    model = tokenizers.models.BPE({"<unk>": 0, "a": 1}, [], unk_token="<unk>")
    tokenizer = mmbpe.Tokenizer.load(tokenizers.Tokenizer(model))
    with pytest.warns(mmbpe.DataWarning, match="2 bytes encoded as <unk>") as caught:
        for size in range(2, 9):
            tokenizer.encode("a" + "z" * size)
    assert len(caught) == 1
