/* The update of one run of elements, in GCC and Clang vector types. adamw.c includes this file once for each
 * instruction set, after defining LANES, TARGET and NAMED.
 *
 * The unit of work is one register of 16-bit values, which is a Pair of fp32 registers. An fp32 value is zipped from,
 * and unzipped into, its low and high halves, so a remainder costs one operation for both registers. */

#define F32 NAMED(f32)
#define U32 NAMED(u32)
#define I32 NAMED(i32)
#define U16 NAMED(u16)
#define I16 NAMED(i16)
#define Pair NAMED(Pair)
#define Halves NAMED(Halves)
#define WIDTH (2 * LANES)
#define INLINE static inline __attribute__((always_inline)) TARGET
#define BOTH(k) _Pragma("GCC unroll 2") for (int k = 0; k < 2; k++)
#define AT(array) (at.array + i * types.array)

typedef float F32 __attribute__((vector_size(4 * LANES)));
typedef uint32_t U32 __attribute__((vector_size(4 * LANES)));
typedef int32_t I32 __attribute__((vector_size(4 * LANES)));
typedef uint16_t U16 __attribute__((vector_size(4 * LANES)));
typedef int16_t I16 __attribute__((vector_size(4 * LANES)));
typedef struct { F32 at[2]; } Pair;
typedef struct { U16 low, high; } Halves;

/* ---- What differs between instruction sets.
 *
 * x86 zips within 128-bit lanes, so a Pair's registers take turns at holding four elements. `load32` and `store32`
 * follow that order. */

#define SORT_HALVES _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15)
#if LANES == 16
INLINE Pair NAMED(zip)(U16 low, U16 high) {
    const __m512i a = (__m512i)low, b = (__m512i)high;
    return (Pair){{(F32)_mm512_unpacklo_epi16(a, b), (F32)_mm512_unpackhi_epi16(a, b)}};
}
INLINE Halves NAMED(unzip)(Pair x) {
    const __m512i sort = _mm512_broadcast_i32x4(SORT_HALVES);
    const __m512i a = _mm512_shuffle_epi8((__m512i)x.at[0], sort), b = _mm512_shuffle_epi8((__m512i)x.at[1], sort);
    return (Halves){(U16)_mm512_unpacklo_epi64(a, b), (U16)_mm512_unpackhi_epi64(a, b)};
}
INLINE Pair NAMED(load32)(const float *from) {
    const __m512 a = _mm512_loadu_ps(from), b = _mm512_loadu_ps(from + 16);
    return (Pair){{_mm512_shuffle_f32x4(a, b, 0x88), _mm512_shuffle_f32x4(a, b, 0xDD)}};
}
INLINE void NAMED(store32)(float *to, Pair x) {
    const __m512i a = (__m512i)x.at[0], b = (__m512i)x.at[1];
    _mm512_storeu_si512(to, _mm512_permutex2var_epi64(a, _mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11), b));
    _mm512_storeu_si512(to + 16, _mm512_permutex2var_epi64(a, _mm512_setr_epi64(4, 5, 12, 13, 6, 7, 14, 15), b));
}
INLINE F32 NAMED(root)(F32 x) { return _mm512_sqrt_ps(x); }
INLINE F32 NAMED(fma)(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
INLINE int NAMED(any_nan)(Pair x) { return _mm512_cmp_ps_mask(x.at[0], x.at[1], _CMP_UNORD_Q) != 0; }
#elif LANES == 8
INLINE Pair NAMED(zip)(U16 low, U16 high) {
    const __m256i a = (__m256i)low, b = (__m256i)high;
    return (Pair){{(F32)_mm256_unpacklo_epi16(a, b), (F32)_mm256_unpackhi_epi16(a, b)}};
}
INLINE Halves NAMED(unzip)(Pair x) {
    const __m256i sort = _mm256_broadcastsi128_si256(SORT_HALVES);
    const __m256i a = _mm256_shuffle_epi8((__m256i)x.at[0], sort), b = _mm256_shuffle_epi8((__m256i)x.at[1], sort);
    return (Halves){(U16)_mm256_unpacklo_epi64(a, b), (U16)_mm256_unpackhi_epi64(a, b)};
}
INLINE Pair NAMED(load32)(const float *from) {
    return (Pair){{_mm256_set_m128(_mm_loadu_ps(from + 8), _mm_loadu_ps(from)),
                   _mm256_set_m128(_mm_loadu_ps(from + 12), _mm_loadu_ps(from + 4))}};
}
INLINE void NAMED(store32)(float *to, Pair x) {
    BOTH(k) _mm_storeu_ps(to + 4 * k, _mm256_castps256_ps128(x.at[k]));
    BOTH(k) _mm_storeu_ps(to + 8 + 4 * k, _mm256_extractf128_ps(x.at[k], 1));
}
INLINE F32 NAMED(root)(F32 x) { return _mm256_sqrt_ps(x); }
INLINE F32 NAMED(fma)(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
INLINE int NAMED(any_nan)(Pair x) { return _mm256_movemask_ps(_mm256_cmp_ps(x.at[0], x.at[1], _CMP_UNORD_Q)); }
#else
INLINE Pair NAMED(zip)(U16 low, U16 high) {
    const U16 a = SHUFFLE(low, high, 0, 8, 1, 9, 2, 10, 3, 11), b = SHUFFLE(low, high, 4, 12, 5, 13, 6, 14, 7, 15);
    return (Pair){{(F32)a, (F32)b}};
}
INLINE Halves NAMED(unzip)(Pair x) {
    const U16 a = (U16)x.at[0], b = (U16)x.at[1];
    return (Halves){SHUFFLE(a, b, 0, 2, 4, 6, 8, 10, 12, 14), SHUFFLE(a, b, 1, 3, 5, 7, 9, 11, 13, 15)};
}
INLINE Pair NAMED(load32)(const float *from) {
    Pair x;
    memcpy(&x, from, sizeof x);
    return x;
}
INLINE void NAMED(store32)(float *to, Pair x) { memcpy(to, &x, sizeof x); }
INLINE F32 NAMED(root)(F32 x) { return (F32){sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])}; }
INLINE F32 NAMED(fma)(F32 a, F32 b, F32 c) {
    return (F32){fmaf(a[0], b[0], c[0]), fmaf(a[1], b[1], c[1]), fmaf(a[2], b[2], c[2]), fmaf(a[3], b[3], c[3])};
}
INLINE int NAMED(any_nan)(Pair x) {
    const I32 nan = (x.at[0] != x.at[0]) | (x.at[1] != x.at[1]);
    return nan[0] | nan[1] | nan[2] | nan[3];
}
#endif

