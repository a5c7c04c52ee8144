// Start-up, routes and the log of a llama-server that reads only a model's architecture.
#include "server.h"

#include <signal.h>
#include <stdarg.h>
#include <sys/prctl.h>
#include <time.h>

#ifdef WITH_OPENSSL
#include <openssl/ssl.h>
#endif

#include "ggml.h"
#include "ui.h"

#define TRAINED_CONTEXT 8192

int slot_count, slot_context;
char model_name[8192];
static char model_path[8192], api_key[512];
static double started;
static volatile int loaded;

double now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

// 'T' is a library's line, which needs -lv 4.
void log_line(char level, const char *format, ...) {
    if (level == 'T' && atoi(argument("-lv", "3")) < 4) return;
    char text[8192];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    long us = (now_ms() - started) * 1000;
    fprintf(stderr, "%ld.%02ld.%03ld.%03ld %c %s\n", us / 60000000, us / 1000000 % 60, us / 1000 % 1000,
            us % 1000, level == 'T' ? 'I' : level, text);
}

void cuda_error(const char *reason, const char *function) {
    log_line('E', "CUDA error: %s", reason);
    log_line('E', "  current device: 0, in function %s at ggml/src/ggml-cuda/ggml-cuda.cu:3067", function);
    log_line('E', "  cudaStreamSynchronize(cuda_ctx->stream())");
    fputs("ggml/src/ggml-cuda/ggml-cuda.cu:110: CUDA error\n", stderr);
    prctl(PR_SET_DUMPABLE, 0);
    abort();
}

static void fail_to_load(void) {
    log_line('E', "srv  llama_server: exiting due to model loading error");
    exit(1);
}

static void read_model(const char *path) {
    static const char key[] = "general.architecture";
    char header[4096] = "", architecture[256] = "";
    FILE *file = fopen(path, "rb");
    if (!file) {
        log_line('E', "gguf_init_from_file: failed to open GGUF file '%s' (No such file or directory)", path);
        fail_to_load();
    }
    size_t size = fread(header, 1, sizeof header / 2, file);
    fclose(file);
    if (memcmp(header, "GGUF", 4) != 0) {
        log_line('E', "gguf_init_from_file_ptr: invalid magic characters: '%.4s', expected 'GGUF'", header);
        fail_to_load();
    }
    char *found = memmem(header, size, key, strlen(key));
    if (!found) return;
    char *length = found + strlen(key) + 4;  // after the value's type; the text follows its 8 bytes
    memcpy(architecture, length + 8, (unsigned char)*length);
    if (!llama_knows_architecture(architecture)) {
        log_line('E', "llama_model_load: error loading model: unknown model architecture: '%s'", architecture);
        fail_to_load();
    }
}

static void place_model(void) {
    struct ggml_device devices[GGML_MAX_DEVICES];
    int count = ggml_devices(devices);
    if (!count && strncmp(argument("--device", "none"), "CUDA", 4) == 0) {
        fprintf(stderr, "error while handling argument \"--device\": invalid device: %s\n", argument("--device", ""));
        exit(1);
    }
    log_line('T', "system_info: n_threads = 1 | %s", ggml_features());
    if (fault_is("out-of-memory")) {
        log_line('E', "ggml_backend_cuda_buffer_type_alloc_buffer: allocating 17000.00 MiB on device 0: "
                      "cudaMalloc failed: out of memory");
        log_line('E', "llama_model_load: error loading model: unable to allocate CUDA0 buffer");
        fail_to_load();
    }
    for (int i = 0; i < count; i++) {
        log_line('T', "  Device %d: %s, compute capability %d.%d, VMM: yes, VRAM: %llu MiB", i, devices[i].name,
                 devices[i].major, devices[i].minor, devices[i].total_mib);
    }
    if (count) log_line('T', "load_tensors: offloaded 31/31 layers to GPU");
    for (int i = 0; i < count; i++) {
        log_line('T', "load_tensors:        CUDA%d model buffer size = %8.2f MiB", i, 136.40 / count);
        log_line('T', "llama_kv_cache:      CUDA%d KV buffer size = %8.2f MiB", i, slot_context * 45.0 / 2048 / count);
        log_line('T', "sched_reserve:      CUDA%d compute buffer size = %8.2f MiB", i, 97.12);
    }
}

static void *load(void *address) {
    log_line('I', "srv    load_model: loading model '%s'", argument("--model", ""));
    read_model(argument("--model", ""));
    place_model();
    while (fault_is("never-ready")) pause();
    log_line('I', "srv    load_model: initializing, n_slots = %d, n_ctx_slot = %d", slot_count, slot_context);
    log_line('I', "srv  llama_server: model loaded");
    log_line('I', "srv  llama_server: listening on http://%s", (char *)address);
    loaded = 1;
    return NULL;
}

