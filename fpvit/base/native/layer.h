// What the kernels of front end 2's convolutions share. They repeat `step` in
// front_ends/v2/operations.py for one image, whose grids are rows x columns x channels.

#include "common.h"

#define CELLS 6 // A product works on this many cells at a time.
#define PANEL 16 // A kernel's outputs are padded to panels of this many, stored one after another.
#define VECTORS (LANES == 16 ? 4 : 2) // The registers hold the sums of this many for each cell.

typedef struct {
    const float *values;
    Size rows, columns, channels;
    Size used_rows, used_columns; // The input's cells beyond these count as zeros.
    float least;                  // This is 0 for a rectifier, and otherwise minus infinity.
    const float *kernel, *bias;
    Size outputs;
    const float *onto; // This has the shape of `result`, or is NULL.
    float *result;
    // Each row of results is needed only from its first span to its second. The rest may become 0.
    const Size (*spans)[2];
} Layer;

// Every kernel takes the fields of a layer as its first arguments.
#define LAYER_ARGUMENTS                                                                            \
    const float *values, Size rows, Size columns, Size channels, Size used_rows,                   \
        Size used_columns, float least, const float *kernel, const float *bias, Size outputs,      \
        const float *onto, float *result, const Size (*spans)[2]
#define LAYER_GIVEN                                                                                \
    {values, rows, columns, channels, used_rows, used_columns, least, kernel, bias, outputs,       \
     onto, result, spans}

// The values that one cell of a result depends on lie in `count` runs, `step` apart.
typedef struct { Size count, length, step, next_cell; } Runs;

INLINE void multiply_cells(const float *cells, Runs runs, const float *kernel, Size outputs,
                           float *result, const int vectors) {
    Vector sums[CELLS][4] = {0};
    Size next = LANES == PANEL ? runs.count * runs.length * PANEL : LANES;
    for (Size run = 0; run < runs.count; run++) {
        const float *value = cells + run * runs.step, *end = value + runs.length;
#pragma GCC unroll 1 // If it unrolls this loop, GCC runs out of registers.
        for (; value < end; value++, kernel += PANEL)
            for (int cell = 0; cell < CELLS; cell++)
                for (int v = 0; v < vectors; v++)
                    sums[cell][v] += value[cell * runs.next_cell] * AT(kernel + v * next);
    }
    for (int cell = 0; cell < CELLS; cell++)
        for (int v = 0; v < vectors; v++) AT(result + cell * outputs + v * LANES) = sums[cell][v];
}

// Multiplies cells by a kernel. Both arrays need room for `count` rounded up to CELLS, and
// `outputs` is a multiple of LANES.
INLINE void multiply(const float *cells, Size count, Runs runs, const float *kernel, Size outputs,
                     float *result) {
    for (Size output = 0; output < outputs; output += VECTORS * LANES) {
        Size within = output % PANEL, vectors = smaller(VECTORS, (outputs - output) / LANES);
        const float *panel = kernel + (output - within) * runs.count * runs.length + within;
        for (Size first = 0; first < count; first += CELLS) {
            const float *from = cells + first * runs.next_cell;
            float *to = result + first * outputs + output;
            if (vectors == 4) multiply_cells(from, runs, panel, outputs, to, 4);
            else if (vectors == 3) multiply_cells(from, runs, panel, outputs, to, 3);
            else if (vectors == 2) multiply_cells(from, runs, panel, outputs, to, 2);
            else multiply_cells(from, runs, panel, outputs, to, 1);
        }
    }
}

// Copies `count` cells of a row, rectified. Those that lie outside the used area become zeros.
INLINE void read_cells(const Layer *in, Size row, Size column, Size count, float *restrict to) {
    Size before = column < 0 ? -column : 0, channels = in->channels;
    Size used = smaller(count, in->used_columns - column) - before;
    if (row < 0 || row >= in->used_rows || used < 0) used = 0;
    Size start = before * channels, end = start + used * channels;
    Size offset = (row * in->columns + column) * channels;
    const float *restrict values = in->values, least = in->least;
    for (Size i = 0; i < start; i++) to[i] = 0;
    for (Size i = start; i < end; i++) to[i] = at_least(values[offset + i], least);
    for (Size i = end; i < count * channels; i++) to[i] = 0;
}

// Sets a row of `columns` cells to zero, except for those from `start` to `end`.
INLINE void clear_around(float *row, Size columns, Size channels, Size start, Size end) {
    memset(row, 0, start * channels * sizeof(float));
    memset(row + end * channels, 0, (columns - end) * channels * sizeof(float));
}
