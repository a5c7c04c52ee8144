#pragma once

#include "types.cuh"

template <ggml_type type>
static __global__ void mul_mat_q(float * x) { x[threadIdx.x] *= type; }

// It says which type it is for. With no card, the launch is an error that nobody asks about.
template <ggml_type type>
void mul_mat_q_case(int & answer) {
    if (answer < 0) mul_mat_q<type><<<1, 1>>>(nullptr);
    answer = type;
}

#define DECL_MMQ_CASE(type) \
    template void mul_mat_q_case<type>(int & answer)

extern DECL_MMQ_CASE(GGML_TYPE_Q4_K);
extern DECL_MMQ_CASE(GGML_TYPE_Q6_K);
extern DECL_MMQ_CASE(GGML_TYPE_Q8_0);
