/* The update of one run of elements, in GCC and Clang vector types. adamw.c includes this file once for each
 * instruction set, after defining LANES, TARGET and NAMED.
 *
 * The unit of work is one register of 16-bit values, which is two of fp32. An fp32 value is taken apart into, and
 * put together from, its low and high halves, so rounding and remainders cost one operation for both registers. */

#define F32 NAMED(f32)
#define U32 NAMED(u32)
#define I32 NAMED(i32)
#define U16 NAMED(u16)
#define I16 NAMED(i16)
#define Pair NAMED(Pair)
#define Halves NAMED(Halves)
#define Noise NAMED(Noise)
#define WIDTH (2 * LANES)
#define INLINE static inline __attribute__((always_inline)) TARGET
#define BOTH(half) _Pragma("GCC unroll 2") for (int half = 0; half < 2; half++)

typedef float F32 __attribute__((vector_size(4 * LANES)));
typedef uint32_t U32 __attribute__((vector_size(4 * LANES)));
typedef int32_t I32 __attribute__((vector_size(4 * LANES)));
typedef uint16_t U16 __attribute__((vector_size(4 * LANES)));
typedef int16_t I16 __attribute__((vector_size(4 * LANES)));
typedef struct { F32 at[2]; } Pair;
typedef struct { U16 low, high; } Halves;
typedef struct { U16 exp_avg, exp_avg_sq, weight; } Noise;

/* ---- What differs between instruction sets.
 *
 * x86 zips within 128-bit lanes, so a Pair holds its elements out of order. That matters only beside an fp32 array,
 * and `arrange` then shuffles the 16-bit side to make up for it. */

#if LANES == 16
INLINE Pair NAMED(zip)(U16 low, U16 high) {
    return (Pair){{(F32)_mm512_unpacklo_epi16((__m512i)low, (__m512i)high),
                   (F32)_mm512_unpackhi_epi16((__m512i)low, (__m512i)high)}};
}
INLINE Halves NAMED(unzip)(Pair pair) {
    const __m512i sort = _mm512_broadcast_i32x4(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    const __m512i a = _mm512_shuffle_epi8((__m512i)pair.at[0], sort), b = _mm512_shuffle_epi8((__m512i)pair.at[1], sort);
    return (Halves){(U16)_mm512_unpacklo_epi64(a, b), (U16)_mm512_unpackhi_epi64(a, b)};
}
INLINE U16 NAMED(arrange)(U16 x) {
    return (U16)_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), (__m512i)x);
}
INLINE U16 NAMED(unarrange)(U16 x) {
    return (U16)_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), (__m512i)x);
}
INLINE F32 NAMED(root)(F32 x) { return _mm512_sqrt_ps(x); }
INLINE int NAMED(any_nan)(Pair pair) { return _mm512_cmp_ps_mask(pair.at[0], pair.at[1], _CMP_UNORD_Q) != 0; }
#elif LANES == 8
INLINE Pair NAMED(zip)(U16 low, U16 high) {
    return (Pair){{(F32)_mm256_unpacklo_epi16((__m256i)low, (__m256i)high),
                   (F32)_mm256_unpackhi_epi16((__m256i)low, (__m256i)high)}};
}
INLINE Halves NAMED(unzip)(Pair pair) {
    const __m256i sort = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    const __m256i a = _mm256_shuffle_epi8((__m256i)pair.at[0], sort), b = _mm256_shuffle_epi8((__m256i)pair.at[1], sort);
    return (Halves){(U16)_mm256_unpacklo_epi64(a, b), (U16)_mm256_unpackhi_epi64(a, b)};
}
INLINE U16 NAMED(arrange)(U16 x) { return (U16)_mm256_permute4x64_epi64((__m256i)x, _MM_SHUFFLE(3, 1, 2, 0)); }
INLINE U16 NAMED(unarrange)(U16 x) { return NAMED(arrange)(x); }
INLINE F32 NAMED(root)(F32 x) { return _mm256_sqrt_ps(x); }
INLINE int NAMED(any_nan)(Pair pair) { return _mm256_movemask_ps(_mm256_cmp_ps(pair.at[0], pair.at[1], _CMP_UNORD_Q)); }
#else
INLINE Pair NAMED(zip)(U16 low, U16 high) {
    return (Pair){{(F32)SHUFFLE(low, high, 0, 8, 1, 9, 2, 10, 3, 11), (F32)SHUFFLE(low, high, 4, 12, 5, 13, 6, 14, 7, 15)}};
}
INLINE Halves NAMED(unzip)(Pair pair) {
    const U16 a = (U16)pair.at[0], b = (U16)pair.at[1];
    return (Halves){SHUFFLE(a, b, 0, 2, 4, 6, 8, 10, 12, 14), SHUFFLE(a, b, 1, 3, 5, 7, 9, 11, 13, 15)};
}
INLINE U16 NAMED(arrange)(U16 x) { return x; }
INLINE U16 NAMED(unarrange)(U16 x) { return x; }
INLINE F32 NAMED(root)(F32 x) { return (F32){sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])}; }
INLINE int NAMED(any_nan)(Pair pair) {
    const I32 nan = (pair.at[0] != pair.at[0]) | (pair.at[1] != pair.at[1]);
    return nan[0] | nan[1] | nan[2] | nan[3];
}
#endif

