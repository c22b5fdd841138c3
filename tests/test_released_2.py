"""What 0.2.0 wrote still opens, and is still found. released/2 is never made again."""

import json
import shutil
from pathlib import Path

import pytest
import released_inputs
import tokenizers
import xxhash
from click.testing import CliRunner
from released_inputs import texts_in
from stores import counts_in, expected_counts, files_in

import mmbpe
from mmbpe.chat.encoder import ChatEncoder
from mmbpe.cli import commands

FROZEN = Path(__file__).parent / "released/2"
FACTS, LOADERS, NAMES = (
    json.loads((FROZEN / f"{name}.json").read_bytes()) for name in ("facts", "loaders", "names")
)

pytestmark = pytest.mark.filterwarnings("ignore::mmbpe.DataWarning")


@pytest.fixture
def second(tmp_path):
    """`store` and `stopped.store` are of inputs/folder, and the tokenizers of `store`."""
    return Path(shutil.copytree(FROZEN, tmp_path / "2"))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = Path(shutil.copytree(FROZEN / "inputs", tmp_path_factory.mktemp("2") / "inputs"))
    released_inputs.write_long_files(folder)
    return folder


def cache_in(second, name):
    return mmbpe.TokenCache.open(second / "caches" / FACTS["caches"][name])


def test_every_file_is_sound(second):
    folders = ["store", "groups/de", "groups/en", "bpe", "unigram", "portable"]
    for folder in folders + [f"caches/{name}" for name in FACTS["caches"].values()]:
        for command in ("verify", "info"):
            assert CliRunner().invoke(commands, [command, str(second / folder)]).exit_code == 0


def test_a_store_opens_and_grows(second):
    folder = second / "inputs/folder"
    assert counts_in(second / "store") == expected_counts(texts_in(folder))
    grown = mmbpe.ingest(folder, second / "store", texts=["the dog"], pattern="gpt2")
    assert counts_in(grown) == expected_counts([*texts_in(folder), "the dog"])


def test_stores_by_language_open_and_grow(second):
    path, more = second / "inputs/languages.jsonl", [{"text": "der Hund", "language": "de"}]
    rows = released_inputs.rows_in(path) + more
    stores = mmbpe.ingest(path, second / "groups", texts=more, pattern="gpt2", group_by="language")
    assert {value: counts_in(store) for value, store in stores.items()} == {
        value: expected_counts([row["text"] for row in rows if row["language"] == value])
        for value in ("de", "en")
    }


def test_a_stopped_ingest_goes_on(second, small_tasks, caplog):
    """It had counted three text files, and two pieces of the fourth file."""
    with caplog.at_level("INFO"):
        store = mmbpe.ingest(second / "inputs/folder", second / "stopped.store", pattern="gpt2")
    assert "Skipped 3 files" in caplog.text
    assert (counts_in(store), store.documents) == (counts_in(second / "store"), 150)


def test_a_stopped_training_goes_on(second, caplog):
    with caplog.at_level("INFO", "mmbpe"):
        resumed = mmbpe.train(second / "store", vocab_size=300, work_dir=second / "work")
    assert "Resuming after 15 merges" in caplog.text
    assert resumed.fingerprint == mmbpe.train(second / "store", vocab_size=300).fingerprint


@pytest.mark.parametrize("name", ["bpe", "unigram"])
def test_a_tokenizer_opens(name):
    ours = mmbpe.Tokenizer.load(FROZEN / name)
    theirs = tokenizers.Tokenizer.from_file(str(FROZEN / name / "tokenizer.json"))
    assert ours.fingerprint == FACTS["fingerprints"][name]
    for text in texts_in(FROZEN / "inputs/folder"):
        assert ours.encode(text, add_special_tokens=True) == theirs.encode(text).ids


def test_a_plain_cache_opens_and_is_found(second):
    tokenizer, folder = mmbpe.Tokenizer.load(second / "bpe"), second / "inputs/folder"
    cache = cache_in(second, "plain")
    before = files_in(cache.path)
    assert [ids.tolist() for ids in cache] == [
        [*tokenizer.encode(text), tokenizer.eos_id] for text in texts_in(folder)
    ]
    assert cache.source(149).record == 146
    found = mmbpe.encode(folder, tokenizer, cache_dir=second / "caches", add_bos=False)
    assert (found.path, files_in(cache.path)) == (cache.path, before)


