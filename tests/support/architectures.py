"""Architectures with caches of their own: few layers, but the tensors that each loader asks for."""

from support.models import transformer, write_gguf

WIDTH, VOCABULARY, HEADS, FF, EXPERTS, USED, EXPERT_FF = 2048, 8192, 32, 4096, 8, 4, 256
QUERY_RANK, RANK, ROPE, HEAD, INDEX_HEADS, INDEX, STREAMS = 768, 512, 64, 128, 32, 128, 4
QK = ("attn_q_norm", "attn_k_norm")
POST = ("post_attention_norm", "post_ffw_norm")
ENDS = {
    "token_embd": (WIDTH, VOCABULARY),
    "output_norm": (WIDTH,),
    "output": (WIDTH, VOCABULARY),
}
NORMS = {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
NEXT_TOKEN = {
    "nextn.eh_proj": (2 * WIDTH, WIDTH),
    "nextn.enorm": (WIDTH,),
    "nextn.hnorm": (WIDTH,),
}
INDEXER = {
    "indexer.k_norm": (INDEX,),
    "indexer.k_norm.bias": (INDEX,),
    "indexer.proj": (WIDTH, INDEX_HEADS),
    "indexer.attn_k": (WIDTH, INDEX),
    "indexer.attn_q_b": (QUERY_RANK, INDEX_HEADS * INDEX),
}
MIXING = {
    f"hc_{part}_{name}": shape
    for part in ("attn", "ffn")
    for name, shape in {"fn": (STREAMS * WIDTH, 24), "base": (24,), "scale": (3,)}.items()
}

COMMON_KEYS = {
    "context_length": 131072,
    "embedding_length": WIDTH,
    "feed_forward_length": FF,
    "vocab_size": VOCABULARY,
    "attention.head_count": HEADS,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
EXPERT_KEYS = {
    "expert_count": EXPERTS,
    "expert_used_count": USED,
    "expert_shared_count": 1,
    "expert_feed_forward_length": EXPERT_FF,
    "expert_gating_func": 2,
    "leading_dense_block_count": 1,
}
INDEXER_KEYS = {
    "attention.indexer.head_count": INDEX_HEADS,
    "attention.indexer.key_length": INDEX,
    "attention.indexer.top_k": 2048,
}
MIXING_KEYS = {
    "hyper_connection.count": STREAMS,
    "hyper_connection.sinkhorn_iterations": 2,
    "hyper_connection.epsilon": 1e-6,
}
DELTA_KEYS = {"ssm.conv_kernel": 4, "kda.head_dim": HEAD}


def assembled(keys, blocks, ends=ENDS):
    """Metadata and tensors for `write_gguf`, from the shapes of each block's tensors."""
    keys = COMMON_KEYS | keys | {"block_count": len(blocks)}
    metadata = {f"{{arch}}.{key}": value for key, value in keys.items()}
    shapes = {f"blk.{i}.{name}": s for i, block in enumerate(blocks) for name, s in block.items()}
    tensors = {}
    for name, shape in (ends | shapes).items():
        is_whole = name.endswith((".bias", "ssm_a", "d2t"))
        is_matrix = len(shape) > 1 and shape[0] % 32 == 0 and not name.endswith("_ape")
        kind = "Q8_0" if is_matrix else "F32"
        kind = "I64" if name == "d2t" else "I32" if name.endswith("tid2eid") else kind
        tensors[name if is_whole else f"{name}.weight"] = (shape, kind)
    return metadata, tensors


def tokenizer():
    """A server does not start without one."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    types = [2, 3, 3, *[6] * 256]
    words = VOCABULARY - len(tokens)
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens + [f"w{number}" for number in range(words)],
        "tokenizer.ggml.token_type": types + [1] * words,
        "tokenizer.ggml.mask_token_id": 0,
    }


def feed_forward(width, *experts, suffix=""):
    return {
        f"ffn_gate{suffix}": (WIDTH, width, *experts),
        f"ffn_up{suffix}": (WIDTH, width, *experts),
        f"ffn_down{suffix}": (width, WIDTH, *experts),
    }


def block(layer, bias=True):
    """The norms and the feed-forward part, which is dense in the first layer."""
    if layer == 0:
        return NORMS | feed_forward(FF)
    routed = feed_forward(EXPERT_FF, EXPERTS, suffix="_exps") | {"ffn_gate_inp": (WIDTH, EXPERTS)}
    biases = {"exp_probs_b.bias": (EXPERTS,)} if bias else {}
    return NORMS | routed | biases | feed_forward(EXPERT_FF, suffix="_shexp")


def latent_keys(rope=ROPE):
    return EXPERT_KEYS | {
        "attention.head_count_kv": 1,
        "attention.key_length": RANK + rope,
        "attention.value_length": RANK,
        "attention.key_length_mla": HEAD + rope,
        "attention.value_length_mla": HEAD,
        "attention.q_lora_rank": QUERY_RANK,
        "attention.kv_lora_rank": RANK,
        "rope.dimension_count": rope,
    }


def latent_attention(rope=ROPE):
    return {
        "attn_q_a": (WIDTH, QUERY_RANK),
        "attn_q_a_norm": (QUERY_RANK,),
        "attn_q_b": (QUERY_RANK, HEADS * (HEAD + rope)),
        "attn_kv_a_mqa": (WIDTH, RANK + rope),
        "attn_kv_a_norm": (RANK,),
        "attn_k_b": (HEAD, RANK, HEADS),
        "attn_v_b": (RANK, HEAD, HEADS),
        "attn_output": (HEADS * HEAD, WIDTH),
    }


def delta_attention():
    inner = HEADS * HEAD
    projections = {f"attn_{part}": (WIDTH, inner) for part in "qkv"}
    convolutions = {f"ssm_conv1d_{part}": (4, 1, inner) for part in "qkv"}
    return projections | convolutions | {
        "ssm_f_a": (WIDTH, HEAD),
        "ssm_f_b": (HEAD, inner),
        "ssm_beta": (WIDTH, HEADS),
        "ssm_a": (HEADS,),
        "ssm_dt.bias": (inner,),
        "ssm_norm": (HEAD,),
        "attn_output": (inner, WIDTH),
    }  # fmt: skip


def deepseek32(keys=None):
    """GLM's sparse models have the same layout."""
    blocks = [block(layer) | latent_attention() | INDEXER for layer in range(12)]
    blocks[-1] |= NEXT_TOKEN
    own = {"nextn_predict_layers": 1, **(keys or {})}
    return assembled(latent_keys() | INDEXER_KEYS | own, blocks)


def mistral_large4():
    sources, indexed = [0, 0, 2, 2, 4, 5, 5, 5, 8, 8], [1, 0, 0, 1, 1, 0, 1, 0, 0, 0]
    indexer = INDEXER | {
        "indexer.q_norm": (WIDTH,),
        "indexer.q_norm.bias": (WIDTH,),
        "indexer.attn_q_b": (WIDTH, INDEX_HEADS * INDEX),
        "indexer.ssmax": (INDEX_HEADS,),
        "indexer.ssmax.bias": (INDEX_HEADS,),
    }
    queries = {"attn_q": (WIDTH, HEADS * (HEAD + ROPE))}
    queries |= dict.fromkeys(("attn_ssmax", "attn_ssmax.bias"), (HEADS,))
    blocks = []
    for layer, source in enumerate(sources):
        absent = ("attn_q_",) if source == layer else ("attn_q_", "attn_kv_")
        kept = without(latent_attention(), *absent)
        blocks.append(
            block(layer, bias=False) | queries | kept | (indexer if indexed[layer] else {})
        )
    own = {
        "attention.layer_norm_epsilon": 1e-6,
        "attention.indexer.types": indexed,
        "attention.kv_source_map": sources,
    }
    return assembled(
        latent_keys() | INDEXER_KEYS | own, blocks, ENDS | {"rope_freqs": (ROPE // 2,)}
    )


def glm5_next():
    kv_heads, pool = [0, 0, 0, 1, 0, 0, 0, 1, 0, 1, 1], 4
    pooling = {"indexer_compressor_gate": (WIDTH, INDEX), "indexer_compressor_ape": (INDEX, pool)}
    sparse = latent_attention(rope=0) | INDEXER | pooling
    delta = delta_attention() | {"ssm_g_a": (WIDTH, HEAD), "ssm_g_b": (HEAD, HEADS * HEAD)}
    blocks = [block(i) | (sparse if n else delta) | MIXING for i, n in enumerate(kv_heads[:-1])]
    blocks.append(block(len(blocks)) | sparse | NEXT_TOKEN)
    own = {
        "attention.head_count_kv": kv_heads,
        "attention.indexer.kpool": pool,
        "attention.indexer.types": [int(layer != 7) for layer in range(len(blocks) - 1)],
        "attention.layer_norm_epsilon": 1e-6,
        "nextn_predict_layers": 1,
    }
    return assembled(latent_keys(rope=0) | INDEXER_KEYS | MIXING_KEYS | DELTA_KEYS | own, blocks)


def kimi_k3():
    kv_heads = [0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 1]
    scores = dict.fromkeys(("attn_res_score", "ffn_res_score"), (WIDTH,))
    delta = delta_attention() | {"ssm_g": (WIDTH, HEADS * HEAD)}
    full = latent_attention() | {"attn_gate": (WIDTH, HEADS * HEAD)}
    blocks = [block(i) | scores | (full if heads else delta) for i, heads in enumerate(kv_heads)]
    own = {
        "attention.head_count_kv": kv_heads,
        "attn_res.block_size": 4,
        "activation.situ_beta": 4.0,
        "activation.situ_linear_beta": 25.0,
    }
    return assembled(
        latent_keys() | DELTA_KEYS | own, blocks, ENDS | {"output_res_score": (WIDTH,)}
    )


def grouped_keys(kv_heads=4):
    lengths = dict.fromkeys(("attention.key_length", "attention.value_length"), HEAD)
    return lengths | {"attention.head_count_kv": kv_heads}


def grouped_attention(kv_heads=4, inputs=WIDTH):
    keys = dict.fromkeys(("attn_k", "attn_v"), (inputs, kv_heads * HEAD))
    return keys | {"attn_q": (inputs, HEADS * HEAD), "attn_output": (HEADS * HEAD, WIDTH)}


def minimax_m3():
    attention = grouped_attention() | dict.fromkeys(QK, (HEAD,))
    indexer = {"indexer.q_proj": (WIDTH, 4 * INDEX), "indexer.k_proj": (WIDTH, INDEX)}
    indexer |= dict.fromkeys(("indexer.q_norm", "indexer.k_norm"), (INDEX,))
    blocks = [block(layer) | attention | (indexer if layer else {}) for layer in range(10)]
    own = {
        "rope.dimension_count": ROPE,
        "attention.indexer.head_count": 4,
        "attention.indexer.top_k": 16,
        "attention.indexer.block_size": 128,
        "attention.indexer.local_blocks": 1,
    }
    return assembled(grouped_keys() | EXPERT_KEYS | INDEXER_KEYS | own, blocks)


def compressor(name, length, ratio):
    wide = length * (2 if ratio == 4 else 1)
    shapes = {"kv": (WIDTH, wide), "gate": (WIDTH, wide), "ape": (wide, ratio), "norm": (length,)}
    return {f"{name}_compressor_{part}": shape for part, shape in shapes.items()}


def deepseek4_attention(groups=8, rank=256):
    """Its keys and its tensors, with the mixing of streams around it."""
    keys = {
        "expert_gating_func": 4,
        "expert_weights_scale": 1.5,
        "expert_weights_norm": True,
        "swiglu_clamp_exp": 10.0,
        "rope.dimension_count": ROPE,
        "attention.head_count_kv": 1,
        "attention.key_length": RANK,
        "attention.value_length": RANK,
        "attention.q_lora_rank": QUERY_RANK,
        "attention.sliding_window": 256,
        "attention.output_group_count": groups,
        "attention.output_lora_rank": rank,
    }
    attention = {
        "attn_sinks": (HEADS,),
        "attn_q_a": (WIDTH, QUERY_RANK),
        "attn_q_a_norm": (QUERY_RANK,),
        "attn_q_b": (QUERY_RANK, HEADS * RANK),
        "attn_kv": (WIDTH, RANK),
        "attn_kv_a_norm": (RANK,),
        "attn_output_a": (HEADS * RANK // groups, rank * groups),
        "attn_output_b": (groups * rank, WIDTH),
    }
    return EXPERT_KEYS | MIXING_KEYS | keys, attention | MIXING


def deepseek4(mtp=True):
    """Without `mtp`, the file still claims an MTP block, as converted ones do."""
    keys, attention = deepseek4_attention()
    ratios = [0, 0, 4, 128, 4, 128, 4, 128, 4, 128, 4, 0]
    indexer = {name: INDEXER[name] for name in ("indexer.proj", "indexer.attn_q_b")}
    by_ratio = {
        0: {},
        4: compressor("attn", RANK, 4) | compressor("indexer", INDEX, 4) | indexer,
        128: compressor("attn", RANK, 128),
    }
    blocks = [block(1) | attention | by_ratio[ratio] for ratio in ratios]
    blocks[0] = block(1, bias=False) | attention | {"ffn_gate_tid2eid": (USED, VOCABULARY)}
    blocks[-1] |= NEXT_TOKEN
    own = {
        "nextn_predict_layers": 1,
        "hash_layer_count": 1,
        "attention.compress_ratios": ratios,
        "attention.compress_rope_freq_base": 160000.0,
    }
    head = {"fn": (STREAMS * WIDTH, STREAMS), "base": (STREAMS,), "scale": (1,)}
    ends = ENDS | {f"output_hc_{name}": shape for name, shape in head.items()}
    return assembled(keys | INDEXER_KEYS | own, blocks if mtp else blocks[:-1], ends)


def gemma_embedding():
    shape = {"layers": 24, "width": 768, "heads": 3, "kv_heads": 1, "head": 256, "ff": 1152}
    metadata, tensors = transformer(**shape, vocabulary=VOCABULARY, tied=True, norms=QK + POST)
    metadata |= {
        "{arch}.attention.sliding_window": 512,
        "{arch}.pooling_type": 1,
        "{arch}.dense_2_feat_out": 3072,
        "{arch}.dense_3_feat_in": 3072,
    }
    dense = {"dense_2.weight": ((768, 3072), "Q8_0"), "dense_3.weight": ((3072, 768), "Q8_0")}
    return metadata, tensors | dense


def without(shapes, *beginnings):
    return {name: shape for name, shape in shapes.items() if not name.startswith(beginnings)}


def llama():
    return assembled(grouped_keys(), [block(0) | grouped_attention()] * 8)


def gemma4_keys(sliding):
    lengths = dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa"), HEAD)
    full = dict.fromkeys(("attention.key_length", "attention.value_length"), 2 * HEAD)
    return lengths | full | {
        "attention.head_count": 8,
        "attention.head_count_kv": 2,
        "attention.sliding_window": 512,
        "attention.sliding_window_pattern": sliding,
        "rope.dimension_count_swa": HEAD,
    }  # fmt: skip


def gemma4_block(slides):
    head = HEAD if slides else 2 * HEAD
    attention = {"attn_q": (WIDTH, 8 * head), "attn_output": (8 * head, WIDTH)}
    attention |= dict.fromkeys(("attn_k", "attn_v"), (WIDTH, 2 * head))
    return block(0) | attention | dict.fromkeys(QK, (head,)) | dict.fromkeys(POST, (WIDTH,))


def gemma4():
    sliding = [True, True, False] * 4
    own = {"attention.shared_kv_layers": 3, "embedding_length_per_layer_input": 0}
    ends = without(ENDS, "output") | {"output_norm": (WIDTH,), "rope_freqs": (HEAD,)}
    return assembled(gemma4_keys(sliding) | own, list(map(gemma4_block, sliding)), ends)


def gemma4_assistant(width=256):
    def narrowed(shapes):
        # The 8 heads of a full layer happen to be as wide as the main model.
        return {
            name: tuple(
                width if n == WIDTH and (name, at) not in (("attn_q", 1), ("attn_output", 0)) else n
                for at, n in enumerate(shape)
            )
            for name, shape in shapes.items()
        }

    sliding, scale = [True, True, True, False], {"layer_output_scale": (1,)}
    blocks = [narrowed(without(gemma4_block(slides), "attn_k", "attn_v")) for slides in sliding]
    ends = {
        "token_embd": (width, VOCABULARY),
        "output_norm": (width,),
        "rope_freqs": (HEAD,),
        "nextn.pre_projection": (2 * WIDTH, width),
        "nextn.post_projection": (width, WIDTH),
    }
    own = {
        "embedding_length": width,
        "embedding_length_out": WIDTH,
        "nextn_predict_layers": 4,
        "attention.shared_kv_layers": 4,
    }
    return assembled(gemma4_keys(sliding) | own, [tensors | scale for tensors in blocks], ends)


def eagle3(ends):
    layer = block(0) | grouped_attention(inputs=2 * WIDTH) | {"attn_norm_2": (WIDTH,)}
    own = {"target_layers": [1, 4, 6], "target_hidden_size": WIDTH}
    fusing = {"fc": (3 * WIDTH, WIDTH), "output_norm": (WIDTH,)}
    return assembled(grouped_keys() | own, [layer], fusing | ends)


def dflash(keys, layer, ends):
    fusing = {"fc": (4 * WIDTH, WIDTH), "enc.output_norm": (WIDTH,), "output_norm": (WIDTH,)}
    own = {"target_layers": [1, 3, 4, 6], "block_size": 8}
    return assembled(keys | own, [layer] * 3, fusing | ends)


def plain_dflash(keys, ends):
    layer = block(0) | grouped_attention() | dict.fromkeys(QK, (HEAD,))
    return dflash(grouped_keys() | keys, layer, ends)


MARKOV = dict.fromkeys(("markov_w1", "markov_w2"), (256, VOCABULARY))


def dflash_for_deepseek():
    keys, attention = deepseek4_attention()
    return dflash(keys | {"hyper_connection.single_pass": True}, block(1) | attention, MARKOV)


def dflash_for_mistral():
    queries = {"attn_q": (WIDTH, HEADS * (HEAD + ROPE))}
    layer = block(0) | without(latent_attention(), "attn_q_") | queries
    keys = without(latent_keys(), "expert_") | {"attention.sliding_window": 256}
    return dflash(keys, layer, MARKOV | {"mask_embd": (WIDTH, 7)})


def mtp_block_alone():
    metadata, tensors = deepseek32()
    return metadata, without(tensors, *(f"blk.{layer}." for layer in range(11)))


# By name, where what follows a space tells apart two files of one architecture.
MODELS = {
    "deepseek32": deepseek32,
    "glm-dsa": deepseek32,
    "glm-dsa at a million tokens": lambda: deepseek32({"context_length": 1 << 20}),
    "glm-dsa with its indexers listed": lambda: deepseek32(
        {"attention.indexer.types": [1, 0, 1, 1, 0, 0, 0, 0, 1, 0, 1]}
    ),
    "mistral-large4": mistral_large4,
    "glm5-next": glm5_next,
    "kimi-k3": kimi_k3,
    "minimax-m3": minimax_m3,
    "deepseek4": deepseek4,
    "deepseek4 without its MTP block": lambda: deepseek4(mtp=False),
    "gemma-embedding": gemma_embedding,
}
_DRAFTS_AND_THEIR_MODELS = {
    "llama": llama,
    "gemma4": gemma4,
    "gemma4-assistant": gemma4_assistant,
    "eagle3": lambda: eagle3({"output": (WIDTH, 2000), "d2t": (2000,)}),
    "eagle3 with embeddings": lambda: eagle3({"token_embd": ENDS["token_embd"]}),
    "dflash": lambda: plain_dflash({}, {}),
    "dflash with windows": lambda: plain_dflash(
        {"attention.sliding_window": 1024, "attention.sliding_window_pattern": [True, True, False]},
        {"token_embd": ENDS["token_embd"]},
    ),
    "dflash for DeepSeek": dflash_for_deepseek,
    "dflash for Mistral": dflash_for_mistral,
    "deepseek32 with only its MTP block": mtp_block_alone,
}


def write_architecture(folder, name):
    metadata, tensors = (MODELS | _DRAFTS_AND_THEIR_MODELS)[name]()
    path = folder / f"{name.replace(' ', '-')}.gguf"
    return write_gguf(path, name.split()[0], metadata | tokenizer(), tensors)
