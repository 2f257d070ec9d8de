"""Loops in one process."""

import contextlib
import copy
import pickle

import pytest
import torch
from support import Net, adamw, bert, header, llama, llama_loss, net_loss, sample, tensors, train
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import lockstep

SGD = torch.optim.SGD


def muon_and_adamw(model):
    matrices = [p for p in model.parameters() if p.dim() == 2]
    others = [p for p in model.parameters() if p.dim() != 2]
    return [torch.optim.Muon(matrices, lr=0.02, adjust_lr_fn="match_rms_adamw"), torch.optim.AdamW(others)]


def two_groups(model):
    first, *others = model.parameters()
    return torch.optim.AdamW([{"params": [first], "lr": 0.1, "weight_decay": 0}, {"params": others}])


OPTIMIZERS = {
    "adamw": adamw,
    "fused": lambda model: adamw(model, fused=True, lr=torch.tensor(0.01)),
    "adam": lambda model: torch.optim.Adam(model.parameters(), weight_decay=0.1),
    "sgd": lambda model: SGD(model.parameters(), lr=0.1),
    "nesterov": lambda model: SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "muon": muon_and_adamw,
    "groups": two_groups,
}


@pytest.mark.parametrize("before", [0, 2], ids=["from-the-start", "in-mid-run"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_passes(trace, name, before):
    model = Net()
    optimizer = OPTIMIZERS[name](model)
    train(model, optimizer, steps=before)
    with lockstep.record(trace, model, optimizer) as recording:
        train(model, optimizer, first=before, steps=5, accumulation=3, clip=0.5)
    assert recording.report.verdict == "pass", recording.report.text
    assert (header(trace)["steps"], header(trace)["clip"]) == (3, 0.5)


def test_it_prints_the_size_first_and_the_verdict_last(trace, capsys):
    model = Net()
    optimizer = adamw(model)
    with lockstep.record(trace, model, optimizer):
        net_loss(model).backward()
        assert "KiB" in capsys.readouterr().err
        optimizer.step()
    assert capsys.readouterr().err.splitlines()[-1].lower().startswith("pass")


def test_a_schedule_and_a_clip_imported_by_name_are_seen(trace):
    model = Net()
    optimizer = adamw(model)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with lockstep.record(trace, model, optimizer):
        for step in range(3):
            optimizer.zero_grad(set_to_none=False)
            net_loss(model, step).backward()
            clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            schedule.step()
    lockstep.assert_passes(trace, require="norm")
    assert header(trace)["groups"][0]["lr"] == [0.01, 0.005, 0.0025]


def test_a_clip_that_was_asked_for_and_not_done_fails(trace):
    model = Net()
    optimizer = adamw(model)
    with lockstep.record(trace, model, optimizer, clip=0.01):
        train(model, optimizer)
    with pytest.raises(AssertionError, match="clip-skipped"):
        lockstep.assert_passes(trace)


def test_a_missing_zero_grad_fails(trace):
    model = Net()
    optimizer = adamw(model)
    with lockstep.record(trace, model, optimizer) as recording:
        for step in range(3):
            net_loss(model, step).backward()
            optimizer.step()
    assert recording.report.causes == {"gradient-not-cleared"}


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_skips_what_overflows(trace, fused):
    model = llama()
    optimizer = adamw(model, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19)
    with lockstep.record(trace, model, optimizer, steps=7):
        for step in range(7):
            with torch.autocast("cpu", torch.float16):
                loss = llama_loss(model, step)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    report = lockstep.assert_passes(trace, require="backward")
    assert 0 < len(report.json["skipped_steps"]) < 7
    assert header(trace)["precision"] == "fp16"


def test_a_loop_may_drop_a_batch_whose_loss_is_not_finite(trace):
    model = Net()
    optimizer = adamw(model)
    with lockstep.record(trace, model, optimizer):
        for step in range(4):
            optimizer.zero_grad()
            loss = net_loss(model, step) * (float("nan") if step == 1 else 1)
            loss.backward()
            if loss.isfinite():
                optimizer.step()
    assert lockstep.assert_passes(trace).json["steps"] == 3


@pytest.mark.parametrize("is_meant", [False, True])
def test_finite_gradients_that_are_thrown_away_fail_unless_that_is_meant(trace, is_meant):
    model = Net()
    optimizer = adamw(model)
    with lockstep.record(trace, model, optimizer) as recording:
        net_loss(model).backward()
        optimizer.zero_grad()
        if is_meant:
            recording.discard()
        train(model, optimizer)
    assert recording.report.verdict == ("pass" if is_meant else "fail")


@pytest.mark.parametrize("autocast, verdict", [(False, "pass"), (True, "fail")])
def test_bf16_weights_fail_only_if_mixed_precision_was_asked_for(trace, autocast, verdict):
    model = llama().bfloat16()
    optimizer = adamw(model)
    with (
        lockstep.record(trace, model, optimizer) as recording,
        torch.autocast("cpu", enabled=autocast, cache_enabled=False),
    ):
        train(model, optimizer, llama_loss)
    assert recording.report.verdict == verdict, recording.report.text
    assert ("precision-lost" in recording.report.causes) == autocast


class Odd(nn.Module):
    """It has buffers, channels last, and parameters that are frozen, empty or unused."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(11, 18)
        self.convolve = nn.Sequential(nn.Conv2d(2, 3, 2, bias=False), nn.BatchNorm2d(3), nn.Flatten())
        self.convolve.to(memory_format=torch.channels_last)
        self.frozen = nn.Linear(12, 12).requires_grad_(False)
        self.sometimes, self.never, self.shared = (nn.Linear(12, 12) for _ in range(3))
        self.empty = nn.Parameter(torch.zeros(0, 3))
        self.scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, step, reentrant):
        x = self.frozen(self.convolve(self.table(torch.randint(11, (8,))).view(8, 2, 3, 3)))
        x = self.sometimes(x) if step == 1 else x
        for _ in range(2):
            x = checkpoint(self.shared, x, use_reentrant=reentrant).tanh()
        return (x * self.scale).square().sum() + self.empty.sum()


@pytest.mark.parametrize("reentrant", [False, True])
def test_odd_parameters_pass_under_checkpointing(trace, reentrant):
    model = Odd()
    optimizer = adamw(model)
    with lockstep.record(trace, model, optimizer):
        train(model, optimizer, lambda model, _, step, __: model(step, reentrant), accumulation=2)
    lockstep.assert_passes(trace)
    assert ["grad/0/sometimes.bias" in tensors(trace, step) for step in range(3)] == [False, True, False]


def test_an_unused_parameter_moves_if_its_gradient_was_zeroed_and_kept(trace):
    model = Odd()
    optimizer = adamw(model)
    with lockstep.record(trace, model, optimizer):
        for step in range(3):
            model(step, False).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    lockstep.assert_passes(trace)
    assert not tensors(trace, 2)["grad/0/sometimes.bias"].any()


def test_closures_penalties_and_evaluation_pass(trace):
    model = Net()
    optimizer = adamw(model)

    def closure():
        optimizer.zero_grad()
        loss = net_loss(model)
        (slope,) = torch.autograd.grad(loss, model.last.weight, create_graph=True)
        (loss + slope.square().sum()).backward()

    with lockstep.record(trace, model, optimizer):
        for _ in range(3):
            optimizer.step(closure)
            with torch.no_grad(), torch.autocast("cpu"):
                net_loss(model)
    lockstep.assert_passes(trace)
    assert (header(trace)["micro_batches"], header(trace)["precision"]) == (1, "fp32")


def test_a_short_update_is_padded(trace):
    model = llama()
    optimizer = adamw(model)
    with lockstep.record(trace, model, optimizer):
        for accumulation in 2, 3, 1:
            train(model, optimizer, llama_loss, steps=1, accumulation=accumulation)
    lockstep.assert_passes(trace, require="backward")


def test_a_checkpoint_may_be_loaded_inside_the_block(trace):
    model = Net()
    optimizer = adamw(model)
    train(model, optimizer)
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    model = Net()
    optimizer = adamw(model)
    with lockstep.record(trace, model, optimizer):
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        train(model, optimizer)
    lockstep.assert_passes(trace)
    assert header(trace)["start_step"] == 3


def test_the_block_may_thaw_weights_and_copy_the_model(trace):
    model = Net()
    model.last.requires_grad_(False)
    optimizer = adamw(model)
    with lockstep.record(trace, model, optimizer):
        model.last.requires_grad_(True)
        train(model, optimizer, steps=1)
        for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
            with torch.autocast("cpu"):
                net_loss(twin).backward()
        train(model, optimizer, steps=2)
    lockstep.assert_passes(trace)
    assert header(trace)["precision"] == "fp32"
    assert "grad/0/last.bias" in tensors(trace)


def test_a_compiled_model_passes_without_a_graph_break(trace):
    graphs = []
    with torch._dynamo.config.patch(disable=False):
        model = torch.compile(Net(), backend=lambda graph, _: graphs.append(graph) or graph)
        optimizer = adamw(model)
        with lockstep.record(trace, model, optimizer, skip=1):
            train(model, optimizer, steps=4)
    lockstep.assert_passes(trace)
    assert len(graphs) == 1
    assert "weight/last.bias" in tensors(trace)


def test_a_trace_ends_where_a_setting_other_than_the_rate_changes(trace, capsys):
    model = Net()
    optimizer = SGD(model.parameters(), 0.1, momentum=0.9)
    with lockstep.record(trace, model, optimizer) as recording:
        for step, momentum in enumerate([0.8, 0.8, 0.7, 0.6]):
            net_loss(model, step).backward()
            optimizer.param_groups[0]["momentum"] = momentum
            optimizer.step()
            optimizer.zero_grad()
    assert (recording.report.verdict, header(trace)["steps"]) == ("pass", 2)
    assert "momentum went from 0.8 to 0.7" in capsys.readouterr().err


@pytest.mark.parametrize("clip", [0, 0.1])
def test_a_layer_s_norm_and_another_model_s_clip_are_no_part_of_the_recipe(trace, clip):
    model, other = Net(), Net()
    optimizer = adamw(model)
    with lockstep.record(trace, model, optimizer) as recording:
        for each in other, model:
            net_loss(each).backward()
        clip_grad_norm_(model.last.parameters(), float("inf"))
        clip_grad_norm_(other.parameters(), 0.01)
        nn.utils.clip_grad_value_(other.parameters(), 0.01)
        norm = nn.utils.get_total_norm(p.grad for p in model.parameters())
        for parameter in model.parameters() if clip else ():
            nn.utils.clip_grads_with_norm_(parameter, clip, norm)
        optimizer.step()
    assert (recording.report.verdict, header(trace)["clip"]) == ("pass", clip)


class TestScaling:
    def record(self, trace, loss_of, factor=1, **options):
        model = Net()
        optimizer = adamw(model)
        with lockstep.record(trace, model, optimizer, **options) as recording:
            train(model, optimizer, lambda *args: loss_of(recording, *args), accumulation=4, factor=factor)
        return recording.report

    def test_summed_micro_batches_fail_unless_that_is_stated(self, trace, capsys):
        assert self.record(trace, lambda _, *args: net_loss(*args), 4).causes == {"gradient-scaled"}
        assert "gradient_factor=4" in capsys.readouterr().err
        assert self.record(trace, lambda _, *args: net_loss(*args), 4, gradient_factor=4).verdict == "pass"

    def test_another_constant_belongs_to_the_loss(self, trace):
        assert self.record(trace, lambda _, *args: 0.3 * net_loss(*args)).verdict == "pass"

    def test_the_mean_of_one_number_says_nothing_of_its_scale(self, trace):
        def share_of_a_sum(_, model, *seed):
            return (model(torch.randn(3, 9)).square().sum() / 12).mean()

        assert self.record(trace, share_of_a_sum, 4).verdict == "pass"

    def test_a_sum_with_a_mean_among_its_terms_is_checked(self, trace):
        def penalised(_, model, *seed):
            return net_loss(model, *seed) + 0.1 * model.last.bias.square().sum()

        assert self.record(trace, penalised).verdict == "pass"
        assert self.record(trace, penalised, 4).causes == {"gradient-scaled"}

    @pytest.mark.parametrize(
        "loss_of",
        [
            lambda first, second, _: (first + second) / 2 / 2,
            lambda first, second, _: first / 2 + second / 2,
            lambda first, second, _: (2 * first + 0.1 * second) / 2,
            lambda first, _, output: 0.5 * output.square().mean() / 2,
        ],
    )
    def test_a_loss_s_own_constants_may_equal_the_accumulation(self, trace, loss_of):
        model = Net()
        optimizer = adamw(model)
        with lockstep.record(trace, model, optimizer) as recording:
            for index in range(2):
                loss_of(net_loss(model, index), net_loss(model, index, 1), model(torch.ones(2, 9))).backward()
            optimizer.step()
        assert recording.report.verdict == "pass", recording.report.text

    def test_a_loss_without_a_mean_is_checked_once_it_is_named(self, trace, capsys):
        def composite(_, model, *seed):
            return net_loss(model, *seed).sqrt() + model.last.bias.square().sum()

        assert self.record(trace, composite, 4).verdict == "pass"
        assert "Recording.loss" in capsys.readouterr().err
        for factor, causes in (1, set()), (4, {"gradient-scaled"}):
            assert self.record(trace, lambda r, *a: r.loss(composite(r, *a)), factor).causes == causes

    def test_a_sum_whose_gradients_are_divided_afterwards_passes_once_it_is_named(self, trace):
        model = Net()
        optimizer = adamw(model)
        with lockstep.record(trace, model, optimizer) as recording:
            for count in 3, 5:
                recording.loss(model(torch.randn(count, 9)).sum(), weight=count, is_sum=True).backward()
            for parameter in model.parameters():
                parameter.grad /= 8
            optimizer.step()
        assert recording.report.verdict == "pass", recording.report.text

    def test_a_named_loss_may_have_a_weight(self, trace):
        def weighted(recording, model, rank, step, index):
            return recording.loss(net_loss(model, step, index), weight=index + 1) * (index + 1) / 2.5

        assert self.record(trace, weighted).verdict == "pass"


def batch_of(*seed):
    return torch.utils.data.default_collate([sample(*seed, row) for row in range(2)])


class TestLanguageModels:
    def record(self, trace, loss_of, model=None, **options):
        model = model or llama()
        optimizer = adamw(model)
        with lockstep.record(trace, model, optimizer, **options) as self.recording:
            train(model, optimizer, loss_of, accumulation=2)
        return self.recording.report

    def test_a_mean_of_means_fails_unless_that_is_stated(self, trace):
        def loss_of(model, *seed):
            return model(**batch_of(*seed)).loss

        assert self.record(trace, loss_of).causes == {"micro-batches-unweighted"}
        assert self.record(trace, loss_of, weighting="equal", require=["backward"]).verdict == "pass"

    def test_a_mean_of_means_fails_if_the_loop_computes_the_cross_entropy(self, trace):
        def loss_of(model, *seed):
            ids, labels = batch_of(*seed).values()
            return nn.functional.cross_entropy(model(ids).logits[:, :-1].mT, labels[:, 1:])

        assert self.record(trace, loss_of).causes == {"micro-batches-unweighted"}

    @pytest.mark.parametrize("by_labels", [False, True])
    def test_a_masked_model_may_weigh_by_labels_or_equally(self, trace, by_labels, capsys):
        def loss_of(model, rank, step, index):
            counts = [(batch_of(step, each)["labels"] >= 0).sum() for each in range(2)]
            return model(**batch_of(step, index)).loss * (2 * counts[index] / sum(counts) if by_labels else 1)

        assert self.record(trace, loss_of, bert()).verdict == "pass"
        assert ("counts of labels differ" in capsys.readouterr().err) != by_labels

    def test_a_loop_that_computes_the_cross_entropy_may_name_its_labels(self, trace):
        def loss_of(model, *seed):
            ids = batch_of(*seed)["input_ids"]
            loss = nn.functional.cross_entropy(model(ids).logits[:, :-1].mT, ids[:, 1:])
            return self.recording.loss(loss, labels=ids)

        assert self.record(trace, loss_of, require=["backward"]).verdict == "pass"

    @pytest.mark.parametrize(
        "loss_of, model, reason",
        [
            (llama_loss, lambda: llama(attention_dropout=0.1), "dropout"),
            (llama_loss, lambda: llama("gpt_neox"), "gpt_neox"),
            (lambda m, *seed: llama_loss(m, *seed) + m.lm_head.weight.norm(), llama, "loss is not"),
            (lambda m, *seed: llama_loss(m, *seed) + llama_loss(m, 1, *seed), llama, "loss is not"),
        ],
    )
    def test_a_gap_leaves_the_update_check(self, trace, loss_of, model, reason):
        report = self.record(trace, loss_of, model())
        assert report.verdict == "pass", report.text
        assert reason in report.json["not_checked"]["backward"]

    def test_recomputing_can_be_declined(self, trace):
        assert "recompute" in self.record(trace, llama_loss, recompute=False).json["not_checked"]["backward"]

    def test_experts_pass_in_bf16_with_their_choices(self, trace):
        model = llama("mixtral", num_local_experts=4, experts_implementation="eager")
        model.gradient_checkpointing_enable()
        with torch.autocast("cpu", cache_enabled=False):
            assert self.record(trace, llama_loss, model, require=["backward"]).verdict == "pass"
        assert tensors(trace)["expert_choices/1/1"].shape == (24, 2)

    POSITIONS = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2, 0, 1, 2, 3]])
    DOCUMENTS = (POSITIONS == 0).cumsum(1)
    PADDING = (torch.arange(12) >= torch.tensor([[0], [3]])).long()
    BLOCKS = (DOCUMENTS[:, None, :, None] == DOCUMENTS[:, None, None, :]).tril()

    @pytest.mark.parametrize(
        "inputs, verdict",
        [
            ({"attention_mask": PADDING}, "pass"),
            ({"attention_mask": PADDING.flip(1)}, "pass"),
            ({"attention_mask": PADDING, "position_ids": (PADDING.cumsum(1) - 1).clamp(min=0)}, "pass"),
            ({"position_ids": POSITIONS}, "pass"),
            ({"position_ids": POSITIONS, "attention_mask": BLOCKS}, "pass"),
            ({"attention_mask": torch.where(BLOCKS, 0, -torch.inf)}, "pass"),
            ({"position_ids": POSITIONS, "attention_mask": torch.ones(2, 12)}, "fail"),
            ({"attention_mask": DOCUMENTS.expand(2, -1)}, "fail"),
            ({"cu_seq_lens_q": torch.tensor([0, 5, 12, 24])}, "fail"),
            ({"attention_mask": torch.ones(1, 1, 12, 12, dtype=torch.bool)}, "unchecked"),
        ],
    )
    def test_padding_and_packing(self, trace, inputs, verdict):
        def loss_of(model, *seed):
            ids = batch_of(*seed)["input_ids"]
            labelled = torch.arange(12) > 3
            return model(input_ids=ids, labels=ids.masked_fill(~labelled, -100), **inputs).loss

        report = self.record(trace, loss_of, require=["backward"])
        assert report.verdict == verdict, report.text


def test_nothing_is_left_behind(trace):
    def attached():
        owners = [*model.modules(), *model.parameters(), optimizer]
        hooks = [
            len(getattr(o, key, None) or ())
            for o in owners
            for key in [*vars(o), "_backward_hooks"]
            if key.endswith("_hooks")
        ]
        return sum(hooks), torch.autograd.backward, torch.amp.GradScaler.step, nn.utils.get_total_norm

    model = llama()
    optimizer = adamw(model)
    before = attached()
    for error in None, KeyError():
        with contextlib.suppress(KeyError), lockstep.record(trace, model, optimizer, steps=5):
            train(model, optimizer, llama_loss)
            assert attached() != before
            if error:
                raise error
        assert attached() == before
    assert not (trace / "trace.json").exists()
