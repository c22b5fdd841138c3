"""Tokenizing and deduplicating as people do today. Like mmbpe, these write to disk."""

import os
from pathlib import Path
from typing import Any

from bench.jobs.common import Answer


def datasets_map(corpus: str, folder: str) -> Answer:
    """One process, since the tokenizer has a thread for each core."""
    from datasets import Dataset, disable_progress_bars
    from transformers import PreTrainedTokenizerFast

    disable_progress_bars()
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)

    def encode(texts: list[str]) -> dict[str, Any]:
        return dict(tokenizer(texts, add_special_tokens=False, return_attention_mask=False))

    dataset = Dataset.from_parquet(corpus, cache_dir="datasets")
    mapped = dataset.map(encode, batched=True, input_columns="text", remove_columns="text")
    return {"tokens": sum(len(part.flatten()) for part in mapped.data.column("input_ids").chunks)}


def datatrove(corpus: str, folder: str) -> Answer:
    """One task, since the file is one, and with no shuffle, which mmbpe leaves to its loader."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import ParquetReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    reader = ParquetReader(str(Path(corpus).parent), glob_pattern=Path(corpus).name)
    writer = DocumentTokenizer(
        "tokens", f"{folder}/tokenizer.json", eos_token="<|end_of_text|>", shuffle_documents=False
    )
    LocalPipelineExecutor([reader, writer], logging_dir="logs").run()
    ids, index = (next(Path("tokens").glob(name)).stat().st_size for name in ("*.ds", "*.ds.index"))
    return {"tokens": ids // 4 - index // 8}  # less the end token of each document


def datatrove_duplicates(corpus: str) -> Answer:
    """Only the two stages that list the duplicates. The third would write the corpus anew."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.dedup import ExactDedupConfig, ExactDedupSignature, ExactFindDedups
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.utils.typeshelper import ExtensionHelperSD

    def text_of(document: Any) -> bytes:
        return str.encode(document.text)

    config, cores = ExactDedupConfig(content_getter=text_of), len(os.sched_getaffinity(0))
    stages = [
        [JsonlReader(corpus, add_file_path=False), ExactDedupSignature("hashes", config, cores)],
        [ExactFindDedups("hashes", "duplicates", config, lines_to_buffer=10_000)],
    ]
    for number, steps in enumerate(stages):
        LocalPipelineExecutor(steps, cores, logging_dir=f"logs-{number}", start_method="fork").run()
    files = Path("duplicates").rglob(f"*{ExtensionHelperSD.stage_2_duplicates}")
    return {"duplicates": sum(file.stat().st_size for file in files) // 4}
