"""A saved, retrained or extended tokenizer acts in transformers as its model's own does."""

import inspect
import json
import logging
import re
import shutil

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from support import run_cli
from transformers import AutoTokenizer
from transformers.models.auto import tokenization_auto as auto

import mmbpe
from mmbpe import DataWarning, Error, Tokenizer, UsageError
from mmbpe.tokenizer.formats import hf_classes

GPT2, ROBERTA = "openai-community/gpt2", "FacebookAI/roberta-base"
SMOL, PYTHIA = "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"
T5, WHISPER = "google-t5/t5-small", "openai/whisper-tiny"
CHAT = [{"role": "user", "content": "import os"}, {"role": "assistant", "content": "def f"}]
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
SAMPLES = ["Hello  world's 12345 x", "e\u0301 it'S\n\n 2024", "<think> a<|endoftext|> b", "<pad>"]


def behaviour(tokenizer):
    """All that a model relies on, with each run of ordinary tokens written as one."""
    special = {i: t.content for i, t in tokenizer.added_tokens_decoder.items() if t.special}

    def shape(ids, *columns):
        rows = [(special.get(id_), *rest) for id_, *rest in zip(ids, *columns, strict=True)]
        return [row for row, last in zip(rows, [None, *rows], strict=False) if row != last]

    def shapes(*texts, **options):
        done = tokenizer(
            *texts, return_token_type_ids=True, return_special_tokens_mask=True, **options
        )
        return [shape(*columns) for columns in zip(*done.values(), strict=True)]

    facts = {
        name: getattr(tokenizer, name)
        for name in ("special_tokens_map", "model_max_length", "truncation_side", "padding_side")
    }
    facts["special"] = sorted(tokenizer.all_special_tokens)
    facts["inputs"] = list(tokenizer("a"))
    facts["single"] = shapes(["import os"])
    facts["pair"] = shapes(["import os"], ["def f"])
    facts["cut"] = shapes(["import os " * 20], truncation=True, max_length=8)
    facts["offsets"] = max(tokenizer("a if", return_offsets_mapping=True).offset_mapping)[1]
    if tokenizer.pad_token:
        facts["padded"] = shapes(["a", "import os " * 20], padding=True)
    if tokenizer.chat_template:
        facts["templates"] = tokenizer.chat_template
        facts["chat"] = shape(tokenizer.apply_chat_template(CHAT)["input_ids"])
    return facts


def write(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.fixture
def source(request, train_hf, tmp_path):
    """A Hub name, or a small tokenizer in the layout of a model that does not download."""
    if "/" in request.param:
        return request.param
    oracle = tokenizers.Tokenizer.from_str(json.dumps(train_hf("unicode")))
    spaces = tokenizers.normalizers.Replace(" ", "▁")
    config = {"chat_template": TEMPLATE, "model_max_length": 4096}
    if request.param == "llama2":
        oracle.normalizer = tokenizers.normalizers.Sequence(
            [tokenizers.normalizers.Prepend("▁"), spaces]
        )
        oracle.pre_tokenizer = None
        config |= {"tokenizer_class": "LlamaTokenizer", "pad_token": "<unk>"}
    else:
        oracle.normalizer = spaces
        oracle.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "merged_with_previous")
        oracle.add_special_tokens(["<pad>", "<mask>", "<image>"])
        config |= {"tokenizer_class": "GemmaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
        config["extra_special_tokens"] = {"image_token": "<image>"}
    oracle.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 1)]
    )
    document = json.loads(oracle.to_str())
    return str(write(tmp_path / request.param, tokenizer=document, tokenizer_config=config))


MODELS = [GPT2, ROBERTA, SMOL, PYTHIA, "llama2", "gemma3"]


