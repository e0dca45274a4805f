"""What an average gives when it is told nothing but its decay."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import gradweld as gw
from gradweld.integrations._adapter import Adapter
from tests.averages.nets import assert_close, normed_net, run
from tests.checkpoint.ways import carry
from tests.models import assert_identical, batch, flat, make_net, randn


def mean_of(history, decay):
    """Each entry of these state dicts, with shares that fall by `decay` and add up to 1."""
    shares = [decay**age for age in range(len(history))][::-1]
    return {
        key: sum(share * each[key] for share, each in zip(shares, history, strict=True))
        / sum(shares)
        if last.is_floating_point()
        else last
        for key, last in history[-1].items()
    }


def record(model, opt, steps):
    history = []
    for step in range(steps):
        run(model, opt, [step])
        history.append(copy.deepcopy(model.state_dict()))
    return history


@pytest.mark.parametrize("decay", [0.0, 0.5, 0.999, 1.0])
def test_it_is_a_mean_of_the_trained_weights_and_their_statistics(decay, backend, device):
    model = normed_net(device=device)
    model.register_buffer("tally", torch.zeros(1, dtype=torch.float64, device=device))
    opt = gw.Optimizer(model, [gw.sgd(0.1), gw.ema(decay)], backend=backend)

    history = record(model, opt, 5)
    model.tally += 1

    # A decay of 1 gives no update a share, and then the weights themselves are the answer.
    wanted = mean_of(history, decay % 1) | {"tally": model.tally}
    torch.testing.assert_close(opt.averaged_state_dict(), wanted, rtol=1e-10, atol=1e-13)


@pytest.mark.parametrize(("on", "follow"), [(gw.matrices, True), ("0.*", True), ("4.*", False)])
def test_statistics_go_with_the_layer_before_them(on, follow):
    model = normed_net()
    opt = gw.Optimizer(model, [gw.sgd(0.1), gw.ema(0.5, on=on)])

    history = record(model, opt, 3)

    wanted = mean_of(history, 0.5) if follow else history[-1]
    torch.testing.assert_close(opt.averaged_state_dict()["1.running_var"], wanted["1.running_var"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("way", ["nested", "flat"])
class TestStatisticsInADistributedCheckpoint:
    recipe = gw.sgd(0.1), gw.ema(0.5)

    def assert_arrive(self, way, source, target, **options):
        carry(way, source, target, **options)
        ours, theirs = (opt.averaged_state_dict()["1.running_var"] for _, opt in (source, target))
        assert_identical(ours, theirs)

    @pytest.mark.parametrize("change", ["an earlier stage", "a frozen head"])
    def test_they_do_not_depend_on_other_layers(self, change, way):
        model, other = normed_net(), normed_net()
        run(model, opt := gw.Optimizer(model, self.recipe), 3)
        other = other[:3] if change == "an earlier stage" else other
        frozen = [gw.freeze("4.*")] * (change == "a frozen head")

        target = other, gw.Optimizer(other, [frozen, self.recipe])
        self.assert_arrive(way, (model, opt), target, strict=False)

    @pytest.mark.parametrize("is_repeated", [False, True])
    def test_they_follow_their_layer_when_it_starts_to_train(self, is_repeated, way):
        model, other = normed_net(), normed_net()
        model[1:].requires_grad_(False), other[1:].requires_grad_(not is_repeated)
        source, target = ((each, gw.Optimizer(each, self.recipe)) for each in (model, other))
        run(*source, 2)
        model.requires_grad_(True), other.requires_grad_(True)
        run(*source, 2)

        self.assert_arrive(way, source, target)


def test_a_groups_record_does_not_list_each_layers_statistics():
    """A flattened checkpoint copies it for every parameter."""

    def size(layers):
        model = nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(layers)))
        return len(
            repr(
                gw.Optimizer(model, [gw.sgd(), gw.ema(0.9)]).state_dict()["param_groups"][0][
                    "gradweld_rule"
                ]
            )
        )

    assert size(100) < 1.1 * size(10)


def in_format_1(saved):
    for group in saved["param_groups"]:
        group["gradweld"]["format"], group["gradweld_rule"]["int8"] = 1, []
    return saved


def test_a_stored_run_leaves_the_teachers_statistics_alone():
    model, teacher = normed_net(), normed_net().eval()
    old = gw.Optimizer(model, [gw.sgd(0.1), gw.ema(0.8, buffers=False, into=teacher)])
    run(model, old, 2)
    resumed, other = normed_net(), normed_net().eval()
    opt = teach(resumed, other)

    resumed.load_state_dict(model.state_dict())
    opt.load_state_dict(in_format_1(old.state_dict()))

    assert_identical(other.state_dict(), teacher.state_dict())


def test_a_stored_run_leaves_the_statistics_of_every_entry_live():
    def build(**options):
        model = normed_net().append(nn.BatchNorm1d(5).double())
        averages = (gw.ema(0.5, on=on, **options) for on in (["0.*", "1.*"], ["4.*", "5.*"]))
        return model, gw.Optimizer(model, [gw.sgd(0.1), *averages])

    run(*(old := build(buffers=False)), 2)
    model, opt = build()

    opt.load_state_dict(in_format_1(old[1].state_dict()))
    run(model, opt, 2)

    for name, live in model.named_buffers():
        assert_identical(opt.averaged_state_dict()[name], live)


def test_a_model_without_statistics_has_no_observer():
    assert not gw.Optimizer(make_net(), [gw.sgd(), gw.ema(0.9)])._engine.observers


def test_a_state_dict_from_inside_the_block_keeps_the_average():
    model = normed_net()
    opt = gw.Optimizer(model, [gw.sgd(0.1), gw.ema(0.9)])
    run(model, opt, 3)

    with opt.averaged():
        whole, part = model.state_dict(), model[4].state_dict()

    assert_identical(dict(whole), dict(opt.averaged_state_dict()))
    assert_identical(part["bias"], whole["4.bias"])
    assert not whole["4.bias"].equal(model[4].bias)


def spectral_net(wrap):
    torch.manual_seed(0)
    return nn.Sequential(wrap(nn.Linear(8, 8)), nn.Tanh(), wrap(nn.Linear(8, 8))).double()


def train_spectral(model, opt):
    for step in range(60):
        data = randn((16, 8), step)
        opt.backward((model(data) - data.roll(1, 1)).square().mean())
        opt.step()
        opt.zero_grad()


def largest_singular_values(model):
    model.eval()(randn((1, 8), 0))
    return [torch.linalg.matrix_norm(layer.weight.detach(), 2).item() for layer in model[::2]]


WRAPS = pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, parametrizations.spectral_norm])


@WRAPS
@pytest.mark.parametrize("buffers", [None, False, True])
def test_spectral_norm_holds_for_the_averaged_weights(wrap, buffers):
    model, exported = spectral_net(wrap), spectral_net(wrap)
    opt = gw.Optimizer(model, [gw.adamw(0.03), gw.ema(0.99, buffers=buffers)])
    train_spectral(model, opt)
    live = copy.deepcopy(model.state_dict())

    exported.load_state_dict(opt.averaged_state_dict())
    with opt.averaged():
        found = largest_singular_values(model)

    assert found == pytest.approx([1, 1], abs=0.01)
    assert largest_singular_values(exported) == found
    assert_identical(model.state_dict(), live)


@WRAPS
def test_spectral_norm_holds_in_a_teacher(wrap):
    model, teacher = spectral_net(wrap), spectral_net(wrap).eval()

    train_spectral(model, gw.Optimizer(model, [gw.adamw(0.01), gw.ema(0.95, into=teacher)]))

    assert largest_singular_values(teacher) == pytest.approx([1, 1], abs=0.02)


def teach(model, teacher, start=None):
    return gw.Optimizer(model, [gw.sgd(0.1), gw.ema(0.8, start, into=teacher)])


@pytest.mark.parametrize("kind", [torch.float64, torch.float32], ids=["own memory", "a copy"])
class TestATeachersStart:
    def assert_starts_from(self, wanted, model, teacher, opt):
        run(model, opt, 1)
        torch.testing.assert_close(flat(teacher), wanted.lerp(flat(model), 0.2), rtol=0, atol=1e-7)

    def test_one_that_differs_is_kept_and_refused_before_any_write(self, kind):
        model, teacher = make_net(), make_net(kind, seed=1)
        opt = teach(model, teacher)

        with pytest.raises(gw.RecipeError, match=r'conv\.weight differs.*start="teacher"'):
            run(model, opt, 1)

        assert_identical(flat(teacher), flat(make_net(kind, seed=1)))
        assert_identical(flat(model), flat(make_net()))

    @pytest.mark.parametrize(("start", "seed"), [("teacher", 1), ("weights", 0)])
    def test_start_says_which_is_meant(self, start, seed, kind):
        model, teacher = make_net(), make_net(kind, seed=1)
        opt = teach(model, teacher, start)

        self.assert_starts_from(flat(make_net(seed=seed)), model, teacher, opt)

    def test_values_that_are_loaded_into_it_later_count(self, kind):
        model, teacher = make_net(), make_net(kind)
        opt = teach(model, teacher)
        teacher.load_state_dict(make_net(seed=1).state_dict())

        self.assert_starts_from(flat(teacher), model, teacher, opt)

    @pytest.mark.parametrize("is_cast", [False, True])
    def test_a_mere_copy_follows_a_model_that_is_loaded_later(self, is_cast, kind):
        model, teacher = make_net(), make_net(kind)
        opt = teach(model, teacher)
        if is_cast:
            teacher.float() if kind is torch.float64 else teacher.double()
        model.load_state_dict(make_net(seed=1).state_dict())

        self.assert_starts_from(flat(model), model, teacher, opt)

    def test_a_loaded_state_lifts_the_refusal_and_other_dicts_keep_theirs(self, kind):
        model, teacher = make_net(), make_net(kind)
        opt = teach(model, teacher)
        run(model, opt, 2)
        early = opt.state_dict()
        early["state"] = copy.deepcopy(early["state"])
        run(model, opt, 3)
        late, wanted = opt.state_dict(), flat(teacher)

        other = teach(model, teacher)
        assert_identical(flat(teacher), wanted)
        other.load_state_dict(early)
        other.load_state_dict(late)

        self.assert_starts_from(wanted, model, teacher, other)


@pytest.mark.parametrize("use", ["eval", "idle in training mode", "run in training mode"])
def test_a_teacher_gets_the_statistics_unless_it_keeps_its_own(use):
    model, teacher = normed_net(), normed_net().train(use != "eval")
    opt = teach(model, teacher)

    for step in range(3):
        if use != "idle in training mode":
            teacher(batch(step)[0])
        own = teacher[1].running_mean.clone()
        run(model, opt, [step])

    averaged = opt.averaged_state_dict()["1.running_mean"]
    assert_identical(teacher[1].running_mean, own if use == "run in training mode" else averaged)
    assert averaged.any()


def test_a_trainer_that_restarts_its_average_leaves_the_teacher_as_it_is():
    model, teacher = normed_net(), normed_net().eval()
    opt = gw.Optimizer(model, [gw.sgd(0.1), gw.ema(0.5), gw.ema(0.8, name="taught", into=teacher)])
    run(model, opt, 3)
    wanted = copy.deepcopy(teacher.state_dict())

    Adapter(opt).restart_averages()

    assert_identical(teacher.state_dict(), wanted)
    assert_identical(opt.averaged_state_dict(), model.state_dict())


def test_a_teacher_need_not_track_statistics():
    model, teacher = normed_net(), normed_net()
    teacher[1] = nn.BatchNorm2d(4, track_running_stats=False).double()

    run(model, opt := teach(model, teacher), 2)

    assert_identical(teacher[1].weight.detach(), opt.averaged_state_dict()["1.weight"])


@pytest.mark.parametrize("start", [None, "teacher"])
def test_a_dict_from_before_the_first_step_starts_the_teachers_statistics_over(start):
    model, teacher = normed_net(), normed_net().eval()
    opt = teach(model, teacher, start)
    first, saved = copy.deepcopy(model.state_dict()), opt.state_dict()
    run(model, opt, 3)
    wanted = copy.deepcopy(teacher.state_dict())

    opt.load_state_dict(saved)
    model.load_state_dict(first)
    run(model, opt, 3)

    assert_identical(teacher.state_dict(), wanted)


def test_a_debiased_teacher_gives_its_own_statistics_no_share():
    model, teacher = normed_net(), normed_net().eval()
    opt = gw.Optimizer(model, [gw.sgd(0.1), gw.ema(0.8, debias=True, into=teacher)])
    teacher.load_state_dict(normed_net(seed=1).state_dict())

    run(model, opt, 1)

    assert_close(teacher.state_dict(), model.state_dict())


def test_statistics_that_nothing_could_update_are_refused():
    model, teacher = normed_net(), normed_net().eval()
    opt = teach(model.named_parameters(), teacher)

    with pytest.raises(gw.RecipeError, match=r"nothing would update the teacher's 1\.running_mean"):
        run(model, opt, 1)
