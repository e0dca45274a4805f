"""gradweld's Trainer beside the stock one, in mixed precision, on a Llama that is made here."""

import tempfile
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from gradweld.tools.selfcheck import model
from gradweld.tools.selfcheck.parts import Checks, Figures, skipped


def checks(device: torch.device) -> Checks:
    if not (find_spec("transformers") and find_spec("accelerate")):
        return {"Trainer": skipped("transformers or accelerate is not installed")}
    fp16 = partial(_check, device, "fp16") if device.type == "cuda" else skipped("it needs CUDA")
    return {"bf16": partial(_check, device, "bf16"), "fp16": fp16}


def _check(device: torch.device, precision: str) -> Figures:
    import transformers

    from gradweld.integrations.transformers import Trainer

    (start, ours), (_, stock) = (
        _trained(kind, device, precision) for kind in (Trainer, transformers.Trainer)
    )
    # The two scale their losses at different points, so 16-bit activations round differently.
    return {"error": model.error(ours, stock, start), "limit": 5e-2}


def _trained(kind: Any, device: torch.device, precision: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights before and after."""
    import transformers

    rows = torch.cat([model.batch(step, torch.device("cpu")) for step in range(8)])
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config: Any = {"vocab_size": int(rows.max()) + 1, "num_attention_heads": 2, **sizes}
    torch.manual_seed(0)
    net = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config))
    start = model.weights(net)

    class OnOneDevice(transformers.TrainingArguments):
        """With several GPUs, Trainer would use DataParallel."""

        @property
        def n_gpu(self) -> int:
            return min(int(super().n_gpu), 1)

    with tempfile.TemporaryDirectory() as folder:
        options: Any = {precision: True, "report_to": [], "save_strategy": "no"}
        options |= {"learning_rate": 1e-2, "adam_epsilon": 1e-4, "use_cpu": device.type == "cpu"}
        options |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
        arguments = OnOneDevice(folder, num_train_epochs=1, **options)
        kind(net, arguments, train_dataset=[{"input_ids": r, "labels": r} for r in rows]).train()
    return start, model.weights(net)
