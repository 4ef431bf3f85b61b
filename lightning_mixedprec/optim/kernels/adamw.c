/* MasterAdamW's CPU kernel: a plain C library, called through ctypes. `Rule` in batch.py gives the formula.
 *
 * Each fused multiply-add is written out and the compiler may make no others, so every instruction set gives the same
 * bits and replicas on different processors stay equal. */

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernel needs a little-endian processor."
#endif

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (__typeof__(a)){__VA_ARGS__})
#endif

enum { PORTABLE, AVX2, AVX512 };
enum { CHUNK = 1 << 16 }; /* In elements: the least that a thread takes. */
enum { CACHE_LINE = 64 };

/* The bytes that an element takes in each array; whether 16-bit weights and gradients are fp16 rather than bf16; and
 * whether decay is added to the gradient. */
typedef struct {
    int32_t weight, grad, exp_avg, exp_avg_sq, master, fp16, l2;
} Types;

typedef struct {
    char *weight, *grad, *exp_avg, *exp_avg_sq, *master;
} Arrays;

typedef struct { /* Slot.row in batch.py */
    Arrays arrays;
    float *step;
    int64_t position, offset, size;
} Slot;

typedef struct { /* _Call in cpu.py */
    double lr, beta1, beta2, eps, decay, l2, factor;
    const float *grad_scale, *found_inf; /* or null */
    Types types;
    int32_t bias_correction, instructions, threads;
} Call;

typedef struct {
    float factor, l2, decay, eps, beta1, beta2, gain1, root_gain2, unbias2, minus_step_size;
    uint32_t noise; /* of the slot's first element */
} Scalars;

/* See Note [Rounding noise] in batch.py. */
#define NOISE_STRIDE 0x9E37u

static uint32_t mix(uint32_t word) {
    word = (word ^ (word >> 16)) * 0x21F0AAADu;
    word = (word ^ (word >> 15)) * 0x735A2D97u;
    return word ^ (word >> 15);
}

#define LANES 4
#define TARGET
#define NAMED(name) name##_portable
#include "adamw_lanes.h"

#if defined(__x86_64__)
#define LANES 8
#define TARGET __attribute__((target("avx2,fma,f16c")))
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
    const double factor = call->grad_scale ? call->factor / *call->grad_scale : call->factor;
    /* The factor rides on the two gains, unless decay has to be added after it. */
    const double folded = call->types.l2 ? 1 : factor;
    return (Scalars){
        .factor = (float)factor,
        .l2 = (float)call->l2,
        .decay = (float)call->decay,
        .eps = (float)call->eps,
        .beta1 = (float)call->beta1,
        .beta2 = (float)call->beta2,
        .gain1 = (float)(folded * (1 - call->beta1)),
        .root_gain2 = (float)(folded * sqrt(1 - call->beta2)),
        .unbias2 = (float)(1 / sqrt(second)),
        .minus_step_size = (float)(-call->lr / first),
        .noise = mix(mix((uint32_t)slot->position) + (uint32_t)step) + (uint32_t)slot->offset * NOISE_STRIDE,
    };
}

static int64_t chunks_in(const Slot *slot) { return (slot->size + CHUNK - 1) / CHUNK; }

__attribute__((visibility("default"))) void adamw_update(const Call *call, const Slot *slots, int64_t count) {
    if (call->found_inf && *call->found_inf != 0) return;
    void (*update)(Arrays, Scalars, Types, int64_t, int64_t) = update_portable;
#if defined(__x86_64__)
    if (call->instructions == AVX2) update = update_avx2;
    if (call->instructions == AVX512) update = update_avx512;
#endif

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
            update(slot->arrays, scalars_for(call, slot), call->types, start, end);
        }
    }
}
