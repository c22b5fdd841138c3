"""What the encoder remembers about words never changes their ids."""

import random

import pytest
from tokenizers.pre_tokenizers import ByteLevel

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


def test_ids_of_more_than_16_bits(train_hf, write_json, check_ids):
    document = train_hf()
    vocab = document["model"]["vocab"]
    for token in list(vocab)[300::3]:
        vocab[token] += 1 << 20
    path = write_json(document)
    tokenizer = Tokenizer.load(path)
    text = " ".join(words_of_many_lengths(500))
    assert max(tokenizer.encode(text)) > 1 << 20
    check_ids(tokenizer, path, [text])


def test_only_a_whole_word_is_looked_up_without_merging(train_hf, write_json, check_ids):
    """The cutter finds such tokens as parts of long words, and could cut the long ones apart."""
    rng = random.Random(3)
    letters = "ᚠᚢᚦᚨ"
    words = ["".join(rng.choices(letters, k=rng.randint(1, 9))) for _ in range(300)]
    document = train_hf()
    model, names = document["model"], ByteLevel(add_prefix_space=False, use_regex=False)

    def name_of(word):
        return names.pre_tokenize_str(word)[0][0]

    for lead, middle, last in map(name_of, letters):
        # No cut falls within a letter, yet no merge makes one.
        for pair in ([lead, middle], [middle, last]):
            if "".join(pair) not in model["vocab"]:
                model["vocab"]["".join(pair)] = len(model["vocab"])
                model["merges"].append(pair)
    for word in [letters[0], *words[:60]]:
        model["vocab"].setdefault(name_of(word), len(model["vocab"]))
    model["ignore_merges"] = True
    path = write_json(document)
    check_ids(Tokenizer.load(path), path, [*words, "\n".join(words)])
