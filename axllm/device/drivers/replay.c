/* Runs a CallList (library.py) in one call from Python, so that the GIL is not needed between layers.
 *
 * hatch_build.py compiles it at install. It is loaded through ctypes, and needs none of Python's headers.
 */
#include <stdint.h>

/* These two are rows of int64 tables that CallList lays out. */
struct call {
    int64_t function, can_fail, arguments[5];
};

struct varying {
    int64_t place, base, per_start, per_real;
};

struct call_list {
    int64_t words, calls; /* an address, and how many rows of `struct call` begin there */
    int64_t varying, varyings; /* the same for `struct varying` */
    int64_t start, real; /* of this pass */
    int64_t failed; /* a result: the number of the call that failed */
};

/* Integers and pointers go in the same registers, and a function ignores those that it has no parameter for. */
typedef int32_t (*driver_function)(intptr_t, intptr_t, intptr_t, intptr_t, intptr_t);

/* Stops at the first call that fails, and returns its code. */
int32_t axllm_replay(struct call_list *list) {
    int64_t *words = (int64_t *)(intptr_t)list->words;
    const struct varying *word = (const struct varying *)(intptr_t)list->varying;
    for (int64_t number = 0; number < list->varyings; number++, word++)
        words[word->place] = word->base + list->start * word->per_start + list->real * word->per_real;

    const struct call *call = (const struct call *)words;
    for (int64_t number = 0; number < list->calls; number++, call++) {
        driver_function function = (driver_function)(intptr_t)call->function;
        const int64_t *arguments = call->arguments;
        int32_t code = function(arguments[0], arguments[1], arguments[2], arguments[3], arguments[4]);
        if (code && call->can_fail) {
            list->failed = number;
            return code;
        }
    }
    return 0;
}
