from cache.conftest import encode, masked, oracle, root, tokenizer, tokenizer_file

__all__ = ["encode", "masked", "oracle", "root", "tokenizer", "tokenizer_file"]
