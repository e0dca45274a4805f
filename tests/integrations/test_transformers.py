import math

import pytest
import torch
import transformers as hf
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

import gradweld as gw
from gradweld.integrations.transformers import Trainer
from tests.integrations import ranks, task
from tests.integrations.task import CLIP, RULES, WINDOW, assert_near, assert_trained, plain_torch
from tests.models import flat

# The models are fp64, but take their losses in fp32.
TOLERANCE = 2e-6
WORDS, ROWS = 17, 2
SMALL = {
    "vocab_size": WORDS,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
BERT = {"intermediate_size": 8, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def gpt2():
    config = hf.GPT2Config(**SMALL, n_positions=16, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    return hf.GPT2LMHeadModel(config)


def bart_decoder():
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
    return hf.BartForCausalLM(hf.BartConfig(vocab_size=WORDS, d_model=8, dropout=0, **sizes))


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=WORDS, dropout_rate=0, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config)


def bert(head, **config):
    return lambda: getattr(hf, f"BertFor{head}")(hf.BertConfig(**SMALL, **BERT, **config))


def tokens(ids):
    return {"labels": ids}


# Each kind of model, with the labels of one example.
KINDS = {
    "gpt2": (gpt2, tokens),
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, intermediate_size=8)), tokens),
    "bart decoder": (bart_decoder, tokens),
    "t5": (t5, tokens),
    "masked": (bert("MaskedLM"), lambda ids: {"labels": ids.masked_fill(ids % 2 == 0, -100)}),
    "classifier": (bert("SequenceClassification"), lambda ids: {"labels": ids[0] % 2}),
    "regression": (bert("SequenceClassification", num_labels=1), lambda x: {"labels": x[0] / 16.0}),
    "answers": (
        bert("QuestionAnswering"),
        lambda ids: {"start_positions": ids[0] % 2, "end_positions": ids[1] % 2},
    ),
}


def make_model(kind="gpt2"):
    torch.manual_seed(0)
    return KINDS[kind][0]().double()


def examples(kind="gpt2"):
    """Two full windows, and one of two micro-batches, of which a lone process's last is short."""
    generator = torch.Generator().manual_seed(0)
    count = ROWS * ranks.size() * (2 * WINDOW + 2) - (ranks.size() == 1)
    lengths = torch.randint(2, 17, (count,), generator=generator)
    if kind == "answers":
        # Its softmax runs over the padding too, so the loss itself would depend on the split.
        lengths.fill_(8)
    rows = [torch.randint(2, WORDS, (int(n),), generator=generator) for n in lengths]
    return [
        {"input_ids": ids, "attention_mask": torch.ones_like(ids), **KINDS[kind][1](ids)}
        for ids in rows
    ]


def collate(rows):
    def stacked(key, values):
        if values[0].ndim == 0:
            return torch.stack(values).to(torch.promote_types(values[0].dtype, torch.long))
        return pad_sequence(values, batch_first=True, padding_value=-100 * (key == "labels"))

    batch = {key: stacked(key, [row[key] for row in rows]) for key in rows[0]}
    return {key: v.double() if v.is_floating_point() else v for key, v in batch.items()}


def whole_batches(data):
    size = ROWS * WINDOW * ranks.size()
    return [collate(data[start : start + size]) for start in range(0, len(data), size)]


def own_loss(model, batch):
    return model(**batch).loss


def expect(rule, kind="gpt2", batches=None, loss=own_loss, **how):
    batches = whole_batches(examples(kind)) if batches is None else batches
    return plain_torch(rule, batches, model=make_model(kind), loss=loss, **how)


def expect_full():
    return expect("adamw", clip=task.by_norm, schedule=task.halving)


