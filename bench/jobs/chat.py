"""The jobs of the case on conversations."""

import time
from typing import Any

from bench.jobs.common import Answer, hash_ids


def datasets_map(chats: str, tokenizer: str) -> Answer:
    """Only `map` is timed: not the imports, nor the parsing of the JSON."""
    from datasets import disable_progress_bars, load_dataset
    from transformers import PreTrainedTokenizerFast

    disable_progress_bars()
    loaded = PreTrainedTokenizerFast.from_pretrained(tokenizer)  # with its tokenizer.json's rules
    dataset = load_dataset("json", data_files=chats, split="train", cache_dir="datasets")

    def apply(messages: list[Any]) -> dict[str, Any]:
        return {"input_ids": loaded.apply_chat_template(messages, return_dict=False)}

    started = time.perf_counter()
    mapped = dataset.map(
        apply, batched=True, num_proc=2, input_columns="messages", remove_columns="messages"
    )
    seconds = time.perf_counter() - started
    rows = (row for batch in mapped.data.column("input_ids").chunks for row in batch)
    return {"seconds": seconds, **hash_ids(row.values.to_numpy().astype("u2") for row in rows)}


def cache_ids(path: str) -> Answer:
    """Not timed."""
    from mmbpe import TokenCache

    return hash_ids(ids.astype("u2", casting="safe") for ids in TokenCache.open(path))


def fetch_tokenizer(folder: str) -> Answer:
    from huggingface_hub import hf_hub_download

    for name in ("tokenizer.json", "tokenizer_config.json"):
        hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name, local_dir=folder)
    return {}
