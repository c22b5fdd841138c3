import json
import random
import sys
from collections import defaultdict
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest

import mmbpe
from mmbpe.loader import distributed, rows, shuffle
from mmbpe.loader.schedule import MixEntry, Schedule

BLOCK = 12


@pytest.fixture
def caches(encode):
    """No two of their rows are equal."""
    rng = random.Random(0)
    return [
        encode(texts=["".join(rng.choices(letters, k=11)) for _ in range(count)])
        for letters, count in [("!%&@", 41), ("^~`|", 90), ("\1\2\3\4", 17), ("\5\6\7\16", 64)]
    ]


def loader_of(mix, schedule=None, state=None, new_mix=False, **options):
    options = {"batch_size": 1, "block_size": BLOCK, "seed": 3} | options
    loader = mmbpe.Loader(mix, schedule=schedule, **options)
    if state:
        loader.load_state_dict(json.loads(json.dumps(state)), new_mix=new_mix)
    return loader


def taken(ranks, steps=None):
    """The rows of all ranks in the shared order, without padding."""
    batches = (batch for step in islice(zip(*ranks, strict=True), steps) for batch in step)
    pairs = (pair for batch in batches for pair in zip(*batch, strict=True))
    return [(*x, *y) for x, y in pairs if (y != -100).any()]


def by_hand(first, schedule, count, **options):
    """A chain of `new_mix`, a row at a time."""
    loader, order = loader_of(first, **options), []
    for tokens, mix in sorted(schedule.items()):
        while len(order) * BLOCK < tokens:
            order += taken([loader], 1)
        loader = loader_of(mix, state=loader.state_dict(), new_mix=True, **options)
    return order + taken([loader], count and count - len(order))


@pytest.mark.filterwarnings("ignore::mmbpe.DataWarning")
@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"packing": "documents"}])
def test_it_equals_a_chain_of_new_mixes_and_resumes_anywhere(
    caches, chats, encode, tmp_path, options
):
    a, b, c, d = caches
    plain = encode(texts=["Say red."] * 9, tokenizer=tmp_path / "tokenizer.json")
    many = {72 * k: {a: k, b: 1, d: k % 2} for k in range(3, 14)}
    for first, schedule in [
        ([a, b, c], {1e3: [d, c, a], 25: {a: 1, b: 3}, 37: {(a, b): 1, c: 2}, 1200: b} | many),
        (plain, {60: {chats: 3, plain: 1}, 601: [chats]}),
    ]:
        expected = by_hand(first, schedule, 132, **options)
        ranks = [
            loader_of(first, schedule, batch_size=2, rank=rank, world_size=3, **options)
            for rank in range(3)
        ]
        assert taken(ranks, 22) == expected
        for step in (0, 1, 2, 3, 4, 13, 14, 17):
            state = ranks[0].state_dict(step=step)
            assert state == ranks[2].state_dict(step=step) and len(json.dumps(state)) < 2000
            resumed = [
                loader_of(first, schedule, state, batch_size=5, rank=rank, world_size=2, **options)
                for rank in range(2)
            ]
            assert resumed[1].state_dict() == state
            assert taken(resumed, 3) == expected[6 * step : 6 * step + 30]


def test_no_row_repeats_within_an_epoch_and_explain_knows_each(caches):
    a, b, c, d = caches
    loader = loader_of([a, b, c], {3000: {a: 1, d: 1}, 500: {c: 3, b: 1}, 4000: caches})
    seen = defaultdict(list)
    explained = [loader.explain(step)[0][0] for step in reversed(range(700))][::-1]
    for row, (cache, document) in zip(taken([loader], 700), explained, strict=True):
        assert list(row[:BLOCK]) == cache[document].tolist()
        seen[cache].append(document)
    assert [{cache for cache, _ in explained[at:to]} for at, to in [(42, 250), (250, 334)]] == [
        {b, c},
        {a, d},
    ]
    for cache, order in seen.items():
        size = len(cache) - 1
        epochs = [order[start : start + size] for start in range(0, len(order), size)]
        assert len(epochs) > 1 and all(len(set(epoch)) == len(epoch) for epoch in epochs)