static void route(struct request *request) {
#define IS(name) (strcmp(request->path, name) == 0)
    if (!loaded) {
        reply_error(request, 503, "Loading model");
    } else if (IS("/health") || IS("/v1/health")) {
        reply_json(request, 200, "{\"status\":\"ok\"}");
    } else if (!strstr(request->headers, api_key)) {
        reply_error(request, 401, "Invalid API Key");
    } else if (IS("/props")) {
        reply_json(request, 200, "{\"default_generation_settings\":{\"n_ctx\":%d},\"total_slots\":%d,"
                   "\"model_path\":\"%s\",\"model_alias\":\"%s\",\"build_info\":\"b%s-%s\",\"is_sleeping\":false,"
                   "\"modalities\":{\"vision\":false,\"audio\":false},\"chat_template\":\"chatml\","
                   "\"endpoint_slots\":true,\"endpoint_metrics\":%s}", slot_context, slot_count, model_path,
                   model_name, LLAMA_BUILD_NUMBER, LLAMA_COMMIT, argument("--metrics", NULL) ? "true" : "false");
    } else if (IS("/v1/models") || IS("/models")) {
        reply_json(request, 200, "{\"object\":\"list\",\"data\":[{\"id\":\"%s\",\"meta\":{\"n_ctx\":%d,"
                   "\"n_ctx_train\":%d}}]}", model_name, slot_context, TRAINED_CONTEXT);
    } else if (IS("/slots")) {
        report_slots(request);
    } else if (IS("/metrics")) {
        if (argument("--metrics", NULL)) report_metrics(request);
        else reply_error(request, 501, "This server does not support metrics endpoint.");
    } else if (IS("/v1/chat/completions") || IS("/chat/completions")) {
        complete(request, 1);
    } else if (IS("/completion") || IS("/completions")) {
        complete(request, 0);
#ifdef WITH_UI
    } else if (IS("/")) {
        begin_reply(request, 200, "text/html\r\nCross-Origin-Embedder-Policy: require-corp");
#endif
    } else {
        reply_error(request, 404, "File Not Found");
    }
}

static void escape_json(char *escaped, const char *text) {
    for (; *text; text++) {
        if (*text == '"' || *text == '\\') *escaped++ = '\\';
        *escaped++ = *text;
    }
}

static void read_settings(void) {
    const char *path = argument("--model", ""), *slash = strrchr(path, '/');
    escape_json(model_path, path);
    escape_json(model_name, argument("--alias", slash ? slash + 1 : path));

    int parallel = atoi(argument("--parallel", "-1"));
    slot_count = parallel < 1 ? 4 : parallel < MAX_SLOTS ? parallel : MAX_SLOTS;
    slot_context = (atoi(argument("--ctx-size", "0")) ?: TRAINED_CONTEXT) / (parallel < 1 ? 1 : parallel);

    snprintf(api_key, sizeof api_key, "%s", argument("--api-key", getenv("LLAMA_API_KEY") ?: ""));
    FILE *keys = fopen(argument("--api-key-file", ""), "r");
    if (keys && fgets(api_key, sizeof api_key, keys)) api_key[strcspn(api_key, "\r\n")] = '\0';
    if (keys) fclose(keys);
}

static void stop(int number) { _exit(0); }

int main(int count, char **arguments) {
    started = now_ms();
    parse_arguments(count, arguments);
    read_settings();
#ifdef WITH_OPENSSL
    if (getenv("LLAMA_ARG_SSL_KEY_FILE")) OPENSSL_init_ssl(0, NULL);
#else
    if (getenv("LLAMA_ARG_SSL_KEY_FILE")) log_line('W', "HTTPS is not supported");
#endif
    signal(SIGPIPE, SIG_IGN);
    signal(SIGINT, fault_is("ignore-stop") ? SIG_IGN : stop);
    signal(SIGTERM, fault_is("ignore-stop") ? SIG_IGN : stop);

    const char *host = argument("--host", "127.0.0.1"), *port = argument("--port", "9931");
    int listener = listen_on(host, atoi(port));
    if (listener < 0) {
        log_line('E', "srv         start: couldn't bind HTTP server socket, hostname: %s, port: %s", host, port);
        return 1;
    }
    char address[512];
    snprintf(address, sizeof address, "%s:%s", host, port);
    pthread_t loader;
    pthread_create(&loader, NULL, load, address);
    serve(listener, route);
    return 1;
}
