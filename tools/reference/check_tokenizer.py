"""Check that transformers loads a synthetic checkpoint's tokenizer and chat template, and reads them as meant.

python tools/reference/check_tokenizer.py CHECKPOINT
"""

import argparse
import json
import sys
from pathlib import Path

from transformers import AutoTokenizer

TEXTS = ("the rain in Spain", "  tabs\tand\r\nnewlines\n\n", "naïve 盆栽 🌳 1234", "<think>x</think>")
TOOL = {"type": "function", "function": {"name": "water", "parameters": {}}}
CALL = {"type": "function", "function": {"name": "water", "arguments": {"tree": "pine", "litres": 2}}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": " Water it. "}]},
    {"role": "assistant", "content": None, "reasoning_content": "It is dry.", "tool_calls": [CALL]},
    {"role": "tool", "content": "done"},
]
RENDERED = (
    f"<|im_start|>system\nThese tools can be called.\n<tools>\n{json.dumps(TOOL)}\n</tools><|im_end|>\n"
    "<|im_start|>user\nWater it.<|im_end|>\n"
    "<|im_start|>assistant\n<think>\nIt is dry.\n</think>\n\n<tool_call>\n<function=water>\n"
    "<parameter=tree>\npine\n</parameter>\n<parameter=litres>\n2\n</parameter>\n"
    "</function>\n</tool_call><|im_end|>\n"
    "<|im_start|>user\n<tool_response>\ndone\n</tool_response><|im_end|>\n"
    "<|im_start|>assistant\n<think>\n"
)


def expect(what: str, actual: object, expected: object) -> None:
    if actual != expected:
        sys.exit(f"{what} is {actual!r}, but should be {expected!r}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint", type=Path, help="a folder that `mlxfast synth` wrote")
    checkpoint: Path = parser.parse_args().checkpoint
    if not (checkpoint / "tokenizer.json").is_file():
        parser.error(f"{checkpoint} has no tokenizer.json. Write a checkpoint with `mlxfast synth`.")
    tokenizer = AutoTokenizer.from_pretrained(checkpoint, local_files_only=True)

    for text in TEXTS:
        expect("A round trip", tokenizer.decode(tokenizer.encode(text)), text)
    expect("The encoding of A1", tokenizer.encode("A1"), list(b"A1"))
    generation = json.loads((checkpoint / "generation_config.json").read_text())
    expect("The end of a turn", tokenizer.encode("<|im_end|>"), [generation["eos_token_id"]])

    for thinking, ending in ((True, ""), (False, "\n</think>\n\n")):
        chat = tokenizer.apply_chat_template(
            MESSAGES, tools=[TOOL], add_generation_prompt=True, enable_thinking=thinking, tokenize=False
        )
        expect("The rendered chat", chat, RENDERED + ending)
    print(f"transformers reads the {len(tokenizer)} tokens and the chat template of {checkpoint}")


if __name__ == "__main__":
    main()
