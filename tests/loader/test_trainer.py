"""transformers' `Trainer` sees every row once, resumes, and reports the loss of all rows."""

import json
import os
import random
import subprocess
import sys

import pytest
import torch
from loader import trainers
from loader.trainers import loader_of, rows_trained, tiny_model, trainer_of
from transformers import DataCollatorWithPadding

import mmbpe

ROWS = 41


@pytest.fixture
def cache(encode):
    cache = encode(texts=["".join(random.Random(0).choices("!%&@^~`|", k=ROWS * 16))])
    assert len(loader_of(cache)) == ROWS
    return cache


def rows(loader):
    return [x.tolist() for xs, ys in loader for x, y in zip(xs, ys, strict=True) if y[0] != -100]


@torch.no_grad()
def true_loss(cache):
    ids = torch.tensor(cache.tokens[: ROWS * 16].tolist()).view(ROWS, 16)
    return pytest.approx(tiny_model()(ids, labels=ids).loss.item(), rel=1e-5)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_epochs_follow_each_other_and_a_checkpoint_resumes(cache, tmp_path):
    expected = rows(loader_of(cache, epochs=2))
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    options["num_train_epochs"] = 2
    saving = {"save_strategy": "steps", "save_steps": 2, "dataloader_num_workers": 4}
    assert rows_trained(trainer_of(tmp_path, loader_of(cache), **options, **saving)) == expected
    for step, done in [(2, 16), (6, ROWS), (8, ROWS + 16)]:
        trainer = trainer_of(tmp_path, loader_of(cache), **options)
        assert rows_trained(trainer, tmp_path / f"checkpoint-{step}") == expected[done:]


@pytest.mark.parametrize("epochs", [1, None])
def test_another_batch_size_resumes_only_from_a_state(cache, tmp_path, epochs):
    expected, loader = rows(loader_of(cache)), loader_of(cache, epochs=epochs)
    options = {"max_steps": 5, "save_strategy": "steps", "save_steps": 3}
    assert rows_trained(trainer_of(tmp_path, loader, **options)) == expected[:40]
    checkpoint = tmp_path / "checkpoint-3"
    assert rows_trained(trainer_of(tmp_path, loader, max_steps=5), checkpoint) == expected[24:40]

    options = {"per_device_train_batch_size": 4, "max_steps": 3 + 4}
    with pytest.raises(mmbpe.UsageError, match="would skip the wrong rows"):
        rows_trained(trainer_of(tmp_path, loader, **options), checkpoint)
    loader.load_state_dict(loader.state_dict(step=3 * 8))
    trainer = trainer_of(tmp_path, loader, ignore_data_skip=True, **options)
    assert rows_trained(trainer, checkpoint) == expected[24:40]


@pytest.mark.parametrize(("batch_size", "eval_size"), [(8, 1), (3, 8)])
def test_padding_has_no_weight_in_eval_loss(cache, tmp_path, batch_size, eval_size):
    val = loader_of(cache, batch_size=batch_size)
    trainer = trainer_of(tmp_path, None, val, per_device_eval_batch_size=eval_size)
    assert trainer.evaluate()["eval_loss"] == true_loss(cache)


def test_what_cannot_work_is_refused_before_the_first_step(cache, tmp_path):
    with pytest.raises(mmbpe.UsageError, match="without rank="):
        trainer_of(tmp_path, loader_of(cache, rank=0, world_size=2)).train()
    endless = loader_of(cache, epochs=None)
    trainer = trainer_of(tmp_path, loader_of(cache), endless, eval_strategy="epoch")
    with pytest.raises(mmbpe.UsageError, match="epochs=1"):
        trainer.train()
    assert trainer.state.global_step == 0

    trainer = trainer_of(tmp_path, loader_of(cache, packing="documents", block_size=700))
    trainer.model.config._attn_implementation = "flash_attention_2"
    with pytest.raises(mmbpe.UsageError, match="see each other in a batch of 8 rows"):
        trainer.train()
    trainer.data_collator = DataCollatorWithPadding(None)
    with pytest.raises(mmbpe.UsageError, match="default_data_collator"):
        trainer.train()


def test_two_ranks(cache, tmp_path):
    usual = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    usual |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, trainers.__file__, cache.path, tmp_path]
    ranks = [
        subprocess.Popen(command, env=os.environ | usual | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    ]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01")

    order = rows(loader_of(cache, epochs=2))
    for name, expected in [
        ("two epochs", order),
        ("resumed", order[ROWS + 3 * 4 :]),  # an epoch is 11 steps of 4 rows
        ("each reads", order[:ROWS]),
        ("own loop", order[:ROWS]),
    ]:
        assert sorted(first[name] + second[name]) == sorted(expected), name
    for results in (first, second):
        assert results["eval by rows"] == true_loss(cache)
        assert "per_device_eval_batch_size=1." in results["eval by batches"]
        assert "without rank=" in results["with rank"]
        assert "each would read the same rows" in results["own loop without rank"]
    assert first["seeds"] is None and "differ in seed" in second["seeds"]
