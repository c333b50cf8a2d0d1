// Filters the ridges along their flow. It repeats `steered` in front_ends/v2/restoration.py.
//
// A Gabor filter gives opposite samples the same weight, and its mirror image in a diagonal is
// another of the filters. The sum of those two treats mirrored samples alike, and their difference
// gives them opposite signs. A group of four samples therefore needs one product for each filter.
// Each of a cell's 4 samples gets a plane of its own, and each lane takes one cell.

#include "common.h"

#define DIRECTIONS 12
#define REACH 3 // The filters reach this many cells to each side.
#define GROUPS 63 // A filter has 196 samples. A group of fewer than four lists some again.
#define SUMS 7 // Filter d mirrors filter 12 - d. The first 7 stand for sums, and 5 for differences.

// Gives the share of each sum and difference in some cells. `doubled` holds the cosines and then
// the sines of twice the filters' angles.
INLINE void share_out(const float *cosines, const float *sines, Size count, const float *doubled,
                      float sharpness, float shares[restrict DIRECTIONS][LANES]) {
    float x[LANES] = {0}, y[LANES] = {0};
    for (Size i = 0; i < count; i++) x[i] = cosines[i], y[i] = sines[i];
    Vector length = roots(AT(x) * AT(x) + AT(y) * AT(y)), sum = {0};
    Vector gain = sharpness / highest(length, all(1));
    for (int d = 0; d < DIRECTIONS; d++)
        AT(shares[d]) = gain * (AT(x) * doubled[d] + AT(y) * doubled[DIRECTIONS + d] - length);
    float *each = (float *)shares;
    for (int i = 0; i < DIRECTIONS * LANES; i++) each[i] = exponential(each[i]);
    for (int d = 0; d < DIRECTIONS; d++) sum += AT(shares[d]);
    for (int d = 0; d < DIRECTIONS; d++) AT(shares[d]) *= 1 / sum;
    for (int d = SUMS; d < DIRECTIONS; d++) {
        Vector own = AT(shares[d]), mirrored = AT(shares[DIRECTIONS - d]);
        AT(shares[DIRECTIONS - d]) = own + mirrored, AT(shares[d]) = own - mirrored;
    }
}

// `places` gives two opposite samples of each group and then their mirror images, each as a row, a
// column and a sample of the 7 x 7 cells.
int filter_along_flow(const float *half, const float *flow, Size rows, Size columns,
                      const Size (*places)[3], const float (*weights)[GROUPS][DIRECTIONS],
                      const float *doubled, float sharpness, const Size (*spans)[2],
                      float *result) {
    Size width = columns + 2 * REACH + LANES, line = 4 * width, count = (rows + 2 * REACH) * line;
    float *planes = new_floats(count);
    if (!planes) return NO_MEMORY;
    memset(planes, 0, count * sizeof(float));
    memset(result, 0, 4 * rows * columns * sizeof(float));
    for (Size row = 0; row < rows; row++)
        to_lines(half + 4 * row * columns, columns, planes + (row + REACH) * line + REACH, width);
    int32_t offsets[4][GROUPS][4];
    for (int i = 0; i < 4 * GROUPS * 4; i++)
        ((int32_t *)offsets)[i] = places[i][0] * line + places[i][2] * width + places[i][1];
    for (Size row = 0; row < rows; row++)
        for (Size column = spans[row][0]; column < spans[row][1]; column += LANES) {
            Size cell = row * columns + column, cells = smaller(LANES, spans[row][1] - column);
            const float *corner = planes + row * line + column;
            float shares[DIRECTIONS][LANES];
            share_out(flow + cell, flow + rows * columns + cell, cells, doubled, sharpness, shares);
            for (int sample = 0; sample < 4; sample++) {
                Vector sums[DIRECTIONS] = {0}, blend = {0};
#pragma GCC unroll 1
                for (int group = 0; group < GROUPS; group++) {
                    const int32_t *at = offsets[sample][group];
                    Vector own = AT(corner + at[0]) + AT(corner + at[1]);
                    Vector mirrored = AT(corner + at[2]) + AT(corner + at[3]);
                    Vector sum = own + mirrored, difference = own - mirrored;
                    for (int d = 0; d < DIRECTIONS; d++)
                        sums[d] += weights[sample][group][d] * (d < SUMS ? sum : difference);
                }
                for (int d = 0; d < DIRECTIONS; d++) blend += sums[d] * AT(shares[d]);
                for (Size i = 0; i < cells; i++) result[4 * (cell + i) + sample] = blend[i];
            }
        }
    free(planes);
    return 0;
}
