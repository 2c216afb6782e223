"""The .axmodel reader, against the `onnx` package as an independent writer and reader."""

import base64
import random
import tracemalloc

import ml_dtypes
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper

from axllm import ModelError
from axllm.model.axmodel import read_axmodel

TYPES = {
    TensorProto.FLOAT: "float32",
    TensorProto.UINT8: "uint8",
    TensorProto.INT8: "int8",
    TensorProto.UINT16: "uint16",
    TensorProto.INT16: "int16",
    TensorProto.INT32: "int32",
    TensorProto.INT64: "int64",
    TensorProto.BOOL: "bool",
    TensorProto.FLOAT16: "float16",
    TensorProto.DOUBLE: "float64",
    TensorProto.UINT32: "uint32",
    TensorProto.UINT64: "uint64",
    TensorProto.BFLOAT16: ml_dtypes.bfloat16.__name__,
}
MIB = 1 << 20


def onnx_bytes(inputs, outputs, weights=b"weights", extra=None):
    """`inputs` and `outputs` are lists of (name, ONNX type, shape)."""
    params = TensorProto(name="npu_params", data_type=TensorProto.UINT8, dims=[len(weights)], raw_data=weights)
    node = helper.make_node("neu mode", [x[0] for x in inputs], [x[0] for x in outputs])
    sides = ([helper.make_tensor_value_info(*tensor) for tensor in side] for side in (inputs, outputs))
    graph = helper.make_graph([node], "graph", *sides, [params])
    model = helper.make_model(graph, producer_name="Pulsar2", doc_string="Pulsar2 Version:  4.2\nPulsar2 Commit: 0")
    if extra is not None:
        helper.set_model_props(model, {"extra_data": extra})
    return model.SerializeToString()


def plain(*names):
    return [(name, TensorProto.FLOAT, [1]) for name in names]


@pytest.fixture
def read(tmp_path):
    def read_(data):
        (tmp_path / "x.axmodel").write_bytes(data)
        return read_axmodel(tmp_path / "x.axmodel")

    return read_


def random_groups(choose):
    def side(names, group):
        suffix = f"_{group}" if group else ""
        shapes = ([choose.choice([1, 127, 128, 2559, 151936]) for _ in range(choose.randrange(5))] for _ in names)
        return [(name + suffix, choose.choice(list(TYPES)), shape) for name, shape in zip(names, shapes, strict=True)]

    inputs = choose.sample(["K_cache", "mask", "pixel_values", "state_0", "图像"], choose.randint(1, 5))
    outputs = choose.sample(["output", "K_cache_out", "/head/Add_7"], choose.randint(1, 3))
    return [(side(inputs, group), side(outputs, group)) for group in range(choose.choice([1, 2, 3, 12]))]


def file_of(groups):
    return onnx_bytes([x for inputs, _ in groups for x in inputs], [x for _, outputs in groups for x in outputs])


def listed(tensors):
    return [(tensor.name, tensor.dtype and tensor.dtype.name, list(tensor.shape)) for tensor in tensors]


def test_any_table_is_read_as_it_was_written(read):
    choose = random.Random(0)
    for _ in range(60):
        groups = random_groups(choose)
        expected = [[[(name, TYPES[kind], shape) for name, kind, shape in side] for side in group] for group in groups]
        assert [[listed(side) for side in group] for group in read(file_of(groups)).signature] == expected


@pytest.mark.parametrize(
    ("inputs", "outputs", "expected"),
    [
        ("x lora x_1", "y y_1", ["x lora y", "x_1 lora y_1"]),  # an input that all groups share
        ("x_2 x x_1", "y_1 y_2 y", ["x y", "x_1 y_1", "x_2 y_2"]),
        ("x x_10 x_2", "y y_10 y_2", ["x y", "x_2 y_2", "x_10 y_10"]),
        ("x x_1", "y", ["x x_1 y"]),  # from here on, the numbers are no groups
        ("x", "y y_1 z", ["x y y_1 z"]),
    ],
)
def test_numbered_names(read, inputs, outputs, expected):
    signature = read(onnx_bytes(plain(*inputs.split()), plain(*outputs.split()))).signature
    assert [" ".join(x.name for x in group.inputs + group.outputs) for group in signature] == expected


