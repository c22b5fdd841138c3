"""`TokenCache` and `BlockDataset`."""

import multiprocessing
import operator
import pickle
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from cache.caches import EOT, documents, expected_ids, flat, segments_in, write_jsonl
from support import real_texts

import mmbpe

TEXTS = documents(11, 100)


@pytest.fixture
def cache(encode, tmp_path, small_tasks):
    return encode([write_jsonl(tmp_path / "a.jsonl", TEXTS)])


def check_slices(cache, expected):
    rng, size = random.Random(0), len(expected)
    for _ in range(200):
        start, stop = (rng.choice([None, rng.randint(-size - 5, size + 5)]) for _ in range(2))
        part = slice(start, stop, rng.choice([None, None, 1, 7, -1, -300]))
        assert np.array_equal(cache.tokens[part], expected[part])
        index = rng.randrange(-size, size)
        assert cache.tokens[index] == expected[index]
    assert list(cache.tokens) == expected.tolist()


def test_tokens_slice_as_an_array_does(cache, oracle):
    check_slices(cache, flat(expected_ids(oracle, TEXTS)))
    assert cache[-1].tolist() == expected_ids(oracle, TEXTS[-1:])[0]
    with pytest.raises(IndexError):
        cache[len(TEXTS)]
    with pytest.raises(IndexError):
        cache.tokens[-len(cache.tokens) - 1]


def test_compressed_blocks_slice_alike(encode, oracle, root):
    cache = encode(texts=real_texts(10), compress=True)
    assert len(cache.tokens) > 40_000 and segments_in(root)[0].stat().st_size < len(cache.tokens)
    check_slices(cache, flat(expected_ids(oracle, real_texts(10))))


def test_byte_lengths_add_up_to_the_text(cache, oracle):
    opened = mmbpe.TokenCache.open(cache.path)
    assert opened.token_byte_lengths[opened.tokens[:]].sum() == len("".join(TEXTS).encode())
    assert (opened.eos_id, opened.vocab_size) == (oracle.token_to_id(EOT), 500)


def test_threads_read_side_by_side(cache, oracle):
    with ThreadPoolExecutor(4) as threads:
        found = threads.map(lambda index: cache[index].tolist(), [*range(len(cache))] * 10)
    assert list(found) == expected_ids(oracle, TEXTS) * 10


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_child_processes_read_the_same(cache, method):
    expected = [cache[index].tolist() for index in range(0, len(cache), 10)]
    assert len(pickle.dumps(cache)) < 500
    with multiprocessing.get_context(method).Pool(2) as pool:
        found = pool.starmap(operator.getitem, [(cache, i) for i in range(0, len(cache), 10)])
    assert [ids.tolist() for ids in found] == expected


def test_300_segments_need_few_descriptors(encode, tmp_path, small_tasks, root):
    inputs = [write_jsonl(tmp_path / f"{number}.jsonl", [str(number)]) for number in range(300)]
    cache = encode(inputs)
    assert len(segments_in(root)) == 300
    script = (
        "import resource, sys, mmbpe; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64));"
        "caches = [mmbpe.TokenCache.open(sys.argv[1]) for _ in range(5)];"
        "print(sum(len(ids) for cache in caches for ids in cache))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, cache.path])
    assert int(output) == 5 * len(cache.tokens)


@pytest.mark.parametrize("block_size", [1, 50, 3000, 10**6])
def test_blocks_tile_the_tokens(cache, oracle, block_size):
    ids = flat(expected_ids(oracle, TEXTS))
    dataset = pickle.loads(pickle.dumps(mmbpe.BlockDataset(cache, block_size=block_size)))
    assert len(dataset) == (len(ids) - 1) // block_size
    for number, (inputs, targets) in enumerate(dataset):
        block = ids[number * block_size :][: block_size + 1].tolist()
        assert (inputs.tolist(), targets.tolist()) == (block[:-1], block[1:])
        assert inputs.dtype == targets.dtype == np.int64


def test_the_example_model_learns(encode):
    example = Path(__file__).parents[2] / "examples/train_tiny_model.py"
    command = [sys.executable, example, encode(texts=real_texts(5)).path, "--steps", "40"]
    losses = re.findall(r"loss ([\d.]+)", subprocess.check_output(command, text=True))
    assert float(losses[-1]) < float(losses[0]) - 0.7
