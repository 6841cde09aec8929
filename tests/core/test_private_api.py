"""Each private name of torch, transformers and peft still does what tunefork takes it to do."""

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from tiny import tiny_model
from transformers import AttentionInterface, initialization

from tunefork._core import private_api
from tunefork._devices.cpu import _onednn_linear


class Operators(private_api.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.add(operator)
        return operator(*args, **kwargs or {})


def test_a_fake_tensor_has_a_size_and_takes_no_memory():
    with private_api.FakeTensorMode():
        assert torch.empty(2**50).untyped_storage().nbytes() == 2**52


def test_a_dispatch_mode_sees_a_scalar_being_read():
    with Operators() as operators:
        torch.ones(()).item()
    assert private_api.READ_SCALAR in operators.seen


def test_fake_ranks_set_a_real_group_aside_and_leave_nothing():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        real, count = dist.group.WORLD, dist.get_pg_count()
        with private_api.fake_ranks(64):
            assert dist.get_world_size() == 64
            assert private_api.group_size_among([0, dist.new_group([0, 1, 2]).boxed()]) == 3
        assert (dist.group.WORLD, dist.get_pg_count(), dist.get_backend()) == (real, count, "gloo")
        dist.all_reduce(torch.ones(1))
    finally:
        dist.destroy_process_group()


def test_experts_are_multiplied_by_the_grouped_product():
    model = tiny_model("qwen3_moe")
    with Operators() as operators:
        model(torch.tensor([[3, 4, 5]]))
    assert private_api.GROUPED_MM in operators.seen


def test_the_leaves_of_nested_arguments_are_found():
    assert private_api.tree_leaves(([1, (2,)], {"a": 3})) == [1, 2, 3]


def test_tensors_are_scaled_in_place():
    tensors = [torch.ones(2), torch.full((1,), 4.0)]
    private_api.scale_in_place(tensors, 0.5)
    assert torch.cat(tensors).tolist() == [0.5, 0.5, 2]


def test_a_view_leads_to_its_base():
    weight = torch.nn.Parameter(torch.ones(2, 3))
    assert private_api.base_of_view(weight.T) is weight
    assert private_api.base_of_view(weight * 2) is None


def test_a_modules_forward_hooks_are_listed_until_they_are_removed():
    module = torch.nn.Identity()
    with module.register_forward_hook(print):
        assert private_api.forward_hooks(module) == [print]
    assert private_api.forward_hooks(module) == []


def test_a_model_attends_by_the_implementation_that_is_set(monkeypatch):
    model, calls = tiny_model(), []

    def attend(module, query, *_, **keywords):
        calls.append(keywords["extra"])
        return query.transpose(1, 2), None

    monkeypatch.setitem(AttentionInterface._global_mapping, "counted", attend)
    assert private_api.attention_implementation(model) == "eager"
    private_api.set_attention_implementation(model, "counted")
    model(torch.tensor([[3, 4]]), extra=7)
    assert calls == [7, 7]


def test_a_model_says_whether_its_attention_can_be_replaced():
    assert private_api.has_pluggable_attention(tiny_model())
    assert not private_api.has_pluggable_attention(tiny_model("bloom"))


def test_peft_looks_for_bitsandbytes_again_afterwards():
    from peft.tuners.lora import model

    with private_api.peft_without_bitsandbytes():
        assert not model.is_bnb_available()
    assert model.is_bnb_available()


def test_a_merged_dora_layer_forgets_its_norms():
    linear = torch.nn.Sequential(torch.nn.Linear(4, 4))
    layer = get_peft_model(linear, LoraConfig(target_modules=["0"], use_dora=True)).base_model.model[0]
    layer.merge()
    private_api.clear_merge_cache(layer)
    with pytest.raises(KeyError):
        layer.unmerge()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_onednns_linear_is_a_linear_layer():
    x, weight, bias = torch.randn(3, 5), torch.randn(4, 5), torch.randn(4)
    torch.testing.assert_close(_onednn_linear(x, weight, bias), x @ weight.T + bias)


def test_the_grouped_product_gives_each_run_of_rows_its_own_matrix():
    rows, stack = torch.randn(5, 8), torch.randn(3, 8, 4)
    found = private_api.grouped_mm(rows, stack, torch.tensor([2, 2, 5], dtype=torch.int32))
    torch.testing.assert_close(found, torch.cat([rows[:2] @ stack[0], rows[2:] @ stack[2]]))


def test_experts_gate_with_their_own_activation():
    experts, both = tiny_model("qwen3_moe").model.layers[0].mlp.experts, torch.randn(3, 8)
    expected = torch.nn.functional.silu(both[:, :4]) * both[:, 4:]
    torch.testing.assert_close(private_api.apply_gate(experts, both), expected)


def test_transformers_does_not_draw_a_weight_that_is_to_be_skipped():
    weight = torch.nn.Parameter(torch.zeros(3))
    private_api.skip_initialisation(weight)
    assert not initialization.normal_(weight).any()


def test_nested_arguments_are_mapped_leaf_by_leaf():
    assert private_api.tree_map(str, ([1], {"a": 2})) == (["1"], {"a": "2"})


def test_softmax_backward_is_autograds():
    scores, grad = torch.randn(3, 5, requires_grad=True), torch.randn(3, 5)
    (expected,) = torch.autograd.grad(scores.softmax(1), scores, grad)
    torch.testing.assert_close(private_api.softmax_backward(grad, scores.softmax(1)), expected)


@pytest.mark.slow
def test_marked_rows_are_compiled_once_for_any_number():
    graphs = []
    doubled = torch.compile(lambda x: x * 2, backend=lambda graph, _: graphs.append(graph) or graph)
    for rows in (torch.ones(3, 8), torch.ones(5, 8)):
        private_api.mark_rows_dynamic(rows)
        assert doubled(rows).sum() == 2 * rows.numel()
    assert len(graphs) == 1


def test_the_fused_update_is_adamws_on_scaled_gradients():
    weight, grad = torch.randn(6), torch.randn(6)
    theirs, moments = torch.nn.Parameter(weight.clone()), [[torch.zeros(6)] for _ in range(2)]
    optimizer = torch.optim.AdamW([theirs], lr=0.1, betas=(0.8, 0.9), eps=0.1, weight_decay=0.2)
    options = {
        "lr": 0.1,
        "beta1": 0.8,
        "beta2": 0.9,
        "eps": 0.1,
        "weight_decay": 0.2,
        "amsgrad": False,
        "maximize": False,
    }
    for update, factor in enumerate((0.25, 1), 1):
        theirs.grad = grad * factor
        optimizer.step()
        private_api.fused_adamw([[weight], [grad.clone()], *moments], update, factor, **options)
    torch.testing.assert_close(weight, theirs.detach())
