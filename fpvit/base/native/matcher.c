// The local matcher, version 1. It repeats matching/local.py, which explains the method and the
// constants, and `describe` in prints/neighbourhoods.py.

#include "field.h"

#define MOST_SLOTS 96
#define CANDIDATES 64
#define STEPS 9  // The grid around a minutia has this many points along each side.
#define CELLS 57 // This many of those points lie within 66 px of the minutia.
#define WAVES 6
#define TOGETHER 4 // A print is scored against this many others while it is in the cache.
#define ROWS (LANES == 16 ? 8 : 4) // A tile of likenesses has this many of our minutiae.

// A minutia's descriptor has these four parts, in this order.
enum {
    COVER = 0,
    ENERGY = CELLS,
    NEIGHBOURS = 2 * CELLS,
    RIDGES = NEIGHBOURS + WAVES * CELLS,
    VALUES = RIDGES + 4 * CELLS,
};

// These arrays are those of `LocalFeatures`, with the number of minutiae of each print.
typedef struct {
    const float *masks, *ridge_fields, *minutiae;
    const Size *found;
    Size slots;
    float scale, flow_weight;
} Features;

typedef struct {
    Size found;
    float x[MOST_SLOTS], y[MOST_SLOTS], cos[MOST_SLOTS], sin[MOST_SLOTS];
    float *values; // This is blocks x VALUES x LANES, with one minutia in each lane.
} Described;

typedef struct {
    int row[CELLS], column[CELLS];
    float weight[CELLS], squared_weights;
} Tables;

typedef float Waves __attribute__((vector_size(32))); // The first WAVES values are in use.

INLINE float step_px(int step) { return 16.0f * (step - STEPS / 2); }

static void fill_tables(Tables *tables) {
    tables->squared_weights = 0;
    for (int point = 0, cell = 0; point < STEPS * STEPS; point++) {
        float distance = hypotf(step_px(point / STEPS), step_px(point % STEPS));
        if (distance > 66) continue;
        float weight = expf(-(distance / 80) * (distance / 80));
        tables->row[cell] = point / STEPS, tables->column[cell] = point % STEPS;
        tables->weight[cell++] = weight;
        tables->squared_weights += weight * weight;
    }
}

// Sums the waves of the other minutiae at each point of the grid around minutia `own`.
INLINE void sum_neighbours(const Described *print, Size own, const float *trust,
                           Waves grid[STEPS][STEPS]) {
    float cos = print->cos[own], sin = print->sin[own];
    memset(grid, 0, STEPS * STEPS * sizeof(Waves));
    for (Size other = 0; other < print->found; other++) {
        float dx = print->x[other] - print->x[own], dy = print->y[other] - print->y[own];
        float offsets[2] = {cos * dx + sin * dy, cos * dy - sin * dx}, bells[2][16];
        if (other == own || !(fabsf(offsets[0]) < 110 && fabsf(offsets[1]) < 110)) continue;
        for (int axis = 0; axis < 2; axis++)
            for (int step = 0; step < 16; step++) {
                float gap = (offsets[axis] - step_px(step)) / 9, squared = gap * gap;
                float bell = exponential(-0.5f * at_most(squared, 25));
                bells[axis][step] = squared < 25 ? bell : 0;
            }
        float c = print->cos[other] * cos + print->sin[other] * sin;
        float s = print->sin[other] * cos - print->cos[other] * sin;
        float c2 = c * c - s * s, s2 = 2 * s * c;
        Waves waves = {c, c2, c2 * c - s2 * s, s, s2, s2 * c + c2 * s};
        for (int row = 0; row < STEPS; row++)
            if (bells[0][row] > 0)
                for (int column = 0; column < STEPS; column++)
                    grid[row][column] += trust[other] * bells[0][row] * bells[1][column] * waves;
    }
}

