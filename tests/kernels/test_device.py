"""What only a GPU can show."""

import pytest
import torch
from torch.testing import assert_close

import fastflow as ff
from tests.functional.operations import (
    AFFINE,
    assert_matches_formula,
    both_operations,
    expected,
    results,
    spline,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernels")]


@both_operations
@pytest.mark.parametrize("shape", [(70_001, 3), (2, 70_001)], ids=str)
def test_many_rows_and_long_rows(op, shape):
    assert_matches_formula(op, op.inputs(*shape), tolerance=1e-8)


@pytest.mark.parametrize(("op", "rows"), [(AFFINE, 2**21 + 1), (spline(8), 2**18 + 1)])
def test_operands_of_over_2_to_the_31_elements(op, rows):
    torch.cuda.empty_cache()  # or what earlier tests freed would not count
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free GPU memory")
    last = op.inputs(1, 1024, dtype=torch.float16)
    inputs = [t.new_zeros(rows, *t.shape[1:]) for t in last]
    for tensor, row in zip(inputs, last, strict=True):
        tensor[-1:] = row

    def at_the_last_row(inputs):
        inputs = [t.requires_grad_() for t in inputs]
        y, logdet = op(*inputs)
        grads = torch.autograd.grad(y.sum() + logdet.sum(), inputs)
        return [t[-1].clone() for t in (y, logdet, *grads)]

    assert_close(at_the_last_row(inputs), at_the_last_row(last), rtol=2e-3, atol=2e-3)


@both_operations
def test_no_host_sync_and_the_same_bits_twice(op):
    inputs = op.inputs(5, 5000, dtype=torch.float32)
    first = results(op, inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = results(op, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(second, first, rtol=0, atol=0)


@both_operations
def test_a_side_stream_and_a_graph(op):
    inputs, later = op.inputs(300, 24), op.inputs(300, 24)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        on_the_side = results(op, inputs)
    torch.cuda.current_stream().wait_stream(stream)
    assert_close(on_the_side, expected(op, inputs))

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = results(op, inputs)
    for tensor, values in zip(inputs, later, strict=True):
        tensor.copy_(values)
    graph.replay()
    assert_close(replayed, expected(op, later))


@both_operations
def test_a_gpu_that_is_not_the_current_one(op):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs = [t.to("cuda:1") for t in op.inputs(9, 4)]
    y, *_ = assert_matches_formula(op, inputs, keep=ff.masks.halves(4).to("cuda:1"))
    assert y.device == inputs[0].device and torch.cuda.current_device() == 0