def settings(folder, **arguments):
    defaults = {
        "output_dir": str(folder),
        "use_cpu": True,
        "num_train_epochs": 1,
        "per_device_train_batch_size": ROWS,
        "gradient_accumulation_steps": WINDOW,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    return defaults | arguments


def build(folder, recipe, kind="gpt2", *, host=Trainer, given=None, options=None, **arguments):
    """`recipe` is for `optimizers=`: a list, a function that makes an optimizer, or None."""
    task.reset_accelerate()
    model = make_model(kind)
    if recipe is not None:
        recipe = recipe(model) if callable(recipe) else gw.Optimizer(model, recipe, **options or {})
    keywords = {
        "model": model,
        "args": hf.TrainingArguments(**settings(folder, **arguments)),
        "data_collator": collate,
        "train_dataset": examples(kind),
        "eval_dataset": examples(kind)[:2],
        "optimizers": (recipe, None),
    }
    trainer = host(**keywords | (given or {}))
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def train(*args, resume=None, **kwargs):
    trainer = build(*args, **kwargs)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


BARE = {"max_grad_norm": 0, "lr_scheduler_type": "constant"}


def logged(trainer, key):
    return [row[key] for row in trainer.state.log_history if key in row]


def loss_at(weights, batch):
    model = make_model()
    torch.nn.utils.vector_to_parameters(weights, model.parameters())
    return own_loss(model, batch).item()


def exported(folder):
    return flat(hf.GPT2LMHeadModel.from_pretrained(folder, dtype=torch.float64))


@pytest.mark.parametrize(("rule", "kind"), [("adamw", "gpt2"), *(("sgd", kind) for kind in KINDS)])
def test_ragged_batches_and_a_short_last_window_give_the_big_batch(rule, kind, tmp_path):
    trainer = train(tmp_path, [RULES[rule].ours()], kind, **BARE)
    assert_trained(trainer.model, expect(rule, kind), TOLERANCE)
    first = own_loss(make_model(kind), whole_batches(examples(kind))[0]).item()
    assert logged(trainer, "loss")[0] == pytest.approx(first, rel=1e-5)


def test_a_micro_batch_without_labels_adds_nothing(tmp_path):
    data = examples()
    for row in data[:ROWS]:
        row["labels"] = torch.full_like(row["labels"], -100)
    trainer = train(tmp_path, [RULES["sgd"].ours()], given={"train_dataset": data}, **BARE)
    assert_trained(trainer.model, expect("sgd", batches=whole_batches(data)), TOLERANCE)


def test_a_loss_function_with_a_weight_of_its_own(tmp_path):
    def per_example(outputs, labels, num_items_in_batch):
        logits = outputs.logits[:, :-1].flatten(0, 1)
        return cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum") / num_items_in_batch

    def whole(model, batch):
        return per_example(model(**batch), batch["labels"], len(batch["labels"]))

    given = {"compute_loss_func": per_example, "weight": lambda batch: len(batch["labels"])}
    trainer = train(tmp_path, [RULES["sgd"].ours()], given=given, **BARE)
    assert_trained(trainer.model, expect("sgd", loss=whole))


def test_it_mixes_with_seq2seq_trainer(tmp_path):
    class Mixed(Trainer, hf.Seq2SeqTrainer):
        def __init__(self, model, args, *more, **given):
            args.generation_config = None
            super().__init__(model, args, *more, **given)

    trainer = train(tmp_path, [RULES["sgd"].ours()], "t5", host=Mixed, **BARE)
    assert_trained(trainer.model, expect("sgd", "t5"), TOLERANCE)


def test_the_default_clip_gives_way_to_the_recipes(tmp_path):
    trainer = train(tmp_path, [gw.clip_norm(1e9), RULES["sgd"].ours()], "regression")
    expected = expect("sgd", "regression", schedule=lambda n: 1 - n / 3)
    assert max(expected.norms) > 1
    assert_trained(trainer.model, expected, TOLERANCE)


def test_the_hosts_clip_and_schedule_stay_where_the_recipe_has_none(tmp_path):
    scaled = {"loss_scale": 1024}
    trainer = train(tmp_path, [RULES["sgd"].ours()], options=scaled, max_grad_norm=CLIP)
    expected = expect("sgd", clip=task.by_norm, schedule=lambda n: 1 - n / 3)
    assert_trained(trainer.model, expected, TOLERANCE)
    assert logged(trainer, "grad_norm") == pytest.approx(expected.norms, rel=1e-5)


def test_a_full_recipe_is_averaged_and_logged(tmp_path):
    trainer = train(tmp_path, task.full_recipe(), eval_strategy="steps", eval_steps=1)
    expected, held_out = expect_full(), collate(examples()[:2])
    assert_trained(trainer.model, expected, TOLERANCE)
    assert logged(trainer, "learning_rate") == pytest.approx([0.1, 0.05, 0.025])
    for key in ("grad_norm", "gradweld/grad_norm"):
        assert logged(trainer, key) == pytest.approx(expected.norms, rel=1e-5)
    counts = [int(b["labels"][:, 1:].ne(-100).sum()) for b in whole_batches(examples())]
    assert logged(trainer, "gradweld/weight") == counts

    for use_averaged, weights in ((True, expected.averaged), (False, expected.live)):
        trainer.use_averaged = use_averaged
        trainer.save_model(tmp_path / str(use_averaged))
        trainer.accelerator.wait_for_everyone()
        assert_near(exported(tmp_path / str(use_averaged)), weights, expected.start, TOLERANCE)
        if ranks.size() == 1:
            loss = loss_at(weights, held_out)
            assert trainer.evaluate()["eval_loss"] == pytest.approx(loss, rel=1e-5)


def test_resume_is_exact(tmp_path):
    how = {"save_strategy": "steps", "save_steps": 1, "options": {"loss_scale": "dynamic"}}
    unbroken = train(tmp_path / "a", task.full_recipe(), **how)
    unbroken.accelerator.wait_for_everyone()
    resumed, steps = build(tmp_path / "b", task.full_recipe(), **how), []
    resumed.optimizer.register_step_post_hook(lambda *_: steps.append(1))
    resumed.train(resume_from_checkpoint=tmp_path / "a/checkpoint-1")
    # A run from the start would end with the same weights.
    assert len(steps) == unbroken.state.global_step - 1
    assert torch.equal(flat(resumed.model), flat(unbroken.model))
    with resumed.optimizer.averaged(), unbroken.optimizer.averaged():
        assert torch.equal(flat(resumed.model), flat(unbroken.model))


@pytest.mark.parametrize("save_only_model", [False, True])
def test_the_model_that_scored_best_is_loaded_and_exported(save_only_model, tmp_path):
    ranking = iter([1, 3, 2])
    trainer = train(
        tmp_path,
        task.full_recipe(),
        given={"compute_metrics": lambda _: {"score": next(ranking, 0)}},
        **dict.fromkeys(("eval_strategy", "save_strategy"), "steps"),
        **dict.fromkeys(("eval_steps", "save_steps"), 1),
        load_best_model_at_end=True,
        metric_for_best_model="score",
        save_only_model=save_only_model,
    )
    trainer.save_model(tmp_path / "best")
    trainer.accelerator.wait_for_everyone()
    batches = whole_batches(examples())[:2]
    expected = expect("adamw", batches=batches, clip=task.by_norm, schedule=task.halving)
    for weights in flat(trainer.model), exported(tmp_path / "best"):
        assert_near(weights, expected.averaged, expected.start, TOLERANCE)
    assert trainer.evaluate()["eval_loss"] == logged(trainer, "eval_loss")[1]


def test_a_checkpoint_of_weights_alone_holds_the_average(tmp_path):
    train(tmp_path, task.full_recipe(), save_strategy="epoch", save_only_model=True)
    expected = expect_full()
    assert_near(exported(tmp_path / "checkpoint-3"), expected.averaged, expected.start, TOLERANCE)


def test_a_skipped_step_moves_neither_schedule_nor_average(tmp_path):
    class Poisoned(Trainer):
        def compute_loss(self, *args, **kwargs):
            bad = self.state.global_step == 0 and ranks.rank() == 0
            return super().compute_loss(*args, **kwargs) * (math.inf if bad else 1)

    recipe, options = [RULES["sgd"].ours(), gw.ema(0.5, debias=False)], {"loss_scale": "dynamic"}
    trainer = train(tmp_path, recipe, host=Poisoned, options=options, max_grad_norm=0)
    expected = expect("sgd", batches=whole_batches(examples())[1:], schedule=lambda n: 1 - n / 3)
    assert_trained(trainer.model, expected, TOLERANCE)
    with trainer.optimizer.averaged():
        assert_near(flat(trainer.model), expected.averaged, expected.start, TOLERANCE)
    assert logged(trainer, "gradweld/skips") == [1, 1, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_grad_norm": 0.5}, "max_grad_norm=0.5 would clip again"),
        ({"lr_scheduler_type": "cosine"}, "so would lr_scheduler_type='cosine'"),
        ({"warmup_steps": 10}, "so would warmup_steps=10"),
        ({"lr_scheduler_kwargs": {"power": 2}}, "lr_scheduler_kwargs would do nothing"),
    ],
)
def test_refusals(arguments, message, tmp_path):
    with pytest.raises(gw.RecipeError, match=message):
        build(tmp_path, task.full_recipe(), **arguments)


