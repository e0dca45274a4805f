"""Each kind of loss under accumulation, against the stock Trainer on one whole batch."""

from typing import NamedTuple

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

from gradweld.integrations.transformers import Trainer
from tests.integrations import ranks, task
from tests.integrations import test_transformers as causal
from tests.integrations.task import assert_near
from tests.integrations.test_transformers import BARE, TOLERANCE, logged, settings
from tests.models import flat

LENGTH, CLASSES = 12, 5
# Of the labels. In the second micro-batch of 2 their number is that of the rows.
LENGTHS = (5, 2, 1, 1, 4, 6, 3, 2)


def examples(count):
    generator = torch.Generator().manual_seed(0)
    return [
        {
            "x": torch.randn(LENGTH, 3, generator=generator, dtype=torch.float64),
            "labels": (1 + torch.arange(LENGTH) % 4).masked_fill(torch.arange(LENGTH) >= n, -100),
        }
        for n in LENGTHS[:count]
    ]


def each_token(logits, labels):
    return F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")


def each_row(logits, labels):
    return each_token(logits, labels).sum(1) / labels.ne(-100).sum(1)


def token_mean(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def ctc(reduction):
    def loss(logits, labels):
        scores, frames = logits.log_softmax(-1).transpose(0, 1), [LENGTH] * len(labels)
        counts = labels.ne(-100).sum(1)
        return F.ctc_loss(scores, labels[labels > 0], frames, counts.tolist(), reduction=reduction)

    return loss


def masked_mean(logits, labels):
    return each_token(logits, labels).sum() / labels.ne(-100).sum()


LOSSES = {
    "ctc mean": ctc("mean"),
    "ctc sum": ctc("sum"),
    "rows": lambda *data: each_row(*data).mean(),
    "rows by division": lambda *data: each_token(*data).sum() / len(data[1]),
    "one class for each row": lambda x, y: F.cross_entropy(x.mean(1), y.ne(-100).sum(1) % 2),
    "many classes for each row": lambda x, y: F.binary_cross_entropy_with_logits(
        x[..., 0], y.gt(0).double()
    ),
    "positions": lambda *data: each_token(*data).flatten().mean(),
    "tokens": token_mean,
    "smoothed tokens": lambda *data: token_mean(*data, label_smoothing=0.1),
    "shifted tokens": lambda x, y: token_mean(x[:, :-1], y[:, 1:]),
    "masked tokens": masked_mean,
    "selected tokens": lambda x, y: each_token(x, y)[y > 0].mean(),
    "two token means": lambda x, y: 0.3 * token_mean(x, y) + 0.7 * masked_mean(2 * x, y),
    "summed tokens": lambda *data: token_mean(*data, reduction="sum"),
}


class Net(nn.Module):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.loss = nn.Linear(3, CLASSES).double(), loss

    def forward(self, x, labels=None):
        logits = self.head(x)
        return {"logits": logits} if labels is None else {"loss": self.loss(logits, labels)}


class Run(NamedTuple):
    weights: torch.Tensor
    loss: float


def run(folder, host, model, data, *, window, rows=2, given=None, **arguments):
    """One update. A window of None is the whole batch."""
    task.reset_accelerate()
    if window is None:
        # Each rank takes the mean over a copy of the whole batch.
        data, rows, window = data * ranks.size(), len(data), 1
        arguments["average_tokens_across_devices"] = False
    sizes = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": window}
    arguments = settings(folder, optim="sgd", learning_rate=0.1, **sizes | BARE | arguments)
    trainer = host(model, hf.TrainingArguments(**arguments), train_dataset=data, **given or {})
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train()
    assert trainer.state.global_step == 1
    return Run(flat(model), logged(trainer, "loss")[0])


def assert_alike(ours, stock, start, tolerance=1e-10):
    assert_near(ours.weights, stock.weights, flat(start), tolerance)
    assert ours.loss == pytest.approx(stock.loss, rel=1e-5)


def net(loss, takes_count=False):
    model = Net(loss)
    if takes_count:
        # As transformers' models do, many of which ignore the count.
        model.accepts_loss_kwargs = True
        model.register_forward_pre_hook(
            lambda _, args, given: (args, {key: given[key] for key in ("x", "labels")}),
            with_kwargs=True,
        )
    return model


def window_for(data):
    return -(-len(data) // (2 * ranks.size()))


@pytest.mark.sampled
@pytest.mark.parametrize("takes_count", [False, True])
@pytest.mark.parametrize("name", LOSSES)
def test_a_models_loss_gives_the_big_batch(name, takes_count, tmp_path):
    # One process has a short last micro-batch.
    data, loss = examples(6 + ranks.size()), LOSSES[name]
    ours = run(tmp_path, Trainer, net(loss, takes_count), data, window=window_for(data))
    assert_alike(ours, run(tmp_path, hf.Trainer, net(loss), data, window=None), net(loss))


@pytest.mark.parametrize("name", ["ctc mean", "rows", "one class for each row", "tokens"])
def test_so_it_does_in_single_rows_and_for_an_optimizer_that_is_not_ours(name, tmp_path):
    def trained(host, window):
        model = net(LOSSES[name])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        given = {"optimizers": (optimizer, None)}
        return run(tmp_path, host, model, examples(4), window=window, rows=1, given=given)

    assert_alike(trained(Trainer, 4), trained(hf.Trainer, None), net(None))


def loop_over_rows(logits, labels):
    return sum(F.cross_entropy(x, y) for x, y in zip(logits, labels, strict=True))


class Hidden(torch.autograd.Function):
    """As compiled code does, it shows nothing of what is below it."""

    forward = backward = staticmethod(lambda _, value: value.clone())


# Each gets the logits, the labels, `num_items_in_batch` and the number of micro-batches.
SHARES = {
    "by the count": lambda x, y, count, k: each_token(x, y).sum() / count,
    "hidden": lambda x, y, count, k: Hidden.apply(each_token(x, y).sum() / count),
    "a mean's share": lambda x, y, count, k: token_mean(x, y) * y.gt(0).sum() / count,
    "by the window": lambda x, y, count, k: each_row(x, y).mean() / k,
    "two by the window": lambda x, y, count, k: (each_row(x, y).mean() + x.mean()) / k,
    "by all rows": lambda x, y, count, k: each_row(x, y).sum() / (len(y) * k),
    "a sum of means": lambda x, y, count, k: loop_over_rows(x, y),
}


@pytest.mark.sampled
@pytest.mark.parametrize("in_subclass", [False, True])
@pytest.mark.parametrize("name", SHARES)
def test_a_loss_that_is_a_share_of_its_window_stays_one(name, in_subclass, tmp_path):
    def trained(host, window):
        def loss(outputs, labels, num_items_in_batch):
            return SHARES[name](outputs["logits"], labels, num_items_in_batch, window or 1)

        class Own(host):
            def compute_loss(self, model, inputs, num_items_in_batch):
                return loss(model(inputs["x"]), inputs["labels"], num_items_in_batch)

        model, given = net(None), {"compute_loss_func": loss}
        if in_subclass:
            host, given, model.accepts_loss_kwargs = Own, {}, True
        return run(tmp_path, host, model, examples(4 * ranks.size()), window=window, given=given)

    assert_alike(trained(Trainer, 2), trained(hf.Trainer, None), net(None))


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y: Hidden.apply(each_row(x, y).mean()),
        lambda x, y: (each_row(x, y) / len(y)).sum(),
        lambda x, y: loop_over_rows(x, y) / len(y),
        lambda x, y: token_mean(x, y) * y.gt(0).sum() / len(y),
    ],
    ids=["hidden", "a sum of parts", "a loop", "a mean times its count"],
)
@pytest.mark.parametrize("rows", [1, 2])
def test_a_mean_over_rows_stays_exact_however_it_is_written(loss, rows, tmp_path):
    ours = run(tmp_path, Trainer, net(loss), examples(4), window=4 // rows, rows=rows)
    assert_alike(ours, run(tmp_path, hf.Trainer, net(loss), examples(4), window=None), net(loss))


def test_a_saved_tensor_is_unpacked_only_by_the_backward_pass(tmp_path):
    class Offloading(Trainer):
        def training_step(self, *args):
            with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach()], list.pop):
                return super().training_step(*args)

    loss = LOSSES["many classes for each row"]
    ours = run(tmp_path, Offloading, net(loss), examples(4), window=2)
    assert_alike(ours, run(tmp_path, hf.Trainer, net(loss), examples(4), window=None), net(loss))