@pytest.mark.filterwarnings("ignore:.*has no merges.txt")
@pytest.mark.parametrize("source", [*MODELS, WHISPER, T5], indirect=True)
def test_saved_retrained_and_extended_act_as_the_original(source, texts, tmp_path):
    original = AutoTokenizer.from_pretrained(source)
    expected = behaviour(original)
    loaded = Tokenizer.load(source)
    loaded.save(tmp_path / "saved")
    assert behaviour(AutoTokenizer.from_pretrained(tmp_path / "saved")) == expected

    store = mmbpe.ingest(texts=texts[:8], output=tmp_path / "store", template=loaded, workers=1)
    new = mmbpe.train(store, tmp_path / "new", vocab_size=2500, workers=1)
    assert new._model.segmenter.name == loaded._model.segmenter.name
    retrained = behaviour(AutoTokenizer.from_pretrained(tmp_path / "new"))
    assert retrained == expected
    if source != WHISPER:  # whose class cannot
        assert retrained == behaviour(original.train_new_from_iterator([texts[:8]], 600))

    if source not in (GPT2, PYTHIA, WHISPER, T5):  # nothing more to show, or not BPE
        size = loaded.vocab_size + 100
        extended = mmbpe.train(store, vocab_size=size, extend=loaded, workers=1)
        assert behaviour(extended.to_transformers()) == expected


@pytest.mark.filterwarnings("error::mmbpe.DataWarning", "ignore:.*has no merges.txt")
@pytest.mark.parametrize("source", ["llama2", "gemma3"], indirect=True)
def test_tokens_stay_within_words_where_the_base_has_no_split(source, texts, tmp_path, check_ids):
    long = "the cat sat on the mat\n" * 750_000 * source.endswith("llama2")
    store = mmbpe.ingest(texts=[*texts, long], output=tmp_path / "s", template=source, workers=1)
    base = Tokenizer.load(source)
    for extend in (None, base):
        trained = mmbpe.train(store, tmp_path / "new", vocab_size=2000, extend=extend, workers=1)
        new = trained.get_vocab().keys() - base.get_vocab().keys()
        assert len(new) > 500 and not [name for name in new if re.search(r"[^▁\s][▁\n]", name)]
        check_ids(trained, tmp_path / "new/tokenizer.json", texts[:50])
    assert trained._model.rules.splits_like(base._model.rules)


