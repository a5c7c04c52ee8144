// Prints what the graph that real llama.cpp builds for a model asks of a backend's kernels.
// Usage: graph_ops MODEL K_TYPE V_TYPE on|off
#include <cstdio>
#include <cstring>

#include "llama-ext.h"

static ggml_type type_named(const char * name) {
    for (int type = 0;; type++) {
        if (strcmp(ggml_type_name((ggml_type) type), name) == 0) return (ggml_type) type;
    }
}

int main(int, char ** argv) {
    llama_model_params loading = llama_model_default_params();
    loading.no_alloc = true;
    loading.use_extra_bufts = false;
    loading.load_mode = LLAMA_LOAD_MODE_NONE;
    llama_model * model = llama_model_load_from_file(argv[1], loading);
    if (!model) return 1;

    llama_context_params settings = llama_context_default_params();
    settings.n_ctx = 8192;
    settings.type_k = type_named(argv[2]);
    settings.type_v = type_named(argv[3]);
    const bool flash = strcmp(argv[4], "on") == 0;
    settings.flash_attn_type = flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    llama_context * context = llama_init_from_model(model, settings);
    if (!context) return 2;

    for (const int tokens : {1, 512}) {
        ggml_cgraph * graph = llama_graph_reserve(context, tokens, 1, tokens);
        if (!graph) return 3;
        for (int at = 0; at < ggml_graph_n_nodes(graph); at++) {
            const ggml_tensor * node = ggml_graph_node(graph, at);
            if (node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID) {
                printf("matrix %s\n", ggml_type_name(node->src[0]->type));
            } else if (node->op == GGML_OP_FLASH_ATTN_EXT) {
                printf("head %d\n", (int) node->src[0]->ne[0]);
                printf("cache %s %s\n", ggml_type_name(node->src[1]->type), ggml_type_name(node->src[2]->type));
            }
        }
    }
}
