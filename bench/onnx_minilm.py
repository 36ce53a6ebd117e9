"""Runs Xenova/all-MiniLM-L6-v2 from its ONNX file through `superopt run`, and holds it against ONNX Runtime.

    pip install onnxruntime huggingface_hub "tokenizers<1" safetensors
    python bench/onnx_minilm.py [--on gpu|emulator|reference] [--superopt PATH] [SENTENCE...]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
# Of different lengths, so that the second is padded and masked.
SENTENCES = ["A superoptimizer searches for the fastest equal program.", "Cats sleep."]
# The relative error of a token's vector that f32 arithmetic in another order explains.
ALLOWED = 1e-5


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--on", default="gpu")
    parser.add_argument("--superopt", type=Path, default=Path(__file__).parent.parent / "target/release/superopt")
    arguments = parser.parse_args()

    model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(arguments.sentences)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = {name: np.array([getattr(one, field) for one in encoded], np.int64) for name, field in fields.items()}
    (expected,) = onnxruntime.InferenceSession(model).run(["last_hidden_state"], inputs)

    with tempfile.TemporaryDirectory() as folder:
        save_file(inputs, f"{folder}/in")
        files = ["--inputs", f"{folder}/in", "--outputs", f"{folder}/out"]
        subprocess.run([arguments.superopt, "run", model, *files, "--on", arguments.on], check=True)
        got = load_file(f"{folder}/out")["last_hidden_state"]
    worst = (np.linalg.norm(got - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()
    print(f"{list(got.shape)} on the {arguments.on}: the worst token's relative error against ONNX Runtime "
          f"{onnxruntime.__version__} is {worst:.1e} (allowed {ALLOWED:.0e})")
    return 0 if got.shape == expected.shape and worst <= ALLOWED else 1


if __name__ == "__main__":
    sys.exit(main())
