import json
import logging

import pytest
import tokenizers

from mmbpe import DataWarning, Tokenizer, UsageError
from mmbpe.pretokenize.rules import SplitRules
from mmbpe.tokenizer.token_names import BYTE_NAMES
from mmbpe.training.start import base_for_extension

RULES = SplitRules.from_pattern("cl100k", ["<|endoftext|>", "<new>"])


@pytest.fixture
def end_token_last(train_hf, write_json):
    """As GPT-2, with a post-processor that names the end token's id."""
    document = train_hf()
    vocab = document["model"]["vocab"]
    vocab.update({name: (id_ - 1) % 900 for name, id_ in vocab.items()})
    document["added_tokens"][0]["id"] = 899
    oracle = tokenizers.Tokenizer.from_str(json.dumps(document))
    oracle.post_processor = tokenizers.processors.TemplateProcessing(
        "$A <|endoftext|>", special_tokens=[("<|endoftext|>", 899)]
    )
    return Tokenizer.load(write_json(json.loads(oracle.to_str())))._model


def test_ids_stay_and_new_merges_take_effect(end_token_last, check_ids, texts, tmp_path):
    base = base_for_extension(end_token_last, RULES, None)
    assert base.names == (*end_token_last.names, "<new>")
    assert base.rules.splits_like(RULES)
    assert base.spellings()[899:] == [b"", b""]
    assert {b"<new>", b" the"} <= base.taken_spellings()
    tokenizer = Tokenizer(base.with_merges([(base.find("Q"), base.find("J")), (901, 901)]))
    assert tokenizer.encode("QJQJQJ<new>", allow_special=True) == [902, 901, 900]
    tokenizer.save(tmp_path)
    check_ids(tokenizer, tmp_path / "tokenizer.json", [*texts, "QJQJQJ<new><|endoftext|>"])


def test_a_token_above_dropped_merges_moves_down(end_token_last, caplog, tmp_path):
    with caplog.at_level(logging.INFO):
        base = base_for_extension(end_token_last, RULES, 100)
    assert "<|endoftext|> from id 899 to 356" in caplog.text
    assert base.names == (*end_token_last.names[:356], "<|endoftext|>", "<new>")
    assert (base.bpe().merges == end_token_last.bpe().merges[:100]).all()
    Tokenizer(base).save(tmp_path)
    assert tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode("").ids == [356]
    with pytest.raises(UsageError, match="643 merges"):
        base_for_extension(end_token_last, RULES, 644)


def test_ids_out_of_merge_order_leave_holes(train_hf, write_json, check_ids, texts, tmp_path):
    document = train_hf()
    vocab = document["model"]["vocab"]
    vocab.update({name: -id_ % 900 for name, id_ in vocab.items()})
    model = Tokenizer.load(write_json(document))._model
    with pytest.warns(DataWarning, match="543 ids unused"):
        base = base_for_extension(model, RULES, 100)
    assert all(vocab[name] == id_ for name, id_ in base.ids.items() if name != "<new>")
    Tokenizer(base).save(tmp_path)
    check_ids(Tokenizer.load(tmp_path), tmp_path / "tokenizer.json", [*texts, "<new>"])


def test_the_end_token_stays(train_hf, write_json):
    model = Tokenizer.load(write_json(train_hf("pieces")))._model
    assert Tokenizer(base_for_extension(model, RULES, None)).eos_id == model.ids["</s>"]


def test_missing_bytes_get_ids(train_hf, write_json):
    document = train_hf()
    document["model"]["vocab"]["unused"] = document["model"]["vocab"].pop(BYTE_NAMES[4])
    model = Tokenizer.load(write_json(document))._model
    base = base_for_extension(model, RULES, None)
    assert (model.byte_coverage, base.byte_coverage) == (255, 256)
    assert Tokenizer(base).encode("\x04") == [901]


@pytest.mark.filterwarnings("ignore:.*has no merges.txt")
def test_sentencepiece_style_gains_characters(train_hf, write_json, check_ids, texts, tmp_path):
    model = Tokenizer.load(write_json(train_hf("pieces")))._model
    base = base_for_extension(model, model.rules, None, [ord("a"), ord("ก")])
    tokenizer = Tokenizer(base.with_merges([(base.find("▁"), 900)]))
    assert tokenizer.encode("ก กก") == [901, 901, 900]
    tokenizer.save(tmp_path)
    check_ids(tokenizer, tmp_path / "tokenizer.json", [*texts, "ก กก"])
