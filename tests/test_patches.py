"""What an optimizer in one process changes in torch."""

from tests.processes import run_script


def test_one_process_patches_only_the_move_to_shared_memory():
    script = """
        import sys

        import torch
        import torch.distributed.algorithms.join

        def functions():
            modules = [m for name, m in sys.modules.items() if name.split(".")[0] == "torch"]
            classes = [v for m in modules for v in vars(m).values() if issubclass(type(v), type)]
            owners = {id(each): each for each in modules + classes}
            return {
                (number, f"{owner.__name__}.{name}"): value
                for number, owner in owners.items()
                for name, value in vars(owner).items()
                if callable(value) or issubclass(type(value), (property, classmethod))
            }

        # torch patches itself when its first optimizer is built and used.
        torch.optim.SGD([torch.ones(1)]).step()
        before = functions()

        import gradweld as gw

        model = torch.nn.Linear(2, 2)
        for opt in gw.Optimizer(model, [gw.adamw()]), gw.optim.Adam(model.parameters()):
            model(torch.ones(2)).sum().backward()
            opt.step()
            opt.zero_grad()
            opt.backward(model(torch.ones(2)).sum(), weight=3)
            opt.step()
            opt.zero_grad()
            opt.load_state_dict(opt.state_dict())

        after = functions()
        print(*sorted(key[1] for key, value in before.items() if after.get(key) is not value))
    """

    patched = run_script(script).split()

    assert patched == ["UntypedStorage._share_fd_cpu_", "UntypedStorage._share_filename_cpu_"]
