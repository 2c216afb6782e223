/* The on-chip interface: libax_sys and libax_engine, with the structs' ARM layout. */
#include "core.h"
#include <stdlib.h>
#include <string.h>

typedef struct {
    char *name; int32_t *shape; uint8_t rank; int32_t layout, memory_type, dtype; void *extra;
    uint32_t size, quantization; int32_t *stride; uint64_t reserved[9];
} Meta;
typedef struct { Meta *inputs; uint32_t input_count; Meta *outputs; uint32_t output_count, batch, dynamic; uint64_t reserved[11]; } Info;
typedef struct { uint64_t address; void *pointer; uint32_t size; int32_t *stride; uint8_t strides; uint64_t reserved[11]; } Buffer;
typedef struct { Buffer *inputs; uint32_t input_count; Buffer *outputs; uint32_t output_count; } Io;
typedef struct { Info info; Meta metas[MAX_TENSORS]; uint64_t last_outputs[MAX_TENSORS]; } Described;
enum { DEFAULT_CONTEXT = 1, V2_CONTEXT = 2 };

static const int dtypes[ONNX_TYPES] = {[U8] = 1, [U16] = 2, [F32] = 3, [I16] = 4, [I8] = 5, [I32] = 6, [U32] = 7, [BF16] = 9};
static int system_up, engine_up;

API int AX_SYS_Init(void) { MAY_FAIL; system_up++, emu.started++; return 0; }
API int AX_SYS_Deinit(void) { REQUIRE(system_up > engine_up); system_up--, emu.started--; report(); return 0; }
API int AX_ENGINE_Init(int32_t *mode) { MAY_FAIL; REQUIRE(system_up && *mode == emu.npu_mode); engine_up++, emu.started++; return 0; }
API int AX_ENGINE_Deinit(void) { REQUIRE(engine_up); engine_up--, emu.started--; return 0; }
API int AX_ENGINE_GetVNPUAttr(int32_t *mode) {
    if (!engine_up && !emu.npu_mode) return FAILED;
    *mode = emu.npu_mode;
    return 0;
}
API const char *AX_ENGINE_GetVersion(void) { return emu.old_engine ? "2.6.3sp" : "emulated"; }
API const char *AX_ENGINE_GetModelToolsVersion(Model *model) { return "emulated"; }
API int AX_ENGINE_GetModelType(const void *data, uint32_t size, int32_t *type) { return model_type(data, size, type); }
API int AX_ENGINE_SetAffinity(Model *model, uint32_t cores) { return 0; }

static int allocate(uint64_t *address, void **pointer, uint32_t size, uint32_t align, int cached) {
    size_t offset;
    REQUIRE(system_up && align == 128);
    if (!(*address = block_new(size, cached, 0))) return FAILED;
    *pointer = block_at(*address, size, 0, &offset)->cpu;
    return 0;
}
API int AX_SYS_MemAlloc(uint64_t *a, void **p, uint32_t size, uint32_t align, char *tag) { MAY_FAIL; return allocate(a, p, size, align, 0); }
API int AX_SYS_MemAllocCached(uint64_t *a, void **p, uint32_t size, uint32_t align, char *tag) { MAY_FAIL; return allocate(a, p, size, align, 1); }

static Block *within(uint64_t address, void *pointer, uint32_t size) {
    size_t offset;
    Block *block = block_at(address, size, 0, &offset);
    return system_up && block && block->cpu + offset == pointer ? block : NULL;
}

static Block *whole(uint64_t address, void *pointer, uint32_t size) {
    Block *block = within(address, pointer, size);
    return block && block->cpu == pointer ? block : NULL;
}

API int AX_SYS_MemFree(uint64_t address, void *pointer) {
    REQUIRE(whole(address, pointer, 0));
    block_free(whole(address, pointer, 0));
    return 0;
}

API int AX_SYS_MflushCache(uint64_t address, void *pointer, uint32_t size) {
    Block *block = whole(address, pointer, size);
    REQUIRE(block);
    emu.synced += size;
    if (!emu.drop_flush) memmove(block->memory, block->cpu, size);
    return 0;
}