def test_updates_in_the_backward_pass_need_the_hosts_clip_off(tmp_path):
    how = {"options": {"update_in_backward": True}, "gradient_accumulation_steps": 1}
    with pytest.raises(gw.RecipeError, match=r"no gradient for max_grad_norm=1\.0"):
        build(tmp_path, [RULES["sgd"].ours()], **how)
    rows = {"per_device_train_batch_size": ROWS * WINDOW}
    trainer = train(tmp_path, [RULES["sgd"].ours()], **how, **rows, **BARE)
    assert_trained(trainer.model, expect("sgd"), TOLERANCE)


def test_without_the_adapter_the_result_is_torchs(tmp_path):
    def result(make):
        return flat(train(tmp_path, make, host=hf.Trainer, max_grad_norm=CLIP).model)

    start = flat(make_model())
    drop_in = result(lambda model: gw.optim.AdamW(model.parameters(), lr=0.1, eps=1e-3))
    assert_near(drop_in, result(lambda m: RULES["adamw"].torchs(m.parameters())), start, TOLERANCE)
    recipe = result([RULES["sgd"].ours()])
    assert_near(recipe, result(lambda m: RULES["sgd"].torchs(m.parameters())), start, TOLERANCE)


def on_each_rank(folder):
    for kind in ("gpt2", "llama", "classifier"):
        test_ragged_batches_and_a_short_last_window_give_the_big_batch("sgd", kind, folder)
    test_a_micro_batch_without_labels_adds_nothing(folder)
    test_a_loss_function_with_a_weight_of_its_own(folder)
    test_the_hosts_clip_and_schedule_stay_where_the_recipe_has_none(folder)
    test_a_full_recipe_is_averaged_and_logged(folder)
    test_resume_is_exact(folder)
    test_the_model_that_scored_best_is_loaded_and_exported(False, folder / "best")
    test_a_skipped_step_moves_neither_schedule_nor_average(folder)
    test_without_the_adapter_the_result_is_torchs(folder)


@pytest.mark.variant
@pytest.mark.lengthy
def test_on_two_processes(tmp_path):
    ranks.launch(__name__, tmp_path)
