// Samples the ridge field of a canvas. It repeats `unpack_field` and `sample_field` in
// prints/neighbourhoods.py.

#include "common.h"

typedef struct {
    const float *mask, *values; // These are side x side, and side x side x 3.
    Size side;
    float cell_px;
    float cos[256], sin[256]; // These decode the stored angles.
} Field;

// `along` and `aside` give twice the angle between the ridges and a minutia. All fade with `cover`.
typedef struct { float cover, along, aside, clarity, frequency; } Sample;

INLINE void begin_field(Field *field, Size side, float cell_px) {
    field->side = side, field->cell_px = cell_px;
    for (int angle = 0; angle < 256; angle++) {
        field->cos[angle] = cosf(angle * (float)(2 * M_PI / 256));
        field->sin[angle] = sinf(angle * (float)(2 * M_PI / 256));
    }
}

// Samples the point that lies some canvas pixels ahead of and beside a minutia.
INLINE Sample sample_field(const Field *field, const float minutia[2], float cos, float sin,
                           float ahead, float aside) {
    float px[2] = {minutia[0] + cos * ahead - sin * aside, minutia[1] + sin * ahead + cos * aside};
    float x = at_most(at_least((px[0] + 0.5f) / field->cell_px + 0.5f, 0), field->side + 1);
    float y = at_most(at_least((px[1] + 0.5f) / field->cell_px + 0.5f, 0), field->side + 1);
    float right = x - (Size)x, down = y - (Size)y, across_cos = 0, across_sin = 0;
    Sample sum = {0};
    for (int corner = 0; corner < 4; corner++) {
        Size row = (Size)y - 1 + corner / 2, column = (Size)x - 1 + corner % 2;
        if (row < 0 || column < 0 || row >= field->side || column >= field->side) continue;
        const float *stored = field->values + 3 * (row * field->side + column);
        float share = (corner % 2 ? right : 1 - right) * (corner / 2 ? down : 1 - down);
        uint8_t angle = (int)stored[0];
        sum.cover += share *= field->mask[row * field->side + column];
        across_cos += share * field->cos[angle], across_sin += share * field->sin[angle];
        sum.clarity += share * stored[1] * (1 / 255.0f);
        sum.frequency += share * (stored[2] - 108) * (1 / 108.0f);
    }
    float cos2 = cos * cos - sin * sin, sin2 = 2 * sin * cos;
    sum.along = -(across_cos * cos2 + across_sin * sin2);
    sum.aside = across_cos * sin2 - across_sin * cos2;
    return sum;
}