def test_the_options_for_the_old_results_find_the_old_caches(second):
    def encode(name, **options):
        path, root = second / "inputs" / name, second / "caches"
        return mmbpe.encode(path, second / "bpe", cache_dir=root, add_bos=False, **options)

    for _ in range(2):
        assert encode("splits", split="all").path.name == FACTS["caches"]["splits"]
        assert encode("alpaca.jsonl", column="output").path.name == FACTS["caches"]["alpaca"]
        assert len(encode("splits")) == 20
        assert len(encode("alpaca.jsonl").tokens) > len(cache_in(second, "alpaca").tokens)
    loader = mmbpe.Loader(
        [cache_in(second, "plain"), encode("alpaca.jsonl")], **LOADERS["mix"]["options"]
    )
    with pytest.raises(mmbpe.Error, match="caches"):
        loader.load_state_dict(LOADERS["mix"]["state"])


def test_an_old_cache_takes_a_column(second):
    path, options = second / "inputs/alpaca.jsonl", {"column": "output", "add_bos": False}
    cache = mmbpe.encode(
        path, second / "bpe", cache_dir=second / "caches", keep="instruction", **options
    )
    assert cache.path.name == FACTS["caches"]["alpaca"]
    rows = released_inputs.rows_in(path)
    assert cache.column("instruction").to_pylist() == [row["instruction"] for row in rows]


def test_a_chat_cache_and_its_export_open(second):
    tokenizer = mmbpe.Tokenizer.load(second / "bpe")
    chats = released_inputs.rows_in(second / "inputs/chats.jsonl")
    answers = [
        "".join(f"{message['content']}<|im_end|>" for message in chat["messages"][1::2])
        for chat in chats
    ]
    for cache in (cache_in(second, "chat"), mmbpe.TokenCache.open(second / "portable")):
        learned = [tokenizer.decode(ids[cache.loss_mask(n)]) for n, ids in enumerate(cache)]
        assert learned == answers


def test_an_old_state_fits_a_chat_cache_only_with_the_same_ids_and_mask(second, monkeypatch):
    saved = LOADERS["packing"]

    def resumed(folder):
        path, root = second / "inputs/chats.jsonl", second / folder
        cache = mmbpe.encode(path, second / "bpe", chat=True, cache_dir=root, workers=1)
        mmbpe.Loader([cache], **saved["options"]).load_state_dict(saved["state"])
        return cache

    shutil.copytree(second / "caches", second / "copy")
    assert resumed("caches").path == cache_in(second, "chat").path
    assert resumed("fresh").path.name == FACTS["caches"]["chat"]
    encode = ChatEncoder.encode

    def with_another_mask(*arguments):
        (encoded := encode(*arguments)).mask[0] = True
        return encoded

    monkeypatch.setattr(ChatEncoder, "encode", with_another_mask)
    with pytest.raises(mmbpe.Error, match="caches"):
        resumed("copy")


def test_chats_that_now_give_another_mask_get_another_name(second):
    """Each name is the one that 0.2.0 gave, and so its loader states hold."""

    def name_of(**marks):
        answers = [{"role": "assistant", "content": "a", **own} for own in (marks, {})]
        question = {"role": "user", "content": "b"}
        record = {"messages": [question, answers[0], question, answers[1]]}
        (path := second / "marked.jsonl").write_bytes(json.dumps(record).encode())
        return mmbpe.encode(path, second / "bpe", chat=True, cache_dir=second / "new").path.name

    assert name_of(weight=0).endswith("96f278789fd50929f511338f")
    assert not name_of(loss=False).endswith("ab06f995fe5bd07ed275a729")


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_goes_on_in_its_order(second, name):
    saved = LOADERS[name]
    loader = mmbpe.Loader([cache_in(second, each) for each in saved["caches"]], **saved["options"])
    loader.load_state_dict(saved["state"])
    for batch in saved["batches"]:
        assert [part.tolist() for part in next(loader)] == batch


@pytest.mark.parametrize("frozen", NAMES, ids=lambda frozen: json.dumps(frozen["call"]))
def test_a_cache_keeps_its_name(frozen, inputs, tmp_path, monkeypatch):
    call = {"add_bos": False} | frozen["call"]
    if piece_bytes := call.pop("piece_bytes", None):
        monkeypatch.setattr("mmbpe.corpus.formats.format.PIECE_BYTES", piece_bytes)
    cache = released_inputs.encode(call, inputs, FROZEN / "bpe", tmp_path, monkeypatch)
    ids = xxhash.xxh3_64_hexdigest(cache.tokens[:].tobytes())
    assert (len(cache), ids) == (frozen["documents"], frozen["ids"])
    # A stream of chats has to be encoded again in any case, to know that its cache is right.
    assert cache.path.name == frozen["name"] or call.keys() >= {"chat", "texts"}