/* ---- Number formats. See formats.py. */

INLINE U16 NAMED(load16)(const char *from, Types types) {
    U16 x;
    memcpy(&x, from, sizeof x);
    return has_fp32_array(types) ? NAMED(arrange)(x) : x;
}

INLINE void NAMED(store16)(char *to, U16 x, Types types) {
    if (has_fp32_array(types)) x = NAMED(unarrange)(x);
    memcpy(to, &x, sizeof x);
}

/* fp32 or bf16. */
INLINE Pair NAMED(load)(const char *from, int bytes, Types types) {
    if (bytes == 2) return NAMED(zip)((U16){0}, NAMED(load16)(from, types));
    F32 a, b;
    memcpy(&a, from, sizeof a);
    memcpy(&b, from + sizeof a, sizeof b);
    return (Pair){{a, b}};
}

INLINE void NAMED(store32)(char *to, Pair pair) {
    const F32 a = pair.at[0], b = pair.at[1];
    memcpy(to, &a, sizeof a);
    memcpy(to + sizeof a, &b, sizeof b);
}

/* fp32, or bf16 rounded up where the low half is above the threshold. Both are offset by 2^15 to compare signed. */
INLINE void NAMED(store)(char *to, int bytes, Pair pair, U16 threshold, Types types) {
    if (bytes == 4) return NAMED(store32)(to, pair);
    const Halves halves = NAMED(unzip)(pair);
    NAMED(store16)(to, halves.high - (U16)((I16)(halves.low ^ 0x8000) > (I16)threshold), types);
}

INLINE U32 NAMED(choose)(I32 mask, U32 yes, U32 no) { return ((U32)mask & yes) | (~(U32)mask & no); }

INLINE F32 NAMED(with_default_nan)(F32 x) { return (F32)NAMED(choose)(x != x, (U32){0} + 0x7FC00000u, (U32)x); }

/* No fp32 subnormal arises in these two, so they hold under torch.set_flush_denormal. */
INLINE Pair NAMED(from_fp16)(U16 narrow) {
    Pair pair = NAMED(zip)(narrow, (U16){0});
    BOTH(k) {
        const U32 half = (U32)pair.at[k];
        const I32 magnitude = (I32)(half & 0x7FFF);
        const U32 normal = ((U32)magnitude << 13) + (112u << 23);
        const F32 subnormal = __builtin_convertvector(magnitude, F32) * 0x1p-24f;
        const U32 finite = NAMED(choose)(magnitude < 0x400, (U32)subnormal, normal);
        pair.at[k] = (F32)(NAMED(choose)(magnitude >= 0x7C00, normal | 0x7F800000u, finite) | ((half & 0x8000) << 16));
    }
    return pair;
}

