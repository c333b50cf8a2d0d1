// The stages of front end 2 that lie between its convolutions, for one image.
//
// Grids are at stride 4, as in front_ends/v2, and a flow is a plane of cosines and one of sines.
// Each kernel names the function that it repeats.

#include "common.h"

#define REACH 3 // Contrast is evened out over this many cells to each side.

// A band holds the pixels of one row of cells as 16 lines, so that each lane can take one cell.
#define EACH_LINE for (int line = 0; line < 16; line++)
#define EACH_COLUMN for (Size column = 0; column < columns; column++)

// Gives, for the 4 pixels of each cell along one side, whether it lies on the image and how much of
// its blur does. `taps` is the separable Gaussian, for 7 cells and those 4 pixels.
static void weigh_side(Size pixels, Size columns, const float *taps, float *marks, float *weights) {
    for (int x = 0; x < 4; x++)
        EACH_COLUMN {
            float sum = 0;
            for (Size j = larger(REACH - column, 0); j <= 2 * REACH; j++)
                sum += taps[4 * j + x] * at_most(at_least(pixels / 4.f - column + REACH - j, 0), 1);
            *marks++ = 4 * column + x < pixels, *weights++ = sum;
        }
}

// Blurs a grid of one channel, which has REACH zeros all around, to one band.
INLINE void spread(const float *cells, Size columns, const float *taps, const float *row_weights,
                   Size rows, const float *column_weights, float *restrict down,
                   float *restrict band) {
    Size width = columns + 2 * REACH;
    for (int y = 0; y < 4; y++) {
        for (Size at = 0; at < width; at++) {
            float sum = 0;
            for (int i = 0; i <= 2 * REACH; i++) sum += taps[4 * i + y] * cells[i * width + at];
            down[at] = sum;
        }
        for (int x = 0; x < 4; x++)
            EACH_COLUMN {
                float sum = 0;
                float weight = row_weights[y * rows] * column_weights[x * columns + column];
                for (int j = 0; j <= 2 * REACH; j++) sum += taps[4 * j + x] * down[column + j];
                band[(4 * y + x) * columns + column] = sum / (weight + 1e-4f);
            }
    }
}

// Takes a band to the mean of each cell.
INLINE void cell_means(const float *band, Size columns, float *restrict means) {
    EACH_COLUMN {
        float sum = 0;
        EACH_LINE sum += band[line * columns + column];
        means[column] = sum / 16;
    }
}

