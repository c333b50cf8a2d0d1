// Counts the scores of one tile of a matrix. It repeats the kernels of matching/histogram.py.
//
// A tile's rows lie `stride` apart, and only its first `rows` x `columns` scores are pairs. A row
// has only the columns beyond its own number plus `lag`, which leaves out the mirror image.

#include "common.h"

#define BINS 65536
#define RUN 64

#define TILE_ARGUMENTS                                                                             \
    const float *scores, Size stride, Size rows, Size columns, Size lag, const int32_t *ours,      \
        const int32_t *theirs

INLINE Size first_column(Size row, Size lag) { return row + lag < 0 ? 0 : row + lag + 1; }

// Returns the counter of each score. Each bin has one for impostors and then one for mates.
INLINE Integers slots_of(Vector scores, Integers is_genuine) {
    Vector scaled = lowest(highest(scores * (BINS / 2), all(-BINS / 2)), all(BINS / 2 - 1));
    Integers bins = __builtin_convertvector(scaled, Integers), is_number = scores == scores;
    bins += (scaled < __builtin_convertvector(bins, Vector)) + BINS / 2; // True is -1 here.
    return 2 * ((bins & is_number) | (BINS & ~is_number)) - is_genuine;
}

// Counts into equal bins over [-1, 1]. One more bin at the end takes the scores that are NaN.
int count_evenly(TILE_ARGUMENTS, int64_t *counts) {
    for (Size row = 0; row < rows; row++, scores += stride) {
        Size at = first_column(row, lag);
        for (; at + RUN <= columns; at += RUN) {
            Integers slots[RUN / LANES];
            for (int i = 0; i < RUN; i += LANES) {
                Integers is_genuine = *(const Integers *)(theirs + at + i) == ours[row];
                slots[i / LANES] = slots_of(AT(scores + at + i), is_genuine);
            }
#pragma GCC unroll 8
            for (int i = 0; i < RUN; i++) counts[((int32_t *)slots)[i]]++;
        }
        for (; at < columns; at++)
            counts[slots_of(all(scores[at]), (Integers){0} + theirs[at] == ours[row])[0]]++;
    }
    return 0;
}

// This repeats `to_key`. The key of NaN lies beyond that of either infinity.
INLINE int32_t key_of(float score) {
    union { float value; int32_t bits; } same = {score};
    return same.bits < 0 ? -(same.bits & INT32_MAX) : same.bits;
}

// Counts the scores whose keys lie in some ranges, each of which is a low, a high and a shift.
int count_within(TILE_ARGUMENTS, const int32_t (*ranges)[3], Size count, int64_t *counts) {
    for (Size row = 0; row < rows; row++, scores += stride)
        for (Size first = first_column(row, lag); first < columns; first += RUN) {
            int length = smaller(RUN, columns - first);
            uint32_t keys[RUN];
            for (int i = 0; i < length; i++) keys[i] = key_of(scores[first + i]);
            for (int i = length; i < RUN; i++) keys[i] = INT32_MAX;
            for (Size range = 0; range < count; range++) {
                uint32_t low = ranges[range][0], span = ranges[range][1] - low, least = UINT32_MAX;
                for (int i = 0; i < RUN; i++) least = keys[i] - low < least ? keys[i] - low : least;
                for (int i = 0; least < span && i < length; i++)
                    if (keys[i] - low < span) {
                        Size bin = range * BINS + ((keys[i] - low) >> ranges[range][2]);
                        counts[2 * bin + (ours[row] == theirs[first + i])]++;
                    }
            }
        }
    return 0;
}

// Counts the pairs of different labels that each threshold accepts, in each row and each column.
int count_accepted(TILE_ARGUMENTS, const float *thresholds, Size count, int32_t *restrict by_row,
                   int32_t *restrict by_column) {
    float *restrict counted = new_floats(columns);
    if (!counted) return NO_MEMORY;
    for (Size row = 0; row < rows; row++, scores += stride) {
        Size first = first_column(row, lag);
        for (Size i = first; i < columns; i++) {
            float score = at_least(scores[i], -INFINITY); // A failed pair is NaN.
            counted[i] = ours[row] == theirs[i] ? NAN : score;
        }
        for (Size level = 0; level < count; level++) {
            int32_t sum = 0, *own = by_column + level * columns;
            for (Size i = first; i < columns; i++) {
                int32_t is_accepted = counted[i] >= thresholds[level];
                sum += is_accepted, own[i] += is_accepted;
            }
            by_row[level * rows + row] = sum;
        }
    }
    free(counted);
    return 0;
}
