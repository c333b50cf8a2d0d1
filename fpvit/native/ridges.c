// The stages of front end 2 that lie between its convolutions, for one image.
//
// Grids are at stride 4, as in front_ends/v2. Each kernel names the function that it repeats.

#include "common.h"

#define REACH 3 // Contrast is evened out over this many cells to each side.

// Blurs a grid of one channel to a value for each pixel of one row of cells, as 4 rows of pixels.
// The Gaussian is separable: `taps` is 7 x 4, and `wide` has been blurred along its rows.
INLINE void spread_down(const float *wide, Size width, const float *taps, float *restrict pixels) {
    for (int y = 0; y < 4; y++)
        for (Size x = 0; x < width; x++) {
            float sum = 0;
            for (int i = 0; i <= 2 * REACH; i++) sum += taps[4 * i + y] * wide[i * width + x];
            pixels[y * width + x] = sum;
        }
}

// Blurs a row of cells, which has REACH zeros at each end, to a row of pixels.
INLINE void spread_along(const float *cells, Size columns, const float *taps,
                         float *restrict pixels) {
    for (Size column = 0; column < columns; column++)
        for (int x = 0; x < 4; x++) {
            float sum = 0;
            for (int j = 0; j <= 2 * REACH; j++) sum += taps[4 * j + x] * cells[column + j];
            pixels[4 * column + x] = sum;
        }
}

// Takes 4 rows of pixels to the mean of each cell.
INLINE void cell_means(const float *pixels, Size columns, float *restrict means) {
    for (Size column = 0; column < columns; column++) {
        float sum = 0;
        for (int y = 0; y < 4; y++)
            for (int x = 0; x < 4; x++) sum += pixels[4 * (y * columns + column) + x];
        means[column] = sum / 16;
    }
}

// This repeats `survey.evened`. `grey` is 0 outside the image, whose pixels `in_rows` and
// `in_columns` mark with 1. The weight of a pixel is `row_weights` times `column_weights`.
int even_out(const float *grey, Size rows, Size columns, const float *in_rows,
             const float *in_columns, const float *row_weights, const float *column_weights,
             const float *taps, float *even, float *half, float *level, float *brightness,
             float *roughness, float *typical) {
    Size width = 4 * columns, band = 4 * width, wide_size = (rows + 2 * REACH) * width;
    Size small_size = 2 * wide_size + columns + 2 * REACH;
    float *light = new_floats(small_size + (2 * rows + 1) * band);
    if (!light) return NO_MEMORY;
    float *energy = light + wide_size, *cells = energy + wide_size;
    float *restrict work = light + small_size, *details = work + band;
    float *deviations = details + rows * band;
    memset(light, 0, small_size * sizeof(float));

    for (Size row = 0; row < rows; row++) {
        const float *pixels = grey + row * band, *means = brightness + row * columns;
        cell_means(pixels, columns, brightness + row * columns);
        memcpy(cells + REACH, means, columns * sizeof(float));
        spread_along(cells, columns, taps, light + (row + REACH) * width);
        for (int y = 0; y < 4; y++)
            for (Size column = 0; column < columns; column++)
                for (int i = 0; i < 4; i++) {
                    Size x = 4 * column + i;
                    float inside = in_rows[4 * row + y] * in_columns[x];
                    work[y * width + x] = fabsf(pixels[y * width + x] - means[column]) * inside;
                }
        cell_means(work, columns, roughness + row * columns);
    }

    for (Size row = 0; row < rows; row++) {
        float *restrict detail = details + row * band;
        spread_down(light + row * width, width, taps, detail);
        for (int y = 0; y < 4; y++)
            for (Size x = 0; x < width; x++) {
                Size at = y * width + x;
                float weight = row_weights[4 * row + y] * column_weights[x] + 1e-4f;
                float inside = in_rows[4 * row + y] * in_columns[x];
                detail[at] = (detail[at] / weight - grey[row * band + at]) * inside;
                work[at] = detail[at] * detail[at];
            }
        cell_means(work, columns, cells + REACH);
        spread_along(cells, columns, taps, energy + (row + REACH) * width);
    }

    double sum = 0, squares = 0;
    for (Size row = 0; row < rows; row++) {
        float *restrict deviation = deviations + row * band, *levels = level + row * columns;
        spread_down(energy + row * width, width, taps, work);
        for (int y = 0; y < 4; y++)
            for (Size x = 0; x < width; x++) {
                work[y * width + x] /= row_weights[4 * row + y] * column_weights[x] + 1e-4f;
                deviation[y * width + x] = sqrtf(work[y * width + x]);
            }
        cell_means(work, columns, levels);
        for (Size column = 0; column < columns; column++) {
            levels[column] = sqrtf(levels[column]) * in_rows[4 * row] * in_columns[4 * column];
            sum += levels[column];
            squares += levels[column] * levels[column];
        }
    }
    *typical = squares / (sum + 1e-3) + 0.002;

    float least = 0.04f * *typical + 0.002f;
    for (Size row = 0; row < rows; row++) {
        for (Size at = 0; at < band; at++) {
            float x = 0.8f * details[row * band + at] / (deviations[row * band + at] + least);
            float growth = exponential(2 * at_most(at_least(x, -10), 10));
            work[at] = (growth - 1) / (growth + 1);
        }
        for (Size column = 0; column < columns; column++, even += 16, half += 4) {
            for (int y = 0; y < 4; y++) memcpy(even + 4 * y, work + y * width + 4 * column, 16);
            for (int i = 0; i < 4; i++) {
                const float *corner = work + i / 2 * 2 * width + 4 * column + i % 2 * 2;
                half[i] = (corner[0] + corner[1] + corner[width] + corner[width + 1]) / 4;
            }
        }
    }
    free(light);
    return 0;
}

