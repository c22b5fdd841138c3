import copy
import itertools
import json
import warnings
from collections import Counter

import numpy as np
import pytest
from cache.caches import (
    EOT,
    documents,
    expected_ids,
    flat,
    learned,
    padded_tokenizer,
    write_jsonl,
)
from support import real_texts

import mmbpe
from mmbpe import Loader
from mmbpe.cache.read import tokens
from mmbpe.loader.schedule import integer_weights, interleave, shares_of
from mmbpe.loader.shuffle import shuffled


@pytest.fixture
def caches(encode, tmp_path, small_tasks):
    return [encode([write_jsonl(tmp_path / f"{n}.jsonl", documents(n, 20 * n))]) for n in (1, 2)]


def rows(loader, steps):
    batches = itertools.islice(loader, steps)
    return [
        (*x, y[-1]) for xs, ys in batches for x, y in zip(xs.tolist(), ys.tolist(), strict=True)
    ]


def blocks(ids, size):
    return [tuple(ids[at : at + size + 1].tolist()) for at in range(0, len(ids) - size, size)]


def test_the_order_is_pinned():
    """Saved states rely on these numbers."""
    assert shuffled(np.arange(14), 7, 0, 0).tolist() == [1, 2, 3, 5, 0, 4, 6, 5, 6, 1, 4, 2, 3, 0]
    assert shuffled(np.array([0, 1, 10**13 + 5]), 10**12, 42, 3).tolist() == [
        935684878124,
        488784556740,
        27276343956,
    ]
    assert integer_weights([0.7, 0.2, 0.1, 0]) == [751619277, 214748365, 107374182, 0]
    interleaved = interleave(np.arange(10), integer_weights([0.5, 0.3, 0.2]))
    assert [indices.tolist() for indices, _ in interleaved] == [[1, 3, 5, 7, 9], [2, 6], [0, 4, 8]]


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 64, 65, 1000])
def test_each_epoch_is_a_permutation(size):
    epochs = shuffled(np.arange(3 * size), size, 5, 0).reshape(3, size)
    assert (np.sort(epochs) == np.arange(size)).all()


def test_the_shuffle_shows_no_pattern():
    order = shuffled(np.arange(200_000), 100_000, 0, 0).reshape(2, -1)
    for other in (np.arange(100_000), np.roll(order[0], 1), order[1]):
        assert abs(np.corrcoef(order[0], other)[0, 1]) < 0.015
    firsts = Counter(shuffled(np.arange(0, 50_000, 5), 5, 0, 0).tolist())
    assert all(abs(count - 2000) < 150 for count in firsts.values())


@pytest.mark.parametrize("start", [0, 2**61])
def test_interleaving_follows_the_weights_and_skips_no_draw(start):
    weights = [5, 0.01, 3, 1, 1]
    interleaved = list(interleave(start + np.arange(5000), integer_weights(weights)))
    assert sorted(np.concatenate([indices for indices, _ in interleaved])) == list(range(5000))
    for weight, (_, draws) in zip(weights, interleaved, strict=True):
        assert abs(len(draws) - 5000 * weight / sum(weights)) <= 3
        assert (np.diff(draws) == 1).all()