/* ---- Number formats. See formats.py. */

/* Subtracting zero changes no value, not even -0.0, so it compiles to a broadcast alone. */
INLINE F32 NAMED(all)(float x) { return x - (F32){0}; }

INLINE U32 NAMED(choose)(I32 mask, U32 yes, U32 no) { return ((U32)mask & yes) | (~(U32)mask & no); }

INLINE U16 NAMED(load16)(const char *from) {
    U16 x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void NAMED(store16)(char *to, U16 x) { memcpy(to, &x, sizeof x); }

/* fp32 or bf16. */
INLINE Pair NAMED(load)(const char *from, int bytes) {
    return bytes == 4 ? NAMED(load32)((const float *)from) : NAMED(zip)((U16){0}, NAMED(load16)(from));
}

/* fp32, or bf16 rounded stochastically. */
INLINE void NAMED(store)(char *to, int bytes, Pair x, Pair noise) {
    if (bytes == 4) {
        NAMED(store32)((float *)to, x);
    } else {
        BOTH(k) x.at[k] = (F32)((U32)x.at[k] + (U32)noise.at[k]);
        NAMED(store16)(to, NAMED(unzip)(x).high);
    }
}

INLINE Pair NAMED(with_default_nan)(Pair x) {
    BOTH(k) x.at[k] = (F32)NAMED(choose)(x.at[k] != x.at[k], (U32){0} + 0x7FC00000u, (U32)x.at[k]);
    return x;
}

#if LANES == 16
/* A Pair's first register holds every other group of four, and its second the rest. */
INLINE Pair NAMED(from_fp16)(U16 narrow) {
    const __m512i x = _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), (__m512i)narrow);
    return (Pair){{_mm512_cvtph_ps(_mm512_castsi512_si256(x)), _mm512_cvtph_ps(_mm512_extracti64x4_epi64(x, 1))}};
}

