"""Makes a small model of each family with `transformers`: as safetensors, as a GGUF file, and with its logits.

families.py LLAMA_CPP_SOURCE OUT_DIR
"""

# Settings read best as keywords, which is how `transformers` takes them.
# ruff: noqa: C408
import importlib
import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

# This folder has a tokenizers.py, which would hide the package.
sys.path[:1] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
# These are installed only for this stage, so the type checker does not see them.
torch, transformers, tokenizers, safetensors, gguf, conversion = map(
    importlib.import_module, ["torch", "transformers", "tokenizers", "safetensors.torch", "gguf", "conversion"]
)

VOCABULARY = 288
SHAPE = dict(hidden_size=64, intermediate_size=96, num_attention_heads=4, num_key_value_heads=2, num_hidden_layers=3)
COMMON = dict(SHAPE, vocab_size=VOCABULARY, max_position_embeddings=512, pad_token_id=0, bos_token_id=1, eos_token_id=2)
MIXED = ["sliding_attention", "full_attention"] * 2
GEMMA = dict(head_dim=32, sliding_window=20, num_hidden_layers=4, layer_types=MIXED, final_logit_softcapping=9.0)
GEMMA3 = dict(final_logit_softcapping=None, query_pre_attn_scalar=32, num_hidden_layers=7, layer_types=None)
GEMMA4 = dict(GEMMA, global_head_dim=64, vocab_size_per_layer_input=VOCABULARY, hidden_size_per_layer_input=0)
GRANITE = dict(embedding_multiplier=6.0, logits_scaling=2.0, residual_multiplier=0.3, attention_multiplier=0.1)
LFM2 = dict(layer_types=["conv", "full_attention", "conv"], block_auto_adjust_ff_dim=False)
EXPERTS = dict(num_experts=6, num_experts_per_tok=2, moe_intermediate_size=32)
YARN = dict(rope_type="yarn", factor=16.0, original_max_position_embeddings=32, rope_theta=1000.0)
GPT_OSS = dict(head_dim=32, sliding_window=20, num_local_experts=6, rope_parameters=dict(YARN, truncate=False))
LONG = dict(rope_type="longrope", long_factor=[1.0, 1.5, 2.0, 3.0, 5.0, 8.0], short_factor=[1.0] * 6)

# Each model's name, its `model_type`, and its settings.
MODELS: list[tuple[str, str, dict[str, Any]]] = [
    ("mistral-window", "mistral", dict(sliding_window=20)),
    ("qwen2-window", "qwen2", dict(sliding_window=20, use_sliding_window=True, max_window_layers=1)),
    ("gemma3", "gemma3_text", dict(GEMMA, **GEMMA3, rope_scaling=dict(rope_type="linear", factor=8.0))),
    ("gemma4-ple", "gemma4_text", dict(GEMMA4, hidden_size_per_layer_input=32, num_kv_shared_layers=2)),
    (
        "gemma4-moe",
        "gemma4_text",
        dict(GEMMA4, **EXPERTS, top_k_experts=2, enable_moe_block=True, attention_k_eq_v=True)
        | dict(num_global_key_value_heads=1),
    ),
    ("gpt-oss", "gpt_oss", GPT_OSS),
    ("gpt-oss-mxfp4", "gpt_oss", GPT_OSS),
    (
        "mistral3",
        "ministral3",
        dict(head_dim=32, rope_parameters=dict(YARN, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.4)),
    ),
    ("granite", "granite", GRANITE),
    ("granitemoe", "granitemoe", dict(GRANITE, num_local_experts=6, tie_word_embeddings=True)),
    ("granitemoeshared", "granitemoeshared", dict(GRANITE, num_local_experts=6, shared_intermediate_size=32)),
    ("lfm2", "lfm2", LFM2),
    ("lfm2moe", "lfm2_moe", dict(LFM2, **EXPERTS, num_dense_layers=1)),
    (
        "glm47flash",
        "glm4_moe_lite",
        dict(n_routed_experts=6, moe_intermediate_size=32, num_key_value_heads=4, q_lora_rank=32, kv_lora_rank=64)
        | dict(qk_rope_head_dim=32, qk_nope_head_dim=96, v_head_dim=32, first_k_dense_replace=1, norm_topk_prob=False),
    ),
    (
        "qwen3next",
        "qwen3_next",
        dict(EXPERTS, head_dim=32, shared_expert_intermediate_size=32, full_attention_interval=2)
        | dict(linear_key_head_dim=32, linear_value_head_dim=32, linear_num_key_heads=2, linear_num_value_heads=6),
    ),
    ("phi3", "phi3", dict(sliding_window=20, original_max_position_embeddings=512)),
    ("phi4-mini", "phi3", dict(rope_parameters=LONG, original_max_position_embeddings=32, partial_rotary_factor=0.75)),
]

