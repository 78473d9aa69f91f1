"""The models that the servers run: one that is trained, and small ones with random weights.

As a program it downloads the first, which cannot be done inside the tests' namespace.
"""

from huggingface_hub import snapshot_download

TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Layers, heads, the width of a key and a value, and the size of float32.
TRAINED_BYTES_A_TOKEN, RANDOM_BYTES_A_TOKEN = 30 * 3 * 128 * 4, 4 * 4 * 64 * 4
VOCABULARY, WINDOW = 512, 48

_SMALL = {
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 2048,
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
}
_KINDS = {
    "dense": {"model_type": "llama"},
    "windowed": {
        "model_type": "llama",
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": WINDOW,
    },
    "recurrent": {
        "model_type": "lfm2",
        "layer_types": ["conv", "full_attention"] * 2,
        "conv_dim": 256,
        "block_dim": 256,
        "tie_word_embeddings": True,  # vLLM ties them in any case
    },
    "mla": {
        "model_type": "deepseek_v3",
        "num_key_value_heads": 8,
        "q_lora_rank": 64,
        "first_k_dense_replace": 4,  # so no layer has experts
    },
}


def trained(*, download=False):
    """The folder of the trained model."""
    files = ["*.json", "merges.txt", "model.safetensors"]
    return snapshot_download(TRAINED, allow_patterns=files, local_files_only=not download)


def random_model(folder, kind="dense"):
    """Writes a model of that kind, with no tokenizer, and returns the folder."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**_SMALL | _KINDS[kind]))
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            # With the usual small weights, attention is an average and hardly affects a token.
            gain = 2 if "q_" in name or "attn.o" in name else 1
            torch.nn.init.normal_(weight, std=gain / weight[0].numel() ** 0.5)
        elif "q_layernorm" in name:  # which would undo the queries' gain
            torch.nn.init.constant_(weight, 3)
    model.save_pretrained(folder)
    return folder


if __name__ == "__main__":
    trained(download=True)