@pytest.mark.parametrize("source", ["llama2"], indirect=True)
def test_a_store_of_the_first_release_takes_its_command_again(source, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("the cat sat")
    options = {"output": tmp_path / "store", "template": source}
    with monkeypatch.context() as patch:
        rules = Tokenizer.load(source)._model.rules
        released = {"rules": rules.to_json(), "defaults": {"unit": "unicode", "eos_token": "</s>"}}
        patch.setattr("mmbpe.store.ingest.rules_and_settings", lambda *_: (rules, released))
        mmbpe.ingest([tmp_path / "a.txt"], **options)
    (tmp_path / "b.txt").write_text("a dog")
    with pytest.warns(DataWarning, match="can span words"):
        store = mmbpe.ingest([tmp_path / "a.txt", tmp_path / "b.txt"], **options)
    assert (store.documents, store.words) == (2, 2)
    assert mmbpe.train(store, vocab_size=272).to_transformers().chat_template == TEMPLATE


def test_new_special_tokens_take_along_what_needs_the_old(tmp_path):
    with pytest.warns(DataWarning, match="post-processor is left out, because it needs </s>"):
        store = mmbpe.ingest(texts=["abab"], output=tmp_path / "s", template=ROBERTA, special="<s>")
    trained = mmbpe.train(store, vocab_size=258).to_transformers()
    assert trained.special_tokens_map == {"bos_token": "<s>", "cls_token": "<s>"}
    assert len(trained) == 258 and len(trained("ab").input_ids) == 1


def test_a_new_tokenizer_gets_its_conventions_from_options(tmp_path):
    store = mmbpe.ingest(texts=["import os def f"], output=tmp_path / "store")
    options = ["--chat-template", "chatml", "--auto-bos", "--auto-eos", "--max-length", 6]
    arguments = ["train", store.path, "-o", tmp_path / "new", "--vocab-size", 265, *options]
    assert "--bos-token" in run_cli(*arguments, status=2).stderr
    run_cli(*arguments, "--bos-token", "<s>")
    new = AutoTokenizer.from_pretrained(tmp_path / "new")
    ids = new("import os def f", truncation=True).input_ids
    assert (len(ids), ids[0], ids[-1]) == (6, new.bos_token_id, new.eos_token_id)
    ours = Tokenizer.load(tmp_path / "new").encode("os", add_special_tokens=True)
    assert ours == new("os").input_ids
    chat = new.apply_chat_template(CHAT, return_assistant_tokens_mask=True)
    assert new.decode(chat.input_ids) == (
        "<|im_start|>user\nimport os<|im_end|>\n<|im_start|>assistant\ndef f<|im_end|>\n"
    )
    assert new.convert_ids_to_tokens(chat.input_ids[0]) == "<|im_start|>"
    learned = [i for i, mask in zip(chat.input_ids, chat.assistant_masks, strict=True) if mask]
    assert new.decode(learned) == "def f<|im_end|>"

    (tmp_path / "chat.jinja").write_text("{% for m in messages %}<|user|>{% endfor %}")
    options = {"vocab_size": 260, "chat_template": tmp_path / "chat.jinja"}
    with pytest.raises(UsageError, match=r"Add --special '<\|user\|>'"):
        mmbpe.train(store, **options)
    trained = mmbpe.train(store, special="<|user|>", **options)
    assert trained.to_transformers().apply_chat_template(CHAT, tokenize=False) == "<|user|>" * 2
    with pytest.raises(UsageError, match="takes a file"):
        mmbpe.train(store, vocab_size=260, chat_template=TEMPLATE)


@pytest.mark.parametrize("templates", [TEMPLATE, {"default": TEMPLATE, "tool_use": "{{ tools }}"}])
def test_templates_in_files_are_kept_and_replaced(templates, small, tmp_path):
    theirs = small.to_transformers()
    theirs.chat_template = templates
    theirs.save_pretrained(tmp_path / "theirs")
    Tokenizer.load(tmp_path / "theirs").save(tmp_path / "ours")
    assert AutoTokenizer.from_pretrained(tmp_path / "ours").chat_template == templates
    for folder in (tmp_path / "ours", tmp_path / "theirs"):
        small.save(folder, overwrite=folder.name == "theirs")
        assert AutoTokenizer.from_pretrained(folder).chat_template is None


@pytest.mark.parametrize("source", [ROBERTA, "llama2"], indirect=True)
def test_loaded_objects_are_taken_as_they_behave(source, tmp_path, caplog):
    theirs = AutoTokenizer.from_pretrained(source)
    theirs.add_tokens(["<think>"])
    theirs.padding_side = "left"
    theirs(SAMPLES, padding=True, truncation=True, max_length=5)
    ours = Tokenizer.load(theirs)
    assert not caplog.text
    assert behaviour(ours.to_transformers()) == behaviour(theirs)
    for text in SAMPLES:
        ids = ours.encode(text, allow_special=True, add_special_tokens=True)
        assert ids == theirs(text).input_ids
    assert Tokenizer.load(theirs.backend_tokenizer).fingerprint == ours.fingerprint
    cache = mmbpe.encode(texts=SAMPLES[:1], tokenizer=theirs, cache_dir=tmp_path / "caches")
    ids, end = theirs(SAMPLES[0]).input_ids, theirs.eos_token_id
    assert cache[0].tolist() == ids + [end] * (ids[-1] != end)


@pytest.mark.parametrize("source", [GPT2, SMOL, "llama2", "gemma3"], indirect=True)
def test_users_are_told_where_a_class_rebuilds_the_rules(source, caplog):
    with caplog.at_level(logging.INFO, "mmbpe"):
        ours = Tokenizer.load(source)
    theirs = AutoTokenizer.from_pretrained(source)
    agree = all(
        ours.encode(text, allow_special=True) == theirs.encode(text, add_special_tokens=False)
        for text in ["a  1", " a</s>b", *SAMPLES]
    )
    assert ("gives other ids" in caplog.text) != agree


def test_the_note_on_transformers_is_only_for_those_who_get_ids(tmp_path, caplog):
    assert "gives other ids" in run_cli("show", "-t", SMOL, "a  1").stderr
    assert not run_cli("info", SMOL).stderr
    mmbpe.ingest(texts=["a"], output=tmp_path, template=SMOL, workers=1)
    assert "gives other ids" not in caplog.text
    for _ in range(2):  # the one that builds is told, and not the one that finds
        mmbpe.encode(texts=["a"], tokenizer=SMOL, cache_dir=tmp_path / "caches")
        assert caplog.text.count("gives other ids") == 1


THINK = {"content": "<think>", "special": False, "rstrip": True, "normalized": False}
SIDE_FILES = [
    {"tokenizer_config": {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}},
    {"tokenizer_config": {"tokenizer_class": "GPT2TokenizerFast", "pad_token": "<pad>"}},
    {"config": {"model_type": "gpt2"}, "added_tokens": {"<think>": 900}},
    {"config": {"model_type": "gpt2"}, "special_tokens_map": {"pad_token": {"content": "<pad>"}}},
    {
        "tokenizer_config": {
            "tokenizer_class": "GPT2Tokenizer",
            "added_tokens_decoder": {
                "0": {"content": "<|endoftext|>", "special": True, "rstrip": True},
                "900": THINK,
            },
            "additional_special_tokens": ["<extra>"],
        }
    },
]
CLASSES_ALONE = [
    {"tokenizer_config": {"tokenizer_class": f"{name}Tokenizer", **more}}
    for name, more in [
        ("Qwen2", {}),
        ("Qwen2", {"add_prefix_space": True}),
        ("GPTNeoX", {}),
        ("GPT2", {"add_bos_token": True}),
        ("Roberta", {}),
        ("Blenderbot", {}),
        ("Deberta", {}),
    ]
]


@pytest.mark.parametrize(
    ("has_json", "files"),
    [*((True, f) for f in SIDE_FILES), *((False, f) for f in SIDE_FILES + CLASSES_ALONE)],
)
def test_side_files_give_the_ids_of_auto_tokenizer(has_json, files, train_hf, texts, tmp_path):
    document = train_hf()
    write(tmp_path, vocab=document["model"]["vocab"], **files)
    merges = [" ".join(pair) for pair in document["model"]["merges"]]
    (tmp_path / "merges.txt").write_text("\n".join(["#version: 0.2", *merges]))
    if has_json:
        write(tmp_path, tokenizer=document)
    ours, theirs = Tokenizer.load(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert ours.get_vocab() == theirs.get_vocab()
    for text in [*SAMPLES, *texts[-100:]]:
        ids = ours.encode(text, allow_special=True, add_special_tokens=True)
        assert ids == theirs(text).input_ids, text
    assert behaviour(ours.to_transformers()) == behaviour(theirs)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"tokenizer_class": "CohereTokenizer"}, "CohereTokenizer"),
        ({"tokenizer_class": "GPT2Tokenizer", "auto_map": {"AutoTokenizer": ["a.B"]}}, "auto_map"),
        ({"fast_tokenizer_files": ["tokenizer.4.0.json"]}, "fast_tokenizer_files"),
    ],
)
def test_what_is_not_known_is_refused_by_name(config, name, tmp_path):
    shutil.copy(hf_hub_download(GPT2, "merges.txt"), write(tmp_path, tokenizer_config=config))
    with pytest.raises(Error, match=name):
        Tokenizer.load(tmp_path)


def test_the_table_of_classes_is_that_of_transformers():
    for name, ours in hf_classes.CLASSES.items():
        theirs = auto.tokenizer_class_from_name(name)
        defaults = inspect.signature(theirs.__init__).parameters
        for role, token in ours.roles.items():
            assert defaults[role].default == token, (name, role)
        assert theirs.padding_side == ours.settings.get("padding_side", "right"), name
    for model_type, name in hf_classes.CLASS_OF_MODEL_TYPE.items():
        assert (
            hf_classes.CLASSES[auto.TOKENIZER_MAPPING_NAMES[model_type]] is hf_classes.CLASSES[name]
        )
    for model_type in hf_classes.GENERIC_MODEL_TYPES:
        assert auto.TOKENIZER_MAPPING_NAMES[model_type].endswith("Backend"), model_type