INLINE U16 NAMED(to_fp16)(Pair pair) {
    BOTH(k) {
        const F32 x = pair.at[k];
        const U32 magnitude = (U32)x & 0x7FFFFFFFu;
        const U32 normal = (magnitude - (112u << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
        /* Near 0.5 an fp32 step is one fp16 subnormal, so the addition does the rounding. */
        const U32 subnormal = (U32)((F32)magnitude + 0.5f) - 0x3F000000u;
        U32 half = NAMED(choose)((I32)magnitude < (113 << 23), subnormal, normal);
        half = NAMED(choose)((I32)magnitude >= (143 << 23), (U32){0} + 0x7C00, half);
        pair.at[k] = (F32)(NAMED(choose)(x != x, (U32){0} + 0x7E00, half) | (((U32)x >> 16) & 0x8000));
    }
    return NAMED(unzip)(pair).low;
}

/* Drops what an outside edit has made stale. Without `careful`, a stale remainder under a zero gives a NaN. */
INLINE Pair NAMED(load_weight)(const char *weight, const char *master, Types types, int careful) {
    if (MASTER_BYTES(types) == 0) return NAMED(load)(weight, WEIGHT_BYTES(types), types);
    const U16 visible = NAMED(load16)(weight, types);
    if (types.format == REMAINDER) {
        U16 remainder = NAMED(load16)(master, types);
        if (careful) remainder &= ~(U16)(((visible & 0x7FFF) == 0) & ((I16)remainder < 0));
        return NAMED(zip)(remainder, visible + (U16)((I16)remainder >> 15));
    }
    Pair stored = NAMED(load)(master, 4, types);
    if (types.format == BF16_MASTER) {
        const Pair widened = NAMED(zip)((U16){0}, visible);
        BOTH(k) {
            const I32 distance = (I32)((U32)stored.at[k] - (U32)widened.at[k]);
            stored.at[k] = (F32)NAMED(choose)((distance >= -0x8000) & (distance <= 0x8000), (U32)stored.at[k], (U32)widened.at[k]);
        }
        return stored;
    }
    const Pair widened = NAMED(from_fp16)(visible), expected = NAMED(from_fp16)(NAMED(to_fp16)(stored));
    BOTH(k) stored.at[k] = (F32)NAMED(choose)(expected.at[k] == widened.at[k], (U32)stored.at[k], (U32)widened.at[k]);
    return stored;
}

INLINE void NAMED(store_weight)(char *weight, char *master, Pair value, U16 threshold, Types types) {
    if (MASTER_BYTES(types) == 0) return NAMED(store)(weight, WEIGHT_BYTES(types), value, threshold, types);
    const Halves halves = NAMED(unzip)(value);
    NAMED(store16)(weight, types.format == FP16_MASTER ? NAMED(to_fp16)(value) : halves.high + (halves.low >> 15), types);
    if (types.format == REMAINDER)
        NAMED(store16)(master, halves.low, types);
    else
        NAMED(store32)(master, value);
}

/* See Note [Rounding noise] in batch.py. The noise carries exactly where the low half is above its complement. */
INLINE Noise NAMED(thresholds)(const Scalars *s, int64_t i, Types types) {
    U16 ramp;
    for (int lane = 0; lane < WIDTH; lane++) ramp[lane] = (uint16_t)(lane * NOISE_STRIDE);
    ramp += (uint16_t)((s->first_index + (uint32_t)i) * NOISE_STRIDE);
    if (has_fp32_array(types)) ramp = NAMED(arrange)(ramp);
    return (Noise){0x7FFF - (ramp + s->keys[0]), 0x7FFF - (ramp + s->keys[1]), 0x7FFF - (ramp + s->keys[2])};
}

/* ---- The update. */

/* Returns the index that it reached. Without `careful` it stops, before any store, where a new weight is a NaN.
 * That is where every special case ends up, so the common path pays for one test. */
INLINE int64_t NAMED(run)(Arrays at, const Scalars s, Types types, int64_t i, int64_t end, int careful) {
    Noise noise = NAMED(thresholds)(&s, i, types);
    for (; i < end; i += WIDTH) {
        char *const weight = at.weight + i * WEIGHT_BYTES(types), *const master = at.master + i * MASTER_BYTES(types);
        char *const exp_avg = at.exp_avg + i * types.exp_avg_bytes;
        char *const exp_avg_sq = at.exp_avg_sq + i * types.exp_avg_sq_bytes;
        const char *const grad = at.grad + i * types.grad_bytes;
#if AHEAD
        __builtin_prefetch(weight + AHEAD * WEIGHT_BYTES(types), 0, LOC);
        __builtin_prefetch(master + AHEAD * MASTER_BYTES(types), 0, LOC);
        __builtin_prefetch(grad + AHEAD * types.grad_bytes, 0, LOC);
        __builtin_prefetch(exp_avg + AHEAD * types.exp_avg_bytes, 0, LOC);
        __builtin_prefetch(exp_avg_sq + AHEAD * types.exp_avg_sq_bytes, 0, LOC);
#endif
        Pair w = NAMED(load_weight)(weight, master, types, careful);
        Pair m = NAMED(load)(exp_avg, types.exp_avg_bytes, types);
        Pair v = NAMED(load)(exp_avg_sq, types.exp_avg_sq_bytes, types);
        const Pair raw = types.format == FP16_MASTER && types.grad_bytes == 2
                             ? NAMED(from_fp16)(NAMED(load16)(grad, types))
                             : NAMED(load)(grad, types.grad_bytes, types);
        BOTH(k) {
            F32 g = raw.at[k] * s.factor;
            if (careful && s.l2 != 0) g += w.at[k] * s.l2;
            m.at[k] = m.at[k] + (g - m.at[k]) * s.gain1;
            v.at[k] = v.at[k] * s.beta2 + g * g * s.gain2;
            w.at[k] = w.at[k] * s.decay - m.at[k] / (NAMED(root)(v.at[k]) * s.unbias2 + s.eps) * s.step_size;
        }
        if (__builtin_expect(NAMED(any_nan)(w), 0)) {
            if (!careful) break;
            BOTH(k) {
                w.at[k] = NAMED(with_default_nan)(w.at[k]);
                m.at[k] = NAMED(with_default_nan)(m.at[k]);
                v.at[k] = NAMED(with_default_nan)(v.at[k]);
            }
        }
        NAMED(store)(exp_avg, types.exp_avg_bytes, m, noise.exp_avg, types);
        NAMED(store)(exp_avg_sq, types.exp_avg_sq_bytes, v, noise.exp_avg_sq, types);
        NAMED(store_weight)(weight, master, w, noise.weight, types);

        const uint16_t advance = (uint16_t)(WIDTH * NOISE_STRIDE);
        noise = (Noise){noise.exp_avg - advance, noise.exp_avg_sq - advance, noise.weight - advance};
    }
    return i;
}

/* Every combination of types, as run-time branches. */
static TARGET __attribute__((noinline)) void NAMED(run_any)(Arrays at, Scalars s, Types types, int64_t i, int64_t end) {
    NAMED(run)(at, s, types, i, end, 1);
}

static TARGET void NAMED(update)(Arrays at, Scalars s, Types types, int64_t i, int64_t end) {
    const int64_t rest = (end - i) % WIDTH, last = end - rest;

#define TUNED(...) \
    if (s.l2 == 0 && memcmp(&types, &(Types){__VA_ARGS__}, sizeof types) == 0) \
        i = NAMED(run)(at, s, (Types){__VA_ARGS__}, i, last, 0)
    TUNED(REMAINDER, 2, 4, 4);
    TUNED(REMAINDER, 2, 2, 2);
    TUNED(STOCHASTIC, 2, 2, 2);
    TUNED(FP32, 4, 4, 4);
#undef TUNED
    NAMED(run_any)(at, s, types, i, last);

    if (rest == 0) return;
    /* The last few elements go through the same code, in padded copies. */
    char padded[5][WIDTH * 4] = {{0}};
    char *const arrays[5] = {at.grad, at.weight, at.exp_avg, at.exp_avg_sq, at.master};
    const int bytes[5] = {types.grad_bytes, WEIGHT_BYTES(types), types.exp_avg_bytes, types.exp_avg_sq_bytes,
                          MASTER_BYTES(types)};
    for (int k = 0; k < 5 && bytes[k]; k++) memcpy(padded[k], arrays[k] + last * bytes[k], (size_t)(rest * bytes[k]));
    s.first_index += (uint32_t)last;
    NAMED(run_any)((Arrays){padded[1], padded[0], padded[2], padded[3], padded[4]}, s, types, 0, WIDTH);
    for (int k = 1; k < 5 && bytes[k]; k++) memcpy(arrays[k] + last * bytes[k], padded[k], (size_t)(rest * bytes[k]));
}

#undef F32
#undef U32
#undef I32
#undef U16
#undef I16
#undef Pair
#undef Halves
#undef Noise
#undef WIDTH
#undef INLINE
#undef BOTH
#undef LANES
#undef TARGET
#undef NAMED
