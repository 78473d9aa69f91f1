"""The models that the servers run: one that is trained, and small ones with random weights.

As a program it downloads the first, which cannot be done inside the tests' namespace.
"""

import json

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import save_file

TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINED_BYTES_A_TOKEN = 30 * 3 * 64 * 2 * 4  # layers, heads, width, key and value, float32
VOCABULARY, WINDOW = 512, 48

_LAYERS, _WIDTH, _HEADS, _KV_HEADS, _HEAD_WIDTH = 4, 128, 8, 4, 32
RANDOM_BYTES_A_TOKEN = _LAYERS * _KV_HEADS * _HEAD_WIDTH * 2 * 4
_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float32",
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 2048,
    "num_hidden_layers": _LAYERS,
    "hidden_size": _WIDTH,
    "intermediate_size": _WIDTH,
    "num_attention_heads": _HEADS,
    "num_key_value_heads": _KV_HEADS,
    "head_dim": _HEAD_WIDTH,
    "tie_word_embeddings": False,
}
_HYBRID = {
    **_LLAMA,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"] * (_LAYERS // 2),
}


def trained(*, download=False):
    """The folder of the trained model."""
    files = ["*.json", "merges.txt", "model.safetensors"]
    return snapshot_download(TRAINED, allow_patterns=files, local_files_only=not download)


def random_model(folder, *, hybrid=False):
    """Writes a Llama with no tokenizer. In a hybrid, every other layer has a sliding window."""
    generator = np.random.default_rng(0)

    def matrix(outputs, inputs, gain=1.0):
        return generator.normal(0, gain / inputs**0.5, (outputs, inputs)).astype(np.float32)

    weights = {
        "model.embed_tokens": matrix(VOCABULARY, _WIDTH),
        "model.norm": np.ones(_WIDTH, np.float32),
        "lm_head": matrix(VOCABULARY, _WIDTH),
    }
    for layer in range(_LAYERS):
        # With the usual small weights, attention is an average and hardly affects the next token.
        parts = {
            "self_attn.q_proj": matrix(_HEADS * _HEAD_WIDTH, _WIDTH, gain=2),
            "self_attn.k_proj": matrix(_KV_HEADS * _HEAD_WIDTH, _WIDTH),
            "self_attn.v_proj": matrix(_KV_HEADS * _HEAD_WIDTH, _WIDTH),
            "self_attn.o_proj": matrix(_WIDTH, _HEADS * _HEAD_WIDTH, gain=2),
            "mlp.gate_proj": matrix(_WIDTH, _WIDTH),
            "mlp.up_proj": matrix(_WIDTH, _WIDTH),
            "mlp.down_proj": matrix(_WIDTH, _WIDTH),
            "input_layernorm": np.ones(_WIDTH, np.float32),
            "post_attention_layernorm": np.ones(_WIDTH, np.float32),
        }
        weights |= {f"model.layers.{layer}.{name}": part for name, part in parts.items()}
    save_file({f"{name}.weight": w for name, w in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(_HYBRID if hybrid else _LLAMA))
    return folder


if __name__ == "__main__":
    trained(download=True)
