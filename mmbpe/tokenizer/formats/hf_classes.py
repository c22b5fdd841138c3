"""What transformers' tokenizer classes know and their files do not say.

A saved folder names no such class, so all that one would give is written out.
"""

from dataclasses import dataclass, field, replace

from mmbpe.pretokenize.presets import PRESETS
from mmbpe.runtime.integrity import Json

GENERIC = "PreTrainedTokenizer"


@dataclass(frozen=True)
class TokenizerClass:
    roles: dict[str, str] = field(default_factory=dict)
    settings: Json = field(default_factory=dict)
    pattern: str | None = None  # of a byte-level class
    has_nfc: bool = False
    add_prefix_space: bool = False
    # What goes around one text and around a pair, by role or by name.
    single: str | None = None
    pair: str | None = None


def _roles(**tokens: str) -> dict[str, str]:
    return {f"{role}_token": token for role, token in tokens.items()}


_END = "<|endoftext|>"
_LEFT = {"padding_side": "left"}
_TYPE_IDS = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
_SENTENCEPIECE = _roles(unk="<unk>", bos="<s>", eos="</s>")
_FAIRSEQ = _SENTENCEPIECE | _roles(sep="</s>", cls="<s>", pad="<pad>", mask="<mask>")
_BERT = _roles(bos="[CLS]", eos="[SEP]", sep="[SEP]", cls="[CLS]", mask="[MASK]")
_BERT_CAPITALS = _BERT | _roles(unk="[UNK]", pad="[PAD]")
_FAIRSEQ_SINGLE = "cls_token $A sep_token"
_FAIRSEQ_PAIR = "cls_token $A sep_token sep_token $B sep_token"

_GPT2 = TokenizerClass(_roles(unk=_END, bos=_END, eos=_END), pattern=PRESETS["gpt2"][0])
_ROBERTA = replace(_GPT2, roles=_FAIRSEQ, single=_FAIRSEQ_SINGLE, pair=_FAIRSEQ_PAIR)
_QWEN = TokenizerClass(
    _roles(unk=_END, eos=_END, pad=_END),
    pattern=r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    has_nfc=True,
)
_INFILLING = _roles(prefix="▁<PRE>", middle="▁<MID>", suffix="▁<SUF>", eot="▁<EOT>")

# By name, without "Fast".
CLASSES = {
    "GPT2Tokenizer": _GPT2,
    "CodeGenTokenizer": _GPT2,
    "GPTNeoXTokenizer": replace(_GPT2, roles=_GPT2.roles | _roles(pad="<|padding|>"), has_nfc=True),
    "WhisperTokenizer": replace(
        _GPT2, single="<|startoftranscript|> <|notimestamps|> $A eos_token"
    ),
    **dict.fromkeys(
        [f"{name}Tokenizer" for name in ("Roberta", "Bart", "Longformer", "LED", "Mvp")], _ROBERTA
    ),
    "BlenderbotTokenizer": replace(_GPT2, roles=_FAIRSEQ, add_prefix_space=True),
    "DebertaTokenizer": replace(_ROBERTA, roles=_BERT_CAPITALS, settings=_TYPE_IDS),
    "Qwen2Tokenizer": _QWEN,
    "Qwen3_5Tokenizer": replace(
        _QWEN,
        pattern=r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
        r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
    "LlamaTokenizer": TokenizerClass(_SENTENCEPIECE, _LEFT),
    "CodeLlamaTokenizer": TokenizerClass(_SENTENCEPIECE | _INFILLING, _LEFT, single="bos_token $A"),
    "GemmaTokenizer": TokenizerClass(
        _roles(unk="<unk>", bos="<bos>", eos="<eos>", pad="<pad>", mask="<mask>"), _LEFT
    ),
    "CohereTokenizer": TokenizerClass(
        _roles(unk="<UNK>", bos="<BOS_TOKEN>", eos="<|END_OF_TURN_TOKEN|>", pad="<PAD>")
        | _roles(cls="<CLS>", sep="<SEP>", mask="<MASK_TOKEN>"),
        _LEFT,
    ),
    "T5Tokenizer": TokenizerClass(
        _roles(unk="<unk>", eos="</s>", pad="<pad>"),
        single="$A eos_token",
        pair="$A eos_token $B eos_token",
    ),
    "XLMRobertaTokenizer": replace(_ROBERTA, pattern=None),
    "CamembertTokenizer": replace(_ROBERTA, pattern=None),
    "MBartTokenizer": TokenizerClass(_FAIRSEQ),
    "NllbTokenizer": TokenizerClass(_FAIRSEQ),
    "AlbertTokenizer": TokenizerClass(_BERT | _roles(unk="<unk>", pad="<pad>")),
    "DebertaV2Tokenizer": TokenizerClass(_BERT_CAPITALS, _TYPE_IDS),
    "XLNetTokenizer": TokenizerClass(_FAIRSEQ | _roles(sep="<sep>", cls="<cls>"), _LEFT),
}

# These give the pieces of a SentencePiece file other ids than it states.
RENUMBERING = frozenset(
    f"{name}Tokenizer"
    for name in (
        *("Camembert", "M2M100", "Marian", "MBart", "MBart50", "MLuke", "Nllb", "Pegasus"),
        *("PLBart", "SeamlessM4T", "Speech2Text", "XGLM", "XLMRoberta"),
    )
)

# The class of a model whose files name none, by the `model_type` of its config.json.
_MODEL_TYPES = {
    "GPT2": "gpt2 gpt_neo gptj opt phi starcoder2 codegen dbrx",
    "GPTNeoX": "gpt_neox mamba mamba2 falcon_mamba mpt olmo olmoe rwkv",
    "Roberta": "roberta roberta-prelayernorm bart longformer led mvp data2vec-text",
    "Qwen2": "qwen2 qwen2_moe qwen2_vl qwen2_5_vl qwen3 qwen3_moe qwen3_next qwen3_vl",
    "Qwen3_5": "qwen3_5 qwen3_5_moe",
    "Gemma": "gemma gemma2 gemma3 gemma3_text gemma3n",
    "Cohere": "cohere cohere2",
    "T5": "t5 mt5 switch_transformers",
    "XLMRoberta": "xlm-roberta xmod",
    "DebertaV2": "deberta-v2",
    "CodeLlama": "code_llama",
    **{
        name: name.lower()
        for name in "Whisper Blenderbot Deberta Camembert MBart Nllb Albert XLNet".split()  # noqa: SIM905
    },
}
CLASS_OF_MODEL_TYPE = {
    model_type: f"{name}Tokenizer"
    for name, model_types in _MODEL_TYPES.items()
    for model_type in model_types.split()
}
# For these, transformers pays no heed to the class that the files name.
GENERIC_MODEL_TYPES = frozenset(
    "mistral mistral3 ministral mixtral pixtral phi3 phi3_v phimoe gpt_bigcode granite granitemoe "  # noqa: SIM905
    "olmo2 olmo3 stablelm jamba llava llava_next smolvlm modernbert nemotron umt5".split()
)


def class_name(
    named: str | None, model_type: str | None, *, has_tokenizer_json: bool
) -> str | None:
    """The class that `AutoTokenizer` would choose."""
    if named == "TokenizersBackend" or (has_tokenizer_json and model_type in GENERIC_MODEL_TYPES):
        return GENERIC
    return named.removesuffix("Fast") if named else CLASS_OF_MODEL_TYPE.get(model_type or "")
