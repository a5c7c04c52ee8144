// Preloaded into llama-fit-params, so that its compute figures are those of a server on cards.
#define _GNU_SOURCE
#include <dlfcn.h>

#include "llama.h"

// RPC workers never take over the host's work. CUDA does, from 32 tokens on.
bool ggml_backend_offload_op(ggml_backend_t backend, const struct ggml_tensor *op) {
    int64_t tokens = op->ne[1] * op->ne[2] * op->ne[3];
    if (op->op == GGML_OP_GET_ROWS) return false;
    if (op->op == GGML_OP_MUL_MAT) tokens = op->ne[1];
    if (op->op == GGML_OP_MUL_MAT_ID || op->op == GGML_OP_ROPE) tokens = op->ne[2];
    return tokens >= 32;
}

// A server reserves logits for each slot, not for a whole batch.
struct llama_context *llama_init_from_model(struct llama_model *model,
                                            struct llama_context_params params) {
    __typeof__(&llama_init_from_model) real = dlsym(RTLD_NEXT, "llama_init_from_model");
    params.n_outputs_max = params.n_seq_max;
    return real(model, params);
}
