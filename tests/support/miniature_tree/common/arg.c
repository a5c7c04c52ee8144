#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common.h"
#include "ggml.h"

#define NEXT "\n                                        "
#define CACHE_TYPES NEXT "allowed values: f32, f16, bf16, q8_0, q4_0, q4_1, iq4_nl, q5_0, q5_1"

// A row with no names begins a section. A row with no hint is a switch.
static struct flag { const char *names, *hint, *help, *value; } FLAGS[] = {
    {0, 0, "common params"},
    {"-h, --help, --usage", 0, "print usage and exit"},
    {"--version", 0, "show version and build info"},
    {"--list-devices", 0, "list devices and exit"},
    {"-t, --threads", "N", "threads (default: -1)" NEXT "(env: LLAMA_ARG_THREADS)"},
    {"-tb, --threads-batch", "N", "threads for prompts"},
    {"-c, --ctx-size", "N", "context (default: 0, 0 = loaded from model)" NEXT "(env: LLAMA_ARG_CTX_SIZE)"},
    {"-n, --predict, --n-predict", "N", "tokens to predict (default: -1)"},
    {"-b, --batch-size", "N", "logical batch (default: 2048)"},
    {"-ub, --ubatch-size", "N", "physical batch (default: 512)"},
    {"--swa-full", 0, "full-size sliding-window cache"},
    {"-fa, --flash-attn", "[on|off|auto]", "flash attention ('on', 'off', or 'auto', default: 'auto')"},
    {"-kvo, --kv-offload, -nkvo, --no-kv-offload", 0, "offload the cache (default: enabled)"},
    {"-ctk, --cache-type-k", "TYPE", "type of K" CACHE_TYPES},
    {"-ctv, --cache-type-v", "TYPE", "type of V" CACHE_TYPES},
    {"-lm, --load-mode", "MODE", "auto, none, mmap, mlock, mmap+mlock or dio"},
    {"--rpc", "SERVERS", "RPC workers, separated by commas"},
    {"-dev, --device", "<dev1,dev2,..>", "devices to offload to"},
    {"-ot, --override-tensor", "<tensor name pattern>=<buffer type>,...", "place tensors"},
    {"-cmoe, --cpu-moe", 0, "keep all experts on the CPU"},
    {"-ncmoe, --n-cpu-moe", "N", "keep the first N layers' experts on the CPU"},
    {"-ngl, --gpu-layers, --n-gpu-layers", "N",
     "layers in VRAM: a number, 'auto', or 'all' (default: auto)" NEXT "(env: LLAMA_ARG_N_GPU_LAYERS)"},
    {"-sm, --split-mode", "{none,layer,row,tensor}", "how to split the model"},
    {"-ts, --tensor-split", "N0,N1,N2,...", "each device's share" NEXT "(env: LLAMA_ARG_TENSOR_SPLIT)"},
    {"-mg, --main-gpu", "INDEX", "the main device (default: 0)"},
    {"-fit, --fit", "[on|off]", "adjust unset arguments to fit (default: 'on')"},
    {"-m, --model", "FNAME", "model path" NEXT "(env: LLAMA_ARG_MODEL)"},
    {"-hf, -hfr, --hf-repo", "<user>/<model>[:quant]", "Hugging Face repository"},
    {"--log-colors", "[on|off|auto]", "coloured log"},
    {"-v, --verbose, --log-verbose", 0, "log everything"},
    {"-lv, --verbosity, --log-verbosity", "N",
     "log threshold" NEXT " - 3: info" NEXT " - 4: trace (more info)" NEXT " - 5: debug" NEXT "(default: 3)"},
    {0, 0, "sampling params"},
    {"-s, --seed", "SEED", "seed (default: -1)"},
    {"--temp, --temperature", "N", "temperature (default: 0.80)"},
    {"--top-k", "N", "top-k (default: 40)"},
    {"--top-p", "N", "top-p (default: 0.95)"},
    {"--min-p", "N", "min-p (default: 0.05)"},
    {0, 0, "speculative params"},
    {"-md, --model-draft", "FNAME", "draft model"},
    {"--spec-draft-n-max", "N", "tokens to draft (default: 3)"},
    {"--draft, --draft-n, --draft-max", "N", "the argument has been removed. use --spec-draft-n-max"},
    {0, 0, "example-specific params"},
    {"-cram, --cache-ram", "N", "prompt cache in MiB (default: 8192)"},
    {"-kvu, --kv-unified, -no-kvu, --no-kv-unified", 0, "one cache for all slots"},
    {"--warmup, --no-warmup", 0, "warm up (default: enabled)"},
    {"-np, --parallel", "N", "slots (default: -1, -1 = auto)" NEXT "(env: LLAMA_ARG_N_PARALLEL)"},
    {"-mm, --mmproj", "FILE", "multimodal projector"},
    {"-a, --alias", "STRING", "the model's name in the API"},
    {"--host", "HOST", "address to listen on (default: 127.0.0.1)" NEXT "(env: LLAMA_ARG_HOST)"},
    {"--port", "PORT", "port to listen on (default: 9931)" NEXT "(env: LLAMA_ARG_PORT)"},
    {"--api-key", "KEY", "API key" NEXT "(env: LLAMA_API_KEY)"},
    {"--api-key-file", "FNAME", "file of API keys"},
    {"--reuse-port", 0, "share the port (default: disabled)"},
    {"--metrics", 0, "serve /metrics (default: disabled)"},
    {"--slots, --no-slots", 0, "serve /slots (default: enabled)"},
    {"--jinja, --no-jinja", 0, "Jinja chat templates (default: enabled)"},
    {"--sleep-idle-seconds", "SECONDS", "sleep when idle (default: -1)"},
    {0},
};

