/* The card's interface: libaxcl_rt. Contexts are per thread, and a card's id is not its index. */
#include "core.h"
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define ID(index) (129 + 2 * (index))
#define HOST_BLOCKS 256
#define QUEUE 256
#define UNSUPPORTED 4
typedef struct { int open, engine, generation; } Card;
typedef struct { Model *model; Binding bindings[MAX_TENSORS]; int queued; } Io;
typedef struct { int card, length; struct { uint32_t group; Io *io; } calls[QUEUE]; } Stream;
typedef struct { char version[64]; uint64_t uid; uint32_t pci[3], temperature, memory[2], total, free, rest[34]; } Properties;

static const int dtypes[ONNX_TYPES] = {[I8] = 3, [U8] = 4, [I16] = 5, [U16] = 6, [I32] = 7, [U32] = 8, [BF16] = 14, [F32] = 15};
static Card cards[256];
static struct { char *start; size_t size; } host_blocks[HOST_BLOCKS];
static __thread uintptr_t context; /* a card's id, and how often it had been reset */

static int listed(int id) { return id >= ID(0) && id < ID(emu.cards) && id % 2; }
static int card_of(uintptr_t value) {
    Card *card = &cards[value & 0xFF];
    return emu.runtime && card->open && card->generation == (int)(value >> 8) ? value & 0xFF : 0;
}
#define CURRENT card_of(context)
#define ENGINE_UP (CURRENT && (cards[CURRENT].engine || emu.npu_mode))
#define ON_ITS_CARD(model) REQUIRE((model) && CURRENT == (model)->device && ENGINE_UP)

/* The vendor's logger keeps the stdout that it starts with, and prints to it later, from a thread of its own. */
API int axclInit(const char *config) {
    static int initialized;
    if (!console) console = stdout;
    MAY_FAIL;
    REQUIRE(!initialized); /* once per process, even after axclFinalize */
    if (!emu.cards) return printf("[E][axclInit] no device\n"), FAILED;
    initialized = emu.runtime = 1;
    return 0;
}
API int axclFinalize(void) { REQUIRE(emu.runtime && !emu.started); emu.runtime = 0; report(); return 0; }
API const char *axclrtGetSocName(void) { return "AX650N"; }

API int axclrtGetDeviceList(int32_t *list) {
    if (!emu.runtime) return FAILED;
    memset(list, 0, 257 * sizeof *list);
    for (list[0] = 0; list[0] < emu.cards; list[0]++) list[list[0] + 1] = ID(list[0]);
    return 0;
}

API int axclrtGetDeviceProperties(int id, Properties *properties) {
    MAY_FAIL;
    REQUIRE(listed(id) && cards[id].open);
    *properties = (Properties){"emulated", .total = emu.capacity >> 10, .free = free_bytes(id) >> 10};
    return 0;
}

API int axclrtSetDevice(int id) {
    MAY_FAIL;
    REQUIRE(emu.runtime && listed(id));
    emu.started += !cards[id].open;
    cards[id].open = 1;
    context = id | cards[id].generation << 8;
    return 0;
}

API int axclrtResetDevice(int id) {
    REQUIRE(emu.runtime && listed(id) && cards[id].open && !cards[id].engine);
    cards[id].open = 0, cards[id].generation++, emu.started--;
    return 0;
}

API int axclrtGetCurrentContext(uintptr_t *out) { REQUIRE(CURRENT); *out = context; return 0; }
API int axclrtSetCurrentContext(uintptr_t value) { REQUIRE(card_of(value)); context = value; return 0; }

API int axclrtEngineInit(int kind) {
    MAY_FAIL;
    REQUIRE(CURRENT && kind == 0);
    if (emu.npu_mode) return FAILED; /* another program has started the engine, and split the NPU */
    emu.started += !cards[CURRENT].engine;
    cards[CURRENT].engine = 1;
    return 0;
}
API int axclrtEngineGetVNpuKind(int *kind) { return ENGINE_UP ? (*kind = emu.npu_mode, 0) : FAILED; }
API int axclrtEngineFinalize(void) { REQUIRE(cards[CURRENT].engine); cards[CURRENT].engine = 0, emu.started--; return 0; }

API int axclrtMalloc(uint64_t *address, size_t size, int policy) {
    MAY_FAIL;
    REQUIRE(CURRENT);
    return (*address = block_new(size, 0, CURRENT)) ? 0 : FAILED;
}