def test_a_subclass_that_runs_a_batch_twice_gets_the_sum(tmp_path):
    def trained(host, window):
        class Twice(host):
            def training_step(self, *args):
                return super().training_step(*args) + super().training_step(*args)

        return run(tmp_path, Twice, net(token_mean), examples(4), window=window)

    assert_alike(trained(Trainer, 2), trained(hf.Trainer, None), net(None))


def test_the_graph_is_read_without_a_value_from_the_device(tmp_path, monkeypatch):
    """The meta device has none to give."""
    arguments, weights = hf.TrainingArguments(**settings(tmp_path)), []
    trainer = Trainer(net(LOSSES["two token means"], True), arguments)
    monkeypatch.setattr(type(arguments), "device", torch.device("meta"))
    monkeypatch.setattr(type(trainer.accelerator), "backward", lambda _, x: weights.append(x))
    batch = {key: value[None].to("meta") for key, value in examples(1)[0].items()}
    _, count = trainer.get_batch_samples(iter([batch, batch]), 2, arguments.device)
    trainer.current_gradient_accumulation_steps = 2
    assert trainer.training_step(trainer.model.to("meta"), batch, count).is_meta
    assert len(weights) == 1


def wav2vec2(reduction):
    torch.manual_seed(0)
    layers = {"conv_dim": (4,), "conv_stride": (2,), "conv_kernel": (2,), "layerdrop": 0}
    dropouts = ("hidden", "activation", "attention", "feat_proj", "final")
    config = hf.Wav2Vec2Config(
        **causal.SMALL | layers | {f"{name}_dropout": 0 for name in dropouts},
        intermediate_size=8,
        num_conv_pos_embeddings=2,
        num_conv_pos_embedding_groups=1,
        mask_time_prob=0,
        ctc_loss_reduction=reduction,
        ctc_zero_infinity=True,
    )
    return hf.Wav2Vec2ForCTC(config).double()


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_wav2vec2(reduction, tmp_path):
    data = [{"input_values": row["x"].flatten(), "labels": row["labels"]} for row in examples(5)]
    ours = run(tmp_path, Trainer, wav2vec2(reduction), data, window=3)
    stock = run(tmp_path, hf.Trainer, wav2vec2(reduction), data, window=None)
    assert_alike(ours, stock, wav2vec2(reduction), TOLERANCE)


