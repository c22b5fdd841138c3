"""Spills give back the rows of the partitions that are asked for, or name their damage."""

import numpy as np
import pytest

import mmbpe
from mmbpe.runtime.integrity import StoredFormat
from mmbpe.runtime.spill import PARTITIONS, append_run, read_blocks

KIND = StoredFormat("test spill", 1, "Make it again.")


def write(path, *runs):
    with path.open("wb") as file:
        for hashes in runs:
            append_run(file, hashes, lambda rows, hashes=hashes: hashes[rows].tobytes(), 512)


def read(path, partitions=range(PARTITIONS)):
    blocks = read_blocks(path, partitions, KIND)
    rows = (np.frombuffer(data, np.uint64)[first:last].tolist() for data, first, last in blocks)
    return sorted(row for block in rows for row in block)


def random_hashes(count, bits=64):
    return np.random.default_rng(count).integers(0, 1 << bits, count, np.uint64)


def test_a_range_holds_exactly_its_rows(tmp_path):
    runs = [*map(random_hashes, (0, 1, 700, 150_000)), random_hashes(40_000, bits=57)]
    write(tmp_path / "spill", *runs)
    hashes = np.sort(np.concatenate(runs))
    for start, stop in ((0, 256), (0, 1), (1, 2), (255, 256), (17, 90), (5, 5)):
        expected = hashes[(hashes >> 56 >= start) & (hashes >> 56 < stop)]
        assert read(tmp_path / "spill", range(start, stop)) == expected.tolist()


def test_damage_is_named(tmp_path):
    path = tmp_path / "spill"
    write(path, random_hashes(600), random_hashes(3))
    whole = path.read_bytes()
    for place in [*range(16), *range(16, len(whole), 61), len(whole) - 1]:
        flipped = bytearray(whole)
        flipped[place] ^= 1 << place % 8
        for damaged in (flipped, whole[: place or 1]):
            path.write_bytes(damaged)
            with pytest.raises(mmbpe.Error, match="spill is damaged"):
                read(path)
    path.unlink()
    with pytest.raises(mmbpe.Error, match="missing"):
        read(path)