// This repeats `survey.evened`, for an image that fills `height` x `width` pixels of `grey`.
int even_out(const float *grey, Size rows, Size columns, Size height, Size width, const float *taps,
             float *even, float *half, float *level, float *brightness, float *roughness,
             float *typical) {
    Size size = 16 * columns, across = columns + 2 * REACH, padded = (rows + 2 * REACH) * across;
    float *work = new_floats((rows + 1) * size + 2 * padded + across + 8 * (rows + columns));
    if (!work) return NO_MEMORY;
    float *deviations = work + size, *light = deviations + rows * size, *energy = light + padded;
    float *down = energy + padded, *in_rows = down + across, *row_weights = in_rows + 4 * rows;
    float *in_columns = row_weights + 4 * rows, *column_weights = in_columns + 4 * columns;
    memset(light, 0, 2 * padded * sizeof(float));
    weigh_side(height, rows, taps, in_rows, row_weights);
    weigh_side(width, columns, taps, in_columns, column_weights);
#define INSIDE(line) (in_rows[(line) / 4 * rows + row] * in_columns[(line) % 4 * columns + column])
#define PIXEL(band) (band)[line * columns + column]

    // Until the last step, `even` holds the bands of the image, and then those of its detail.
    for (Size row = 0; row < rows; row++) {
        float *band = even + row * size, *means = brightness + row * columns;
        for (int y = 0; y < 4; y++)
            to_lines(grey + row * size + 4 * y * columns, columns, band + 4 * y * columns, columns);
        EACH_LINE EACH_COLUMN PIXEL(band) *= INSIDE(line);
        cell_means(band, columns, means);
        memcpy(light + (row + REACH) * across + REACH, means, columns * sizeof(float));
        EACH_LINE EACH_COLUMN PIXEL(work) = fabsf(PIXEL(band) - means[column]) * INSIDE(line);
        cell_means(work, columns, roughness + row * columns);
    }

    for (Size row = 0; row < rows; row++) {
        float *band = even + row * size;
        spread(light + row * across, columns, taps, row_weights + row, rows, column_weights, down,
               work);
        EACH_LINE EACH_COLUMN PIXEL(band) = (PIXEL(work) - PIXEL(band)) * INSIDE(line);
        for (Size at = 0; at < size; at++) work[at] = band[at] * band[at];
        cell_means(work, columns, energy + (row + REACH) * across + REACH);
    }

    double sum = 0, squares = 0;
    for (Size row = 0; row < rows; row++) {
        float *levels = level + row * columns;
        spread(energy + row * across, columns, taps, row_weights + row, rows, column_weights, down,
               work);
        for (Size at = 0; at < size; at++) deviations[row * size + at] = sqrtf(work[at]);
        cell_means(work, columns, levels);
#pragma omp simd reduction(+ : sum, squares)
        EACH_COLUMN {
            levels[column] = sqrtf(levels[column]) * INSIDE(0);
            sum += levels[column], squares += levels[column] * levels[column];
        }
    }
    *typical = squares / (sum + 1e-3) + 0.002;

    float least = 0.04f * *typical + 0.002f;
    for (Size row = 0; row < rows; row++, even += size, half += size / 4) {
        for (Size at = 0; at < size; at++) {
            // A pixel is part of its own deviation, which keeps this power within about 22.
            float growth = exponential(1.6f * even[at] / (deviations[row * size + at] + least));
            work[at] = (growth - 1) / (growth + 1);
        }
#pragma omp simd
        EACH_COLUMN {
            EACH_LINE even[16 * column + line] = PIXEL(work);
            for (int i = 0; i < 4; i++) {
                const float *at = work + (i / 2 * 8 + i % 2 * 2) * columns + column;
                float four = at[0] + at[columns] + at[4 * columns] + at[5 * columns];
                half[4 * column + i] = four / 4;
            }
        }
    }
    free(work);
    return 0;
}

INLINE float mean_product(const float *a, const float *b) {
    return (a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]) / 4;
}

// This repeats `survey.doubled_gradient`, from the 4 slopes in x and the 4 in y of each cell.
int double_slopes(const float (*slopes)[2][4], const float *inside, Size cells,
                  float *restrict planes) {
#pragma omp simd
    for (Size cell = 0; cell < cells; cell++) {
        const float *x = slopes[cell][0], *y = slopes[cell][1], share = inside[cell];
        float xx = mean_product(x, x), xy = mean_product(x, y), yy = mean_product(y, y);
        planes[cell] = (xx - yy) * share;
        planes[cells + cell] = 2 * xy * share;
        planes[2 * cells + cell] = (xx + yy) * share;
    }
    return 0;
}

// This repeats `survey.stem_inputs`, for clues that are planes.
int join_clues(const float (*even)[16], const float *clues, Size cells,
               float (*restrict inputs)[24]) {
    for (Size cell = 0; cell < cells; cell++) {
        for (int i = 0; i < 16; i++) inputs[cell][i] = 1.5f * even[cell][i];
        for (int i = 0; i < 8; i++) inputs[cell][16 + i] = clues[i * cells + cell];
    }
    return 0;
}

// This repeats `spirals.power_and_bending`, from the ridges and their curvature.
int weigh_curvature(const float (*ridges)[4], const float (*curvature)[2][4], const float *weight,
                    Size cells, float *planes) {
#pragma omp simd
    for (Size at = 0; at < cells; at++)
        for (int i = 0; i < 2; i++)
            planes[i * cells + at] = mean_product(ridges[at], curvature[at][i]) * weight[at];
    return 0;
}

