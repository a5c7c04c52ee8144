#include "mmq.cuh"

extern "C" int ggml_cuda_multiply(int type) {
    int answer = 0;
    if (type == GGML_TYPE_Q4_K) mul_mat_q_case<GGML_TYPE_Q4_K>(answer);
    if (type == GGML_TYPE_Q6_K) mul_mat_q_case<GGML_TYPE_Q6_K>(answer);
    if (type == GGML_TYPE_Q8_0) mul_mat_q_case<GGML_TYPE_Q8_0>(answer);
    return answer;
}