def test_the_future_may_differ_and_the_past_may_not(caches):
    a, b, c, _ = caches
    first, past = {a: 1, b: 1}, {120: {a: 1, b: 3}}
    extended = past | {360: {c: 1}}
    expected = by_hand(first, extended, 50)
    early = loader_of(first).state_dict(step=10)
    state = loader_of(first, past | {360: [5, 1]}).state_dict(step=30)
    manual = loader_of(past[120], state=early, new_mix=True)
    for saved in (early, state, manual.state_dict(), manual.state_dict(step=20)):
        assert taken([loader_of(first, extended, saved)], 20) == expected[saved["step"] :][:20]
    assert (early["version"], state["version"]) == (1, 3)

    for mix, schedule, difference in [
        (first, None, "changed at 120 tokens there, and never here"),
        (first, {240: past[120]}, "at 120 tokens there, and at 240 tokens here"),
        (first, {115: [1, 4]}, "weights of the mix at 115 tokens"),
        ({a: 2, b: 1}, past, "weights of the first mix"),
    ]:
        with pytest.raises(mmbpe.Error, match=f"its schedule so far.*{difference}.*new_mix=True"):
            loader_of(mix, schedule, state)
    other = {60: [1, 9], 480: {c: 1}}
    forced = loader_of(first, other, state, new_mix=True)
    again = loader_of(first, other, forced.state_dict(step=33))
    expected = by_hand(first, past | {360: {a: 1, b: 9}, 480: {c: 1}}, 50)
    assert taken([forced], 20) == expected[30:] and taken([again], 17) == expected[33:]