// This repeats `restoration.corrected`.
int correct_guess(const float (*guess)[4], const float (*head)[5], const float *inside, Size cells,
                  float (*restrict ridges)[4]) {
    for (Size cell = 0; cell < cells; cell++)
        for (int i = 0; i < 4; i++)
            ridges[cell][i] = (head[cell][i] + guess[cell][i] * (1 + head[cell][4])) * inside[cell];
    return 0;
}

// Gives the spans of the cells that lie within 0, 1 and up to `reaches` - 1 cells of a mask, on a
// grid that is `factor` times as coarse as the mask. The mask's cells beyond the used are padding.
int widen_spans(const float *mask, Size rows, Size columns, Size used_rows, Size used_columns,
                Size factor, Size reaches, Size (*spans)[2]) {
    Size count = rows / factor, (*own)[2] = malloc((count + 1) * sizeof *own);
    if (!own) return NO_MEMORY;
    for (Size row = 0; row < count; row++) own[row][0] = columns + reaches, own[row][1] = -reaches;
    for (Size row = 0; row < count * factor; row++, mask += columns) {
        Size start = 0, end = columns, *span = own[row / factor];
        while (start < end && !mask[start]) start++;
        while (start < end && !mask[end - 1]) end--;
        if (start == end) continue;
        span[0] = smaller(span[0], start / factor);
        span[1] = larger(span[1], (end - 1) / factor + 1);
    }
    for (Size row = 0; row < count; row++)
        for (Size reach = 0, start = own[row][0], end = own[row][1]; reach < reaches; reach++) {
            Size *above = own[larger(row - reach, 0)];
            Size *below = own[smaller(row + reach, count - 1)];
            start = smaller(start, smaller(above[0], below[0]));
            end = larger(end, larger(above[1], below[1]));
            Size *span = spans[reach * count + row];
            span[0] = larger(start - reach, 0);
            span[1] = smaller(end + reach, (used_columns + factor - 1) / factor);
            if (span[0] >= span[1] || row * factor >= used_rows) span[0] = span[1] = 0;
        }
    free(own);
    return 0;
}

// This repeats `window.resampled` for some planes, along their rows. It also transposes each
// plane, so that a second call does the other axis.
int resample_rows(const float *planes, Size count, Size rows, Size columns, float stride,
                  float first_px, float step_px, Size samples, float *restrict result) {
    float *restrict sums = new_floats(columns), width_px = at_least(step_px, stride);
    if (!sums) return NO_MEMORY;
    for (; count--; planes += rows * columns, result += columns * samples)
        for (Size sample = 0; sample < samples; sample++) {
            float at_px = first_px + step_px * (sample + 0.5f);
            Size first = at_most(at_least((at_px - 2 * width_px) / stride, 0), rows);
            memset(sums, 0, columns * sizeof(float));
            for (Size row = first; row < rows && stride * row < at_px + 2 * width_px; row++) {
                float gap = at_most(fabsf(at_px - stride * (row + 0.5f)) / width_px, 2);
                float near = 1 + gap * gap * (1.5f * gap - 2.5f);
                float far = (1 - gap) * (2 - gap) * (2 - gap) / 2;
                float weight = (gap < 1 ? near : far) * (stride / width_px);
                EACH_COLUMN sums[column] += weight * planes[row * columns + column];
            }
            EACH_COLUMN result[column * samples + sample] = sums[column];
        }
    free(sums);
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

typedef struct { float cos, sin, x_px, y_px; } Spiral;

// This repeats `spirals.winding_squares`, and lists only the squares that hold a spiral, each with
// its cell.
int list_spirals(const float *ridges, const float *slopes, const float *flow, const float *inside,
                 Size rows, Size columns, Size *cells, Spiral *found, Size *count) {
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
#pragma omp simd
        EACH_COLUMN {
            Size cell = row / 2 * columns + column;
            float cos = flow[cell], sin = flow[rows * columns + cell];
            float length = sqrtf(cos * cos + sin * sin) + 1e-6f;
            float x = cos > 0 ? length + cos : sin, y = cos > 0 ? sin : length - cos;
            float scale = inside[cell] / sqrtf(x * x + y * y);
            x *= scale, y *= scale;
            for (int i = 0; i < 2; i++) {
                Size at = 2 * column + i, sample = row % 2 * 2 + i;
                const float *slope = slopes + 8 * cell + sample;
                below.x[at] = x, below.y[at] = y, below.real[at] = ridges[4 * cell + sample];
                below.imaginary[at] = -(x * slope[0] + y * slope[4]);
            }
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
            float real[4], imaginary[4], near[4], sum = 0;
            corners_of(top, below, at, real, imaginary);
            for (int i = 0; i < 4; i++)
                sum += near[i] = 1 / sqrtf(real[i] * real[i] + imaginary[i] * imaginary[i] + 1e-6f);
            found[*count] = (Spiral){windings[at] * top.y[at], -windings[at] * top.x[at],
                                     2 * (near[1] + near[2]) / sum + (2 * at + 0.5f),
                                     2 * (near[2] + near[3]) / sum + (2 * row - 1.5f)};
            cells[(*count)++] = (row - 1) / 2 * columns + at / 2;
        }
    }
    free(room);
    return 0;
}

