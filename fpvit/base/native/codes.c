// Finds the sketches that are nearest to each probe. It repeats `_scan_in_numpy` in
// matching/sketches.py, which explains the sketches and the tables.

#include "common.h"

#define CODE_BYTES 128
#define GROUP 32 // A group holds the first byte of this many codes, then their second, and so on.
#define KEY_BITS 48
#define TOGETHER (LANES == 16 ? 8 : 4) // This many probes share the work of splitting bytes.
#define WIDTH (4 * LANES) // A vector holds this many bytes.

#ifdef __aarch64__
#include <arm_neon.h>
#endif

typedef uint8_t Bytes __attribute__((vector_size(WIDTH), aligned(1)));
typedef uint16_t Words __attribute__((vector_size(WIDTH)));

// Looks up values from 0 to 15 in a table. Most processors do that in one instruction.
INLINE Bytes look_up(const uint8_t *table, Bytes nibbles) {
#if WIDTH == 64
    __m512i each = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table));
    return (Bytes)_mm512_shuffle_epi8(each, (__m512i)nibbles);
#elif WIDTH == 32
    __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table));
    return (Bytes)_mm256_shuffle_epi8(twice, (__m256i)nibbles);
#elif defined(__aarch64__)
    return (Bytes)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)nibbles);
#else
    for (int i = 0; i < WIDTH; i++) nibbles[i] = table[nibbles[i]];
    return nibbles;
#endif
}

// Reads one byte of each of WIDTH codes. A vector that is wider than a group takes its second half
// from the next group, if `count` says that there is one.
INLINE Bytes bytes_at(const uint8_t *place, Size count) {
#if WIDTH == 2 * GROUP
    const uint8_t *next = place + (count > GROUP) * GROUP * CODE_BYTES;
    __m512i first = _mm512_castsi256_si512(_mm256_loadu_si256((const __m256i *)place));
    return (Bytes)_mm512_inserti64x4(first, _mm256_loadu_si256((const __m256i *)next), 1);
#else
    return *(const Bytes *)place;
#endif
}

// Puts a value in the place of a heap's largest one, which is its first.
static void replace_largest(uint64_t *heap, Size size, uint64_t value) {
    Size at = 0;
    for (Size child = 1; child < size; at = child, child = 2 * at + 1) {
        child += child + 1 < size && heap[child + 1] > heap[child];
        if (heap[child] <= value) break;
        heap[at] = heap[child];
    }
    heap[at] = value;
}

// Offers a heap the distances of some codes. Padding has the key 0.
INLINE void offer(uint64_t *heap, Size size, Words distances, const Size *keys, Size count) {
    if (!any((Integers)(distances <= (uint16_t)(heap[0] >> KEY_BITS)))) return;
    for (int i = 0; i < smaller(WIDTH, count) / 2; i++) {
        uint64_t entry = (uint64_t)distances[i] << KEY_BITS | keys[2 * i];
        if (entry < heap[0] && keys[2 * i]) replace_largest(heap, size, entry);
    }
}

// Measures the first WIDTH of `count` codes against some probes.
INLINE void measure(const uint8_t *codes, const Size *keys, Size count, const uint8_t *tables,
                    const int probes, uint64_t *heaps, Size size) {
    // A word holds the sums of two codes. The odd one's is also kept apart, to subtract later.
    Words both[TOGETHER] = {0}, odd[TOGETHER] = {0};
    for (int first = 0; first < CODE_BYTES; first += 4) {
        Bytes sums[TOGETHER] = {0}; // No entry of a table exceeds 31, so eight fit in a byte.
#pragma GCC unroll 1
        for (int at = first; at < first + 4; at++) {
            Bytes bytes = bytes_at(codes + at * GROUP, count);
            Bytes high = (Bytes)((Words)bytes >> 4) & 15, low = bytes & 15;
            for (int probe = 0; probe < probes; probe++) {
                const uint8_t *table = tables + (probe * CODE_BYTES + at) * 32;
                sums[probe] += look_up(table, high) + look_up(table + 16, low);
            }
        }
        for (int probe = 0; probe < probes; probe++) {
            both[probe] += (Words)sums[probe];
            odd[probe] += (Words)sums[probe] >> 8;
        }
    }
    for (int probe = 0; probe < probes; probe++) {
        offer(heaps + probe * size, size, both[probe] - (odd[probe] << 8), keys, count);
        offer(heaps + probe * size, size, odd[probe], keys + 1, count);
    }
}

// Updates each probe's heap of the `size` lowest entries, which are a distance followed by a key.
int scan_codes(const uint8_t *codes, const Size *keys, Size count, const uint8_t *tables,
               Size probes, uint64_t *heaps, Size size) {
    const Size in_cache = 1024;
    for (Size first = 0; first < count; first += in_cache)
        for (Size probe = 0, taken; probe < probes; probe += taken) {
            const uint8_t *own = tables + probe * CODE_BYTES * 32;
            taken = probes - probe >= TOGETHER ? TOGETHER : 1;
            for (Size at = first; at < smaller(count, first + in_cache); at += WIDTH) {
                const uint8_t *some = codes + at / GROUP * GROUP * CODE_BYTES + at % GROUP;
                uint64_t *heap = heaps + probe * size;
                if (taken == 1) measure(some, keys + at, count - at, own, 1, heap, size);
                else measure(some, keys + at, count - at, own, TOGETHER, heap, size);
            }
        }
    return 0;
}
