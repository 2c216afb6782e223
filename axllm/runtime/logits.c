/* What logits.py's `_Folded` does, for a caller that keeps the GIL: numpy gives it up in every scan.
 *
 * Positive bf16 numbers have the same order as their bits do, read as int16. Token `id` lies in column `id % width`.
 */
#include <stdint.h>
#include <string.h>

#define INFINITY_BITS 0x7F80 /* the bits just above are NaNs */

#if defined(__x86_64__) && defined(__GLIBC__) /* a card's host may be a PC, whose wider vectors are optional */
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

/* Fills in each column's peak. Returns the first best token, or -1 unless it is positive, finite, and beside no NaN. */
VECTORISED int axllm_fold(const int16_t *restrict bits, int length, int16_t *restrict peaks, int width) {
    int16_t highest = 0, highest_negative = 0; /* the second without its sign */
    memset(peaks, 0, width * sizeof *peaks);
    for (int start = 0; start < length; start += width) {
        int columns = length - start < width ? length - start : width;
        const int16_t *row = bits + start;
        for (int column = 0; column < columns; column++) {
            int16_t value = row[column], negated = value ^ INT16_MIN;
            peaks[column] = value > peaks[column] ? value : peaks[column];
            highest_negative = negated > highest_negative ? negated : highest_negative;
        }
    }
    for (int column = 0; column < width; column++)
        highest = peaks[column] > highest ? peaks[column] : highest;
    if (highest <= 0 || highest >= INFINITY_BITS || highest_negative > INFINITY_BITS)
        return -1;

    int best = length;
    for (int column = 0; column < width; column++)
        if (peaks[column] == highest)
            for (int id = column; id < best; id += width)
                if (bits[id] == highest)
                    best = id;
    return best;
}

/* The highest value that `count` peaks reach. Columns with a changed token do not count. */
VECTORISED static int floor_of_best(const int16_t *peaks, int width, int count, const intptr_t *changed, int changes) {
    int16_t ranked[width], floor = 0;
    memcpy(ranked, peaks, sizeof ranked);
    for (int number = 0; number < changes; number++)
        ranked[(uintptr_t)changed[number] % width] = 0;
    for (int bit = 1 << 14; bit; bit >>= 1) {
        int16_t trial = floor | bit;
        uint16_t reached = 0;
        for (int column = 0; column < width; column++)
            reached += ranked[column] >= trial;
        floor = reached >= count ? trial : floor;
    }
    return floor;
}

/* Fills in the ids that reach that floor, ascending. Returns how many they are: none if the floor is not positive. */
int axllm_shortlist(const int16_t *bits, int length, const int16_t *peaks, int width, intptr_t *ids,
                    int count, const intptr_t *changed, int changes) {
    int floor = floor_of_best(peaks, width, count, changed, changes);
    if (!floor)
        return 0;
    int columns[width], high = 0, found = 0;
    for (int column = 0; column < width; column++)
        if (peaks[column] >= floor)
            columns[high++] = column;
    for (int start = 0; start < length; start += width)
        for (int number = 0; number < high && start + columns[number] < length; number++)
            if (bits[start + columns[number]] >= floor)
                ids[found++] = start + columns[number];
    return found;
}

/* Fills in each token's weight, from a table of all bf16 numbers. */
void axllm_look_up(const uint16_t *restrict bits, int length, const float *restrict table, float *restrict weights) {
    for (int id = 0; id < length; id++)
        weights[id] = table[bits[id]];
}
