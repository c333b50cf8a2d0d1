// The convolutions of front end 2 that are computed by their definition.

#include "layer.h"

// Stores channels `first` to `first + count` of a row's needed cells, at `place` in the result.
// Those cells lie `stride` apart in `sums`.
static void write_row(const Layer *layer, Size row, Size columns, Size place, const float *sums,
                      Size stride, Size first, Size count) {
    Size start = layer->spans[row][0], end = layer->spans[row][1];
    const float *bias = layer->bias + first, *onto = layer->onto;
    float *result = layer->result;
    clear_around(result + place, columns, count, start, end);
    for (Size cell = start; cell < end; cell++, sums += stride) {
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
    Size line = round_up(across, CELLS) * side * channels, part = unfolds ? outputs / 2 : outputs;
    float *cells = new_floats(side * line + round_up(across, CELLS) * padded);
    if (!cells) return NO_MEMORY;
    float *sums = cells + side * line;
    Runs runs = {side, side * channels, line, side * channels};
    for (Size row = 0; row < rows / side; row++) {
        Size start = spans[row][0], count = round_up(spans[row][1] - start, CELLS);
        for (Size i = 0; i < side; i++)
            read_cells(&layer, side * row + i, side * start, side * count, cells + i * line);
        multiply(cells, count, runs, kernel, padded, sums);
        for (Size first = 0; first < outputs; first += part)
            write_row(&layer, row, across, (row * outputs + first) * across, sums, padded, first,
                      part);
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
        write_row(&layer, row, columns, row * columns * outputs, sums, padded, 0, outputs);
    }
    free(cells);
    return 0;
}

// Applies a kernel of side x side values to a grid of one channel.
int convolve_plane(const float *values, Size rows, Size columns, const float *kernel, Size side,
                   float *result) {
    Layer in = {values, rows, columns, 1, rows, columns, .least = -INFINITY};
    Size reach = side / 2, room = round_up(columns, 4 * LANES), line = room + 2 * reach;
    float *cells = new_floats((rows + 2 * reach) * line + room);
    if (!cells) return NO_MEMORY;
    float *sums = cells + (rows + 2 * reach) * line;
    for (Size i = 0; i < rows + 2 * reach; i++)
        read_cells(&in, i - reach, -reach, line, cells + i * line);
    for (Size row = 0; row < rows; row++) {
        for (Size column = 0; column < columns; column += 4 * LANES) {
            Vector sum[4] = {0};
            for (Size i = 0; i < side; i++)
                for (Size j = 0; j < side; j++)
                    for (int v = 0; v < 4; v++)
                        sum[v] += kernel[i * side + j] *
                                  AT(cells + (row + i) * line + column + j + v * LANES);
            for (int v = 0; v < 4; v++) AT(sums + column + v * LANES) = sum[v];
        }
        memcpy(result + row * columns, sums, columns * sizeof(float));
    }
    free(cells);
    return 0;
}
