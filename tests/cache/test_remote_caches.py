"""A cache or a tokenizer at an address is the one in the folder that was copied there."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from corpus.sources.remote.conftest import confined, gcs, hub, moto, place, s3, web
from remote_support import documents, upload, uploaded

import mmbpe
from mmbpe.cache.export.token_files import export_cache
from mmbpe.cli import commands

__all__ = ["confined", "gcs", "hub", "moto", "place", "s3", "web"]

RELEASED = Path(__file__).parents[1] / "released/2"


def run(*arguments):
    return CliRunner().invoke(commands, [*map(str, arguments)])


def test_a_cache_on_each_service(place, encode, masked, tmp_path):
    local = encode(texts=documents(60), keep=["score"])
    remote = uploaded(local, place, tmp_path)
    assert [ids.tolist() for ids in remote] == [ids.tolist() for ids in local]
    assert (remote.lengths == local.lengths).all()
    assert (remote.token_byte_lengths == local.token_byte_lengths).all()
    assert (remote.loss_mask(7) == local.loss_mask(7)).all()
    assert remote.column("score") == local.column("score")
    assert remote.source(41) == local.source(41)
    assert (pickle.loads(pickle.dumps(remote))[5] == local[5]).all()
    assert str(remote.path) == f"{place.address}/cache"
    facts = [
        run("info", "--json", each, *place.flags) for each in (remote.path, tmp_path / "cache")
    ]
    assert json.loads(facts[0].stdout) == json.loads(facts[1].stdout)
    assert run("verify", remote.path, *place.flags).stdout.endswith("the cache is intact.\n")


def test_a_tokenizer_on_each_service(place, tokenizer, tmp_path):
    tokenizer.save(tmp_path / "tok")
    address = upload(tmp_path / "tok", place)
    for name in (address, f"{address}/", f"{address}/tokenizer.json"):
        loaded = mmbpe.Tokenizer.load(name, storage_options=place.options)
        assert loaded.fingerprint == tokenizer.fingerprint
    assert run("info", address, *place.flags).stdout == run("info", tmp_path / "tok").stdout
    assert run("verify", address, *place.flags).exit_code == 0
    place.put("tok/vocab.json", b"{}")
    assert f"{address}/vocab.json is damaged" in run("verify", address, *place.flags).stderr
    with pytest.raises(mmbpe.Error, match="/other: there is no tokenizer there"):
        mmbpe.Tokenizer.load(f"{place.address}/other", storage_options=place.options)


def test_any_file_system_of_fsspec(encode, tmp_path):
    local = encode(texts=documents(20))
    run("export", local.path, "--format", "mmbpe", "-o", tmp_path / "cache")
    shutil.make_archive(tmp_path / "all", "zip", tmp_path, "cache")
    for address in (f"file://{tmp_path}/cache", f"zip://cache::file://{tmp_path}/all.zip"):
        assert (mmbpe.TokenCache.open(address).tokens[:] == local.tokens[:]).all()


def test_showing_and_exporting(web, encode, tokenizer_file, tmp_path):
    local = encode(texts=documents(20), keep=["score"], tokenizer=tokenizer_file)
    remote = uploaded(local, web, tmp_path)
    shown = [run("show", "--cache", cache.path, "--doc", 3).stdout for cache in (remote, local)]
    assert shown[0] == shown[1] != ""
    assert (
        run("info", remote.path, "--by", "score").stdout
        == run("info", local.path, "--by", "score").stdout
    )
    for format, name in (("mmbpe", "manifest.json"), ("megatron", "a.bin"), ("parquet", "a")):
        for folder, cache in (("x", remote), ("y", local)):
            output = tmp_path / folder / format / ("" if format == "mmbpe" else "a")
            assert run("export", cache.path, "--format", format, "-o", output).exit_code == 0
        ours, theirs = ((tmp_path / each / format / name).read_bytes() for each in "xy")
        assert ours == theirs
    with pytest.raises(mmbpe.UsageError, match="Select before you export"):
        mmbpe.select(remote, dedup=True)


def test_what_is_no_whole_export_is_refused(web, encode, tmp_path):
    local = encode(texts=documents(20))
    with pytest.raises(mmbpe.Error, match=r"/data/none is not a token cache: it has no manifest"):
        mmbpe.TokenCache.open(f"{web.address}/none")
    assert "not a tokenizer or a token cache" in run("info", f"{web.address}/none").stderr
    with pytest.raises(mmbpe.Error, match="whose ids lie outside its folder"):
        mmbpe.TokenCache.open(upload(local.path, web))
    remote = uploaded(local, web, tmp_path)
    (segment,) = [name for name in web.stand_in.files if name.endswith(".segment")]
    del web.stand_in.files[segment]
    for command in ("info", "verify"):
        assert f"{segment} is damaged: the file is missing" in run(command, remote.path).stderr
    web.stand_in.has_ranges = False
    with pytest.raises(mmbpe.Error, match="gives only whole files"):
        mmbpe.TokenCache.open(str(remote.path))


def test_opening_and_reading_look_at_no_segment(s3, encode, monkeypatch, tmp_path):
    monkeypatch.setattr("mmbpe.cache.export.portable._SEGMENT_TOKENS", 1000)
    uploaded(local := encode(texts=documents(60)), s3, tmp_path)
    s3.server.forget()
    remote = mmbpe.TokenCache.open(f"{s3.address}/cache", storage_options=s3.options)
    assert all(request.path.endswith("/manifest.json") for request in s3.server.requests)
    s3.server.forget()
    assert (remote.tokens[:] == local.tokens[:]).all()
    assert all("range" in request.headers for request in s3.server.requests)


def test_a_changed_object_fails_by_name_and_a_garbled_answer_does_not(web, encode, tmp_path):
    remote = uploaded(local := encode(texts=documents(60)), web, tmp_path)
    (segment,) = [name for name in web.stand_in.files if name.endswith(".segment")]
    for garbled in (0, 1):  # the ids, and then their checks
        remote = mmbpe.TokenCache.open(remote.path)
        turns = iter([False] * garbled + [True])
        web.server.meddle = lambda _, answer, turns=turns: (
            answer._replace(body=answer.body[::-1]) if next(turns, False) else answer
        )
        assert (remote.tokens[100:3000] == local.tokens[100:3000]).all()
    data, copy = web.stand_in.files[segment], pickle.dumps(remote)
    for other in (data[:8000] + bytes(8) + data[8008:], data + bytes(8)):
        web.stand_in.files[segment] = other
        with pytest.raises(mmbpe.Error, match=f"{segment} (has )?changed"):
            remote.tokens[3500:4500]
    uploaded(encode(texts=documents(61)), web, tmp_path)
    with pytest.raises(mmbpe.Error, match="changed"):
        pickle.loads(copy)


@pytest.mark.parametrize("protocol", ["", "file://"])
def test_an_open_export_gives_nothing_of_the_one_that_replaces_it(protocol, encode, tmp_path):
    def export(name, score):
        (path := tmp_path / name).write_text(json.dumps({"text": name, "score": score}))
        export_cache(encode(path, keep=["score"]), "mmbpe", address, overwrite=True)

    address = f"{protocol}{tmp_path}/out"
    export("a.jsonl", 1)
    used, unused = mmbpe.TokenCache.open(address), mmbpe.TokenCache.open(address)
    assert used.source(0).name.endswith("a.jsonl")
    export("b.jsonl", 2)
    for read in (
        lambda: unused.column("score"),
        lambda: (unused if protocol else used).source(0),
        lambda: pickle.loads(pickle.dumps(unused)),
    ):
        with pytest.raises(mmbpe.Error, match=r"another cache|changed|damaged"):
            read()


def test_an_export_of_the_last_release_stays_at_its_first_version(web):
    local = mmbpe.TokenCache.open(RELEASED / "portable")
    remote = mmbpe.TokenCache.open(upload(RELEASED / "portable", web))
    assert np.array_equal(remote.tokens[:], local.tokens[:])
    for name, data in web.stand_in.files.items():
        web.stand_in.files[name] = data[::-1]
    with pytest.raises(mmbpe.Error, match=r"\.segment changed"):
        remote.tokens[:]


def test_no_secret_is_shown_or_stored(web, encode, tokenizer, tmp_path):
    uploaded(encode(texts=documents(20)), web, tmp_path)
    tokenizer.save(tmp_path / "tok")
    upload(tmp_path / "tok", web)
    link = web.address.replace("://", "://me:hunter2@") + "/{}?token=hunter2"
    options = {"headers": {"X-Key": "hunter2"}}
    remote = mmbpe.TokenCache.open(link.format("cache"), storage_options=options)
    loader = mmbpe.Loader(remote, batch_size=1, block_size=8)
    encoded = encode(texts=["a"], tokenizer=link.format("tok"))
    said = [remote, remote.path, loader.state_dict(), loader.explain(0)]
    (tmp_path / "a.txt").write_text("some words")
    run("export", encoded.path, "--format", "megatron", "-o", tmp_path / "ids")
    for command in (
        ("eval", tmp_path / "a.txt", "--json", "-t"),
        ("ingest", tmp_path / "a.txt", "-o", tmp_path / "store", "--template"),
        ("import", tmp_path / "ids.idx", "-t"),
    ):
        result = run(*command, link.format("tok"))
        assert result.exit_code == 0
        said.append(result.output)
    said += [run("info", tmp_path / "store", "--json").output, run("cache", "list").output]
    said.append((encoded.path / "manifest.json").read_text())
    with pytest.raises(mmbpe.Error, match="key of the schedule") as caught:
        mmbpe.Loader(remote, schedule={link.format("cache"): 1}, batch_size=1, block_size=8)
    said.append(caught.value)
    for _ in range(2):  # and then refused
        for name in ("cache", "tok", "none"):
            said += [run(command, link.format(name)).output for command in ("info", "verify")]
        web.server.meddle = lambda _, answer: answer._replace(status=403)
    with pytest.raises(mmbpe.Error, match="access is denied") as caught:
        next(loader)
    assert "hunter2" not in repr([said, caught.value, caught.value.__cause__])
    assert all("token=hunter2" in request.path for request in web.server.requests[-3:])
