"""Writes .axmodel files: ONNX, laid out as Pulsar2's are, with any tensors.

Each shape group is a `neu mode` node. The weights are one initializer, here a hole in a sparse file.
Where Pulsar2 stores a group's NPU code, these files store a line of text for the emulated driver.
The vendor's engine finds the code, the weights and each tensor's group through the `extra_data` message.
"""

import base64
import json
import os

import onnx
from onnx import helper

from tests.support.emulator.tables import Group, Tensor

COMPUTES, HOLLOW_LAYER, HOLLOW_POST = range(3)  # as in core.h
# Pulsar2's number for the hardware, and its NPU cores. The AX637's number is not published.
CHIPS = {"ax650": (0, 3), "ax630c": (1, 2), "unknown": (99, 1)}
_WEIGHTS = "npu_0_params"
_LEAST_WEIGHTS = 256
_BYTES = onnx.TensorProto.UINT8
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # field numbers in onnx.proto


def write_model(path, signature, recipe, mode=COMPUTES, millis=None, size=0, chip="ax650", cores=None):
    """`signature` has each group's inputs and outputs, and `recipe` tells compute.py what to do with them.

    `millis` is each group's call time. The weights fill the file up to `size` bytes.
    Without `cores`, the model is for the chip's whole NPU.
    """
    hardware, all_cores = CHIPS[chip]
    cores = cores or all_cores
    nodes, graph = onnx.GraphProto(name="ax-model"), onnx.GraphProto()
    for number, group in enumerate(signature):
        inputs, outputs = ([_value_info(tensor, number) for tensor in side] for side in group)
        micros = 1000 * millis[number] if millis else 0
        code = f"AXEMU {mode} {cores} {micros} {json.dumps(recipe)}".encode()
        node = _node(f"npu_{number}", inputs, outputs)
        nodes.node.append(node)
        graph.initializer.append(helper.make_tensor(_code_name(node.name), _BYTES, [len(code)], code, raw=True))
        graph.input.extend(inputs)
        graph.output.extend(outputs)
        graph.value_info.extend(inputs + outputs)

    last = onnx.ModelProto(opset_import=[onnx.OperatorSetIdProto(version=13)])
    last.metadata_props.add(key="extra_data", value=base64.b64encode(_extra_data(nodes.node, hardware, cores)))

    # Sizes are stored as varints, so measure the rest of the file with weights of about the right size.
    overhead = sum(map(len, _around_weights(nodes, graph, last, size)))
    weights = max(size - overhead, _LEAST_WEIGHTS)
    before, after = _around_weights(nodes, graph, last, weights)
    with open(path, "wb") as file:
        file.write(before)
        file.seek(weights, os.SEEK_CUR)
        file.write(after)


def read_model(path):
    """The signature, with its names as in the file, and the recipe as JSON."""
    graph = onnx.load(path, format="protobuf").graph
    tensors = {}
    for value in (*graph.input, *graph.output):
        kind = value.type.tensor_type
        shape = tuple(dim.dim_value for dim in kind.shape.dim)
        tensors[value.name] = Tensor(value.name, shape, helper.tensor_dtype_to_np_dtype(kind.elem_type))
    signature = [Group([tensors[x] for x in node.input], [tensors[x] for x in node.output]) for node in graph.node]
    return signature, graph.initializer[-1].raw_data.split(b" ", 4)[-1]


def _value_info(tensor, group):
    name = f"{tensor.name}_{group}" if group else tensor.name
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(tensor.dtype), tensor.shape)


def _code_name(node_name):
    return f"{node_name}_b1_data"


def _node(name, inputs, outputs):
    weights = {"name": "params", "const_data_key": _WEIGHTS, "type": "DotNeuInputConst"}
    program = {"neu_key": _code_name(name), "batch": 1, "extra_inputs": [weights]}
    info = json.dumps({"name": name, "dotneus": [program], "type": "NPUDotNeu"})
    names = [x.name for x in inputs], [x.name for x in outputs]
    return helper.make_node("neu mode", *names, name, neu_name=name, npu_graph_info=info, version=1)


def _extra_data(nodes, hardware, cores):
    """Pulsar2's own message. The fields' numbers and meanings are those that libax_engine 2.7.2a decodes."""
    tensors = [
        _field(1, _field(1, name) + _field(5, group))
        for group, node in enumerate(nodes)
        for name in (*node.input, *node.output)
    ]
    version = _field(2, "1")
    subgraphs = [_field(3, _subgraph(node.name)) for node in nodes]
    build_info = _field(4, _field(3, cores - 1))
    return b"".join([*tensors, version, *subgraphs, build_info, _field(5, hardware)])


def _subgraph(node_name):
    """Names the initializers that hold the node's code, for a batch of one, and its weights."""
    weights = _field(1, "params") + _field(3, _WEIGHTS)
    program = _field(1, _code_name(node_name)) + _field(2, 1) + _field(3, weights)
    return _field(1, node_name) + _field(10, program)


def _around_weights(nodes, graph, last, weights):
    """The file's bytes before and after its weights. Protobuf messages can be joined field by field."""
    tensor = onnx.TensorProto(dims=[weights], data_type=_BYTES, name=_WEIGHTS).SerializeToString()
    tensor += _field_start(_RAW_DATA, weights)
    before = nodes.SerializeToString() + _field_start(_INITIALIZER, len(tensor) + weights) + tensor
    after = graph.SerializeToString()
    first = onnx.ModelProto(ir_version=7, producer_name="Pulsar2", doc_string="Pulsar2 Version: 4.1\nPulsar2 Commit: 0")
    graph_start = _field_start(_GRAPH, len(before) + weights + len(after))
    return first.SerializeToString() + graph_start + before, after + last.SerializeToString()


def _field(number, value):
    """A number, a string or a nested message. Like Pulsar2, it leaves out a zero."""
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value) if value else b""
    data = value.encode() if isinstance(value, str) else value
    return _field_start(number, len(data)) + data


def _field_start(number, length):
    """The tag and the length that precede a field's bytes."""
    return _varint(number << 3 | 2) + _varint(length)


def _varint(value):
    low = bytearray()
    while value >= 0x80:
        low.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*low, value])
