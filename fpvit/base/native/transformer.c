// The parts of the minutiae transformer that are no linear layers, for one print. They repeat
// networks/minutiae_transformer.py and networks/minutiae_transformer.py, which explain them.

#include "field.h"

#define MOST_TOKENS 128
#define PATCH 37 // The ridge field is sampled at this many points, and at a ring of 12 more.
#define POINTS (PATCH + 12)
#define NEIGHBOUR_POINTS 81
#define TOKEN_VALUES (5 * POINTS + 3 * NEIGHBOUR_POINTS + 3)
#define HALF_HEAD 8 // A head has this many x values, and then as many y values.
#define BANDS 64

typedef struct { float x, y, cos, sin; } Pose;

// Lists the points of a square grid that lie in a disc.
static void fill_disc(int step_px, int radius_px, float *ahead, float *aside) {
    int reach = radius_px / step_px * step_px;
    for (int row = -reach; row <= reach; row += step_px)
        for (int column = -reach; column <= reach; column += step_px)
            if (row * row + column * column <= radius_px * radius_px)
                *ahead++ = row, *aside++ = column;
}

// Makes the values, the pose and the weight of each minutia's token.
int make_tokens(const float *mask, const float *ridge_field, Size side, const float (*minutiae)[4],
                Size count, float cell_px, float scale, float middle_px,
                float (*restrict tokens)[TOKEN_VALUES], Pose *poses, float *weights) {
    float ahead[POINTS], aside[POINTS], grid[2][NEIGHBOUR_POINTS];
    fill_disc(20, 70, ahead, aside);
    fill_disc(11, 56, grid[0], grid[1]);
    for (int i = 0; i < POINTS - PATCH; i++)
        ahead[PATCH + i] = 110 * cos(M_PI * i / 6), aside[PATCH + i] = 110 * sin(M_PI * i / 6);
    Field field = {.mask = mask, .values = ridge_field};
    begin_field(&field, side, cell_px);
    for (Size i = 0; i < count; i++)
        poses[i] = (Pose){(minutiae[i][0] - middle_px) / (100 * scale),
                          (minutiae[i][1] - middle_px) / (100 * scale), cosf(minutiae[i][2]),
                          sinf(minutiae[i][2])};

    for (Size i = 0; i < count; i++) {
        Pose own = poses[i];
        float *token = tokens[i], *near = token + 5 * POINTS, *last = near + 3 * NEIGHBOUR_POINTS;
        for (int point = 0; point < POINTS; point++) {
            Sample at = sample_field(&field, minutiae[i], own.cos, own.sin, scale * ahead[point],
                                     scale * aside[point]);
            float values[5] = {0.5f * (at.cover - 0.8f), at.clarity - 0.5f * at.cover,
                               5 * at.frequency, 1.5f * (at.along - 0.6f * at.cover),
                               1.5f * at.aside};
            for (int kind = 0; kind < 5; kind++) token[kind * POINTS + point] = values[kind];
            if (point == PATCH / 2) weights[i] = at.cover;
        }
        memset(near, 0, 3 * NEIGHBOUR_POINTS * sizeof(float));
        for (Size j = 0; j < count; j++) {
            float dx = (minutiae[j][0] - minutiae[i][0]) / scale;
            float dy = (minutiae[j][1] - minutiae[i][1]) / scale;
            if (j == i || dx * dx + dy * dy > (56 + 15) * (56 + 15)) continue;
            float x = own.cos * dx + own.sin * dy, y = own.cos * dy - own.sin * dx;
            float weight = 2.5f * at_least(minutiae[j][3], 0.25f);
            float waves[3] = {1, poses[j].cos * own.cos + poses[j].sin * own.sin,
                              poses[j].sin * own.cos - poses[j].cos * own.sin};
            for (int point = 0; point < NEIGHBOUR_POINTS; point++) {
                float gap_x = x - grid[0][point], gap_y = y - grid[1][point];
                float bump = at_least(1 - (gap_x * gap_x + gap_y * gap_y) * (1 / 225.0f), 0);
                bump *= weight * bump * bump;
                for (int wave = 0; wave < 3; wave++)
                    near[wave * NEIGHBOUR_POINTS + point] += waves[wave] * bump;
            }
        }
        last[0] = 10 * (at_least(minutiae[i][3], 0.25f) - 0.7f);
        last[1] = 2 * (own.x * own.cos + own.y * own.sin);
        last[2] = 2 * (own.y * own.cos - own.x * own.sin);
    }
    return 0;
}

// This is Flax's LayerNorm.
int normalise_rows(const float *rows, Size count, Size width, const float *scale, const float *bias,
                   float *restrict result) {
    for (; count--; rows += width, result += width) {
        float sum = 0, squares = 0;
#pragma omp simd reduction(+ : sum, squares)
        for (Size i = 0; i < width; i++) sum += rows[i], squares += rows[i] * rows[i];
        float mean = sum / width;
        float gain = 1 / sqrtf(at_least(squares / width - mean * mean, 0) + 1e-6f);
        for (Size i = 0; i < width; i++) result[i] = (rows[i] - mean) * gain * scale[i] + bias[i];
    }
    return 0;
}

