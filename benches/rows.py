"""The rows of the side-by-side benchmark: what each runs, and the ratios that it aims at."""

from dataclasses import dataclass, replace

from shapes import SHAPES

SEVEN, EIGHT, LARGE, EXPERTS, TRAINED = "llama2-7b", "qwen3-8b", "qwen3.8-27b", "qwen3.5-35b-a3b", "trained"
FLASH, GRANITE = "qwen3.8-flash-next", "granite3.1-1b-a400m"
MODELS = (*SHAPES, TRAINED)
ALL_ON_GPU = ("-ngl 99",)
CPU_ALONE = "-ngl 0 -dev none"


@dataclass(frozen=True)
class Row:
    name: str
    work: str
    model: str
    # The least ratios to llama.cpp, or for speculation and pinning to our own speed without that.
    decode_goal: float | None
    prefill_goal: float | None
    # Each is tried, and the best that runs counts.
    peer_settings: tuple[str, ...] = ALL_ON_GPU
    on_gpu: bool = True
    gpu_gib: float | None = None
    # For the whole process, with its file cache.
    ram_gib: float | None = None
    pinned_gib: float | None = None
    cores: int = 4
    prompt: int = 512
    generate: int = 64
    sequences: int = 1
    context: int = 4096
    compile_flags: tuple[str, ...] = ()
    bench_flags: tuple[str, ...] = ()
    # Compiles for this in place of the card's own.
    architecture: str | None = None
    # The card's processors that both engines may use.
    processors: int | None = None
    # Of the model's layers, only so many, with their matrices in this type.
    layers: int | None = None
    layer_type: str | None = None
    # The build of llama.cpp, unless it is the native one.
    peer: str | None = None
    # Our CPU path.
    cpu_path: str | None = None
    # Decoding also meets its goal at this share of the cores' bandwidth.
    enough_bandwidth: float | None = None
    # In `prompts`. With it, the row measures speculation.
    text: str | None = None
    # With this, the file has a block that drafts, and a round of guesses is to cost at most so many plain steps.
    round_goal: float | None = None


def on_cpu(name: str, work: str, model: str, decode_goal: float | None, prefill_goal: float | None) -> Row:
    return Row(name, work, model, decode_goal, prefill_goal, (CPU_ALONE,), on_gpu=False, cores=2)


def tokens_for(model: str) -> int:
    """A cache of experts needs longer to settle."""
    return 200 if SHAPES[model].experts else Row.generate


def in_memory(model: str, gib: float, *settings: str) -> Row:
    work = f"{model} in {gib} GiB"
    return Row(f"{model}-{gib}gib", work, model, 1.5, 1.2, settings, gpu_gib=gib, generate=tokens_for(model))


def experts_in(gib: float, *settings: str) -> Row:
    return replace(in_memory(EXPERTS, gib, *settings), name=f"experts-{gib}gib")


def batch(tokens: int, flags: str = "") -> str:
    return f"-ngl 99 {flags}{' ' if flags else ''}-ub {tokens} -b {tokens}"


def reading(name: str, model: str, tokens: int, processors: int | None, goal: float, *settings: str) -> Row:
    """Only its prefill counts. With 6 processors it stands for a GTX 1050 Ti, and with 28 for an RTX 3060."""
    card = {None: "", 6: ", 6 processors as sm_61", 28: ", 28 processors"}[processors]
    work = f"{model}, {tokens:,} tokens{card}"
    row = Row(name, work, model, None, goal, settings, prompt=tokens, context=tokens + 256, processors=processors)
    if processors == 6:
        return replace(row, architecture="sm_61", peer="pascal", generate=4)
    return replace(row, architecture="sm_86", generate=4) if processors else replace(row, generate=200)


def limited(row: Row, gib: float) -> Row:
    settings = tuple(flags + NOT_MAPPED for flags in row.peer_settings)
    return replace(row, work=row.work.replace(",", f" in {gib} GiB,", 1), gpu_gib=gib, peer_settings=settings)


def shortened(row: Row, layers: int) -> Row:
    return replace(row, work=f"{layers} layers of {row.work}", layers=layers)


def small_quant(kind: str) -> list[Row]:
    name = kind.lower()
    rows = [
        Row(f"{name}-gpu", f"{LARGE}, all on the GPU", LARGE, 1.3, None),
        reading(f"{name}-28", LARGE, 512, 28, 1.0, *ALL_ON_GPU),
        shortened(reading(f"{name}-sm61", LARGE, 512, 6, 1.0, *ALL_ON_GPU), 8),
    ]
    return [replace(row, work=row.work.replace(LARGE, f"{LARGE} in {kind}"), layer_type=kind) for row in rows]


