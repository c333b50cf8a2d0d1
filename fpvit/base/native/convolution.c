// The convolutions of front end 2 that are computed by their definition.

#include "layer.h"

#define PIECE 12 // Channels are mixed for this many cells at a time, which then stay in the cache.

// Stores channels `first` to `first + count` of some cells that lie `stride` apart in `sums`, at
// `place` in the result.
INLINE void write_cells(const Layer *layer, Size cells, Size place, const float *sums, Size stride,
                        Size first, Size count) {
    const float *bias = layer->bias + first, *onto = layer->onto;
    float *result = layer->result;
    for (Size cell = 0; cell < cells; cell++, sums += stride) {
        Size at = place + cell * count, i = 0;
        for (; i + LANES <= count; i += LANES) {
            Vector sum = AT(sums + first + i) + AT(bias + i);
            AT(result + at + i) = onto ? sum + AT(onto + at + i) : sum;
        }
#if LANES == 16
        if (i == count) continue;
        __mmask16 rest = (1 << (count - i)) - 1;
        Vector sum = _mm512_maskz_loadu_ps(rest, sums + first + i);
        sum += _mm512_maskz_loadu_ps(rest, bias + i);
        if (onto) sum += _mm512_maskz_loadu_ps(rest, onto + at + i);
        _mm512_mask_storeu_ps(result + at + i, rest, sum);
#else
        for (int rest = 0; rest < LANES - 1 && i < count; rest++, i++)
            result[at + i] = sums[first + i] + bias[i] + (onto ? onto[at + i] : 0);
#endif
    }
}

// Applies a kernel of one cell. It can fold the input first, or unfold the result.
int mix_channels(LAYER_ARGUMENTS, Size folds, Size unfolds) {
    Layer layer = LAYER_GIVEN;
    Size side = folds ? 2 : 1, across = columns / side, padded = round_up(outputs, LANES);
    Size line = PIECE * side * channels, part = unfolds ? outputs / 2 : outputs;
    float *cells = new_floats(side * line + PIECE * padded);
    if (!cells) return NO_MEMORY;
    float *sums = cells + side * line;
    Runs runs = {side, side * channels, line, side * channels};
    for (Size row = 0; row < rows / side; row++) {
        Size start = spans[row][0], end = spans[row][1];
        for (Size first = 0; first < outputs; first += part)
            clear_around(result + (row * outputs + first) * across, across, part, start, end);
        for (; start < end; start += PIECE) {
            Size count = smaller(PIECE, end - start);
            for (Size i = 0; i < side; i++)
                read_cells(&layer, side * row + i, side * start, side * round_up(count, CELLS),
                           cells + i * line);
            multiply(cells, count, runs, kernel, padded, sums);
            for (Size first = 0; first < outputs; first += part)
                write_cells(&layer, count, (row * outputs + first) * across + start * part, sums,
                            padded, first, part);
        }
    }
    free(cells);
    return 0;
}

// Applies a kernel of any odd side.
int convolve_directly(LAYER_ARGUMENTS, Size side) {
    Layer layer = LAYER_GIVEN;
    Size reach = side / 2, room = columns + CELLS, padded = round_up(outputs, LANES);
    Size line = (room + 2 * reach) * channels, lines = rows + 2 * reach;
    float *cells = new_floats(round_up(lines * line, 16) + room * padded);
    if (!cells) return NO_MEMORY;
    float *sums = cells + round_up(lines * line, 16);
    for (Size i = 0; i < lines; i++)
        read_cells(&layer, i - reach, -reach, room + 2 * reach, cells + i * line);
    Runs runs = {side, side * channels, line, channels};
    for (Size row = 0; row < rows; row++) {
        Size start = spans[row][0], count = spans[row][1] - start;
        multiply(cells + row * line + start * channels, count, runs, kernel, padded, sums);
        clear_around(result + row * columns * outputs, columns, outputs, start, start + count);
        write_cells(&layer, count, (row * columns + start) * outputs, sums, padded, 0, outputs);
    }
    free(cells);
    return 0;
}

// Sums `side` lines that lie `step` apart. Each has room for `count` rounded up to 4 vectors.
INLINE void weigh_lines(const float *lines, Size step, Size count, const float *taps, Size side,
                        float *result) {
    for (Size at = 0; at < count; at += 4 * LANES) {
        Vector sum[4] = {0};
        for (Size i = 0; i < side; i++)
            for (int v = 0; v < 4; v++) sum[v] += taps[i] * AT(lines + i * step + at + v * LANES);
        for (int v = 0; v < 4; v++) AT(result + at + v * LANES) = sum[v];
    }
}

// Applies the same `side` taps across and then down a grid of one channel.
int blur_plane(const float *values, Size rows, Size columns, const float *taps, Size side,
               float *result) {
    Layer in = {values, rows, columns, 1, rows, columns, .least = -INFINITY};
    Size reach = side / 2, room = round_up(columns, 4 * LANES), lines = rows + 2 * reach;
    float *across = new_floats((lines + 1) * room + 2 * reach);
    if (!across) return NO_MEMORY;
    float *line = across + lines * room;
    for (Size i = 0; i < lines; i++) {
        read_cells(&in, i - reach, -reach, room + 2 * reach, line);
        weigh_lines(line, 1, columns, taps, side, across + i * room);
    }
    for (Size row = 0; row < rows; row++) {
        weigh_lines(across + row * room, room, columns, taps, side, line);
        memcpy(result + row * columns, line, columns * sizeof(float));
    }
    free(across);
    return 0;
}