# The models that also see: each one's name among those above, the `model_type` that wraps it, and its other settings.
TOWER = dict(
    hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=32, patch_size=8
)
WRAPPED: dict[str, tuple[str, dict[str, Any]]] = {
    "gemma3": ("gemma3", dict(vision_config=TOWER, mm_tokens_per_image=4)),
    "gemma4-ple": ("gemma4", dict(vision_config=dict(TOWER, num_key_value_heads=2, head_dim=16))),
    "mistral3": ("mistral3", dict(vision_config=dict(TOWER, model_type="pixtral"))),
}


def randomise(model: Any) -> None:
    """Takes every norm, bias and scale far from neutral, and keeps each product's results about as large as its input."""
    for name, tensor in model.state_dict().items():
        if tensor.dim() < 2 or name.endswith("bias"):
            is_factor = "norm" in name or "scal" in name
            tensor.copy_((tensor if is_factor else 0.0) + torch.rand_like(tensor) * 0.8 - 0.4)
            # DeltaNet's heads then remember for tens of tokens, as trained ones do.
            if name.endswith("dt_bias"):
                tensor.sub_(3.0)
            # Gemma 4 leaves the scale of its scores to this norm.
            if name.endswith("q_norm.weight") and model.config.model_type.startswith("gemma4"):
                tensor.mul_(1.5 * len(tensor) ** -0.5)
        else:
            is_transposed = model.config.model_type == "gpt_oss" and ".experts." in name
            tensor.normal_(std=1.2 * tensor.shape[-2 if is_transposed else -1] ** -0.5)


def pack_experts(model: Any) -> dict[str, Any]:
    """Gives gpt-oss experts that MXFP4 holds exactly, and returns their two parts as they are published."""
    unpack = importlib.import_module("transformers.integrations.mxfp4").convert_moe_packed_tensors
    parts = {}
    for name, tensor in model.state_dict().items():
        if name.endswith("_proj") and ".experts." in name:
            shape = (tensor.shape[0], tensor.shape[2], tensor.shape[1] // 32)
            parts[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            parts[f"{name}_scales"] = torch.randint(121, 124, shape, dtype=torch.uint8)
            tensor.copy_(unpack(parts[f"{name}_blocks"], parts[f"{name}_scales"], dtype=torch.float32))
    return parts


def save_packed(folder: Path, parts: dict[str, Any]) -> None:
    weights, config = folder / "model.safetensors", folder / "config.json"
    kept = {
        name: tensor.clone() for name, tensor in safetensors.load_file(weights).items() if f"{name}_blocks" not in parts
    }
    safetensors.save_file(kept | parts, weights)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}))


def spellings() -> list[str]:
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    return letters + ["ab", "yes", "no"] + [f"<{spare}>" for spare in range(VOCABULARY - len(letters) - 3)]


def save_tokenizer(folder: Path) -> None:
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(spellings())}, [("a", "b")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(folder / "tokenizer.json"))


def convert(folder: Path, architecture: str, out: Path | None = None, block: str = "without") -> None:
    """The converter knows only published vocabularies, so this writes the keys of ours."""
    kind = conversion.get_model_class(architecture)
    kind.no_mtp, kind.mtp_only = block == "without", block == "only"
    converter = kind(folder, gguf.LlamaFileType.ALL_F32, out or folder.with_suffix(".gguf"))

    def set_vocab(writer: Any) -> None:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list(spellings())
        writer.add_token_merges(["a b"])

    # Some converters hand the work to another, which they hold.
    for one in [converter, *(held for held in vars(converter).values() if isinstance(held, conversion.ModelBase))]:
        one.set_vocab = partial(set_vocab, one.gguf_writer)
    converter.write()