def test_ranks_share_each_block_once_an_epoch(caches):
    expected = [block for cache in caches for block in blocks(cache.tokens[:], 16)]
    ranks = [Loader(caches, batch_size=2, block_size=16, rank=r, world_size=3) for r in range(3)]
    size = ranks[0].blocks_per_epoch
    order = [row for _ in range(size // 3 + 1) for loader in ranks for row in rows(loader, 1)]
    assert sorted(order[:size]) == sorted(order[size : 2 * size]) == sorted(expected)
    assert expected != order[:size] != order[size : 2 * size]


def test_seeds_and_no_shuffle(caches):
    first, again, other = (
        rows(Loader(caches, batch_size=4, block_size=8, seed=s), 3) for s in (1, 1, 2)
    )
    assert first == again != other
    in_order = Loader(caches[0].path, batch_size=4, block_size=8, shuffle=False)
    assert rows(in_order, 3) == blocks(caches[0].tokens[:], 8)[:12]


@pytest.mark.parametrize("weights", [None, [1, 3]])
def test_resuming_on_another_world_size_continues_the_order(caches, weights):
    settings = {"block_size": 4, "seed": 9, "weights": weights}
    unbroken = rows(Loader(caches, batch_size=600, **settings), 30)  # more than one plan
    stopped = Loader(caches, batch_size=300, rank=1, world_size=2, **settings)
    rows(stopped, 11)
    state = json.loads(json.dumps(stopped.state_dict()))
    ranks = [Loader(caches, batch_size=200, rank=r, world_size=3, **settings) for r in range(3)]
    for loader in ranks:
        next(loader)
        loader.load_state_dict(state)
    assert [row for _ in range(19) for rank in ranks for row in rows(rank, 1)] == unbroken[6600:]


@pytest.mark.parametrize("batch_size", [2, 8])
def test_steps_count_on_through_a_change_of_batch_size(caches, batch_size):
    old, new = (Loader(caches, batch_size=size, block_size=8) for size in (4, batch_size))
    new.load_state_dict(old.state_dict(step=10))
    ahead = new.state_dict(step=13)
    rows(new, 3)
    assert ahead == new.state_dict() and ahead["position"] == 10 * 4 + 3 * batch_size
    with pytest.raises(mmbpe.UsageError, match="before a change of batch_size"):
        new.explain(9)


def test_a_far_position_is_restored_without_replay(caches):
    loader = Loader(caches, batch_size=2, block_size=8, weights=[1, 2])
    loader.load_state_dict({**loader.state_dict(), "position": 10**17})
    assert set(rows(loader, 2)) <= {b for cache in caches for b in blocks(cache.tokens[:], 8)}


def test_a_foreign_state_is_refused(caches):
    usual = {"caches": caches, "batch_size": 2, "block_size": 8}
    state = Loader(**usual).state_dict()
    for change in [{"caches": caches[::-1]}, {"seed": 1}, {"block_size": 9}, {"split": "val"}]:
        with pytest.raises(mmbpe.Error, match=f"differs in {next(iter(change))}"):
            Loader(**usual | change).load_state_dict(state)
    for broken in [{**state, "version": 2}, {**state, "position": -1}, {}]:
        with pytest.raises(mmbpe.Error):
            Loader(**usual).load_state_dict(broken)


def test_a_refused_state_is_explained_in_the_users_terms(caches):
    old, new = (Loader(caches, weights=w, batch_size=2, block_size=8) for w in ([0.8, 0.2], [3, 7]))
    with pytest.raises(mmbpe.Error, match=r"\[0.8, 0.2\] there, \[3, 7\] here"):
        new.load_state_dict(old.state_dict())
    with pytest.raises(mmbpe.Error, match=r"has version 4.*Upgrade"):
        new.load_state_dict({"version": 4})


def test_a_second_loop_over_a_spent_loader_is_refused(caches):
    loader = Loader(caches, batch_size=50, block_size=8, epochs=1)
    start, copied, first = loader.state_dict(), copy.copy(loader), rows(loader, None)
    with pytest.raises(mmbpe.UsageError, match="would get none"):
        list(loader)
    with pytest.raises(mmbpe.UsageError, match="no step"):
        loader.state_dict(step=len(loader) + 1)
    loader.load_state_dict(start)
    assert rows(loader, 2) + rows(loader, None) + rows(loader, 2) == first == rows(copied, None)


def test_weights_set_the_shares(encode, oracle):
    caches = [encode(texts=[letter * size]) for letter, size in (("!", 99), ("%", 999), ("&", 9))]
    loader = Loader(caches, batch_size=100, block_size=2, weights=[0.75, 0.25, 0])
    assert Counter(oracle.decode([row[0]])[0] for row in rows(loader, 4)) == {"!": 300, "%": 100}


def test_weights_may_stand_beside_their_caches(caches):
    a, b = caches
    sizes = {"batch_size": 50, "block_size": 8}
    expected = rows(Loader(caches, weights=[0.01, 0.99], **sizes), 4)
    for mix in ({a: 0.01, b: 0.99}, {(a,): 1, str(b.path): 99}, [(a, 0.01), ([b], 0.99)]):
        assert rows(Loader(mix, **sizes), 4) == expected


@pytest.mark.parametrize("weights", [[3, 0, 4, 0, 0], [2**40 + 1, 5, 2**41]])
def test_shares_count_what_is_interleaved(weights):
    start = 2**45 + 12345
    before, after = shares_of(start, weights), shares_of(start + 999, weights)
    interleaved = [draws.tolist() for _, draws in interleave(start + np.arange(999), weights)]
    assert interleaved == [list(range(*bounds)) for bounds in zip(before, after, strict=True)]


def test_epochs_end_on_every_rank_with_each_block_that_often(caches):
    settings = {"batch_size": 7, "block_size": 16, "world_size": 3}
    ranks = [Loader(caches, rank=rank, epochs=2, **settings) for rank in range(3)]
    expected = 2 * [block for cache in caches for block in blocks(cache.tokens[:], 16)]
    assert [len(loader) for loader in ranks] == [-(-len(expected) // 21)] * 3
    taken = [rows(loader, None) for loader in ranks]
    assert [len(part) for part in taken] == [7 * len(ranks[0])] * 3
    real = [row for part in taken for row in part if row[-1] != -100]
    assert len(real) % 21 and sorted(real) == sorted(expected)

    endless, longer = Loader(caches, **settings), Loader(caches, epochs=3, **settings)
    assert endless and rows(endless, 5) == taken[0][:35]
    with pytest.raises(TypeError, match="epochs="):
        len(endless)
    longer.load_state_dict(ranks[1].state_dict())  # the padding took no place
    assert longer.state_dict()["position"] == len(expected)
    assert len(longer) - len(ranks[0]) == len(list(longer))


def test_a_loss_mask_reaches_the_targets(encode, tmp_path, small_tasks, masked):
    cache = encode([write_jsonl(tmp_path / "a.jsonl", documents(4))], compress=True)
    assert all(np.array_equal(cache.loss_mask(k), learned(ids)) for k, ids in enumerate(cache))
    ids = np.array(blocks(cache.tokens[:], 13))
    labels = np.where(learned(ids), ids, -100)
    inputs, targets = next(Loader(cache, batch_size=len(ids), block_size=13, shuffle=False))
    assert np.array_equal(inputs, ids[:, :-1]) and np.array_equal(targets, labels[:, 1:])
    assert np.array_equal(list(mmbpe.BlockDataset(cache, 13)), np.stack([inputs, targets], 1))
    items = list(mmbpe.BlockDataset(cache, 13, as_dict=True))
    assert np.array_equal([item["input_ids"] for item in items], inputs)
    assert np.array_equal([item["labels"] for item in items], labels[:, :-1])


def test_explain_names_the_documents_of_a_block(encode, tmp_path, small_tasks):
    cache = encode([write_jsonl(tmp_path / "a.jsonl", documents(5))], add_eos=False)
    assert cache.loss_mask(-1).tolist() == [True] * len(cache[-1])
    owners = flat([number] * len(ids) for number, ids in enumerate(cache))
    loader = Loader(cache, batch_size=3, block_size=40, shuffle=False, rank=1, world_size=2)
    for step in range(loader.blocks_per_epoch // 6):
        starts = [(step * 6 + 3 + row) * 40 for row in range(3)]
        expected = [[(cache, k) for k in np.unique(owners[at : at + 40])] for at in starts]
        assert loader.explain(step) == expected
    assert loader.state_dict()["position"] == 0


def test_splits_share_no_document(encode, oracle):
    texts = [text[:200] for text in real_texts(20)]
    ids, cache = expected_ids(oracle, texts), encode(texts=texts)
    for split, part in (("train", ids[:17]), ("val", ids[17:])):
        loader = Loader([cache], batch_size=1, block_size=8, split=split, val_fraction=0.15)
        assert sorted(rows(loader, loader.blocks_per_epoch)) == sorted(blocks(flat(part), 8))


@pytest.mark.parametrize("add_eos", [False, True])
@pytest.mark.parametrize("block_size", [1, 37])
@pytest.mark.filterwarnings("ignore:There are special tokens")
def test_boundaries_follow_the_documents(
    encode, oracle, tmp_path, small_tasks, monkeypatch, add_eos, block_size
):
    monkeypatch.setattr(tokens, "_ENDS_IN_A_PAGE", 3)
    texts = [*documents(3), f"a{EOT}b", "", "", "last"]
    cache = encode([write_jsonl(tmp_path / "a.jsonl", texts)], add_eos=add_eos)
    lengths = list(map(len, expected_ids(oracle, texts, end=add_eos)))
    count = (sum(lengths) - 1) // block_size
    loader = Loader(
        [cache], batch_size=count, block_size=block_size, shuffle=False, boundaries=True
    )
    inputs, _, positions, bounds = next(loader)
    in_document = flat(map(range, lengths))[: inputs.size].reshape(inputs.shape)
    expected = np.minimum(in_document, np.arange(block_size))
    assert np.array_equal(positions, expected)
    assert bounds.tolist() == [*np.flatnonzero(expected == 0), inputs.size]
    assert bounds.dtype == np.int32


def test_shards_are_checked(encode, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", real_texts(2))
    shards = [encode([data], shard=(index, 4)) for index in range(4)]
    assert 0 in map(len, shards)
    sizes = {"batch_size": 1, "block_size": 8}
    with warnings.catch_warnings(action="error"):
        for loader in (
            Loader(shards, **sizes),
            Loader(shards, weights=[1] * 4, **sizes),
            Loader([shards], weights=[1], **sizes),
        ):
            assert loader.blocks_per_epoch == sum(len(blocks(s.tokens[:], 8)) for s in shards)
    with pytest.raises(mmbpe.Error, match="missing 1 shard of one corpus: 3/4"):
        Loader(shards[:3], **sizes)
    assert rows(Loader(shards[:3], allow_missing_shards=True, **sizes), 1)
    with pytest.raises(mmbpe.Error, match="1/4 is repeated"):
        Loader([*shards, shards[1]], **sizes)


def test_bad_calls(encode, caches, tmp_path):
    usual = {"caches": caches, "batch_size": 2, "block_size": 8}
    for change in [
        {"caches": []},
        {"batch_size": 0},
        {"rank": 1},
        {"weights": [1]},
        {"weights": [1, -1]},
        {"weights": [0, 0]},
        {"weights": [1, float("nan")]},
        {"split": "test"},
        {"val_fraction": 1},
        {"packing": True},
        {"epochs": 0},
        {"weights": {0: 0.2, 1: 0.8}},
        {"caches": dict.fromkeys(caches, 1), "weights": [1, 1]},
        {"caches": {"web": caches[0]}},
        {"caches": [dict.fromkeys(caches, 1)]},
        {"caches": [(caches[0], 1), caches[1]]},
        {"caches": set(caches), "weights": [1, 2]},
    ]:
        with pytest.raises(mmbpe.UsageError):
            Loader(**usual | change)
    with pytest.raises(mmbpe.Error, match="one block needs 1,000,001"):
        Loader(**usual | {"block_size": 10**6})
    padded_tokenizer(tmp_path / "tokenizer.json", 500)
    foreign = encode(texts=["text"], tokenizer=tmp_path / "tokenizer.json")
    with pytest.raises(mmbpe.Error, match="different tokenizers"):
        Loader(**usual | {"caches": [*caches, foreign]})
