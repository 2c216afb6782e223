#define _GNU_SOURCE
#include "core.h"
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { SLOTS = 8192 };
#define BASE 0x7100000000000000ull /* no host can dereference this */

struct state emu = {.capacity = 8ll << 30, .cards = 2, .copy_us = 100};
FILE *console;
static Block blocks[SLOTS];
static int64_t used[256];
static char fail_name[64];
static long fail_after, script_length;
static int32_t script[16384];

API int64_t *emu_field(const char *wanted) {
#define FIND(name) if (!strcmp(wanted, #name)) return &emu.name;
    FIELDS(FIND)
    return NULL;
}

/* Fail the call with this name once, after it has succeeded `after` times. */
API void emu_fail(const char *name, long after) {
    snprintf(fail_name, sizeof fail_name, "%s", name);
    fail_after = after;
}

/* Hollow models predict tokens[position + 1]. */
API void emu_script(const int32_t *tokens, long count) {
    memcpy(script, tokens, count * sizeof *tokens);
    script_length = count;
}

/* For other processes: AXEMU="paced=1,axclrtMalloc=3" sets a field, or fails a call. */
__attribute__((constructor)) static void configure(void) {
    char name[64];
    long long value;
    int length;
    for (const char *at = getenv("AXEMU"); at && sscanf(at, "%63[^=]=%lld%n", name, &value, &length) == 2;) {
        if (emu_field(name)) *emu_field(name) = value;
        else emu_fail(name, value);
        at += length + (at[length] == ',');
    }
}

/* Also called when a driver stops, since a process that dies of a signal runs no destructor. */
__attribute__((destructor)) void report(void) {
    FILE *file = getenv("AXEMU_REPORT") ? fopen(getenv("AXEMU_REPORT"), "w") : NULL;
    if (!file) return;
#define PRINT(name) fprintf(file, #name " %lld\n", (long long)emu.name);
    FIELDS(PRINT)
    fclose(file);
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ll + time.tv_nsec;
}

/* For setup_ns: the emulator's time on reading files and filling device memory, which is not the host's on a board. */
static int64_t cpu_time(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * 1000000000ll + time.tv_nsec;
}

int fails(const char *call) {
    if (!fail_name[0] || strcmp(call, fail_name) || fail_after--) return 0;
    fail_name[0] = 0;
    if (emu.fail_signal) kill(getpid(), emu.fail_signal); /* then the call goes on, as a real one would */
    else fprintf(console ? console : stdout, "[E][%s] failed\n", call);
    return !emu.fail_signal;
}

int violation(const char *call, const char *what) {
    fprintf(stderr, "emulated driver: %s requires %s\n", call, what);
    emu.violations++;
    return FAILED;
}

int64_t free_bytes(int device) { return emu.capacity - used[device]; }

static int reserve(int device, int64_t size) {
    if (size > free_bytes(device)) return 0;
    used[device] += size;
    emu.bytes += size;
    if (emu.bytes > emu.peak_bytes) emu.peak_bytes = emu.bytes;
    return 1;
}

static uint8_t *nan_filled(size_t size) {
    emu.host_bytes += size;
    int64_t start = cpu_time();
    uint8_t *memory = memset(aligned_alloc(128, (size + 127) / 128 * 128), 0xFF, size);
    emu.setup_ns += cpu_time() - start;
    return memory;
}

uint64_t block_new(size_t size, int cached, int device) {
    for (uint64_t slot = 0; size && slot < SLOTS; slot++) {
        if (blocks[slot].memory) continue;
        if (!reserve(device, size)) return 0;
        uint8_t *memory = nan_filled(size);
        /* The CPU's view of cached memory is a second copy: only flushing and invalidating join them. */
        blocks[slot] = (Block){memory, cached ? nan_filled(size) : memory, size, device, 0};
        emu.buffers++;
        return BASE + (slot << 32);
    }
    return 0;
}

Block *block_at(uint64_t address, size_t size, int device, size_t *offset) {
    uint64_t slot = (address - BASE) >> 32;
    *offset = address & 0xFFFFFFFF;
    if (slot >= SLOTS || !blocks[slot].memory || blocks[slot].device != device) return NULL;
    return *offset + size <= blocks[slot].size ? &blocks[slot] : NULL;
}

void block_free(Block *block) {
    reserve(block->device, -(int64_t)block->size);
    emu.host_bytes -= block->size * (1 + (block->cpu != block->memory));
    if (block->cpu != block->memory) free(block->cpu);
    free(block->memory);
    block->memory = NULL;
    emu.buffers--;
}