def without_goals(model: str) -> list[Row]:
    gpu = Row(f"shape-{model}-gpu", f"{model}, all on the GPU", model, None, None, generate=tokens_for(model))
    cpu = on_cpu(f"shape-{model}-cpu", f"{model}, CPU alone", model, None, None)
    return [gpu, replace(cpu, generate=gpu.generate)]


def speculation(kind: str, work: str, goal: float, *flags: str) -> list[Row]:
    cpu = on_cpu(f"speculation-{kind}-cpu", f"speculation, {work}, CPU", TRAINED, goal, None)
    cpu = replace(cpu, peer_settings=(), text=f"{kind}.txt", generate=300, bench_flags=flags)
    return [cpu, replace(cpu, name=f"speculation-{kind}-gpu", work=f"speculation, {work}, GPU", on_gpu=True, cores=4)]


def rounds(name: str, model: str, gib: float, guesses: int, goal: float, *flags: str) -> Row:
    work = ", ".join([f"{model} in {gib} GiB", f"{guesses} guesses", *flags])
    row = Row(f"round-{name}-{gib}gib{'-no-stream' if flags else ''}", work, model, None, None, (), gpu_gib=gib)
    drafting = ("--draft-tokens", str(guesses))
    return replace(row, generate=tokens_for(model) // 2, compile_flags=flags, bench_flags=drafting, round_goal=goal)


def pinning(gib: float, goal: float) -> Row:
    row = Row(f"pinned-{gib}gib", f"{EXPERTS} in 7.5 GiB, {gib} GiB pinned", EXPERTS, goal, goal, (), gpu_gib=7.5)
    return replace(row, pinned_gib=gib, prompt=8192, generate=200, context=8448)


def in_ram(row: Row, name: str, gib: float, decode_goal: float, prefill_goal: float | None, *settings: str) -> Row:
    """llama.cpp must map its file, since a copy would not fit."""
    row = replace(row, name=name, work=f"{row.work}, {gib} GiB of RAM", ram_gib=gib, peer_settings=settings)
    return replace(row, decode_goal=decode_goal, prefill_goal=prefill_goal, generate=200)


# Older releases of llama.cpp lack some of these. A setting that a build refuses is reported and passed over.
NOT_MAPPED = " -lm none"
DENSE_SMALL = ("-ngl 99 -ncffn 27 -lm none", "-ngl 20 -lm none")
DENSE = Row("dense-3.5gib", f"{EIGHT} in 3.5 GiB", EIGHT, 2.0, 1.2, DENSE_SMALL, gpu_gib=3.5)
EXPERTS_LARGE = experts_in(7.5, "-ngl 99 -cmoe --moe-cache-mib 4800 -lm none", "-ngl 99 -ncmoe 30 -lm none")
ONE_BATCH = batch(8192, "-ncmoe 35")
DENSE_BATCHES = (batch(512), batch(2048))
DEEP = shortened(reading("prompt-8b-28", EIGHT, 16384, 28, 1.3, *DENSE_BATCHES), 8)
LONG_PROMPTS = [
    limited(reading("prompt-35b", EXPERTS, 8192, None, 1.5, ONE_BATCH), 7.5),
    limited(reading("prompt-35b-28", EXPERTS, 8192, 28, 1.4, ONE_BATCH), 7.5),
    limited(reading("prompt-35b-3.5gib-28", EXPERTS, 8192, 28, 1.4, batch(4096, "-cmoe"), batch(2048, "-cmoe")), 3.5),
    limited(reading("prompt-35b-sm61", EXPERTS, 4096, 6, 1.5, batch(4096, "-ncmoe 32")), 7.5),
    reading("prompt-8b-short-sm61", EIGHT, 512, 6, 1.25, *ALL_ON_GPU),
    shortened(reading("prompt-8b-sm61", EIGHT, 8192, 6, 1.25, *DENSE_BATCHES), 8),
    DEEP,
    replace(
        DEEP,
        name="prompt-8b-q8-28",
        work=f"{DEEP.work}, 8-bit cache",
        prefill_goal=1.2,
        peer_settings=tuple(f"{flags} -ctk q8_0 -ctv q8_0" for flags in DENSE_BATCHES),
        compile_flags=("--kv", "q8"),
    ),
    limited(reading("prompt-27b-28", LARGE, 8192, 28, 1.4, batch(2048, "-ncffn 60")), 7.5),
]
# A quarter of its layers, in a quarter of 11.3 GiB and of 56 GiB.
QUARTER = shortened(Row("", f"{FLASH} in 2.8 GiB", FLASH, None, None, gpu_gib=2.825, prompt=8192, context=8448), 12)
SMALL_MIXTURE = replace(on_cpu("", f"{GRANITE}, CPU alone", GRANITE, None, None), context=1024, layer_type="Q8_0")
TIERS = [
    pinning(15, 0.9),
    pinning(1, 0.6),
    in_ram(EXPERTS_LARGE, "ram-35b", 12, 1.5, None, "-ngl 99 -cmoe --moe-cache-mib 4800", "-ngl 99 -ncmoe 30"),
    in_ram(QUARTER, "ram-flash-next", 14, 1.5, 1.3, batch(4096, "-cmoe"), batch(2048, "-cmoe")),
    # That leaves room for half of its experts.
    in_ram(SMALL_MIXTURE, "ram-granite-cpu", 0.95, 1.0, None, CPU_ALONE, f"{CPU_ALONE} --no-repack"),
]

ROWS = [
    *LONG_PROMPTS,
    *TIERS,
    Row("gpu-llama", f"{SEVEN}, all on the GPU", SEVEN, 1.3, 1.0),
    Row("gpu-qwen", f"{EIGHT}, all on the GPU", EIGHT, 1.3, 1.0),
    Row("gpu-sm61", f"{EIGHT}, all on the GPU, as sm_61 code", EIGHT, None, None, architecture="sm_61"),
    Row("gpu-experts", f"{EXPERTS}, all on the GPU", EXPERTS, 1.4, 1.0, generate=200),
    Row("gpu-long", f"{EIGHT}, all on the GPU, after 16,384 tokens", EIGHT, 1.2, 1.0, prompt=16384, context=16896),
    Row("gpu-batch", f"{EIGHT}, all on the GPU, 8 sequences", EIGHT, 1.2, None, sequences=8, context=8192),
    EXPERTS_LARGE,
    replace(
        EXPERTS_LARGE,
        name="experts-topic",
        work=f"{EXPERTS_LARGE.work}, a drifting topic",
        decode_goal=None,
        prefill_goal=None,
        peer_settings=(),
        bench_flags=("--topic", "16"),
    ),
    experts_in(3.5, "-ngl 99 -cmoe --moe-cache-mib 800 -lm none", "-ngl 99 -cmoe -lm none"),
    DENSE,
    replace(
        DENSE,
        name="dense-no-stream",
        work=f"{DENSE.work}, --no-stream",
        decode_goal=1.25,
        prefill_goal=None,
        compile_flags=("--no-stream",),
    ),
    in_memory("gemma4-26b-a4b", 7.5, "-ngl 99 -cmoe --moe-cache-mib 4800 -lm none", "-ngl 99 -ncmoe 21 -lm none"),
    in_memory(
        "gpt-oss-20b",
        7.5,
        *(f"-ngl 99 -cmoe --moe-cache-mib 5600{share} -lm none" for share in ("", " --moe-cache-cpu-share 0.25")),
        "-ngl 99 -ncmoe 11 -lm none",
    ),
    in_memory("gemma4-12b", 7.5, *(f"-ngl 99 -ncffn {layers} -lm none" for layers in (1, 2))),
    *small_quant("IQ3_XXS"),
    *small_quant("IQ2_S"),
    replace(on_cpu("cpu-dense", f"{EIGHT}, CPU alone", EIGHT, 1.1, 1.1), enough_bandwidth=0.92),
    replace(on_cpu("cpu-experts", f"{EXPERTS}, CPU alone", EXPERTS, 1.1, 1.1), enough_bandwidth=0.92, generate=200),
    replace(on_cpu("cpu-avx2", f"{EIGHT}, CPU alone, AVX2", EIGHT, 1.1, 1.0), peer="avx2", cpu_path="avx2"),
    replace(
        on_cpu("cpu-portable", f"{EIGHT}, CPU alone, portable", EIGHT, 1.1, 1.0), peer="portable", cpu_path="portable"
    ),
    *(rounds("27b", LARGE, gib, 3, 1.35, *flags) for gib in (7.5, 11.3) for flags in ((), ("--no-stream",))),
    rounds("35b", EXPERTS, 7.5, 2, 1.8),
    *speculation("edit", "editing code", 1.5),
    *speculation("prose", "writing prose", 0.97, "--temperature", "0.8"),
]
# These run only when they are asked for, since together they would take hours.
SHAPE_ROWS = [row for model in SHAPES for row in without_goals(model)]
ALL_ROWS = ROWS + SHAPE_ROWS
