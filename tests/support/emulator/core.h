/* What the emulated chip and card share: memory, models, counters and planted faults. */
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#define API __attribute__((visibility("default")))
#define MAX_TENSORS 64
#define MAX_RANK 8
#define FAILED ((int32_t)0x80060080)

/* Counters, then settings. The tests reach both by name. */
#define FIELDS(X) \
    X(buffers) X(models) X(handles) X(started) X(runtime) X(bytes) X(peak_bytes) X(host_bytes) X(violations) \
    X(to_device) X(to_host) X(copies) X(synced) X(loads) X(decodes) X(prefills) X(posts) X(encodes) \
    X(token_host_ns) X(load_us) X(setup_ns) \
    X(run_ns) X(modelled_ns) X(capacity) X(cards) X(paced) X(drop_flush) X(drop_invalidate) X(drop_copies) \
    X(no_chaining) X(plain_masks) X(causal_chunks) X(fail_signal) X(npu_mode) X(reports_bf16) X(exact_usage) X(old_engine) \
    X(requests) X(waits) X(ignore_offsets) X(round_offsets) X(refuse_offsets) X(short_offsets) X(overrun_rows) \
    X(no_streams) X(reverse_streams) X(early_waits) X(copy_us) X(no_host_memory)
#define DECLARE(name) int64_t name;
extern struct state { FIELDS(DECLARE) } emu;

enum { COMPUTES, HOLLOW_LAYER, HOLLOW_POST };
enum { F32 = 1, U8, I8, U16, I16, I32, F16 = 10, U32 = 12, BF16 = 16, ONNX_TYPES }; /* as ONNX numbers them */

typedef struct { char name[64]; int32_t type, rank, dims[MAX_RANK]; uint32_t size; } Tensor; /* compute.py has it too */
typedef struct { double micros; Tensor *tensors; } Group; /* inputs, then outputs */
typedef struct {
    int mode, cores, groups, inputs, outputs, device, contexts;
    int64_t size, weights;
    Group *group;
    char *recipe;
    uint16_t *logits;
    void *info;
} Model;
typedef struct { uint8_t *memory, *cpu; size_t size; int device, written_by_npu; } Block;
typedef struct { uint64_t address, size; } Binding;

extern FILE *console; /* where the card's logger prints; the chip has none */
void report(void);
int fails(const char *call);
int violation(const char *call, const char *what);
#define MAY_FAIL if (fails(__func__)) return FAILED
#define REQUIRE(condition) if (!(condition)) return violation(__func__, #condition)

uint64_t block_new(size_t size, int cached, int device);
Block *block_at(uint64_t address, size_t size, int device, size_t *offset);
void block_free(Block *block);
int64_t free_bytes(int device);
Model *model_read(const char *data, size_t size);
void model_discard(Model *model);
int model_type(const char *data, size_t size, int32_t *type);
int64_t reported_usage(const Model *model);
int reported_type(const Tensor *tensor);
Model *model_new(const char *data, size_t size, int device);
void model_free(Model *model);
int model_run(Model *model, uint32_t group, const Binding *bindings);
