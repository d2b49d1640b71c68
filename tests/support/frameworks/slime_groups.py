"""slime's process groups: Megatron holds wrappers, whose contents are destroyed at each sleep.

A wrapper is a `ProcessGroup` without a backend, so it works only with the functions and methods
that slime redirects. This patches `torch.distributed` for good: use it in a rank.
"""

import functools
import gc

import torch.distributed as dist

from qexport.transport.group_ranks import GroupRanks

FUNCTIONS = """
    get_rank get_world_size get_backend get_global_rank get_group_rank get_process_group_ranks
    all_reduce all_gather all_gather_into_tensor all_gather_object all_to_all all_to_all_single
    broadcast broadcast_object_list reduce reduce_scatter reduce_scatter_tensor scatter
    scatter_object_list gather gather_object barrier send send_object_list recv recv_object_list
    isend irecv _coalescing_manager
"""
METHODS = """
    rank size name barrier broadcast allreduce allreduce_coalesced reduce allgather _allgather_base
    allgather_coalesced allgather_into_tensor_coalesced gather scatter reduce_scatter
    _reduce_scatter_base reduce_scatter_tensor_coalesced alltoall_base alltoall send recv
    recv_anysource _start_coalescing _end_coalescing _get_backend_name _get_backend bound_device_id
"""
# A newer torch than slime's calls some of those by these names.
METHODS += "all_gather_single all_gather_single_coalesced reduce_scatter_single"


class Wrapper(dist.ProcessGroup):
    def __init__(self, make):
        inner = make()
        super().__init__(dist.get_rank(inner), dist.get_world_size(inner))
        self.make, self.inner = make, inner

    def __getattribute__(self, name):
        if name in METHODS.split():
            return getattr(unwrapped(self), name)
        return super().__getattribute__(name)


def unwrapped(value):
    if not isinstance(value, Wrapper):
        return value
    assert value.inner is not None, "a group was used while slime's are destroyed"
    return value.inner


def unwrapping(function, convert=unwrapped):
    def call(*args, **kwargs):
        return function(*map(convert, args), **{key: convert(it) for key, it in kwargs.items()})

    return call


class ReloadableGroups:
    def __init__(self):
        self._store, self._wrappers, self._worlds = None, [], 0

    def start(self):
        """For a new job, which has none of an earlier one's groups."""
        self._wrappers = []
        if self._store is None:
            self._store = dist.distributed_c10d._get_default_store()
            self._patch()
            gc.freeze()  # or each collection would go through all that is imported

    def destroy(self):
        dist.barrier()
        for wrapper in self._wrappers:
            wrapper.inner = None
        self._renew_world()
        gc.collect()
        # Each has a communicator of its own, whose GPU memory slime means to give to the engine.
        left = [it for it in gc.get_objects() if type(it) is GroupRanks]
        assert not left, "an export's communicator outlives slime's groups"

    def reload(self):
        dist.barrier()
        self._renew_world()
        for wrapper in self._wrappers:
            wrapper.inner = wrapper.make()

    def _renew_world(self):
        """That destroys every other group too."""
        place = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
        dist.destroy_process_group()
        self._worlds += 1
        store = dist.PrefixStore(f"world-{self._worlds}", self._store)
        dist.init_process_group("gloo", store=store, **place)

    def _patch(self):
        new_group, own = dist.new_group, {name: getattr(dist, name) for name in FUNCTIONS.split()}

        def new_wrapper(*args, **kwargs):
            self._wrappers.append(Wrapper(functools.partial(new_group, *args, **kwargs)))
            return self._wrappers[-1]

        def for_p2p(value):
            names = [name for name in ("isend", "irecv") if value is getattr(dist, name)]
            return own[names[0]] if names else unwrapped(value)

        dist.new_group = new_wrapper
        for name, function in own.items():
            setattr(dist, name, unwrapping(function))
        dist.P2POp.__new__ = unwrapping(dist.P2POp.__new__, for_p2p)
        dist.P2POp.__init__ = unwrapping(dist.P2POp.__init__, for_p2p)
