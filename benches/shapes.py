"""The sizes of the real models that the benchmark writes files for."""

from architectures import (
    Decoder,
    Experts,
    Gemma3,
    Gemma4,
    GlmFlash,
    GptOss,
    Granite,
    Lfm2,
    Llama,
    Mistral3,
    Phi3,
    Qwen3Next,
    Qwen35,
)
from qwen4 import Qwen4

# The published figures were measured with an embedding table in Q8_0, so their shapes keep it.
# fmt: off
SHAPES: dict[str, Decoder] = {
    "llama2-7b": Llama(
        architecture="llama", layers=32, width=4096, heads=32, kv_heads=32, head_width=128, ffn_width=11008,
        vocabulary=32000, context=4096, rotary_base=1e4, epsilon=1e-5, embedding_type="Q8_0",
    ),
    "llama3-70b": Llama(
        architecture="llama", layers=80, width=8192, heads=64, kv_heads=8, head_width=128, ffn_width=28672,
        vocabulary=128256, context=131072, rotary_base=5e5, epsilon=1e-5, embedding_type="Q8_0",
    ),
    "qwen3-8b": Decoder(
        architecture="qwen3", layers=36, width=4096, heads=32, kv_heads=8, head_width=128, ffn_width=12288,
        vocabulary=151936, context=40960, rotary_base=1e6, has_head_norms=True, embedding_type="Q8_0",
    ),
    "qwen3-30b-a3b": Decoder(
        architecture="qwen3moe", layers=48, width=2048, heads=32, kv_heads=4, head_width=128, ffn_width=6144,
        vocabulary=151936, context=40960, rotary_base=1e6, has_head_norms=True, embedding_type="Q8_0",
        experts=Experts(used=8, count=128, width=768),
    ),
    "qwen3.5-35b-a3b": Qwen35(
        architecture="qwen35moe", layers=40, width=2048, heads=16, kv_heads=2, head_width=256, ffn_width=0,
        vocabulary=248320, context=262144, rotary_base=1e7, delta_value_heads=32, embedding_type="Q8_0",
        experts=Experts(used=8, count=256, width=512),
    ),
    "qwen3.8-27b": Qwen35(
        architecture="qwen35", layers=64, width=5120, heads=24, kv_heads=4, head_width=256, ffn_width=17408,
        vocabulary=248320, context=262144, rotary_base=1e7, delta_value_heads=48, embedding_type="Q8_0",
    ),
    "qwen3.8-flash-next": Qwen4(
        architecture="qwen4exp", layers=48, width=2560, heads=24, kv_heads=2, head_width=256, ffn_width=0,
        vocabulary=248320, context=262144, rotary_base=1e7, delta_value_heads=48, all_layers=48, gram_rows=20_000_000,
        experts=Experts(used=10, count=512, width=640),
    ),
    "qwen3-next-80b-a3b": Qwen3Next(
        architecture="qwen3next", layers=48, width=2048, heads=16, kv_heads=2, head_width=256, ffn_width=5120,
        vocabulary=151936, context=262144, rotary_base=1e7, delta_value_heads=32,
        experts=Experts(used=10, count=512, width=512),
    ),
    "gemma3-12b": Gemma3(
        architecture="gemma3", layers=48, width=3840, heads=16, kv_heads=8, head_width=256, ffn_width=15360,
        vocabulary=262208, context=131072, rotary_base=1e6, window=1024,
    ),
    "gemma4-e4b": Gemma4(
        architecture="gemma4", layers=42, width=2560, heads=8, kv_heads=2, head_width=256, ffn_width=10240,
        vocabulary=262144, context=131072, rotary_base=1e6, window=512, global_kv_heads=2, are_keys_values=False,
        layer_input_width=256, sharing=18 / 42,
    ),
    "gemma4-12b": Gemma4(
        architecture="gemma4", layers=48, width=3840, heads=16, kv_heads=8, head_width=256, ffn_width=15360,
        vocabulary=262144, context=262144, rotary_base=1e6, window=1024, global_kv_heads=1,
    ),
    "gemma4-26b-a4b": Gemma4(
        architecture="gemma4", layers=30, width=2816, heads=16, kv_heads=8, head_width=256, ffn_width=2112,
        vocabulary=262144, context=262144, rotary_base=1e6, window=1024, global_kv_heads=2,
        experts=Experts(used=8, count=128, width=704),
    ),
    "gpt-oss-20b": GptOss(
        architecture="gpt-oss", layers=24, width=2880, heads=64, kv_heads=8, head_width=64, ffn_width=2880,
        vocabulary=201088, context=131072, rotary_base=1.5e5, epsilon=1e-5, window=128, original_context=4096,
        experts=Experts(used=4, count=32, width=2880), quant="MXFP4_MOE",
    ),
    "ministral3-8b": Mistral3(
        architecture="mistral3", layers=34, width=4096, heads=32, kv_heads=8, head_width=128, ffn_width=14336,
        vocabulary=131072, context=262144, rotary_base=1e6, epsilon=1e-5, original_context=16384,
    ),
    "granite3.1-8b": Granite(
        architecture="granite", layers=40, width=4096, heads=32, kv_heads=8, head_width=128, ffn_width=12800,
        vocabulary=49155, context=131072, rotary_base=1e7, epsilon=1e-5, is_tied=True, logit_scale=16.0,
    ),
    "granite3.1-1b-a400m": Granite(
        architecture="granitemoe", layers=24, width=1024, heads=16, kv_heads=8, head_width=64, ffn_width=512,
        vocabulary=49155, context=131072, rotary_base=1.5e6, is_tied=True, logit_scale=6.0,
        experts=Experts(used=8, count=32, width=512),
    ),
    "lfm2-1.2b": Lfm2(
        architecture="lfm2", layers=16, width=2048, heads=32, kv_heads=8, head_width=64, ffn_width=8192,
        vocabulary=65536, context=128000, rotary_base=1e6, epsilon=1e-5, attention_layers=(2, 5, 8, 10, 12, 14),
    ),
    "lfm2-8b-a1b": Lfm2(
        architecture="lfm2moe", layers=24, width=2048, heads=32, kv_heads=8, head_width=64, ffn_width=7168,
        vocabulary=65536, context=128000, rotary_base=1e6, epsilon=1e-5, attention_layers=(2, 6, 10, 14, 18, 21),
        experts=Experts(used=4, count=32, width=1792), dense_layers=2,
    ),
    "glm4.7-flash": GlmFlash(
        architecture="deepseek2", layers=47, width=2048, heads=20, kv_heads=1, head_width=256, ffn_width=10240,
        vocabulary=154880, context=202752, rotary_base=1e6, epsilon=1e-5, query_rank=768, kv_rank=512, rotary_width=64,
        experts=Experts(used=4, count=64, width=1536), dense_layers=1,
    ),
    "phi4-14b": Phi3(
        architecture="phi3", layers=40, width=5120, heads=40, kv_heads=10, head_width=128, ffn_width=17920,
        vocabulary=100352, context=16384, rotary_base=2.5e5, epsilon=1e-5,
    ),
}
# fmt: on
