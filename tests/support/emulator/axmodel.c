/* Reads an .axmodel as the drivers do: each node of its ONNX graph is a shape group.
   Like libax_engine, it needs `extra_data` to tell code from weights, and one group's tensors from another's. */
#define _GNU_SOURCE
#include "core.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Field numbers in onnx.proto. */
enum { MODEL_GRAPH = 7, MODEL_METADATA = 14, ENTRY_KEY = 1, ENTRY_VALUE = 2 };
enum { GRAPH_NODE = 1, GRAPH_INITIALIZER = 5, GRAPH_INPUT = 11, GRAPH_OUTPUT = 12 };
enum { NODE_INPUT = 1, NODE_OUTPUT = 2, NODE_NAME = 3, TENSOR_NAME = 8, TENSOR_DATA = 9, VALUE_NAME = 1, VALUE_TYPE = 2 };
enum { TYPE_TENSOR = 1, TYPE_ELEMENT = 1, TYPE_SHAPE = 2, SHAPE_DIM = 1, DIM_VALUE = 1 };
/* Field numbers in `extra_data`. */
enum { EXTRA_TENSOR = 1, EXTRA_SUBGRAPH = 3, LISTED_NAME = 1, LISTED_GROUP = 5 };
enum { SUBGRAPH_PROGRAM = 10, PROGRAM_CODE = 1, PROGRAM_INPUT = 3, INPUT_DATA = 3 };

/* A number, or a span of bytes. A field that is missing or damaged is all zeros. */
typedef struct { const char *at, *end; uint64_t number; } Field;

static uint64_t varint(Field *message) {
    uint64_t value = 0;
    for (int shift = 0; shift < 64 && message->at < message->end; shift += 7) {
        uint8_t byte = *message->at++;
        value |= (uint64_t)(byte & 0x7F) << shift;
        if (byte < 0x80) break;
    }
    return value;
}

/* Moves past the message's next field with this number, and returns it. */
static Field next(Field *message, uint64_t wanted) {
    while (message->at < message->end) {
        uint64_t tag = varint(message), number = varint(message), length = (tag & 7) == 2 ? number : 0;
        if (length > (uint64_t)(message->end - message->at)) break;
        message->at += length;
        if (tag >> 3 == wanted) return (Field){message->at - length, message->at, number};
    }
    return (Field){0};
}

static Field first(Field message, uint64_t wanted) { return next(&message, wanted); }
#define EACH(item, message, wanted) for (Field rest = message, item; (item = next(&rest, wanted)).at;)

static Field named(Field message, int list, int name_field, Field name) {
    EACH(item, message, list) {
        Field found = first(item, name_field);
        if (name.at && found.at && found.number == name.number && !memcmp(found.at, name.at, name.number)) return item;
    }
    return (Field){0};
}

static Field initializer(Field graph, Field name) {
    return first(named(graph, GRAPH_INITIALIZER, TENSOR_NAME, name), TENSOR_DATA);
}

/* Decoded from base64. The caller frees `at`. */
static Field extra_data(Field file) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    Field key = {"extra_data", .number = strlen("extra_data")};
    Field text = first(named(file, MODEL_METADATA, ENTRY_KEY, key), ENTRY_VALUE);
    char *start = malloc(text.end - text.at + 1), *end = start;
    const char *digit;
    for (uint32_t bits = 0, count = 0; text.at < text.end && (digit = memchr(digits, *text.at++, 64));) {
        bits = bits << 6 | (digit - digits);
        if ((count += 6) >= 8) *end++ = bits >> (count -= 8);
    }
    return (Field){start, end};
}

