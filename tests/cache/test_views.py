"""A view gives what a cache of its documents would. `select` has tests of its own."""

import pickle
import shutil

import numpy as np
import pytest
from cache.caches import documents, files_in, ids_of, write_jsonl

import mmbpe
from mmbpe.cache import view as views
from mmbpe.cache.export.token_files import CACHE_FORMATS, export_cache
from mmbpe.cache.info import verify_cache
from mmbpe.cache.prune import prune
from mmbpe.runtime.integrity import json_checksum


def view_of(caches, numbers, cache_dir=None):
    identity = json_checksum([[str(cache.path) for cache in caches], list(map(int, numbers))])
    path = views.view_path(caches, identity, cache_dir)
    with views.holding(caches, path, identity) as scratch:
        chosen = np.array_split(np.array(numbers, np.int64), 3)
        return views.write_view(caches, chosen, identity, {}, path, scratch)


@pytest.fixture
def corpus(tmp_path):
    """Two files with a bad record each, and their texts with the sources that they should have."""
    files, texts, sources = [], [], []
    for seed in (1, 2):
        own = documents(seed, 400)
        files.append(write_jsonl(tmp_path / f"{seed}.jsonl", [*own[:7], None, *own[7:]]))
        texts += own
        sources += [(str(files[-1]), k + (k >= 7)) for k in range(len(own))]
    return files, texts, sources


@pytest.mark.filterwarnings("ignore::mmbpe.DataWarning")
@pytest.mark.parametrize("order", ["scattered", "shuffled", "of a view"])
def test_a_view_equals_a_cache_of_its_documents(
    encode, corpus, masked, order, tmp_path, monkeypatch
):
    files, texts, sources = corpus
    options = {"on_error": "skip", "allow_special": False, "add_eos": order != "shuffled"}
    caches = [encode(files[0], **options), encode(files[1], compress=True, **options)]
    chance = np.random.default_rng(0)
    numbers = np.flatnonzero(chance.random(len(texts)) < 0.6)
    if order == "shuffled":
        numbers = chance.integers(len(texts), size=700)
        monkeypatch.setattr(views, "_MOST_MARKS", 2)
    view = view_of(caches, numbers)
    if order == "of a view":
        again = np.arange(0, len(numbers) + len(caches[0]), 2)
        view = view_of([view, caches[0]], again)
        numbers = np.r_[numbers, np.arange(len(caches[0]))][again]
    plain = encode(texts=[texts[k] for k in numbers], **options)
    export_cache(view, "mmbpe", tmp_path / "portable")

    for cache in (pickle.loads(pickle.dumps(view)), mmbpe.TokenCache.open(tmp_path / "portable")):
        assert ids_of(cache) == ids_of(plain)
        assert cache.lengths.tolist() == [len(ids) for ids in plain]
        assert np.array_equal(cache.tokens[5:-3], plain.tokens[5:-3])
        assert [tuple(cache.source(k)) for k in range(len(cache))] == [sources[k] for k in numbers]
        assert all(
            np.array_equal(cache.loss_mask(k), plain.loss_mask(k)) for k in range(len(plain))
        )
        assert np.array_equal(cache.token_byte_lengths, plain.token_byte_lengths)
        assert verify_cache(cache.path) == []
    for one, other in zip(*(mmbpe.BlockDataset(c, 500) for c in (view, plain)), strict=True):
        assert np.array_equal(one, other)
    settings = {"batch_size": 3, "block_size": 900, "boundaries": True, "split": "train"}
    ours, theirs = (mmbpe.Loader(cache, epochs=1, **settings) for cache in (view, plain))
    for step, (one, other) in enumerate(zip(ours, theirs, strict=True)):
        assert all(map(np.array_equal, one, other))
        rows = [[[k for _, k in row] for row in each.explain(step)] for each in (ours, theirs)]
        assert rows[0] == rows[1]
    for format in CACHE_FORMATS.keys() - {"mmbpe"}:
        drops = format != "parquet"
        ours, theirs = (
            export_cache(cache, format, tmp_path / name / format, drop_mask=drops)
            for cache, name in ((view, "view"), (plain, "plain"))
        )
        assert [path.read_bytes() for path in ours] == [path.read_bytes() for path in theirs]


@pytest.mark.filterwarnings("ignore::mmbpe.DataWarning")
def test_packed_rows_of_a_view_hold_each_document_once_and_fit_its_export(encode, tmp_path):
    cache = encode(texts=documents(3, 300), allow_special=False)
    view = view_of([cache], range(0, len(cache), 2))
    export_cache(view, "mmbpe", tmp_path / "portable")
    settings = {"batch_size": 1, "block_size": 4096, "packing": "documents", "epochs": 1}
    loader = mmbpe.Loader(view, require_targets=False, **settings)
    seen = []
    for step in range(len(loader)):
        (row,) = loader.explain(step)
        ids = np.concatenate([cache[2 * k] for _, k in row])
        assert np.array_equal(next(loader)[0][0, : len(ids)], ids)
        seen += [k for _, k in row]
    assert sorted(seen) == list(range(len(view)))
    moved = mmbpe.Loader(tmp_path / "portable", require_targets=False, **settings)
    moved.load_state_dict(loader.state_dict(step=2))
    loader.load_state_dict(loader.state_dict(step=2))
    assert np.array_equal(list(moved), list(loader))


def test_a_view_takes_under_16_bytes_a_document(encode):
    view = view_of([encode(texts=["some words"] * 5000)], range(0, 5000, 2))
    assert sum(path.stat().st_size for path in view.path.iterdir()) < 16 * len(view)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_prune_never_breaks_a_view(encode, root, tmp_path, elsewhere):
    first, second, other = (encode(texts=[word, word * 2]) for word in "abc")
    home = tmp_path / "views" if elsewhere else root
    view = view_of([first, second], [3, 0], home)
    expected = ids_of(view)

    prune(root, names=[first.path.name, second.path.name, other.path.name])
    assert ids_of(mmbpe.TokenCache.open(view.path)) == expected
    assert not other.path.exists()

    prune(home, max_size=0)
    assert not view.path.exists()
    assert first.path.exists() == elsewhere
    prune(root, max_size=0)
    assert files_in(root) <= {"shared/lock"}


def test_views_move_with_their_folder_and_name_a_missing_base(encode, root, tmp_path):
    cache = encode(texts=["one", "two", "three"])
    view = view_of([cache], [2, 1])
    expected = ids_of(view)
    moved = shutil.move(root, tmp_path / "moved")
    assert ids_of(mmbpe.TokenCache.open(moved / view.path.name)) == expected

    (segment,) = moved.rglob("*.segment")
    segment.write_bytes(b"\1" + segment.read_bytes()[1:])
    assert [segment.name in str(fault) for fault in verify_cache(moved / view.path.name)] == [True]
    shutil.rmtree(moved / cache.path.name)
    with pytest.raises(mmbpe.Error, match=f"a view of .*{cache.path.name}, which is missing"):
        mmbpe.TokenCache.open(moved / view.path.name)
    assert len(verify_cache(moved / view.path.name)) == 1
