#pragma once

#include <stdio.h>
#include <stdlib.h>

enum ggml_type { GGML_TYPE_Q8_0 = 8, GGML_TYPE_Q4_K = 12, GGML_TYPE_Q6_K = 14 };

#define GGML_ABORT(message) (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, message), abort())
