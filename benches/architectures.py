"""The keys and tensors that llama.cpp's converter writes for each family, given a model's sizes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tensors import BRANCH_GAIN, Role, Tensor, floats, matrix, norm

# A tuple has numbers of 64 bits.
Value = bool | int | float | str | list[int] | list[bool] | tuple[int, ...]
# Without the architecture's prefix. A number's Python type decides its type in the file.
Keys = dict[str, Value]
Tensors = Iterator[Tensor]
SIGMOID_GATING = 2


@dataclass(frozen=True)
class Experts:
    used: int
    count: int
    width: int


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """Attention and then a gated FFN or experts, each after a norm. A family overrides what it does otherwise."""

    architecture: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_width: int
    # Of a dense FFN.
    ffn_width: int
    vocabulary: int
    context: int
    rotary_base: float
    epsilon: float = 1e-6
    experts: Experts | None = None
    # So many of the first layers have a dense FFN in place of the experts.
    dense_layers: int = 0
    has_head_norms: bool = False
    # The embedding table is also the output matrix.
    is_tied: bool = False
    quant: str = "Q4_K_M"
    # In place of the type that the quant gives the table.
    embedding_type: str | None = None

    def keys(self) -> Keys:
        keys: Keys = {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.width,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.layer_norm_rms_epsilon": self.epsilon,
            "rope.freq_base": self.rotary_base,
        }
        if self.ffn_width:
            keys["feed_forward_length"] = self.ffn_width
        if self.experts:
            keys |= {"expert_count": self.experts.count, "expert_used_count": self.experts.used}
            keys["expert_feed_forward_length"] = self.experts.width
        return keys | self.own_keys()

    def own_keys(self) -> Keys:
        return self.head_keys()

    def head_keys(self) -> Keys:
        return {"attention.key_length": self.head_width, "attention.value_length": self.head_width}

    def tensors(self) -> Tensors:
        yield from self.outside_layers()
        for index in range(self.layers):
            yield from (replace(tensor, name=f"blk.{index}.{tensor.name}") for tensor in self.layer(index))

    def embedding_scale(self) -> float:
        """What the model multiplies an embedding by."""
        return 1.0

    def outside_layers(self, last_norm: str = "output_norm") -> Tensors:
        yield Tensor("token_embd.weight", (self.vocabulary, self.width), Role.EMBEDDING, 1 / self.embedding_scale())
        if self.is_tied:
            # With weights of one sign, a token would meet its own embedding and be certain to follow itself.
            yield floats(f"{last_norm}.weight", self.width, deviation=self.embedding_scale() * self.width**-0.5)
        else:
            yield norm(last_norm, self.width)
            yield matrix("output", self.vocabulary, self.width)

    def layer(self, index: int, second_norm: str = "ffn_norm") -> Tensors:
        yield norm("attn_norm", self.width)
        yield from self.mixer(index)
        yield norm(second_norm, self.width)
        if self.experts and index >= self.dense_layers:
            yield Tensor("ffn_gate_inp.weight", (self.experts.count, self.width), Role.ROUTER, self.width**-0.5)
            yield from self.routed(self.experts)
        else:
            yield from self.dense()

    def mixer(self, index: int) -> Tensors:
        return self.attention()

    def attention(self, *, is_gated: bool = False) -> Tensors:
        queries = self.heads * self.head_width
        yield matrix("attn_q", 2 * queries if is_gated else queries, self.width)
        yield matrix("attn_k", self.kv_heads * self.head_width, self.width)
        yield matrix("attn_v", self.kv_heads * self.head_width, self.width)
        yield matrix("attn_output", self.width, queries, gain=BRANCH_GAIN)
        if self.has_head_norms:
            yield norm("attn_q_norm", self.head_width)
            yield norm("attn_k_norm", self.head_width)

    def dense(self) -> Tensors:
        return self.gated_ffn("", self.ffn_width)

    def routed(self, experts: Experts) -> Tensors:
        return self.gated_ffn("_exps", experts.width, experts.count)

    def gated_ffn(self, suffix: str, neurons: int, *copies: int) -> Tensors:
        yield matrix(f"ffn_gate{suffix}", *copies, neurons, self.width)
        yield matrix(f"ffn_up{suffix}", *copies, neurons, self.width)
        yield matrix(f"ffn_down{suffix}", *copies, self.width, neurons, gain=BRANCH_GAIN)


def yarn(factor: float, original_context: int) -> Keys:
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": original_context,
        "rope.scaling.yarn_beta_fast": 32.0,
        "rope.scaling.yarn_beta_slow": 1.0,
    }


class Llama(Decoder):
    def own_keys(self) -> Keys:
        return self.head_keys() | {"vocab_size": self.vocabulary, "rope.dimension_count": self.head_width}


@dataclass(frozen=True, kw_only=True)
class Mistral3(Llama):
    original_context: int

    def own_keys(self) -> Keys:
        scaling = yarn(self.context / self.original_context, self.original_context)
        scaling |= {"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": 0.1}
        return super().own_keys() | scaling


@dataclass(frozen=True, kw_only=True)
class Granite(Decoder):
    logit_scale: float

    def embedding_scale(self) -> float:
        return 12.0

    def keys(self) -> Keys:
        # An expert's width goes under the dense FFN's key.
        return {key: value for key, value in super().keys().items() if key != "expert_feed_forward_length"}

    def own_keys(self) -> Keys:
        return {
            "vocab_size": self.vocabulary,
            "rope.dimension_count": self.head_width,
            "attention.scale": 1 / self.head_width,
            "embedding_scale": self.embedding_scale(),
            "residual_scale": 0.22,
            "logit_scale": self.logit_scale,
        }


class Phi3(Decoder):
    def own_keys(self) -> Keys:
        return {
            "rope.scaling.original_context_length": self.context,
            "rope.dimension_count": self.head_width,
            "attention.sliding_window": 0,
        }

    def mixer(self, index: int) -> Tensors:
        yield matrix("attn_qkv", (self.heads + 2 * self.kv_heads) * self.head_width, self.width)
        yield matrix("attn_output", self.width, self.heads * self.head_width, gain=BRANCH_GAIN)

    def dense(self) -> Tensors:
        yield matrix("ffn_up", 2 * self.ffn_width, self.width)
        yield matrix("ffn_down", self.width, self.ffn_width, gain=BRANCH_GAIN)


@dataclass(frozen=True, kw_only=True)
class Qwen3Next(Decoder):
    """Three layers of DeltaNet to one of gated attention."""

    delta_value_heads: int
    delta_key_heads: int = 16
    delta_head_width: int = 128
    taps: int = 4
    attention_interval: int = 4
    has_head_norms: bool = True

    def is_recurrent(self, index: int) -> bool:
        return (index + 1) % self.attention_interval != 0

    def own_keys(self) -> Keys:
        keys: Keys = {
            **self.head_keys(),
            "rope.dimension_count": self.head_width // 4,
            "ssm.conv_kernel": self.taps,
            "ssm.state_size": self.delta_head_width,
            "ssm.group_count": self.delta_key_heads,
            "ssm.time_step_rank": self.delta_value_heads,
            "ssm.inner_size": self.delta_value_heads * self.delta_head_width,
            "attention.recurrent_layers": [self.is_recurrent(index) for index in range(self.layers)],
            "full_attention_interval": self.attention_interval,
        }
        if self.experts:
            keys["expert_shared_feed_forward_length"] = self.experts.width
        return keys

    def layer(self, index: int, second_norm: str = "post_attention_norm") -> Tensors:
        return super().layer(index, second_norm)

    def mixer(self, index: int) -> Tensors:
        return self.delta_net() if self.is_recurrent(index) else self.attention(is_gated=True)

    def delta_net(self) -> Tensors:
        values = self.delta_value_heads * self.delta_head_width
        channels = 2 * self.delta_key_heads * self.delta_head_width + values
        yield matrix("attn_qkv", channels, self.width)
        yield matrix("attn_gate", values, self.width)
        yield floats("ssm_conv1d.weight", channels, self.taps, deviation=self.taps**-0.5)
        # The state then fades over about ten tokens. A positive `ssm_a` would make it grow without bound.
        yield floats("ssm_dt.bias", self.delta_value_heads, mean=-2.0, deviation=0.5)
        yield floats("ssm_a", self.delta_value_heads, mean=-1.0, deviation=0.1)
        yield from self.delta_rates()
        yield norm("ssm_norm", self.delta_head_width)
        yield matrix("ssm_out", self.width, values, gain=BRANCH_GAIN)

    def delta_rates(self) -> Tensors:
        yield matrix("ssm_ba", 2 * self.delta_value_heads, self.width)

    def routed(self, experts: Experts) -> Tensors:
        yield from super().routed(experts)
        yield floats("ffn_gate_inp_shexp.weight", self.width, deviation=self.width**-0.5)
        yield from self.gated_ffn("_shexp", experts.width)


@dataclass(frozen=True, kw_only=True)
class Qwen35(Qwen3Next):
    # Whether one more block follows the layers, and drafts.
    drafts: bool = False

    def is_recurrent(self, index: int) -> bool:
        return index < self.layers and super().is_recurrent(index)

    def own_keys(self) -> Keys:
        keys: Keys = {**super().own_keys(), "rope.dimension_sections": [11, 11, 10, 0]}
        if self.drafts:
            keys["attention.recurrent_layers"] = [self.is_recurrent(index) for index in range(self.layers + 1)]
            keys |= {"block_count": self.layers + 1, "nextn_predict_layers": 1}
        return keys

    def tensors(self) -> Tensors:
        yield from super().tensors()
        if self.drafts:
            block = [
                matrix("nextn.eh_proj", self.width, 2 * self.width),
                *self.draft_vectors(),
                *self.layer(self.layers),
            ]
            yield from (replace(tensor, name=f"blk.{self.layers}.{tensor.name}") for tensor in block)

    def draft_vectors(self) -> Tensors:
        return (norm(f"nextn.{name}", self.width) for name in ("enorm", "hnorm", "shared_head_norm"))

    def delta_rates(self) -> Tensors:
        yield matrix("ssm_beta", self.delta_value_heads, self.width)
        yield matrix("ssm_alpha", self.delta_value_heads, self.width)


@dataclass(frozen=True, kw_only=True)
class Gemma(Decoder):
    window: int
    has_head_norms: bool = True
    is_tied: bool = True

    def embedding_scale(self) -> float:
        return float(self.width**0.5)

    def own_keys(self) -> Keys:
        return self.head_keys() | {"attention.sliding_window": self.window, "rope.freq_base_swa": 1e4}

    def layer(self, index: int, second_norm: str = "ffn_norm") -> Tensors:
        yield from super().layer(index, second_norm)
        # These norms set what a block adds. Attention's result is an average, and so is much the same for all tokens.
        yield norm("post_attention_norm", self.width, BRANCH_GAIN / 4)
        yield norm("post_ffw_norm", self.width, BRANCH_GAIN / 2)


class Gemma3(Gemma):
    def own_keys(self) -> Keys:
        return super().own_keys() | {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}


@dataclass(frozen=True, kw_only=True)
class Gemma4(Gemma):
    """`kv_heads` and `head_width` are those of the layers with a window."""

    global_kv_heads: int
    global_head_width: int = 512
    global_interval: int = 6
    # In the global layers.
    are_keys_values: bool = True
    # Of the embedding that each layer has for itself.
    layer_input_width: int = 0
    # The last layers that read an earlier one's cache, as a share, so that a file with fewer layers has some too.
    sharing: float = 0.0

    def is_global(self, index: int) -> bool:
        return (index + 1) % self.global_interval == 0

    def caching_layers(self) -> int:
        """Where a cache is shared, these end with a global layer, so that there is a cache of each kind."""
        if not self.sharing:
            return self.layers
        periods = max(1, round(self.layers * (1 - self.sharing) / self.global_interval))
        return min(self.layers, periods * self.global_interval)

    def own_keys(self) -> Keys:
        are_global = [self.is_global(index) for index in range(self.layers)]
        keys: Keys = {
            **super().own_keys(),
            "attention.key_length": self.global_head_width,
            "attention.value_length": self.global_head_width,
            "rope.dimension_count": self.global_head_width,
            "attention.key_length_swa": self.head_width,
            "attention.value_length_swa": self.head_width,
            "rope.dimension_count_swa": self.head_width,
            "attention.sliding_window_pattern": [not is_global for is_global in are_global],
            "attention.shared_kv_layers": self.layers - self.caching_layers(),
            "embedding_length_per_layer_input": self.layer_input_width,
            "final_logit_softcapping": 30.0,
        }
        if self.global_kv_heads != self.kv_heads:
            keys["attention.head_count_kv"] = [self.global_kv_heads if it else self.kv_heads for it in are_global]
        return keys

    def tensors(self) -> Tensors:
        if self.layers >= self.global_interval:
            # Divisors of the frequencies, which leave all but a quarter of the pairs unturned.
            pairs = self.global_head_width // 2
            divisors = tuple(1.0 if pair < pairs // 4 else 1e30 for pair in range(pairs))
            yield Tensor("rope_freqs.weight", (pairs,), Role.FLOATS, 0.0, divisors)
        if self.layer_input_width:
            inputs = self.layers * self.layer_input_width
            yield Tensor(
                "per_layer_token_embd.weight", (self.vocabulary, inputs), Role.MATRIX, self.layer_input_width**-0.5
            )
            yield matrix("per_layer_model_proj", inputs, self.width)
            yield norm("per_layer_proj_norm", self.layer_input_width)
        yield from super().tensors()

    def layer(self, index: int, second_norm: str = "ffn_norm") -> Tensors:
        yield from super().layer(index, second_norm)
        if self.layer_input_width:
            yield matrix("inp_gate", self.layer_input_width, self.width)
            yield matrix("proj", self.width, self.layer_input_width)
            yield norm("post_norm", self.width, BRANCH_GAIN / 2)
        yield floats("layer_output_scale.weight", 1, mean=1.0)

    def mixer(self, index: int) -> Tensors:
        is_global = self.is_global(index)
        head_width = self.global_head_width if is_global else self.head_width
        kv_heads = self.global_kv_heads if is_global else self.kv_heads
        yield matrix("attn_q", self.heads * head_width, self.width)
        # The model does not scale its scores, so this does.
        yield norm("attn_q_norm", head_width, head_width**-0.5)
        if index < self.caching_layers():
            yield matrix("attn_k", kv_heads * head_width, self.width)
            yield norm("attn_k_norm", head_width)
            if not (is_global and self.are_keys_values):
                yield matrix("attn_v", kv_heads * head_width, self.width)
        yield matrix("attn_output", self.width, self.heads * head_width)

    def routed(self, experts: Experts) -> Tensors:
        yield floats("ffn_gate_inp.scale", self.width, mean=self.width**0.5)
        yield matrix("ffn_gate_up_exps", experts.count, 2 * experts.width, self.width)
        yield matrix("ffn_down_exps", experts.count, self.width, experts.width)
        yield floats("ffn_down_exps.scale", experts.count, mean=1.0)
        yield from self.dense()
        yield from (norm(name, self.width) for name in ("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"))


@dataclass(frozen=True, kw_only=True)
class GptOss(Decoder):
    window: int
    original_context: int

    def own_keys(self) -> Keys:
        scaling = yarn(self.context / self.original_context, self.original_context)
        scaling["rope.scaling.yarn_truncate"] = False
        return self.head_keys() | scaling | {"attention.sliding_window": self.window}

    def layer(self, index: int, second_norm: str = "post_attention_norm") -> Tensors:
        for tensor in super().layer(index, second_norm):
            yield tensor
            if tensor.role in (Role.MATRIX, Role.ROUTER):
                yield floats(tensor.name.replace(".weight", ".bias"), *tensor.shape[:-1])
        yield floats("attn_sinks.weight", self.heads, deviation=1.0)


@dataclass(frozen=True, kw_only=True)
class Lfm2(Decoder):
    # The others have a short convolution.
    attention_layers: tuple[int, ...]
    taps: int = 3
    has_head_norms: bool = True
    is_tied: bool = True

    def own_keys(self) -> Keys:
        kv_heads = [self.kv_heads if index in self.attention_layers else 0 for index in range(self.layers)]
        keys: Keys = {"attention.head_count_kv": kv_heads, "vocab_size": self.vocabulary}
        keys["shortconv.l_cache"] = self.taps
        if self.experts:
            keys |= {"leading_dense_block_count": self.dense_layers, "expert_gating_func": SIGMOID_GATING}
        return keys

    def outside_layers(self, last_norm: str = "token_embd_norm") -> Tensors:
        return super().outside_layers(last_norm)

    def mixer(self, index: int) -> Tensors:
        if index in self.attention_layers:
            yield from self.attention()
        else:
            yield matrix("shortconv.in_proj", 3 * self.width, self.width)
            yield floats("shortconv.conv.weight", self.width, self.taps, deviation=self.taps**-0.5)
            yield matrix("shortconv.out_proj", self.width, self.width, gain=BRANCH_GAIN)

    def routed(self, experts: Experts) -> Tensors:
        yield floats("exp_probs_b.bias", experts.count)
        yield from super().routed(experts)


@dataclass(frozen=True, kw_only=True)
class GlmFlash(Decoder):
    """Latent attention, and one shared expert. `head_width` is that of queries and values once they are expanded."""

    query_rank: int
    kv_rank: int
    rotary_width: int

    def own_keys(self) -> Keys:
        return {
            "vocab_size": self.vocabulary,
            "attention.q_lora_rank": self.query_rank,
            "attention.kv_lora_rank": self.kv_rank,
            "attention.key_length": self.kv_rank + self.rotary_width,
            "attention.value_length": self.kv_rank,
            "attention.key_length_mla": self.head_width,
            "attention.value_length_mla": self.head_width,
            "rope.dimension_count": self.rotary_width,
            "leading_dense_block_count": self.dense_layers,
            "expert_group_count": 1,
            "expert_group_used_count": 1,
            "expert_gating_func": SIGMOID_GATING,
            "expert_shared_count": 1,
            "expert_weights_scale": 1.8,
            "expert_weights_norm": True,
        }

    def mixer(self, index: int) -> Tensors:
        yield matrix("attn_q_a", self.query_rank, self.width)
        yield norm("attn_q_a_norm", self.query_rank)
        yield matrix("attn_q_b", self.heads * self.head_width, self.query_rank)
        yield matrix("attn_kv_a_mqa", self.kv_rank + self.rotary_width, self.width)
        yield norm("attn_kv_a_norm", self.kv_rank)
        yield matrix("attn_k_b", self.heads, self.kv_rank, self.head_width - self.rotary_width)
        yield matrix("attn_v_b", self.heads, self.head_width, self.kv_rank)
        yield matrix("attn_output", self.width, self.heads * self.head_width, gain=BRANCH_GAIN)

    def routed(self, experts: Experts) -> Tensors:
        yield floats("exp_probs_b.bias", experts.count)
        yield from super().routed(experts)
        yield from self.gated_ffn("_shexp", experts.width)
