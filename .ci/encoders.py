"""Makes small models that see, embed or rank with `transformers`: as safetensors, as GGUF files, and with their results.

encoders.py LLAMA_CPP_SOURCE OUT_DIR
"""

# Settings read best as keywords, which is how `transformers` takes them.
# ruff: noqa: C408
import importlib
import json
import sys
from pathlib import Path
from typing import Any

import families
from families import COMMON, VOCABULARY, conversion, gguf, randomise, safetensors, torch, transformers

pillow = importlib.import_module("PIL.Image")

PLACEHOLDER = VOCABULARY - 1
TEXTS = {name: settings for name, _, settings in families.MODELS}
TOWER = dict(hidden_size=96, intermediate_size=112, num_hidden_layers=2, num_attention_heads=4)
GEMMA4 = dict(TOWER, num_key_value_heads=2, head_dim=16, position_embedding_size=64)
QWEN = dict(head_dim=32, full_attention_interval=2, linear_key_head_dim=32, linear_value_head_dim=32)
TURNS = dict(rope_type="default", rope_theta=10.0, partial_rotary_factor=0.5, mrope_section=[3, 3, 2])
HALVES = dict(image_mean=[0.5] * 3, image_std=[0.5] * 3)
# None of these sizes is changed by its processor; resizing.py checks that apart.
FILLED = [(672, 960), (960, 672)]
MUTUAL = dict(use_bidirectional_attention="vision")

# Each one's name, `model_type`, settings of text, other settings, processor, and its images' widths and heights.
SEEING: list[tuple[str, str, dict[str, Any], dict[str, Any], Any, list[tuple[int, int]]]] = [
    (
        "qwen35",
        "qwen3_5",
        dict(QWEN, linear_num_key_heads=2, linear_num_value_heads=2, rope_parameters=TURNS),
        dict(vision_config=dict(hidden_size=96, intermediate_size=112, depth=2, num_heads=4, out_hidden_size=64)),
        transformers.Qwen2VLImageProcessor(patch_size=16, min_pixels=256 * 256, max_pixels=1 << 24, **HALVES),
        [(256, 288), (352, 224)],
    ),
    (
        "gemma3",
        "gemma3",
        TEXTS["gemma3"],
        dict(vision_config=dict(TOWER, image_size=168, patch_size=14), mm_tokens_per_image=36),
        transformers.Gemma3ImageProcessor(size=dict(width=168, height=168), image_seq_length=36, **HALVES),
        [(168, 168)] * 2,
    ),
    (
        "gemma4-ple",
        "gemma4",
        TEXTS["gemma4-ple"],
        dict(vision_config=dict(GEMMA4, use_clipped_linears=True)),
        transformers.Gemma4ImageProcessor(),
        FILLED,
    ),
    (
        "gemma4-mutual",
        "gemma4",
        dict(families.GEMMA4, **MUTUAL),
        dict(vision_config=dict(GEMMA4, standardize=True)),
        transformers.Gemma4ImageProcessor(),
        FILLED,
    ),
    (
        "gemma4-flat",
        "gemma4_unified",
        dict(families.GEMMA, global_head_dim=64, **MUTUAL),
        dict(vision_config=dict(mm_embed_dim=64, output_proj_dims=64, mm_posemb_size=32), audio_config={}),
        transformers.Gemma4UnifiedImageProcessor(),
        FILLED,
    ),
]

BERT = dict(families.SHAPE, vocab_size=VOCABULARY, max_position_embeddings=700, type_vocab_size=2, pad_token_id=1)
BERT["num_key_value_heads"] = BERT["num_attention_heads"]
ROBERTA = dict(BERT, type_vocab_size=1)
QWEN3 = dict(COMMON, head_dim=32, max_position_embeddings=700)
NOMIC = dict(BERT, max_position_embeddings=2048)

# Each one's name, class, settings and pooling, which a reranker lacks.
READING: list[tuple[str, str, dict[str, Any], str | None]] = [
    ("bert", "BertModel", BERT, "mean"),
    ("bert-ranking", "BertForSequenceClassification", dict(BERT, num_labels=1), None),
    ("roberta", "XLMRobertaModel", ROBERTA, "cls"),
    ("roberta-ranking", "XLMRobertaForSequenceClassification", dict(ROBERTA, num_labels=1), None),
    ("nomic", "NomicBertModel", NOMIC, "mean"),
    ("qwen3", "Qwen3Model", QWEN3, "lasttoken"),
    ("Qwen3-Reranker", "Qwen3ForCausalLM", QWEN3, None),
]


def paint(path: Path, size: tuple[int, int]) -> Any:
    """Blotches of every scale, so that each patch differs from its neighbours, and from itself turned."""
    layers = [torch.rand(1, 3, cells, cells) for cells in (3, 17, 90)]
    mean: Any = sum(torch.nn.functional.interpolate(layer, size[::-1]) for layer in layers) / 3
    image = pillow.fromarray((255 * mean[0].permute(1, 2, 0)).byte().numpy())
    image.save(path)
    return image


