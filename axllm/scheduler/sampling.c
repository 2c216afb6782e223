/* What sampling.py's `_draw_by_weight` and `_draw_by_rank` do, in one call that keeps the GIL.
 *
 * Weights are never negative, so they have the same order as their bits do.
 */
#include <math.h>
#include <stdint.h>
#include <string.h>

#define DIGIT_BITS 8
#define DIGITS (1 << DIGIT_BITS)

static uint32_t bits_of(float weight) {
    uint32_t bits;
    memcpy(&bits, &weight, sizeof bits);
    return bits;
}

/* The lightest of the fewest largest weights that add up to `*mass`, found digit by digit without sorting.
 * Leaves in `*mass` the part that the weights equal to it must make up. */
static float edge_of_nucleus(const float *weights, const int32_t *ids, int count, double *mass) {
    uint32_t edge = 0, known = 0;
    for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        double sums[DIGITS] = {0};
        for (int number = 0; number < count; number++) {
            float weight = weights[ids[number]];
            if ((bits_of(weight) & known) == edge)
                sums[(bits_of(weight) >> shift) % DIGITS] += weight;
        }
        int lowest = 0, digit = DIGITS - 1;
        while (lowest < digit && !sums[lowest])
            lowest++;
        while (digit > lowest && (!sums[digit] || sums[digit] < *mass))
            *mass -= sums[digit--];
        edge |= (uint32_t)digit << shift;
        known |= (uint32_t)(DIGITS - 1) << shift;
    }
    float weight;
    memcpy(&weight, &edge, sizeof weight);
    return weight;
}

/* Keeps the ids in the nucleus, in their order. Ties go to the lower id. Returns how many they are. */
static int keep_nucleus(const float *weights, int32_t *ids, int count, double mass) {
    float edge = edge_of_nucleus(weights, ids, count, &mass);
    int kept = 0, ties = 0;
    for (int number = 0; number < count; number++) {
        int32_t id = ids[number];
        int is_inside = weights[id] > edge;
        if (weights[id] == edge) {
            is_inside = !ties || ties * (double)edge < mass;
            ties++;
        }
        ids[kept] = id;
        kept += is_inside;
    }
    return kept;
}

static double sum_of(const float *weights, int length) {
    double lanes[8] = {0}, sum = 0; /* so that no addition waits for the one before */
    int id = 0;
    for (; id + 8 <= length; id += 8)
        for (int lane = 0; lane < 8; lane++)
            lanes[lane] += weights[id + lane];
    for (; id < length; id++)
        sum += weights[id];
    for (int lane = 0; lane < 8; lane++)
        sum += lanes[lane];
    return sum;
}

/* Top-p, then no weight under `least`, and then the id at which the running sum passes `uniform` of what is left.
 * `ids` is room for `length` numbers. */
int axllm_draw(const float *weights, int length, double top_p, float least, double uniform, int32_t *ids) {
    double whole = sum_of(weights, length);
    /* Weights under this cannot add up to the part that is left out. It is halved to be safe from rounding. */
    float lightest = (1 - top_p) * whole / length / 2;
    int count = 0;
    for (int id = 0; id < length; id++) {
        ids[count] = id;
        count += (weights[id] > lightest) & (weights[id] >= least); /* the nucleus's mass is still of the whole */
    }
    if (top_p < 1)
        count = keep_nucleus(weights, ids, count, top_p * whole);

    double left = 0;
    for (int number = 0; number < count; number++)
        left += weights[ids[number]];
    left *= uniform;
    int number = 0;
    while (number < count - 1 && (left -= weights[ids[number]]) >= 0)
        number++;
    return ids[number];
}

/* The same for a shortlist of scores, after top-k. Returns -1 if they rule out every token. */
int axllm_draw_by_rank(const float *scores, int length, int top_k, float temperature, double top_p, float min_p,
                       double uniform) {
    float weights[length], best = -INFINITY;
    int32_t ids[length];
    for (int id = 0; id < length; id++)
        best = scores[id] > best ? scores[id] : best;
    if (best == -INFINITY)
        return -1;
    for (int id = 0; id < length; id++) {
        int rank = 0;
        for (int other = 0; other < length; other++)
            rank += (scores[other] > scores[id]) | ((scores[other] == scores[id]) & (other < id));
        weights[id] = rank < top_k ? expf((scores[id] - best) / temperature) : 0;
    }
    return axllm_draw(weights, length, top_p, min_p, uniform, ids);
}
