"""Rows with no target are left out, but not from a run that began with them."""

import json
from itertools import islice

import numpy as np
import pytest

import mmbpe

pytestmark = pytest.mark.filterwarnings("ignore::mmbpe.DataWarning")


def loader_of(caches, **options):
    return mmbpe.Loader(caches, **{"batch_size": 1, "block_size": 8} | options)


def rows(loader, steps=None):
    return [(x[0].tolist(), y[0].tolist()) for x, y in islice(loader, steps)]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("options", [{}, {"split": "val", "val_fraction": 0.4}])
def test_blocks_with_no_target_are_left_out(chats, monkeypatch, options):
    monkeypatch.setattr("mmbpe.loader.rows._TOKENS_AT_ONCE", 100)
    first = len(chats) * 6 // 10 if options else 0
    ids = np.concatenate(list(chats)[first:]).astype(int)
    mask = np.concatenate([chats.loss_mask(k) for k in range(first, len(chats))])
    labels = np.where(mask, ids, -100)
    blocks = [
        (ids[at : at + 8].tolist(), labels[at + 1 : at + 9].tolist())
        for at in range(0, len(ids) - 8, 8)
    ]
    expected = [block for block in blocks if max(block[1]) >= 0]
    assert len(expected) < len(blocks)
    assert rows(loader_of(chats, epochs=1, shuffle=False, **options)) == expected
    assert sorted(rows(loader_of(chats, epochs=2, **options))) == sorted(2 * expected)
    for required, wanted in [(True, expected), (False, blocks)] if not options else []:
        dataset = mmbpe.BlockDataset(chats, 8, require_targets=required)
        assert [(x.tolist(), y.tolist()) for x, y in dataset] == wanted


def test_the_end_tokens_of_cut_documents_make_no_rows_of_their_own(encode):
    found = rows(loader_of(encode(texts=["!" * 8] * 30), packing="documents", epochs=1))
    assert len(found) == 30 and all(min(labels) >= 0 for _, labels in found)
    with pytest.raises(mmbpe.Error, match="no row with a target"):
        loader_of(encode(texts=[""] * 30), packing="documents")


@pytest.mark.parametrize("packing", [None, "documents"])
@pytest.mark.parametrize("required", [False, True])
def test_a_state_goes_on_with_the_rows_that_it_began_with(chats, packing, required):
    old = loader_of(chats, packing=packing, epochs=1, require_targets=required)
    new = loader_of(chats, packing=packing, epochs=1, require_targets=not required)
    rows(old, 5)
    new.load_state_dict(saved(old))
    assert saved(new) == saved(old) and (saved(old)["version"] == 3) == required
    assert len(new) == len(old) and (rest := rows(new)) == rows(old)
    assert all(max(labels) >= 0 for _, labels in rest) == required


def test_a_cache_keeps_its_rows_while_it_is_out_of_the_mix(chats, encode, tmp_path):
    text = encode(texts=["!%&@" * 50], tokenizer=tmp_path / "tokenizer.json")
    old, between, back = loader_of(chats, require_targets=False), loader_of(text), loader_of(chats)
    rows(old, 5)
    between.load_state_dict(saved(old), new_mix=True)
    rows(between, 3)
    back.load_state_dict(saved(between), new_mix=True)
    assert rows(back, 50) == rows(old, 50)