@pytest.mark.parametrize(
    ("extra", "chip", "cores"),
    [
        (b"\x22\x00", "ax650", 1),
        (b"\x22\x02\x18\x02", "ax650", 3),
        (b"\x22\x02\x18\x01\x28\x01", "ax630c", 2),
        (b"\x22\x02\x18\x09\x28\x09", None, None),
        (b"\x22\x7f", None, None),
    ],
)
def test_the_target(read, extra, chip, cores):
    header = read(onnx_bytes(plain("x"), plain("y"), extra=base64.b64encode(extra).decode()))
    assert (header.chip, header.npu_cores, header.compiler) == (chip, cores, "4.2")


def test_an_encrypted_file_is_left_to_the_driver(read):
    assert read(random.Random(0).randbytes(4096)) is None


def damaged(data, choose):
    place, junk = choose.randrange(len(data)), choose.randbytes(choose.randint(1, 4))
    return choose.choice(
        [
            data[:place],
            data[:place] + bytes(len(data) - place),  # a download that reserved its space and stopped
            data[:place] + junk + data[place + len(junk) :],
            data[:place] + bytes([data[place] ^ 1 << choose.randrange(8)]) + data[place + 1 :],
            data[:place] + b"\xff" * 9 + data[place + 9 :],  # a huge length
            data[:place] + junk + data[place:],
        ]
    )


def reference_table(data):
    graph = onnx.load_from_string(data).graph
    tensors = [(value.name, value.type.tensor_type) for value in [*graph.input, *graph.output]]
    return {(name, TYPES.get(x.elem_type), *(dim.dim_value for dim in x.shape.dim)) for name, x in tensors}


def test_damaged_headers_give_a_clear_error_or_the_table_that_onnx_reads(read):
    choose, refused, compared = random.Random(1), 0, 0
    files = [file_of(random_groups(choose)) for _ in range(20)]
    for _ in range(1000):
        data = damaged(choose.choice(files), choose)
        try:
            header = read(data)
        except ModelError as error:
            assert "x.axmodel is truncated" in str(error)
            assert str(error).isprintable()
            refused += 1
            continue
        if header is None:
            assert data[:3] != files[0][:3]
            continue
        try:
            expected = reference_table(data)
        except DecodeError:  # the damage lies in a part that we seek past
            continue
        tensors = listed(x for group in header.signature for side in group for x in side)
        assert {(name, dtype, *shape) for name, dtype, shape in tensors} == expected
        compared += 1
    assert refused > 300 and compared > 50


def with_graph(graph):
    """A model around any bytes. A tensor's raw_data has the same encoding as a model's graph, but for its tag."""
    return b"\x08\x08\x3a" + TensorProto(raw_data=graph).SerializeToString()[1:]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: with_graph(b"\x0a\x00" * (8 * MIB)), "too many fields"),
        (lambda: with_graph(b"\x80" * (16 * MIB)), "number is too long"),
        (lambda: onnx_bytes(plain("x" * 16 * MIB), plain("y")), "far too long"),
        (lambda: onnx_bytes(plain(*map(str, range(9000))), plain("y")), "too many tensors"),
        (lambda: onnx_bytes(plain("\x1b[2J"), plain("y")), "no proper name"),
        (lambda: onnx_bytes([("x", TensorProto.FLOAT, [-1])], plain("y")), "impossible shape"),
        (lambda: onnx_bytes(plain("x"), plain("y"), weights=bytes(16 * MIB)), None),
    ],
)
def test_large_files_cost_little_memory(tmp_path, make, message):
    path = tmp_path / "x.axmodel"
    path.write_bytes(make())
    tracemalloc.start()
    try:
        if message:
            with pytest.raises(ModelError, match=message):
                read_axmodel(path)
        else:
            assert listed(read_axmodel(path).signature[0].outputs) == [("y", "float32", [1])]
        assert tracemalloc.get_traced_memory()[1] < 2 * MIB
    finally:
        tracemalloc.stop()