API int axclrtFree(uint64_t address) {
    size_t offset;
    Block *block = block_at(address, 0, CURRENT, &offset);
    REQUIRE(block && !offset);
    block_free(block);
    return 0;
}

API int axclrtMallocHost(char **pointer, size_t size) {
    MAY_FAIL;
    *pointer = NULL;
    if (emu.no_host_memory) return 0; /* the real one is a plain malloc, and does not look at the result */
    int slot = 0;
    while (slot < HOST_BLOCKS && host_blocks[slot].start) slot++;
    REQUIRE(CURRENT && slot < HOST_BLOCKS);
    host_blocks[slot].start = *pointer = memset(malloc(size), 0xFF, host_blocks[slot].size = size);
    emu.handles++;
    return 0;
}

static int host_block_of(const char *pointer, size_t size) {
    for (int slot = 0; slot < HOST_BLOCKS; slot++)
        if (host_blocks[slot].start && pointer >= host_blocks[slot].start && pointer + size <= host_blocks[slot].start + host_blocks[slot].size) return slot;
    return -1;
}

API int axclrtFreeHost(char *pointer) {
    int slot = host_block_of(pointer, 1);
    REQUIRE(CURRENT && slot >= 0 && host_blocks[slot].start == pointer);
    free(pointer);
    host_blocks[slot].start = NULL, emu.handles--;
    return 0;
}

static void *on_card(const void *address, size_t size) {
    size_t offset;
    Block *block = block_at((uintptr_t)address, size, CURRENT, &offset);
    return block ? block->memory + offset : NULL;
}

API int axclrtMemset(void *address, uint8_t value, size_t size) {
    REQUIRE(on_card(address, size));
    memset(on_card(address, size), value, size);
    emu.requests++;
    return 0;
}

API int axclrtMemcpy(void *target, void *source, size_t size, int kind) {
    MAY_FAIL;
    REQUIRE(CURRENT && size && kind >= 1 && kind <= 3);
    if (kind != 2) REQUIRE(target = on_card(target, size));
    if (kind != 1) REQUIRE(source = on_card(source, size));
    emu.modelled_ns += 1000 * emu.copy_us + (kind == 3 ? 0 : 2 * size); /* 500 MB/s, as on a Raspberry Pi 5 */
    emu.requests++, emu.copies++, emu.to_device += kind == 1 ? size : 0, emu.to_host += kind == 2 ? size : 0;
    if (kind != 3 || !emu.drop_copies) memcpy(target, source, size);
    return 0;
}

static char *map_file(const char *path, size_t *size) {
    int file = open(path, O_RDONLY);
    *size = file < 0 ? 0 : lseek(file, 0, SEEK_END);
    char *data = mmap(NULL, *size, PROT_READ, MAP_PRIVATE, file, 0);
    close(file);
    return data;
}

API int axclrtEngineLoadFromFile(const char *path, Model **model) {
    MAY_FAIL;
    REQUIRE(ENGINE_UP);
    size_t size;
    char *data = map_file(path, &size);
    if (data == MAP_FAILED) return FAILED;
    *model = model_new(data, size, CURRENT);
    munmap(data, size);
    return *model ? 0 : FAILED;
}

API int axclrtEngineGetModelType(const char *path, int32_t *type) {
    size_t size;
    char *data = map_file(path, &size);
    if (data == MAP_FAILED) return FAILED;
    int result = model_type(data, size, type);
    munmap(data, size);
    return result;
}

API int axclrtEngineUnload(Model *model) { ON_ITS_CARD(model); model_free(model); return 0; }
API const char *axclrtEngineGetModelCompilerVersion(Model *model) { return "emulated"; }
API int axclrtEngineGetUsageFromModelId(Model *model, int64_t *system, int64_t *cmm) { *system = 0, *cmm = reported_usage(model); return 0; }
API int axclrtEngineCreateContext(Model *model, void **out) { MAY_FAIL; ON_ITS_CARD(model); *out = &model->contexts; return 0; }

static int handle_new(Model *model, Io **out) {
    ON_ITS_CARD(model);
    (*out = calloc(1, sizeof(Io)))->model = model;
    emu.handles++;
    return 0;
}
static int handle_free(Io *io) { REQUIRE(io && CURRENT && !io->queued); free(io); emu.handles--; return 0; }

API int axclrtEngineGetIOInfo(Model *model, Io **info) { MAY_FAIL; return handle_new(model, info); }
API int axclrtEngineDestroyIOInfo(Io *info) { return handle_free(info); }
API int axclrtEngineCreateIO(Io *info, Io **io) { MAY_FAIL; return handle_new(info->model, io); }
API int axclrtEngineDestroyIO(Io *io) { return handle_free(io); }
API int axclrtEngineGetShapeGroupsCount(Io *info, int32_t *count) { *count = info->model->groups; return 0; }

