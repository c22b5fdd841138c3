"""What a store holds, and how it grows."""

import json
import os
import shutil
import warnings
from collections import Counter

import numpy as np
import pytest
import zstandard
from stores import counts_in, expected_counts, files_in, rare_words, store_of
from support import odd_texts, real_texts, run_cli

import mmbpe
from mmbpe.jobs.journal import Journal
from mmbpe.store import sealing, word_counting

TEXTS = [text[:3000] for text in real_texts(6)]


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"{index}.txt" for index in range(len(TEXTS))]
    for path, text in zip(paths, TEXTS, strict=True):
        path.write_text(text, encoding="utf-8")
    return paths


@pytest.fixture
def ingest(tmp_path):
    def run(inputs=None, name="store", **options):
        return mmbpe.ingest(inputs, tmp_path / name, **{"pattern": "gpt2", **options})

    return run


def test_counts_are_those_of_hugging_face(ingest):
    texts = [*odd_texts(0, 500), *real_texts(5), "中" * 171, "x<|endoftext|>y"]
    store, expected = ingest(texts=texts), expected_counts(texts)
    assert counts_in(store) == expected
    assert (store.documents, store.bytes) == (len(texts), len("".join(texts).encode()))
    assert (store.words, store.distinct_words) == (sum(expected.values()), len(expected))


def test_chunks_depend_on_the_corpus_alone(ingest, tmp_path, monkeypatch):
    paths = [tmp_path / "a.txt", tmp_path / "b.txt"]
    for seed, path in enumerate(paths):
        path.write_bytes(rare_words(200_000, seed) * 2)
    expected = files_in(ingest(paths, "two workers", workers=2).path / "chunks")
    assert len(expected) > 1
    # Tables so small that they spill all the time, and that sealing has to halve its ranges.
    monkeypatch.setattr(word_counting, "table_memory", lambda: 1 << 20)
    monkeypatch.setattr(sealing, "table_memory", lambda: 1 << 18)
    assert files_in(ingest(paths[::-1], "cramped", workers=1).path / "chunks") == expected
    ingest(paths[:1], "grown", workers=1)
    grown = ingest(paths[1:], "grown", workers=1)
    assert sorted(files_in(grown.path / "chunks").values()) == sorted(expected.values())
    words = Counter(b" " + word for path in paths for word in path.read_bytes().split())
    assert {word.encode(): count for word, count in counts_in(grown).items()} == words


def test_a_chunk_opens_with_zstandard_and_numpy(ingest):
    (path,) = (ingest(texts=["ab ab cd"]).path / "chunks").iterdir()
    with zstandard.open(path) as stream:
        lengths, counts, data = (np.lib.format.read_array(stream) for _ in range(3))
    words = map(bytes, np.split(data, np.cumsum(lengths)[:-1]))
    assert dict(zip(words, counts, strict=True)) == {b"ab": 1, b" ab": 1, b" cd": 1}


def test_new_files_are_added_and_known_ones_skipped(ingest, files):
    ingest(files[:3])
    store = ingest(files[1:])
    assert counts_in(store) == expected_counts(TEXTS)
    assert store.documents == len(TEXTS)
    ingest(files)
    before = files_in(store.path)
    assert files_in(ingest(files).path) == before
    assert counts_in(store) == expected_counts(TEXTS)


def test_touched_and_moved_files_are_known(ingest, files, tmp_path, small_tasks):
    ingest(files)
    os.utime(files[0], (1, 1))
    files[1] = files[1].rename(tmp_path / "moved.txt")
    for _ in range(2):
        assert counts_in(ingest(files)) == expected_counts(TEXTS)


def test_a_copy_is_counted_with_a_warning(ingest, files, tmp_path):
    ingest(files[0])
    with pytest.warns(mmbpe.DataWarning, match="copy.txt looks the same as"):
        store = ingest(shutil.copy(files[0], tmp_path / "copy.txt"))
    assert counts_in(store) == expected_counts(TEXTS[:1] * 2)


