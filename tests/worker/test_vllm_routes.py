import torch

from qexport.wire.plan import Plan, TensorSpec
from qexport.worker.vllm.routes import Routes

ROLES = {
    "norm": ("values", (4,)),
    "q": ("codes", (2, 2)),
    "q_scale": ("scales", (1,)),
    "amax": ("attr", ()),
    "smoothed": ("baked", (4,)),
    "k_scale": ("kv_scale", ()),
}
SPECS = [TensorSpec(it, shape, "float32", "", it, 0, role) for it, (role, shape) in ROLES.items()]
PLAN = Plan("folded", True, "bfloat16", {}, tuple(SPECS))
LAYERS = {"linear": {"q": None, "q_scale": torch.float16}, "attention": {"k_scale": torch.bfloat16}}


def routed(routes, names=ROLES):
    """The weights, the dtype of each that was copied, the attributes, and the layers' counts."""
    sent = {name: torch.ones(ROLES[name][1]) for name in names}
    route = routes.find(list(sent.items()))
    weights, attributes = map(dict, route.split(list(sent.items())))
    copied = {name: it.dtype for name, it in weights.items() if not it.is_set_to(sent[name])}
    return list(weights), copied, list(attributes), route.layers


def test_a_layerwise_reload_copies_only_what_is_written_or_held_to_the_end():
    routes = Routes(PLAN, LAYERS, built_last={"attention"})
    assert routed(routes) == (
        ["norm", "q", "q_scale", "k_scale"],
        {"norm": torch.float32, "k_scale": torch.bfloat16},
        ["amax"],
        {"linear": 2, "attention": 1},
    )
    assert routed(routes, ["norm", "q"])[::3] == (["norm", "q"], {"linear": 1})


def test_a_direct_reload_copies_what_a_loader_may_write():
    assert routed(Routes(PLAN, None))[1::2] == ({"norm": torch.float32}, {})


def test_every_scale_is_copied_where_the_model_did_not_say_where_it_goes():
    assert list(routed(Routes(PLAN, {}))[1]) == ["norm", "q_scale", "k_scale"]
