"""What the encoder remembers about words never changes their ids."""

import random

import pytest

from mmbpe import Tokenizer
from mmbpe.corpus.batch import batch_of
from mmbpe.tokenizer.encoder import BatchEncoder


def words_of_many_lengths(count):
    """Each comes twice. The lengths lie on both sides of every limit on how a word is kept."""
    rng = random.Random(7)
    lengths = [*range(1, 36), 510, 511, 512, 513]
    syllables = ["the", "in", "er", "tion", "re", "q", "z", "self", "é"]
    words = [
        "".join(rng.choices(syllables, k=length))[:length]
        for length in rng.choices(lengths, k=count)
    ]
    return rng.sample(2 * words, 2 * count)


@pytest.mark.parametrize("cache_bytes", [0, 1 << 24], ids=["often emptied", "roomy"])
def test_the_cache_size_does_not_matter(cache_bytes, train_hf, write_json, hf_ids):
    path = write_json(train_hf())
    text = " ".join(words_of_many_lengths(5000))
    encoder = BatchEncoder(Tokenizer.load(path)._model, cache_bytes)
    ids, _ = encoder.encode(batch_of([text.encode()]), allow_special=False)
    assert [ids.tolist()] == hf_ids(path, [text])


def test_ids_too_large_to_pack(train_hf, write_json, check_ids):
    document = train_hf()
    vocab = document["model"]["vocab"]
    for token in list(vocab)[300::3]:
        vocab[token] += 1 << 20
    path = write_json(document)
    tokenizer = Tokenizer.load(path)
    text = " ".join(words_of_many_lengths(500))
    assert max(tokenizer.encode(text)) > 1 << 20
    check_ids(tokenizer, path, [text])