@pytest.mark.parametrize("change", [lambda text: text + "more", lambda text: text[:-1] + "~"])
def test_a_changed_file_is_refused_before_anything_is_added(ingest, files, small_tasks, change):
    store = ingest(files[1])
    files[1].write_text(change(TEXTS[1]), encoding="utf-8")
    with pytest.raises(mmbpe.Error, match=r"1\.txt has changed"):
        ingest(files)
    assert counts_in(store) == expected_counts(TEXTS[1:2])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"pattern": "cl100k"}, "pattern is gpt2, not cl100k"),
        ({"special": "<eod>"}, "<eod>"),
        ({"lines": True}, "--lines"),
        ({"sample": 0.5}, "--sample"),
    ],
)
def test_other_settings_are_refused(ingest, files, options, reason):
    ingest(files[0])
    with pytest.raises(mmbpe.Error, match=reason):
        ingest(files[1], **options)


def test_a_limited_store_takes_only_the_same_inputs(ingest, files):
    ingest(files, max_docs=2)
    assert counts_in(ingest(files, max_docs=2)) == expected_counts(TEXTS[:2])
    with pytest.raises(mmbpe.Error, match="--max-docs"):
        ingest(files[2:], max_docs=2)


def test_streams_add_up_but_are_not_counted_twice(ingest):
    ingest(texts=TEXTS[:2])
    ingest(texts=TEXTS[2:])
    with pytest.warns(mmbpe.DataWarning, match="already holds"):
        assert counts_in(ingest(texts=TEXTS[:2])) == expected_counts(TEXTS)


def test_a_template_gives_its_rules_and_tokens(ingest):
    template = mmbpe.Trainer(pattern=r"\w+", special_tokens=["<s>"]).tokenizer()
    store = ingest(
        texts=["ab, cd<s>ab<think>"], pattern=None, template=template, added_token="<think>"
    )
    assert counts_in(store) == {"ab": 2, ", ": 1, "cd": 1}
    tokenizer = mmbpe.train(store, vocab_size=258)
    assert tokenizer.encode("<think>") == [1]
    assert tokenizer.encode("<s>", allow_special=True) == [0] != tokenizer.encode("<s>")


def test_json_export_reads_back(ingest, tmp_path):
    store = ingest(texts=odd_texts(1, 300))
    run_cli("export", store.path, "--format", "json", "-o", tmp_path / "counts.json")
    assert json.loads((tmp_path / "counts.json").read_bytes()) == counts_in(store)
    assert counts_in(ingest(tmp_path / "counts.json", "again", format="counts")) == counts_in(store)


