"""Exports SmolLM2 with int8 weights, converts it to ncnn, and generates text there.

Usage: python generate_text.py FOLDER "The capital of France is"

Besides mconv, it needs `pip install "optimum-intel[openvino]"`, and downloads 270 MB from Hugging Face.
SmolLM2 is made by Hugging Face, under the Apache 2.0 licence.
"""

import subprocess
import sys
from pathlib import Path

import ncnn
import numpy as np

import mconv

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def export(folder):
    if not (folder / "openvino_model.xml").exists():
        options = ["--model", MODEL, "--task", "text-generation-with-past", "--weight-format", "int8"]
        subprocess.run(["optimum-cli", "export", "openvino", *options, folder], check=True)
    return folder / "openvino_model.xml"


def generate(conversion, prompt, count):
    """Yields the likeliest next token, `count` times."""
    net = ncnn.Net()
    net.load_param(str(conversion.files[0]))
    net.load_model(str(conversion.files[1]))
    caches = {state.input: ncnn.Mat() for state in conversion.state}  # all of them start empty
    new, past = prompt, 0
    for _ in range(count):
        inputs = {
            "input_ids": np.array(new, "int32"),
            "attention_mask": np.ones(past + len(new), "float32"),
            "position_ids": np.arange(past, past + len(new), dtype="float32"),
        }
        extractor = net.create_extractor()
        for name, array in inputs.items():
            extractor.input(name, ncnn.Mat(array).clone())
        for name, cache in caches.items():
            extractor.input(name, cache)
        token = int(np.array(extractor.extract("logits")[1])[-1].argmax())
        caches = {state.input: extractor.extract(state.output, type=1)[1] for state in conversion.state}
        new, past = [token], past + len(new)
        yield token


def main(folder, text):
    from tokenizers import Tokenizer

    conversion = mconv.convert(export(folder), folder / "decoder.param", progress=print)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    print(text + tokenizer.decode(list(generate(conversion, tokenizer.encode(text).ids, 30))))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
