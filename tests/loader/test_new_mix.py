import json
import random
from collections import Counter, defaultdict
from itertools import islice

import pytest

import mmbpe
from mmbpe.loader import shuffle


@pytest.fixture
def caches(encode, monkeypatch):
    """No two of their rows of 12 tokens are equal."""
    monkeypatch.setattr(shuffle, "_PLACES_AT_ONCE", 16)
    rng = random.Random(0)
    return [
        encode(texts=["".join(rng.choices(letters, k=11)) for _ in range(count)])
        for letters, count in [("!%&@", 41), ("^~`|", 90), ("\1\2\3\4", 17), ("\5\6\7\16", 64)]
    ]


def loader_of(mix, **options):
    return mmbpe.Loader(mix, **{"batch_size": 5, "block_size": 12, "seed": 3} | options)


def rows(loader, steps=None):
    batches = islice(loader, steps)
    return [tuple(x) for xs, ys in batches for x, y in zip(xs, ys, strict=True) if y[0] != -100]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"packing": "documents"}])
@pytest.mark.parametrize("seed", range(2))
def test_nothing_is_repeated_or_skipped_through_many_changes(caches, options, seed):
    epochs = {cache: set(rows(loader_of(cache, epochs=1, **options))) for cache in caches}
    owners = {row: cache for cache in caches for row in epochs[cache]}
    assert len(owners) == sum(loader_of(cache, **options).blocks_per_epoch for cache in caches)
    rng, state, seen = random.Random(seed), None, defaultdict(list)
    for _ in range(40):
        chosen = rng.sample(caches, rng.randint(1, 4) if state else 4)
        cut = rng.randrange(len(chosen)) if state else 0
        mix = rng.choice(
            [chosen, {cache: rng.choice([0, 1, 2.5]) for cache in chosen} | {chosen[0]: 1}]
            if not cut
            else [{tuple(chosen[:cut]): 1, tuple(chosen[cut:]): 2}]
        )
        size = rng.randint(1, 6)
        loader, again = (loader_of(mix, batch_size=size, **options) for _ in range(2))
        if state:
            loader.load_state_dict(state, new_mix=True)
        taken = rows(loader, rng.choice([0, 1, 3, 20]))
        state = saved(loader)
        again.load_state_dict(state)
        assert saved(again) == state and rows(again, 9) == rows(loader, 9)
        for row in taken:
            seen[owners[row]].append(row)
    assert len(json.dumps(state)) < 2000
    for cache, order in seen.items():
        size = len(epochs[cache])
        for start in range(0, len(order), size):
            assert len(set(order[start : start + size])) == len(order[start : start + size])


def test_the_new_weights_hold_and_the_same_mix_is_no_change(caches):
    a, b = caches[:2]
    before, same, after = (loader_of({a: weight, b: 1}) for weight in (1, 1, 4))
    rows(before, 7)
    with pytest.raises(mmbpe.Error, match=r"differs in weights.*new_mix=True"):
        after.load_state_dict(saved(before))
    with pytest.raises(mmbpe.Error, match="differs in seed"):
        loader_of([a], seed=4).load_state_dict(saved(before), new_mix=True)
    for loader in (same, after):
        loader.load_state_dict(saved(before), new_mix=True)
    assert saved(same) == saved(before) and saved(after)["version"] == 2
    shares = Counter(row[0][0] for step in range(7, 27) for row in after.explain(step))
    assert abs(shares[a] - 80) <= 1
    assert after.explain(6) == before.explain(6)

    without = loader_of([a])
    without.load_state_dict(saved(before), new_mix=True)
    with pytest.raises(mmbpe.Error, match="earlier mix"):
        without.explain(6)


@pytest.mark.parametrize("packing", [None, "documents"])
def test_a_run_of_epochs_ends_when_each_cache_has_had_them(caches, packing):
    options = {"epochs": 2, "packing": packing}
    first, second = loader_of(caches[:2], **options), loader_of(caches[1:], **options)
    taken = rows(first, 31)
    second.load_state_dict(saved(first), new_mix=True)
    taken += rows(second, 11)
    third = loader_of(caches, **options)
    third.load_state_dict(saved(second), new_mix=True)
    assert Counter(taken + rows(third)) == Counter(rows(loader_of(caches, **options)))


@pytest.mark.parametrize("weights", [None, [1, 2]])
def test_a_state_of_the_first_release_takes_a_new_mix(caches, weights):
    old = loader_of(caches[:2], weights=weights)
    rows(old, 9)
    released = {key: value for key, value in saved(old).items() if key not in ("mix", "packing")}
    loaders = [loader_of(caches, weights=[3, 1, 1, 1]) for _ in range(2)]
    for loader, state in zip(loaders, (released, saved(old)), strict=True):
        loader.load_state_dict(state, new_mix=True)
    assert rows(loaders[0], 30) == rows(loaders[1], 30)
    with pytest.raises(mmbpe.Error, match="did not list its caches"):
        loader_of(caches[1:]).load_state_dict(released, new_mix=True)