// This repeats `survey.doubled_gradient`, from the 4 slopes in x and the 4 in y of each cell.
int double_slopes(const float *slopes, const float *inside, Size cells, float *restrict result) {
    for (Size cell = 0; cell < cells; cell++, slopes += 8) {
        float xx = 0, xy = 0, yy = 0, share = inside[cell] / 4;
        for (int i = 0; i < 4; i++) {
            xx += slopes[i] * slopes[i];
            xy += slopes[i] * slopes[4 + i];
            yy += slopes[4 + i] * slopes[4 + i];
        }
        result[3 * cell] = (xx - yy) * share;
        result[3 * cell + 1] = 2 * xy * share;
        result[3 * cell + 2] = (xx + yy) * share;
    }
    return 0;
}

// A row of samples at stride 2 holds the wave, as a complex number, and the normal of the ridges.
typedef struct { float *real, *imaginary, *x, *y; } Samples;

INLINE float sign_of(float value) { return (value > 0 ? 1.0f : 0.0f) - (value < 0 ? 1.0f : 0.0f); }

// Gives the wave at the corners of a square, clockwise from its top left, as that corner sees it.
INLINE void corners_of(Samples top, Samples below, Size at, float real[4], float imaginary[4]) {
    for (int i = 0; i < 4; i++) {
        Samples row = i < 2 ? top : below;
        Size place = at + (i == 1 || i == 2);
        float side = sign_of(top.x[at] * row.x[place] + top.y[at] * row.y[place]);
        real[i] = row.real[place];
        imaginary[i] = row.imaginary[place] * side;
    }
}

// This repeats `spirals.winding_squares`, and lists only the squares that hold a spiral. Each gets
// its place on the grid of stride 2, and a row of `found` with its direction and its offset.
int list_spirals(const float *ridges, const float *slopes, const float *normal_x,
                 const float *normal_y, Size rows, Size columns, Size *places, float *found,
                 Size *count) {
    Size width = 2 * columns;
    float *room = new_floats(9 * width);
    if (!room) return NO_MEMORY;
    float *restrict windings = room + 8 * width;
    Samples top = {room, room + width, room + 2 * width, room + 3 * width};
    Samples below = {room + 4 * width, room + 5 * width, room + 6 * width, room + 7 * width};
    *count = 0;
    for (Size row = 0; row < 2 * rows; row++) {
        Samples spare = top;
        top = below, below = spare;
        for (Size at = 0; at < width; at++) {
            Size cell = row / 2 * columns + (at >> 1), sample = row % 2 * 2 + (at & 1);
            float x = below.x[at] = normal_x[cell], y = below.y[at] = normal_y[cell];
            below.real[at] = ridges[4 * cell + sample];
            const float *slope = slopes + 8 * cell + sample;
            below.imaginary[at] = -(x * slope[0] + y * slope[4]);
        }
        if (row == 0) continue;
        for (Size at = 0; at < width - 1; at++) {
            float real[4], imaginary[4], winding = 0;
            corners_of(top, below, at, real, imaginary);
#pragma GCC unroll 4
            for (int here = 0; here < 4; here++) {
                int there = (here + 1) % 4;
                float turn = real[here] * imaginary[there] - imaginary[here] * real[there];
                // This is 1 where the wave rises through the real axis, and -1 where it falls.
                float crossing =
                    (imaginary[there] > 0 ? 1.0f : 0) - (imaginary[here] > 0 ? 1.0f : 0);
                winding += crossing * turn > 0 ? crossing : 0;
            }
            float far_x = below.x[at + 1], far_y = below.y[at + 1];
            windings[at] = far_x * far_x + far_y * far_y > 0 ? winding : 0;
        }
        for (Size at = 0; at < width - 1; at++) {
            if (windings[at] == 0) continue;
            float real[4], imaginary[4], near[4], sum = 0, *own = found + 4 * *count;
            corners_of(top, below, at, real, imaginary);
            for (int i = 0; i < 4; i++)
                sum += near[i] = 1 / sqrtf(real[i] * real[i] + imaginary[i] * imaginary[i] + 1e-6f);
            own[0] = windings[at] * top.y[at];
            own[1] = -windings[at] * top.x[at];
            own[2] = 2 * (near[1] + near[2]) / sum;
            own[3] = 2 * (near[2] + near[3]) / sum;
            places[(*count)++] = (row - 1) * width + at;
        }
    }
    free(room);
    return 0;
}
