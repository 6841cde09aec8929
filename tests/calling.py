"""A tiny random model that calls tools, since each of a few calls is one likely token. And the tools for it."""

import torch
from tiny import CHATML, VOCABULARY, tiny_model, tiny_tokenizer

CALLS = {
    "good": '<tool_call>{"name":"add","arguments":{"a":1,"b":2}}</tool_call>',
    "raising": '<tool_call>{"name":"add","arguments":{"a":1,"b":"x"}}</tool_call>',
    "unknown": '<tool_call>{"name":"<|im_end|>","arguments":{}}</tool_call>',
    "malformed": "<tool_call>{add 1 2}</tool_call>",
}
# It shortens every reply but the last, as thinking templates do.
REWRITING = CHATML.replace("m.content", "m.content if loop.last or m.role != 'assistant' else 'a call'")
TOOLS = '''
def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One.
        b: Other.
    """
    return a + b


def messages(completions):
    return [len(each) for each in completions]
'''


def save_calling_model(folder, family="qwen2", template=CHATML, **changes):
    tokenizer = tiny_tokenizer(template)
    tokenizer.add_tokens(list(CALLS.values()))
    model = tiny_model(
        family, vocab_size=VOCABULARY + 8, max_position_embeddings=2048, tie_word_embeddings=False, **changes
    )
    good, *bad = tokenizer.convert_tokens_to_ids(list(CALLS.values()))
    # One feature is always large, and so acts as the head's bias.
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 0] = 30
        head = model.get_output_embeddings().weight
        head[:, 0] = 0
        head[[good, 2], 0], head[bad, 0] = 1.5, 1.2
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