// Turns the pairs of a head's values by 0, 1, 0 and 2 times an angle. They go `step` apart.
INLINE void turn_head(const float *head, float cos, float sin, float *to, Size step) {
    float cosines[4] = {1, cos, 1, cos * cos - sin * sin}, sines[4] = {0, sin, 0, 2 * sin * cos};
    for (int i = 0; i < HALF_HEAD; i++) {
        float x = head[i], y = head[HALF_HEAD + i];
        to[i * step] = x * cosines[i % 4] - y * sines[i % 4];
        to[(HALF_HEAD + i) * step] = x * sines[i % 4] + y * cosines[i % 4];
    }
}

// This is `RelativeAttention` between its linear layers. Each token has all its queries, then its
// keys and then its values. `sharpness` is the penalty of each head for a squared distance of 1.
int attend(const float *qkv, const Pose *poses, Size count, Size heads, const float *sharpness,
           float *result) {
    enum { HEAD = 2 * HALF_HEAD };
    float keys[HEAD][MOST_TOKENS], values[MOST_TOKENS][HEAD], x[MOST_TOKENS], y[MOST_TOKENS];
    for (Size head = 0; head < heads; head++) {
        for (Size j = 0; j < count; j++) {
            const float *key = qkv + ((3 * j + 1) * heads + head) * HEAD;
            turn_head(key, poses[j].cos, poses[j].sin, keys[0] + j, MOST_TOKENS);
            turn_head(key + heads * HEAD, poses[j].cos, poses[j].sin, values[j], 1);
            x[j] = poses[j].x, y[j] = poses[j].y;
        }
        for (Size i = 0; i < count; i++) {
            Pose own = poses[i];
            float query[HEAD], weights[MOST_TOKENS], found[HEAD] = {0};
            float top = -INFINITY, sum = 0, dx = 0, dy = 0;
            turn_head(qkv + (3 * i * heads + head) * HEAD, own.cos, own.sin, query, 1);
            for (Size j = 0; j < count; j++) {
                float apart = (x[j] - own.x) * (x[j] - own.x) + (y[j] - own.y) * (y[j] - own.y);
                float product = 0;
                for (int k = 0; k < HEAD; k++) product += query[k] * keys[k][j];
                weights[j] = product / 4 - at_most(apart * sharpness[head], 20);
            }
            for (Size j = 0; j < count; j++) top = at_least(weights[j], top);
            for (Size j = 0; j < count; j++) weights[j] = at_least(weights[j] - top, -60);
            for (Size j = 0; j < count; j++) weights[j] = exponential(weights[j]);
            for (Size j = 0; j < count; j++) {
                float weight = weights[j];
                sum += weight, dx += weight * (x[j] - own.x), dy += weight * (y[j] - own.y);
                for (int k = 0; k < HEAD; k += LANES) AT(found + k) += weight * AT(values[j] + k);
            }
            float *to = result + (i * heads + head) * (HEAD + 2);
            turn_head(found, own.cos, -own.sin, to, 1);
            to[HEAD] = 2 * (dx * own.cos + dy * own.sin);
            to[HEAD + 1] = 2 * (dy * own.cos - dx * own.sin);
            for (int k = 0; k < HEAD + 2; k++) to[k] /= sum;
        }
    }
    return 0;
}

// Sums the tokens of each band with their `waves`, of tokens x 2 x bands, and codes the sums.
int sum_bands(const float *rows, Size count, Size width, const float *waves, const float *codes,
              Size length, float *restrict result) {
    float *restrict sums = new_floats(2 * width);
    if (!sums) return NO_MEMORY;
    memset(result, 0, BANDS * length * sizeof(float));
    for (int band = 0; band < BANDS; band++, result += length) {
        memset(sums, 0, 2 * width * sizeof(float));
        for (Size i = 0; i < count; i++) {
            float cos = waves[2 * i * BANDS + band], sin = waves[(2 * i + 1) * BANDS + band];
            for (Size k = 0; k < width; k++)
                sums[k] += cos * rows[i * width + k], sums[width + k] += sin * rows[i * width + k];
        }
        for (Size e = 0; e < length; e++, codes += width) { // The codes are bands x length x width.
            float with_cos = 0, with_sin = 0;
#pragma omp simd reduction(+ : with_cos, with_sin)
            for (Size k = 0; k < width; k++)
                with_cos += sums[k] * codes[k], with_sin += sums[width + k] * codes[k];
            result[e] += with_cos;
            result[(e + length / 2) % length] += e < length / 2 ? with_sin : -with_sin;
        }
    }
    free(sums);
    return 0;
}
