// Filters the ridges along their flow. It repeats `steered` in front_ends/v2/restoration.py.
//
// A Gabor filter gives opposite samples the same weight, so each pair is added before it is
// multiplied. Each of a cell's 4 samples gets a plane of its own, and each lane takes one cell.

#include "common.h"

#define DIRECTIONS 12
#define REACH 3 // The filters reach this many cells to each side.
#define PAIRS 112 // Of a filter's 196 samples, 168 have an opposite one. The others are doubled.

// Gives the share of each direction in some cells. `doubled` holds the cosines and then the sines
// of twice the filters' angles.
INLINE void share_out(const float *flow, Size count, const float *doubled, float sharpness,
                      float shares[restrict DIRECTIONS][LANES]) {
    float x[LANES] = {0}, y[LANES] = {0};
    for (Size i = 0; i < count; i++) x[i] = flow[2 * i], y[i] = flow[2 * i + 1];
    Vector length = roots(AT(x) * AT(x) + AT(y) * AT(y)), sum = {0};
    Vector gain = sharpness / highest(length, all(1));
    for (int d = 0; d < DIRECTIONS; d++)
        AT(shares[d]) = gain * (AT(x) * doubled[d] + AT(y) * doubled[DIRECTIONS + d] - length);
    float *each = (float *)shares;
    for (int i = 0; i < DIRECTIONS * LANES; i++) each[i] = exponential(each[i]);
    for (int d = 0; d < DIRECTIONS; d++) sum += AT(shares[d]);
    for (int d = 0; d < DIRECTIONS; d++) AT(shares[d]) *= 1 / sum;
}

// `places` gives both samples of each pair as a row, a column and a sample of the 7 x 7 cells.
int filter_along_flow(const float *half, const float *flow, Size rows, Size columns,
                      const Size (*places)[PAIRS][2][3], const float (*weights)[PAIRS][DIRECTIONS],
                      const float *doubled, float sharpness, const Size (*spans)[2],
                      float *result) {
    Size width = columns + 2 * REACH + LANES, line = 4 * width, count = (rows + 2 * REACH) * line;
    float *planes = new_floats(count);
    if (!planes) return NO_MEMORY;
    memset(planes, 0, count * sizeof(float));
    memset(result, 0, 4 * rows * columns * sizeof(float));
    for (Size row = 0; row < rows; row++)
        for (Size column = 0; column < columns; column++)
            for (int sample = 0; sample < 4; sample++)
                planes[(row + REACH) * line + sample * width + column + REACH] = *half++;
    int32_t offsets[4][PAIRS][2];
    for (int i = 0; i < 4 * PAIRS * 2; i++) {
        const Size *place = (const Size *)places + 3 * i;
        ((int32_t *)offsets)[i] = place[0] * line + place[2] * width + place[1];
    }
    for (Size row = 0; row < rows; row++)
        for (Size column = spans[row][0]; column < spans[row][1]; column += LANES) {
            Size cell = row * columns + column, cells = smaller(LANES, spans[row][1] - column);
            const float *corner = planes + row * line + column;
            float shares[DIRECTIONS][LANES];
            share_out(flow + 2 * cell, cells, doubled, sharpness, shares);
            for (int sample = 0; sample < 4; sample++) {
                Vector sums[DIRECTIONS] = {0}, blend = {0};
#pragma GCC unroll 1
                for (int pair = 0; pair < PAIRS; pair++) {
                    const int32_t *at = offsets[sample][pair];
                    Vector both = AT(corner + at[0]) + AT(corner + at[1]);
                    for (int d = 0; d < DIRECTIONS; d++) sums[d] += weights[sample][pair][d] * both;
                }
                for (int d = 0; d < DIRECTIONS; d++) blend += sums[d] * AT(shares[d]);
                for (Size i = 0; i < cells; i++) result[4 * (cell + i) + sample] = blend[i];
            }
        }
    free(planes);
    return 0;
}