static void describe(Features from, Size index, const Tables *tables, Field *field,
                     Described *print) {
    const float(*minutiae)[4] = (const float(*)[4])from.minutiae + index * from.slots;
    float trust[MOST_SLOTS];
    Waves grid[STEPS][STEPS];
    float flow_gain = sqrtf(from.flow_weight), beat_gain = sqrtf(1.25f - from.flow_weight);
    print->found = from.found[index];
    for (Size slot = 0; slot < print->found; slot++) {
        print->x[slot] = minutiae[slot][0] / from.scale;
        print->y[slot] = minutiae[slot][1] / from.scale;
        print->cos[slot] = cosf(minutiae[slot][2]), print->sin[slot] = sinf(minutiae[slot][2]);
        trust[slot] = sqrtf(at_least(minutiae[slot][3], 0.25f));
    }
    field->mask = from.masks + index * field->side * field->side;
    field->values = from.ridge_fields + 3 * index * field->side * field->side;
    memset(print->values, 0, round_up(print->found, LANES) * VALUES * sizeof(float));
    for (Size slot = 0; slot < print->found; slot++) {
        float cos = print->cos[slot], sin = print->sin[slot];
        float *lane = print->values + slot / LANES * VALUES * LANES + slot % LANES;
        sum_neighbours(print, slot, trust, grid);
        for (int cell = 0; cell < CELLS; cell++) {
            float ahead = from.scale * step_px(tables->row[cell]);
            float aside = from.scale * step_px(tables->column[cell]);
            Sample at = sample_field(field, minutiae[slot], cos, sin, ahead, aside);
            float cover = at.cover * tables->weight[cell], energy = 0;
            float gain = flow_gain / (sqrtf(at.along * at.along + at.aside * at.aside) + 1e-3f);
            float beat = 10 * at.frequency / (at.cover + 1e-3f);
            float ridges[4] = {gain * at.along, gain * at.aside, beat_gain * cosf(beat),
                               beat_gain * sinf(beat)};
            for (int i = 0; i < 4; i++) lane[(RIDGES + 4 * cell + i) * LANES] = ridges[i] * cover;
            for (int i = 0; i < WAVES; i++) {
                float wave = grid[tables->row[cell]][tables->column[cell]][i];
                lane[(NEIGHBOURS + WAVES * cell + i) * LANES] = wave * cover;
                energy += wave * wave;
            }
            lane[(COVER + cell) * LANES] = cover;
            lane[(ENERGY + cell) * LANES] = energy * cover;
        }
    }
}

// Multiplies one part of the descriptors of ROWS of our minutiae by `blocks` blocks of theirs.
INLINE void dot(const float *ours, const float *theirs, int length, const int blocks,
                float result[ROWS][3 * LANES]) {
    Vector sums[ROWS][3] = {0};
#pragma GCC unroll 3
    for (int at = 0; at < length * LANES; at += LANES)
        for (int row = 0; row < ROWS; row++)
            for (int block = 0; block < blocks; block++)
                sums[row][block] += ours[at + row] * AT(theirs + block * VALUES * LANES + at);
    for (int row = 0; row < ROWS; row++)
        for (int block = 0; block < blocks; block++)
            AT(result[row] + block * LANES) = sums[row][block];
}

// Rates how alike those minutiae look. The rows of `likeness` lie `width` apart.
INLINE void rate_tile(const float *ours, const float *theirs, const int blocks, float full_cover,
                      float *restrict likeness, Size width) {
    float shared[ROWS][3 * LANES], own[ROWS][3 * LANES], other[ROWS][3 * LANES];
    float neighbours[ROWS][3 * LANES], ridges[ROWS][3 * LANES];
    dot(ours, theirs, CELLS, blocks, shared);
    dot(ours + ENERGY * LANES, theirs, CELLS, blocks, own);
    dot(ours, theirs + ENERGY * LANES, CELLS, blocks, other);
    dot(ours + NEIGHBOURS * LANES, theirs + NEIGHBOURS * LANES, WAVES * CELLS, blocks, neighbours);
    dot(ours + RIDGES * LANES, theirs + RIDGES * LANES, 4 * CELLS, blocks, ridges);
    for (int i = 0; i < ROWS; i++)
#pragma omp simd
        for (int j = 0; j < blocks * LANES; j++) {
            float cover = shared[i][j] + 1e-3f;
            float cosine = neighbours[i][j] / sqrtf((own[i][j] + 0.135f) * (other[i][j] + 0.135f));
            float ridge_gap = 1.25f - ridges[i][j] / cover;
            float overlap = sqrtf(sqrtf(sqrtf(cover * (1 / full_cover))));
            float value = (cosine + 0.06f) * exponential(ridge_gap * (-1 / 0.15f)) * overlap;
            likeness[i * width + j] = value > 1e-3f ? value : 0;
        }
}

