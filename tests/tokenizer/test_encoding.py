import multiprocessing
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, product

import numpy as np
import pyarrow as pa
import pytest
from support import odd_texts

from mmbpe import DataWarning, Error, Tokenizer, UsageError
from mmbpe.corpus.batch import batch_of
from mmbpe.pretokenize.rules import SplitRules
from mmbpe.tokenizer.encoder import BatchEncoder, end_token
from mmbpe.tokenizer.model import Model


def bare(unit="byte", special=("<eod>", "<pad>"), characters=""):
    rules = SplitRules.from_pattern("gpt2", special, ["<think>"])
    return Model.initial(rules, unit, sorted(map(ord, characters)))


def as_lists(batch):
    return [ids.tolist() for ids in batch]


@pytest.mark.parametrize("unit", ["byte", "unicode"])
def test_any_text_round_trips(unit, small, texts):
    for tokenizer in (small, Tokenizer(bare(unit, characters="abc"))):
        for text in [*texts, "😀\0", "<0x41>", "see <eod> <think>"]:
            assert tokenizer.decode(tokenizer.encode(text)) == text
            assert tokenizer.token_byte_lengths[tokenizer.encode(text)].sum() == len(text.encode())


@pytest.mark.parametrize("text", ["=" * 10**6, " " * 10**6 + "x"], ids=["signs", "spaces"])
def test_one_huge_word_round_trips(text):
    model = bare()
    for half in ("=", "==", "====", " ", "  "):
        model = model.with_merges([(model.find(half), model.find(half))])
    tokenizer = Tokenizer(model)
    ids = tokenizer.encode(text)
    assert len(ids) <= len(text) // 4 + 4
    assert tokenizer.decode(ids) == text


def test_special_tokens_are_plain_text_unless_allowed():
    tokenizer, text = Tokenizer(bare()), "see <eod><pad> <think>"

    def added(**options):
        ids = tokenizer.encode(text, **options)
        assert as_lists(tokenizer.encode_batch([text], **options)) == [ids]
        assert tokenizer.decode(ids) == text
        return [id_ for id_ in ids if id_ < 3]

    assert added() == added(allow_special=set()) == [2]
    assert added(allow_special={"<pad>"}) == [1, 2]
    assert added(allow_special=True) == [0, 1, 2]
    assert tokenizer.token_byte_lengths[:3].tolist() == [0, 0, 7]
    for wrong in ({"<eos>"}, "all", 3):
        with pytest.raises(UsageError, match="allow_special"):
            tokenizer.encode(text, allow_special=wrong)


def test_every_kind_of_batch_gives_the_same_ids(small):
    texts = odd_texts(7, 5000)
    texts[40] = "many words " * 60_000
    expected = [small.encode(text) for text in texts]
    padded = ["x", *texts, "y"]
    for given in (
        *(texts, tuple(texts), iter(texts), np.array(texts, object)),
        *(pa.array(padded, kind)[1:-1] for kind in (pa.string(), pa.large_string())),
        pa.array(padded, pa.string_view())[1:-1],
        pa.array(padded).dictionary_encode()[1:-1],
        pa.chunked_array([texts[:9], [], texts[9:]], pa.string()),
    ):
        batch = small.encode_batch(given)
        assert as_lists(batch) == expected
    assert (len(batch), batch.offsets.dtype, batch[-1].tolist()) == (5000, np.int64, expected[-1])
    assert batch.ids.tolist() == [id_ for ids in expected for id_ in ids]
    with pytest.raises(IndexError):
        batch[5000]


def test_empty_texts_are_documents(small):
    for texts in ([], [""], ["a", "", "b<|endoftext|>c", ""]):
        expected = [small.encode(text, allow_special=True) for text in texts]
        for given in (texts, pa.array(texts)):
            assert as_lists(small.encode_batch(given, allow_special=True)) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("abc", "For one text"),
        (["a", None], "Text 1 must be a str"),
        ([b"a"], "Text 0 must be a str"),
        (pa.array(["a", None]), "null"),
        (pa.array([1]), "not of int64"),
        (pa.table({"text": ["a"]}), "one Arrow column"),
    ],
)
def test_a_wrong_batch_is_refused(given, message, small):
    with pytest.raises(UsageError, match=message):
        small.encode_batch(given)


def test_surrogates(small):
    with pytest.warns(DataWarning, match="surrogates"):
        assert small.encode("a\ud800\ud83d\ude00") == small.encode("a\ufffd😀")
    with pytest.warns(DataWarning, match="surrogates"):
        assert as_lists(small.encode_batch(["\udfff"])) == [small.encode("\ufffd")]


def test_decoding(small):
    ids = small.encode("\U0001f9ff")
    assert small.decode(np.array(ids, np.uint16)) == "\U0001f9ff"
    assert small.decode(ids[:1]) == "\ufffd"
    assert small.decode_bytes(ids[:-1]) == b"\xf0\x9f\xa7"
    for id_ in (-1, small.vocab_size):
        with pytest.raises(UsageError, match=f"no token with the id {id_}"):
            small.decode([5, id_])
    with pytest.raises(UsageError, match="flat"):
        small.decode([[1]])


def test_token_to_id(small):
    (id_,) = small.encode(" the")
    assert {small.token_to_id(token) for token in (" the", b" the", "Ġthe")} == {id_}
    assert small.token_to_id("<|endoftext|>") == small.eos_id == 0
    assert small.token_to_id("no such token") is None
    unicode = Tokenizer(bare("unicode", characters="é"))
    assert [unicode.token_to_id(token) for token in ("é", b"\xe9", "<0xE9>")] == [259, 236, 236]


def test_start_and_end_tokens_go_only_to_a_documents_true_ends():
    tokenizer, rng = Tokenizer(bare()), random.Random(8)
    encoder = BatchEncoder(tokenizer._model, 1 << 20)
    for continued, unfinished, bos, eos, size in product(
        [False, True], [False, True], [None, 1], [None, 0], [1, 2, 5]
    ):
        texts = rng.choices(["", "a b", "<think>", "a<think>b<eod>"], k=size)
        batch = batch_of([t.encode() for t in texts], continued=continued, unfinished=unfinished)
        ids, offsets = encoder.encode_for_storing(batch, allow_special=True, bos=bos, eos=eos)
        for index, (start, end) in enumerate(pairwise(offsets)):
            before = [] if bos is None or (continued and index == 0) else [bos]
            after = [] if eos is None or (unfinished and index == size - 1) else [eos]
            own = tokenizer.encode(texts[index], allow_special=True)
            assert ids[start:end].tolist() == before + own + after


def test_the_end_token():
    assert end_token(bare(special=["<a>", "</s>"]), None) == 1
    assert end_token(bare(special=["<a>", "</s>"]).with_roles(eos="<a>"), None) == 0
    assert end_token(bare(), "<pad>") == 1
    with pytest.raises(Error, match="--eos-token"):
        end_token(bare(), None)
    with pytest.raises(UsageError, match="not a token"):
        end_token(bare(), "<eos>")


def test_threads_share_a_tokenizer(small, texts):
    expected = as_lists(pickle.loads(pickle.dumps(small)).encode_batch(texts))
    with ThreadPoolExecutor(4) as pool:
        batches = [pool.submit(small.encode_batch, texts) for _ in range(8)]
        assert list(pool.map(small.encode, texts)) == expected
        assert all(as_lists(batch.result()) == expected for batch in batches)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods()[:2])
def test_workers_give_the_same_ids(method, small, texts):
    expected = [small.encode(text) for text in texts]
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.map_async(small.encode, texts, len(texts)).get(60) == expected