static int read_tensor(Tensor *tensor, Field graph, int list, Field name, int group) {
    static const int item_sizes[ONNX_TYPES] = {
        [F32] = 4, [U8] = 1, [I8] = 1, [U16] = 2, [I16] = 2, [I32] = 4, [F16] = 2, [U32] = 4, [BF16] = 2};
    if (name.number >= sizeof tensor->name) return 0;
    memcpy(tensor->name, name.at, name.number);
    Field type = first(first(named(graph, list, VALUE_NAME, name), VALUE_TYPE), TYPE_TENSOR);
    uint64_t element = first(type, TYPE_ELEMENT).number;
    if (element >= ONNX_TYPES || !item_sizes[element]) return 0;
    tensor->type = element, tensor->size = item_sizes[element];
    EACH(dim, first(type, TYPE_SHAPE), SHAPE_DIM) {
        if (tensor->rank == MAX_RANK) return 0;
        tensor->size *= tensor->dims[tensor->rank++] = first(dim, DIM_VALUE).number;
    }
    char *suffix = strrchr(tensor->name, '_');
    if (group && suffix) *suffix = 0; /* the drivers report names without their `_N` */
    return 1;
}

/* Returns how many inputs or outputs the node has, or -1. */
static int read_side(Tensor *tensors, int room, Field graph, int list, Field node, int side, int group) {
    int count = 0;
    EACH(name, node, side) {
        if (count == room || !read_tensor(&tensors[count++], graph, list, name, group)) return -1;
    }
    return count;
}

static int listed_in_group(Field extra, Field node, int side, uint64_t group) {
    EACH(name, node, side) {
        Field listed = named(extra, EXTRA_TENSOR, LISTED_NAME, name);
        if (!listed.at || first(listed, LISTED_GROUP).number != group) return 0;
    }
    return 1;
}

/* In place of NPU code, axmodel.py stores "AXEMU mode cores microseconds recipe". */
static int read_code(Model *model, Field data, int group) {
    if (!data.at) return 0;
    char *text = strndup(data.at, data.number);
    int used, good = sscanf(text, "AXEMU %d %d %lf %n", &model->mode, &model->cores, &model->group[group].micros, &used) == 3;
    if (good && !model->recipe) model->recipe = strdup(text + used);
    free(text);
    return good;
}

static int read_program(Model *model, Field graph, Field extra, Field node, int group) {
    Field program = first(named(extra, EXTRA_SUBGRAPH, LISTED_NAME, first(node, NODE_NAME)), SUBGRAPH_PROGRAM);
    model->weights = initializer(graph, first(first(program, PROGRAM_INPUT), INPUT_DATA)).number;
    return model->weights && read_code(model, initializer(graph, first(program, PROGRAM_CODE)), group);
}

static int read_group(Model *model, Field graph, Field extra, Field node, int group) {
    if (!listed_in_group(extra, node, NODE_INPUT, group) || !listed_in_group(extra, node, NODE_OUTPUT, group)) return 0;
    Tensor tensors[MAX_TENSORS] = {0};
    int inputs = read_side(tensors, MAX_TENSORS, graph, GRAPH_INPUT, node, NODE_INPUT, group);
    if (inputs < 1) return 0;
    int outputs = read_side(tensors + inputs, MAX_TENSORS - inputs, graph, GRAPH_OUTPUT, node, NODE_OUTPUT, group);
    if (outputs < 1) return 0;
    model->group[group].tensors = memcpy(calloc(inputs + outputs, sizeof(Tensor)), tensors, (inputs + outputs) * sizeof(Tensor));
    if (!group) model->inputs = inputs, model->outputs = outputs;
    return inputs == model->inputs && outputs == model->outputs && read_program(model, graph, extra, node, group);
}

Model *model_read(const char *data, size_t size) {
    Field file = {data, data + size}, graph = first(file, MODEL_GRAPH), extra = extra_data(file);
    Model *model = calloc(1, sizeof *model);
    model->size = size;
    EACH(node, graph, GRAPH_NODE) model->groups++;
    model->group = calloc(model->groups, sizeof(Group));
    int group = 0, good = model->groups > 0;
    EACH(node, graph, GRAPH_NODE) good = good && read_group(model, graph, extra, node, group++);
    free((void *)extra.at);
    if (good) return model;
    model_discard(model);
    return NULL;
}

void model_discard(Model *model) {
    for (int group = 0; group < model->groups; group++) free(model->group[group].tensors);
    free(model->group), free(model->recipe), free(model->logits), free(model);
}