// This repeats `spirals.rating_clues`.
int list_clues(const Size *cells, const Spiral *spirals, Size count, const float (*ridges)[4],
               const float *flow, const float *cover, const float *clarity, const float *edge,
               Size size, float (*restrict clues)[8]) {
    for (Size cell = 0; cell < size; cell++) {
        float *own = clues[cell], cos = flow[cell], sin = flow[size + cell];
        own[0] = own[1] = own[2] = 0;
        own[3] = 3 * mean_product(ridges[cell], ridges[cell]) - 1;
        own[4] = 2 * (1 - cos * cos - sin * sin);
        own[5] = 2 * cover[cell] - 1, own[6] = 3 * clarity[cell] - 2, own[7] = edge[cell];
    }
    for (Size i = 0; i < count; i++) {
        float *own = clues[cells[i]], cos = spirals[i].cos, sin = spirals[i].sin;
        own[0] += 4 * cos, own[1] += 4 * sin, own[2] += 4 * (cos * cos + sin * sin);
    }
    return 0;
}

// This repeats `spirals.best_minutiae` for spirals that come best first. `minutiae` holds zeros.
int merge_spirals(const Spiral *spirals, const float *confidence, Size count, const float *ridges,
                  Size rows, Size columns, float same_place_px, float ahead_px,
                  float least_confidence, float (*minutiae)[5]) {
    enum { ENDING = 1, BIFURCATION = 2 };
    for (Size i = 0; i < count && confidence[i] >= least_confidence; i++) {
        Spiral own = spirals[i];
        float votes = 0, better = 0, group = 0, x = 0, y = 0;
        for (Size j = 0; j < count; j++) {
            float across = spirals[j].x_px - own.x_px, down = spirals[j].y_px - own.y_px;
            if (across * across + down * down >= same_place_px * same_place_px) continue;
            float vote = sign_of(own.cos * spirals[j].cos + own.sin * spirals[j].sin);
            votes += vote, better += j < i && vote > 0;
            group++, x += spirals[j].x_px, y += spirals[j].y_px;
        }
        if (votes <= 0 || better) continue;
        x = (x / (group + 1e-6f) + ahead_px * own.cos + 0.5f) / 2;
        y = (y / (group + 1e-6f) + ahead_px * own.sin + 0.5f) / 2;
        Size column = at_most(at_least(x, 0), 2 * columns - 1);
        Size row = at_most(at_least(y, 0), 2 * rows - 1);
        float level = ridges[4 * (row / 2 * columns + column / 2) + row % 2 * 2 + column % 2];
        float found[5] = {own.x_px, own.y_px, (float)M_PI + atan2f(-own.sin, -own.cos),
                          level > 0 ? ENDING : BIFURCATION, confidence[i]};
        memcpy(*minutiae++, found, sizeof found);
    }
    return 0;
}