INLINE U16 NAMED(to_fp16)(Pair x) {
    const __m512i a = _mm512_castsi256_si512(_mm512_cvtps_ph(x.at[0], _MM_FROUND_TO_NEAREST_INT));
    const __m512i b = _mm512_castsi256_si512(_mm512_cvtps_ph(x.at[1], _MM_FROUND_TO_NEAREST_INT));
    return (U16)_mm512_permutex2var_epi64(a, _mm512_setr_epi64(0, 8, 1, 9, 2, 10, 3, 11), b);
}
#elif LANES == 8
/* Every processor with AVX2 and FMA has F16C. Swapping the middle quarters gives a Pair's order, and undoes it. */
INLINE Pair NAMED(from_fp16)(U16 narrow) {
    const __m256i x = _mm256_permute4x64_epi64((__m256i)narrow, 0xD8);
    return (Pair){{_mm256_cvtph_ps(_mm256_castsi256_si128(x)), _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1))}};
}

INLINE U16 NAMED(to_fp16)(Pair x) {
    const __m128i a = _mm256_cvtps_ph(x.at[0], _MM_FROUND_TO_NEAREST_INT);
    const __m128i b = _mm256_cvtps_ph(x.at[1], _MM_FROUND_TO_NEAREST_INT);
    return (U16)_mm256_permute4x64_epi64(_mm256_set_m128i(b, a), 0xD8);
}
#else
/* No fp32 subnormal arises in these two, so they hold under torch.set_flush_denormal. */
INLINE Pair NAMED(from_fp16)(U16 narrow) {
    Pair x = NAMED(zip)(narrow, (U16){0});
    BOTH(k) {
        const U32 sign = ((U32)x.at[k] & 0x8000) << 16;
        const I32 magnitude = (I32)x.at[k] & 0x7FFF;
        const U32 normal = ((U32)magnitude << 13) + (112u << 23);
        const F32 subnormal = __builtin_convertvector(magnitude, F32) * 0x1p-24f;
        const U32 finite = NAMED(choose)(magnitude < 0x400, (U32)subnormal, normal);
        x.at[k] = (F32)(sign | NAMED(choose)(magnitude >= 0x7C00, normal | 0x7F800000u, finite));
    }
    return x;
}