/* The SDKs that boards ship with have no number for either 16-bit float. Newer ones have one for bf16. */
int reported_type(const Tensor *tensor) {
    return tensor->type == F16 || (tensor->type == BF16 && !emu.reports_bf16) ? 0 : tensor->type;
}

/* The chip's engine counts the weights once per group. Nobody has checked the card's figure. */
int64_t reported_usage(const Model *model) {
    return model->size + (emu.exact_usage ? 0 : model->weights * (model->groups - 1));
}

int model_type(const char *data, size_t size, int32_t *type) {
    Model *model = model_read(data, size);
    if (!model) return FAILED;
    *type = model->cores - 1;
    model_discard(model);
    return 0;
}

/* A bell curve of logits, so that sampling has realistic work. */
static uint16_t *hollow_logits(uint32_t count) {
    uint16_t *logits = malloc(2 * count);
    for (uint32_t i = 0, seed = 1; i < count; i++) {
        union { float value; uint32_t bits; } x = {-12};
        for (int j = 0; j < 4; j++) x.value += (seed = seed * 1664525 + 1013904223) * (6.0f / UINT32_MAX);
        logits[i] = x.bits >> 16;
    }
    return logits;
}

Model *model_new(const char *data, size_t size, int device) {
    static const int most_cores[] = {3, 1, 2, 2}; /* by VNPU mode: whole, equal parts, big-little, little-big */
    int64_t start = cpu_time();
    Model *model = model_read(data, size);
    emu.setup_ns += cpu_time() - start;
    if (!model) return NULL;
    if (model->cores > most_cores[emu.npu_mode] || !reserve(device, model->size)) {
        model_discard(model);
        return NULL;
    }
    model->device = device;
    if (emu.load_us) usleep(emu.load_us);
    if (model->mode == HOLLOW_POST) model->logits = hollow_logits(model->group->tensors[1].size / 2);
    emu.models++, emu.loads++;
    return model;
}

void model_free(Model *model) {
    reserve(model->device, -model->size);
    emu.models--;
    model_discard(model);
}

static int input_named(const Model *model, const char *name) {
    for (int i = 0; i < model->inputs; i++)
        if (!strcmp(model->group->tensors[i].name, name)) return i;
    return -1;
}

typedef struct { Model *model; int group, result; void **data; } Job;
static int (*compute)(const char *recipe, int group, Tensor *tensors, void **data, int inputs, int outputs, int plain_masks);

/* On a thread of its own, so that Python's signal handlers wait for the call's end as on hardware. */
static void *call_python(void *argument) {
    Job *job = argument;
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    if (!compute) {
        char code[1024];
        snprintf(code, sizeof code, "__import__('runpy').run_path(r'''%s''')['install'](%zu)", COMPUTE_PY, (size_t)&compute);
        int state = ((int (*)(void))dlsym(RTLD_DEFAULT, "PyGILState_Ensure"))();
        ((int (*)(const char *))dlsym(RTLD_DEFAULT, "PyRun_SimpleString"))(code);
        ((void (*)(int))dlsym(RTLD_DEFAULT, "PyGILState_Release"))(state);
    }
    Model *model = job->model;
    Tensor *tensors = model->group[job->group].tensors;
    job->result = !compute || compute(model->recipe, job->group, tensors, job->data, model->inputs, model->outputs, emu.plain_masks);
    return NULL;
}

/* No arithmetic: a row carries only its position, and the post model reads the script there. */
static void run_hollow(Model *model, Tensor *tensors, void **data) {
    if (model->mode == HOLLOW_POST) {
        uint16_t *row = data[0], *logits = memcpy(data[1], model->logits, tensors[1].size);
        long next = (row[0] & 0xFF) + 256 * (row[1] & 0xFF) + 1;
        long token = next < script_length ? script[next] : 300 + next * next * 7919 % 20011;
        logits[token % (tensors[1].size / 2)] = 0x4190; /* 18.0 */
        return;
    }
    int indices = input_named(model, "indices"), rows = indices < 0 ? 0 : tensors[indices].dims[1];
    for (int i = model->inputs; i < model->inputs + model->outputs; i++) {
        memset(data[i], 0, tensors[i].size);
        if (tensors[i].rank != 3 || tensors[i].dims[1] != rows) continue;
        for (int row = 0; row < rows; row++) {
            uint32_t position = ((uint32_t *)data[indices])[row];
            uint16_t *out = (uint16_t *)data[i] + row * tensors[i].dims[2];
            out[0] = 0x3F00 | (position & 0xFF), out[1] = 0x3F00 | position >> 8;
        }
    }
}