/* `first` is where this side's tensors start among a group's. */
#define SIDE(Side, count, first) \
    API uint32_t axclrtEngineGetNum##Side##s(Io *io) { return io->model->count; } \
    API const char *axclrtEngineGet##Side##NameByIndex(Io *io, uint32_t i) { return io->model->group->tensors[first + i].name; } \
    API uint64_t axclrtEngineGet##Side##SizeByIndex(Io *io, uint32_t g, uint32_t i) { return io->model->group[g].tensors[first + i].size; } \
    API int axclrtEngineGet##Side##DataType(Io *io, uint32_t i, int32_t *dtype) { \
        *dtype = dtypes[reported_type(&io->model->group->tensors[first + i])]; \
        return 0; \
    } \
    API int axclrtEngineGet##Side##Dims(Io *io, uint32_t g, uint32_t i, int32_t *dims) { \
        REQUIRE((int)g < io->model->groups && (int)i < io->model->count); \
        memset(dims, 0, 33 * sizeof *dims); \
        dims[0] = io->model->group[g].tensors[first + i].rank; \
        memcpy(dims + 1, io->model->group[g].tensors[first + i].dims, dims[0] * sizeof *dims); \
        return 0; \
    } \
    API int axclrtEngineSet##Side##BufferByIndex(Io *io, uint32_t i, uint64_t address, uint64_t size) { \
        MAY_FAIL; \
        REQUIRE((int)i < io->model->count); \
        io->bindings[first + i] = (Binding){address, size}; \
        return 0; \
    } \
    API int axclrtEngineGet##Side##BufferByIndex(Io *io, uint32_t i, uint64_t *address, uint64_t *size) { \
        *address = io->bindings[first + i].address, *size = io->bindings[first + i].size; \
        return 0; \
    }
SIDE(Input, inputs, 0)
SIDE(Output, outputs, io->model->inputs)

API int axclrtEngineExecute(Model *model, void *model_context, uint32_t group, Io *io) {
    MAY_FAIL;
    ON_ITS_CARD(model);
    REQUIRE(model_context == &model->contexts && io->model == model);
    emu.requests++;
    return model_run(model, group, io->bindings);
}

/* Nothing that is queued runs until somebody waits for it, and a call reads its bindings only then. */
API int axclrtCreateStream(Stream **stream) {
    MAY_FAIL;
    REQUIRE(CURRENT);
    (*stream = calloc(1, sizeof(Stream)))->card = CURRENT;
    emu.handles++;
    return 0;
}

API int axclrtEngineExecuteAsync(Model *model, void *model_context, uint32_t group, Io *io, Stream *stream) {
    if (emu.no_streams) return UNSUPPORTED;
    if (fails("axclrtEngineExecute")) return FAILED; /* a test that fails a layer need not know the route */
    ON_ITS_CARD(model);
    REQUIRE(model_context == &model->contexts && io->model == model);
    REQUIRE(stream && stream->card == CURRENT && stream->length < QUEUE);
    stream->calls[stream->length].group = group;
    stream->calls[stream->length++].io = io;
    io->queued++, emu.requests++;
    return 0;
}

/* Runs all but the last `left` calls, also after one has failed, and returns the first error. */
static int drain(Stream *stream, int left) {
    int count = stream->length > left ? stream->length - left : 0, first_error = 0;
    for (int n = 0; n < count; n++) {
        int place = emu.reverse_streams ? count - 1 - n : n;
        Io *io = stream->calls[place].io;
        int result = fails("queued call") ? FAILED : model_run(io->model, stream->calls[place].group, io->bindings);
        if (!first_error) first_error = result;
        io->queued--;
    }
    memmove(stream->calls, stream->calls + count, (stream->length -= count) * sizeof *stream->calls);
    return first_error;
}

API int axclrtSynchronizeStream(Stream *stream) {
    MAY_FAIL;
    REQUIRE(stream && stream->card == CURRENT);
    emu.requests++, emu.waits++;
    return drain(stream, emu.early_waits);
}

API int axclrtDestroyStream(Stream *stream) {
    REQUIRE(stream && stream->card == CURRENT);
    drain(stream, 0);
    stream->card = 0; /* never freed, so that a stale handle is always noticed */
    emu.handles--;
    return 0;
}
