"""The tokenizer in llama.cpp's terms. It goes by what the tokenizer does, which its name and files may not tell."""

import json
import re
from collections.abc import Collection
from typing import Any

from gguf import TokenType
from tokenizers import Regex, pre_tokenizers

from tunefork._core.errors import RefusedError
from tunefork._export.gguf.prompting import Prompting

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_BYTE = re.compile("<0x[0-9A-F]{2}>")

_ENDINGS, _REST = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*{_REST}"
_QWEN3_5 = rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*{_REST}"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+@|{_LEAD}{_UPPER}+{_LOWER}*@|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*{_REST}"
# llama.cpp's pre-tokenizers that split by one regular expression, and whether each takes a whole word's token as it is.
_SPLITS = {
    "llama-bpe": (_LLAMA3, True),
    "dbrx": (_LLAMA3, False),
    "qwen2": (_LLAMA3.replace("{1,3}", ""), False),
    "qwen35": (_QWEN3_5, False),
    "tekken": (_TEKKEN.replace("@", ""), True),
    "gpt-4o": (_TEKKEN.replace("@", _ENDINGS + "?").replace(r"|\p{N}|", r"|\p{N}{1,3}|"), False),
}
# No two of them split this alike.
_PROBE = "It'S camelCase, don't: 1234567 + 3.14  \n\n\tx=[1];\n/ naïve   世界 हिन्दी ok?\r\n  end "


def pre_tokenizer_name(tokenizer: Any) -> str:
    """By how the training tokenizer splits text, which can differ from what the model's published files say.

    For example, transformers 5 does not split SmolLM2's digits.
    """
    backend = tokenizer.backend_tokenizer
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    only_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    known: dict[str, Any] = {
        "gpt-2": words,
        "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), words]),
    }
    for name in sorted(_SPLITS, key=lambda name: _SPLITS[name][1] != backend.model.ignore_merges):
        known[name] = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_SPLITS[name][0]), "isolated"), only_bytes])
    own = [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(_PROBE)]
    for name, candidate in known.items():
        if [piece for piece, _ in candidate.pre_tokenize_str(_PROBE)] == own:
            return name
    raise _refusal("it splits words in a way that tunefork knows no name of llama.cpp's for")


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        """Refuses one that llama.cpp could not follow."""
        backend = getattr(tokenizer, "backend_tokenizer", None)
        self._tokenizer, self._rules = tokenizer, json.loads(backend.to_str()) if backend else {"model": {}}
        model, self._added = self._rules["model"], tokenizer.added_tokens_decoder
        is_byte_level = "ByteLevel" in json.dumps(self._rules.get("pre_tokenizer"))
        if model.get("type") != "BPE" or not (is_byte_level or model.get("byte_fallback")):
            raise _refusal("it is neither byte-level BPE nor SentencePiece's BPE with bytes")
        self._pre_tokenizer = pre_tokenizer_name(tokenizer) if is_byte_level else None
        self._merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]

    def describe_pieces(self, writer: Any, rows: int, adds_space: bool) -> None:
        tokens = [f"[PAD{row}]" for row in range(rows)]
        for token, row in self._tokenizer.get_vocab().items():
            if row < rows:
                tokens[row] = token
        for row, added in self._added.items():
            if row < rows and not self._pre_tokenizer and not added.special:
                tokens[row] = tokens[row].replace(_SPACE, " ")
        writer.add_tokenizer_model("gpt2" if self._pre_tokenizer else "llama")
        writer.add_tokenizer_pre(self._pre_tokenizer or "default")
        writer.add_token_list(tokens)
        if self._pre_tokenizer:
            writer.add_token_merges([" ".join(pair) for pair in self._merges])
        else:
            # The pair with the highest score merges first, so the scores are the merges' order.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(self._merges)))}
            writer.add_token_scores([-float(ranks.get(token, len(self._merges))) for token in tokens])
            writer.add_add_space_prefix(adds_space)


def describe_roles(writer: Any, rows: int, prompting: Prompting, written_ids: Collection[int] | None) -> None:
    """Which tokens open a text, end a reply and are hidden from it. Without `written_ids`, none is hidden."""
    tokenizer, added = prompting.tokenizer, prompting.tokenizer.added_tokens_decoder
    has_bytes = getattr(tokenizer.backend_tokenizer.model, "byte_fallback", False)
    kinds = [TokenType.UNUSED] * rows
    for token, row in tokenizer.get_vocab().items():
        if row >= rows:
            continue
        if has_bytes and _BYTE.fullmatch(token):
            kinds[row] = TokenType.BYTE
        elif row not in added:
            kinds[row] = TokenType.NORMAL
        else:
            is_shown = row not in prompting.stop_ids and (written_ids is None or row in written_ids)
            # llama.cpp hides a control token from the reply.
            kinds[row] = TokenType.CONTROL if added[row].special and not is_shown else TokenType.USER_DEFINED
    writer.add_token_types(kinds)
    # By this name llama.cpp knows that all added tokens but these swallow the white space after them.
    is_phi3 = {each.content for each in added.values() if not each.rstrip} == {"<unk>", "<s>", "<|endoftext|>"}
    writer.add_name("phi3" if is_phi3 and "</s>" in {each.content for each in added.values()} else "model")
    adders = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, row in zip(adders, prompting.stop_ids, strict=False):
        add(row)
    writer.add_bos_token_id(prompting.stop_ids[0] if prompting.bos_id is None else prompting.bos_id)
    writer.add_add_bos_token(prompting.bos_id is not None)
    writer.add_add_eos_token(False)
    if tokenizer.unk_token_id is not None and tokenizer.unk_token_id < rows:
        writer.add_unk_token_id(tokenizer.unk_token_id)


def _refusal(cause: str) -> RefusedError:
    return RefusedError(f"The tokenizer cannot be written as GGUF: {cause}. Export it with --format transformers.")
