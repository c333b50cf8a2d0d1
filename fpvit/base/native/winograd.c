// The 3 x 3 convolutions of front end 2, which are most of its work.
//
// Winograd's method gives a tile of 4 x 4 results with 36 products in place of 144. It evaluates
// polynomials at 0, +-NEAR, +-FAR and infinity, which round less than whole numbers would.
// convolving.py transforms the kernel with the same points.

#include "layer.h"

#define NEAR 0.70710678f
#define FAR 1.41421356f
#define TILES 12 // This many tiles are transformed before they are multiplied.

typedef struct { Size row, column; } Corner;

INLINE void to_points(const Vector d[6], float *to, Size step) {
    Vector near_even = d[4] - 2 * d[2], near_odd = d[3] - 2 * d[1];
    Vector far_even = d[4] - 0.5f * d[2], far_odd = d[3] - 0.5f * d[1];
    AT(to) = d[0] - 2.5f * d[2] + d[4];
    AT(to + step) = near_even + NEAR * near_odd;
    AT(to + 2 * step) = near_even - NEAR * near_odd;
    AT(to + 3 * step) = far_even + FAR * far_odd;
    AT(to + 4 * step) = far_even - FAR * far_odd;
    AT(to + 5 * step) = d[1] - 2.5f * d[3] + d[5];
}

INLINE void from_points(const float *from, Size step, Vector to[4]) {
    Vector m[6];
    for (int i = 0; i < 6; i++) m[i] = AT(from + i * step);
    Vector near_sum = m[1] + m[2], near_gap = NEAR * (m[1] - m[2]);
    Vector far_sum = m[3] + m[4], far_gap = FAR * (m[3] - m[4]);
    to[0] = m[0] + near_sum + far_sum;
    to[1] = near_gap + far_gap;
    to[2] = 0.5f * near_sum + 2 * far_sum;
    to[3] = 0.5f * near_gap + 2 * far_gap + m[5];
}

// Transforms a tile's 6 x 6 cells to 36 points, `step` apart. `spare` has room for those cells.
INLINE void transform_tile(const Layer *layer, Size channels, Corner tile, float *spare, float *to,
                           Size step) {
    const float *cells = spare, least = layer->least;
    Size line = 6 * channels, top = tile.row - 1, left = tile.column - 1;
    int is_inside =
        top >= 0 && left >= 0 && top + 6 <= layer->used_rows && left + 6 <= layer->used_columns;
    // A last vector that is half used reads past its cell, so it must read a copy. The next tile
    // overwrites what it stores there.
    if (is_inside && channels % LANES == 0) {
        line = layer->columns * channels;
        cells = layer->values + top * line + left * channels;
    } else {
        for (int i = 0; i < 6; i++) read_cells(layer, top + i, left, 6, spare + i * line);
    }
    for (Size channel = 0; channel < channels; channel += LANES) {
        Vector half[6][6], column[6];
        for (int j = 0; j < 6; j++) {
            for (int i = 0; i < 6; i++)
                column[i] = highest(AT(cells + i * line + j * channels + channel), all(least));
            to_points(column, (float *)&half[0][j], 6 * LANES);
        }
        for (int i = 0; i < 6; i++) to_points(half[i], to + 6 * i * step + channel, step);
    }
}

// Stores the `rows` x `columns` results of a tile that lie on the grid.
INLINE void finish_tile(const Layer *layer, Size outputs, Corner tile, const float *points,
                        Size step, Size rows, Size columns) {
    Size line = layer->columns * outputs, place = tile.row * line + tile.column * outputs;
    const float *onto = layer->onto;
    float *result = layer->result;
    for (Size channel = 0; channel < outputs; channel += LANES) {
        Vector half[6][4], whole[4], bias = AT(layer->bias + channel);
        for (int j = 0; j < 6; j++) from_points(points + j * step + channel, 6 * step, half[j]);
        for (int i = 0; i < rows; i++) {
            from_points((float *)&half[0][i], 4 * LANES, whole);
            for (int j = 0; j < columns; j++) {
                Size at = place + i * line + j * outputs + channel;
                AT(result + at) = onto ? whole[j] + bias + AT(onto + at) : whole[j] + bias;
            }
        }
    }
}

// The extra cache line keeps the 36 points from sharing a few sets of the cache.
INLINE Size step_for(Size channels, Size outputs) { return TILES * larger(channels, outputs) + 16; }

// Each point's products take the place of the point before it, which is still in the cache.
INLINE void convolve_some(const Layer *layer, const Size channels, const Size outputs,
                          const Corner *tiles, Size count, float *products) {
    const Size step = step_for(channels, outputs);
    float *points = products + step, *spare = points + 36 * step;
    for (Size i = 0; i < count; i++)
        transform_tile(layer, channels, tiles[i], spare, points + i * channels, step);
    for (int point = 0; point < 36; point++) {
        multiply(points + point * step, count, (Runs){1, channels, 0, channels},
                 layer->kernel + point * channels * outputs, outputs, products + point * step);
    }
    for (Size i = 0; i < count; i++) {
        Size rows = layer->rows - tiles[i].row, columns = layer->columns - tiles[i].column;
        const float *own = products + i * outputs;
        rows = smaller(4, rows), columns = smaller(4, columns);
        if (rows * columns == 16) finish_tile(layer, outputs, tiles[i], own, step, 4, 4);
        else finish_tile(layer, outputs, tiles[i], own, step, rows, columns);
    }
}

// The usual widths get code of their own, in which most addresses are constants.
static void convolve_tiles(const Layer *layer, const Corner *tiles, Size count, float *room) {
    Size width = layer->channels == layer->outputs ? layer->channels : 0;
    if (width == 32) convolve_some(layer, 32, 32, tiles, count, room);
    else if (width == 48) convolve_some(layer, 48, 48, tiles, count, room);
    else if (width == 64) convolve_some(layer, 64, 64, tiles, count, room);
    else convolve_some(layer, layer->channels, layer->outputs, tiles, count, room);
}

// Applies a kernel that has been transformed to 36 points. Its inputs come in eights, and its
// outputs in whole panels.
int convolve_by_tiles(LAYER_ARGUMENTS) {
    Layer layer = LAYER_GIVEN;
    Size size = 37 * step_for(channels, outputs);
    float *room = new_floats(size + 36 * channels + LANES);
    if (!room) return NO_MEMORY;
    memset(room, 0, size * sizeof(float));
    Corner tiles[TILES];
    Size count = 0;
    for (Size top = 0; top < rows; top += 4) {
        Size start = columns, end = 0, bottom = smaller(rows, top + 4);
        for (Size row = top; row < bottom; row++)
            if (spans[row][0] < spans[row][1]) {
                start = smaller(start, spans[row][0]);
                end = larger(end, spans[row][1]);
            }
        start = smaller(start, end);
        for (Size row = top; row < bottom; row++)
            clear_around(result + row * columns * outputs, columns, outputs, start, end);
        for (Size column = start; column < end; column += 4) {
            tiles[count++] = (Corner){top, column};
            if (count == TILES) convolve_tiles(&layer, tiles, count, room), count = 0;
        }
    }
    convolve_tiles(&layer, tiles, count, room);
    free(room);
    return 0;
}
