"""The manual's recipe for TRL."""

import re
from pathlib import Path

from chat.chats import RECORDS, contents


def test_the_sft_trainer_learns_the_masked_tokens(encode, qwen, tmp_path, monkeypatch):
    import transformers

    page = (Path(__file__).parents[2] / "docs/chat.md").read_text("utf-8")
    recipe = re.search(r"SFTTrainer`.*?```python\n(.*?)```", page, re.DOTALL)[1]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    tokenizer = transformers.AutoTokenizer.from_pretrained(qwen[0])
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=1)
    cache, model = encode(texts=RECORDS[:3]), transformers.GPT2LMHeadModel(config)
    exec(recipe, names := {"cache": cache, "model": model, "tokenizer": tokenizer})
    trainer = names["trainer"]
    assert trainer.state.global_step == 3
    for row, (ids, mask) in zip(trainer.train_dataset, contents(cache), strict=True):
        batch = trainer.data_collator([row])
        assert batch["input_ids"][0].tolist() == ids
        assert (batch["labels"][0] != -100).tolist() == mask
