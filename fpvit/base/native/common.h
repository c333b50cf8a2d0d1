// Types and functions that all the kernels use. GCC and Clang compile them for any processor.
//
// Plain loops are written so that the compiler can vectorise them. Where it does not, or where sums
// must stay in registers, a loop uses `Vector`. A kernel returns 0, or NO_MEMORY.

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define NO_MEMORY 1

#ifdef __AVX2__
#include <immintrin.h>
#endif

#if defined(__AVX512BW__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

typedef int64_t Size;
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));

typedef int32_t Integers __attribute__((vector_size(4 * LANES), aligned(4)));

// This is the vector that starts at a float, which need not be aligned.
#define AT(place) (*(Vector *)(place))

INLINE Size smaller(Size a, Size b) { return a < b ? a : b; }
INLINE Size larger(Size a, Size b) { return a > b ? a : b; }
INLINE Size round_up(Size count, Size step) { return (count + step - 1) / step * step; }
INLINE float at_least(float value, float least) { return value > least ? value : least; }
INLINE float at_most(float value, float most) { return value < most ? value : most; }

INLINE int any(Integers truths) {
#if LANES == 16
    return _mm512_test_epi32_mask((__m512i)truths, (__m512i)truths) != 0;
#else
    uint64_t parts[LANES / 2], found = 0;
    memcpy(parts, &truths, sizeof parts);
    for (int i = 0; i < LANES / 2; i++) found |= parts[i];
    return found != 0;
#endif
}

// Takes each lane from one of two vectors, as a comparison of vectors says.
INLINE Vector either(Integers is_first, Vector first, Vector second) {
    return (Vector)((is_first & (Integers)first) | (~is_first & (Integers)second));
}

INLINE Vector all(float value) { return value - (Vector){0}; }

#if LANES == 16
INLINE Vector highest(Vector a, Vector b) { return _mm512_max_ps(a, b); }
INLINE Vector lowest(Vector a, Vector b) { return _mm512_min_ps(a, b); }
INLINE Vector roots(Vector values) { return _mm512_sqrt_ps(values); }
#elif LANES == 8
INLINE Vector highest(Vector a, Vector b) { return _mm256_max_ps(a, b); }
INLINE Vector lowest(Vector a, Vector b) { return _mm256_min_ps(a, b); }
INLINE Vector roots(Vector values) { return _mm256_sqrt_ps(values); }
#else
INLINE Vector highest(Vector a, Vector b) { return either(a > b, a, b); }
INLINE Vector lowest(Vector a, Vector b) { return either(a < b, a, b); }
INLINE Vector roots(Vector values) {
    for (int i = 0; i < LANES; i++) values[i] = sqrtf(values[i]);
    return values;
}
#endif

// Takes `count` groups of four values to four lines, which lie `step` apart.
INLINE void to_lines(const float *groups, Size count, float *lines, Size step) {
#pragma omp simd
    for (Size at = 0; at < count; at++) {
        lines[at] = groups[4 * at], lines[step + at] = groups[4 * at + 1];
        lines[2 * step + at] = groups[4 * at + 2], lines[3 * step + at] = groups[4 * at + 3];
    }
}

// Returns room for some floats that starts at a cache line, or NULL. The caller frees it.
INLINE float *new_floats(Size count) { return aligned_alloc(64, round_up(4 * count + 4, 64)); }

// Returns e to a power from -80 to 80, to about one part in ten million. The compiler cannot
// vectorise the standard library's function.
INLINE float exponential(float x) {
    const float shifter = 12582912.0f; // Adding 1.5 x 2^23 leaves a whole number in the low bits.
    union { float value; uint32_t bits; } halvings = {x * 1.44269504f + shifter}, result;
    float whole = halvings.value - shifter;
    float rest = (x - whole * 0.693359375f) + whole * 2.12194440e-4f; // These add up to ln 2.
    float series = 1 / 720.0f + rest * (1 / 5040.0f);
    series = 1 / 6.0f + rest * (1 / 24.0f + rest * (1 / 120.0f + rest * series));
    result.value = 1 + rest * (1 + rest * (0.5f + rest * series));
    result.bits += halvings.bits << 23;
    return result.value;
}