static void count_call(const Model *model, const Tensor *tensors) {
    int indices = input_named(model, "indices");
    if (indices >= 0) *(tensors[indices].size == 4 ? &emu.decodes : &emu.prefills) += 1;
    else if (model->inputs == 1 && tensors->rank == 3 && tensors->dims[1] == 1) emu.posts++;
    else emu.encodes++;
}

/* The mask with every real row shown all the earlier rows of its chunk. */
static uint16_t *causal_copy(const Tensor *tensor, const void *mask) {
    uint16_t *copy = memcpy(malloc(tensor->size), mask, tensor->size);
    int rows = tensor->dims[1], columns = tensor->dims[2];
    for (int row = 0; row < rows; row++) {
        uint16_t *chunk = copy + row * columns + columns - rows;
        if (chunk[row] == 0) memset(chunk, 0, row * sizeof *chunk);
    }
    return copy;
}

/* Only a decode step's K and V have been seen to work at an offset, and inside a buffer that the call also reads. */
static int is_cache_row(const Model *model, const Group *group, int i) {
    const Tensor *tensor = &group->tensors[i];
    if (i < model->inputs || !strstr(tensor->name, "_cache_out") || tensor->rank != 3 || tensor->dims[1] != 1) return 0;
    int cache = input_named(model, tensor->name[0] == 'K' ? "K_cache" : "V_cache");
    return cache >= 0 && group->tensors[cache].size > tensor->size; /* a recurrent state keeps its size */
}

static size_t offset_used(size_t offset) {
    if (emu.round_offsets) return offset - offset % emu.round_offsets;
    if (emu.short_offsets) return offset % emu.short_offsets;
    return emu.ignore_offsets ? 0 : offset;
}

static int ascending(const void *one, const void *other) {
    return (*(int64_t *)one > *(int64_t *)other) - (*(int64_t *)one < *(int64_t *)other);
}

/* Host time runs from one post call to the next, less the time inside calls. Keep the median of the last few. */
static void time_token(int64_t start) {
    enum { TOKENS = 21 };
    static int64_t times[TOKENS], before;
    int64_t outside = start - emu.run_ns, sorted[TOKENS];
    times[emu.posts % TOKENS] = outside - before;
    before = outside;
    qsort(memcpy(sorted, times, sizeof times), TOKENS, sizeof *sorted, ascending);
    emu.token_host_ns = sorted[TOKENS / 2];
}

int model_run(Model *model, uint32_t number, const Binding *bindings) {
    REQUIRE(number < (uint32_t)model->groups);
    int64_t start = now();
    Group *group = &model->group[number];
    int count = model->inputs + model->outputs, chained = 0;
    void *data[MAX_TENSORS];
    Block *bound[MAX_TENSORS];
    for (int i = 0; i < count; i++) {
        size_t offset, size = group->tensors[i].size;
        Block *block = bound[i] = block_at(bindings[i].address, bindings[i].size, model->device, &offset);
        int is_row = is_cache_row(model, group, i);
        REQUIRE(block && (offset == 0 || is_row) && bindings[i].size >= size);
        for (int j = is_row ? model->inputs : 0; i >= model->inputs && j < i; j++) REQUIRE(bound[j] != block);
        if (offset && emu.refuse_offsets) return FAILED;
        data[i] = block->memory + offset_used(offset);
        if (is_row) memset(data[i], 0x42, size); /* the NPU may begin to write the row before it reads the cache */
        if (offset && offset + size + emu.overrun_rows <= block->size) memset(block->memory + offset + size, 0, emu.overrun_rows);
        if (i < model->inputs) chained |= block->written_by_npu;
        else block->written_by_npu = 1;
    }
    count_call(model, group->tensors);
    if (model->mode == HOLLOW_POST) time_token(start);
    int mask = input_named(model, "mask");
    uint16_t *causal = NULL;
    if (emu.causal_chunks && mask >= 0 && group->tensors[mask].rank == 3)
        data[mask] = causal = causal_copy(&group->tensors[mask], data[mask]);
    Job job = {model, number, 0, data};
    if (chained && emu.no_chaining) {
        for (int i = model->inputs; i < count; i++) memset(data[i], 0xFF, group->tensors[i].size);
    } else if (model->mode == COMPUTES) {
        pthread_t thread;
        pthread_create(&thread, NULL, call_python, &job);
        pthread_join(thread, NULL);
    } else {
        run_hollow(model, group->tensors, data);
    }
    free(causal);
    if (emu.paced) {
        int64_t end = start + group->micros * 1000;
        struct timespec wake = {end / 1000000000, end % 1000000000};
        while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &wake, NULL) == EINTR) {}
    }
    emu.modelled_ns += group->micros * 1000;
    emu.run_ns += now() - start;
    REQUIRE(job.result == 0);
    return 0;
}