def test_sentencepiece_trains_from_the_tsv_export(ingest, tmp_path):
    import sentencepiece

    store, path = ingest(texts=real_texts(10)), tmp_path / "counts.tsv"
    export = ["export", store.path, "--format", "tsv", "-o", path]
    assert "--inexact" in run_cli(*export, status=1).stderr and not path.exists()
    assert "Left out" in run_cli(*export, "--inexact").stderr
    held = {word: n for word, n in counts_in(store).items() if not {*word} & {*"\t\n\r\0"}}
    assert counts_in(ingest(path, "again", format="counts")) == held
    sentencepiece.SentencePieceTrainer.train(
        input=path,
        input_format="tsv",
        model_type="unigram",
        model_prefix=tmp_path / "unigram",
        vocab_size=500,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(str(tmp_path / "unigram.model"))
    assert model.get_piece_size() == 500
    assert model.encode("return the", out_type=str) == ["▁return", "▁the"]


def test_counts_beyond_64_bits_are_refused(tmp_path):
    with pytest.raises(mmbpe.Error, match="64 bits"):
        store_of({"a": 2**62, "b": 2**62, "c": 2**62}, tmp_path / "store")


def test_a_word_past_the_limit_is_refused(ingest, tmp_path):
    (tmp_path / "dna.txt").write_bytes(b"ACGT" * ((4 << 20) + 1))
    with pytest.raises(mmbpe.Error, match=r"dna\.txt.*16(\.0)? MiB"):
        ingest(tmp_path / "dna.txt")


def test_a_file_is_known_through_a_link(ingest, files, tmp_path):
    (tmp_path / "link.txt").symlink_to(files[0])
    ingest(files[0])
    assert ingest(tmp_path / "link.txt").documents == 1


def test_a_stream_that_goes_on_from_a_finished_one_is_refused(ingest, small_tasks):
    texts = [f"text number {number} " * 5000 for number in range(20)]
    store = ingest(texts=texts[:12])
    with pytest.raises(mmbpe.Error, match="and then differs"):
        ingest(texts=texts)
    assert mmbpe.Store.open(store).documents == 12


@pytest.mark.filterwarnings("ignore::mmbpe.DataWarning")
def test_a_limit_that_spans_a_stream_and_files_can_be_run_again(files, tmp_path):
    for _ in range(2):
        run_cli("ingest", "-", *files, "-o", tmp_path / "s", "--max-bytes", 4000, input="piped")
        assert mmbpe.Store.open(tmp_path / "s").bytes == 4000


def test_special_tokens_are_cut_out_of_imported_words(tmp_path):
    counts = {"<|endoftext|>": 9, "a b<|endoftext|>c": 2, "c": 1, "d": 0}
    assert counts_in(store_of(counts, tmp_path / "store")) == {"a b": 2, "c": 3}


def test_a_template_gives_its_unit_and_roles(ingest):
    options = {"unit": "unicode", "eos_token": "<end>", "bos_token": "<start>"}
    template = mmbpe.train(ingest(texts=["abab"], name="first"), vocab_size=262, **options)
    trained = mmbpe.train(ingest(texts=["éé"], pattern=None, template=template), vocab_size=261)
    assert (trained.eos_id, trained.bos_id, trained.encode("é")) == (1, 2, [259])


def test_a_dataset_that_keeps_a_tokenizer_with_it_is_read(ingest, tmp_path):
    mmbpe.Trainer().tokenizer().save(tmp_path / "data/set")
    (tmp_path / "data/set/train.jsonl").write_text('{"text": "ab"}')
    assert counts_in(ingest(tmp_path / "data")) == {"ab": 1}


@pytest.mark.parametrize("text", ["", "the same"])
@pytest.mark.parametrize("moved", [False, True])
def test_equal_files_are_added_in_linear_time(ingest, tmp_path, monkeypatch, text, moved):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
        for number in range(200):
            (tmp_path / name / f"{number}.txt").write_text(text)
    (tmp_path / "a.txt").write_text("a")
    ingest([tmp_path / "a.txt", tmp_path / "old"])
    if moved:
        shutil.rmtree(tmp_path / "old")
    looks, entry_at = [], Journal._entry_at
    monkeypatch.setattr(Journal, "_entry_at", lambda *call: looks.append(1) or entry_at(*call))
    with warnings.catch_warnings(record=True, action="always") as said:
        store = ingest(tmp_path / "new")
    assert ["Counted 200 files" in str(warning.message) for warning in said] == [True] * (not moved)
    assert store.documents == 1 + bool(text) * (200 if moved else 400)
    assert len(looks) < 10 * 200


@pytest.mark.parametrize("option", ["special", "added_token"])
def test_a_token_that_names_a_byte_is_refused_before_any_text_is_read(option, tmp_path):
    texts = iter(["a"])
    with pytest.raises(mmbpe.UsageError, match="'č' cannot be"):
        mmbpe.ingest(texts=texts, output=tmp_path / "store", **{option: "č"})
    assert list(texts) == ["a"] and not (tmp_path / "store").exists()


def test_weights_may_be_any_floats(ingest):
    a, b = ingest(texts=["ab " * 3000], name="a"), ingest(texts=["cd " * 7000], name="b")

    def first_merge(*weights):
        return mmbpe.train(zip([a, b], weights, strict=True), vocab_size=258).id_to_token(257)

    assert first_merge(0.7, 1 - 0.7) == first_merge(0.7, 0.3) == "ab"  # a tie
    assert first_merge(2**-0.5, 0.3031 + 1e-4 * 3**-0.5) == "cd"
    assert first_merge(2**-0.5, 0.3029 + 1e-4 * 3**-0.5) == "ab"
