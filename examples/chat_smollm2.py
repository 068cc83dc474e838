"""Chats with SmolLM2 at 4 bits, and prints each answer as it comes.

    python examples/chat_smollm2.py [QUESTION...]

With no question, it asks for them. Needs transformers, and once torch and onnxruntime-genai, whose
builder makes the ONNX file from the weights on the Hugging Face hub.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, TextStreamer

import tremula

NAME, HEAD_SIZE, MOST_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 64, 200
FOLDER = Path(__file__).parents[1] / "build" / "smollm2-int4"


def build_model() -> None:
    source = snapshot_download(NAME, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    FOLDER.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER.parent) as work:
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", source]
        command += ["-o", f"{work}/model", "-c", work, "-p", "int4", "-e", "cpu"]
        subprocess.run(
            [*command, "--extra_options", "hf_token=false"], check=True, stdout=subprocess.DEVNULL
        )
        Path(work, "model").rename(FOLDER)


def answer(session: tremula.InferenceSession, tokens: list[int], end: int) -> Iterator[int]:
    """The likeliest token each time. The keys and values of earlier tokens go round as a cache."""
    caches = [x for x in session.get_inputs() if x.name.startswith("past_key_values")]
    wanted = ["logits", *(x.name.replace("past_key_values", "present") for x in caches)]
    past = [np.zeros((1, x.shape[1], 0, HEAD_SIZE), np.float32) for x in caches]
    for length in range(len(tokens), len(tokens) + MOST_TOKENS):
        feeds = {x.name: value for x, value in zip(caches, past, strict=True)}
        feeds |= {"input_ids": [tokens], "attention_mask": np.ones((1, length), np.int64)}
        logits, *past = session.run(wanted, feeds)
        tokens = [int(logits[0, -1].argmax())]
        if tokens == [end]:
            return
        yield tokens[0]


def typed_questions() -> Iterator[str]:
    """Until an empty line."""
    with contextlib.suppress(EOFError):
        yield from iter(lambda: input("> "), "")


if not FOLDER.exists():
    build_model()
tokenizer = AutoTokenizer.from_pretrained(FOLDER)
session = tremula.InferenceSession(FOLDER / "model.onnx")
messages = []
for question in sys.argv[1:] or typed_questions():
    messages.append({"role": "user", "content": question})
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
    streamer, reply, start = TextStreamer(tokenizer), [], time.perf_counter()
    for token in answer(session, prompt["input_ids"], tokenizer.eos_token_id):
        reply.append(token)
        streamer.put(np.array([token]))
    streamer.end()
    print(f"({len(reply)} tokens in {time.perf_counter() - start:.1f} s)", file=sys.stderr)
    messages.append({"role": "assistant", "content": tokenizer.decode(reply)})