// Finds the places of the CANDIDATES highest values that are above 0, and returns their number.
static int choose_candidates(const float *likeness, int count, int places[CANDIDATES]) {
    // Positive floats are in the order of their bits, so this bisects until few enough are above.
    union { float value; int32_t bits; } low = {1e-3f}, high = {2.0f}, middle;
    int above_high = 0;
    while (above_high < CANDIDATES && high.bits - low.bits > 1) {
        middle.bits = low.bits + (high.bits - low.bits) / 2;
        int above = 0;
        for (int i = 0; i < count; i++) above += likeness[i] > middle.value;
        if (above > CANDIDATES) low = middle;
        else high = middle, above_high = above;
    }
    int chosen = 0, ties = CANDIDATES - above_high;
    for (int first = 0; first < count; first += LANES) {
        if (!any(AT(likeness + first) >= high.value)) continue;
        for (int i = first; i < first + LANES && chosen < CANDIDATES; i++) {
            places[chosen] = i;
            chosen += likeness[i] > high.value;
            if (likeness[i] == high.value && ties-- > 0) chosen++;
        }
    }
    return chosen;
}

typedef struct {
    float x[CANDIDATES], y[CANDIDATES], x2[CANDIDATES], y2[CANDIDATES];
    float cos[CANDIDATES], sin[CANDIDATES]; // This is the rotation from one print to the other.
    float ours[CANDIDATES], theirs[CANDIDATES], weight[CANDIDATES];
} Candidates;

// Returns the largest eigenvalue of the candidates' agreement, by a few rounds of power iteration.
static float support_of(const Candidates *c) {
    float agreement[CANDIDATES][CANDIDATES], vector[CANDIDATES];
    for (int a = 0; a < CANDIDATES; a++)
        for (int b = a / LANES * LANES; b < CANDIDATES; b += LANES) {
            Vector dx = AT(c->x + b) - c->x[a], dy = AT(c->y + b) - c->y[a];
            Vector dx2 = AT(c->x2 + b) - c->x2[a], dy2 = AT(c->y2 + b) - c->y2[a];
            Vector gap = roots(dx * dx + dy * dy), gap2 = roots(dx2 * dx2 + dy2 * dy2);
            Vector length = (gap + gap2) / 2, along = (gap - gap2) * (gap - gap2);
            Vector cos = AT(c->cos + b), sin = AT(c->sin + b);
            // This is the mean of `across` as seen from each of the two, multiplied out.
            Vector across = 2 * gap * gap2 - (c->cos[a] + cos) * (dx * dx2 + dy * dy2) -
                            (c->sin[a] + sin) * (dy * dx2 - dx * dy2);
            Vector stretch = 3.5f + 0.04f * length, twist = 3.5f + 0.15f * length;
            stretch *= stretch, twist *= twist;
            Vector misfit = (along * twist + across * stretch) / (stretch * twist) +
                            (1 - c->cos[a] * cos - c->sin[a] * sin) * (1 / (0.15f * 0.15f));
            AT(agreement[a] + b) = lowest(misfit, all(25));
        }
    for (int a = 0; a < CANDIDATES; a++)
#pragma omp simd
        for (int b = a / LANES * LANES; b < CANDIDATES; b++) {
            // This is 0 if the two candidates share a minutia, and otherwise at least 1.
            float apart = fabsf((c->ours[a] - c->ours[b]) * (c->theirs[a] - c->theirs[b]));
            float weight = at_most(apart, agreement[a][b] < 25) * c->weight[a] * c->weight[b];
            agreement[a][b] = weight * exponential(-0.5f * agreement[a][b]);
        }
    for (int a = LANES; a < CANDIDATES; a++) // The matrix is symmetric.
        for (int b = 0; b < a / LANES * LANES; b++) agreement[a][b] = agreement[b][a];
    float squared = 1;
    for (int a = 0; a < CANDIDATES; a++) vector[a] = 1;
    for (int round = 0; round < 5; round++) {
        Vector sums[CANDIDATES / LANES] = {0};
        float gain = 1 / sqrtf(squared + 1e-20f);
        for (int a = 0; a < CANDIDATES; a++)
            for (int v = 0; v < CANDIDATES / LANES; v++)
                sums[v] += vector[a] * gain * AT(agreement[a] + v * LANES);
        memcpy(vector, sums, sizeof vector);
        squared = 0;
#pragma omp simd reduction(+ : squared)
        for (int a = 0; a < CANDIDATES; a++) squared += vector[a] * vector[a];
    }
    return sqrtf(squared);
}

