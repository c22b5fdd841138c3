"""A bit that rots gives an error that names the file, and never another id, mask or bound."""

import json
import os
import zlib

import numpy as np
import pytest
from cache.caches import documents, segments_in
from cache.test_views import view_of

import mmbpe


def contents(cache):
    return [(cache[k].tolist(), cache.loss_mask(k).tolist()) for k in range(len(cache))]


def rewrite(path, data):
    """As rot does it, which leaves the file's time alone."""
    was = path.stat()
    path.write_bytes(data)
    os.utime(path, ns=(was.st_atime_ns, was.st_mtime_ns - 10**9))


@pytest.mark.parametrize("kind", ["plain", "compressed", "view"])
def test_no_flipped_bit_is_read(encode, root, masked, kind):
    cache = encode(texts=documents(1, 30), allow_special=False, compress=kind == "compressed")
    (path,) = segments_in(root)
    if kind == "view":
        cache = view_of([cache], [*range(len(cache))] * 8)
        path = cache.path / "documents.bin"
    right, sound, chance, unnoticed = (
        contents(cache),
        path.read_bytes(),
        np.random.default_rng(0),
        0,
    )
    for place in [*chance.integers(len(sound), size=60), *range(len(sound) - 400, len(sound), 9)]:
        rotten = bytearray(sound)
        rotten[place] ^= 1 << int(chance.integers(8))
        rewrite(path, rotten)
        try:
            assert contents(mmbpe.TokenCache.open(cache.path)) == right
            unnoticed += 1  # it was a check that no read needs
        except mmbpe.Error as error:
            assert f"{path} is damaged" in str(error)
    assert unnoticed < 5


def test_a_sound_segment_fails_in_the_place_of_another(encode, root, tmp_path):
    cache = encode(texts=["a b c"] * 2000)
    encode(texts=["a c b"] * 2000, cache_dir=tmp_path / "other")
    (path,), (other,) = segments_in(root), segments_in(tmp_path / "other")
    assert path.stat().st_size == other.stat().st_size
    loader = mmbpe.Loader(cache, batch_size=2, block_size=8)
    rewrite(path, other.read_bytes())
    with pytest.raises(mmbpe.Error, match=f"{path.name} is damaged: its bytes"):
        next(loader)


def test_the_checks_are_as_the_manual_says(encode, root):
    cache = encode(texts=documents(2, 400), allow_special=False)
    (about,) = json.loads((cache.path / "manifest.json").read_text())["segments"]
    data, at = segments_in(root)[0].read_bytes(), about["checks_at"]
    crcs = [0]
    for part in (data[:at], data[at + about["checks_size"] :]):
        for start in range(0, len(part), 1024):
            crcs.append(zlib.crc32(part[start : start + 1024], crcs[-1]))
    assert crcs[-1] == about["crc"]
    assert (np.frombuffer(data, "<u4", len(crcs), at) ^ crcs[-1]).tolist() == crcs
