import pytest
import torch


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def narrow(request):
    return request.param


@pytest.fixture(params=[torch.bfloat16, torch.int8], ids=["bf16", "int8"])
def state_dtype(request):
    return request.param