class PerExample:
    loss_is_scaled_for_ga = False

    def compute_loss(self, model, inputs, **_):
        return each_row(model(**inputs).logits[:, :-1], inputs["labels"][:, 1:]).mean()


class CountingRows:
    def _get_num_items_in_batch(self, batches, device):
        return torch.tensor(sum(len(batch["labels"]) for batch in batches))


class Logging:
    def compute_loss(self, *args, **keywords):
        return super().compute_loss(*args, **keywords)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("kind", "mixin", "arguments"),
    [
        ("llama", PerExample, {}),
        ("llama", CountingRows, {}),
        *((kind, Logging, {}) for kind in ("llama", "t5", "masked", "classifier", "answers")),
        *((kind, object, {"label_smoothing_factor": 0.2}) for kind in ("llama", "masked")),
    ],
)
def test_subclasses_and_options_on_transformers_models(kind, mixin, arguments, tmp_path):
    def trained(host, window):
        host = host if mixin is object else type("Mixed", (mixin, host), {})
        model, data = causal.make_model(kind), causal.examples(kind)[:5]
        given = {"data_collator": causal.collate}
        return run(tmp_path, host, model, data, window=window, given=given, **arguments)

    stock = trained(hf.Trainer, None)
    assert_alike(trained(Trainer, 3), stock, causal.make_model(kind), TOLERANCE)


def test_a_head_of_transformers_needs_no_evidence(tmp_path):
    def trained(host, window):
        model = causal.make_model("masked")
        model.register_forward_hook(lambda _, __, out: {"loss": Hidden.apply(out.loss)})
        data, given = causal.examples("masked")[:5], {"data_collator": causal.collate}
        return run(tmp_path, host, model, data, window=window, given=given)

    assert_alike(trained(Trainer, 3), trained(hf.Trainer, None), causal.make_model("masked"), 2e-6)


def on_each_rank(folder):
    for name in ("ctc mean", "ctc sum", "tokens"):
        for takes_count in (False, True):
            test_a_models_loss_gives_the_big_batch(name, takes_count, folder)
    for in_subclass in (False, True):
        test_a_loss_that_is_a_share_of_its_window_stays_one("by the count", in_subclass, folder)


@pytest.mark.slow
def test_on_two_processes(tmp_path):
    ranks.launch(__name__, tmp_path)