@pytest.mark.parametrize("packing", [None, "documents"])
def test_epochs_end_with_the_last_mix(caches, packing):
    a, b, c, _ = caches
    options = {"epochs": 2, "packing": packing}
    for last in ([b, c], {b: 1, c: 1}, {a: 1, b: 2, c: 1}):
        schedule = {100: {a: 2, b: 1}, 700: last}
        ranks = [
            loader_of([a, b], schedule, batch_size=4, rank=rank, world_size=2, **options)
            for rank in range(2)
        ]
        expected = by_hand([a, b], schedule, None, **options)
        assert len(ranks[1]) == -(-len(expected) // 8) and taken(ranks) == expected
    end = 2 * BLOCK * loader_of(a, packing=packing).blocks_per_epoch
    with pytest.raises(mmbpe.UsageError, match=f"ends after {end} tokens.* 9,000,000,000 would"):
        loader_of(a, {9e9: b}, **options)


def test_through_workers(caches):
    from torch.utils.data import DataLoader

    schedule = {100: {caches[0]: 2, caches[3]: 1}}
    loader = loader_of(caches[:3], schedule, batch_size=5)
    batches = islice(DataLoader(loader.as_torch(), batch_size=None, num_workers=2), 4)
    order = [tuple(row) for batch in batches for row in batch["input_ids"].tolist()]
    resumed = loader_of(caches[:3], schedule, loader.state_dict(step=4))
    order += [row[:BLOCK] for row in taken([resumed], 10)]
    assert order == [row[:BLOCK] for row in by_hand(caches[:3], schedule, 30)]


def test_ranks_must_agree(caches, monkeypatch):
    store = {}
    group = SimpleNamespace(compare_set=lambda key, _, value: store.setdefault(key, value))
    job = SimpleNamespace(
        group=SimpleNamespace(WORLD=SimpleNamespace(get_group_store=lambda: group))
    )
    monkeypatch.setitem(sys.modules, "torch.distributed", job)
    monkeypatch.setattr(distributed, "process_count", lambda: 3)

    def make(rank, schedule):
        monkeypatch.setattr(distributed, "_ORDERS", defaultdict(list))
        job.get_rank = lambda: rank
        loader_of(caches[0], schedule, rank=rank, world_size=3)

    make(0, {9e9: caches[1]})
    make(1, {9_000_000_000: [caches[1]]})
    for schedule in (None, {8e9: caches[1]}, {9e9: caches[2]}):
        with pytest.raises(mmbpe.UsageError, match="differ in schedule"):
            make(2, schedule)


def test_bad_schedules(caches, chats, encode, tmp_path):
    a, b = caches[:2]
    (tmp_path / "text.txt").write_text("some words " * 50)
    shard = encode([tmp_path / "text.txt"], shard="0/2")
    for schedule, message in [
        ([(5, a)], "takes a dict.*not a list"),
        ({0: a}, "first argument"),
        *(({key: a}, f"whole count.*not {key!r}") for key in (0.9, -5, "9B", np.nan, np.inf, True)),
        ({13: a, 20: b}, "at 13 and 20 tokens fall on the same row of 12"),
        ({2e3: 0.5}, "at 2,000 tokens: A mix is"),
        ({2e3: {}}, "at 2,000 tokens: .*at least one cache"),
        ({2e3: {a: -1}}, r"at 2,000 tokens: .*\[-1\]"),
        ({2e3: [1, 2, 3]}, "each of the 2 caches, not 3"),
        ({2e3: chats}, "at 2,000 tokens: .*different tokenizers"),
        ({2e3: encode(texts=["a"])}, "at 2,000 tokens: .*one block needs 13"),
        ({2e3: shard}, "at 2,000 tokens: .*allow_missing_shards"),
    ]:
        with pytest.raises(mmbpe.Error, match=message):
            loader_of([a, b], schedule)


@pytest.mark.parametrize("sizes", [(700, 900, 400), (3, 2000, 60)])
def test_a_part_gets_the_rows_that_a_filter_would(sizes, monkeypatch):
    for name, value in {"_PLACES_AT_ONCE": 64, "_ROWS_HELD": 90, "_MARKS_KEPT": 4}.items():
        monkeypatch.setattr(shuffle, name, value)
    named = list(zip("abc", sizes, strict=True))
    whole = Schedule(5).with_mix([MixEntry(1, named)], 0, separate=False)
    start = sum(sizes) + 300
    caches, numbers = whole.locate(np.arange(start, 2 * sum(sizes)))
    for cache in range(3):
        expected = numbers[caches == cache]
        for stride in (1, 170):
            part = whole.with_mix([MixEntry(1, [named[cache]])], start, separate=False)
            for wanted in np.array_split(np.arange(0, len(expected), stride), 3)[::-1]:
                assert part.locate(start + wanted)[1].tolist() == expected[wanted].tolist()
            assert part.end(2) == start + len(expected)


@pytest.mark.parametrize("is_parted", [False, True])
def test_the_work_grows_with_neither_ranks_nor_step_nor_size(caches, monkeypatch, is_parted):
    """The caches only claim to be large, and nothing is read. Work is the draws shuffled."""
    work, shuffled = [], shuffle.shuffled

    def counted(draws, *arguments, **options):
        work.append(len(draws))
        return shuffled(draws, *arguments, **options)

    def cost(loader, steps):
        shuffle._page.cache_clear()
        work.clear()
        list(islice(loader, steps))
        return sum(work)

    monkeypatch.setattr(shuffle, "shuffled", counted)
    monkeypatch.setattr(rows.BlockRows, "read", lambda *_: ())
    first = caches if is_parted else dict.fromkeys(caches, 1)
    for size, step, ranks in [(10**6, 9, 1), (10**6, 9, 256), (10**10, 10**7, 256)]:
        monkeypatch.setattr(rows, "blocks_in", lambda *_, size=size: size)
        schedule = {(step + k) * ranks * 8 * BLOCK: [1, 1, 1, 1 + k / 99] for k in range(20)}
        options = {"batch_size": 8, "world_size": ranks, "rank": ranks - 1, "epochs": 1}
        work.clear()
        state = loader_of(first, schedule, **options).state_dict(step=step)
        loader = loader_of(first, schedule, state, **options)
        assert not sum(work) and cost(loader, 1) <= 1 << 14
        # Only a search passes the rows of the other ranks, and just once.
        assert cost(loader, 200) <= 200 * 8 * (ranks if is_parted else 1) + (1 << 16)
        state = loader.state_dict()
        work.clear()
        resumed = loader_of(first, schedule, state, **options)
        assert not sum(work) and cost(resumed, 1) <= 2 * len(caches) << 14
        work.clear()
        resumed.state_dict(step=step + 1200)  # as for a checkpoint of batches that a worker read
        assert sum(work) <= 1000 * 8 * ranks * is_parted * 2 + (1 << 16)