def make(folder: Path, model_type: str, settings: dict[str, Any]) -> Any:
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(COMMON | settings)))
    kind = transformers.AutoModelForCausalLM
    if folder.name.endswith("-vision"):
        wrapper, others = WRAPPED[folder.name.removesuffix("-vision")]
        config = transformers.AutoConfig.for_model(wrapper, text_config=config, **others)
        kind = transformers.AutoModelForImageTextToText
    model = kind.from_config(config, attn_implementation="eager").eval()
    randomise(model)
    packed = pack_experts(model) if folder.name.endswith("-mxfp4") else {}
    tokens = torch.randint(3, VOCABULARY, (1, 70))
    logits = model(tokens).logits[0]
    model.save_pretrained(folder)
    if packed:
        save_packed(folder, packed)
    save_tokenizer(folder)
    stored = {"tokens": tokens[0].tolist(), "logits": dict(enumerate(logits.tolist()))}
    folder.with_suffix(".logits.json").write_text(json.dumps(stored))
    # llama.cpp's converter leaves out these windows, and gives a wrapped model the same file as a bare one.
    if not folder.name.endswith(("-window", "-vision")):
        convert(folder, type(model).__name__)
    return model


def make_assistant(folder: Path, model: Any, settings: dict[str, Any]) -> None:
    """Its logits are of a first guess at each position, and then of three more after the last, as `generate` makes them."""
    own = dict(hidden_size=32, hidden_size_per_layer_input=0, vocab_size_per_layer_input=0, enable_moe_block=False)
    text = json.loads(json.dumps(COMMON | settings | own)) | dict(num_kv_shared_layers=4, final_logit_softcapping=None)
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=SHAPE["hidden_size"])
    assistant = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    randomise(assistant)
    tokens, given, rows = torch.randint(3, VOCABULARY, (1, 43)), 40, []
    for index in range(1, tokens.shape[1]):
        if index < given:
            ran = model(tokens[:, :index], output_hidden_states=True, return_shared_kv_states=True)
            state, position, shared = ran.hidden_states[-1][:, -1:], index, dict(ran.shared_kv_states)
            shared["sliding_attention"] = [
                kept[:, :, -settings["sliding_window"] :] for kept in shared["sliding_attention"]
            ]
        pair = torch.cat([model.get_input_embeddings()(tokens[:, index : index + 1]), state], dim=-1)
        guess = assistant(inputs_embeds=pair, position_ids=torch.tensor([[position]]), shared_kv_states=shared)
        state = guess.last_hidden_state
        rows.append(guess.logits[0, 0].tolist())
    assistant.save_pretrained(folder)
    save_tokenizer(folder)
    folder.with_suffix(".logits.json").write_text(
        json.dumps({"tokens": tokens[0].tolist(), "logits": dict(enumerate(rows))})
    )
    convert(folder, type(assistant).__name__)


def make_block(folder: Path) -> None:
    """`transformers` has no block that drafts, so the last layer's weights are saved again as one, with its own added."""
    settings = dict(head_dim=32, full_attention_interval=3, linear_key_head_dim=32, linear_value_head_dim=32)
    model = make(folder, "qwen3_5_text", settings | dict(linear_num_key_heads=2, linear_num_value_heads=2))
    weights, width = safetensors.load_file(folder / "model.safetensors"), SHAPE["hidden_size"]
    block = {f"mtp.layers.0.{name.split('.2.')[1]}": -tensor for name, tensor in weights.items() if ".2." in name}
    block |= {
        f"mtp.{name}.weight": torch.rand(width) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    }
    block["mtp.fc.weight"] = 0.1 * torch.randn(width, 2 * width)
    safetensors.save_file(
        {name: tensor.clone() for name, tensor in (weights | block).items()}, folder / "model.safetensors"
    )
    apart = folder.parent / "apart"
    apart.mkdir()
    folder.with_suffix(".gguf").rename(apart / "qwen35.gguf")
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"mtp_num_hidden_layers": 1}))
    convert(folder, type(model).__name__, block="with")
    convert(folder, type(model).__name__, apart / "mtp-qwen35-F32.gguf", "only")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    drafters = Path(sys.argv[2]) / "drafters.d"
    make_block(drafters / "qwen35")
    for name, model_type, settings in MODELS:
        model = make(Path(sys.argv[2]) / name, model_type, settings)
        if model_type == "gemma4_text":
            make_assistant(drafters / name, model, settings)
        if name in WRAPPED:
            make(Path(sys.argv[2]) / f"{name}-vision", model_type, settings)
