"""The saved folder, the exports, and what other tools make of them."""

import itertools
import json
import os
import subprocess
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import tiktoken
import tokenizers
from tiktoken.load import load_tiktoken_bpe

from mmbpe import DataWarning, Error, Tokenizer, UsageError
from mmbpe.pretokenize.presets import PRESETS
from mmbpe.pretokenize.rules import MarkSpaces, Prepend, Replace, SplitRules, Transform
from mmbpe.runtime.files import require_writable_folder
from mmbpe.tokenizer.exporting import export_tokenizer
from mmbpe.tokenizer.formats.hf_rules import split_before
from mmbpe.tokenizer.model import Model
from mmbpe.tokenizer.tokenizer_info import verify_tokenizer

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*has no merges.txt")

FILES = ["merges.txt", "meta.json", "tokenizer.json", "tokenizer_config.json", "vocab.json"]
SPECIAL = ["<|endoftext|>", "<pad>"]
GPT2 = SplitRules.from_pattern("gpt2", SPECIAL)
RULES = {
    **{name: SplitRules.from_pattern(name, SPECIAL, ["<think>"]) for name in PRESETS},
    "prefix": replace(GPT2, steps=(MarkSpaces(" ", "always"), *GPT2.steps)),
    "llama 2": replace(GPT2, normalizers=(Prepend("▁"), Replace(" ", "▁")), steps=()),
    "metaspace": replace(GPT2, steps=(MarkSpaces("▁", "first"), split_before("▁"))),
    "nfkc": replace(GPT2, normalizers=(Transform("NFKC"), Transform("Lowercase"))),
}
ENCODE_WITH_TOKENIZERS_1 = """
import json, sys, tokenizers
paths, texts = json.load(sys.stdin)
compiled = [tokenizers.Tokenizer.from_file(path).compile() for path in paths]
ids = [[list(t.encode(text, add_special_tokens=False).ids) for text in texts] for t in compiled]
print(json.dumps(ids))
"""


