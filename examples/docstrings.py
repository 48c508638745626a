"""Prompts and answers from Python's standard library: a function's signature and its summary.

The text is the Python Software Foundation's, read from the running interpreter.
"""

import functools
import importlib
import inspect
import zlib

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import CompiledTokenizer, Tokenizer

MODEL = "distilbert/distilgpt2"
LENGTH = 48
# These modules rarely change, so the text is stable across Python versions.
MODULES = """base64 bdb bz2 cmd codecs difflib fileinput ftplib imaplib lzma mailbox mimetypes
    optparse queue shlex socketserver textwrap"""


@functools.cache
def load_pairs() -> list[tuple[str, str]]:
    """Returns (prompt, answer) pairs in a fixed pseudo-random order."""
    pairs = set()
    for name in MODULES.split():
        members = list(vars(importlib.import_module(name)).values())
        members += [m for cls in members if inspect.isclass(cls) for m in vars(cls).values()]
        for f in filter(inspect.isfunction, members):
            if f.__module__ == name and f.__doc__ and not f.__name__.startswith("_"):
                arguments = ", ".join(inspect.signature(f).parameters)
                prompt = f"Function: {name}.{f.__qualname__}({arguments})\nSummary:"
                summary = " ".join(inspect.getdoc(f).split("\n\n")[0].split())
                pairs.add((prompt, " " + summary))
    return sorted(pairs, key=lambda pair: (zlib.crc32(pair[0].encode()), pair))


@functools.cache
def load_tokenizer() -> CompiledTokenizer:
    return Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()


def tokenize_pairs(pairs: list[tuple[str, str]]) -> tuple[np.ndarray, np.ndarray]:
    """Returns tokens [N, LENGTH + 1] and a copy that holds -100 on the prompt and the padding."""
    tokenizer = load_tokenizer()
    end_token = tokenizer.token_to_id("<|endoftext|>")
    tokens = np.full((len(pairs), LENGTH + 1), end_token, np.int32)
    labels = np.full_like(tokens, -100)
    for row, (prompt, answer) in enumerate(pairs):
        prompt_ids = tokenizer.encode(prompt).ids
        ids = [*prompt_ids, *tokenizer.encode(answer).ids, end_token][: LENGTH + 1]
        tokens[row, : len(ids)] = ids
        labels[row, len(prompt_ids) : len(ids)] = ids[len(prompt_ids) :]
    return tokens, labels


def split_batches[T](items: list[T], batch_size: int, limit: int) -> list[list[T]]:
    """Returns at most `limit` full batches of `items`."""
    batch_count = min(limit, len(items) // batch_size)
    return [items[index * batch_size : (index + 1) * batch_size] for index in range(batch_count)]
