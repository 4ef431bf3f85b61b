/* MasterAdamW's CPU kernel: a plain C library, called through ctypes. `Rule` in batch.py gives the formula.
 *
 * It is built without fused multiply-add, so every instruction set gives the same bits and replicas on different
 * processors stay equal. */

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernel needs a little-endian processor."
#endif
#ifndef AHEAD
#define AHEAD 0
#endif

enum { FP32, REMAINDER, BF16_MASTER, FP16_MASTER, STOCHASTIC }; /* WeightFormat in formats.py */
enum { PORTABLE, AVX2, AVX512 };

/* Elements that a thread takes at a time, and the least work that is worth another thread. */
enum { CHUNK = 1 << 16 };

typedef struct { /* Slot.row in batch.py */
    char *weight, *grad, *exp_avg, *exp_avg_sq, *master;
    float *step;
    int64_t position, offset, size;
} Slot;

typedef struct {
    double lr, beta1, beta2, eps, decay, l2, factor;
    int32_t bias_correction, format, grad_bytes, exp_avg_bytes, exp_avg_sq_bytes, instructions, threads;
} Call;

typedef struct {
    float factor, l2, decay, eps, beta2, gain1, gain2, step_size, unbias2;
    uint32_t first_index;
    uint16_t keys[3];
} Scalars;

typedef struct {
    int format, grad_bytes, exp_avg_bytes, exp_avg_sq_bytes;
} Types;

typedef struct {
    char *weight, *grad, *exp_avg, *exp_avg_sq, *master;
} Arrays;

#define WEIGHT_BYTES(types) ((types).format == FP32 ? 4 : 2)
#define MASTER_BYTES(types) ((types).format == REMAINDER ? 2 : (types).format == FP32 || (types).format == STOCHASTIC ? 0 : 4)

static inline int has_fp32_array(Types types) {
    return types.grad_bytes == 4 || types.exp_avg_bytes == 4 || types.exp_avg_sq_bytes == 4 || MASTER_BYTES(types) == 4;
}

/* See Note [Rounding noise] in batch.py. */
#define NOISE_STRIDE 0x9E37u

static uint32_t mix(uint32_t word) {
    word = (word ^ (word >> 16)) * 0x21F0AAADu;
    word = (word ^ (word >> 15)) * 0x735A2D97u;
    return word ^ (word >> 15);
}

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (__typeof__(a)){__VA_ARGS__})
#endif

#define LANES 4
#define TARGET
#define NAMED(name) name##_portable
#include "adamw_lanes.h"

#if defined(__x86_64__)
#define LANES 8
#define TARGET __attribute__((target("avx2")))
#define NAMED(name) name##_avx2
#include "adamw_lanes.h"

#define LANES 16
#define TARGET __attribute__((target("avx512f,avx512bw")))
#define NAMED(name) name##_avx512
#include "adamw_lanes.h"
#endif

static Scalars scalars_for(const Call *call, const Slot *slot) {
    const double step = *slot->step;
    const double first = call->bias_correction ? 1 - pow(call->beta1, step) : 1;
    const double second = call->bias_correction ? 1 - pow(call->beta2, step) : 1;
    const uint32_t key = mix(mix((uint32_t)slot->position) + (uint32_t)step);
    return (Scalars){
        .factor = (float)call->factor,
        .l2 = (float)call->l2,
        .decay = (float)call->decay,
        .eps = (float)call->eps,
        .beta2 = (float)call->beta2,
        .gain1 = (float)(1 - call->beta1),
        .gain2 = (float)(1 - call->beta2),
        .step_size = (float)(call->lr / first),
        .unbias2 = (float)(1 / sqrt(second)),
        .keys = {(uint16_t)key, (uint16_t)(key >> 16), (uint16_t)mix(key)},
        .first_index = (uint32_t)slot->offset,
    };
}

static int64_t chunks_in(const Slot *slot) { return (slot->size + CHUNK - 1) / CHUNK; }

__attribute__((visibility("default"))) void adamw_update(const Call *call, const Slot *slots, int64_t count) {
    void (*update)(Arrays, Scalars, Types, int64_t, int64_t) = update_portable;
#if defined(__x86_64__)
    if (call->instructions == AVX2) update = update_avx2;
    if (call->instructions == AVX512) update = update_avx512;
#endif
    const Types types = {call->format, call->grad_bytes, call->exp_avg_bytes, call->exp_avg_sq_bytes};

    int64_t chunks = 0, elements = 0;
    for (int64_t i = 0; i < count; i++) {
        *slots[i].step += 1;
        chunks += chunks_in(&slots[i]);
        elements += slots[i].size;
    }

    /* All threads or one: OpenMP's pool is shared with torch, and a team of another size would rebuild it. */
#pragma omp parallel num_threads(call->threads) if (elements > CHUNK)
    {
        const Slot *slot = slots;
        int64_t first_chunk = 0;
#pragma omp for schedule(monotonic : guided)
        for (int64_t chunk = 0; chunk < chunks; chunk++) {
            while (chunk >= first_chunk + chunks_in(slot)) first_chunk += chunks_in(slot++);
            const int64_t start = (chunk - first_chunk) * CHUNK;
            const int64_t end = start + CHUNK < slot->size ? start + CHUNK : slot->size;
            const Arrays arrays = {slot->weight, slot->grad, slot->exp_avg, slot->exp_avg_sq, slot->master};
            update(arrays, scalars_for(call, slot), types, start, end);
        }
    }
}
