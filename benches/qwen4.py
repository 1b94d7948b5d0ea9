"""The keys and tensors of Qwen3.8-Flash-Next."""

from dataclasses import dataclass, replace

from architectures import Keys, Qwen35, Tensors
from tensors import BRANCH_GAIN, Role, Tensor, floats, matrix, norm

GRAM_TOKENS = 3
GRAM_HEADS = 16
# Odd, and small enough that no product with a token overflows.
MULTIPLIERS = [23703573157769, 20109073645365, 8052911324071]


@dataclass(frozen=True, kw_only=True)
class Qwen4(Qwen35):
    """With fewer layers than `all_layers`, its tables of n-grams are smaller in proportion."""

    all_layers: int
    gram_rows: int
    streams: int = 4
    rank: int = 320
    index_heads: int = 4
    index_width: int = 128

    def gram_sizes(self) -> list[int]:
        return [self.gram_rows * self.layers // self.all_layers + 2 * head + 1 for head in range(GRAM_HEADS)]

    def own_keys(self) -> Keys:
        sizes, blocks = self.gram_sizes(), range(self.layers + self.drafts)
        return {
            **super().own_keys(),
            "hyper_connection.count": self.streams,
            "hyper_connection.low_rank": self.rank,
            "attention.indexer.head_count": self.index_heads,
            "attention.indexer.key_length": self.index_width,
            "attention.indexer.top_k": 2048,
            "attention.compress_ratios": [0 if self.is_recurrent(index) else 4 for index in blocks],
            "embedding_length_per_layer_input": self.width // GRAM_HEADS,
            "ple.layers": [min(1, self.layers - 1)],
            "ple.ngram_size": GRAM_TOKENS,
            "ple.heads_per_ngram": GRAM_HEADS // (GRAM_TOKENS - 1),
            "ple.conv_kernel": self.taps,
            "ple.eos_token_id": self.vocabulary - 1,
            "ple.layer_multipliers": tuple(MULTIPLIERS),
            "ple.head_offsets": tuple(sum(sizes[:head]) for head in range(GRAM_HEADS)),
            "ple.head_vocab_sizes": tuple(sizes),
        }

    def outside_layers(self, last_norm: str = "output_hc") -> Tensors:
        yield Tensor("token_embd.weight", (self.vocabulary, self.width), Role.EMBEDDING, 1.0)
        shape = (sum(self.gram_sizes()), self.width // GRAM_HEADS)
        yield Tensor("per_layer_token_embd.weight", shape, Role.GRAMS, 1.0)
        yield from self.blend(last_norm, injects=False)
        yield matrix("output", self.vocabulary, self.width)

    def blend(self, name: str, *, injects: bool = True) -> Tensors:
        # Its gates are about a half, and what it gives is to have an RMS of 1.
        yield norm(f"{name}_norm", self.streams * self.width, gain=2.0)
        rows = self.rank + self.streams * injects
        yield matrix(f"{name}_down{'_inject' * injects}", rows, self.streams * self.width, gain=0.5)
        yield matrix(f"{name}_up", self.streams * self.width, self.rank)

    def layer(self, index: int, second_norm: str = "post_attention_norm") -> Tensors:
        blends = {"attn_norm.weight": "hc_attn", f"{second_norm}.weight": "hc_ffn"}
        for tensor in super().layer(index, second_norm):
            yield from self.blend(blends[tensor.name]) if tensor.name in blends else [tensor]
        if not self.is_recurrent(index):
            for side, heads in (("q", self.index_heads), ("k", 1)):
                yield matrix(f"indexer.{side}_proj", heads * self.index_width, self.width)
                yield norm(f"indexer.{side}_norm", self.index_width)
        if index == min(1, self.layers - 1):
            yield matrix("ple_key", self.streams * self.width, self.width)
            yield matrix("ple_value", self.width, self.width, gain=BRANCH_GAIN)
            yield from (norm(f"ple_norm_{part}", self.streams * self.width) for part in ("key", "query", "conv"))
            yield floats("ple_conv1d.weight", self.streams * self.width, self.taps, deviation=BRANCH_GAIN / self.taps)

    def draft_vectors(self) -> Tensors:
        yield norm("nextn.enorm", self.width)
        yield norm("nextn.hnorm", self.streams * self.width)
        yield from (replace(part, name=f"nextn.{part.name}") for part in self.blend("hc_head", injects=False))