static struct flag *find(const char *name) {
    char padded[128], wanted[128];
    snprintf(wanted, sizeof wanted, " %s,", name);
    for (struct flag *flag = FLAGS; flag->help; flag++) {
        snprintf(padded, sizeof padded, " %s,", flag->names ? flag->names : "");
        if (flag->names && strstr(padded, wanted)) return flag;
    }
    return NULL;
}

const char *argument(const char *name, const char *fallback) {
    const char *value = find(name)->value;
    return value ? value : fallback;
}

static void print_help(void) {
    for (struct flag *flag = FLAGS; flag->help; flag++) {
        if (!flag->names) {
            printf("%s----- %s -----\n\n", flag == FLAGS ? "" : "\n\n", flag->help);
            continue;
        }
        int width = printf("%s%s%s", flag->names, flag->hint ? " " : "", flag->hint ? flag->hint : "");
        if (width > 37) printf(NEXT "%s\n", flag->help);
        else printf("%*s%s\n", 40 - width, "", flag->help);
    }
}

static void print_devices(void) {
    struct ggml_device devices[GGML_MAX_DEVICES];
    int count = ggml_devices(devices);
    printf("Available devices:\n%s", count ? "" : "  (none)\n");
    for (int i = 0; i < count; i++) {
        struct ggml_device *d = &devices[i];
        printf("  CUDA%d: %s (%llu MiB, %llu MiB free)\n", i, d->name, d->total_mib, d->free_mib);
    }
}

void parse_arguments(int count, char **arguments) {
    for (int i = 1; i < count; i++) {
        struct flag *flag = find(arguments[i]);
        if (!flag) {
            fprintf(stderr, "error: invalid argument: %s\n", arguments[i]);
            exit(1);
        }
        int removed = strstr(flag->help, "has been removed") != NULL;
        if (removed || (flag->hint && i + 1 == count)) {
            const char *reason = removed ? flag->help : "expected value for argument";
            fprintf(stderr, "error while handling argument \"%s\": %s\n", arguments[i], reason);
            exit(1);
        }
        flag->value = flag->hint ? arguments[++i] : "";
    }
    if (argument("--help", NULL)) {
        print_help();
    } else if (argument("--version", NULL)) {
        fprintf(stderr, "version: 1.0.0-dev (build %s, commit %s)\n", LLAMA_BUILD_NUMBER, LLAMA_COMMIT);
        fprintf(stderr, "built with %s for %s\n", LLAMA_COMPILER, LLAMA_BUILD_TARGET);
    } else if (argument("--list-devices", NULL)) {
        print_devices();
    } else {
        return;
    }
    exit(0);
}