INLINE U16 NAMED(to_fp16)(Pair x) {
    BOTH(k) {
        const U32 sign = ((U32)x.at[k] >> 16) & 0x8000, magnitude = (U32)x.at[k] & 0x7FFFFFFFu;
        const U32 normal = (magnitude - (112u << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
        /* Near 0.5 an fp32 step is one fp16 subnormal, so the addition does the rounding. */
        const U32 subnormal = (U32)((F32)magnitude + 0.5f) - 0x3F000000u;
        U32 half = NAMED(choose)((I32)magnitude < (113 << 23), subnormal, normal);
        half = NAMED(choose)((I32)magnitude >= (143 << 23), (U32){0} + 0x7C00, half);
        x.at[k] = (F32)(sign | NAMED(choose)(x.at[k] != x.at[k], (U32){0} + 0x7E00, half));
    }
    return NAMED(unzip)(x).low;
}
#endif

/* See Note [Outside edits]. Without `careful`, a stale remainder under a zero weight gives a NaN. */
INLINE Pair NAMED(load_weight)(Arrays at, Types types, int64_t i, int careful) {
    if (types.master == 0) return NAMED(load)(AT(weight), types.weight);
    const U16 visible = NAMED(load16)(AT(weight));
    if (types.master == 2) {
        U16 remainder = NAMED(load16)(AT(master));
        if (careful) remainder &= ~(U16)(((visible & 0x7FFF) == 0) & ((I16)remainder < 0));
        return NAMED(zip)(remainder, visible + (U16)((I16)remainder >> 15));
    }
    Pair master = NAMED(load)(AT(master), 4);
    const Pair widened = types.fp16 ? NAMED(from_fp16)(visible) : NAMED(zip)((U16){0}, visible);
    const Pair rounded = types.fp16 ? NAMED(from_fp16)(NAMED(to_fp16)(master)) : master;
    BOTH(k) {
        const I32 distance = (I32)((U32)master.at[k] - (U32)widened.at[k]);
        const I32 fresh = types.fp16 ? rounded.at[k] == widened.at[k] : (distance >= -0x8000) & (distance <= 0x8000);
        master.at[k] = (F32)NAMED(choose)(fresh, (U32)master.at[k], (U32)widened.at[k]);
    }
    return master;
}

INLINE void NAMED(store_weight)(Arrays at, Types types, int64_t i, Pair w, Pair noise) {
    if (types.master == 0) {
        NAMED(store)(AT(weight), types.weight, w, noise);
        return;
    }
    const Halves halves = NAMED(unzip)(w);
    NAMED(store16)(AT(weight), types.fp16 ? NAMED(to_fp16)(w) : halves.high + (halves.low >> 15));
    if (types.master == 2)
        NAMED(store16)(AT(master), halves.low);
    else
        NAMED(store32)((float *)AT(master), w);
}

/* ---- The update. */

/* Stores both moments. Leaves the first, and the root of the second, unrounded. */
INLINE void NAMED(update_moments)(Arrays at, Scalars s, Types types, int64_t i, Pair noise, Pair *mean, Pair *root) {
    Pair g = types.fp16 && types.grad == 2 ? NAMED(from_fp16)(NAMED(load16)(AT(grad)))
                                           : NAMED(load)(AT(grad), types.grad);
    if (types.l2) {
        const Pair w = NAMED(load_weight)(at, types, i, 1);
        BOTH(k) g.at[k] = NAMED(fma)(w.at[k], NAMED(all)(s.l2), g.at[k] * s.factor);
    }
    Pair m = NAMED(load)(AT(exp_avg), types.exp_avg), v = NAMED(load)(AT(exp_avg_sq), types.exp_avg_sq);
    BOTH(k) {
        const F32 scaled = g.at[k] * s.root_gain2;
        m.at[k] = mean->at[k] = NAMED(fma)(g.at[k], NAMED(all)(s.gain1), m.at[k] * s.beta1);
        v.at[k] = NAMED(fma)(scaled, scaled, v.at[k] * s.beta2);
        root->at[k] = NAMED(root)(v.at[k]);
    }
    /* Noise can carry a NaN over into a zero only if it has low bits, which none made from bf16 inputs has. */
    if ((types.exp_avg == 2 || types.exp_avg_sq == 2) && (types.grad == 4 || types.fp16 || types.l2)) {
        m = NAMED(with_default_nan)(m);
        v = NAMED(with_default_nan)(v);
    }
    NAMED(store)(AT(exp_avg), types.exp_avg, m, noise);
    NAMED(store)(AT(exp_avg_sq), types.exp_avg_sq, v, noise);
}

INLINE Pair NAMED(direction)(Scalars s, Pair mean, Pair root) {
    BOTH(k) mean.at[k] /= NAMED(fma)(root.at[k], NAMED(all)(s.unbias2), NAMED(all)(s.eps));
    return mean;
}

INLINE Pair NAMED(moved)(Scalars s, Pair w, Pair direction) {
    BOTH(k) w.at[k] = NAMED(fma)(direction.at[k], NAMED(all)(s.minus_step_size), w.at[k] * s.decay);
    return w;
}

INLINE void NAMED(update_weight)(Arrays at, Scalars s, Types types, int64_t i, Pair noise, Pair direction) {
    Pair w = NAMED(moved)(s, NAMED(load_weight)(at, types, i, 0), direction);
    /* Both special cases show as a NaN, so the common path pays for one test. */
    if (types.weight == 2 && __builtin_expect(NAMED(any_nan)(w), 0))
        w = NAMED(with_default_nan)(NAMED(moved)(s, NAMED(load_weight)(at, types, i, 1), direction));
    NAMED(store_weight)(at, types, i, w, noise);
}

/* Five streams at once are more than the hardware's prefetcher follows across page boundaries. The distances, in
 * elements, were tuned on Zen 3 for AVX2 and on Zen 4 for AVX-512, where a longer one is worse than none. */
INLINE void NAMED(prefetch)(Arrays at, Types types, int64_t i) {
    i += LANES == 16 ? 128 : 512;
#define AHEAD(array) \
    for (int byte = 0; byte < WIDTH * types.array; byte += CACHE_LINE) __builtin_prefetch(AT(array) + byte)
    AHEAD(weight);
    AHEAD(master);
    AHEAD(grad);
    AHEAD(exp_avg);
    AHEAD(exp_avg_sq);
#undef AHEAD
}

/* Weights trail moments by one unit, so that the wait for a root or a quotient is filled with other work. */
INLINE void NAMED(run)(Arrays at, Scalars s, Types types, int64_t start, int64_t end) {
    if (start == end) return;
    U16 first;
    for (int lane = 0; lane < WIDTH; lane++) first[lane] = (uint16_t)(s.noise + (start + lane) * NOISE_STRIDE);
    const U16 advance = (U16)((U32){0} + (uint16_t)(WIDTH * NOISE_STRIDE));
    Pair noise = NAMED(zip)(first, (U16){0}), mean, root;

    NAMED(update_moments)(at, s, types, start, noise, &mean, &root);
    for (int64_t i = start + WIDTH; i < end; i += WIDTH) {
        NAMED(prefetch)(at, types, i);
        const Pair direction = NAMED(direction)(s, mean, root), trailing_noise = noise;
        BOTH(k) noise.at[k] = (F32)((U16)noise.at[k] + advance);
        NAMED(update_moments)(at, s, types, i, noise, &mean, &root);
        NAMED(update_weight)(at, s, types, i - WIDTH, trailing_noise, direction);
    }
    NAMED(update_weight)(at, s, types, end - WIDTH, noise, NAMED(direction)(s, mean, root));
}

/* Any combination of types, as run-time branches. */
static TARGET __attribute__((noinline)) void NAMED(run_any)(Arrays at, Scalars s, Types types, int64_t i, int64_t end) {
    NAMED(run)(at, s, types, i, end);
}

static TARGET void NAMED(update)(Arrays at, Scalars s, Types types, int64_t start, int64_t end) {
    const int64_t rest = (end - start) % WIDTH, i = end - rest;

#define TUNED(...)                                                \
    if (memcmp(&types, &(Types){__VA_ARGS__}, sizeof types) == 0) \
        NAMED(run)(at, s, (Types){__VA_ARGS__}, start, i);        \
    else
    TUNED(.weight = 2, .master = 2, .grad = 2, .exp_avg = 4, .exp_avg_sq = 4)
    TUNED(.weight = 2, .master = 2, .grad = 2, .exp_avg = 2, .exp_avg_sq = 2)
    TUNED(.weight = 2, .master = 0, .grad = 2, .exp_avg = 2, .exp_avg_sq = 2)
    TUNED(.weight = 4, .master = 0, .grad = 4, .exp_avg = 4, .exp_avg_sq = 4)
    TUNED(.weight = 2, .master = 4, .grad = 2, .exp_avg = 4, .exp_avg_sq = 4, .fp16 = 1)
    NAMED(run_any)(at, s, types, start, i);
#undef TUNED

    if (rest == 0) return;
    /* The last few elements go through the same code, in padded copies. */
    float padded[5][WIDTH] = {{0}};
    char *const arrays[5] = {AT(grad), AT(weight), AT(exp_avg), AT(exp_avg_sq), AT(master)};
    const int bytes[5] = {types.grad, types.weight, types.exp_avg, types.exp_avg_sq, types.master};
    const Arrays copies = {(char *)padded[1], (char *)padded[0], (char *)padded[2], (char *)padded[3],
                           (char *)padded[4]};
    for (int k = 0; k < 5 && bytes[k]; k++) memcpy(padded[k], arrays[k], (size_t)(rest * bytes[k]));
    s.noise += (uint32_t)i * NOISE_STRIDE;
    NAMED(run_any)(copies, s, types, 0, WIDTH);
    for (int k = 1; k < 5 && bytes[k]; k++) memcpy(arrays[k], padded[k], (size_t)(rest * bytes[k]));
}

#undef F32
#undef U32
#undef I32
#undef U16
#undef I16
#undef Pair
#undef Halves
#undef WIDTH
#undef INLINE
#undef BOTH
#undef AT
#undef SORT_HALVES
#undef LANES
#undef TARGET
#undef NAMED