static float score_pair(const Described *ours, const Described *theirs, float full_cover) {
    float likeness[MOST_SLOTS * MOST_SLOTS];
    int height = round_up(ours->found, ROWS), width = round_up(theirs->found, LANES);
    for (int column = 0, blocks; column < width; column += blocks * LANES) {
        int left = (width - column) / LANES; // One block alone is too narrow to be fast.
        blocks = left == 4 ? 2 : smaller(left, 3);
        for (int row = 0; row < height; row += ROWS) {
            const float *own = ours->values + row / LANES * VALUES * LANES + row % LANES;
            const float *other = theirs->values + column * VALUES;
            float *tile = likeness + row * width + column;
            if (blocks == 3) rate_tile(own, other, 3, full_cover, tile, width);
            else if (blocks == 2) rate_tile(own, other, 2, full_cover, tile, width);
            else rate_tile(own, other, 1, full_cover, tile, width);
        }
    }
    int places[CANDIDATES], count = choose_candidates(likeness, ours->found * width, places);
    Candidates c = {0};
    for (int i = 0; i < count; i++) {
        int own = places[i] / width, other = places[i] % width;
        c.x[i] = ours->x[own], c.y[i] = ours->y[own];
        c.x2[i] = theirs->x[other], c.y2[i] = theirs->y[other];
        c.cos[i] = ours->cos[own] * theirs->cos[other] + ours->sin[own] * theirs->sin[other];
        c.sin[i] = ours->sin[own] * theirs->cos[other] - ours->cos[own] * theirs->sin[other];
        c.ours[i] = own, c.theirs[i] = other, c.weight[i] = likeness[places[i]];
    }
    return sqrtf(8 * support_of(&c) / sqrtf((ours->found + 10) * (theirs->found + 10)));
}

// Scores `rows` prints against `columns` prints. If there is a row `lead`, it is the print of the
// first column, and the pairs below that diagonal of a symmetric matrix are skipped.
int score_prints(const float *masks, const float *ridge_fields, const float *minutiae,
                 const Size *found, Size rows, Size columns, Size side, Size slots, float scale,
                 float cell_px, float flow_weight, Size lead, float *scores) {
    // The arrays hold the prints of the rows, and then those of the columns.
    Features from = {masks, ridge_fields, minutiae, found, slots, scale, flow_weight};
    Size values = TOGETHER * MOST_SLOTS * VALUES, used_rows = smaller(rows, columns + lead);
    for (Size row = 0; row < used_rows; row++) values += round_up(found[row], LANES) * VALUES;
    float *room = new_floats(values), *next = room;
    Described *prints = malloc((rows + TOGETHER) * sizeof(Described));
    if (room && prints) {
        Field field;
        begin_field(&field, side, cell_px);
        Tables tables;
        fill_tables(&tables);
        for (Size row = 0; row < used_rows; row++) {
            prints[row].values = next;
            describe(from, row, &tables, &field, prints + row);
            next += round_up(found[row], LANES) * VALUES;
        }
        Described *theirs = prints + rows;
        for (Size first = 0; first < columns; first += TOGETHER) {
            Size count = smaller(TOGETHER, columns - first);
            for (Size i = 0, own = first + lead; i < count; i++, own++) {
                theirs[i].values = next + i * MOST_SLOTS * VALUES;
                if (own < rows) theirs[i] = prints[own];
                else describe(from, rows + first + i, &tables, &field, theirs + i);
            }
            for (Size row = 0; row < used_rows; row++)
                for (Size i = 0; i < count; i++)
                    if (row <= first + i + lead)
                        scores[row * columns + first + i] =
                            score_pair(prints + row, theirs + i, tables.squared_weights);
        }
    }
    int status = room && prints ? 0 : NO_MEMORY;
    free(room), free(prints);
    return status;
}