API int AX_SYS_MinvalidateCache(uint64_t address, void *pointer, uint32_t size) {
    MAY_FAIL;
    Block *block = whole(address, pointer, size);
    REQUIRE(block);
    emu.synced += size;
    if (!emu.drop_invalidate) memmove(block->cpu, block->memory, size);
    return 0;
}

API int AX_ENGINE_CreateHandleV2(Model **handle, const char *data, uint32_t size, void *extra) {
    MAY_FAIL;
    REQUIRE(engine_up && extra);
    Model *model = model_new(data, size, 0);
    if (!model) return FAILED;
    Described *all = model->info = calloc(model->groups, sizeof(Described));
    for (int g = 0; g < model->groups; g++) {
        all[g].info = (Info){all[g].metas, model->inputs, all[g].metas + model->inputs, model->outputs, 1};
        for (int i = 0; i < model->inputs + model->outputs; i++) {
            Tensor *t = &model->group[g].tensors[i];
            all[g].metas[i] = (Meta){t->name, t->dims, t->rank, .dtype = dtypes[reported_type(t)], .size = t->size};
        }
    }
    *handle = model;
    return 0;
}

API int AX_ENGINE_CreateHandle(Model **handle, const char *data, uint32_t size) {
    return AX_ENGINE_CreateHandleV2(handle, data, size, "");
}

static void free_last_outputs(Model *model) {
    for (int g = 0; g < model->groups; g++) {
        for (int i = 0; i < model->outputs; i++) {
            size_t offset;
            Block *block = block_at(((Described *)model->info)[g].last_outputs[i], 0, 0, &offset);
            if (block) block_free(block);
        }
    }
}

API int AX_ENGINE_DestroyHandle(Model *model) {
    if (!model || !engine_up) return FAILED; /* axengine does this at exit; what leaks is counted */
    if (emu.old_engine) free_last_outputs(model);
    free(model->info);
    model_free(model);
    return 0;
}

API int AX_ENGINE_CreateContext(Model *model) { model->contexts |= DEFAULT_CONTEXT; return 0; }
API int AX_ENGINE_CreateContextV2(Model *model, void **context) {
    MAY_FAIL;
    model->contexts |= V2_CONTEXT;
    *context = &model->contexts;
    return 0;
}
API int AX_ENGINE_GetCMMUsage(Model *model, uint32_t *size) { *size = reported_usage(model); return 0; }
API int AX_ENGINE_GetGroupIOInfoCount(Model *model, uint32_t *count) { *count = model->groups; return 0; }
API int AX_ENGINE_GetGroupIOInfo(Model *model, uint32_t group, Info **info) {
    REQUIRE(group < (uint32_t)model->groups);
    *info = &((Described *)model->info)[group].info;
    return 0;
}
API int AX_ENGINE_GetIOInfo(Model *model, Info **info) { return AX_ENGINE_GetGroupIOInfo(model, 0, info); }

static int run(Model *model, uint32_t group, Io *io) {
    Binding bindings[MAX_TENSORS];
    REQUIRE(group < (uint32_t)model->groups);
    REQUIRE(engine_up && (int)io->input_count == model->inputs && (int)io->output_count == model->outputs);
    for (int i = 0; i < model->inputs + model->outputs; i++) {
        Buffer *buffer = i < model->inputs ? &io->inputs[i] : &io->outputs[i - model->inputs];
        REQUIRE(within(buffer->address, buffer->pointer, buffer->size));
        bindings[i] = (Binding){buffer->address, buffer->size};
    }
    for (int i = 0; i < model->outputs; i++) ((Described *)model->info)[group].last_outputs[i] = io->outputs[i].address;
    return model_run(model, group, bindings);
}

API int AX_ENGINE_RunSync(Model *model, Io *io) {
    MAY_FAIL;
    REQUIRE(model->groups == 1 && model->contexts & DEFAULT_CONTEXT);
    return run(model, 0, io);
}
API int AX_ENGINE_RunSyncV2(Model *model, void *context, Io *io) {
    REQUIRE(model->groups == 1 && context == &model->contexts);
    return run(model, 0, io);
}
API int AX_ENGINE_RunGroupIOSync(Model *model, void *context, uint32_t group, Io *io) {
    MAY_FAIL;
    REQUIRE(model->groups > 1 && context == &model->contexts);
    return run(model, group, io);
}