def made(rules=GPT2, unit="byte"):
    """A few merges, some of which hold a space, LF or CR."""
    model = Model.initial(rules, unit, sorted(map(ord, "the \r\n▁")))
    for left, right in [("t", "h"), ("th", "e"), (" ", "the"), (" ", " "), ("\r", "\n")]:
        model = model.with_merges([(model.find(left), model.find(right))])
    return Tokenizer(model.with_roles(pad="<pad>"), meta={"settings": {"vocab_size": 7}})


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def saved(tmp_path):
    made().save(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize("unit", ["byte", "unicode"])
@pytest.mark.parametrize("name", RULES)
def test_hugging_face_reads_what_is_saved(name, unit, texts, check_ids, tmp_path):
    tokenizer, texts = made(RULES[name], unit), [*texts[-60:], "a<pad> the<think>\r\n"]
    tokenizer.save(tmp_path)
    check_ids(tokenizer, tmp_path / "tokenizer.json", texts)
    assert Tokenizer.load(tmp_path).fingerprint == tokenizer.fingerprint
    oracle = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    for ids in map(tokenizer.encode, texts):
        assert tokenizer.decode(ids) == oracle.decode(ids)


@pytest.mark.skipif("TOKENIZERS_1_PYTHON" not in os.environ, reason="needs TOKENIZERS_1_PYTHON")
def test_tokenizers_1_reads_what_is_saved(texts, tmp_path):
    texts = [*texts[-200:], "a<pad> the<think>\r\n"]
    ours = {(name, unit): made(RULES[name], unit) for name in RULES for unit in ("byte", "unicode")}
    for (name, unit), tokenizer in ours.items():
        tokenizer.save(tmp_path / name / unit)
    paths = [str(tmp_path.joinpath(*key, "tokenizer.json")) for key in ours]
    command = [os.environ["TOKENIZERS_1_PYTHON"], "-c", ENCODE_WITH_TOKENIZERS_1]
    output = subprocess.check_output(command, input=json.dumps([paths, texts]), text=True)
    for (key, tokenizer), theirs in zip(ours.items(), json.loads(output), strict=True):
        assert [tokenizer.encode(text, allow_special=True) for text in texts] == theirs, key


@pytest.mark.filterwarnings("ignore")
def test_transformers_reads_what_is_saved(texts, tmp_path):
    from transformers import AutoTokenizer

    cases = [("cl100k", "byte", "hf"), ("prefix", "byte", "hf"), ("llama 2", "unicode", "hf")]
    for index, (name, unit, format) in enumerate([*cases, ("gpt2", "byte", "gpt2")]):
        tokenizer = made(RULES[name], unit)
        export_tokenizer(tokenizer, format, tmp_path / str(index))
        auto = AutoTokenizer.from_pretrained(tmp_path / str(index))
        assert (auto.eos_token_id, auto.pad_token_id, len(auto)) == (0, 1, tokenizer.vocab_size)
        for text in [*texts[-60:], "a<pad> the<think>"]:
            assert auto(text).input_ids == tokenizer.encode(text, allow_special=True)
        auto.save_pretrained(tmp_path / str(index))
        assert Tokenizer.load(tmp_path / str(index)).fingerprint == tokenizer.fingerprint


def test_saving_again_gives_the_same_bytes(saved, tmp_path):
    Tokenizer.load(saved).save(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(saved)
    assert sorted(contents(saved)) == FILES
    meta = json.loads((saved / "meta.json").read_text())
    assert (meta["settings"], meta["fingerprint"]) == ({"vocab_size": 7}, made().fingerprint)
    assert verify_tokenizer(saved) == []
    assert {Tokenizer.load(saved / name).fingerprint for name in FILES[::2]} == {
        meta["fingerprint"]
    }


def test_merges_with_spaces_leave_no_merges_file(saved):
    (saved / "notes.txt").write_text("mine")
    with pytest.warns(DataWarning, match="has no merges.txt"):
        made(unit="unicode").save(saved)
    assert sorted(contents(saved)) == sorted([*FILES[1:], "notes.txt"])


def test_other_peoples_files_are_not_replaced(saved):
    (saved / "meta.json").write_text('{"mine": 1}')
    assert Tokenizer.load(saved).fingerprint == made().fingerprint
    before = contents(saved)
    for place in (saved, saved / "vocab.json"):
        with pytest.raises(Error, match="another"):
            made(RULES["o200k"]).save(place)
    assert contents(saved) == before


def test_a_kill_at_any_step_leaves_the_old_the_new_or_an_error(saved, tmp_path, monkeypatch):
    old, new = made(), made(RULES["o200k"], "unicode")
    new.save(tmp_path / "undisturbed")
    whole = [contents(saved), contents(tmp_path / "undisturbed")]
    states = []

    def noting_the_state(operation):
        def run(*arguments, **options):
            states.append(contents(saved))
            return operation(*arguments, **options)

        return run

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, noting_the_state(getattr(Path, name)))
        new.save(saved)
    outcomes = []
    for index, state in enumerate([*states, contents(saved)]):
        folder = tmp_path / str(index)
        folder.mkdir()
        for name, data in state.items():
            (folder / name).write_bytes(data)
        visible = {name: data for name, data in state.items() if name in FILES}
        try:
            outcomes.append(Tokenizer.load(folder).fingerprint)
            assert visible in whole
        except Error as error:
            outcomes.append("unfinished" in str(error) and bool(verify_tokenizer(folder)))
            del visible["meta.json"]
            assert any(visible.items() <= files.items() for files in whole)
        new.save(folder)
        assert contents(folder) == whole[1]
    stages = [outcome for outcome, _ in itertools.groupby(outcomes)]
    assert stages == [old.fingerprint, True, new.fingerprint]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("share", [0, 0.9])
def test_a_truncated_file_is_named(name, share, saved):
    data = (saved / name).read_bytes()
    (saved / name).write_bytes(data[: data.rfind(b"\n", 0, int(len(data) * share)) + 1])
    assert [name in str(error) for error in verify_tokenizer(saved)] == [True]
    with pytest.raises(Error, match=f"{name} is damaged"):
        Tokenizer.load(saved / "vocab.json" if name in ("vocab.json", "merges.txt") else saved)


def test_a_missing_tokenizer_json_is_not_made_up_for(saved):
    (saved / "tokenizer.json").unlink()
    with pytest.raises(Error, match=r"tokenizer.json is damaged: the file is missing"):
        Tokenizer.load(saved)


def test_a_reformatted_file_loads_and_an_edited_one_is_refused(saved):
    path = saved / "tokenizer.json"
    oracle = tokenizers.Tokenizer.from_file(str(path))
    oracle.save(str(path), pretty=False)
    assert Tokenizer.load(saved)._meta == made()._meta
    oracle.add_tokens(["<mine>"])
    oracle.save(str(path))
    with pytest.raises(Error, match=r"tokenizer.json is damaged or was edited.*delete meta.json"):
        Tokenizer.load(saved)
    (saved / "meta.json").unlink()
    edited = Tokenizer.load(saved)
    assert (edited.encode("<mine>"), edited._meta) == ([made().vocab_size], {})


def test_a_changed_end_token_is_refused(saved):
    path = saved / "tokenizer_config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "eos_token": "<pad>"}))
    with pytest.raises(Error, match=r"tokenizer_config.json is damaged or was edited"):
        Tokenizer.load(saved)


def test_any_changed_byte_of_the_record_is_noticed(saved):
    data = (saved / "meta.json").read_bytes()
    for place in range(0, len(data), 3):
        (saved / "meta.json").write_bytes(data[:place] + b"x" + data[place + 1 :])
        assert len(verify_tokenizer(saved)) == (data[place] != ord("x"))


def test_a_newer_format_is_refused(saved):
    meta = json.loads((saved / "meta.json").read_text())
    (saved / "meta.json").write_text(json.dumps({**meta, "format_version": 99}))
    with pytest.raises(Error, match="Upgrade mmbpe"):
        Tokenizer.load(saved)


@pytest.mark.parametrize("pattern", ["cl100k", "[a-z]+"])
def test_the_gpt2_export_never_loses_its_pattern_in_silence(pattern, tmp_path):
    tokenizer, out = made(SplitRules.from_pattern(pattern, SPECIAL)), tmp_path / "out"
    with pytest.raises(Error, match=r"holds no pattern.*--inexact"):
        export_tokenizer(tokenizer, "gpt2", out)
    assert not out.exists()
    with pytest.warns(DataWarning, match="must split by"):
        export_tokenizer(tokenizer, "gpt2", out, inexact=True)
    assert Tokenizer.load(out, pattern=pattern).fingerprint == tokenizer.fingerprint
    if pattern == "cl100k":
        assert Tokenizer.load(out).fingerprint == tokenizer.fingerprint
    else:
        with pytest.raises(Error, match=r"other splitting rules than gpt2.*--pattern"):
            Tokenizer.load(out)


@pytest.mark.parametrize("name", ["gpt2", "cl100k", "o200k"])
def test_tiktoken_reads_the_export(name, small, texts, tmp_path, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    rules = SplitRules.from_pattern(name, SPECIAL[:1])
    tokenizer, path = Tokenizer(replace(small._model, rules=rules)), tmp_path / "a.tiktoken"
    export_tokenizer(tokenizer, "tiktoken", path)
    ranks, special = load_tiktoken_bpe(str(path)), {SPECIAL[0]: 0}
    peer = tiktoken.Encoding(
        "", pat_str=PRESETS[name][0], mergeable_ranks=ranks, special_tokens=special
    )
    loaded = Tokenizer.load(path, pattern=name)
    for text in [*texts, "a<|endoftext|>b"]:
        assert tokenizer.encode(text, allow_special=True) == peer.encode(
            text, allowed_special="all"
        )
        assert loaded.encode(text) == tokenizer.encode(text)


@pytest.mark.parametrize(
    ("name", "unit", "format", "reason"),
    [
        ("gpt2", "unicode", "tiktoken", "its unit is unicode"),
        ("gpt2", "unicode", "gpt2", "a space or a line end"),
        ("nfkc", "byte", "tiktoken", "normalizer"),
        ("nfkc", "byte", "gpt2", "normalizer"),
        ("prefix", "byte", "tiktoken", "add_prefix_space"),
        ("deepseek-v3", "byte", "tiktoken", "3 stages"),
        ("gpt2", "byte", "megatron", "hf, gpt2, tiktoken"),
    ],
)
def test_an_export_that_changes_ids_is_refused(name, unit, format, reason, tmp_path):
    with pytest.raises(Error, match=reason):
        export_tokenizer(made(RULES[name], unit), format, tmp_path / "out")
    assert not contents(tmp_path)


def test_tiktoken_would_join_what_no_merge_joins(tmp_path):
    model = Model.initial(GPT2, "byte")
    for left, right in [("a", "b"), ("b", "c"), ("a", "bc")]:
        model = model.with_merges([(model.find(left), model.find(right))])
    with pytest.raises(Error, match="'abc' in another way"):
        export_tokenizer(Tokenizer(model), "tiktoken", tmp_path / "out")


def test_tiktoken_export_warns_of_gaps_and_added_tokens(tmp_path):
    with warnings.catch_warnings(record=True, action="always") as caught:
        export_tokenizer(
            made(SplitRules.from_pattern("[a-z]*", SPECIAL, ["<think>"])),
            "tiktoken",
            tmp_path / "out",
            inexact=True,
        )
    assert ["between" in str(caught[0].message), "<think>" in str(caught[1].message)] == [True] * 2


def test_a_token_named_like_a_byte_is_refused():
    with pytest.raises(UsageError, match="alphabet"):
        Model.initial(SplitRules.from_pattern("gpt2", ["é"]), "byte")


def test_tokenizer_json_is_laid_out_as_json_would(small, tmp_path):
    for tokenizer in (small, Tokenizer(Model.initial(GPT2, "byte"))):
        tokenizer.save(tmp_path / "out")
        text = (tmp_path / "out" / "tokenizer.json").read_text(encoding="utf-8")
        assert text == json.dumps(json.loads(text), ensure_ascii=False, indent=2) + "\n"


def test_the_printed_pattern_keeps_the_gaps(small, texts, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    rules = SplitRules.from_pattern("superbpe-2", SPECIAL[:1])
    tokenizer, path = Tokenizer(replace(small._model, rules=rules)), tmp_path / "a.tiktoken"
    with caplog.at_level("INFO"):
        export_tokenizer(tokenizer, "tiktoken", path)
    printed = caplog.text.split("pat_str: ")[1].split("\n")[0]
    ranks = load_tiktoken_bpe(str(path))
    peer = tiktoken.Encoding("", pat_str=printed, mergeable_ranks=ranks, special_tokens={})
    for text in ["hello world", *texts]:
        assert peer.encode(text) == tokenizer.encode(text)


def test_saving_leaves_what_a_link_leads_to(small, tmp_path):
    (tmp_path / "blob").write_text("shared")
    (tmp_path / "tokenizer.json").symlink_to("blob")
    small.save(tmp_path, overwrite=True)
    assert (tmp_path / "blob").read_text() == "shared"
    assert Tokenizer.load(tmp_path).fingerprint == small.fingerprint


def test_a_folder_that_may_not_be_entered(small, tmp_path, monkeypatch):
    def stat(path, *, original=Path.stat, **options):  # modes do not bind the superuser
        if tmp_path in path.parents:
            raise PermissionError(13, "Permission denied", str(path))
        return original(path, **options)

    monkeypatch.setattr(Path, "stat", stat)
    monkeypatch.setattr(Path, "exists", stat)
    for attempt in (Tokenizer.load, small.save, lambda path: require_writable_folder(path / "a")):
        with pytest.raises(Error, match="Permission denied"):
            attempt(tmp_path)
