"""The tokenizer.model of Llama 3 and 4: tiktoken's ranks. The rest is in Meta's `llama-models`."""

from typing import NamedTuple

from mmbpe.pretokenize.rules import SplitRules
from mmbpe.tokenizer.conventions import Conventions


class Llama(NamedTuple):
    rules: SplitRules
    conventions: Conventions


def recognize(ranks: dict[bytes, int]) -> Llama | None:
    """By the number of tokens and the last of them."""
    mark = len(ranks), next(reversed(ranks), b"").decode(errors="replace")
    if mark == (128_000, "锦"):
        return _llama("llama3", _special_of_llama_3(), pad="finetune_right_pad_id")
    if mark == (200_000, "(ge"):
        return _llama("o200k", _special_of_llama_4(), pad="finetune_right_pad")
    return None


def _llama(pattern: str, special: list[str], pad: str) -> Llama:
    roles = {"bos_token": "begin_of_text", "eos_token": "end_of_text", "pad_token": pad}
    return Llama(
        SplitRules.from_pattern(pattern, [f"<|{name}|>" for name in special]),
        Conventions({role: f"<|{name}|>" for role, name in roles.items()}),
    )


def _reserved(start: int, stop: int, use: str = "") -> list[str]:
    return [f"{use}reserved_special_token_{number}" for number in range(start, stop)]


def _special_of_llama_3() -> list[str]:
    return [
        *("begin_of_text", "end_of_text", *_reserved(0, 2), "finetune_right_pad_id", "step_id"),
        *("start_header_id", "end_header_id", "eom_id", "eot_id", "python_tag", "image"),
        *_reserved(2, 246),
    ]


def _special_of_llama_4() -> list[str]:
    named = [
        *("begin_of_text", "end_of_text", "fim_prefix", "fim_middle", "fim_suffix"),
        *("header_start", "header_end", "eom", "eot", "step", *_reserved(0, 6, "text_post_train_")),
        *("python_start", "python_end", "finetune_right_pad"),
        *_reserved(8, 69, "text_post_train_"),
        *("image_start", "image_end", *_reserved(0, 2, "vision_")),
        *("tile_x_separator", "tile_y_separator", *_reserved(2, 6, "vision_")),
        *("image", *_reserved(6, 7, "vision_"), "patch", *_reserved(7, 1048, "vision_")),
        *(*_reserved(0, 8, "reasoning_"), "reasoning_thinking_start", "reasoning_thinking_end"),
    ]
    return [*named, *_reserved(0, 2048 - len(named))]