def make_seeing(
    folder: Path, kind: str, text: dict[str, Any], others: dict[str, Any], processor: Any, sizes: list[tuple[int, int]]
) -> None:
    text = json.loads(json.dumps(COMMON | text | dict(max_position_embeddings=1024)))
    token = "image_token_index" if kind == "gemma3" else "image_token_id"
    config = transformers.AutoConfig.for_model(kind, text_config=text, **others, **{token: PLACEHOLDER})
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    randomise(model)
    for name, tensor in model.state_dict().items():
        if name.endswith(("_min", "_max")):
            tensor.copy_((1.0 + torch.rand_like(tensor)) * (-1 if name.endswith("_min") else 1))
        elif "patch_embed" in name and tensor.dim() > 3:
            tensor.normal_(std=3 * tensor[0].numel() ** -0.5)
        elif "pos" in name and "norm" not in name and "post" not in name:
            tensor.normal_(std=0.5)
    model.save_pretrained(folder)
    if kind == "gemma3":
        # As it is published, which is all that the converter reads.
        weights = safetensors.load_file(folder / "model.safetensors").items()
        published = {name.replace("vision_tower.", "vision_tower.vision_model."): one.clone() for name, one in weights}
        safetensors.save_file(published, folder / "model.safetensors")
    processor.save_pretrained(folder)
    families.save_tokenizer(folder)

    images = [paint(folder / f"{index}.png", size) for index, size in enumerate(sizes)]
    given = dict(processor(images, return_tensors="pt"))
    side = {"qwen3_5": 32, "gemma3": 28}.get(kind, 48)
    tokens, starts = [], []
    for count in [width * height // side**2 for width, height in sizes] + [0]:
        tokens += torch.randint(3, 250, (11,)).tolist()
        starts += [len(tokens)] if count else []
        tokens += [PLACEHOLDER] * count
    ids = torch.tensor([tokens])
    given = {key: value for key, value in given.items() if not key.startswith("num_")}
    given["token_type_ids" if kind == "gemma3" else "mm_token_type_ids"] = (ids == PLACEHOLDER).long()
    if kind == "gemma4_unified":
        # Only under `generate` do its global layers stay causal, as Gemma 4's must.
        rows, kinds = model.get_input_embeddings()(ids), given["mm_token_type_ids"]
        given["attention_mask"] = model.create_masks_for_generate(config, rows, None, None, None, kinds)
    logits = model(input_ids=ids, **given).logits[0].tolist()
    stored = dict(tokens=tokens, starts=starts, logits=dict(enumerate(logits)))
    folder.with_suffix(".logits.json").write_text(json.dumps(stored))

    families.convert(folder, type(model).__name__)
    out = folder.parent / f"mmproj-{folder.name}-F32.gguf"
    conversion.get_model_class(type(model).__name__, mmproj=True)(folder, gguf.LlamaFileType.ALL_F32, out).write()


def make_reading(folder: Path, name: str, settings: dict[str, Any], pooling: str | None) -> None:
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**settings, attn_implementation="eager")).eval()
    randomise(model)
    model.save_pretrained(folder)
    families.save_tokenizer(folder)
    if pooling:
        modules = [dict(path="", type="Transformer"), dict(path="1_Pooling", type="Pooling")]
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps(dict(pooling_mode=pooling)))
    yes, no = map(families.spellings().index, ["yes", "no"])

    cases = []
    for length in (1, 9, 40, 600):
        ids, second = torch.randint(3, 250, (1, length)), length // 2 if name.startswith("BertFor") else None
        segments = {} if second is None else dict(token_type_ids=(torch.arange(length)[None] >= second).long())
        ran = model(ids, **segments)
        if pooling:
            rows = ran.last_hidden_state[0]
            result = dict(mean=rows.mean(0), cls=rows[0], lasttoken=rows[-1])[pooling]
        else:
            result = (
                ran.logits[0] if ran.logits.dim() == 2 else ran.logits[:, -1, yes] - ran.logits[:, -1, no]
            ).sigmoid()
        cases.append(dict(tokens=ids[0].tolist(), second=second, result=result.tolist()))
    folder.with_suffix(".results.json").write_text(json.dumps(cases))

    if name == "NomicBertModel":
        # The settings of the model's makers. The converter needs those of `transformers` beside them.
        own: dict[str, Any] = dict(
            n_embd=64, n_layer=3, n_head=4, n_inner=96, n_positions=8192, max_trained_positions=2048
        )
        own |= dict(activation_function="swiglu", rotary_emb_fraction=1.0, rotary_emb_scale_base=None)
        off = ["causal", "prenorm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "rotary_emb_interleaved"]
        own |= dict.fromkeys(off, False) | dict(rotary_emb_base=1000, layer_norm_epsilon=1e-12, type_vocab_size=2)
        named = dict(model_type="nomic_bert", architectures=[name], vocab_size=VOCABULARY)
        (folder / "config.json").write_text(json.dumps(model.config.to_dict() | own | named))
        conversion.get_model_class(name)._is_tokenizer_xlmroberta = lambda _: False
    # The converter leaves out a BERT's pooler, and such a file must be refused.
    families.convert(folder, "Qwen3ForCausalLM" if name == "Qwen3Model" else name)
    if name == "NomicBertModel":
        (folder / "config.json").write_text(json.dumps(own | named))


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    torch.manual_seed(1)
    transformers.logging.disable_progress_bar()
    for seeing in SEEING:
        make_seeing(Path(sys.argv[2]) / "seeing.d" / seeing[0], *seeing[1:])
    for name, kind, settings, pooling in READING:
        make_reading(Path(sys.argv[2]) / "reading.d" / name, kind, settings, pooling)
