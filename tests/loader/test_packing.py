import json
import random
import tracemalloc
from base64 import b64encode
from collections import Counter
from itertools import islice, pairwise

import numpy as np
import pytest
from cache.caches import documents, learned, write_jsonl

import mmbpe
from mmbpe.loader import packing


def packed(caches, **options):
    return mmbpe.Loader(
        caches, **{"batch_size": 4, "block_size": 256, "packing": "documents"} | options
    )


def texts_of(count, shortest, longest, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices("!%&@", k=rng.randint(shortest, longest))) for _ in range(count)]


def numbers(loader, steps):
    rows = (row for step in steps for row in loader.explain(step))
    return [[document for _, document in row] for row in rows if row]


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(packing, "_WINDOW_DOCUMENTS", 20)
    monkeypatch.setattr(packing, "_WINDOW_ROWS", 1)
    monkeypatch.setattr(packing, "_STRIPE_DOCUMENTS", 3)
    monkeypatch.setattr(packing, "_DOCUMENTS_COUNTED_AT_ONCE", 50)
    monkeypatch.setattr(packing, "_ROWS_SHUFFLED_AT_ONCE", 5)


@pytest.mark.parametrize("block_size", [1, 16, 200])
@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"split": "val", "val_fraction": 0.5}])
def test_an_epoch_holds_each_document_once(
    encode, tmp_path, small_tasks, small_windows, masked, block_size, options
):
    texts = [text[: 30 * block_size] for text in documents(2, 90)]
    cache = encode([write_jsonl(tmp_path / "a.jsonl", texts)], add_eos=False)
    taken = list(cache)[len(cache) // 2 if "split" in options else 0 :]
    expected = Counter()
    for ids in taken:
        targets = [*np.where(learned(ids), ids.astype(int), -100)[1:], -100]
        for at in range(0, len(ids), block_size):
            if max(part := targets[at : at + block_size]) >= 0:
                expected[tuple(ids[at : at + block_size]), tuple(part)] += 2
    with pytest.warns(mmbpe.DataWarning, match="will be cut"):
        loader = packed(cache, block_size=block_size, epochs=2, boundaries=True, **options)
    assert loader.cut_documents == sum(len(ids) > block_size for ids in taken)

    found = Counter()
    for inputs, targets, positions, bounds in loader:
        assert bounds[-1] == inputs.size and set(bounds) >= set(range(0, inputs.size, block_size))
        for start, stop in pairwise(bounds):
            ids, labels = inputs.ravel()[start:stop], targets.ravel()[start:stop]
            assert positions.ravel()[start:stop].tolist() == list(range(stop - start))
            if (ids == cache.eos_id).all():  # padding, since no text has an end token
                assert stop % block_size == 0 and (labels == -100).all()
            else:
                found[tuple(ids), tuple(labels)] += 1
    assert found == expected


@pytest.mark.parametrize(
    ("count", "shortest", "longest"), [(600, 4, 60), (400, 25, 100), (17_000, 4, 20)]
)
def test_rows_are_full_and_differ_in_each_epoch(encode, count, shortest, longest):
    cache = encode(texts=texts_of(count, shortest, longest))
    loader = packed(cache, batch_size=1)
    size = loader.blocks_per_epoch
    assert loader.cut_documents == 0 and len(cache.tokens) / (size * 256) >= 0.98
    epochs = [numbers(loader, range(k * size, (k + 1) * size)) for k in range(3)]
    for rows in epochs:
        assert sorted(document for row in rows for document in row) == list(range(count))
    for one, other in pairwise(epochs):
        assert len({*map(frozenset, one)} & {*map(frozenset, other)}) < size / 10
    # Neither a document's place in the cache nor its length says when it comes.
    order = [document for row in epochs[0] for document in row]
    for trait in (order, [len(cache[document]) for document in order]):
        assert abs(np.corrcoef(trait, range(count))[0, 1]) < 0.15


def test_the_packed_order_is_pinned(encode, tmp_path):
    """Saved states rely on these numbers."""
    lengths = np.array([5, 9, 2, 2, 7, 3, 8, 1, 6, 4, 3, 5])
    order, bounds = packing._packed_into(5, lengths, 12, (1, 2, 3, 4))
    assert order.tolist() == [1, 7, 3, 6, 9, 4, 2, 10, 8, 0, 11, 5]
    assert bounds.tolist() == [0, 3, 5, 8, 10, 12]
    (tmp_path / "bytes.tiktoken").write_bytes(
        b"".join(b"%b %d\n" % (b64encode(bytes([byte])), byte) for byte in range(256))
    )
    texts = ["a" * (1 + number * 7 % 23) for number in range(20_000)]
    cache = encode(
        texts=texts, tokenizer=tmp_path / "bytes.tiktoken", pattern="gpt2", add_eos=False
    )
    loader = packed(cache, batch_size=1, block_size=32, seed=7, require_targets=False)
    assert loader.blocks_per_epoch == 7747
    assert numbers(loader, [0, 5000, 10**9]) == [[781, 13848], [17843, 5607], [8062, 12156]]
    loader = packed(cache, batch_size=1, block_size=32, seed=7)  # no document of one token
    assert loader.blocks_per_epoch == 7611
    assert numbers(loader, [0, 5000, 10**9]) == [
        [14811, 11778],
        [13496, 9576, 18618],
        [11805, 13703],
    ]


def test_ranks_resume_a_mixture_and_explain_it(encode, small_windows):
    caches = [encode(texts=texts_of(90, 4, 60, seed)) for seed in range(3)]
    mix = {(caches[0], caches[1]): 1, caches[2]: 3}
    whole = packed(mix, batch_size=12)
    unbroken = np.concatenate([inputs for inputs, _ in islice(whole, 10)])
    explained = [row for step in range(10) for row in whole.explain(step)]
    assert sum(row[0][0] is caches[2] for row in explained) == 90
    for inputs, row in zip(unbroken, explained, strict=True):
        ids = np.concatenate([cache[document] for cache, document in row])
        assert np.array_equal(inputs[: len(ids)], ids)

    state = json.loads(json.dumps(whole.state_dict(step=3)))
    ranks = [packed(mix, batch_size=2, rank=rank, world_size=3) for rank in range(3)]
    for loader in ranks:
        loader.load_state_dict(state)
    resumed = [next(loader)[0] for _ in range(14) for loader in ranks]
    assert np.array_equal(np.concatenate(resumed), unbroken[36:])
    with pytest.raises(mmbpe.Error, match="differs in packing"):
        packed(mix, packing=None).load_state_dict(state, new_mix=True)


def test_memory_does_not_grow_with_the_documents(encode, monkeypatch):
    monkeypatch.setattr(packing, "_DOCUMENTS_COUNTED_AT_ONCE", 1 << 14)
    peaks = []
    for count in (1 << 15, 1 << 18):
        cache = encode(texts=["!" * (number % 32) for number in range(count)])
        tracemalloc.start()
        next(packed(cache))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 1 << 18  # about a byte a document
