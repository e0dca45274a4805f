import pytest

from tests.gradients.parts import SCALES, Parts


@pytest.fixture(params=["gradweld", "drop-in", "torch"])
def kind(request):
    return request.param


@pytest.fixture(params=SCALES, ids=["unscaled", "fixed", "growing"])
def parts(request, kind):
    return Parts(kind, loss_scale=request.param)


def zero_through_data(opt, module):
    for p in module.parameters():
        if p.grad is not None:
            p.grad.data.zero_()


CLEARINGS = {
    "opt.zero_grad()": lambda opt, module: opt.zero_grad(),
    "opt.zero_grad(False)": lambda opt, module: opt.zero_grad(set_to_none=False),
    "module.zero_grad()": lambda opt, module: module.zero_grad(),
    "module.zero_grad(False)": lambda opt, module: module.zero_grad(set_to_none=False),
    "grad.data.zero_()": zero_through_data,
}


@pytest.fixture(params=CLEARINGS)
def clear(request):
    return CLEARINGS[request.param]
